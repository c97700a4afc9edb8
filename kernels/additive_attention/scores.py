"""The scores, `score_weight . tanh(query + key)`.

A program is one warp with a lane for each column, so that every thread holds the whole tile of
queries by keys. Each exponential then serves a row or a column of the tile without leaving its
registers, and the lanes are reduced once, at the end.
"""

import triton
import triton.language as tl
from torch import Tensor

from fastattn.kernels.additive_attention.factoring import (
    LARGEST_INPUT,
    LARGEST_WEIGHT,
    factors,
    falling,
    rising,
)
from fastattn.kernels.common.activations import reciprocal, tanh
from fastattn.kernels.common.device import cdiv, launch
from fastattn.kernels.common.views import decode_size
from fastattn.kernels.local_attention.call import Call, Problem, load_rows, load_score_weight
from fastattn.kernels.local_attention.windows import unpadded

TILE = tl.constexpr(8)  # queries, and keys
LANES = tl.constexpr(32)


def write_scores(call: Call, scores: Tensor) -> None:
    """Fill the contiguous (batch, queries, keys) `scores`, with -inf for padding."""
    batch, queries, keys = scores.shape
    # Vector loads would give a thread several columns, and spread the tile across the lanes.
    launch(
        additive_scores, (batch * cdiv(queries, TILE.value) * cdiv(keys, TILE.value),),
        scores.device, call.problem(keys, vectors=False), scores,
        FACTORED=factors(call.query.dtype), num_warps=1,
    )  # fmt: skip


@triton.jit
def additive_scores(problem: Problem, scores: tl.tensor, FACTORED: tl.constexpr) -> None:
    queries, keys = decode_size(problem.queries), decode_size(problem.keys)
    key_tiles, query_tiles = tl.cdiv(keys, TILE), tl.cdiv(queries, TILE)
    key_tile, rest = tl.program_id(0) % key_tiles, tl.program_id(0) // key_tiles
    batch = rest // query_tiles
    rows = rest % query_tiles * TILE + tl.arange(0, TILE)
    positions = key_tile * TILE + tl.arange(0, TILE)
    real = unpadded(problem, batch, positions, positions < keys)
    tile = (batch, tl.minimum(rows, queries - 1), positions, real)

    terms = tl.zeros((TILE, TILE, LANES), tl.float32)
    pending = tl.max(real.to(tl.int32), 0) > 0
    if FACTORED:
        if pending:
            terms, pending = _factored_terms(problem, tile)
    if pending:
        terms = _direct_terms(problem, tile)

    offsets = (batch.to(tl.int64) * queries + rows[:, None]) * keys + positions[None, :]
    inside = (rows < queries)[:, None] & (positions < keys)[None, :]
    tl.store(scores + offsets, tl.where(real[None, :], tl.sum(terms, 2), -float("inf")), inside)


@triton.jit
def _load_columns(problem: Problem, tile: tl.tuple, first: tl.tensor) -> tuple:
    """Queries, keys and score_weight, which broadcast to (queries, keys, lanes)."""
    batch, rows, positions, real = tile
    columns = first + tl.arange(0, LANES)[None, None, :]
    query = load_rows(problem.query, batch, rows[:, None, None], True, columns, problem.DIM)
    key = load_rows(
        problem.key, batch, positions[None, :, None], real[None, :, None], columns, problem.DIM
    )
    return query, key, load_score_weight(problem, columns)


@triton.jit
def _direct_terms(problem: Problem, tile: tl.tuple) -> tl.tensor:
    terms = tl.zeros((TILE, TILE, LANES), tl.float32)
    for first in range(0, problem.DIM, LANES):
        query, key, score_weight = _load_columns(problem, tile, first)
        terms += score_weight * tanh(query + key)
    return terms


@triton.jit
def _factored_terms(problem: Problem, tile: tl.tuple) -> tuple:
    """The terms, and whether an input was out of bounds. Checking in this loop saves a pass."""
    terms = tl.zeros((TILE, TILE, LANES), tl.float32)
    weight_sum = tl.zeros((1, 1, LANES), tl.float32)
    largest = tl.zeros((1, 1, LANES), tl.float32)
    for first in range(0, problem.DIM, 2 * LANES):
        top, bottom, weight, size = _fraction(problem, tile, first)
        next_top, next_bottom, next_weight, next_size = _fraction(problem, tile, first + LANES)
        # Two fractions over a common denominator share their reciprocal.
        terms += (top * next_bottom + next_top * bottom) * reciprocal(bottom * next_bottom)
        weight_sum += weight + next_weight
        largest = tl.maximum(largest, tl.maximum(size, next_size))
    return weight_sum - 2 * terms, tl.max(largest) > LARGEST_INPUT


@triton.jit
def _fraction(problem: Problem, tile: tl.tuple, first: tl.tensor) -> tuple:
    """One column for each lane, whose term is `weight - 2 top / bottom`, and its largest input."""
    query, key, weight = _load_columns(problem, tile, first)
    size = tl.maximum(
        tl.maximum(
            tl.max(tl.abs(query), 0, keep_dims=True), tl.max(tl.abs(key), 1, keep_dims=True)
        ),
        tl.abs(weight) * (LARGEST_INPUT / LARGEST_WEIGHT),
    )
    key = falling(key)
    return weight * key, rising(query) + key, weight, size
