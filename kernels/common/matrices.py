"""Tensors as matrices of rows, for kernels that treat every token alike.

Their strides follow a model's widths, so Triton may specialise on them. Strides that follow a
length travel as a `View` instead.
"""

from math import prod
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor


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
