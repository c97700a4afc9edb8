"""The RMSNorms of queries and keys and their rotation, in one pass over memory each way.

A row is what one norm covers: a head, or all the heads of a token. Each feature that rotates has a
partner, and its sign is -1 if it comes first of the two. With `unit = x * inverse_rms`,

    normed = unit * weight
    result = normed * cos + sign * partner(normed) * sin

    grad_normed = grad * cos - sign * partner(grad * sin)
    scaled = grad_normed * weight
    grad_x = inverse_rms * (scaled - unit * mean(scaled * unit))

The programs of a launch are divided among the query, the key and the value. The value is only
copied, out of a stacked projection or into its gradient.

A feature's partner is in the same thread's registers if pairs are interleaved, and is otherwise
read again from the cache, so threads trade nothing. Backward recomputes the norms' statistics, and
starts the sums for the stack's bias. Without norms, forward copies the value out so that the stack
isn't kept. With norms it is kept anyway, and a plan views it.
"""

from math import gcd
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastattn.kernels.common.column_sums import sum_columns
from fastattn.kernels.common.device import cdiv, gpu, launch, next_power_of_2
from fastattn.kernels.common.matrices import vector_argument
from fastattn.kernels.common.views import (
    View,
    across,
    constant,
    decode_size,
    encode_size,
    locate,
    view,
)
from fastattn.plans.shortcuts import offer_column_sums

THREAD_ELEMENTS = 16
REGISTERS = 128  # the limit per thread
RESIDENT_WARPS = 65536 // (32 * REGISTERS)  # how many an SM then runs at once


class Part(NamedTuple):
    """The query, the key or the value, as (batch, length, heads, dim) or (tokens, heads, dim)."""

    source: Tensor | None  # in backward, the result's gradient
    target: Tensor | None
    normalises: bool = False
    weight: Tensor | None = None
    x: Tensor | None = None  # in backward, what the norm was given
    grad_weight: Tensor | None = None


class Options(NamedTuple):
    cos: Tensor | None  # (length, r) or (batch or 1, length, r)
    sin: Tensor | None
    interleaved: bool
    eps: float
    offset: float  # added to the weights
    across_heads: bool


class Job(NamedTuple):
    """A part as the kernels receive it. Capitals are constants; None turns a step off."""

    source: Any
    target: Any
    x: Any
    weight: Any
    cos: Any
    sin: Any
    eps: Any
    offset: Any
    length: Any  # encoded, or None for packed tokens
    rows: Any  # encoded
    programs: Any  # encoded
    TOKEN_ROWS: Any
    WIDTH: Any  # of a row
    DIM: Any  # of a head
    ROTARY_DIM: Any  # how many of a head's features
    INTERLEAVED: Any
    ROWS: Any  # a tile's size
    COLUMNS: Any


NO_JOB = Job._make([None] * len(Job._fields))  # Triton 3.6 can't compare a job itself with None


