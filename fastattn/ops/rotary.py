"""`fastattn::rotary`: the norms and the rotation of queries and keys, and its backward.

Heads are (batch, length, heads, dim) or (tokens, heads, dim), as a projection leaves them. Without
`key`, `query` is a stack of all three's heads, and its gradient is written as one buffer.
"""

from typing import Any

import torch
from torch import Tensor

from fastattn.ops.registration import MaybeTensor, register
from fastattn.plans.shortcuts import is_private


def unstack(stack: Tensor, key_heads: int) -> tuple[Tensor, ...]:
    """Views of the query, the key and the value."""
    sizes = stack.shape[-2] - 2 * key_heads, key_heads, key_heads
    return tuple(stack.split_with_sizes(sizes, stack.dim() - 2))


def dtype_name(dtype: torch.dtype) -> str:
    """As a schema here spells it."""
    return str(dtype).removeprefix("torch.")


def _parts(query: Any, key: Any, key_heads: int) -> tuple:
    return unstack(query, key_heads) if key is None and query is not None else (query, key, None)


def _forward(
    query: Tensor,
    key: MaybeTensor,
    query_norm: MaybeTensor,
    key_norm: MaybeTensor,
    cos: MaybeTensor,
    sin: MaybeTensor,
    key_heads: int,
    interleaved: bool,
    normalises_query: bool,
    normalises_key: bool,
    eps: float,
    offset: float,
    across_heads: bool,
    dtype: str,
    returns_value: bool,
) -> tuple[Tensor, Tensor, MaybeTensor]:
    from fastattn.kernels.rotary import Options, Part, forward

    q, k, v = _parts(query, key, key_heads)
    # The value's copy lets the stack go. Norms keep the stack anyway, and a plan can take a view.
    views_value = returns_value and normalises_query and is_private(query)
    results = _results((q, k, v), dtype, returns_value and not views_value)
    forward(
        Part(q, results[0], normalises_query, query_norm),
        Part(k, results[1], normalises_key, key_norm),
        Part(v, results[2]),
        Options(cos, sin, interleaved, eps, offset, across_heads),
    )
    return results[0], results[1], v if views_value else results[2]


def _forward_fake(query: Tensor, key: MaybeTensor, *rest: Any) -> tuple:
    return _results(_parts(query, key, key_heads=rest[4]), *rest[-2:])


def _results(parts: tuple, dtype: str, has_value: bool) -> tuple:
    return tuple(
        x.new_empty(x.shape, dtype=getattr(torch, dtype)) if is_wanted else None
        for x, is_wanted in zip(parts, (True, True, has_value), strict=True)
    )


def _save(outputs: tuple, query: Tensor, key: MaybeTensor, *rest: Any) -> tuple:
    """A rotation's gradient doesn't depend on the heads, so only a norm keeps them."""
    normalises_query, normalises_key = rest[6:8]
    keeps_query = normalises_query or (key is None and normalises_key)
    return (
        query if keeps_query else None, key if normalises_key else None, *rest[:-2],
        outputs[0].shape[-2], dtype_name(query.dtype), "" if key is None else dtype_name(key.dtype),
    )  # fmt: skip


def _backward(
    grad_query: MaybeTensor,
    grad_key: MaybeTensor,
    grad_value: MaybeTensor,
    query: MaybeTensor,
    key: MaybeTensor,
    query_norm: MaybeTensor,
    key_norm: MaybeTensor,
    cos: MaybeTensor,
    sin: MaybeTensor,
    key_heads: int,
    interleaved: bool,
    normalises_query: bool,
    normalises_key: bool,
    eps: float,
    offset: float,
    across_heads: bool,
    heads: int,
    query_dtype: str,
    key_dtype: str,  # empty for a stack
    needs: list[bool],
) -> tuple[MaybeTensor, MaybeTensor, MaybeTensor, MaybeTensor]:
    from fastattn.kernels.rotary import Options, Part, backward

    incoming = grad_query, grad_key, grad_value
    results = _gradients(
        incoming, (query_norm, key_norm), key_heads, heads, query_dtype, key_dtype, needs
    )
    if key_dtype:
        (q, k), targets = (query, key), (*results[:2], None)
    else:
        (q, k, _), targets = (_parts(each, None, key_heads) for each in (query, results[0]))
    sources = [
        target.new_zeros(()).expand(target.shape) if source is None and target is not None
        else source
        for source, target in zip(incoming, targets, strict=True)
    ]  # fmt: skip
    backward(
        Part(sources[0], targets[0], normalises_query, query_norm, q, results[2]),
        Part(sources[1], targets[1], normalises_key, key_norm, k, results[3]),
        Part(sources[2], targets[2]),
        Options(cos, sin, interleaved, eps, offset, across_heads),
    )
    return results


def _backward_fake(*arguments: Any) -> tuple:
    return _gradients(arguments[:3], arguments[5:7], arguments[9], *arguments[-4:])


def _gradients(
    incoming: tuple, weights: tuple, key_heads: int, heads: int, query_dtype: str, key_dtype: str,
    needs: list[bool],
) -> Any:  # fmt: skip
    """Buffers for the query or the stack, the key and the weights. What wasn't used gets none."""
    like = next(gradient for gradient in incoming if gradient is not None)
    query_used, key_used = (gradient is not None for gradient in incoming[:2])
    if not key_dtype:
        heads += 2 * key_heads

    def buffer(count: int, dtype: str) -> Tensor:
        shape = *like.shape[:-2], count, like.shape[-1]
        return like.new_empty(shape, dtype=getattr(torch, dtype))

    return (
        buffer(heads, query_dtype) if needs[0] and (query_used or not key_dtype) else None,
        buffer(key_heads, key_dtype) if needs[1] and key_used else None,
        weights[0].new_empty(weights[0].shape) if needs[2] and query_used else None,
        weights[1].new_empty(weights[1].shape) if needs[3] and key_used else None,
    )


rotary = register(
    "rotary",
    forward=_forward,
    forward_fake=_forward_fake,
    backward=_backward,
    backward_fake=_backward_fake,
    save=_save,
    forward_flops=lambda *_: 0,
    backward_flops=lambda *_: 0,
    differentiable_outputs=3,
)
