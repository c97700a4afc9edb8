"""Attention's backward pass. Every gradient has one owner, so there are no atomics.

The first kernel holds a tile of queries, like the forward pass. It works out each row's delta and
the queries' gradient. The second holds a tile of keys, and streams the queries past it.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastattn.kernels.attention import ranges, softmax
from fastattn.kernels.attention.bias_gradient import write_bias_gradient
from fastattn.kernels.attention.call import Call, Problem
from fastattn.kernels.attention.gradients import (
    Incoming,
    KeySide,
    QuerySide,
    load_delta,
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
    row_pointers,
    store_block,
    with_validity,
)
from fastattn.kernels.attention.weights import weights_view
from fastattn.kernels.device import cdiv
from fastattn.kernels.dropout import Dropout, load_seed
from fastattn.kernels.views import View, constant, reveal, view


class Gradients(NamedTuple):
    """The buffers to fill. No work is spent on one that is None."""

    query: Tensor | None
    key: Tensor | None
    value: Tensor | None
    bias: Tensor | None
    padding: Tensor | None
    sinks: Tensor | None


def backward(
    call: Call,
    output: Tensor,
    statistics: Tensor,
    grad_output: Tensor | None,
    grad_weights: Tensor | None,
    grads: Gradients,
) -> None:
    if grad_output is None:
        grad_output = output.new_zeros(()).expand_as(output)
    per_row = (*output.shape[:3], 1)
    incoming = Incoming(
        view(grad_output),
        None if grad_weights is None else weights_view(grad_weights),
        view(statistics, vectors=False),
        view(statistics.new_empty(per_row), vectors=False),
        constant(call.heads if grad_weights is not None and grad_weights.dim() == 3 else 1),
    )
    sink_terms = None if grads.sinks is None else statistics.new_empty(per_row)
    if call.packed:  # no program owns the rows outside every sequence
        for buffer in (*grads[:3], sink_terms):
            if buffer is not None:
                buffer.zero_()
    grad_query, grad_key, grad_value = (None if t is None else view(t) for t in grads[:3])

    if any(grad is not None for name, grad in grads._asdict().items() if name != "value"):
        sizes = call.tiles("grad_query")
        programs = call.sequences * call.heads * cdiv(call.queries, sizes.queries)
        call.launch(
            attention_grad_query, (programs, 1 if grad_query is None else call.chunks), sizes,
            incoming, view(output), grad_query,
            None if sink_terms is None else view(sink_terms, vectors=False),
        )  # fmt: skip
    if grad_key is not None or grad_value is not None:
        sizes = call.tiles("grad_key_value")
        programs = call.sequences * call.heads // call.group * cdiv(call.keys, sizes.keys)
        chunks = max(1 if grad_key is None else call.chunks, call.value_chunks)
        call.launch(
            attention_grad_key_value, (programs, chunks), sizes, incoming, grad_key, grad_value
        )
    if grads.bias is not None:
        write_bias_gradient(call, incoming, grads.bias[(None,) * (4 - grads.bias.dim())])
    if grads.padding is not None:
        write_bias_gradient(call, incoming, grads.padding[:, None, None])
    if grads.sinks is not None and sink_terms is not None:
        grads.sinks.copy_(torch.sum(sink_terms, (0, 2, 3)))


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

    delta = _delta_of_output(problem, incoming, output, queries)
    if incoming.grad_weights is not None:
        delta += _delta_of_weights(problem, dropout, incoming, sequence, q, span)
    mine = queries.valid & (tl.program_id(1) == 0)
    tl.store(row_pointers(incoming.delta, queries), delta, mine)
    if sink_terms is not None:
        terms = -delta * softmax.sink_weights(problem, q.statistics, queries)
        tl.store(row_pointers(sink_terms, queries), terms, mine)

    if grad_query is not None:
        total = tl.zeros((problem.QUERIES, problem.BLOCK), tl.float32)
        for key_tile in range(span.plain_first, span.plain_last):
            keys = key_rows(problem, sequence, key_head, key_tile, EDGE=False)
            total = _add_keys(problem, dropout, incoming, sequence, q, delta, keys, total, False)
        for index in range(ranges.edge_count(span)):
            edge = ranges.edge_tile(span, index)
            if ranges.is_live(problem, sequence, edge, queries, head, OWNS_KEYS=False):
                keys = key_rows(problem, sequence, key_head, edge, EDGE=True)
                total = _add_keys(problem, dropout, incoming, sequence, q, delta, keys, total, True)
        store_block(problem, grad_query, queries, total * problem.scale)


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
def _add_keys(
    problem: Problem, dropout: Dropout | None, incoming: Incoming, sequence: Sequence, q: QuerySide,
    delta: tl.tensor, keys: Rows, total: tl.tensor, EDGE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    k = load_key_side(problem, keys)
    _, grad_scores, slope = tile_gradient(problem, dropout, incoming, sequence, q, delta, k, EDGE)
    grad_products = (grad_scores * slope).to(k.key.dtype)
    return tl.dot(grad_products, k.key, total, input_precision=problem.PRECISION)


@triton.jit
def attention_grad_key_value(
    problem: Problem,
    dropout: Dropout | None,
    incoming: Incoming,
    grad_key: View | None,
    grad_value: View | None,
) -> None:
    tile_count, heads = tl.cdiv(reveal(problem.keys), problem.KEYS), problem.heads // problem.GROUP
    tile, rest = tl.program_id(0) % tile_count, tl.program_id(0) // tile_count
    sequence, key_head = open_sequence(problem, rest // heads), rest % heads
    first = tile * problem.KEYS
    if problem.key_offsets is not None:
        if first >= sequence.keys:
            return
    keys = key_rows(problem, sequence, key_head, tile, EDGE=True)
    k = load_key_side(problem, keys)
    if dropout is not None:
        dropout = load_seed(dropout)
    band = ranges.query_span(problem, sequence, first, first + problem.KEYS)
    band = ranges.for_padding(problem, band, keys)

    totals = (
        tl.zeros((problem.KEYS, problem.BLOCK), tl.float32),
        tl.zeros((problem.KEYS, problem.VALUE_BLOCK), tl.float32),
    )
    for member in range(problem.GROUP):
        head = key_head * problem.GROUP + member
        span = ranges.surveyed(problem, sequence, band, keys, head, OWNS_KEYS=True)
        for query_tile in range(span.plain_first, span.plain_last):
            queries = query_rows(problem, sequence, head, query_tile, EDGE=False)
            totals = _add_queries(
                problem,
                dropout,
                incoming,
                sequence,
                queries,
                k,
                totals,
                grad_key,
                grad_value,
                False,
            )
        for index in range(ranges.edge_count(span)):
            edge = ranges.edge_tile(span, index)
            if ranges.is_live(problem, sequence, edge, keys, head, OWNS_KEYS=True):
                queries = query_rows(problem, sequence, head, edge, EDGE=True)
                totals = _add_queries(
                    problem,
                    dropout,
                    incoming,
                    sequence,
                    queries,
                    k,
                    totals,
                    grad_key,
                    grad_value,
                    True,
                )

    # Plain tiles didn't mask the padding. It spoiled only its own rows, which are zeroed here.
    real, stored = keys.valid[:, None], with_validity(keys, keys.position < sequence.stored_keys)
    if grad_key is not None:
        store_block(problem, grad_key, stored, tl.where(real, totals[0] * problem.scale, 0.0))
    if grad_value is not None:
        total = totals[1] if dropout is None else totals[1] * dropout.scale
        store_block(problem, grad_value, stored, tl.where(real, total, 0.0), VALUES=True)


@triton.jit
def _add_queries(
    problem: Problem, dropout: Dropout | None, incoming: Incoming, sequence: Sequence,
    queries: Rows, k: KeySide, totals: tl.tuple, grad_key: View | None, grad_value: View | None,
    EDGE: tl.constexpr,
) -> tuple:  # fmt: skip
    q, delta = load_query_side(problem, incoming, queries), load_delta(incoming, queries)
    kept, grad_scores, slope = tile_gradient(
        problem, dropout, incoming, sequence, q, delta, k, EDGE, TRANSPOSED=True
    )
    of_key, of_value = totals
    if grad_value is not None:
        kept = kept.to(q.query.dtype)
        of_value = tl.dot(kept, q.grad_output, of_value, input_precision=problem.PRECISION)
    if grad_key is not None:
        grad_products = (grad_scores * slope).to(q.query.dtype)
        of_key = tl.dot(grad_products, q.query, of_key, input_precision=problem.PRECISION)
    return of_key, of_value
