"""The queries' gradient. A program holds a tile of them, and streams the keys past it."""

import triton
import triton.language as tl

from fastattn.kernels.attention import grid, ranges
from fastattn.kernels.attention.call import Problem
from fastattn.kernels.attention.delta import (
    delta_of_output,
    delta_of_sums,
    less_grad_lse,
    row_sums,
    store_delta,
)
from fastattn.kernels.attention.gradients import (
    Incoming,
    KeySide,
    QuerySide,
    Terms,
    grad_scores,
    load_key_side,
    load_query_side,
    tile_terms,
)
from fastattn.kernels.attention.ranges import Walk
from fastattn.kernels.attention.rows import (
    Rows,
    Sequence,
    key_rows,
    open_sequence,
    query_rows,
    store_block,
    store_column_sums,
)
from fastattn.kernels.common.dot import dot
from fastattn.kernels.common.dropout import Dropout, load_seed
from fastattn.kernels.common.views import View


@triton.jit
def attention_grad_query(
    problem: Problem,
    dropout: Dropout | None,
    incoming: Incoming,
    output: View | None,
    grad_query: View | None,
    sink_terms: View | None,
    partials: tl.tensor | None,
    searched: tl.tensor | None,
) -> None:
    """Without `output`, delta comes from the weights."""
    number, head, tile, slot = grid.owned_queries(problem, searched, SHARING=1)
    sequence = open_sequence(problem, number)
    first, key_head = tile * problem.QUERIES, head // problem.GROUP
    if problem.query_offsets is not None:
        if first >= sequence.queries:
            zeros = tl.zeros((1, problem.BLOCK), tl.float32)
            store_column_sums(partials, slot, problem.heads, head, zeros, problem.DIM)
            return
    queries = query_rows(problem, sequence, head, tile, EDGE=True)
    q = load_query_side(problem, incoming, queries)
    if dropout is not None:
        dropout = load_seed(dropout)
    span = ranges.key_span(problem, sequence, first, first + problem.QUERIES)
    plain, edges, live = ranges.walks(problem, sequence, span, queries, head, OWNS_KEYS=False)

    if output is None:
        delta = _delta_of_weights(problem, dropout, incoming, sequence, q, live)
    else:
        delta = delta_of_output(problem, incoming, output, queries)
    delta = less_grad_lse(incoming, q, delta)
    store_delta(problem, incoming, sink_terms, q, delta)

    if grad_query is not None:
        total = tl.zeros((problem.QUERIES, problem.BLOCK), tl.float32)
        for step in range(plain.count):
            key_tile, plain = ranges.advance(plain, step)
            k = load_key_side(problem, key_rows(problem, sequence, key_head, key_tile, EDGE=False))
            terms = tile_terms(problem, dropout, incoming, sequence, q, k, EDGE=False)
            total = add_keys(problem, terms, delta, k, total)
        for step in range(edges.count):
            key_tile, edges = ranges.advance(edges, step)
            k = load_key_side(problem, key_rows(problem, sequence, key_head, key_tile, EDGE=True))
            terms = tile_terms(problem, dropout, incoming, sequence, q, k, EDGE=True)
            total = add_keys(problem, terms, delta, k, total)
        store_total(problem, queries, total, grad_query, partials, slot)


@triton.jit
def store_total(
    problem: Problem, queries: Rows, total: tl.tensor, grad_query: View,
    partials: tl.tensor | None, slot: tl.tensor,
) -> None:  # fmt: skip
    total *= problem.scale
    store_block(problem, grad_query, queries, total)
    real = tl.where(queries.valid[:, None], total, 0.0)
    store_column_sums(partials, slot, problem.heads, queries.head, real, problem.DIM)


@triton.jit
def _delta_of_weights(
    problem: Problem, dropout: Dropout | None, incoming: Incoming, sequence: Sequence, q: QuerySide,
    live: Walk,
) -> tl.tensor:  # fmt: skip
    """Delta from the recomputed weights, which takes an extra pass over the keys."""
    weighted = tl.zeros((problem.QUERIES,), tl.float32)
    total, key_head = weighted, q.rows.head // problem.GROUP
    for step in range(live.count):
        key_tile, live = ranges.advance(live, step)
        k = load_key_side(problem, key_rows(problem, sequence, key_head, key_tile, EDGE=True))
        sums = row_sums(tile_terms(problem, dropout, incoming, sequence, q, k, EDGE=True))
        weighted, total = weighted + sums[0], total + sums[1]
    return delta_of_sums(problem, q, (weighted, total))


@triton.jit
def add_keys(
    problem: Problem, terms: Terms, delta: tl.tensor, k: KeySide, total: tl.tensor
) -> tl.tensor:
    grad_qk = (grad_scores(terms, delta) * terms.softcap_derivative).to(k.key.dtype)
    return dot(grad_qk, k.key, total, problem.PRECISION)
