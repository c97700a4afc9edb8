"""The card that a launch targets, and the one way to launch on it."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import triton


@dataclass(frozen=True)
class Card:
    family: int  # the row of a tile table: 80, 86, 90 or 100
    multiprocessors: int


def card(device: torch.device) -> Card:
    """The card behind Triton's current target. The interpreter has none, and plays an H100."""
    if triton.knobs.runtime.interpret:
        return Card(90, 132)
    return _card(_driver(device), device)


@cache
def _card(driver: Any, device: torch.device) -> Card:
    with _made_current(device):
        arch = driver.get_current_target().arch
        properties = driver.utils.get_device_properties(driver.get_current_device())
    # Any other card takes the tiles of sm_86, which has the least shared memory.
    family = {80: 80, 90: 90, 100: 100, 103: 100}.get(arch, 86)
    return Card(family, properties["multiprocessor_count"])


def launch(
    kernel: Any, grid: tuple[int, ...], device: torch.device, *args: Any, **options: Any
) -> None:
    """Launch on the tensors' device, which need not be the current one. An empty grid is fine."""
    if 0 in grid:
        return
    if device.type != "cuda" and not triton.knobs.runtime.interpret:
        _driver(device)
    with _made_current(device):
        kernel[grid](*args, **options, enable_fp_fusion=True)


def dot_precision(dtype: torch.dtype) -> str:
    """The `input_precision` of a `tl.dot`. Triton's default is TF32; we follow torch's setting."""
    strict = dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision != "tf32"
    return "ieee" if strict else "tf32"


def cdiv(size: int, tile: int) -> int:
    """As `triton.cdiv`, whose wrapper costs a microsecond a call on the host."""
    return -(-size // tile)


def next_power_of_2(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


def _made_current(device: torch.device) -> AbstractContextManager[Any]:
    if device.type == "cuda" and device.index != torch.cuda.current_device():
        return torch.cuda.device(device)
    return nullcontext()


def _driver(device: torch.device) -> Any:
    """Triton's driver, provided that it can reach tensors on `device`."""
    if device.type == "cuda":
        return triton.runtime.driver.active
    try:
        driver = triton.runtime.driver.active
    except RuntimeError:  # no GPU
        driver = None
    if driver is None or driver.get_active_torch_device().type != device.type:
        raise ValueError(
            f"the triton backend can't run tensors on {device}: move them to an NVIDIA GPU, or "
            "call fastattn.testing.strict_interpreter.install() first to interpret the kernels"
        )
    return driver
