"""Branches on sizes and values that stay right under torch's compilers, tracers and transforms."""

from typing import Any

import torch
from torch import Tensor

from fastattn import internals
from fastattn.internals import is_exporting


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


def exports_onnx() -> bool:
    return (torch.jit.is_tracing() or is_exporting()) and torch.onnx.is_in_onnx_export()


def is_transformed() -> bool:
    """Whether `torch.func` or forward-mode autograd runs the call."""
    return internals.has_functorch_transform() or internals.has_dual_level()


def has_values(tensor: Tensor) -> bool:
    """Whether the tensor holds values, and no program is being recorded that would keep them."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return False
    return not (
        type(tensor) not in (Tensor, torch.nn.Parameter)
        or tensor.is_meta
        or internals.has_functorch_transform()
        or internals.dispatch_mode(internals.PROXY_MODE)
        or internals.dispatch_mode(internals.FAKE_MODE)
    )
