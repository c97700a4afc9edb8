"""The two matmuls of a feed-forward block that have something to fuse.

Forward computes `hidden = dropout(activation(x @ w1.T + b1))`. Backward computes the
pre-activation's gradient from `grad_output @ w2`, and both biases' gradients. cuBLAS does the rest.
"""

from functools import cache, partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastattn.kernels.common.activations import activate
from fastattn.kernels.common.column_sums import sum_columns
from fastattn.kernels.common.device import Gpu, cdiv, launch
from fastattn.kernels.common.dropout import (
    Dropout,
    dropout_argument,
    keep_for_matmul,
    keep_for_rows,
    keep_scale,
    load_seed,
)
from fastattn.kernels.common.matmul import (
    Epilogue,
    Tiles,
    arrange,
    fuses,
    linear_into,
    matmul,
    strips,
    turns,
)
from fastattn.kernels.common.matrices import Matrix, load_tile, matrix_argument, vector_argument

# A smooth activation's epilogue holds a value and a derivative too, so it takes a tile in strips.
SMOOTH_STRIP = tl.constexpr(32)


@cache
def choose_tiles(target: Gpu, dtype: torch.dtype, relu: bool, small: bool) -> Tiles:
    """`small` says that large tiles would leave most of the SMs idle.

    At these depths an epilogue takes about as long as its matmul. The tiles let two programs share
    an SM of an H100, so that one's matmul overlaps the other's epilogue.
    """
    depth = 128 // dtype.itemsize
    if small:
        return Tiles(64, 64, 2 * depth, 4, 3)
    if target.family >= 90 and dtype != torch.float32:
        return Tiles(128, 128, depth, 8, 3, registers=128, resident=2)
    return Tiles(128, 128 if relu else 64, depth, 8, 3)  # 128 would leave GELU an SM to itself


def forward(
    x: Tensor, w1: Tensor, b1: Tensor | None, epilogue: Epilogue, for_backward: bool
) -> tuple[Tensor, Tensor | None]:
    """The hidden matrix, and the matrix that backward keeps, if there is to be a backward."""
    keeps_pre = for_backward and epilogue.activation != "relu"
    transposed = w1.t()
    hidden = x.new_empty((x.shape[0], w1.shape[0]))
    pre = torch.empty_like(hidden) if keeps_pre else hidden
    if epilogue.may_fuse and fuses(x, transposed):
        _launch_forward(x, transposed, b1, epilogue, hidden, pre if keeps_pre else None)
    else:
        linear_into(pre, x, w1, b1)
        _launch_forward(pre, None, None, epilogue, hidden, None)
    return hidden, pre if for_backward else None


def hidden_again(kept: Tensor, epilogue: Epilogue) -> Tensor:
    """Recompute the hidden matrix, for a backward pass that doesn't launch the backward kernel."""
    if epilogue.activation == "relu":
        return kept
    hidden = torch.empty_like(kept)
    _launch_forward(kept, None, None, epilogue, hidden, None)
    return hidden


