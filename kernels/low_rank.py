"""Low-rank terms, `scale * dropout(x) @ A.T @ B.T`, several of them in each launch.

A term has a narrow matrix of `rank` columns between two wide ones. Either factor, A or B, meets a
wide matrix in three ways, and each way is one kernel that passes over that matrix once:

                forward                          backward
    shrink      h = dropout(x) @ A.T             grad_h = grad @ B
    expand      output = base + h @ B.T          grad_x = dropout(grad_h @ A)
    gradient                                     grad_A = grad_h.T @ dropout(x), grad_B = grad.T @ h

Each term has its own stream of the seed. The factors are rounded in registers, to the narrow
matrix's dtype, so they need no cast and their gradients are never rounded.

Terms of one rank, scale and rate share their launches if they share a matmul, as Q's, K's and V's
do. Without autocast they are computed in the factors' dtype, so float32 adapters on half-precision
weights are as exact as PEFT's.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastattn.kernels.common.column_sums import sum_columns
from fastattn.kernels.common.device import cdiv, dot_precision, gpu, launch, next_power_of_2
from fastattn.kernels.common.dot import correct_tf32_bias
from fastattn.kernels.common.dropout import (
    Dropout,
    dropout_argument,
    keep_for_scores,
    keep_scale,
    load_seed,
    paired,
)
from fastattn.kernels.common.matrices import Matrix, load_tile, matrix_argument


class Term(NamedTuple):
    """A kernel argument: the columns of the wide matrix that a term has."""

    start: Any
    width: Any
    before: Any  # the widths of the terms before it


class Factors(NamedTuple):
    """Every term's A, or every term's B, end to end along the first axis."""

    matrices: Tensor
    terms: tuple[Term, ...]
    dropout: Dropout | None
    scale: float
    is_a: bool


def a_side(a: Tensor, count: int, dropout_p: float, seed: Tensor | None) -> Factors:
    terms = _terms([0] * count, [a.shape[1]] * count)
    dropout = dropout_argument(dropout_p, seed)
    return Factors(a.contiguous(), terms, dropout, keep_scale(dropout_p), is_a=True)


def b_side(b: Tensor, starts: Sequence[int], widths: Sequence[int], scale: float) -> Factors:
    return Factors(b.contiguous(), _terms(starts, widths), None, scale, is_a=False)


def _terms(starts: Sequence[int], widths: Sequence[int]) -> tuple[Term, ...]:
    return tuple(map(Term, starts, widths, accumulate(widths, initial=0)))


def shrink(wide: Tensor, factors: Factors, result: Tensor) -> None:
    """`result` is (rows, terms * rank)."""
    options, rows = _options(factors, result), 32
    columns = 32 if result.itemsize == 4 or options["PADDED"] > 64 else 128
    programs = cdiv(result.shape[0], rows) * len(factors.terms)
    launch(
        low_rank_shrink, (programs,), result.device, matrix_argument(wide), result, *factors[:4],
        result.shape[0], **options, ROWS=rows, COLUMNS=columns,
        num_warps=2 if options["PADDED"] <= 32 else 4, num_stages=3,
    )  # fmt: skip


def expand(narrow: Tensor, factors: Factors, base: Tensor | None, result: Tensor) -> None:
    """`result` is (rows, width): the sum of the terms, and of `base` if there is one."""
    (row_count, width), rows, columns = result.shape, 64, 64
    options, programs = _options(factors, narrow), cdiv(row_count, rows) * cdiv(width, columns)
    launch(
        low_rank_expand, (programs,), result.device, narrow, matrix_argument(base), result,
        *factors[:4], row_count, width, **options, ROWS=rows, COLUMNS=columns,
        num_warps=8 if narrow.itemsize == 4 or options["PADDED"] > 64 else 4, num_stages=1,
    )  # fmt: skip


def gradient(wide: Tensor, narrow: Tensor, factors: Factors) -> Tensor:
    """Of the factors. Programs take turns over the rows, and their sums are added at the end."""
    options, result = _options(factors, narrow), factors.matrices.new_empty(factors.matrices.shape)
    rows, columns = 16 if narrow.itemsize == 4 else 64, 64
    across = sum(cdiv(int(term.width), columns) for term in factors.terms)
    splits = min(cdiv(narrow.shape[0], 256), cdiv(4 * gpu(narrow.device).sms, across))
    partials = narrow.new_empty((splits, result.numel()), dtype=torch.float32)
    launch(
        low_rank_gradient, (across, splits), result.device, matrix_argument(wide), narrow, partials,
        *factors[1:4], narrow.shape[0], result.numel(), **options, ROWS=rows, COLUMNS=columns,
        num_warps=4 if options["PADDED"] <= 64 else 8, num_stages=2,
    )  # fmt: skip
    sum_columns(partials, result)
    return result


def _options(factors: Factors, narrow: Tensor) -> dict[str, Any]:
    rank = int(narrow.shape[1]) // len(factors.terms)
    return {
        "RANK": rank,
        "PADDED": max(next_power_of_2(rank), 16),
        "IS_A": factors.is_a,
        "PRECISION": dot_precision(narrow.dtype),
    }


@triton.jit
def _in_factors(
    term: Term, columns: tl.tensor, ranks: tl.tensor, RANK: tl.constexpr, IS_A: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The offsets and the mask of a tile of a term's factor. The two indices broadcast together."""
    offsets = ranks * term.width + columns if IS_A else columns * RANK + ranks
    return term.before * RANK + offsets, (columns >= 0) & (columns < term.width) & (ranks < RANK)


