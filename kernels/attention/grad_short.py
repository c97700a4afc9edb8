"""All three gradients in one launch, for sequences that fit one tile each way."""

import triton
import triton.language as tl

from fastattn.kernels.attention.call import Problem
from fastattn.kernels.attention.delta import delta_of_sums, less_grad_lse, row_sums, store_delta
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
    load_key_side,
    load_query_side,
    tile_terms,
)
from fastattn.kernels.attention.rows import key_rows, open_sequence, query_rows
from fastattn.kernels.common.dropout import Dropout, load_seed
from fastattn.kernels.common.views import View


@triton.jit
def attention_grad_short(
    problem: Problem,
    dropout: Dropout | None,
    incoming: Incoming,
    grad_query: View,
    sink_terms: View | None,
    query_partials: tl.tensor | None,
    grad_key: View | None,
    grad_value: View | None,
    key_partials: tl.tensor | None,
    value_partials: tl.tensor | None,
) -> None:
    """Every input is read once. The scores are still computed twice, once transposed."""
    heads = problem.heads // problem.GROUP
    sequence, key_head = open_sequence(problem, tl.program_id(0) // heads), tl.program_id(0) % heads
    k = load_key_side(problem, key_rows(problem, sequence, key_head, 0, EDGE=True))
    if dropout is not None:
        dropout = load_seed(dropout)

    totals = zero_totals(problem, problem.KEYS)
    for member in range(problem.GROUP):
        queries = query_rows(problem, sequence, key_head * problem.GROUP + member, 0, EDGE=True)
        q = load_query_side(problem, incoming, queries)
        terms = tile_terms(problem, dropout, incoming, sequence, q, k, EDGE=True)
        delta = less_grad_lse(incoming, q, delta_of_sums(problem, q, row_sums(terms)))
        store_delta(problem, incoming, sink_terms, q, delta)
        total = tl.zeros((problem.QUERIES, problem.BLOCK), tl.float32)
        total = add_keys(problem, terms, delta, k, total)
        store_total(problem, queries, total, grad_query, query_partials, sequence.number)
        terms = transposed_terms(problem, dropout, incoming, sequence, q, k, EDGE=True)
        totals = add_queries(problem, terms, delta, q, totals, grad_key, grad_value)
    totals = store_totals(problem, dropout, sequence, k.rows, totals, grad_key, grad_value)
    store_partials(problem, totals, key_partials, value_partials, sequence.number, key_head)