def backward(
    grad_output: Tensor,
    w2: Tensor,
    kept: Tensor,
    epilogue: Epilogue,
    *,
    needs_hidden: bool,
    needs_b1: bool,
    needs_b2: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
    """The pre-activation's gradient, then the hidden matrix and the biases' gradients if needed."""
    (row_count, width), depth = kept.shape, w2.shape[0]
    relu, fused = epilogue.activation == "relu", epilogue.may_fuse and fuses(grad_output, w2)
    grad_pre = kept.new_empty(kept.shape)
    if not fused:
        torch.mm(grad_output, w2, out=grad_pre)
    recomputed = kept.new_empty(kept.shape) if needs_hidden and not relu else None
    left, right = (grad_output, w2) if fused else (grad_pre, None)
    tiles, programs, operands, constants = _plan(left, right, width, epilogue.activation)
    row_tiles = cdiv(row_count, tiles.rows)
    partials = None
    if needs_b1 or needs_b2:
        shape = (row_tiles, needs_b1 * width + needs_b2 * depth)
        partials = kept.new_empty(shape, dtype=torch.float32)
    launch(
        feed_forward_backward,
        (programs,),
        kept.device,
        *operands,
        matrix_argument(kept),
        matrix_argument(grad_output) if needs_b2 else None,
        None if relu else dropout_argument(epilogue.dropout_p, epilogue.seed),
        keep_scale(epilogue.dropout_p),
        grad_pre,
        recomputed,
        partials,
        row_count,
        depth,
        SUMS_B1=needs_b1,
        **constants,
    )
    grad_b1 = kept.new_empty(width) if needs_b1 else None
    grad_b2 = kept.new_empty(depth) if needs_b2 else None
    if partials is not None:
        sum_columns(partials, grad_b1, grad_b2)
    return grad_pre, kept if needs_hidden and relu else recomputed, grad_b1, grad_b2


def _launch_forward(
    left: Tensor,
    right: Tensor | None,
    bias: Tensor | None,
    epilogue: Epilogue,
    hidden: Tensor,
    pre: Tensor | None,
) -> None:
    row_count, width = hidden.shape
    _, programs, operands, constants = _plan(left, right, width, epilogue.activation)
    launch(
        feed_forward_forward,
        (programs if width else 0,),
        hidden.device,
        *operands,
        vector_argument(bias),
        dropout_argument(epilogue.dropout_p, epilogue.seed),
        hidden,
        pre,
        row_count,
        left.shape[1],
        **constants,
    )


def _plan(
    left: Tensor, right: Tensor | None, width: int, activation: str
) -> tuple[Tiles, int, tuple, dict[str, Any]]:
    """For `left @ right`, or `left` alone: tiles, programs, the two operands and launch options."""
    relu, rights = activation == "relu", () if right is None else (right,)
    setting = "feed_forward relu" if relu else "feed_forward smooth"
    choose = partial(choose_tiles, relu=relu)
    tiles, programs, operands, constants = arrange(setting, choose, left, rights, width)
    return tiles, programs, (*operands, None)[:2], constants | {"ACTIVATION": activation}


@triton.jit(do_not_specialize=["row_count"])
def feed_forward_forward(
    left: Matrix,
    right: Matrix,
    bias: tl.tensor,
    dropout: Dropout,
    hidden: tl.tensor,
    pre: tl.tensor,
    row_count: tl.tensor,
    depth: tl.tensor,
    WIDTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    RAGGED: tl.constexpr,
    LOADS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    # Neighbouring programs share rows, so those are read from memory once. The weight stays in L2.
    ACROSS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    tile_count = tl.cdiv(row_count, ROWS) * ACROSS
    for turn in range(1 if LOADS == "pointers" else turns(tile_count)):
        tile = tl.program_id(0) + turn * tl.num_programs(0)
        first_column = tile % ACROSS * COLUMNS
        rows = (tile // ACROSS).to(tl.int64) * ROWS + tl.arange(0, ROWS)
        columns = first_column + tl.arange(0, COLUMNS)
        values = matmul(
            left, right, (tile // ACROSS * ROWS, tile % ACROSS * COLUMNS), rows, columns, row_count,
            depth, WIDTH, DEPTH, RAGGED, LOADS, PRECISION,
        )  # fmt: skip
        if bias is not None:
            values += tl.load(bias + columns, columns < WIDTH, other=0.0).to(tl.float32)[None, :]
        if ACTIVATION != "relu":  # round first, so that backward recomputes the same values
            values = values.to(hidden.dtype.element_ty)
        STRIP: tl.constexpr = COLUMNS if ACTIVATION == "relu" or right is None else SMOOTH_STRIP
        pieces = strips(values, STRIP)
        for index in tl.static_range(len(pieces)):
            _forward_epilogue(
                pieces[index], dropout, hidden, pre, rows, first_column + index * STRIP, row_count,
                WIDTH, ACTIVATION,
            )  # fmt: skip


@triton.jit
def _forward_epilogue(
    values: tl.tensor, dropout: Dropout, hidden: tl.tensor, pre: tl.tensor, rows: tl.tensor,
    first_column: tl.tensor, row_count: tl.tensor, WIDTH: tl.constexpr, ACTIVATION: tl.constexpr,
) -> None:  # fmt: skip
    COLUMNS: tl.constexpr = values.shape[1]
    columns = first_column + tl.arange(0, COLUMNS)
    inside = (rows < row_count)[:, None] & (columns < WIDTH)[None, :]
    offsets = rows[:, None] * WIDTH + columns[None, :]
    if pre is not None:
        tl.store(pre + offsets, values, inside)
    values, _ = activate(values, ACTIVATION)
    if dropout is not None:
        # The mask matches the values' register layout: the matmul's for ReLU, and rows for the
        # other activations, which have just stored the pre-activation.
        if ACTIVATION == "relu":
            keep = keep_for_matmul(load_seed(dropout), 0, rows, first_column, COLUMNS)
        else:
            keep = keep_for_rows(load_seed(dropout), 0, rows, first_column, COLUMNS)
        values = tl.where(keep, values * dropout.scale, 0.0)
    tl.store(hidden + offsets, values, inside)


@triton.jit(do_not_specialize=["row_count"])
def feed_forward_backward(
    left: Matrix,
    right: Matrix,
    kept: Matrix,
    grad_output: Matrix,
    dropout: Dropout,
    keep_scale: tl.tensor,
    grad_pre: tl.tensor,
    hidden: tl.tensor,
    partials: tl.tensor,
    row_count: tl.tensor,
    depth: tl.tensor,
    WIDTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    SUMS_B1: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    RAGGED: tl.constexpr,
    LOADS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    ACROSS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS + (WIDTH == 0)
    tile_count = tl.cdiv(row_count, ROWS) * ACROSS
    for turn in range(1 if LOADS == "pointers" else turns(tile_count)):
        tile = tl.program_id(0) + turn * tl.num_programs(0)
        row_tile, column_tile = (tile // ACROSS).to(tl.int64), tile % ACROSS
        rows = row_tile * ROWS + tl.arange(0, ROWS)
        columns = column_tile * COLUMNS + tl.arange(0, COLUMNS)
        grad = matmul(
            left, right, (tile // ACROSS * ROWS, tile % ACROSS * COLUMNS), rows, columns, row_count,
            depth, WIDTH, DEPTH, RAGGED, LOADS, PRECISION,
        )  # fmt: skip
        own = partials
        if partials is not None:
            own += row_tile * (SUMS_B1 * WIDTH + (0 if grad_output is None else depth))
        if ACTIVATION != "relu":  # rounding halves its registers, and the bytes that change layout
            grad = grad.to(grad_pre.dtype.element_ty)
        STRIP: tl.constexpr = COLUMNS if ACTIVATION == "relu" or right is None else SMOOTH_STRIP
        pieces = strips(grad, STRIP)
        for index in tl.static_range(len(pieces)):
            _backward_epilogue(
                pieces[index], kept, dropout, keep_scale, grad_pre, hidden,
                own if SUMS_B1 else None, rows, column_tile * COLUMNS + index * STRIP, row_count,
                WIDTH, ACTIVATION,
            )  # fmt: skip
        if grad_output is not None:
            # b2's gradient: these rows are still in the cache, and each program sums a strip.
            for first in range(column_tile * 32, depth, ACROSS * 32):
                strip = first + tl.arange(0, 32)
                within = (rows < row_count)[:, None] & (strip < depth)[None, :]
                sums = tl.sum(load_tile(grad_output, rows, strip, within).to(tl.float32), 0)
                tl.store(own + SUMS_B1 * WIDTH + strip, sums, strip < depth)


@triton.jit
def _backward_epilogue(
    grad: tl.tensor, kept: Matrix, dropout: Dropout, keep_scale: tl.tensor, grad_pre: tl.tensor,
    hidden: tl.tensor, b1_sums: tl.tensor, rows: tl.tensor, first_column: tl.tensor,
    row_count: tl.tensor, WIDTH: tl.constexpr, ACTIVATION: tl.constexpr,
) -> None:  # fmt: skip
    """From the gradient of a strip of `hidden`."""
    COLUMNS: tl.constexpr = grad.shape[1]
    columns = first_column + tl.arange(0, COLUMNS)
    inside = (rows < row_count)[:, None] & (columns < WIDTH)[None, :]
    offsets = rows[:, None] * WIDTH + columns[None, :]
    if ACTIVATION == "relu":  # a hidden unit is zero if either ReLU or dropout stopped it
        grad = tl.where(load_tile(kept, rows, columns, inside) <= 0, 0.0, grad * keep_scale)
    else:
        values, derivative = activate(load_tile(kept, rows, columns, inside), ACTIVATION)
        if dropout is not None:
            keep = keep_for_rows(load_seed(dropout), 0, rows, first_column, COLUMNS)
            values = tl.where(keep, values * keep_scale, 0.0)
            derivative = tl.where(keep, derivative * keep_scale, 0.0)
        if hidden is not None:
            tl.store(hidden + offsets, values, inside)
        grad = grad.to(tl.float32) * derivative
    grad = grad.to(grad_pre.dtype.element_ty)
    tl.store(grad_pre + offsets, grad, inside)
    if b1_sums is not None:
        tl.store(b1_sums + columns, tl.sum(grad.to(tl.float32), 0), columns < WIDTH)
