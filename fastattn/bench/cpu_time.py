"""What a CPU can time: PyTorch's operators, and the host's share of a step. Never a kernel."""

import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

Input = TypeVar("Input")


def seconds(
    steps: Sequence[Callable[[Input], object]], inputs: Sequence[Input], rounds: int
) -> list[float]:
    """For each step, the mean over the inputs of its least CPU time on one thread.

    The steps take turns, so that other work on the machine weighs on all alike.
    """
    times: list[list[list[float]]] = [[[] for _ in inputs] for _ in steps]
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        for _, (index, each) in itertools.product(range(rounds), enumerate(inputs)):
            for step, seen in zip(steps, times, strict=True):
                start = time.thread_time()
                step(each)
                seen[index].append(time.thread_time() - start)
    finally:
        torch.set_num_threads(threads)
    return [statistics.mean(map(min, seen)) for seen in times]
