"""The attention weights, recomputed from the forward pass's statistics and dropout seed."""

import triton
import triton.language as tl
from torch import Tensor

from fastattn.kernels.attention import ranges, softmax
from fastattn.kernels.attention.call import Call, Problem
from fastattn.kernels.attention.masks import dropout_mask, masked_scores, score_address
from fastattn.kernels.attention.rows import key_rows, load_block, open_sequence, query_rows
from fastattn.kernels.common.device import cdiv
from fastattn.kernels.common.dropout import Dropout, load_seed
from fastattn.kernels.common.views import View, decode_size, view


def weights_view(weights: Tensor) -> View:
    """A view of per-head weights, or of their mean, which is then broadcast over the heads."""
    return view(weights if weights.dim() == 4 else weights.unsqueeze(1))


def write_weights(call: Call, statistics: Tensor, weights: Tensor) -> None:
    """Fill (batch, heads, queries, keys) `weights`, or (batch, queries, keys) with their mean."""
    sizes = call.tiles("scores")
    averaged = 1 if weights.dim() == 4 else call.heads
    tile_count = cdiv(call.queries, sizes.queries) * cdiv(call.keys, sizes.keys)
    call.launch(
        attention_weights, (call.sequences * call.heads // averaged * tile_count,), sizes,
        view(statistics, vectors=False), weights_view(weights), AVERAGED=averaged,
    )  # fmt: skip


@triton.jit
def attention_weights(
    problem: Problem,
    dropout: Dropout | None,
    statistics: View,
    weights: View,
    AVERAGED: tl.constexpr,
) -> None:
    """A program writes one tile, the mean over AVERAGED heads."""
    key_tiles = tl.cdiv(decode_size(problem.keys), problem.KEYS)
    query_tiles = tl.cdiv(decode_size(problem.queries), problem.QUERIES)
    key_tile, rest = tl.program_id(0) % key_tiles, tl.program_id(0) // key_tiles
    query_tile, rest = rest % query_tiles, rest // query_tiles
    sequence = open_sequence(problem, rest * AVERAGED // problem.heads)
    first_head = rest * AVERAGED % problem.heads
    if dropout is not None:
        dropout = load_seed(dropout)

    total = tl.zeros((problem.QUERIES, problem.KEYS), tl.float32)
    for member in range(AVERAGED):
        head = first_head + member
        queries = query_rows(problem, sequence, head, query_tile, EDGE=True)
        if ranges.sees(problem, sequence, queries, key_tile):
            keys = key_rows(problem, sequence, head // problem.GROUP, key_tile, EDGE=True)
            query = load_block(problem, problem.query, queries)
            key = load_block(problem, problem.key, keys)
            scores, _ = masked_scores(problem, sequence, queries, query, keys, key, EDGE=True)
            tile = softmax.weights_from(
                problem, softmax.load_statistics(statistics, queries), scores
            )
            if dropout is not None:
                keep = dropout_mask(problem, dropout, sequence, queries, keys)
                tile = tl.where(keep, tile * dropout.scale, 0.0)
            total += tile

    pointers, inside = score_address(
        problem,
        weights,
        query_rows(problem, sequence, first_head, query_tile, EDGE=True),
        key_rows(problem, sequence, 0, key_tile, EDGE=False),
    )
    tl.store(pointers, (total * (1 / AVERAGED)).to(pointers.dtype.element_ty), inside)
