"""The queries' gradient. A program holds a tile of them, and streams the keys past it."""

import triton
import triton.language as tl

from fastattn.kernels.attention import ranges, softmax
from fastattn.kernels.attention.call import Problem
from fastattn.kernels.attention.gradients import (
    Incoming,
    KeySide,
    QuerySide,
    load_key_side,
    load_query_side,
    returned_gradient,
    tile_gradient,
)
from fastattn.kernels.attention.masks import dropout_mask, masked_scores
from fastattn.kernels.attention.ranges import Span
from fastattn.kernels.attention.rows import (
    REDUCTION_STEP,
    Rows,
    Sequence,
    key_rows,
    load_block,
    load_step,
    open_sequence,
    query_rows,
    scalar_pointers,
    store_block,
)
from fastattn.kernels.dropout import Dropout, load_seed
from fastattn.kernels.views import View, reveal


@triton.jit
def attention_grad_query(
    problem: Problem,
    dropout: Dropout | None,
    incoming: Incoming,
    output: View,
    grad_query: View | None,
    sink_terms: View | None,
) -> None:
    tile_count = tl.cdiv(reveal(problem.queries), problem.QUERIES)
    tile, rest = tile_count - 1 - tl.program_id(0) % tile_count, tl.program_id(0) // tile_count
    sequence, head = open_sequence(problem, rest // problem.heads), rest % problem.heads
    first, key_head = tile * problem.QUERIES, head // problem.GROUP
    if problem.query_offsets is not None:
        if first >= sequence.queries:
            return
    queries = query_rows(problem, sequence, head, tile, EDGE=True)
    q = load_query_side(problem, incoming, queries)
    if dropout is not None:
        dropout = load_seed(dropout)
    span = ranges.key_span(problem, sequence, first, first + problem.QUERIES)
    span = ranges.surveyed(problem, sequence, span, queries, head, OWNS_KEYS=False)

    delta = find_delta(problem, dropout, incoming, sequence, output, sink_terms, q, span)

    if grad_query is not None:
        total = tl.zeros((problem.QUERIES, problem.BLOCK), tl.float32)
        for key_tile in range(span.plain_first, span.plain_last):
            k = load_key_side(problem, key_rows(problem, sequence, key_head, key_tile, EDGE=False))
            total = add_keys(problem, dropout, incoming, sequence, q, delta, k, total, EDGE=False)
        for index in range(ranges.edge_count(span)):
            edge = ranges.edge_tile(span, index)
            if ranges.is_live(problem, sequence, edge, queries, head, OWNS_KEYS=False):
                k = load_key_side(problem, key_rows(problem, sequence, key_head, edge, EDGE=True))
                total = add_keys(
                    problem, dropout, incoming, sequence, q, delta, k, total, EDGE=True
                )
        store_block(problem, grad_query, queries, total * problem.scale)


@triton.jit
def find_delta(
    problem: Problem, dropout: Dropout | None, incoming: Incoming, sequence: Sequence, output: View,
    sink_terms: View | None, q: QuerySide, span: Span,
) -> tl.tensor:  # fmt: skip
    """Each row's delta, also stored for later kernels, with its term of the sinks' gradient."""
    queries = q.rows
    delta = _delta_of_output(problem, incoming, output, queries)
    if incoming.grad_weights is not None:
        delta += _delta_of_weights(problem, dropout, incoming, sequence, q, span)
    mine = queries.valid & (tl.program_id(1) == 0)
    tl.store(scalar_pointers(incoming.delta, queries, 1), delta, mine)
    if sink_terms is not None:
        terms = -delta * softmax.sink_weights(problem, q.statistics, queries)
        tl.store(scalar_pointers(sink_terms, queries, 1), terms, mine)
    return delta


@triton.jit
def _delta_of_output(
    problem: Problem, incoming: Incoming, output: View, queries: Rows
) -> tl.tensor:
    if problem.WIDE:
        delta = tl.zeros((problem.QUERIES,), tl.float32)
        for first in range(0, problem.VALUE_DIM, REDUCTION_STEP):
            a = load_step(output, queries, first, problem.VALUE_DIM)
            b = load_step(incoming.grad_output, queries, first, problem.VALUE_DIM)
            delta += tl.sum(a.to(tl.float32) * b.to(tl.float32), 1)
    else:
        a = load_block(problem, output, queries, VALUES=True)
        b = load_block(problem, incoming.grad_output, queries, VALUES=True)
        delta = tl.sum(a.to(tl.float32) * b.to(tl.float32), 1)
    return delta


@triton.jit
def _delta_of_weights(
    problem: Problem, dropout: Dropout | None, incoming: Incoming, sequence: Sequence, q: QuerySide,
    span: Span,
) -> tl.tensor:  # fmt: skip
    """A pass of its own over the keys: a mean over heads doesn't hold this head's weights."""
    delta = tl.zeros((problem.QUERIES,), tl.float32)
    for tile in range(span.first, span.last):
        if ranges.is_live(problem, sequence, tile, q.rows, q.rows.head, OWNS_KEYS=False):
            keys = key_rows(problem, sequence, q.rows.head // problem.GROUP, tile, EDGE=True)
            key = load_block(problem, problem.key, keys)
            scores, _ = masked_scores(problem, sequence, q.rows, q.query, keys, key, EDGE=True)
            terms = softmax.weights_from(problem, q.statistics, scores)
            terms *= returned_gradient(problem, incoming, q.rows, keys, TRANSPOSED=False)
            if dropout is not None:
                keep = dropout_mask(problem, dropout, sequence, q.rows, keys)
                terms = tl.where(keep, terms * dropout.scale, 0.0)
            delta += tl.sum(terms, 1)
    return delta


@triton.jit
def add_keys(
    problem: Problem, dropout: Dropout | None, incoming: Incoming, sequence: Sequence, q: QuerySide,
    delta: tl.tensor, k: KeySide, total: tl.tensor, EDGE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    _, grad_scores, slope = tile_gradient(problem, dropout, incoming, sequence, q, delta, k, EDGE)
    grad_products = (grad_scores * slope).to(k.key.dtype)
    return tl.dot(grad_products, k.key, total, input_precision=problem.PRECISION)
