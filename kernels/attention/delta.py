"""Each row's delta: the mean of its weights' gradients, weighted by the attention weights.

Where no weights were returned, delta is the row sum of `output * grad_output`, which takes no pass
over the keys. But the output has been rounded, and where a row has one or two keys, delta has to
cancel their gradients almost exactly. So it comes from the weights wherever they fit one tile.
"""

import triton
import triton.language as tl

from fastattn.kernels.attention import softmax
from fastattn.kernels.attention.call import Problem
from fastattn.kernels.attention.gradients import Incoming, QuerySide, Terms
from fastattn.kernels.attention.rows import (
    REDUCTION_STEP,
    Rows,
    load_block,
    load_step,
    row_pointers,
    scalar_pointers,
)
from fastattn.kernels.common.views import View


@triton.jit
def row_sums(terms: Terms, TRANSPOSED: tl.constexpr = False) -> tuple:
    """A tile's share of what `delta_of_sums` takes."""
    KEYS: tl.constexpr = 0 if TRANSPOSED else 1
    return tl.sum(terms.weights * terms.grad_weights, KEYS), tl.sum(terms.weights, KEYS)


@triton.jit
def delta_of_sums(problem: Problem, q: QuerySide, sums: tl.tuple) -> tl.tensor:
    """Divides by the weights' sum, since recomputed weights sum to 1 only up to rounding."""
    weighted, total = sums
    if problem.sinks is not None:
        total += softmax.sink_weights(problem, q.statistics, q.rows)
    return weighted / tl.where(total == 0, 1.0, total)


@triton.jit
def delta_of_output(problem: Problem, incoming: Incoming, output: View, queries: Rows) -> tl.tensor:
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
def less_grad_lse(incoming: Incoming, q: QuerySide, delta: tl.tensor) -> tl.tensor:
    """An empty row's lse is a constant -inf, whose gradient is often NaN, so that isn't read."""
    if incoming.grad_lse is not None:
        counts = q.rows.valid & ~softmax.is_empty(q.statistics)
        delta -= tl.load(row_pointers(incoming.grad_lse, q.rows), counts, other=0.0)
    return delta


@triton.jit
def store_delta(
    problem: Problem, incoming: Incoming, sink_terms: View | None, q: QuerySide, delta: tl.tensor
) -> None:
    """Store delta for the later kernels, and each row's term of the sinks' gradient."""
    mine = q.rows.valid & (tl.program_id(1) == 0)
    tl.store(scalar_pointers(incoming.delta, q.rows, 1), delta, mine)
    if sink_terms is not None:
        terms = -delta * softmax.sink_weights(problem, q.statistics, q.rows)
        tl.store(scalar_pointers(sink_terms, q.rows, 1), terms, mine)


@triton.jit
def load_delta(incoming: Incoming, queries: Rows) -> tl.tensor:
    return tl.load(scalar_pointers(incoming.delta, queries, 1), queries.valid, other=0.0)
