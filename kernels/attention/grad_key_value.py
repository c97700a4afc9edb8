"""The gradients of keys and values. A program holds a tile of them, and streams the queries."""

import triton
import triton.language as tl

from fastattn.kernels.attention import grid, ranges
from fastattn.kernels.attention.call import Problem
from fastattn.kernels.attention.delta import load_delta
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
from fastattn.kernels.attention.rows import (
    Rows,
    Sequence,
    key_rows,
    open_sequence,
    query_rows,
    store_block,
    store_column_sums,
    with_validity,
)
from fastattn.kernels.common.dot import dot
from fastattn.kernels.common.dropout import Dropout, load_seed
from fastattn.kernels.common.views import View


@triton.jit
def attention_grad_key_value(
    problem: Problem,
    dropout: Dropout | None,
    incoming: Incoming,
    grad_key: View | None,
    grad_value: View | None,
    key_partials: tl.tensor | None,
    value_partials: tl.tensor | None,
    searched: tl.tensor | None,
) -> None:
    number, key_head, tile, slot = grid.owned_keys(problem, searched)
    sequence, first = open_sequence(problem, number), tile * problem.KEYS
    if problem.key_offsets is not None:
        if first >= sequence.keys:
            zeros = zero_totals(problem, ROWS=1)
            store_partials(problem, zeros, key_partials, value_partials, slot, key_head)
            return
    keys = key_rows(problem, sequence, key_head, tile, EDGE=True)
    k = load_key_side(problem, keys)
    if dropout is not None:
        dropout = load_seed(dropout)
    band = ranges.query_span(problem, sequence, first, first + problem.KEYS)
    band = ranges.for_padding(problem, band, keys)

    totals = zero_totals(problem, problem.KEYS)
    for member in range(problem.GROUP):
        head = key_head * problem.GROUP + member
        plain, edges, _ = ranges.walks(problem, sequence, band, keys, head, OWNS_KEYS=True)
        for step in range(plain.count):
            query_tile, plain = ranges.advance(plain, step)
            queries = query_rows(problem, sequence, head, query_tile, EDGE=False)
            q, delta = load_query_side(problem, incoming, queries), load_delta(incoming, queries)
            terms = transposed_terms(problem, dropout, incoming, sequence, q, k, EDGE=False)
            totals = add_queries(problem, terms, delta, q, totals, grad_key, grad_value)
        for step in range(edges.count):
            query_tile, edges = ranges.advance(edges, step)
            queries = query_rows(problem, sequence, head, query_tile, EDGE=True)
            q, delta = load_query_side(problem, incoming, queries), load_delta(incoming, queries)
            terms = transposed_terms(problem, dropout, incoming, sequence, q, k, EDGE=True)
            totals = add_queries(problem, terms, delta, q, totals, grad_key, grad_value)
    totals = store_totals(problem, dropout, sequence, keys, totals, grad_key, grad_value)
    store_partials(problem, totals, key_partials, value_partials, slot, key_head)


@triton.jit
def zero_totals(problem: Problem, ROWS: tl.constexpr) -> tuple:
    return (
        tl.zeros((ROWS, problem.BLOCK), tl.float32),
        tl.zeros((ROWS, problem.VALUE_BLOCK), tl.float32),
    )


@triton.jit
def store_totals(
    problem: Problem, dropout: Dropout | None, sequence: Sequence, keys: Rows, totals: tl.tuple,
    grad_key: View | None, grad_value: View | None,
) -> tuple:  # fmt: skip
    """Returns the two gradients, still in float32."""
    # Plain tiles didn't mask the padding. It affected only its own rows, which are zeroed here.
    real, stored = keys.valid[:, None], with_validity(keys, keys.position < sequence.stored_keys)
    of_key = tl.where(real, totals[0] * problem.scale, 0.0)
    if grad_key is not None:
        store_block(problem, grad_key, stored, of_key)
    of_value = tl.where(real, totals[1] if dropout is None else totals[1] * dropout.scale, 0.0)
    if grad_value is not None:
        store_block(problem, grad_value, stored, of_value, VALUES=True)
    return of_key, of_value


@triton.jit
def store_partials(
    problem: Problem, totals: tl.tuple, key_partials: tl.tensor | None,
    value_partials: tl.tensor | None, slot: tl.tensor, head: tl.tensor,
) -> None:  # fmt: skip
    heads = problem.heads // problem.GROUP
    store_column_sums(key_partials, slot, heads, head, totals[0], problem.DIM)
    store_column_sums(value_partials, slot, heads, head, totals[1], problem.VALUE_DIM)


@triton.jit
def transposed_terms(
    problem: Problem, dropout: Dropout | None, incoming: Incoming, sequence: Sequence, q: QuerySide,
    k: KeySide, EDGE: tl.constexpr,
) -> Terms:  # fmt: skip
    return tile_terms(problem, dropout, incoming, sequence, q, k, EDGE, TRANSPOSED=True)


@triton.jit
def add_queries(
    problem: Problem, terms: Terms, delta: tl.tensor, q: QuerySide, totals: tl.tuple,
    grad_key: View | None, grad_value: View | None,
) -> tuple:  # fmt: skip
    grad_qk = grad_scores(terms, delta, TRANSPOSED=True) * terms.softcap_derivative
    of_key, of_value = totals
    if grad_value is not None:
        kept = terms.kept.to(q.query.dtype)
        of_value = dot(kept, q.grad_output, of_value, problem.PRECISION)
    if grad_key is not None:
        grad_qk = grad_qk.to(q.query.dtype)
        of_key = dot(grad_qk, q.query, of_key, problem.PRECISION)
    return of_key, of_value
