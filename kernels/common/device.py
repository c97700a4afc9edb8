"""The card that a launch targets, and the one way to launch on it."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cache
from operator import attrgetter
from typing import Any

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from fastattn.kernels.common.toolchain import advice

REMEMBERED_CALLS = 8192
_compiled: dict[tuple, Any] = {}


@dataclass(frozen=True)
class Gpu:
    family: int  # the row of a tile table: 80, 86, 90 or 100
    sms: int


def gpu(device: torch.device) -> Gpu:
    """The card behind Triton's current target. The interpreter has none, and plays an H100."""
    if triton.knobs.runtime.interpret:
        return Gpu(90, 132)
    return _gpu(_driver(device), device)


@cache
def _gpu(driver: Any, device: torch.device) -> Gpu:
    with _made_current(device):
        arch = driver.get_current_target().arch
        properties = driver.utils.get_device_properties(driver.get_current_device())
    # Any other card takes the tiles of sm_86, which has the least shared memory.
    family = {80: 80, 90: 90, 100: 100, 103: 100}.get(arch, 86)
    return Gpu(family, properties["multiprocessor_count"])


def launch(
    kernel: Any, grid: tuple[int, ...], device: torch.device, *args: Any, **options: Any
) -> None:
    """Launch on the tensors' device, which need not be the current one. An empty grid is fine."""
    if 0 in grid:
        return
    with _made_current(device):
        _run(kernel, grid, device, args, options)


def _run(
    kernel: Any, grid: tuple[int, ...], device: torch.device, args: tuple, options: dict[str, Any]
) -> None:
    """Triton takes several times as long to find the compiled kernel as to launch it. A call that
    differs from an earlier one only in its tensors' addresses goes straight to the same kernel."""
    if not isinstance(kernel, triton.JITFunction):  # interpreted
        kernel[grid](*args, **options)
        return
    key = kernel.fn, device, _driver(device), _key(args), *options, _key(options.values())
    if (compiled := _compiled.get(key)) is not None:
        named = [options[name] for name in kernel.arg_names[len(args) :]]
        compiled[(*grid, 1, 1)](*args, *named)
        return
    if len(_compiled) >= REMEMBERED_CALLS:
        _compiled.clear()
    _compiled[key] = kernel[grid](*args, **options, enable_fp_fusion=True)


def _key(values: Iterable[Any]) -> tuple:
    """All that Triton could compile differently for. Of a tensor, its dtype and alignment."""
    return tuple([v if v is None or type(v) is int else _KEYS[type(v)](v) for v in values])


class _KeysByType(dict[type, Callable[[Any], Any]]):
    def __missing__(self, kind: type) -> Callable[[Any], Any]:
        if issubclass(kind, torch.Tensor):
            self[kind] = lambda tensor: (tensor.dtype, tensor.data_ptr() % 16)
        elif issubclass(kind, tuple):
            self[kind] = _key
        elif issubclass(kind, tl.constexpr):
            self[kind] = attrgetter("value")
        elif issubclass(kind, TensorDescriptor):
            self[kind] = lambda descriptor: (descriptor.base.dtype, *descriptor.block_shape)
        else:
            self[kind] = lambda value: (kind, value)  # or 1.0 and True would pass for 1
        return self[kind]


_KEYS = _KeysByType()


def dot_precision(dtype: torch.dtype) -> str:
    """The `input_precision` of a `tl.dot`. Triton's default is TF32; we follow torch's setting."""
    strict = dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision != "tf32"
    return "ieee" if strict else "tf32"


def cdiv(size: int, tile: int) -> int:
    """As `triton.cdiv`, whose wrapper costs a microsecond a call on the host."""
    return -(-size // tile)


def next_power_of_2(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


def bind_context(device: torch.device) -> None:
    """Give this thread a CUDA context, which it lacks if its tensors all came from torch's cache.

    Triton binds one as it launches, but encodes TMA descriptors before that. For a device that
    isn't the current one, `launch` binds the context by switching to it.
    """
    if device.type == "cuda" and device.index == torch.cuda.current_device():
        torch.cuda.set_device(device.index)


def _made_current(device: torch.device) -> AbstractContextManager[Any]:
    if device.type == "cuda" and device.index != torch.cuda.current_device():
        return torch.cuda.device(device)
    return nullcontext()


def _driver(device: torch.device) -> Any:
    """Triton's driver, provided that it can reach tensors on `device`."""
    try:
        driver = triton.runtime.driver.active
    except Exception as error:
        if device.type == "cuda":
            raise ValueError(f"the triton backend can't run. {advice(error)}") from error
        driver = None  # no GPU
    if driver is None or not _reaches(driver, device):
        raise ValueError(
            f"the triton backend can't run tensors on {device}: move them to an NVIDIA GPU, or "
            "call fastattn.testing.strict_interpreter.install() first to interpret the kernels"
        )
    return driver


@cache
def _reaches(driver: Any, device: torch.device) -> bool:
    return driver.get_active_torch_device().type == device.type
