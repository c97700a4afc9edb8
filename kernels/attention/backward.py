"""Attention's backward pass. One program writes each tile of a gradient, so there are no atomics.

The first kernel works out each row's delta and the queries' gradient, and the second the gradients
of keys and values. For short sequences, and for packed sentences, one kernel does both.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from fastattn.kernels.attention import gaps
from fastattn.kernels.attention.bias_gradient import write_bias_gradient
from fastattn.kernels.attention.call import Call
from fastattn.kernels.attention.grad_key_value import attention_grad_key_value
from fastattn.kernels.attention.grad_packed import attention_grad_packed
from fastattn.kernels.attention.grad_query import attention_grad_query
from fastattn.kernels.attention.grad_short import attention_grad_short
from fastattn.kernels.attention.gradients import Incoming
from fastattn.kernels.attention.grid import programs_per_head
from fastattn.kernels.attention.softmax import lse_view
from fastattn.kernels.attention.weights import weights_view
from fastattn.kernels.common.device import cdiv
from fastattn.kernels.common.views import constant, view
from fastattn.plans.shortcuts import offer_column_sums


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
    grad_lse: Tensor | None,
    grads: Gradients,
) -> None:
    if grad_output is None:
        grad_output = output.new_zeros(()).expand_as(output)
    per_row = (*output.shape[:3], 1)
    incoming = Incoming(
        view(grad_output),
        None if grad_weights is None else weights_view(grad_weights),
        lse_view(grad_lse),
        view(statistics, vectors=False),
        view(statistics.new_empty(per_row), vectors=False),
        constant(call.heads if grad_weights is not None and grad_weights.dim() == 3 else 1),
    )
    sink_terms = None if grads.sinks is None else statistics.new_empty(per_row)
    grad_query, grad_key, grad_value = (None if t is None else view(t) for t in grads[:3])
    by_query = grad_query, None if sink_terms is None else view(sink_terms, False)
    by_key = grad_key, grad_value
    needs_delta = any(grad is not None for grad in (*grads[:2], *grads[3:]))
    key_heads = call.heads // call.group

    def partials(slots: int, *gradients: Tensor | None) -> list[Tensor | None]:
        """For the biases of the projections that made the query, the key and the value."""
        return [
            None if each is None or call.wide else offer_column_sums(each.transpose(1, 2), 2, slots)
            for each in gradients
        ]

    sizes = call.tiles("grad_short")
    grid: tuple[int, ...]
    if grad_query and any(by_key) and call.has_sentences and grad_weights is None:
        each = call.sequences * max(cdiv(call.queries, sizes.queries), cdiv(call.keys, sizes.keys))
        of_query, *of_keys = partials(each, *grads[:3])
        outputs = *by_query, of_query, *by_key, *of_keys
        grid = (each * key_heads,)
        call.launch(attention_grad_packed, grid, sizes, incoming, view(output), *outputs)
    elif grad_query and any(by_key) and call.fits(sizes):
        grid = (call.sequences * key_heads,)
        of_query, *of_keys = partials(call.sequences, *grads[:3])
        outputs = *by_query, of_query, *by_key, *of_keys
        call.launch(attention_grad_short, grid, sizes, incoming, *outputs, skips=False)
    else:
        if needs_delta:
            sizes = call.tiles("grad_query")
            each, searched = programs_per_head(call, output.shape[2], call.queries, sizes.queries)
            grid = call.heads * each, call.chunks if grad_query else 1
            from_weights = grad_weights is not None or call.keys <= sizes.keys
            source = None if from_weights else view(output)
            outputs = *by_query, *partials(each, grads.query)
            call.launch(attention_grad_query, grid, sizes, incoming, source, *outputs, searched)
        if any(by_key):
            sizes = call.tiles("grad_key_value")
            chunks = max(call.chunks if grad_key else 1, call.value_chunks)
            each, searched = programs_per_head(call, call.key.shape[2], call.keys, sizes.keys)
            grid = key_heads * each, chunks
            outputs = *by_key, *partials(each, grads.key, grads.value)
            call.launch(attention_grad_key_value, grid, sizes, incoming, *outputs, searched)
    gaps.fill(call, by_query=[grads.query, sink_terms], by_key=[grads.key, grads.value])
    if grads.bias is not None:
        write_bias_gradient(call, incoming, grads.bias[(None,) * (4 - grads.bias.dim())])
    if grads.padding is not None:
        write_bias_gradient(call, incoming, grads.padding[:, None, None])
    if grads.sinks is not None and sink_terms is not None:
        grads.sinks.copy_(torch.sum(sink_terms, (0, 2, 3)))
