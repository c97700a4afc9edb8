"""The two matmuls of a feed-forward block that have something to fuse.

Forward computes `pre = x @ w1.T + b1`, and `hidden = dropout(activation(pre))`. With a gate, the
same load of `x` also gives `up = x @ w_up.T + b_up`, which multiplies the activation. Backward
takes `grad_output @ w2` to the gradients of `pre`, `up` and the biases. cuBLAS does the rest.

cuBLAS takes those two as well, with the epilogue as a launch of its own, where Triton would load
one element at a time: the depth or a row stride is no multiple of 16, or an operand is misaligned
or strided along its rows. A packed weight's halves are read in place, and their gradients lie side
by side, so that a gated block's other six matmuls become four.
"""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any, NamedTuple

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
    Tiles,
    arrange,
    fuses,
    linear_into,
    matmuls,
    strips,
    turns,
)
from fastattn.kernels.common.matrices import Matrix, load_tile, matrix_argument, vector_argument

# The kinds of epilogue, by the tuner's names for their tiles.
RELU, SMOOTH, GATED = "feed_forward relu", "feed_forward smooth", "gated_feed_forward"
# A smooth activation's epilogue holds a value and a derivative too, so it takes a tile in strips.
SMOOTH_STRIP = tl.constexpr(32)

MaybeTensor = Tensor | None


