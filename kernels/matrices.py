"""Tensors as matrices of rows: their tiles, and the sums of their columns."""

from math import prod
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fastattn.kernels.device import cdiv, launch, next_power_of_2


class Matrix(NamedTuple):
    """A kernel argument: a matrix with any strides. What we allocate is a bare pointer instead."""

    start: Any
    row_stride: Any
    column_stride: Any


def as_matrix(tensor: Tensor) -> Tensor:
    """All leading axes as one. It is a view, unless no single stride steps through them."""
    if tensor.dim() == 2:
        return tensor
    return tensor.reshape(prod(tensor.shape[:-1]), tensor.shape[-1])


def matrix_argument(tensor: Tensor | None) -> Matrix | None:
    if tensor is None:
        return None
    if tensor.is_contiguous():  # the usual case, spared the microseconds of a reshape
        return Matrix(tensor, tensor.shape[-1], 1)
    matrix = as_matrix(tensor)
    return Matrix(matrix, *matrix.stride())


def vector_argument(vector: Tensor | None) -> Tensor | None:
    return None if vector is None else vector.contiguous()


@triton.jit
def addresses(matrix: Matrix, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    row_starts = matrix.start + rows.to(tl.int64)[:, None] * matrix.row_stride
    return row_starts + columns.to(tl.int64)[None, :] * matrix.column_stride


@triton.jit
def load_tile(matrix: Matrix, rows: tl.tensor, columns: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """A tile in the matrix's own dtype, zero wherever `inside` is false."""
    return tl.load(addresses(matrix, rows, columns), inside, other=0.0)


def sum_columns(partials: Tensor, left: Tensor | None, right: Tensor | None) -> None:
    """Finish two parameters' gradients in one launch, in a fixed order.

    Each row of `partials` holds one program's float32 sums: those for `left`, then for `right`.
    """
    row_count, width = partials.shape
    columns = min(max(next_power_of_2(width) // 128, 32), 1024)
    launch(
        column_sums,
        (cdiv(width, columns),),
        partials.device,
        partials,
        left,
        right,
        row_count,
        0 if left is None else left.numel(),
        width,
        ROWS=4096 // columns,
        COLUMNS=columns,
    )


@triton.jit(do_not_specialize=["row_count"])
def column_sums(
    partials: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    row_count: tl.tensor,
    left_width: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first_row in range(0, row_count, ROWS):
        rows = first_row + tl.arange(0, ROWS)
        inside = (rows < row_count)[:, None] & (columns < width)[None, :]
        sums += load_tile(Matrix(partials, width, 1), rows, columns, inside)
    totals = tl.sum(sums, 0)
    if left is not None:
        tl.store(left + columns, totals, columns < left_width)
    if right is not None:
        tl.store(right + columns - left_width, totals, (columns >= left_width) & (columns < width))
