"""`fastattn::attention`: padded and packed attention, with every option, as one operator.

`fastattn::attention_with_lse` takes the same arguments, and returns the logsumexp before the rest.
"""

from typing import Any

import torch
from torch import Tensor

from fastattn.ops.registration import (
    MaybeTensor,
    gradient_buffers,
    register,
    schema_types,
    snapshot,
)
from fastattn.plans.tensors import TracedTensor


def unstack(query: Any, key: Any, value: Any) -> tuple[Any, Any, Any]:
    """Query, key and value, where a missing one is stacked with the one before it."""
    if key is None:
        return query.unbind()
    if value is None:
        return query, *key.unbind()
    return query, key, value


def _forward(
    query: Tensor,
    key: MaybeTensor,
    value: MaybeTensor,
    bias: MaybeTensor,
    padding: MaybeTensor,
    sinks: MaybeTensor,
    attend_mask: MaybeTensor,
    cache_lengths: MaybeTensor,
    query_offsets: MaybeTensor,
    key_offsets: MaybeTensor,
    seed: MaybeTensor,
    max_queries: int,
    max_keys: int,
    left: int | None,
    right: int | None,
    diagonal: int | None,
    scale: float | None,
    dropout_p: float,
    softcap: float | None,
    has_gaps: bool,
    weights_form: str,
    *,
    lse: MaybeTensor = None,
) -> tuple[Tensor, MaybeTensor, Tensor]:
    from fastattn.kernels.attention import Call, forward, write_weights

    q, k, v = unstack(query, key, value)
    call = Call(
        q, k, v, bias=bias, padding=padding, sinks=sinks,
        attend=attend_mask, cache_lengths=cache_lengths, query_offsets=query_offsets,
        key_offsets=key_offsets, seed=seed, queries=max_queries, keys=max_keys, left=left,
        right=right, diagonal=diagonal, scale=scale, dropout_p=dropout_p, softcap=softcap,
        has_gaps=has_gaps,
    )  # fmt: skip
    output, weights, statistics = _outputs(q, k, v, weights_form)
    forward(call, output, statistics, lse)
    if weights is not None:
        write_weights(call, statistics, weights)
    return output, weights, statistics


def _forward_fake(query: Tensor, key: MaybeTensor, value: MaybeTensor, *rest: Any) -> tuple:
    return _outputs(*unstack(query, key, value), weights_form=rest[-1])


def _outputs(
    query: Tensor, key: Tensor, value: Tensor, weights_form: str
) -> tuple[Tensor, MaybeTensor, Tensor]:
    batch, heads, queries, _ = query.shape
    # The output follows the query's order in memory, so that folding its heads back is a view.
    length_first = batch > 1, query.stride(2) > query.stride(0), query.stride(0) > 0
    if all(map(_may_hold, length_first)):
        order = (2, 0, 1, 3)
    else:
        order = (0, 2, 1, 3) if query.stride(2) > query.stride(1) > 0 else (0, 1, 2, 3)
    shape = batch, heads, queries, value.shape[3]
    if isinstance(query, TracedTensor):
        output = query.new_permuted(shape, order)
    else:
        output = torch.empty_permuted(shape, order, dtype=query.dtype, device=query.device)
    weights = None
    if weights_form != "none":
        leading = (batch,) if weights_form == "mean" else (batch, heads)
        weights = query.new_empty(*leading, queries, key.shape[2])
    return output, weights, query.new_empty(batch, heads, queries, 2, dtype=torch.float32)


def _may_hold(condition: Any) -> bool:
    """A condition on sizes, which counts as true if an exported program takes them from data."""
    if isinstance(condition, bool):
        return condition
    from torch.fx.experimental.symbolic_shapes import guard_or_true  # late: it imports SymPy

    return guard_or_true(condition)


def _save(
    outputs: tuple[Tensor, MaybeTensor, Tensor],
    query: Tensor,
    key: MaybeTensor,
    value: MaybeTensor,
    bias: MaybeTensor,
    padding: MaybeTensor,
    sinks: MaybeTensor,
    attend_mask: MaybeTensor,
    cache_lengths: MaybeTensor,
    query_offsets: MaybeTensor,
    key_offsets: MaybeTensor,
    *options: Any,
) -> tuple:
    output, weights, statistics = outputs
    if bias is not None and not _is_kept_by_torch(bias, query, padding is None and weights is None):
        bias = snapshot(bias)
    # Torch's packed attention keeps its offsets too.
    offsets = (
        snapshot(t) if t is not None and t.is_inference() else t
        for t in (query_offsets, key_offsets)
    )
    return (
        output, statistics, query, key, value, bias, snapshot(padding), sinks,
        snapshot(attend_mask), snapshot(cache_lengths), *offsets, *options[:-1],
    )  # fmt: skip


def _is_kept_by_torch(bias: Tensor, query: Tensor, alone: bool) -> bool:
    """A bias can be as large as the scores, so it is copied only where torch makes a new one: to
    cast it, to align its rows, to add the padding, or to add it to scores that it returns."""
    if bias.is_inference():
        return False
    keys = bias.shape[-1] if bias.dim() > 0 else 0
    misaligned = not isinstance(keys, torch.SymInt) and keys % 8 != 0
    return bias.requires_grad or (alone and bias.dtype == query.dtype and not misaligned)


