"""One tile of the scores' gradient, which every backward kernel recomputes for itself.

grad_weights = dropout(grad_output @ value.mT + the returned weights' own gradient)
grad_scores = weights * (grad_weights - delta),  delta = sum(weights * grad_weights) over keys

The gradient of a returned logsumexp adds `weights * grad_lse`, so it is subtracted from delta.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fastattn.kernels.attention import softmax
from fastattn.kernels.attention.call import Problem
from fastattn.kernels.attention.masks import by_query, dropout_mask, load_like_scores, masked_scores
from fastattn.kernels.attention.rows import Rows, Sequence, inner_products, load_block
from fastattn.kernels.common.dropout import Dropout


class Incoming(NamedTuple):
    """The third argument of every backward kernel."""

    grad_output: Any
    grad_weights: Any  # or None
    grad_lse: Any  # or None
    statistics: Any
    delta: Any
    AVERAGED: Any  # the heads that share `grad_weights`


class QuerySide(NamedTuple):
    rows: Any
    query: Any
    grad_output: Any
    statistics: Any


class KeySide(NamedTuple):
    rows: Any
    key: Any
    value: Any


class Terms(NamedTuple):
    """What one tile's gradients are computed from."""

    weights: Any
    kept: Any  # the weights that dropout kept, not yet scaled up
    grad_weights: Any
    softcap_derivative: Any


@triton.jit
def load_query_side(problem: Problem, incoming: Incoming, queries: Rows) -> QuerySide:
    return QuerySide(
        queries,
        load_block(problem, problem.query, queries),
        load_block(problem, incoming.grad_output, queries, VALUES=True),
        softmax.load_statistics(incoming.statistics, queries),
    )


@triton.jit
def load_key_side(problem: Problem, keys: Rows) -> KeySide:
    key = load_block(problem, problem.key, keys)
    return KeySide(keys, key, load_block(problem, problem.value, keys, VALUES=True))


@triton.jit
def tile_terms(
    problem: Problem, dropout: Dropout | None, incoming: Incoming, sequence: Sequence,
    q: QuerySide, k: KeySide, EDGE: tl.constexpr, TRANSPOSED: tl.constexpr = False,
) -> Terms:  # fmt: skip
    scores, softcap_derivative = masked_scores(
        problem, sequence, q.rows, q.query, k.rows, k.key, EDGE, TRANSPOSED
    )
    weights = softmax.weights_from(problem, q.statistics, scores, TRANSPOSED)

    a, b = (q.grad_output, incoming.grad_output, q.rows), (k.value, problem.value, k.rows)
    if TRANSPOSED:
        grad_weights = inner_products(problem, b, a, problem.VALUE_DIM)
    else:
        grad_weights = inner_products(problem, a, b, problem.VALUE_DIM)
    if incoming.grad_weights is not None:
        returned = load_like_scores(problem, incoming.grad_weights, q.rows, k.rows, TRANSPOSED)
        grad_weights += returned.to(tl.float32) * (1 / incoming.AVERAGED)

    kept = weights
    if dropout is not None:
        keep = dropout_mask(problem, dropout, sequence, q.rows, k.rows, TRANSPOSED)
        kept = tl.where(keep, weights, 0.0)
        grad_weights = tl.where(keep, grad_weights, 0.0) * dropout.scale
    return Terms(weights, kept, grad_weights, softcap_derivative)


@triton.jit
def grad_scores(terms: Terms, delta: tl.tensor, TRANSPOSED: tl.constexpr = False) -> tl.tensor:
    return terms.weights * (terms.grad_weights - by_query(delta, TRANSPOSED))
