"""Time and memory of a step on a GPU. Nothing else is ever timed."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import pairwise

import torch

from fastattn import internals

WARM_UP = 3
ROUNDS = 10, 200  # the fewest and the most
FLUSH_BYTES = 256 * 2**20  # more than any GPU's L2 cache
CYCLES_A_SECOND = 3e9  # more than any GPU's clock


@dataclass(frozen=True)
class Timing:
    wall: float  # seconds a step, back to back: the slower of the host and the GPU sets it
    gpu_samples: list[float]  # seconds of GPU time, from a cold cache and with no wait for the host
    peak_bytes: int  # above what was allocated before the step
    fresh_samples: list[float] = field(default_factory=list)  # seconds on a shape's first step

    @property
    def gpu(self) -> float:
        return statistics.median(self.gpu_samples)


def measure(step: Callable[[], object], seconds: float = 0.1) -> Timing:
    """Run `step` for about `seconds` on each of the two clocks. It must leave nothing allocated."""
    _wall_time(step, WARM_UP)
    rounds = min(max(int(seconds / _wall_time(step, WARM_UP)), ROUNDS[0]), ROUNDS[1])
    wall = statistics.median(_wall_time(step, rounds // 2) for _ in range(3))
    return Timing(wall, _gpu_times(step, rounds, head_start=1.5 * wall), _peak_bytes(step))


def measure_batches(step: Callable[[], object], period: int) -> Timing:
    """For a step that cycles over `period` batches of different shapes, and has run the first.

    The first half of them warm up, and the others are timed as they are first met. The two clocks
    then take whole rounds, on shapes that are known by now.
    """
    for _ in range(period // 2 - 1):
        step()
    fresh = _intervals(step, period - period // 2)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    # CUDA graphs are recorded at a shape's second step, so only the last round may replay them.
    wall = min(_wall_time(step, period) for _ in range(2))
    peak = torch.cuda.max_memory_allocated() - before
    gpu = statistics.fmean(_gpu_times(step, period, head_start=1.5 * wall))
    return Timing(wall, [gpu], peak, fresh)


def _intervals(step: Callable[[], object], steps: int) -> list[float]:
    """The seconds from each step's end to the next one's, with no sync between them."""
    ends = [torch.cuda.Event(enable_timing=True) for _ in range(steps + 1)]
    ends[0].record()
    for end in ends[1:]:
        step()
        end.record()
    torch.cuda.synchronize()
    return [start.elapsed_time(end) / 1000 for start, end in pairwise(ends)]


def _wall_time(step: Callable[[], object], rounds: int) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(rounds):
        step()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / rounds


def _gpu_times(step: Callable[[], object], rounds: int, head_start: float) -> list[float]:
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


def _peak_bytes(step: Callable[[], object]) -> int:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return torch.cuda.max_memory_allocated() - before
