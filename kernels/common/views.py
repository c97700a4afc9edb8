"""Strided tensors and sizes as kernel arguments that don't recompile for each length.

Triton compiles a kernel again whenever an integer becomes 1 or a multiple of 16, and
`do_not_specialize` doesn't reach into tuples. Sizes and strides therefore travel as odd numbers
above 1. What the compiler does need, whether rows are aligned for vector loads, is said once, as a
constant, which also serves head dims such as 40 that Triton's own rule would load one by one.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fastattn.plans.sizes import Size
from fastattn.plans.tensors import TracedTensor

_constant = lru_cache(maxsize=None, typed=True)(tl.constexpr)


def constant(value: Any) -> tl.constexpr:
    """The same object each time: building and hashing a new one adds up over a launch."""
    return _constant(int(value) if type(value) is Size else value)


def encode_size(size: int) -> int:
    return 2 * size + 3


@triton.jit
def decode_size(encoded: tl.tensor) -> tl.tensor:
    return (encoded >> 1) - 1


class View(NamedTuple):
    """A tensor of up to four axes: (batch, head, row, column). An axis of size 1 broadcasts."""

    pointer: Any
    batch: Any  # encoded strides, in units of ALIGN
    head: Any
    row: Any
    column: Any  # a plain stride, so that the usual 1 is a constant
    ALIGN: Any  # divides the width and the other strides


def view(tensor: Tensor, vectors: bool = True) -> View:
    """`vectors=False` gives up vector loads, for one compiled kernel whatever the width."""
    geometry = _geometry if type(tensor) is TracedTensor else _known_geometry
    return View(tensor, *geometry(tensor.shape, tensor.stride(), tensor.itemsize, vectors))


def _geometry(
    shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int, vectors: bool
) -> tuple:
    steps = [step * (size > 1) for size, step in zip(shape, strides, strict=True)]
    batch, head, row, column = [0] * (4 - len(steps)) + steps
    align = 16 // itemsize
    if not vectors or column != 1 or any(size % align for size in (batch, head, row, shape[-1])):
        align = 1
    return (
        encode_size(batch // align),
        encode_size(head // align),
        encode_size(row // align),
        column,
        constant(align),
    )


_known_geometry = lru_cache(maxsize=4096)(_geometry)


def with_row_padding(tensor: Any) -> Tensor:
    """Widened over what pads its rows to whole vectors, if anything does, for a kernel that
    discards those columns. It is then read as vectors, whatever its width."""
    if tensor.dim() < 2 or tensor.is_contiguous() or tensor.stride(-1) != 1:
        return tensor
    *outer, width = tensor.shape
    padded = width + -width % (16 // tensor.itemsize)
    if width == 1 or tensor.stride(-2) < padded:
        return tensor
    shape, strides, offset = (*outer, padded), tensor.stride(), tensor.storage_offset()
    end = offset + sum((size - 1) * step for size, step in zip(shape, strides, strict=True)) + 1
    if type(tensor) is TracedTensor:
        is_stored = tensor.has_room(end)
    else:
        is_stored = end * tensor.itemsize <= tensor.untyped_storage().nbytes()
    return tensor.as_strided(shape, strides, offset) if is_stored else tensor


@triton.jit
def stride(view: View, encoded: tl.tensor) -> tl.tensor:
    """One of the view's strides. It has 64 bits, and so has every offset made from it."""
    return decode_size(encoded.to(tl.int64)) * view.ALIGN


@triton.jit
def locate(view: View, batch: tl.tensor, head: tl.tensor, row: tl.tensor) -> tl.tensor:
    """Pointers to the starts of rows."""
    return view.pointer + (
        batch * stride(view, view.batch)
        + head * stride(view, view.head)
        + row * stride(view, view.row)
    )


@triton.jit
def across(view: View, columns: tl.tensor) -> tl.tensor:
    """The offsets of columns from the start of their row."""
    return columns.to(tl.int64) * view.column
