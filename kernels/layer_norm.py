"""Dropout, residual and LayerNorm or RMSNorm in one pass over memory, forward and backward.

The sum is `residual + drop_path(scale * layer_scale * dropout(x))`, and may go without a norm.
With `unit = (sum - mean) * inverse_std` and `scaled = grad_normed * weight`, a row's gradient is

    inverse_std * (scaled - mean(scaled) - unit * mean(scaled * unit))

Those two means are called the row's terms here. RMSNorm takes `mean` and the first term as zero.

Each program of backward also sums the parameters' gradients over its rows, and a small kernel adds
those sums up. For rows too wide for backward's registers, an extra kernel first finds the terms.
Stochastic depth draws once for each sequence, from dropout's seed, on padded and on packed tokens.
"""

from dataclasses import dataclass
from functools import cache
from math import prod
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastattn.kernels.common.column_sums import sum_columns
from fastattn.kernels.common.device import Gpu, cdiv, gpu, launch, next_power_of_2
from fastattn.kernels.common.dropout import (
    Dropout,
    dropout_argument,
    keep_for_rows,
    keep_for_sequences,
    load_seed,
)
from fastattn.kernels.common.matrices import Matrix, load_tile, matrix_argument, vector_argument
from fastattn.kernels.common.views import constant, decode_size, encode_size
from fastattn.plans import shortcuts

# Backward holds four float32 values for each column. Past this width they overflow the registers.
WIDEST_BACKWARD_TILE = 8192
REGISTER_FILE = 65536


class Norm(NamedTuple):
    weight: Any
    bias: Any
    eps: Any
    RMS: Any
    OFFSET: Any  # whether it multiplies by 1 + weight

    def argument(self) -> "Norm":
        """As the forward kernel takes it."""
        weight, bias = vector_argument(self.weight), vector_argument(self.bias)
        return Norm(weight, bias, self.eps, constant(self.RMS), constant(self.OFFSET))


class Scales(NamedTuple):
    """A kernel argument: the factors of x. Without stochastic depth, only the first two are set."""

    constant: Any
    learned: Any
    seed: Any = None
    threshold: Any = None
    keep_scale: Any = None
    batch: Any = None  # encoded
    stride: Any = None  # likewise
    places: Any = None


class Branch(NamedTuple):
    """What happens to x before it is added. Row `r` is in sequence `r // stride % batch`."""

    seed: Tensor | None
    dropout_p: float
    scale: float
    layer_scale: Tensor | None
    drop_path_p: float
    batch: int
    stride: int
    places: Tensor | None  # for packed tokens, each one's `r`

    def arguments(self) -> tuple[Dropout | None, Scales | None]:
        dropout = dropout_argument(self.dropout_p, self.seed if self.dropout_p else None)
        factors = self.scale, vector_argument(self.layer_scale)
        if path := dropout_argument(self.drop_path_p, self.seed if self.drop_path_p else None):
            rows = encode_size(self.batch), encode_size(self.stride), vector_argument(self.places)
            return dropout, Scales(*factors, *path, *rows)
        return dropout, None if self.layer_scale is None and self.scale == 1 else Scales(*factors)


@dataclass(frozen=True)
class Tiles:
    rows: int
    columns: int
    warps: int
    registers: int  # the limit per thread, in backward
    resident_programs: int  # how many the GPU then runs at once


