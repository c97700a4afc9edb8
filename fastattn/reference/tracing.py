"""Branches on sizes and values that stay right under torch's compilers, tracers and transforms."""

from typing import Any

import torch
from torch import Tensor


def surely(condition: Any) -> bool:
    """A condition on sizes, for a shortcut. It is False where the shortcut can't be guarded.

    `torch.compile` guards on it, unless the size depends on data. An exported or traced program has
    to serve every size.
    """
    if not torch.compiler.is_compiling():
        return condition is True  # `torch.jit.trace` makes it a tensor
    # Imported late, as it imports SymPy.
    from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true

    return statically_known_true(condition) if is_exporting() else guard_or_false(condition)


def is_static(*sizes: Any) -> bool:
    """Whether the code being run or traced serves only these sizes."""
    if not torch.compiler.is_compiling():
        return all(type(size) is int for size in sizes)
    from torch.fx.experimental.symbolic_shapes import has_static_value

    return all(has_static_value(size) for size in sizes)


def depends_on_data(size: Any) -> bool:
    """Whether the code being traced can't even ask if the size is 1."""
    if not torch.compiler.is_compiling():
        return False
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    return not (guard_or_false(size == 1) or guard_or_false(size != 1))


def is_exporting() -> bool:
    return torch.compiler._is_exporting_flag  # in 2.11, `is_exporting()` is True when compiling too


def exports_onnx() -> bool:
    return (torch.jit.is_tracing() or is_exporting()) and torch.onnx.is_in_onnx_export()


def is_transformed() -> bool:
    """Whether `torch.func` or forward-mode autograd runs the call."""
    return torch._C._are_functorch_transforms_active() or (
        torch.autograd.forward_ad._current_level >= 0
    )


def has_values(tensor: Tensor) -> bool:
    """Whether the tensor holds values, and no program is being recorded that would keep them."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return False
    modes = torch._C._TorchDispatchModeKey
    return not (
        type(tensor) not in (Tensor, torch.nn.Parameter)
        or tensor.is_meta
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_dispatch_mode(modes.PROXY)
        or torch._C._get_dispatch_mode(modes.FAKE)
    )
