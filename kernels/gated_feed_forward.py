"""The matmuls of a gated feed-forward block that have something to fuse.

Forward computes `gate = x @ w_gate.T` and `up = x @ w_up.T` from one load of `x`, and from them
`hidden = dropout(activation(gate) * up)`. Backward takes `grad_output @ w_down` to the gradients of
`gate` and `up`, and recomputes `hidden`. cuBLAS does the rest.
"""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastattn.kernels.common.activations import activate
from fastattn.kernels.common.device import Gpu, launch
from fastattn.kernels.common.dropout import Dropout, dropout_argument, keep_for_rows, load_seed
from fastattn.kernels.common.matmul import (
    Epilogue,
    Tiles,
    arrange,
    fuses,
    matmul,
    matmul_pair,
    strips,
    turns,
)
from fastattn.kernels.common.matrices import Matrix, load_tile, matrix_argument


@cache
def choose_tiles(target: Gpu, dtype: torch.dtype, small: bool) -> Tiles:
    """Two accumulators of 64 columns take the registers and shared memory of one of 128."""
    depth = 128 // dtype.itemsize
    if small:
        return Tiles(64, 64, depth, 4, 4)
    if target.family >= 90 and dtype != torch.float32:
        return Tiles(128, 64, depth, 8, 3, registers=128, resident=2)
    return Tiles(128, 64, depth, 8, 3)


