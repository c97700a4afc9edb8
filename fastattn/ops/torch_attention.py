"""PyTorch's fused attention as a step of a plan, for the calls that `auto` hands over.

Op by op, such a call is `scaled_dot_product_attention`. A plan calls the two operators that it
would, and keeps what the first leaves for the second.
"""

import math
from collections.abc import Callable
from operator import getitem
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from fastattn import internals
from fastattn.ops.attention import unstack
from fastattn.plans.operators import step_result
from fastattn.plans.sizes import value_of
from fastattn.plans.tensors import TracedTensor
from fastattn.plans.trace import wants_gradient

MASK_ALIGNMENT = 16  # of the rows that the memory-efficient kernel reads


class Options(NamedTuple):
    backend: SDPBackend
    causal: bool
    scale: float | None
    dropout_p: float


class Kept(NamedTuple):
    """A backend that has no use for one repeats `lse` in its place."""

    output: Tensor  # as the operator laid it out: the memory-efficient backward assumes its strides
    lse: Tensor
    seed: Tensor
    offset: Tensor
    mask: Tensor


def traced(inputs: tuple, padding: Any, options: Options) -> TracedTensor:
    """`inputs` are the query, the key and the value, which may be stacked as for our operator."""
    q, k, v = unstack(*inputs)
    needs, order = [wants_gradient(each) for each in inputs], _memory_order(q)
    with torch.no_grad():
        results = _step(q, (), _forward, q, k, v, padding, options, any(needs))
        output = _in_order(q, order, _laid_out, results, order)
        kept = [_step(q, (), getitem, results, index) for index in range(len(Kept._fields))]
    orders = [
        _memory_order(each) if need else None for each, need in zip(inputs, needs, strict=True)
    ]
    saved = inputs, kept, padding is not None, options, orders
    q.trace.differentiate(_gradients, inputs, (output,), *saved)
    return output


def _gradients(
    incoming: list, inputs: tuple, kept: list, is_padded: bool, options: Options, orders: list
) -> list:
    """It runs on traced tensors and on real ones. A stack's gradient is one tensor."""
    q, k, v = unstack(*inputs)
    results = _step(q, (), _backward, *incoming, q, k, v, Kept(*kept), is_padded, options)
    return [
        None if order is None else _in_order(like, order, _laid_out, results, order, first)
        for first, (like, order) in enumerate(zip(inputs, orders, strict=True))
    ]


def _step(like: Any, shape: tuple, function: Callable[..., Any], *args: Any) -> Any:
    """With no shape, the plan only passes the result on."""
    return step_result(like, shape, like.dtype, function, *args)


def _in_order(like: Any, order: list[int], function: Callable[..., Any], *args: Any) -> Any:
    """A result shaped as `like`, which `function` returns with its axes in this order."""
    dense = _step(like, tuple(like.shape[axis] for axis in order), function, *args)
    return dense.permute([order.index(axis) for axis in range(len(order))])


def _memory_order(tensor: Any) -> list[int]:
    """From the outermost axis. It needs no guard: another layout would only cost a copy."""
    *outer, last = range(tensor.dim())
    return [*sorted(outer, key=lambda axis: -(value_of(tensor.stride(axis)) or math.inf)), last]


def _laid_out(results: tuple, order: list[int], first: int = 0) -> Tensor:
    """One result, or with five axes a stack of all from `first` on, contiguous in that order."""
    if len(order) == 4:
        return results[first].permute(order).contiguous().detach()
    inner = [axis - 1 for axis in order if axis]
    return torch.stack([each.permute(inner) for each in results[first:]], order.index(0))


def _forward(
    q: Tensor, k: Tensor, v: Tensor, padding: Tensor | None, options: Options, for_backward: bool
) -> tuple:
    backend, causal, scale, dropout_p = options
    mask = None if padding is None else _additive(padding, q)
    if q.is_cpu:
        output, lse = internals.cpu_attention(
            q, k, v, dropout_p, causal, attn_mask=mask, scale=scale
        )
        seed = offset = lse
    elif backend == SDPBackend.FLASH_ATTENTION:
        output, lse, *_, seed, offset, _ = internals.flash_attention(
            q, k, v, dropout_p, causal, scale=scale
        )
    elif backend == SDPBackend.CUDNN_ATTENTION:
        output, lse, *_, seed, offset, _ = internals.cudnn_attention(
            q, k, v, mask, for_backward, dropout_p, causal, scale=scale
        )
    else:
        output, lse, seed, offset = internals.efficient_attention(
            q, k, v, mask, for_backward, dropout_p, causal, scale=scale
        )
    return output, *(lse if each is None else each for each in (lse, seed, offset, mask))


def _backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, kept: Kept, is_padded: bool, options: Options
) -> tuple:
    (backend, causal, scale, dropout_p), (output, lse, seed, offset, _) = options, kept
    mask, lengths = kept.mask if is_padded else None, (None, None, q.shape[2], k.shape[2])
    if q.is_cpu:
        return internals.cpu_attention_backward(
            grad, q, k, v, output, lse, dropout_p, causal, attn_mask=mask, scale=scale
        )
    if backend == SDPBackend.FLASH_ATTENTION:
        return internals.flash_attention_backward(
            grad, q, k, v, output, lse, *lengths, dropout_p, causal, seed, offset, scale=scale
        )
    if backend == SDPBackend.CUDNN_ATTENTION:
        return internals.cudnn_attention_backward(
            grad, q, k, v, output, lse, seed, offset, mask, *lengths, dropout_p, causal, scale=scale
        )
    needs = [True, True, True, False]
    return internals.efficient_attention_backward(
        grad, q, k, v, mask, output, lse, seed, offset, dropout_p, needs, causal, scale=scale
    )[:3]


def _additive(padding: Tensor, q: Tensor) -> Tensor:
    batch, keys = padding.shape
    rows = q.new_zeros(batch, 1, 1, keys + -keys % MASK_ALIGNMENT)[..., :keys]
    return rows.masked_fill_(padding[:, None, None], -torch.inf).expand(*q.shape[:3], keys)
