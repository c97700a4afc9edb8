"""The online softmax, and the weights recomputed from its statistics.

Ordinarily the scale and log2(e) are folded into the exponent, so that a weight costs one
multiply-add and one `exp2`, and a row's statistics fit one number. That breaks once something is
added to the scores: `finfo.min` overflows when scaled, and absorbs the logarithm of the row's sum.
An EXACT problem therefore subtracts the row's maximum first, and stores it apart.
"""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fastattn.kernels.attention.call import Problem
from fastattn.kernels.attention.masks import by_query
from fastattn.kernels.attention.rows import Rows, scalar_pointers
from fastattn.kernels.common.activations import LOG2_E
from fastattn.kernels.common.views import View, view

LN_2 = tl.constexpr(math.log(2))


class Running(NamedTuple):
    """The running state of the online softmax."""

    row_max: Any  # as a power of 2, or if EXACT as a score
    row_sum: Any
    output: Any


class Statistics(NamedTuple):
    """What is saved to recompute a row's weights."""

    row_max: Any  # 0 unless EXACT
    log2_sum: Any  # +inf for a row that sees nothing, whose weights are then 0


@triton.jit
def begin(problem: Problem, queries: Rows, counts_sinks: tl.tensor) -> Running:
    """A sink is a key with no value, seen before all the others."""
    row_max = tl.full((problem.QUERIES,), -float("inf"), tl.float32)
    row_sum = tl.zeros((problem.QUERIES,), tl.float32)
    if problem.sinks is not None:
        row_max = tl.where(counts_sinks, _sinks(problem, queries), row_max)
        row_sum = tl.where(row_max == -float("inf"), row_sum, 1.0)
    return Running(row_max, row_sum, tl.zeros((problem.QUERIES, problem.VALUE_BLOCK), tl.float32))


@triton.jit
def advance(problem: Problem, running: Running, scores: tl.tensor, EDGE: tl.constexpr) -> tuple:
    """Add a tile. Returns its unnormalised weights, and the state rescaled for their matmul."""
    tile_max = tl.max(scores, 1)
    if not problem.EXACT:
        tile_max *= problem.scale * LOG2_E
    row_max = tl.maximum(running.row_max, tile_max)
    shift = row_max
    if EDGE or problem.attend is not None or problem.bias is not None:
        shift = tl.where(row_max == -float("inf"), 0.0, row_max)  # or -inf - -inf is NaN
    if problem.EXACT:
        weights = tl.exp2((scores - shift[:, None]) * LOG2_E)
        decay = tl.exp2((running.row_max - shift) * LOG2_E)
    else:
        weights = tl.exp2(scores * (problem.scale * LOG2_E) - shift[:, None])
        decay = tl.exp2(running.row_max - shift)
    row_sum = running.row_sum * decay + tl.sum(weights, 1)
    return weights, Running(row_max, row_sum, running.output * decay[:, None])


@triton.jit
def finish(problem: Problem, row_max: tl.tensor, row_sum: tl.tensor) -> tuple:
    """The factor that normalises each row's output, and the row's statistics."""
    fully_masked = row_sum == 0
    row_max = tl.where(fully_masked, 0.0, row_max)
    log2_sum = tl.where(fully_masked, float("inf"), tl.log2(row_sum))
    if not problem.EXACT:
        row_max, log2_sum = tl.zeros_like(row_max), row_max + log2_sum
    return tl.where(fully_masked, 0.0, 1 / row_sum), Statistics(row_max, log2_sum)


def lse_view(lse: Tensor | None) -> View | None:
    """A view of the (batch, heads, queries) logsumexp, or of its gradient."""
    return None if lse is None else view(lse.unsqueeze(3), vectors=False)


@triton.jit
def is_empty(statistics: Statistics) -> tl.tensor:
    """The rows that see neither a key nor a sink."""
    return statistics.log2_sum == float("inf")


@triton.jit
def store_statistics(view: View, lse: View | None, queries: Rows, statistics: Statistics) -> None:
    """Of the programs that share a wide head, the first stores."""
    pointers, mine = scalar_pointers(view, queries, 2), queries.valid & (tl.program_id(1) == 0)
    tl.store(pointers, statistics.row_max, mine)
    tl.store(pointers + 1, statistics.log2_sum, mine)
    if lse is not None:
        log_sum = tl.where(is_empty(statistics), -float("inf"), statistics.log2_sum * LN_2)
        tl.store(scalar_pointers(lse, queries, 1), statistics.row_max + log_sum, mine)


@triton.jit
def load_statistics(view: View, queries: Rows) -> Statistics:
    pointers = scalar_pointers(view, queries, 2)
    row_max = tl.load(pointers, queries.valid, other=0.0)
    return Statistics(row_max, tl.load(pointers + 1, queries.valid, other=float("inf")))


@triton.jit
def weights_from(
    problem: Problem, statistics: Statistics, scores: tl.tensor, TRANSPOSED: tl.constexpr = False
) -> tl.tensor:
    if problem.EXACT:
        # A huge score that is summed in another order than forward's can pass the maximum.
        below = scores - by_query(statistics.row_max, TRANSPOSED)
        exponent = tl.minimum(below, 0.0, propagate_nan=tl.PropagateNan.ALL) * LOG2_E
    else:
        exponent = scores * (problem.scale * LOG2_E)
    return tl.exp2(exponent - by_query(statistics.log2_sum, TRANSPOSED))


@triton.jit
def sink_weights(problem: Problem, statistics: Statistics, queries: Rows) -> tl.tensor:
    exponent = _sinks(problem, queries)
    if problem.EXACT:
        exponent = (exponent - statistics.row_max) * LOG2_E
    return tl.exp2(exponent - statistics.log2_sum)


@triton.jit
def _sinks(problem: Problem, queries: Rows) -> tl.tensor:
    """In the units of `Running.row_max`."""
    sinks = tl.load(problem.sinks + queries.head).to(tl.float32)
    return sinks if problem.EXACT else sinks * LOG2_E