@cache
def choose_tiles(target: Gpu, width: int, backward: bool, sums_scale: bool = False) -> Tiles:
    """About 16 elements a thread: narrow rows share a program, and wide ones get more warps."""
    columns = max(next_power_of_2(width), 8)  # a dropout draw covers 8 columns
    if backward and columns > WIDEST_BACKWARD_TILE:
        columns = 2048
    warps = min(max(columns // 512, 4), 16)
    registers = 168 if warps == 4 and (target.family < 90 or sums_scale) else 128
    resident = target.sms * (REGISTER_FILE // (32 * warps * registers))
    return Tiles(max(2048 // columns, 1), columns, warps, registers, resident)


def forward(
    x: Tensor,
    residual: Tensor | None,
    branch: Branch,
    norm: Norm | None,
    *,
    into: tuple[Tensor | None, Tensor | None, Tensor | None],
) -> None:
    """Fill those of the result, the sum and the row statistics that are given, all contiguous."""
    if x.numel() == 0:
        return
    row_count, width = prod(x.shape[:-1]), int(x.shape[-1])
    tiles = choose_tiles(gpu(x.device), width, False)
    earlier: Any = shortcuts.norm_of(residual)
    if earlier is not None:
        residual, earlier = earlier.total, Norm(*earlier[1:]).argument()
    dropout, scales = branch.arguments()
    launch(
        layer_norm_forward,
        (cdiv(row_count, tiles.rows),),
        x.device,
        matrix_argument(x),
        matrix_argument(residual),
        earlier,
        None if norm is None else norm.argument(),
        dropout,
        scales,
        shortcuts.offer_rounded(into[0]),
        *into,
        row_count,
        REPEATS=earlier is not None,
        NORMALISES=norm is not None,
        SCALES=scales is not None,
        WIDENS=any(t is not None and t.dtype != x.dtype for t in (residual, branch.layer_scale)),
        WIDTH=width,
        ROWS=tiles.rows,
        COLUMNS=tiles.columns,
        num_warps=tiles.warps,
    )
    if norm is not None and into[1] is not None and width <= WIDEST_BACKWARD_TILE:
        shortcuts.normalised(into[0], into[1], *norm)


def backward(
    grad_normed: Tensor | None,
    grad_sum: Tensor | None,
    saved: tuple[Tensor | None, Tensor | None, Tensor | None],
    branch: Branch,
    norm: Norm,
    *,
    into: tuple[Tensor | None, ...],
) -> None:
    """Fill those of the gradients of x, the residual, weight, bias and LayerScale that are given.

    `saved` is x, for LayerScale's gradient, and the sum and the statistics, for `grad_normed`.
    """
    (x, total, statistics), (grad_x, grad_residual, *parameters) = saved, into
    sums_weight, sums_bias, sums_scale = (gradient is not None for gradient in parameters)
    like: Any = grad_sum if grad_normed is None else grad_normed
    row_count, width, device = prod(like.shape[:-1]), int(like.shape[-1]), like.device
    if width == 0 or all(gradient is None for gradient in into):
        return
    tiles = choose_tiles(gpu(device), width, True, sums_scale)
    programs, blocks = cdiv(row_count, tiles.rows), cdiv(width, tiles.columns)
    constants = {"RMS": norm.RMS, "OFFSET": norm.OFFSET, "WIDTH": width, "ROWS": tiles.rows}
    constants |= {"COLUMNS": tiles.columns, "num_warps": tiles.warps}
    read = (
        *map(matrix_argument, shortcuts.terms(grad_normed)),
        matrix_argument(total),
        statistics,
        vector_argument(norm.weight),
    )

    terms, through_sum = None, grad_x is not None or grad_residual is not None or sums_scale
    if blocks > 1 and grad_normed is not None and through_sum:
        terms = like.new_empty((row_count, 2), dtype=torch.float32)
        launch(layer_norm_row_terms, (programs,), device, *read, terms, row_count, **constants)

    # Each program sums over many rows, which keeps the partial sums few.
    programs = min(programs, cdiv(tiles.resident_programs, blocks))
    partials = None
    if count := sums_weight + sums_bias + sums_scale:
        partials = like.new_empty((programs, count * width), dtype=torch.float32)
    dropout, scales = branch.arguments()
    launch(
        layer_norm_backward,
        (programs, blocks),
        device,
        *read,
        terms,
        matrix_argument(grad_sum),
        matrix_argument(x) if sums_scale else None,
        dropout,
        scales,
        grad_x,
        grad_residual,
        partials,
        shortcuts.offer_column_sums(grad_x, like.dim() - 1, programs),
        row_count,
        SCALES=scales is not None,
        SUMS_WEIGHT=sums_weight,
        SUMS_BIAS=sums_bias,
        maxnreg=tiles.registers,
        **constants,
    )
    if partials is not None:
        sum_columns(partials, *parameters)


@triton.jit(do_not_specialize=["row_count"])
def layer_norm_forward(
    x: Matrix,
    residual: Matrix,
    earlier: Norm | None,
    norm: Norm | None,
    dropout: Dropout,
    scales: Scales,
    rounded: tl.tensor,
    normed: tl.tensor,
    total: tl.tensor,
    statistics: tl.tensor,
    row_count: tl.tensor,
    REPEATS: tl.constexpr,
    NORMALISES: tl.constexpr,
    SCALES: tl.constexpr,
    WIDENS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """With an `earlier` norm, `residual` is the sum that it saved, and it is repeated here.

    The first three flags say which tuples are given: Triton 3.6 can't compare one that holds None.
    """
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns = tl.arange(0, COLUMNS)
    inside = (rows < row_count)[:, None] & (columns < WIDTH)[None, :]
    offsets = rows[:, None] * WIDTH + columns[None, :]

    values = load_tile(x, rows, columns, inside).to(tl.float32)
    if residual is not None:
        skipped = load_tile(residual, rows, columns, inside).to(tl.float32)
        if REPEATS:
            skipped = tl.where(inside, _normalise(earlier, skipped, rows, WIDTH)[0], 0.0)
    if dropout is not None:
        keep = keep_for_rows(load_seed(dropout), 0, rows, 0, COLUMNS)
        values = tl.where(keep, values * dropout.scale, 0.0)
    if SCALES:
        values *= _row_factors(scales, rows, row_count)
        if scales.learned is not None:
            values *= _parameter(scales.learned, rows, columns, WIDTH)
    if residual is not None:
        values += skipped
    # The sum is normalised as it is stored and as backward sees it. Two dtypes sum to float32.
    if not WIDENS:
        values = values.to(x.start.dtype.element_ty)
    if total is not None:
        tl.store(total + offsets, values, inside)

    if NORMALISES:
        result, mean, inverse_std = _normalise(norm, values.to(tl.float32), rows, WIDTH)
    if normed is not None:
        tl.store(normed + offsets, result, inside)
    if rounded is not None:
        tl.store(rounded + offsets, result, inside)
    if statistics is not None:
        _store_pair(statistics, rows, row_count, mean, inverse_std)


@triton.jit
def _normalise(norm: Norm, values: tl.tensor, rows: tl.tensor, WIDTH: tl.constexpr) -> tuple:
    """The result, and each row's mean and inverse standard deviation."""
    columns = tl.arange(0, values.shape[1])
    if norm.RMS:
        mean = tl.zeros(rows.shape, tl.float32)
        inverse_std = tl.rsqrt(tl.sum(values * values, 1) / WIDTH + norm.eps)
        result = values * inverse_std[:, None]
    else:
        mean = tl.sum(values, 1) / WIDTH
        centred = values - mean[:, None]
        if WIDTH < values.shape[1]:
            centred = tl.where(columns[None, :] < WIDTH, centred, 0.0)
        # Correct the mean's rounding error, which normalising would magnify in a constant row.
        drift = tl.sum(centred, 1) / WIDTH
        variance = tl.sum(centred * centred, 1) / WIDTH - drift * drift
        inverse_std = tl.rsqrt(tl.where(variance < 0, 0.0, variance) + norm.eps)
        result = (centred - drift[:, None]) * inverse_std[:, None]
        mean += drift
    if norm.weight is not None:
        result *= _parameter(norm.weight, rows, columns, WIDTH, norm.OFFSET)
    if norm.bias is not None:
        result += _parameter(norm.bias, rows, columns, WIDTH)
    return result, mean, inverse_std


@triton.jit(do_not_specialize=["row_count"])
def layer_norm_backward(
    grad_normed: Matrix,
    grad_rounded: Matrix,
    total: Matrix,
    statistics: tl.tensor,
    weight: tl.tensor,
    terms: tl.tensor,
    grad_sum: Matrix,
    x: Matrix,
    dropout: Dropout,
    scales: Scales,
    grad_x: tl.tensor,
    grad_residual: tl.tensor,
    partials: tl.tensor,
    x_partials: tl.tensor,
    row_count: tl.tensor,
    SCALES: tl.constexpr,
    SUMS_WEIGHT: tl.constexpr,
    SUMS_BIAS: tl.constexpr,
    RMS: tl.constexpr,
    OFFSET: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """`x` is given for LayerScale's gradient."""
    SUMS_SCALE: tl.constexpr = x is not None
    TO_BRANCH: tl.constexpr = grad_x is not None or SUMS_SCALE
    TO_INPUTS: tl.constexpr = grad_residual is not None or TO_BRANCH
    first_column = 0 if WIDTH <= COLUMNS else tl.program_id(1) * COLUMNS
    columns = first_column + tl.arange(0, COLUMNS)
    if dropout is not None:
        seeded = load_seed(dropout)
    weight_sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    bias_sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    scale_sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    x_sums = tl.zeros((ROWS, COLUMNS), tl.float32)  # for the bias of the linear map that made x

    for tile in range(tl.program_id(0), tl.cdiv(row_count, ROWS), tl.num_programs(0)):
        rows = tl.cast(tile, tl.int64) * ROWS + tl.arange(0, ROWS)
        inside = (rows < row_count)[:, None] & (columns < WIDTH)[None, :]
        if TO_INPUTS and grad_sum is not None:
            direct = load_tile(grad_sum, rows, columns, inside)
        if grad_normed is not None:
            incoming = _load_both(grad_normed, grad_rounded, rows, columns, inside)
            if TO_INPUTS or SUMS_WEIGHT:
                mean, inverse_std = _load_pair(statistics, rows, row_count)
                unit = (load_tile(total, rows, columns, inside).to(tl.float32) - mean) * inverse_std
            if SUMS_WEIGHT:
                weight_sums += incoming * unit
            if SUMS_BIAS:
                bias_sums += incoming

        if TO_INPUTS:
            if grad_normed is None:
                grad = direct.to(tl.float32)
            else:
                scaled = incoming
                if weight is not None:
                    scaled *= _parameter(weight, rows, columns, WIDTH, OFFSET)
                if terms is None:
                    shift = 0.0 if RMS else tl.sum(scaled, 1)[:, None] / WIDTH
                    stretch = tl.sum(scaled * unit, 1)[:, None] / WIDTH
                else:
                    shift, stretch = _load_pair(terms, rows, row_count)
                grad = (scaled - shift - unit * stretch) * inverse_std
                if grad_sum is not None:
                    grad += direct.to(tl.float32)
            offsets = rows[:, None] * WIDTH + columns[None, :]
            if grad_residual is not None:
                tl.store(grad_residual + offsets, grad, inside)

        if TO_BRANCH:
            if dropout is not None:
                keep = keep_for_rows(seeded, 0, rows, first_column, COLUMNS)
                grad = tl.where(keep, grad * dropout.scale, 0.0)
            if SCALES:
                grad *= _row_factors(scales, rows, row_count)
                if SUMS_SCALE:
                    scale_sums += grad * load_tile(x, rows, columns, inside).to(tl.float32)
                if scales.learned is not None:
                    grad *= _parameter(scales.learned, rows, columns, WIDTH)
            if grad_x is not None:
                tl.store(grad_x + offsets, grad, inside)
            if x_partials is not None:
                x_sums += grad

    if partials is not None:
        OF_NORM: tl.constexpr = (SUMS_WEIGHT + SUMS_BIAS) * WIDTH
        own = partials + tl.program_id(0) * (OF_NORM + SUMS_SCALE * WIDTH) + columns
        if SUMS_WEIGHT:
            tl.store(own, tl.sum(weight_sums, 0), columns < WIDTH)
        if SUMS_BIAS:
            tl.store(own + SUMS_WEIGHT * WIDTH, tl.sum(bias_sums, 0), columns < WIDTH)
        if SUMS_SCALE:
            tl.store(own + OF_NORM, tl.sum(scale_sums, 0), columns < WIDTH)
    if x_partials is not None:
        own = x_partials + tl.program_id(0) * WIDTH + columns
        tl.store(own, tl.sum(x_sums, 0), columns < WIDTH)


@triton.jit(do_not_specialize=["row_count"])
def layer_norm_row_terms(
    grad_normed: Matrix,
    grad_rounded: Matrix,
    total: Matrix,
    statistics: tl.tensor,
    weight: tl.tensor,
    terms: tl.tensor,
    row_count: tl.tensor,
    RMS: tl.constexpr,
    OFFSET: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The terms of rows too wide for one tile, so that backward can take them block by block."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    mean, inverse_std = _load_pair(statistics, rows, row_count)
    shifts = tl.zeros((ROWS, COLUMNS), tl.float32)
    stretches = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first_column in range(0, WIDTH, COLUMNS):
        columns = first_column + tl.arange(0, COLUMNS)
        inside = (rows < row_count)[:, None] & (columns < WIDTH)[None, :]
        scaled = _load_both(grad_normed, grad_rounded, rows, columns, inside)
        unit = (load_tile(total, rows, columns, inside).to(tl.float32) - mean) * inverse_std
        if weight is not None:
            scaled *= _parameter(weight, rows, columns, WIDTH, OFFSET)
        if not RMS:
            shifts += scaled
        stretches += scaled * unit
    _store_pair(terms, rows, row_count, tl.sum(shifts, 1) / WIDTH, tl.sum(stretches, 1) / WIDTH)


@triton.jit
def _load_both(
    first: Matrix, second: Matrix, rows: tl.tensor, columns: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    """The result's gradient plus, if it was used, that of its half-precision copy."""
    tile = load_tile(first, rows, columns, inside).to(tl.float32)
    if second is not None:
        tile += load_tile(second, rows, columns, inside).to(tl.float32)
    return tile


@triton.jit
def _parameter(
    vector: tl.tensor, rows: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr,
    OFFSET: tl.constexpr = False,
) -> tl.tensor:  # fmt: skip
    """A parameter, loaded once for each row, as a broadcast would go through shared memory."""
    tile = load_tile(Matrix(vector, 0, 1), rows, columns, columns[None, :] < WIDTH).to(tl.float32)
    return 1 + tile if OFFSET else tile


@triton.jit
def _row_factors(scales: Scales, rows: tl.tensor, row_count: tl.tensor) -> tl.tensor:
    """The constant scale, and with stochastic depth a column vector that is 0 in dropped rows."""
    factors = scales.constant
    if scales.seed is not None:
        places = rows[:, None]
        if scales.places is not None:
            places = tl.load(scales.places + places, places < row_count, other=0)
        sequences = places // decode_size(scales.stride) % decode_size(scales.batch)
        path = load_seed(Dropout(scales.seed, scales.threshold, scales.keep_scale))
        factors = tl.where(keep_for_sequences(path, sequences), factors * path.scale, 0.0)
    return factors


@triton.jit
def _load_pair(
    pairs: tl.tensor, rows: tl.tensor, row_count: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Two numbers for each row, as column vectors."""
    first, inside = pairs + 2 * rows[:, None], rows[:, None] < row_count
    return tl.load(first, inside, other=0.0), tl.load(first + 1, inside, other=0.0)


@triton.jit
def _store_pair(
    pairs: tl.tensor, rows: tl.tensor, row_count: tl.tensor, first: tl.tensor, second: tl.tensor
) -> None:
    tl.store(pairs + 2 * rows, first, rows < row_count)
    tl.store(pairs + 2 * rows + 1, second, rows < row_count)