def forward(
    x: Tensor, w_gate: Tensor, w_up: Tensor, epilogue: Epilogue, for_backward: bool
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The hidden matrix, then `gate` and `up` if there is to be a backward."""
    shape, weights = (x.shape[0], w_gate.shape[0]), (w_gate.t(), w_up.t())
    hidden = x.new_empty(shape)
    kept = (x.new_empty(shape), x.new_empty(shape)) if for_backward else (None, None)
    if epilogue.may_fuse and all(fuses(x, weight) for weight in weights):
        _launch_forward(x, weights, None, epilogue, hidden, *kept)
    else:
        gate = hidden if kept[0] is None else kept[0]
        up = x.new_empty(shape) if kept[1] is None else kept[1]
        torch.mm(x, weights[0], out=gate)
        torch.mm(x, weights[1], out=up)
        _launch_forward(gate, (), up, epilogue, hidden)
    return hidden, kept[0], kept[1]


def hidden_again(gate: Tensor, up: Tensor, epilogue: Epilogue) -> Tensor:
    """Recompute the hidden matrix, for a backward pass that doesn't launch the backward kernel."""
    hidden = gate.new_empty(gate.shape)
    _launch_forward(gate, (), up, epilogue, hidden)
    return hidden


def backward(
    grad_output: Tensor,
    w_down: Tensor,
    gate: Tensor,
    up: Tensor,
    epilogue: Epilogue,
    *,
    into: tuple[Tensor | None, Tensor | None, Tensor | None],
) -> None:
    """Fill those of the gradients of `gate` and `up` that are given, and `hidden` if it is."""
    left = grad_output
    rights: tuple[Tensor, ...] = (w_down,)
    if not (epilogue.may_fuse and fuses(grad_output, w_down)):
        left, rights = next(buffer for buffer in into if buffer is not None), ()
        torch.mm(grad_output, w_down, out=left)
    row_count, width = gate.shape
    programs, operands, constants = _plan(left, rights, width, epilogue.activation)
    launch(
        gated_feed_forward_backward,
        (programs,),
        gate.device,
        operands[0],
        operands[1] if rights else None,
        gate.contiguous(),
        up.contiguous(),
        dropout_argument(epilogue.dropout_p, epilogue.seed),
        *into,
        row_count,
        left.shape[1],
        **constants,
    )


def _launch_forward(
    left: Tensor,
    weights: tuple[Tensor, ...],
    finished_up: Tensor | None,
    epilogue: Epilogue,
    hidden: Tensor,
    gate: Tensor | None = None,
    up: Tensor | None = None,
) -> None:
    """Without `weights`, cuBLAS has done both matmuls: `left` is the gate's."""
    row_count, width = hidden.shape
    programs, operands, constants = _plan(left, weights, width, epilogue.activation)
    launch(
        gated_feed_forward_forward,
        (programs,),
        hidden.device,
        *(operands if weights else (*operands, None, None)),
        matrix_argument(finished_up),
        dropout_argument(epilogue.dropout_p, epilogue.seed),
        hidden,
        gate,
        up,
        row_count,
        left.shape[1],
        **constants,
    )


def _plan(
    left: Tensor, rights: tuple[Tensor, ...], width: int, activation: str
) -> tuple[int, tuple, dict[str, Any]]:
    arranged = arrange("gated_feed_forward", choose_tiles, left, rights, width)
    _, programs, operands, constants = arranged
    return programs if width else 0, operands, constants | {"ACTIVATION": activation}


@triton.jit(do_not_specialize=["row_count"])
def gated_feed_forward_forward(
    left: Matrix,
    w_gate: Matrix,
    w_up: Matrix,
    finished_up: Matrix,
    dropout: Dropout,
    hidden: tl.tensor,
    kept_gate: tl.tensor,
    kept_up: tl.tensor,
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
    ACROSS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    tile_count = tl.cdiv(row_count, ROWS) * ACROSS
    for turn in range(1 if LOADS == "pointers" else turns(tile_count)):
        tile = tl.program_id(0) + turn * tl.num_programs(0)
        first_column = tile % ACROSS * COLUMNS
        rows = (tile // ACROSS).to(tl.int64) * ROWS + tl.arange(0, ROWS)
        columns = first_column + tl.arange(0, COLUMNS)
        inside = (rows < row_count)[:, None] & (columns < WIDTH)[None, :]
        offsets = rows[:, None] * WIDTH + columns[None, :]

        if finished_up is None:
            gate, up = matmul_pair(
                left, w_gate, w_up, (tile // ACROSS * ROWS, first_column), rows, columns,
                row_count, depth, WIDTH, DEPTH, RAGGED, LOADS, PRECISION,
            )  # fmt: skip
            # Round first, so that backward recomputes the same values.
            gate, up = gate.to(hidden.dtype.element_ty), up.to(hidden.dtype.element_ty)
        else:
            gate = load_tile(left, rows, columns, inside)
            up = load_tile(finished_up, rows, columns, inside)
        if kept_gate is not None:
            tl.store(kept_gate + offsets, gate, inside)
            tl.store(kept_up + offsets, up, inside)
        values, _ = activate(gate, ACTIVATION)
        values *= up.to(tl.float32)
        if dropout is not None:
            keep = keep_for_rows(load_seed(dropout), 0, rows, first_column, COLUMNS)
            values = tl.where(keep, values * dropout.scale, 0.0)
        tl.store(hidden + offsets, values, inside)


@triton.jit(do_not_specialize=["row_count"])
def gated_feed_forward_backward(
    left: Matrix,
    right: Matrix,
    kept_gate: tl.tensor,
    kept_up: tl.tensor,
    dropout: Dropout,
    grad_gate: tl.tensor,
    grad_up: tl.tensor,
    hidden: tl.tensor,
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
    ACROSS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    tile_count = tl.cdiv(row_count, ROWS) * ACROSS
    for turn in range(1 if LOADS == "pointers" else turns(tile_count)):
        tile = tl.program_id(0) + turn * tl.num_programs(0)
        first_column = tile % ACROSS * COLUMNS
        rows = (tile // ACROSS).to(tl.int64) * ROWS + tl.arange(0, ROWS)
        columns = first_column + tl.arange(0, COLUMNS)
        grad = matmul(
            left, right, (tile // ACROSS * ROWS, first_column), rows, columns, row_count, depth,
            WIDTH, DEPTH, RAGGED, LOADS, PRECISION,
        )  # fmt: skip
        # Three tiles in and three out would spill, so the epilogue takes one half at a time.
        halves = strips(grad, COLUMNS // 2)
        for half in tl.static_range(2):
            _backward_epilogue(
                halves[half], kept_gate, kept_up, dropout, grad_gate, grad_up, hidden, rows,
                first_column + half * (COLUMNS // 2), row_count, WIDTH, ACTIVATION,
            )  # fmt: skip


@triton.jit
def _backward_epilogue(
    grad: tl.tensor,
    kept_gate: tl.tensor,
    kept_up: tl.tensor,
    dropout: Dropout,
    grad_gate: tl.tensor,
    grad_up: tl.tensor,
    hidden: tl.tensor,
    rows: tl.tensor,
    first_column: tl.tensor,
    row_count: tl.tensor,
    WIDTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    """From the gradient of a tile of `hidden`."""
    COLUMNS: tl.constexpr = grad.shape[1]
    columns = first_column + tl.arange(0, COLUMNS)
    inside = (rows < row_count)[:, None] & (columns < WIDTH)[None, :]
    offsets = rows[:, None] * WIDTH + columns[None, :]
    # Rounding halves the bytes of the conversion from the matmul's layout to that of the loads.
    grad = grad.to(kept_up.dtype.element_ty).to(tl.float32)
    values, derivative = activate(tl.load(kept_gate + offsets, inside, other=0.0), ACTIVATION)
    up = tl.load(kept_up + offsets, inside, other=0.0).to(tl.float32)
    if dropout is not None:
        keep = keep_for_rows(load_seed(dropout), 0, rows, first_column, COLUMNS)
        values = tl.where(keep, values * dropout.scale, 0.0)
        derivative = tl.where(keep, derivative * dropout.scale, 0.0)
    if hidden is not None:
        tl.store(hidden + offsets, values * up, inside)
    if grad_up is not None:
        tl.store(grad_up + offsets, values * grad, inside)
    if grad_gate is not None:
        tl.store(grad_gate + offsets, derivative * up * grad, inside)
