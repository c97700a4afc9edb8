"""The GPU that a launch targets, and the one way to launch on it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from fastattn.kernels.common import launching
from fastattn.plans.plan import forget
from fastattn.plans.trace import this_thread


@dataclass(frozen=True)
class Gpu:
    family: int  # the row of a tile table: 80, 86, 90 or 100
    sms: int


_played: list[Gpu] = []


def gpu(device: torch.device) -> Gpu:
    """The GPU behind Triton's current target. The interpreter has none, and takes an H100's."""
    if _played:
        return _played[-1]
    if launching.interprets():
        return Gpu(90, 132)
    return _gpu(launching.driver_for(device), device)


@cache
def _gpu(driver: Any, device: torch.device) -> Gpu:
    with launching.made_current(device):
        arch = driver.get_current_target().arch
        properties = driver.utils.get_device_properties(driver.get_current_device())
    # Any other GPU takes the tiles of sm_86, which has the least shared memory.
    family = {80: 80, 90: 90, 100: 100, 103: 100}.get(arch, 86)
    return Gpu(family, properties["multiprocessor_count"])


@contextmanager
def targeting(target: Gpu) -> Iterator[None]:
    """Choose tiles and grids as for `target`. With one SM, a small call takes a large one's."""
    _played.append(target)
    forget()
    try:
        yield
    finally:
        _played.pop()
        forget()


def launch(
    kernel: Any, grid: tuple[int, ...], device: torch.device, *args: Any, **options: Any
) -> None:
    """Launch on the tensors' device, which need not be the current one. An empty grid is fine.

    In a trace, the launch becomes a step of the plan.
    """
    if 0 in grid:
        return
    if this_thread.trace is None:
        launching.launch_now(kernel, grid, device, args, options)
    else:
        launching.launch_later(this_thread.trace, kernel, grid, args, options)


def dot_precision(dtype: torch.dtype) -> str:
    """The `input_precision` of a `tl.dot`. Triton's default is TF32; we follow torch's setting."""
    strict = dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision != "tf32"
    return "ieee" if strict else "tf32"


def cdiv(size: int, tile: int) -> int:
    """As `triton.cdiv`, whose wrapper costs a microsecond a call on the host."""
    return (size + (tile - 1)) // tile


def next_power_of_2(size: int) -> int:
    """For a width. It would make a plan of each length: those take `tile_for`."""
    return 1 << max(int(size) - 1, 0).bit_length()


def tile_for(length: int, least: int, most: int) -> int:
    """The smallest of `least`, its doubles and `most` that holds `length`, or else `most`."""
    while least < most and length > least:
        least *= 2
    return min(least, most)
