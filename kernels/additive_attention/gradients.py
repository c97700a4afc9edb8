"""The gradients of query, key and score_weight, from the scores'. One tanh serves all three.

Columns are independent. A program therefore owns a few columns of a block of keys, holds their
gradient in registers, and streams the queries past them. Up to 128 keys it sees every term of a
query's gradient too; longer sources leave one partial sum for each block.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastattn.kernels.additive_attention.factoring import (
    LARGEST_INPUT,
    SMALLEST_INPUT,
    factors,
    falling,
    rising,
)
from fastattn.kernels.common.activations import reciprocal, tanh
from fastattn.kernels.common.column_sums import sum_columns
from fastattn.kernels.common.device import cdiv, launch, tile_for
from fastattn.kernels.common.views import across, decode_size, locate
from fastattn.kernels.local_attention.call import (
    Call,
    Gradients,
    Problem,
    load_rows,
    load_score_weight,
    store_rows,
)
from fastattn.kernels.local_attention.windows import unpadded

COLUMNS = tl.constexpr(32)
KEYS_PER_WARP = 32


def write_gradients(call: Call, grad_scores: Tensor, gradients: Gradients) -> None:
    batch, queries, keys = grad_scores.shape
    dim = call.key.shape[2]
    block = tile_for(keys, KEYS_PER_WARP, 128)
    blocks = cdiv(keys, block)
    grad_query, partials = gradients.query, None
    if grad_query is not None and blocks != 1:
        grad_query = call.scratch(batch, blocks, queries, dim)
    if gradients.score_weight is not None:
        partials = call.scratch(batch * blocks, dim)
    launch(
        additive_gradients, (batch * blocks, cdiv(dim, COLUMNS.value)), grad_scores.device,
        call.problem(keys, vectors=False), grad_scores, grad_query, gradients.key, partials,
        KEYS=block, FACTORED=factors(call.query.dtype), num_warps=block // KEYS_PER_WARP,
    )  # fmt: skip
    if grad_query is not gradients.query:
        gradients.query.copy_(torch.sum(grad_query, 1))
    if partials is not None:
        sum_columns(partials, gradients.score_weight, None)


# Vector stores would give a thread several columns, and each query's gradient a sum across lanes.
@triton.jit(do_not_specialize_on_alignment=["grad_key"])
def additive_gradients(
    problem: Problem, grad_scores: tl.tensor, grad_query: tl.tensor | None,
    grad_key: tl.tensor | None, partials: tl.tensor | None, KEYS: tl.constexpr,
    FACTORED: tl.constexpr,
) -> None:  # fmt: skip
    keys, steps = decode_size(problem.keys), tl.arange(0, KEYS)
    batch = tl.program_id(0) // tl.cdiv(keys, KEYS)
    first = tl.program_id(0) % tl.cdiv(keys, KEYS) * KEYS
    positions, inside = first + steps, steps < keys - first
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    real = unpadded(problem, batch, positions, inside)
    key = load_rows(problem.key, batch, positions[:, None], real[:, None], columns, problem.DIM)

    grad_scores += batch.to(tl.int64) * decode_size(problem.queries) * keys + positions
    block = (batch, columns, key, grad_scores, inside)
    if FACTORED and _within_bounds(problem, batch, key, columns):
        key_sums, weight_sums = _stream_queries(problem, block, grad_query, FACTORED=True)
    else:
        key_sums, weight_sums = _stream_queries(problem, block, grad_query, FACTORED=False)

    if grad_key is not None:
        grad_key += (batch.to(tl.int64) * keys + first) * problem.DIM
        store_rows(grad_key, steps[:, None], inside[:, None], columns, problem.DIM, key_sums)
    if partials is not None:
        store_rows(partials, tl.program_id(0).to(tl.int64), True, columns, problem.DIM, weight_sums)


@triton.jit
def _within_bounds(
    problem: Problem, batch: tl.tensor, key: tl.tensor, columns: tl.tensor
) -> tl.tensor:
    STEP: tl.constexpr = key.shape[0] // 4
    queries, sizes = decode_size(problem.queries), tl.zeros((STEP, COLUMNS), tl.float32)
    for first in range(0, queries, STEP):
        rows = first + tl.arange(0, STEP)[:, None]
        query = load_rows(problem.query, batch, rows, rows < queries, columns, problem.DIM)
        sizes = tl.maximum(sizes, tl.abs(query))
    largest = tl.max(tl.maximum(tl.max(sizes, 0), tl.max(tl.abs(key), 0)), 0)
    return (largest >= SMALLEST_INPUT) & (largest <= LARGEST_INPUT)


@triton.jit
def _stream_queries(
    problem: Problem, block: tl.tuple, grad_query: tl.tensor | None, FACTORED: tl.constexpr
) -> tuple:
    """Store each query's gradient, and return those of the keys and of score_weight."""
    columns, key = block[1], block[2]
    queries, scale = decode_size(problem.queries), load_score_weight(problem, columns)
    if FACTORED:
        key, scale = falling(key), 4 * scale

    key_sums, weight_sums = tl.zeros(key.shape, tl.float32), tl.zeros(key.shape, tl.float32)
    next_query, next_gradient = _load_query(problem, block, 0)
    for index in range(queries):
        # An SM holds too few of these warps to hide a load's latency, so prefetch the next query.
        query, gradient = next_query.to(tl.float32), next_gradient[:, None]
        next_query, next_gradient = _load_query(problem, block, index + 1)
        if FACTORED:
            query = rising(query)
            inverse = reciprocal(query + key)
            # (1 + tanh) / 2 and (1 - tanh) / 2. Their product doesn't cancel as 1 - tanh**2 does.
            above, below = query * inverse, key * inverse
            hidden, grad_sum = above - below, gradient * above * below
        else:
            hidden = tanh(query + key)
            grad_sum = gradient * (1 - hidden * hidden)
        key_sums += grad_sum
        weight_sums += gradient * hidden
        if grad_query is not None:
            row = tl.program_id(0).to(tl.int64) * queries + index
            total = tl.sum(grad_sum, 0, keep_dims=True) * scale
            store_rows(grad_query, row, True, columns, problem.DIM, total)
    return key_sums * scale, tl.sum(weight_sums, 0, keep_dims=True)


@triton.jit
def _load_query(problem: Problem, block: tl.tuple, index: tl.tensor) -> tuple:
    """A query and its scores' gradient. The caller casts it later, as a cast waits for the load."""
    batch, columns, _, grad_scores, inside = block
    exists = index < decode_size(problem.queries)
    pointers = locate(problem.query, 0, batch, index) + across(problem.query, columns)
    query = tl.load(pointers, exists & (columns < problem.DIM), other=0.0)
    offset = tl.cast(index, tl.int64) * decode_size(problem.keys)
    return query, tl.load(grad_scores + offset, exists & inside, other=0.0)
