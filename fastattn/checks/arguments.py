"""Checks on tensors, numbers and flags, which every public function makes."""

import math
from numbers import Real
from typing import Any, TypeGuard

import numpy as np
import torch
from torch import Tensor

from fastattn.backend import check_local
from fastattn.plans.sizes import Size
from fastattn.plans.tensors import TracedTensor

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_USUAL = (Tensor, torch.nn.Parameter, TracedTensor)


def check_tensors(
    required: dict[str, Tensor], optional: dict[str, Tensor | None], may_nest: bool = False
) -> None:
    """Every argument that is given is a dense tensor, on the device of the first."""
    device = None
    tensor: Any
    for name, tensor in {**required, **optional}.items():
        if tensor is None and name in optional:
            continue
        if type(tensor) not in _USUAL or tensor.layout is not torch.strided or tensor.is_nested:
            check_is_tensor(name, tensor)
            check_local(name, tensor)
            if tensor.is_nested and not (may_nest and name in required):
                raise ValueError(f"{name} must be a dense tensor, got a nested one: pad it")
        if device is None:
            device = tensor.device
        elif tensor.device != device:
            raise ValueError(
                f"{name} is on {tensor.device} but {next(iter(required))} is on {device}: "
                "move them to one device"
            )


def check_is_tensor(name: str, value: object) -> None:
    """It may be nested, but not sparse."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.layout is not torch.strided and not value.is_nested:
        raise TypeError(f"{name} must be dense, got {value.layout}: call to_dense() on it")


def check_same_float_dtype(**tensors: Tensor | None) -> None:
    """The first tensor has a floating-point dtype, and so have the others that are given."""
    given = [(name, tensor.dtype) for name, tensor in tensors.items() if tensor is not None]
    first, expected = given[0]
    if expected not in FLOATS:
        raise TypeError(
            f"{first} must have a floating-point dtype of 16 bits or more, got {expected}"
        )
    for name, dtype in given[1:]:
        if dtype != expected:
            raise TypeError(f"{name} is {dtype} but {first} is {expected}: cast them to one dtype")


def check_integers(name: str, tensor: Tensor) -> None:
    if tensor.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} must be int32 or int64, got {tensor.dtype}")


def check_shape(name: str, tensor: Tensor | None, shape: tuple[int, ...], meaning: str) -> None:
    """`tensor`, if given, has exactly this shape. `meaning` names the axes: "(batch, keys)"."""
    if tensor is not None and tuple(tensor.shape) != tuple(shape):
        raise ValueError(
            f"{name} must have shape {meaning} = {tuple(shape)}, got {tuple(tensor.shape)}"
        )


def check_number(name: str, value: float) -> None:
    if isinstance(value, bool) or not isinstance(value, (float, int, torch.SymFloat, Real)):
        if _is_traced_number(value):
            return
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")


def check_int(name: str, value: int) -> None:
    if isinstance(value, bool) or not isinstance(value, (int, torch.SymInt, Size)):
        if _is_traced_number(value) and not value.is_floating_point():
            return
        raise TypeError(f"{name} must be an int, got {type(value).__name__}")
    if not torch.compiler.is_compiling() and type(value) in (int, Size) and _overflows(value):
        raise ValueError(f"{name} must fit in 64 bits, got {value}")


def _overflows(value: int) -> bool:
    return not -(2**63) < value < 2**63


def check_flag(name: str, value: object) -> None:
    """A string such as "False" would count as true."""
    if value is not None and not isinstance(value, (int, torch.SymBool, np.bool_)):
        if _is_traced_number(value):
            return
        raise TypeError(f"{name} must be True or False, got {type(value).__name__}")


def _is_traced_number(value: object) -> TypeGuard[Tensor]:
    """Under `torch.jit.trace`, a size is a tensor with no axes, as is all that is made from it."""
    return torch.jit.is_tracing() and isinstance(value, Tensor) and value.dim() == 0


def check_choice(name: str, given: object, choices: tuple[object, ...]) -> None:
    if isinstance(given, (Tensor, np.ndarray)) or given not in choices:
        raise ValueError(f"{name} must be one of {choices}, got {given!r}")


def check_probability(name: str, value: float) -> None:
    if value is not False:  # as in `dropout_p=self.training and p`
        check_number(name, value)
    if not 0 <= value <= 1:
        raise ValueError(f"{name} must be between 0 and 1, got {value}")


def check_softcap(softcap: float | None) -> None:
    if softcap is not None:
        check_number("softcap", softcap)
        if not 0 < softcap < math.inf:
            raise ValueError(f"softcap must be positive and finite, or None, got {softcap}")
