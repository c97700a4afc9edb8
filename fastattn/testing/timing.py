"""Time and memory of a step on a GPU. Nothing else is ever timed."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

WARM_UP = 3
ROUNDS = 10, 200  # the fewest and the most
FLUSH_BYTES = 256 * 2**20  # more than any GPU's L2 cache
CYCLES_A_SECOND = 3e9  # more than any GPU's clock


@dataclass(frozen=True)
class Timing:
    wall: float  # seconds a step, back to back: the slower of the host and the GPU sets it
    gpu_samples: list[float]  # seconds of GPU time, from a cold cache and with no wait for the host
    peak_bytes: int  # above what was allocated before the step

    @property
    def gpu(self) -> float:
        return statistics.median(self.gpu_samples)


def measure(step: Callable[[], object], seconds: float = 0.1, period: int = 1) -> Timing:
    """Run `step` for about `seconds` on each of the two clocks. It must leave nothing allocated.

    A step that cycles over `period` batches runs in whole rounds. Each time is then the mean of a
    round, and the peak is the highest in one.
    """
    _wall_time(step, WARM_UP * period)
    estimate = _wall_time(step, max(WARM_UP, period))
    calls = min(max(int(seconds / estimate), ROUNDS[0]), ROUNDS[1])
    rounds = max(calls // period, min(calls, 3))
    wall = statistics.median(_wall_time(step, rounds // 2 * period) for _ in range(3))
    times = _gpu_times(step, rounds * period, head_start=1.5 * wall)
    means = [statistics.fmean(times[i : i + period]) for i in range(0, len(times), period)]
    return Timing(wall, means, max(_peak_bytes(step) for _ in range(period)))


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
        torch.cuda._sleep(int((head_start + 1e-4) * CYCLES_A_SECOND))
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