def _backward(
    grad_output: MaybeTensor,
    grad_weights: MaybeTensor,
    output: Tensor,
    statistics: Tensor,
    query: Tensor,
    key: MaybeTensor,
    value: MaybeTensor,
    bias: MaybeTensor,
    padding: MaybeTensor,
    sinks: MaybeTensor,
    attend_mask: MaybeTensor,
    cache_lengths: MaybeTensor,
    query_offsets: MaybeTensor,
    key_offsets: MaybeTensor,
    seed: MaybeTensor,
    max_queries: int,
    max_keys: int,
    left: int | None,
    right: int | None,
    diagonal: int | None,
    scale: float | None,
    dropout_p: float,
    softcap: float | None,
    has_gaps: bool,
    needs: list[bool],
    *,
    grad_lse: MaybeTensor = None,
) -> tuple[MaybeTensor, MaybeTensor, MaybeTensor, MaybeTensor, MaybeTensor, MaybeTensor]:
    from fastattn.kernels.attention import Call, Gradients, backward

    call = Call(
        *unstack(query, key, value), bias=bias, padding=padding, sinks=sinks,
        attend=attend_mask, cache_lengths=cache_lengths, query_offsets=query_offsets,
        key_offsets=key_offsets, seed=seed, queries=max_queries, keys=max_keys, left=left,
        right=right, diagonal=diagonal, scale=scale, dropout_p=dropout_p, softcap=softcap,
        has_gaps=has_gaps,
    )  # fmt: skip
    results = _gradients((query, key, value, bias, padding, sinks), needs)
    grad_query, grad_key, grad_value = results[:3]
    if key is None and grad_query is not None:
        grad_query, grad_key, grad_value = grad_query.unbind()
    elif value is None and grad_key is not None:
        grad_key, grad_value = grad_key.unbind()
    gradients = Gradients(grad_query, grad_key, grad_value, *results[3:])
    backward(call, output, statistics, grad_output, grad_weights, grad_lse, gradients)
    return results


def _backward_fake(*arguments: Any) -> tuple:
    return _gradients(arguments[4:10], needs=arguments[-1])


def _gradients(inputs: tuple, needs: list[bool]) -> Any:
    """Buffers for the gradients. Those of query, key and value follow their inputs' strides."""
    pairs = zip(inputs[:3], needs[:3], strict=True)
    strided = (torch.empty_like(tensor) if needed else None for tensor, needed in pairs)
    return *strided, *gradient_buffers(inputs[3:], needs[3:])


def _forward_flops(*inputs: Any) -> int:
    query, _, value = unstack(*inputs[:3])
    return 2 * _scores(*inputs) * (query.shape[3] + value.shape[3])


def _backward_flops(*arguments: Any) -> int:
    """Five matmuls, as torch counts its own: the scores again, and four gradients."""
    query, _, value = unstack(*arguments[4:7])
    return 2 * _scores(*arguments[4:]) * (3 * query.shape[3] + 2 * value.shape[3])


def _scores(*inputs: Any) -> int:
    """How many there are. Packed lengths take a host sync, and a tracer gets their bound."""
    query, key, _ = unstack(*inputs[:3])
    query_offsets, key_offsets, _, max_queries, max_keys = inputs[8:13]
    batch, heads, queries, _ = query.shape
    if query_offsets is None:
        return batch * heads * queries * key.shape[2]
    if type(query_offsets) is not Tensor or query_offsets.is_meta:
        return (query_offsets.shape[0] - 1) * heads * max_queries * max_keys
    return heads * int((query_offsets.diff().long() * key_offsets.diff()).sum())


attention = register(
    "attention",
    forward=_forward,
    forward_fake=_forward_fake,
    backward=_backward,
    backward_fake=_backward_fake,
    save=_save,
    forward_flops=_forward_flops,
    backward_flops=_backward_flops,
    differentiable_outputs=2,
)


def _lse_buffer(*inputs: Any) -> Tensor:
    query = unstack(*inputs[:3])[0]
    return query.new_empty(query.shape[:3], dtype=torch.float32)


def _forward_with_lse(*inputs: Any) -> tuple:
    lse = _lse_buffer(*inputs)
    return lse, *_forward(*inputs, lse=lse)


def _backward_with_lse(grad_lse: MaybeTensor, *rest: Any) -> tuple:
    return _backward(*rest, grad_lse=grad_lse)


_results = tuple[Tensor, Tensor, MaybeTensor, Tensor]
_forward_with_lse.__annotations__ = schema_types(_forward) | {"return": _results}
_backward_with_lse.__annotations__ = {"grad_lse": MaybeTensor} | schema_types(_backward)

attention_with_lse = register(
    "attention_with_lse",
    forward=_forward_with_lse,
    forward_fake=lambda *inputs: (_lse_buffer(*inputs), *_forward_fake(*inputs)),
    backward=_backward_with_lse,
    backward_fake=lambda _, *rest: _backward_fake(*rest),
    save=lambda outputs, *inputs: _save(outputs[1:], *inputs),
    forward_flops=_forward_flops,
    backward_flops=lambda _, *rest: _backward_flops(*rest),
    differentiable_outputs=3,
)