@triton.jit
def _in_narrow(
    index: tl.constexpr, rows: tl.tensor, ranks: tl.tensor, row_count: tl.tensor,
    TERMS: tl.constexpr, RANK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Likewise of a (rows, ranks) tile of a term's narrow matrix."""
    offsets = (rows.to(tl.int64)[:, None] * TERMS + index) * RANK + ranks[None, :]
    return offsets, (rows < row_count)[:, None] & (ranks < RANK)[None, :]


@triton.jit
def _dropped(
    tile: tl.tensor, dropout: Dropout, stream: tl.constexpr, rows: tl.tensor, first_row: tl.tensor,
    columns: tl.tensor, first_column: tl.tensor, TRANSPOSED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Attention's mask, which may feed a dot either way round. The caller scales its result."""
    row, row_is_upper = paired(rows, first_row)
    column, column_is_upper = paired(columns, first_column)
    down: tl.constexpr = 0 if TRANSPOSED else 1
    keep = keep_for_scores(
        dropout,
        tl.full((), stream, tl.int32),
        (tl.expand_dims(row, down), tl.expand_dims(row_is_upper, down)),
        (tl.expand_dims(column, 1 - down), tl.expand_dims(column_is_upper, 1 - down)),
    )
    return tl.where(keep, tile, tl.zeros_like(tile))


@triton.jit(do_not_specialize=["row_count"])
def low_rank_shrink(
    wide: Matrix,
    result: tl.tensor,
    factors: tl.tensor,
    terms: tl.tuple,
    dropout: Dropout,
    scale: tl.tensor,
    row_count: tl.tensor,
    RANK: tl.constexpr,
    PADDED: tl.constexpr,
    IS_A: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Neighbouring programs take the terms of the same rows, which so come from memory once."""
    DTYPE: tl.constexpr = result.dtype.element_ty
    first_row = tl.program_id(0) // len(terms) * ROWS
    rows, ranks = first_row + tl.arange(0, ROWS), tl.arange(0, PADDED)
    if dropout is not None:
        seeded = load_seed(dropout)
    for index in tl.static_range(len(terms)):
        if tl.program_id(0) % len(terms) == index:
            total = tl.zeros((ROWS, PADDED), tl.float32)
            for first in range(0, terms[index].width, COLUMNS):
                columns = first + tl.arange(0, COLUMNS)
                inside = (rows < row_count)[:, None] & (columns < terms[index].width)[None, :]
                tile = load_tile(wide, rows, terms[index].start + columns, inside).to(DTYPE)
                if dropout is not None:
                    tile = _dropped(tile, seeded, index, rows, first_row, columns, first, False)
                at, has = _in_factors(terms[index], columns[:, None], ranks[None, :], RANK, IS_A)
                factor = tl.load(factors + at, has, other=0.0).to(DTYPE)
                total = tl.dot(tile, factor, total, input_precision=PRECISION)
            offsets, mask = _in_narrow(index, rows, ranks, row_count, len(terms), RANK)
            tl.store(result + offsets, total * correct_tf32_bias(scale, DTYPE, PRECISION), mask)


@triton.jit(do_not_specialize=["row_count"])
def low_rank_expand(
    narrow: tl.tensor,
    base: Matrix,
    result: tl.tensor,
    factors: tl.tensor,
    terms: tl.tuple,
    dropout: Dropout,
    scale: tl.tensor,
    row_count: tl.tensor,
    width: tl.tensor,
    RANK: tl.constexpr,
    PADDED: tl.constexpr,
    IS_A: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = narrow.dtype.element_ty
    DEPTH: tl.constexpr = 16 if PADDED == 16 or tl.float32 == DTYPE else 32
    across = tl.cdiv(width, COLUMNS)
    first_row, first = tl.program_id(0) // across * ROWS, tl.program_id(0) % across * COLUMNS
    rows, columns = first_row + tl.arange(0, ROWS), first + tl.arange(0, COLUMNS)
    inside = (rows < row_count)[:, None] & (columns < width)[None, :]
    if base is not None:
        addend = load_tile(base, rows, columns, inside)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for index in tl.static_range(len(terms)):
        own = first - terms[index].start
        if (own > -COLUMNS) & (own < terms[index].width):
            part = tl.zeros((ROWS, COLUMNS), tl.float32)
            for done in range(0, RANK, DEPTH):
                ranks = done + tl.arange(0, DEPTH)
                offsets, mask = _in_narrow(index, rows, ranks, row_count, len(terms), RANK)
                at, has = _in_factors(
                    terms[index], own + tl.arange(0, COLUMNS)[None, :], ranks[:, None], RANK, IS_A
                )
                factor = tl.load(factors + at, has, other=0.0).to(DTYPE)
                tile = tl.load(narrow + offsets, mask, other=0.0)
                part = tl.dot(tile, factor, part, input_precision=PRECISION)
            if dropout is not None:
                part = _dropped(
                    part, load_seed(dropout), index, rows, first_row, columns, first, False
                )
            total += part
    total *= correct_tf32_bias(scale, DTYPE, PRECISION)
    if base is not None:
        total += addend.to(tl.float32)
    tl.store(result + rows.to(tl.int64)[:, None] * width + columns[None, :], total, inside)


@triton.jit(do_not_specialize=["row_count"])
def low_rank_gradient(
    wide: Matrix,
    narrow: tl.tensor,
    partials: tl.tensor,
    terms: tl.tuple,
    dropout: Dropout,
    scale: tl.tensor,
    row_count: tl.tensor,
    partials_stride: tl.tensor,
    RANK: tl.constexpr,
    PADDED: tl.constexpr,
    IS_A: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Grid axis 0 has each term's tiles of columns, and axis 1 the rows of `partials`."""
    DTYPE: tl.constexpr = narrow.dtype.element_ty
    transposed = Matrix(wide.start, wide.column_stride, wide.row_stride)
    first, ranks = tl.program_id(0) * COLUMNS, tl.arange(0, PADDED)
    sums = partials + tl.program_id(1).to(tl.int64) * partials_stride
    if dropout is not None:
        seeded = load_seed(dropout)
    for index in tl.static_range(len(terms)):
        if (first >= 0) & (first < terms[index].width):
            columns = first + tl.arange(0, COLUMNS)
            total = tl.zeros((COLUMNS, PADDED), tl.float32)
            for first_row in range(tl.program_id(1) * ROWS, row_count, tl.num_programs(1) * ROWS):
                rows = first_row + tl.arange(0, ROWS)
                inside = (columns < terms[index].width)[:, None] & (rows < row_count)[None, :]
                tile = load_tile(transposed, terms[index].start + columns, rows, inside).to(DTYPE)
                if dropout is not None:
                    tile = _dropped(tile, seeded, index, rows, first_row, columns, first, True)
                offsets, mask = _in_narrow(index, rows, ranks, row_count, len(terms), RANK)
                other = tl.load(narrow + offsets, mask, other=0.0)
                total = tl.dot(tile, other, total, input_precision=PRECISION)
            at, has = _in_factors(terms[index], columns[:, None], ranks[None, :], RANK, IS_A)
            tl.store(sums + at, total * correct_tf32_bias(scale, DTYPE, PRECISION), has)
        first -= (terms[index].width + COLUMNS - 1) // COLUMNS * COLUMNS
