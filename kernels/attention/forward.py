"""Attention's forward pass: a program holds a tile of queries and streams the keys past it."""

import triton
import triton.language as tl
from torch import Tensor

from fastattn.kernels.attention import decode, gaps, grid, ranges, softmax, tiles
from fastattn.kernels.attention.call import Call, Problem
from fastattn.kernels.attention.masks import dropout_mask, masked_scores
from fastattn.kernels.attention.rows import (
    Rows,
    Sequence,
    grouped_query_rows,
    key_rows,
    load_block,
    open_sequence,
    query_rows,
    store_block,
)
from fastattn.kernels.attention.softmax import Running
from fastattn.kernels.common.dot import dot
from fastattn.kernels.common.dropout import Dropout, load_seed
from fastattn.kernels.common.views import View, view


def forward(call: Call, output: Tensor, statistics: Tensor, lse: Tensor | None) -> None:
    """Fill `output`, the (batch, heads, queries, 2) `statistics` that backward needs, and `lse`."""
    # With few queries, the heads of a group share a tile, and so each load of a key.
    sharing = call.group if call.decoding else 1
    rows = call.queries * sharing
    if call.decoding:
        sizes = tiles.for_decoding(call.width, output.element_size(), rows)
    else:
        sizes = call.tiles("forward")
    each, searched = grid.programs_per_head(call, output.shape[2] * sharing, rows, sizes.queries)
    programs = call.heads // sharing * each

    splits = decode.split_count(call, programs * call.value_chunks)
    results = decode.partial_results(output, splits) if splits > 1 else (output, statistics)
    call.launch(
        attention_forward, (programs, call.value_chunks, splits), sizes, view(results[0]),
        view(results[1], vectors=False), None if splits > 1 else softmax.lse_view(lse), searched,
        SHARING=sharing, SPLIT=splits > 1,
    )  # fmt: skip
    if splits > 1:
        decode.merge(call, *results, output, statistics, lse)
    gaps.fill(call, by_query=[output], lse=lse)


@triton.jit
def attention_forward(
    problem: Problem,
    dropout: Dropout | None,
    output: View,
    statistics: View,
    lse: View | None,
    searched: tl.tensor | None,
    SHARING: tl.constexpr,
    SPLIT: tl.constexpr,
) -> None:
    number, head, tile, _ = grid.owned_queries(problem, searched, SHARING)
    sequence, first = open_sequence(problem, number), tile * problem.QUERIES
    if problem.query_offsets is not None:
        if first >= sequence.queries * SHARING:
            return
    if SHARING > 1:
        key_head = head
        queries = grouped_query_rows(problem, sequence, key_head, tile)
    else:
        key_head = head // problem.GROUP
        queries = query_rows(problem, sequence, head, tile, EDGE=True)
    query = load_block(problem, problem.query, queries)
    if dropout is not None:
        dropout = load_seed(dropout)

    end = tl.cdiv(first + problem.QUERIES, SHARING)
    span = ranges.key_span(problem, sequence, first // SHARING, end)
    if SPLIT:
        span = ranges.share(span, tl.program_id(2), tl.num_programs(2))
    plain, edges, _ = ranges.walks(problem, sequence, span, queries, queries.head, OWNS_KEYS=False)

    running = softmax.begin(problem, queries, counts_sinks=tl.program_id(2) == 0)
    for step in range(plain.count):
        key_tile, plain = ranges.advance(plain, step)
        keys = key_rows(problem, sequence, key_head, key_tile, EDGE=False)
        running = _attend(problem, dropout, sequence, queries, query, keys, running, EDGE=False)
    for step in range(edges.count):
        key_tile, edges = ranges.advance(edges, step)
        keys = key_rows(problem, sequence, key_head, key_tile, EDGE=True)
        running = _attend(problem, dropout, sequence, queries, query, keys, running, EDGE=True)

    factor, row_statistics = softmax.finish(problem, running.row_max, running.row_sum)
    if dropout is not None:
        factor *= dropout.scale
    if problem.UNCHECKED:
        was_in_range = tl.load(problem.cache_lengths + number) == sequence.keys
        factor = tl.where(was_in_range, factor, float("nan"))
    if SPLIT:
        queries = decode.partial_rows(queries)
    store_block(problem, output, queries, running.output * factor[:, None], VALUES=True)
    softmax.store_statistics(statistics, lse, queries, row_statistics)


@triton.jit
def _attend(
    problem: Problem, dropout: Dropout | None, sequence: Sequence, queries: Rows, query: tl.tensor,
    keys: Rows, running: Running, EDGE: tl.constexpr,
) -> Running:  # fmt: skip
    key = load_block(problem, problem.key, keys)
    value = load_block(problem, problem.value, keys, VALUES=True)
    scores, _ = masked_scores(problem, sequence, queries, query, keys, key, EDGE)
    weights, running = softmax.advance(problem, running, scores, EDGE)
    if dropout is not None:
        weights = tl.where(dropout_mask(problem, dropout, sequence, queries, keys), weights, 0.0)
    output = dot(weights.to(value.dtype), value, running.output, problem.PRECISION)
    return Running(running.row_max, running.row_sum, output)
