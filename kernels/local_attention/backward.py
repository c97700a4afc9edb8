"""The backward pass, without atomics.

A query's program loops over its window again, and writes the gradients that it owns. Windows
overlap, so it stores its weights and their scores' gradients, and a second kernel gathers those by
key. In a decoder step over the whole source each key has one query, so one kernel is enough.
A step can also leave the keys' and values' gradients for later: see `factors`.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fastattn.kernels.common.activations import tanh
from fastattn.kernels.common.column_sums import sum_columns
from fastattn.kernels.common.device import cdiv, launch, next_power_of_2
from fastattn.kernels.common.views import View, decode_size, view
from fastattn.kernels.local_attention.call import (
    Call,
    Gradients,
    Problem,
    Saved,
    load_rows,
    load_score_weight,
    scalars,
    store_rows,
)
from fastattn.kernels.local_attention.factors import Factors, begin_row, described, store_by_key
from fastattn.kernels.local_attention.windows import (
    Window,
    covers,
    gaussian,
    load_by_key,
    load_softmax,
    open_window,
    slots,
    weighted_mean,
    widened,
    window_of_row,
)

GATHERED_KEYS = 16  # about a window: a wider tile would mostly lie outside each query's
SCANNED_QUERIES = 128


class Incoming(NamedTuple):
    """The gradients of the output and of the weights. One of them may be None."""

    output: Any
    weights: Any


class Handover(NamedTuple):
    """What the queries' kernel passes to the keys' kernel, shaped like the saved scores."""

    grad_scores: Any
    weights: Any


def backward(
    call: Call, saved: Saved, grad_output: Tensor | None, grad_weights: Tensor | None,
    gradients: Gradients, factors: Tensor | None = None,
) -> None:  # fmt: skip
    batch, queries, span = saved.scores.shape
    incoming = Incoming(None if grad_output is None else view(grad_output), scalars(grad_weights))
    if grad_output is None and gradients.value is not None:
        gradients.value.zero_()
        gradients = gradients._replace(value=None)

    owned, handover = gradients, Handover(None, None)
    if gradients.score_weight is not None:
        owned = owned._replace(score_weight=call.scratch(batch * queries, call.key.shape[2]))
    gathers = call.half_window is not None
    if gathers:
        owned = owned._replace(key=None, value=None)
        wanted = (gradients.key, gradients.value)
        handover = Handover(
            *(t if t is None else call.scratch(batch, queries, span) for t in wanted)
        )
    layout = span, call.key.shape[2], call.value.shape[2], call.key.dtype
    deferred = (
        None if factors is None else described(factors, *layout, call.score_weight is not None)
    )
    call.launch_by_query(window_backward, span, 16, saved, incoming, owned, handover, deferred)
    if gradients.score_weight is not None:
        sum_columns(owned.score_weight, gradients.score_weight, None)

    if gathers and (widths := [t.shape[2] for t in wanted if t is not None]):
        columns = min(next_power_of_2(max(widths)), 256)
        grid = (batch * cdiv(call.key.shape[1], GATHERED_KEYS), cdiv(max(widths), columns))
        launch(
            window_gather, grid, call.key.device, call.problem(span), incoming.output, handover,
            *wanted, KEYS=GATHERED_KEYS, COLUMNS=columns, QUERIES=SCANNED_QUERIES,
        )  # fmt: skip


@triton.jit
def window_backward(
    problem: Problem, saved: Saved, incoming: Incoming, gradients: Gradients, handover: Handover,
    factors: Factors | None, KEYS: tl.constexpr, BLOCK: tl.constexpr, VALUE_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """`gradients.score_weight` takes one row of partial sums for each query."""
    READS_KEYS: tl.constexpr = gradients.query is not None or (
        problem.score_weight is not None
        and (gradients.key is not None or gradients.score_weight is not None)
    )
    NEEDS_SCORES: tl.constexpr = READS_KEYS or (
        gradients.key is not None or handover.grad_scores is not None or factors is not None
    )
    window = window_of_row(problem, tl.program_id(0))
    columns, value_columns = tl.arange(0, BLOCK)[None, :], tl.arange(0, VALUE_BLOCK)[None, :]
    query = load_rows(problem.query, window.batch, window.query, True, columns, problem.DIM)
    score_weight, grad_output = 1.0, 0.0
    if problem.score_weight is not None:
        score_weight = load_score_weight(problem, columns)
    if incoming.output is not None:
        grad_output = load_rows(
            incoming.output, window.batch, window.query, True, value_columns, problem.VALUE_DIM
        )
    if factors is not None:
        begin_row(factors, problem, window, query, grad_output, score_weight, KEYS, VALUE_BLOCK)

    # The rounded output would give this mean without a pass over the values, but too coarsely.
    if NEEDS_SCORES or gradients.centres is not None:
        means = widened(problem, tl.zeros((KEYS,), tl.float32))
        sums, pulls = means, means
        for first in range(window.start, window.end, KEYS):
            positions = first + tl.arange(0, KEYS)
            softmax, real = load_softmax(problem, saved, window, positions)
            terms = widened(problem, softmax) * _grad_softmax(
                problem, incoming, window, grad_output, positions, real, value_columns
            )
            means += terms
            sums += softmax
            pulls += terms * (positions - window.centre)
        mean = weighted_mean(means, sums)
        if gradients.centres is not None:
            tl.store(gradients.centres + window.row, 2 * problem.sharpness * tl.sum(pulls, 0))

    grad_query = tl.zeros((KEYS, BLOCK), tl.float32)
    grad_score_weight = tl.zeros((KEYS, BLOCK), tl.float32)
    for first in range(window.start, window.end, KEYS):
        positions = first + tl.arange(0, KEYS)
        inside, places = positions < window.end, slots(problem, window, positions)
        rows = window.batch.to(tl.int64) * decode_size(problem.keys) + positions[:, None]
        softmax, real = load_softmax(problem, saved, window, positions)
        weights = softmax * gaussian(problem, window, positions)
        if handover.weights is not None:
            tl.store(handover.weights + places, weights, inside)
        if gradients.value is not None:
            grad_value = weights[:, None] * grad_output
            store_rows(
                gradients.value, rows, inside[:, None], value_columns, problem.VALUE_DIM, grad_value
            )
        if NEEDS_SCORES:
            grad_softmax = _grad_softmax(
                problem, incoming, window, grad_output, positions, real, value_columns
            )
            grad_scores = softmax * (grad_softmax - mean).to(tl.float32)
            if handover.grad_scores is not None:
                tl.store(handover.grad_scores + places, grad_scores, inside)
            if factors is not None:
                store_by_key(factors, window, positions, grad_scores, weights)
        if READS_KEYS:
            key = load_rows(
                problem.key, window.batch, positions[:, None], real[:, None], columns, problem.DIM
            )
            if problem.score_weight is not None:
                hidden = tanh(query + key)
                grad_sum = grad_scores[:, None] * (1 - hidden * hidden)
                grad_query += grad_sum
                grad_score_weight += grad_scores[:, None] * hidden
                if gradients.key is not None:
                    grad_key = grad_sum * score_weight
                    store_rows(gradients.key, rows, inside[:, None], columns, problem.DIM, grad_key)
            else:
                grad_query += grad_scores[:, None] * key

    if gradients.query is not None:
        total = tl.sum(grad_query, 0, keep_dims=True) * score_weight
        store_rows(gradients.query, window.row, True, columns, problem.DIM, total)
    if gradients.score_weight is not None:
        total = tl.sum(grad_score_weight, 0, keep_dims=True)
        store_rows(gradients.score_weight, window.row, True, columns, problem.DIM, total)


@triton.jit
def _grad_softmax(
    problem: Problem, incoming: Incoming, window: Window, grad_output: tl.tensor,
    positions: tl.tensor, real: tl.tensor, value_columns: tl.tensor,
) -> tl.tensor:  # fmt: skip
    total = load_by_key(incoming.weights, window, positions, real)
    if incoming.output is not None:
        rows, valid = positions[:, None], real[:, None]
        value = load_rows(
            problem.value, window.batch, rows, valid, value_columns, problem.VALUE_DIM
        )
        total += tl.sum(grad_output * value, 1)
    return total * gaussian(problem, window, positions)


@triton.jit
def window_gather(
    problem: Problem, grad_output: View | None, handover: Handover, grad_key: tl.tensor | None,
    grad_value: tl.tensor | None, KEYS: tl.constexpr, COLUMNS: tl.constexpr, QUERIES: tl.constexpr,
) -> None:  # fmt: skip
    """A program owns some columns of a tile of keys, and visits the queries that saw them."""
    keys = decode_size(problem.keys)
    batch = tl.program_id(0) // tl.cdiv(keys, KEYS)
    first = tl.program_id(0) % tl.cdiv(keys, KEYS) * KEYS
    positions = first + tl.arange(0, KEYS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]

    key_sum, value_sum = (
        tl.zeros((KEYS, COLUMNS), tl.float32),
        tl.zeros((KEYS, COLUMNS), tl.float32),
    )
    first_query, last_query = _query_range(problem, batch, first, first + KEYS, QUERIES)
    for index in range(first_query, last_query + 1):
        window = open_window(problem, batch, tl.cast(index, tl.int32))
        if (window.start < first + KEYS) & (window.end > first):
            seen, places = covers(window, positions), slots(problem, window, positions)
            if grad_key is not None:
                derivative = load_rows(problem.query, batch, index, True, columns, problem.DIM)
                if problem.score_weight is not None:
                    key = load_rows(problem.key, batch, positions, seen, columns, problem.DIM)
                    hidden = tanh(derivative + key)
                    derivative = 1 - hidden * hidden
                key_sum += tl.load(handover.grad_scores + places, seen, other=0.0) * derivative
            if grad_value is not None:
                gradient = load_rows(grad_output, batch, index, True, columns, problem.VALUE_DIM)
                value_sum += tl.load(handover.weights + places, seen, other=0.0) * gradient

    rows, inside = batch.to(tl.int64) * keys + positions, positions < keys
    if grad_key is not None:
        if problem.score_weight is not None:
            key_sum *= load_score_weight(problem, columns)
        store_rows(grad_key, rows, inside, columns, problem.DIM, key_sum)
    if grad_value is not None:
        store_rows(grad_value, rows, inside, columns, problem.VALUE_DIM, value_sum)


@triton.jit
def _query_range(
    problem: Problem, batch: tl.tensor, start: tl.tensor, end: tl.tensor, QUERIES: tl.constexpr
) -> tuple:
    """The first and the last query whose window meets these keys. Alignments mostly run forward,
    so few of the queries between them are visited needlessly."""
    queries = decode_size(problem.queries)
    first, last = queries, -1
    for base in range(0, queries, QUERIES):
        indices = tl.minimum(base + tl.arange(0, QUERIES), queries - 1)
        windows = open_window(problem, batch, indices)
        meets = (windows.start < end) & (windows.end > start)
        first = tl.minimum(first, tl.min(tl.where(meets, indices, queries), 0))
        last = tl.maximum(last, tl.max(tl.where(meets, indices, -1), 0))
    return first, last