class Epilogue(NamedTuple):
    """What happens between the linear maps."""

    activation: str
    dropout_p: float
    seed: MaybeTensor
    may_fuse: bool  # with its matmul
    gated: bool
    packed: str | None  # "gate_up" or "up_gate", where one weight holds both

    @property
    def kind(self) -> str:
        return GATED if self.gated else RELU if self.activation == "relu" else SMOOTH

    def unpacked(self, tensors: Sequence[MaybeTensor], axis: int = 0) -> tuple[Any, Any]:
        """The parts for `pre` and for `up`, of a pair that follows `w1` and `w_up`."""
        first, second = tensors
        if self.packed is None or first is None:
            return first, second
        first, second = first.split_with_sizes((first.shape[axis] // 2,) * 2, axis)
        return (first, second) if self.packed == "gate_up" else (second, first)


@cache
def choose_tiles(kind: str, target: Gpu, dtype: torch.dtype, small: bool) -> Tiles:
    """`small` says that large tiles would leave most of the SMs idle.

    At these depths an epilogue takes about as long as its matmul. The tiles let two programs share
    an SM of an H100, so that one's matmul overlaps the other's epilogue. A gate's two accumulators
    of 64 columns take the registers and shared memory of one of 128.
    """
    depth = 128 // dtype.itemsize
    if small:
        return Tiles(64, 64, depth, 4, 4) if kind == GATED else Tiles(64, 64, 2 * depth, 4, 3)
    if target.family >= 90 and dtype != torch.float32:
        return Tiles(128, 64 if kind == GATED else 128, depth, 8, 3, registers=128, resident=2)
    return Tiles(128, 128 if kind == RELU else 64, depth, 8, 3)  # 128 would give GELU a whole SM


def forward(
    x: Tensor, weights: Sequence[MaybeTensor], biases: Sequence[MaybeTensor], epilogue: Epilogue,
    for_backward: bool,
) -> tuple[Tensor, MaybeTensor, MaybeTensor]:  # fmt: skip
    """The hidden matrix and, if there is to be a backward, the two that it keeps.

    Those are `pre` and `up`. But ReLU without a gate keeps the hidden matrix.
    """
    (w1, w_up), (b1, b_up) = epilogue.unpacked(weights), epilogue.unpacked(biases)
    rights = (w1.t(), w_up.t()) if epilogue.gated else (w1.t(),)
    fused = epilogue.may_fuse and all(fuses(x, right) for right in rights)
    hidden = x.new_empty((x.shape[0], w1.shape[0]))
    keeps_pre = for_backward and epilogue.kind != RELU
    pre = torch.empty_like(hidden) if keeps_pre else hidden
    up = torch.empty_like(hidden) if epilogue.gated and (for_backward or not fused) else None
    if fused:
        _launch_forward(x, rights, epilogue, hidden, (b1, b_up), (pre if keeps_pre else None, up))
    else:
        linear_into(pre, x, w1, b1)
        if up is not None:
            linear_into(up, x, w_up, b_up)
        _launch_forward(pre, (), epilogue, hidden, kept=(None, up))
    return (hidden, pre, up) if for_backward else (hidden, None, None)


def hidden_again(kept: Tensor, up: MaybeTensor, epilogue: Epilogue) -> Tensor:
    """Recompute the hidden matrix, for a backward pass that doesn't launch the backward kernel."""
    return kept if epilogue.kind == RELU else epilogue_alone(kept, up, epilogue)


def epilogue_alone(pre: Tensor, up: MaybeTensor, epilogue: Epilogue) -> Tensor:
    """The hidden matrix, from the results of the first linear maps."""
    hidden = pre.new_empty(pre.shape)
    _launch_forward(pre, (), epilogue, hidden, kept=(None, up))
    return hidden


def backward(
    grad_output: Tensor, w2: MaybeTensor, kept: Tensor, up: MaybeTensor, epilogue: Epilogue, *,
    grad_linears: Sequence[MaybeTensor], grad_biases: Sequence[MaybeTensor], needs_hidden: bool,
) -> MaybeTensor:  # fmt: skip
    """Fill the gradients that are given, and return the hidden matrix if it is needed.

    `grad_linears` are those of the results of `w1` and `w_up`, and at least one is given.
    `grad_biases` are those of `b1`, `b_up` and `b2`. Without `w2`, the output is the hidden matrix.
    """
    (row_count, width), relu = kept.shape, epilogue.kind == RELU
    grad_pre, grad_up = epilogue.unpacked(grad_linears, 1)
    left, rights = grad_output, tuple[Tensor, ...]([] if w2 is None else [w2])
    if w2 is not None and not (epilogue.may_fuse and fuses(grad_output, w2)):
        left, rights = grad_up if grad_pre is None else grad_pre, ()
        torch.mm(grad_output, w2, out=left)
    recomputed = kept.new_empty(kept.shape) if needs_hidden and not relu else None
    tiles, programs, operands, constants = _arrange(left, rights, width, epilogue)

    partials, sums = None, list[Any]([None] * 3)
    if sizes := tuple(each.numel() for each in grad_biases if each is not None):
        partials = kept.new_empty((cdiv(row_count, tiles.rows), sum(sizes)), dtype=torch.float32)
        pieces = iter(partials.split_with_sizes(sizes, 1))
        sums = [None if each is None else next(pieces) for each in grad_biases]
    launch(
        feed_forward_backward,
        (programs,),
        kept.device,
        *operands[:2],
        kept.contiguous(),
        None if up is None else up.contiguous(),
        None if sums[2] is None else matrix_argument(grad_output),
        None if relu else dropout_argument(epilogue.dropout_p, epilogue.seed),
        keep_scale(epilogue.dropout_p),
        grad_pre,
        grad_up,
        recomputed,
        *epilogue.unpacked(sums[:2], 1),
        sums[2],
        row_count,
        grad_output.shape[1],
        sum(sizes),
        GRAD_STRIDE=2 * width if epilogue.packed else width,
        **constants,
    )
    if partials is not None:
        sum_columns(partials, *grad_biases)
    return kept if needs_hidden and relu else recomputed


def _launch_forward(
    left: Tensor, rights: tuple[Tensor, ...], epilogue: Epilogue, hidden: Tensor,
    biases: Sequence[MaybeTensor] = (None, None), kept: Sequence[MaybeTensor] = (None, None),
) -> None:  # fmt: skip
    """Without `rights`, cuBLAS has done the matmuls: `left` is `pre`, and `kept` holds `up`."""
    row_count, width = hidden.shape
    _, programs, operands, constants = _arrange(left, rights, width, epilogue)
    if not rights:
        operands, kept = (operands[0], None, matrix_argument(kept[1])), (None, None)
    launch(
        feed_forward_forward,
        (programs if width else 0,),
        hidden.device,
        *operands,
        *map(vector_argument, biases),
        dropout_argument(epilogue.dropout_p, epilogue.seed),
        hidden,
        *kept,
        row_count,
        left.shape[1],
        **constants,
    )


def _arrange(
    left: Tensor, rights: tuple[Tensor, ...], width: int, epilogue: Epilogue
) -> tuple[Tiles, int, tuple, dict[str, Any]]:
    """Tiles, programs, three operands or None in their places, and launch options."""
    choose = partial(choose_tiles, epilogue.kind)
    tiles, programs, operands, constants = arrange(epilogue.kind, choose, left, rights, width)
    constants |= {"ACTIVATION": epilogue.activation}
    return tiles, programs, (*operands, None, None)[:3], constants


@triton.jit(do_not_specialize=["row_count"])
def feed_forward_forward(
    left: Matrix,
    right: Matrix,
    second: Matrix,
    b1: tl.tensor,
    b_up: tl.tensor,
    dropout: Dropout,
    hidden: tl.tensor,
    kept_pre: tl.tensor,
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
    """The first three are as `matmuls` takes them. `second` gives `up`."""
    GATED: tl.constexpr = second is not None
    RELU: tl.constexpr = ACTIVATION == "relu" and not GATED
    STRIP: tl.constexpr = COLUMNS if RELU or GATED or right is None else SMOOTH_STRIP
    # Neighbouring programs share rows, so those are read from memory once. The weight stays in L2.
    ACROSS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    tile_count = tl.cdiv(row_count, ROWS) * ACROSS
    for turn in range(1 if LOADS == "pointers" else turns(tile_count)):
        tile = tl.program_id(0) + turn * tl.num_programs(0)
        first_column = tile % ACROSS * COLUMNS
        rows = (tile // ACROSS).to(tl.int64) * ROWS + tl.arange(0, ROWS)
        columns = first_column + tl.arange(0, COLUMNS)
        pre, up = matmuls(
            left, right, second, (tile // ACROSS * ROWS, first_column), rows, columns, row_count,
            depth, WIDTH, DEPTH, RAGGED, LOADS, PRECISION,
        )  # fmt: skip
        pre, up = _with_bias(pre, b1, columns, WIDTH), _with_bias(up, b_up, columns, WIDTH)
        if not RELU:  # round first, so that backward recomputes the same values
            pre, up = pre.to(hidden.dtype.element_ty), up.to(hidden.dtype.element_ty)
        pieces = strips(pre, STRIP)
        for index in tl.static_range(len(pieces)):
            _forward_epilogue(
                pieces[index], up if GATED else None, dropout, hidden, kept_pre, kept_up, rows,
                first_column + index * STRIP, row_count, WIDTH, ACTIVATION,
            )  # fmt: skip


@triton.jit
def _with_bias(
    tile: tl.tensor, bias: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    if bias is not None:
        tile += tl.load(bias + columns, columns < WIDTH, other=0.0).to(tl.float32)[None, :]
    return tile


@triton.jit
def _forward_epilogue(
    pre: tl.tensor, up: tl.tensor, dropout: Dropout, hidden: tl.tensor, kept_pre: tl.tensor,
    kept_up: tl.tensor, rows: tl.tensor, first_column: tl.tensor, row_count: tl.tensor,
    WIDTH: tl.constexpr, ACTIVATION: tl.constexpr,
) -> None:  # fmt: skip
    COLUMNS: tl.constexpr = pre.shape[1]
    columns = first_column + tl.arange(0, COLUMNS)
    inside = (rows < row_count)[:, None] & (columns < WIDTH)[None, :]
    offsets = rows[:, None] * WIDTH + columns[None, :]
    if kept_pre is not None:
        tl.store(kept_pre + offsets, pre, inside)
    if kept_up is not None:
        tl.store(kept_up + offsets, up, inside)
    values, _ = activate(pre, ACTIVATION)
    if up is not None:
        values *= up.to(tl.float32)
    if dropout is not None:
        # The mask matches the values' register layout: the matmul's for ReLU, and rows for the
        # others, which have just stored the pre-activation.
        if ACTIVATION == "relu" and up is None:
            keep = keep_for_matmul(load_seed(dropout), 0, rows, first_column, COLUMNS)
        else:
            keep = keep_for_rows(load_seed(dropout), 0, rows, first_column, COLUMNS)
        values = tl.where(keep, values * dropout.scale, 0.0)
    tl.store(hidden + offsets, values, inside)


@triton.jit(do_not_specialize=["row_count"])
def feed_forward_backward(
    left: Matrix,
    right: Matrix,
    kept: tl.tensor,
    up: tl.tensor,
    grad_output: Matrix,
    dropout: Dropout,
    keep_scale: tl.tensor,
    grad_pre: tl.tensor,
    grad_up: tl.tensor,
    hidden: tl.tensor,
    b1_sums: tl.tensor,
    b_up_sums: tl.tensor,
    b2_sums: tl.tensor,
    row_count: tl.tensor,
    depth: tl.tensor,
    sums_stride: tl.tensor,
    GRAD_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    RAGGED: tl.constexpr,
    LOADS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Each of the biases' `sums` gets a row for each tile of rows."""
    RELU: tl.constexpr = ACTIVATION == "relu" and up is None
    # With a gate, three tiles in and three out would spill, so it takes one half at a time.
    UNGATED_STRIP: tl.constexpr = COLUMNS if RELU or right is None else SMOOTH_STRIP
    STRIP: tl.constexpr = UNGATED_STRIP if up is None else COLUMNS // 2
    ACROSS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS + (WIDTH == 0)
    tile_count = tl.cdiv(row_count, ROWS) * ACROSS
    for turn in range(1 if LOADS == "pointers" else turns(tile_count)):
        tile = tl.program_id(0) + turn * tl.num_programs(0)
        row_tile, column_tile = (tile // ACROSS).to(tl.int64), tile % ACROSS
        rows = row_tile * ROWS + tl.arange(0, ROWS)
        columns = column_tile * COLUMNS + tl.arange(0, COLUMNS)
        grad, _ = matmuls(
            left, right, None, (tile // ACROSS * ROWS, column_tile * COLUMNS), rows, columns,
            row_count, depth, WIDTH, DEPTH, RAGGED, LOADS, PRECISION,
        )  # fmt: skip
        # Rounding halves its registers, and the bytes that change layout. With a gate it would
        # spill here, so each strip is rounded by itself.
        if not RELU and up is None:
            grad = grad.to(kept.dtype.element_ty)
        pieces = strips(grad, STRIP)
        for index in tl.static_range(len(pieces)):
            _backward_epilogue(
                pieces[index], kept, up, dropout, keep_scale, grad_pre, grad_up, hidden, b1_sums,
                b_up_sums, row_tile * sums_stride, rows, column_tile * COLUMNS + index * STRIP,
                row_count, GRAD_STRIDE, WIDTH, ACTIVATION,
            )  # fmt: skip
        if b2_sums is not None:  # these rows are still in the cache, and each program sums a strip
            for first in range(column_tile * 32, depth, ACROSS * 32):
                strip = first + tl.arange(0, 32)
                within = (rows < row_count)[:, None] & (strip < depth)[None, :]
                sums = tl.sum(load_tile(grad_output, rows, strip, within).to(tl.float32), 0)
                tl.store(b2_sums + row_tile * sums_stride + strip, sums, strip < depth)


@triton.jit
def _backward_epilogue(
    grad: tl.tensor, kept: tl.tensor, up: tl.tensor, dropout: Dropout, keep_scale: tl.tensor,
    grad_pre: tl.tensor, grad_up: tl.tensor, hidden: tl.tensor, b1_sums: tl.tensor,
    b_up_sums: tl.tensor, own_sums: tl.tensor, rows: tl.tensor, first_column: tl.tensor,
    row_count: tl.tensor, GRAD_STRIDE: tl.constexpr, WIDTH: tl.constexpr, ACTIVATION: tl.constexpr,
) -> None:  # fmt: skip
    """From the gradient of a strip of `hidden`."""
    COLUMNS: tl.constexpr = grad.shape[1]
    columns = first_column + tl.arange(0, COLUMNS)
    inside = (rows < row_count)[:, None] & (columns < WIDTH)[None, :]
    offsets = rows[:, None] * WIDTH + columns[None, :]
    targets = rows[:, None] * GRAD_STRIDE + columns[None, :]
    pre = tl.load(kept + offsets, inside, other=0.0)
    if ACTIVATION == "relu" and up is None:  # it kept `hidden`, whose zeros are both masks
        grad = tl.where(pre <= 0, 0.0, grad * keep_scale)
    else:
        values, derivative = activate(pre, ACTIVATION)
        factor = 1.0 if up is None else tl.load(up + offsets, inside, other=0.0).to(tl.float32)
        if dropout is not None:
            keep = keep_for_rows(load_seed(dropout), 0, rows, first_column, COLUMNS)
            values = tl.where(keep, values * keep_scale, 0.0)
            derivative = tl.where(keep, derivative * keep_scale, 0.0)
        if hidden is not None:
            tl.store(hidden + offsets, values * factor, inside)
        grad = grad.to(kept.dtype.element_ty).to(tl.float32)
        _store(values * grad, grad_up, targets, inside, b_up_sums, own_sums, columns, WIDTH)
        grad *= derivative * factor
    _store(grad, grad_pre, targets, inside, b1_sums, own_sums, columns, WIDTH)


@triton.jit
def _store(
    grad: tl.tensor, buffer: tl.tensor, offsets: tl.tensor, inside: tl.tensor, sums: tl.tensor,
    own_sums: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """The gradient of a linear map's result, and its column sums, which are the bias's."""
    if buffer is not None:
        grad = grad.to(buffer.dtype.element_ty)
        tl.store(buffer + offsets, grad, inside)
        if sums is not None:
            tl.store(sums + own_sums + columns, tl.sum(grad.to(tl.float32), 0), columns < WIDTH)
