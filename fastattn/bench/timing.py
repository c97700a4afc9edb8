"""The clocks: a step's time and memory on a GPU, and its time on one thread of a CPU.

A CPU times PyTorch's operators and the host's share of a step, and never a kernel.
"""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise, product
from typing import Any

import torch

from fastattn import internals

WARM_UP = 3
ROUNDS = 10, 200  # the fewest and the most
FLUSH_BYTES = 256 * 2**20  # more than any GPU's L2 cache
CYCLES_A_SECOND = 3e9  # more than any GPU's clock

Step = Callable[[], object]


@dataclass(frozen=True)
class Timing:
    wall: float  # seconds a step, back to back: the slower of the host and the GPU sets it
    gpu_samples: list[float]  # seconds of GPU time, from a cold cache and with no wait for the host
    peak_bytes: int  # above what was allocated before the step
    fresh_samples: list[float] = field(default_factory=list)  # seconds on a shape's first step

    @property
    def gpu(self) -> float:
        return statistics.median(self.gpu_samples)


def measure(step: Step, seconds: float = 0.1, period: int = 1) -> Timing:
    """Run `step` for about `seconds` on each of the two clocks. It must leave nothing allocated.

    With a `period`, it cycles over that many batches of different shapes, and has run the first.
    The first half of them warm up, and the others are timed as they are first met. The two clocks
    then take whole rounds, on shapes that are known by now.
    """
    if period == 1:
        _wall_time(step, WARM_UP)
        rounds = min(max(int(seconds / _wall_time(step, WARM_UP)), ROUNDS[0]), ROUNDS[1])
        fresh = []
    else:
        for _ in range(period // 2 - 1):
            step()
        rounds, fresh = period, _intervals(step, period - period // 2)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    if period == 1:
        wall = statistics.median(_wall_time(step, rounds // 2) for _ in range(3))
    else:  # CUDA graphs are recorded at a shape's second step, so only the last round replays them
        wall = min(_wall_time(step, rounds) for _ in range(2))
    peak = torch.cuda.max_memory_allocated() - before
    samples = _gpu_times(step, rounds, head_start=1.5 * wall)
    return Timing(wall, samples if period == 1 else [statistics.fmean(samples)], peak, fresh)


def cpu_seconds(
    steps: Sequence[Callable[[Any], object]], inputs: Sequence[Any], rounds: int
) -> list[list[list[float]]]:
    """Each step's CPU time on each input in each round, on one thread.

    The steps take turns, so that other work on the machine weighs on all alike.
    """
    times: list[list[list[float]]] = [[[] for _ in inputs] for _ in steps]
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        for _, (index, each) in product(range(rounds), enumerate(inputs)):
            for step, seen in zip(steps, times, strict=True):
                start = time.thread_time()
                step(each)
                seen[index].append(time.thread_time() - start)
    finally:
        torch.set_num_threads(threads)
    return times


def least_cpu_seconds(
    steps: Sequence[Callable[[Any], object]], inputs: Sequence[Any], rounds: int
) -> list[float]:
    """For each step, the mean over the inputs of its least `cpu_seconds`."""
    return [statistics.mean(map(min, seen)) for seen in cpu_seconds(steps, inputs, rounds)]


def _intervals(step: Step, steps: int) -> list[float]:
    """The seconds from each step's end to the next one's, with no sync between them."""
    ends = [torch.cuda.Event(enable_timing=True) for _ in range(steps + 1)]
    ends[0].record()
    for end in ends[1:]:
        step()
        end.record()
    torch.cuda.synchronize()
    return [start.elapsed_time(end) / 1000 for start, end in pairwise(ends)]


def _wall_time(step: Step, rounds: int) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(rounds):
        step()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / rounds


def _gpu_times(step: Step, rounds: int, head_start: float) -> list[float]:
    flush = torch.empty(FLUSH_BYTES, dtype=torch.uint8, device="cuda")
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    samples = []
    for _ in range(rounds):
        # The GPU idles until the host has queued the step, or the events would time Python.
        internals.cuda_sleep(int((head_start + 1e-4) * CYCLES_A_SECOND))
        flush.zero_()
        start.record()
        step()
        end.record()
        torch.cuda.synchronize()
        samples.append(start.elapsed_time(end) / 1000)
    return samples