class Tiling:
    """How one part is cut."""

    def __init__(self, part: Part, options: Options, warps: int) -> None:
        assert part.source is not None
        self.part, self.source, self.options, self.warps = part, part.source, options, warps
        batch, token_rows, self.length, width = self._as_rows(self.source).shape
        self.token_rows, self.width = int(token_rows), int(width)
        self.rows = batch * self.length * self.token_rows if self.width else 0
        self.columns = max(next_power_of_2(self.width), 2)
        self.tile_rows = max(32 * warps * THREAD_ELEMENTS // self.columns, 1)
        self.programs = cdiv(self.rows, self.tile_rows)

    def persist(self, all_features: int) -> tuple[Tensor | None, Tensor | None]:
        """Keep to this part's share of the programs that run at once, and return the buffers for
        their sums: for the norm's weight, and for the projection's bias.

        The programs step by whole tokens, so that a row of a tile is always the same head.
        """
        resident = gpu(self.source.device).sms * RESIDENT_WARPS // self.warps
        share = max(resident * self.token_rows * self.width // max(all_features, 1), 1)
        period = max(self.token_rows // gcd(self.token_rows, self.tile_rows), 1)
        self.programs = cdiv(min(self.programs, share), period) * period

        for_weight = for_bias = None
        if self.part.grad_weight is not None:
            for_weight = self.source.new_empty((self.programs, self.width), dtype=torch.float32)
        if (target := self.part.target) is not None and self.token_rows:
            tokens = self.programs * self.tile_rows // self.token_rows
            for_bias = offer_column_sums(target, target.dim() - 2, tokens)
        return for_weight, for_bias

    def job(self) -> Job:
        part, options = self.part, self.options
        rotary_dim = 0 if options.cos is None else int(options.cos.shape[-1])
        tables: Any = options.cos, options.sin
        cos, sin = (view(table.unsqueeze(-3)) if rotary_dim else None for table in tables)
        return Job(
            source=view(self._as_rows(self.source)),
            target=None if part.target is None else view(self._as_rows(part.target)),
            x=None if part.x is None else view(self._as_rows(part.x)),
            weight=vector_argument(part.weight),
            cos=cos,
            sin=sin,
            eps=options.eps if part.normalises else None,
            offset=options.offset or None,
            length=encode_size(self.length) if self.source.dim() == 4 else None,
            rows=encode_size(self.rows),
            programs=encode_size(self.programs),
            TOKEN_ROWS=constant(max(self.token_rows, 1)),
            WIDTH=constant(self.width),
            DIM=constant(self.source.shape[-1]),
            ROTARY_DIM=constant(rotary_dim),
            INTERLEAVED=constant(options.interleaved),
            ROWS=constant(self.tile_rows),
            COLUMNS=constant(self.columns),
        )

    def _as_rows(self, heads: Tensor) -> Tensor:
        """As (batch, a token's rows, length, width)."""
        if self.options.across_heads:
            heads = heads.flatten(-2).unsqueeze(-2)
        return (heads if heads.dim() == 4 else heads.unsqueeze(0)).transpose(1, 2)


def forward(query: Part, key: Part, value: Part, options: Options) -> None:
    """Fill the targets that are given."""
    tilings = _tilings(query, key, value, options)
    # Left to itself, the assembler would spill to fit two of the widest programs in an SM.
    is_widest = any(each and each.warps == RESIDENT_WARPS for each in tilings)
    _launch(rotary_forward, tilings, **{"maxnreg": REGISTERS} if is_widest else {})


def backward(query: Part, key: Part, value: Part, options: Options) -> None:
    """Fill the targets and the weights' gradients that are given."""
    tilings = _tilings(query, key, value, options)
    features = sum(each.token_rows * each.width for each in tilings if each)
    partials = [each.persist(features) if each else (None, None) for each in tilings]
    for_weights, for_biases = zip(*partials, strict=True)
    _launch(rotary_backward, tilings, *for_weights[:2], *for_biases, maxnreg=REGISTERS)
    for part, sums in zip((query, key, value), for_weights, strict=True):
        if sums is not None:
            sum_columns(sums, part.grad_weight, None)


def _tilings(query: Part, key: Part, value: Part, options: Options) -> list[Tiling | None]:
    """None for a part that has nothing to fill. A wide row gets more warps."""
    parts = query, key, value
    shapes = [part.source.shape for part in parts if part.source is not None]
    width = max(int(s[-1]) * (int(s[-2]) if options.across_heads else 1) for s in shapes)
    warps = min(max(next_power_of_2(width) // (32 * THREAD_ELEMENTS), 4), 16)
    plain = Options(None, None, False, 0.0, 0.0, False)
    return [
        None if part.target is None and part.grad_weight is None else Tiling(part, own, warps)
        for part, own in zip(parts, (options, options, plain), strict=True)
    ]


def _launch(kernel: Any, tilings: list[Tiling | None], *partials: Any, **limits: int) -> None:
    if given := [each for each in tilings if each]:
        grid, device = (sum(each.programs for each in given),), given[0].source.device
        jobs = (each.job() if each else NO_JOB for each in tilings)
        launch(kernel, grid, device, *jobs, *partials, num_warps=given[0].warps, **limits)


@triton.jit
def rotary_forward(query: Job, key: Job, value: Job) -> None:
    program = tl.program_id(0)
    program -= _forward(query, program)
    program -= _forward(key, program)
    if value.source is not None:
        _forward(value, program)


@triton.jit
def _forward(job: Job, program: tl.tensor) -> tl.tensor:
    """Do one tile, if the job has this program. Returns how many it has."""
    programs = decode_size(job.programs).to(tl.int32)
    if (0 <= program) & (program < programs):
        tile = _tile(job, program)
        x, partner = _load_pairs(job, _heads(job.source, tile), job.source.column, tile.inside)
        if job.eps is not None:
            inverse_rms = _inverse_rms(job, tile, x)
            x, partner = x * inverse_rms, partner * inverse_rms
        if job.weight is not None:
            weight, partners_weight = _load_weight(job)
            x, partner = x * weight, partner * partners_weight
        if job.ROTARY_DIM:
            cos, _ = _load_table(job, job.cos, tile)
            sin, _ = _load_table(job, job.sin, tile)
            x = _rotate(job, x, cos, partner * sin)
        _store(job, tile, x)
    return programs


@triton.jit
def rotary_backward(
    query: Job,
    key: Job,
    value: Job,
    query_weight_partials: tl.tensor,
    key_weight_partials: tl.tensor,
    query_partials: tl.tensor,
    key_partials: tl.tensor,
    value_partials: tl.tensor,
) -> None:
    program = tl.program_id(0)
    if query.source is not None:
        program -= _backward(query, query_weight_partials, query_partials, program)
    if key.source is not None:
        program -= _backward(key, key_weight_partials, key_partials, program)
    if value.source is not None:
        _backward(value, None, value_partials, program)


@triton.jit
def _backward(
    job: Job, weight_partials: tl.tensor, bias_partials: tl.tensor, program: tl.tensor
) -> tl.tensor:
    """Do this program's tiles, if the job has it. Returns how many programs it has."""
    programs = decode_size(job.programs).to(tl.int32)
    if (0 <= program) & (program < programs):
        weight_sums = tl.zeros((job.ROWS, job.COLUMNS), tl.float32)
        bias_sums = tl.zeros((job.ROWS, job.COLUMNS), tl.float32)  # of the projection that made x
        if job.weight is not None:
            weight, _partner = _load_weight(job)

        for index in range(program, tl.cdiv(decode_size(job.rows), job.ROWS), programs):
            tile = _tile(job, index)
            if job.eps is not None:
                x = _load(_heads(job.x, tile), job.x.column, _columns(job), tile.inside)
            source = _heads(job.source, tile)
            grad, partner = _load_pairs(job, source, job.source.column, tile.inside)
            if job.ROTARY_DIM:
                cos, _ = _load_table(job, job.cos, tile)
                _, partners_sin = _load_table(job, job.sin, tile)
                grad = _rotate(job, grad, cos, -partner * partners_sin)
            if job.eps is not None:
                inverse_rms = _inverse_rms(job, tile, x)
                unit = x * inverse_rms
                if weight_partials is not None:
                    weight_sums += grad * unit
                if job.weight is not None:
                    grad *= weight
                grad = (grad - unit * (tl.sum(grad * unit, 1)[:, None] / job.WIDTH)) * inverse_rms
            if job.target is not None:
                _store(job, tile, grad)
            if bias_partials is not None:
                bias_sums += grad

        if weight_partials is not None:
            columns = tl.arange(0, job.COLUMNS)
            own = weight_partials + program * job.WIDTH + columns
            tl.store(own, tl.sum(weight_sums, 0), columns < job.WIDTH)
        if bias_partials is not None:
            rows = program * job.ROWS + tl.arange(0, job.ROWS)[:, None]
            offsets = rows * job.WIDTH + _columns(job)
            tl.store(bias_partials + offsets, bias_sums, _columns(job) < job.WIDTH)
    return programs


class Tile(NamedTuple):
    """Where its rows lie, as column vectors."""

    batch: Any
    head: Any
    position: Any
    valid: Any
    inside: Any  # for each feature


@triton.jit
def _tile(job: Job, index: tl.tensor) -> Tile:
    """A token's heads are neighbours, so they find its row of the tables in the cache."""
    rows = tl.cast(index, tl.int64) * job.ROWS + tl.arange(0, job.ROWS)[:, None]
    position, valid = rows // job.TOKEN_ROWS, rows < decode_size(job.rows)
    batch, head = tl.zeros_like(rows), rows - position * job.TOKEN_ROWS
    if job.length is not None:
        batch = position // decode_size(job.length)
        position -= batch * decode_size(job.length)
    return Tile(batch, head, position, valid, valid & (_columns(job) < job.WIDTH))


@triton.jit
def _heads(heads: View, tile: Tile) -> tl.tensor:
    return locate(heads, tile.batch, tile.head, tile.position)


@triton.jit
def _columns(job: Job) -> tl.tensor:
    return tl.arange(0, job.COLUMNS)[None, :]


@triton.jit
def _features(job: Job) -> tl.tensor:
    """Each column's place in its head."""
    return _columns(job) if job.WIDTH == job.DIM else _columns(job) % job.DIM


@triton.jit
def _load(starts: tl.tensor, step: tl.tensor, columns: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(starts + columns.to(tl.int64) * step, inside, other=0.0).to(tl.float32)


@triton.jit
def _load_pairs(
    job: Job, starts: tl.tensor, step: tl.tensor, inside: tl.tensor, OF_A_HEAD: tl.constexpr = False
) -> tuple[tl.tensor, tl.tensor]:
    """A tile, and each feature's partner. A neighbour is in the same thread's registers. The other
    half is read again, from the cache, which is cheaper than to trade it between threads."""
    features = _features(job)
    columns = features if OF_A_HEAD else _columns(job)
    own = _load(starts, step, columns, inside)
    if job.ROTARY_DIM == 0:
        partner = own
    elif job.INTERLEAVED:
        even, odd = tl.split(tl.reshape(own, (job.ROWS, job.COLUMNS // 2, 2)))
        partner = tl.reshape(tl.join(odd, even), (job.ROWS, job.COLUMNS))
    else:
        HALF: tl.constexpr = job.ROTARY_DIM // 2
        others = columns + tl.where(features < HALF, HALF, -HALF)
        if (HALF | job.DIM) % 8 == 0:  # Triton 3.9 doesn't see that eight then go the same way
            others = tl.max_contiguous(tl.multiple_of(others, [1, 8]), [1, 8])
        if job.ROTARY_DIM < job.DIM:
            inside &= features < job.ROTARY_DIM
        partner = _load(starts, step, others, inside)
    return own, partner


@triton.jit
def _load_table(job: Job, table: View, tile: Tile) -> tuple[tl.tensor, tl.tensor]:
    inside = tile.inside & (_features(job) < job.ROTARY_DIM)
    return _load_pairs(job, _heads(table, tile), table.column, inside, OF_A_HEAD=True)


@triton.jit
def _load_weight(job: Job) -> tuple[tl.tensor, tl.tensor]:
    """Once for each row, as a broadcast would go through shared memory."""
    starts = job.weight + tl.zeros((job.ROWS, 1), tl.int32)
    own, partner = _load_pairs(job, starts, 1, _columns(job) < job.WIDTH)
    if job.offset is not None:
        own, partner = own + job.offset, partner + job.offset
    return own, partner


@triton.jit
def _inverse_rms(job: Job, tile: Tile, x: tl.tensor) -> tl.tensor:
    """Zero past the last row, where an `eps` of zero would put NaN into the sums."""
    return tl.where(tile.valid, tl.rsqrt(tl.sum(x * x, 1)[:, None] / job.WIDTH + job.eps), 0.0)


@triton.jit
def _rotate(job: Job, x: tl.tensor, cos: tl.tensor, across_pair: tl.tensor) -> tl.tensor:
    """`x * cos + sign * across_pair` for the features that rotate, and `x` for the rest."""
    features = _features(job)
    is_first = features % 2 == 0 if job.INTERLEAVED else features < job.ROTARY_DIM // 2
    rotated = x * cos + tl.where(is_first, -across_pair, across_pair)
    return rotated if job.ROTARY_DIM == job.DIM else tl.where(features < job.ROTARY_DIM, rotated, x)


@triton.jit
def _store(job: Job, tile: Tile, values: tl.tensor) -> None:
    tl.store(_heads(job.target, tile) + across(job.target, _columns(job)), values, tile.inside)
