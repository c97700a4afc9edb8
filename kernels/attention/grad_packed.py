"""All three gradients of packed sentences in one launch, on tiles that a short one fills.

A program owns one tile of a sentence twice over: its queries, and then its keys. What the second
half reads is still in the cache. It can't wait for other programs' deltas, so it makes its own.
"""

import triton
import triton.language as tl

from fastattn.kernels.attention import ranges
from fastattn.kernels.attention.call import Problem
from fastattn.kernels.attention.delta import (
    delta_of_output,
    delta_of_sums,
    less_grad_lse,
    row_sums,
    store_delta,
)
from fastattn.kernels.attention.grad_key_value import (
    add_queries,
    store_partials,
    store_totals,
    transposed_terms,
    zero_totals,
)
from fastattn.kernels.attention.grad_query import add_keys, store_total
from fastattn.kernels.attention.gradients import (
    Incoming,
    QuerySide,
    load_key_side,
    load_query_side,
    tile_terms,
)
from fastattn.kernels.attention.rows import (
    Sequence,
    key_rows,
    open_sequence,
    query_rows,
    store_column_sums,
    with_validity,
)
from fastattn.kernels.common.dropout import Dropout, load_seed
from fastattn.kernels.common.views import View, decode_size


@triton.jit
def attention_grad_packed(
    problem: Problem,
    dropout: Dropout | None,
    incoming: Incoming,
    output: View,
    grad_query: View,
    sink_terms: View | None,
    query_partials: tl.tensor | None,
    grad_key: View | None,
    grad_value: View | None,
    key_partials: tl.tensor | None,
    value_partials: tl.tensor | None,
) -> None:
    heads = problem.heads // problem.GROUP
    tile_count = tl.maximum(
        tl.cdiv(decode_size(problem.queries), problem.QUERIES),
        tl.cdiv(decode_size(problem.keys), problem.KEYS),
    )
    tile, rest = tl.program_id(0) % tile_count, tl.program_id(0) // tile_count
    sequence, key_head = open_sequence(problem, rest // heads), rest % heads
    first_query, first_key = tile * problem.QUERIES, tile * problem.KEYS
    slot = sequence.number * tile_count + tile
    if (first_query >= sequence.queries) & (first_key >= sequence.keys):
        zeros = zero_totals(problem, ROWS=1)
        for member in range(problem.GROUP):
            head = key_head * problem.GROUP + member
            store_column_sums(query_partials, slot, problem.heads, head, zeros[0], problem.DIM)
        store_partials(problem, zeros, key_partials, value_partials, slot, key_head)
        return
    if dropout is not None:
        dropout = load_seed(dropout)

    span = ranges.key_span(problem, sequence, first_query, first_query + problem.QUERIES)
    for member in range(problem.GROUP):
        queries = query_rows(problem, sequence, key_head * problem.GROUP + member, tile, EDGE=True)
        q = load_query_side(problem, incoming, queries)
        delta = _of_output(problem, incoming, sequence, output, q)
        total = tl.zeros((problem.QUERIES, problem.BLOCK), tl.float32)
        for key_tile in range(span.first, span.last):
            k = load_key_side(problem, key_rows(problem, sequence, key_head, key_tile, EDGE=True))
            terms = tile_terms(problem, dropout, incoming, sequence, q, k, EDGE=True)
            delta += _of_weights(problem, sequence, q, row_sums(terms))
            total = add_keys(problem, terms, delta, k, total)
        store_delta(problem, incoming, sink_terms, q, delta)
        store_total(problem, queries, total, grad_query, query_partials, slot)

    own = load_key_side(problem, key_rows(problem, sequence, key_head, tile, EDGE=True))
    span = ranges.query_span(problem, sequence, first_key, first_key + problem.KEYS)
    totals = zero_totals(problem, problem.KEYS)
    for member in range(problem.GROUP):
        head = key_head * problem.GROUP + member
        for query_tile in range(span.first, span.last):
            queries = query_rows(problem, sequence, head, query_tile, EDGE=True)
            q = load_query_side(problem, incoming, queries)
            delta = _of_output(problem, incoming, sequence, output, q)
            terms = transposed_terms(problem, dropout, incoming, sequence, q, own, EDGE=True)
            delta += _of_weights(problem, sequence, q, row_sums(terms, TRANSPOSED=True))
            totals = add_queries(problem, terms, delta, q, totals, grad_key, grad_value)
    totals = store_totals(problem, dropout, sequence, own.rows, totals, grad_key, grad_value)
    store_partials(problem, totals, key_partials, value_partials, slot, key_head)


# Delta is the sum of these two. A sentence whose keys fit one tile takes it from the weights.


@triton.jit
def _of_output(
    problem: Problem, incoming: Incoming, sequence: Sequence, output: View, q: QuerySide
) -> tl.tensor:
    rows = with_validity(q.rows, q.rows.valid & (sequence.keys > problem.KEYS))
    return less_grad_lse(incoming, q, delta_of_output(problem, incoming, output, rows))


@triton.jit
def _of_weights(problem: Problem, sequence: Sequence, q: QuerySide, sums: tl.tuple) -> tl.tensor:
    return tl.where(sequence.keys > problem.KEYS, 0.0, delta_of_sums(problem, q, sums))
