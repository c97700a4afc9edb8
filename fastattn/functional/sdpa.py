"""torch's `scaled_dot_product_attention`, reshaped into calls of our own attention."""

import math
from typing import Any

import torch
from torch import Tensor

from fastattn import internals
from fastattn.backend import reaches_kernels, takes_kernels
from fastattn.casting import autocast
from fastattn.checks import attention as checks
from fastattn.checks.arguments import FLOATS, check_flag, check_same_float_dtype, check_tensors
from fastattn.functional.attention import packed_attention, stacked_attention
from fastattn.internals import is_exporting, torch_attention
from fastattn.plans.plan import planned
from fastattn.plans.tensors import TracedTensor
from fastattn.reference.tracing import surely


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """A drop-in for `torch.nn.functional.scaled_dot_product_attention`.

    As there, True in a bool mask means attend, and `is_causal` lines the first query up with the
    first key. It takes any rank from 2, broadcast batches, `enable_gqa`, `CausalBias` and jagged
    tensors.

    Given both `attn_mask` and `is_causal`, it applies both. A mask that varies only over batch and
    keys is treated as padding. Two rare forms are copied first: tensors of five or more axes whose
    batch axes can't be viewed as one, and keys that are grouped differently from values.

    Jagged tensors take no `attn_mask`. Strided nested tensors, and jagged ones with holes, take the
    reference. It may be assigned to `torch.nn.functional.scaled_dot_product_attention`.
    """
    dropout_p, scale = _number(dropout_p), _number(scale)
    return _attend(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)


@planned("attention")
def _attend(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None, dropout_p: float,
    is_causal: bool, scale: float | None, enable_gqa: bool,
) -> Tensor:  # fmt: skip
    check_flag("is_causal", is_causal)
    check_flag("enable_gqa", enable_gqa)
    masks: dict[str, Any] = {"causal": is_causal, "diagonal": 0}
    if _is_causal_bias(attn_mask):
        if is_causal:
            raise ValueError("pass either a CausalBias as attn_mask or is_causal=True, not both")
        masks, attn_mask = {"causal": True, "diagonal": _diagonal_of(attn_mask)}, None
    inputs = {"query": query, "key": key, "value": value}
    check_tensors(inputs, {"attn_mask": attn_mask}, may_nest=True)
    query, key, value = autocast(query), autocast(key), autocast(value)
    if query.is_nested or key.is_nested or value.is_nested:
        if attn_mask is not None or masks["diagonal"] != 0:
            raise ValueError(
                "attn_mask can't be used with a nested query, key or value: pass is_causal alone"
            )
        return _jagged_attention(query, key, value, dropout_p, masks["causal"], scale)

    leading, key_heads = _broadcast_shape(query, key, value, enable_gqa)
    queries, keys = query.shape[-2], key.shape[-2]
    if attn_mask is not None:
        if attn_mask.dtype != torch.bool and attn_mask.dtype not in FLOATS:
            raise TypeError(f"attn_mask must be bool or float, got {attn_mask.dtype}")
        checks.check_broadcasts("attn_mask", attn_mask, (*leading, queries, keys))

    batch, heads = leading[:-1], leading[-1] if leading else 1
    if surely(heads == 0):  # an empty batch of 3-D inputs
        batch, heads, key_heads = leading, 1, 1
        query, key, value = (t.unsqueeze(-3) for t in (query, key, value))
    elif attn_mask is not None:
        masks.update(_routed(attn_mask, batch, keys))
    output = stacked_attention(
        _as_4d(query, batch, heads),
        _as_4d(key, batch, key_heads),
        _as_4d(value, batch, key_heads),
        scale=scale,
        dropout_p=dropout_p,
        **masks,
    )
    return (
        output
        if output.shape[:-2] == leading
        else output.reshape(*leading, queries, value.shape[-1])
    )


def _number(value: Any) -> Any:
    """For a number, torch also takes a tensor with no axes, unless that wants a gradient."""
    if isinstance(value, Tensor) and value.dim() == 0 and not value.requires_grad:
        return value.item()
    return value


def _is_causal_bias(mask: object) -> bool:
    # By name: the module that defines the class imports torch's compiler, and Triton with it.
    return type(mask).__name__ == "CausalBias"


def _diagonal_of(bias: Any) -> int:
    return bias.seq_len_kv - bias.seq_len_q if bias.variant.name == "LOWER_RIGHT" else 0


def _broadcast_shape(
    query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool
) -> tuple[tuple[int, ...], int]:
    """The output's axes before (queries, dim), the last being heads; and the key heads."""
    shapes = [tuple(tensor.shape) for tensor in (query, key, value)]
    if min(len(shape) for shape in shapes) < 2:
        raise ValueError(f"query, key and value must be (..., length, dim), got shapes {shapes}")
    heads, *shared = (shape[-3] if len(shape) > 2 else 1 for shape in shapes)
    key_heads = shared[0] if shared[0] != 1 else shared[1]
    outer = [shape[:-2] for shape in shapes]
    if enable_gqa and heads != 1 and all(n > 0 and heads % n == 0 for n in shared):
        key_heads = key_heads if shared[1] in (1, key_heads) else math.lcm(*shared)
        outer[1:] = [(*shape[:-1], 1) if shape else () for shape in outer[1:]]
    if isinstance(query, TracedTensor) and outer[0] == outer[1] == outer[2]:  # no size gets fixed
        return outer[0], key_heads
    try:
        return tuple(torch.broadcast_shapes(*outer)), key_heads
    except RuntimeError:
        raise ValueError(
            f"query, key and value must broadcast in all but their last two axes, got shapes "
            f"{shapes}; with enable_gqa=True, key's and value's heads may also divide query's"
        ) from None


def _as_4d(tensor: Tensor, batch: tuple[int, ...], heads: int) -> Tensor:
    """`tensor` broadcast to (*batch, heads, ...), with the batch axes as one."""
    if tensor.dim() > 2 and tensor.shape[-3] not in (1, heads):  # key and value grouped differently
        tensor = tensor.repeat_interleave(heads // tensor.shape[-3], -3)
    if len(batch) == 1 and tensor.shape[:-2] == (*batch, heads):
        return tensor
    last = tensor.shape[-2:]
    return tensor.expand(*batch, heads, *last).reshape(math.prod(batch), heads, *last)


def _routed(mask: Tensor, batch: tuple[int, ...], keys: int) -> dict[str, Tensor]:
    """The mask as the cheapest argument of `attention` that expresses it."""
    mask = mask[(None,) * (len(batch) + 3 - mask.dim())]
    # An axis that was expanded holds nothing new. A recorded program may be given other strides.
    if not (mask.requires_grad or torch.jit.is_tracing() or is_exporting()):
        mask = mask[tuple(slice(0, 1) if step == 0 else slice(None) for step in mask.stride())]
    shared = all(surely(size == 1) for size in mask.shape[:-3])
    mask = _as_4d(mask, mask.shape[:-3] if shared else batch, mask.shape[-3])
    if mask.shape[1:] == (1, 1, keys) and not mask.requires_grad:
        padding = ~mask if mask.dtype == torch.bool else mask
        return {"key_padding_mask": padding[:, 0, 0].expand(math.prod(batch), keys)}
    return {"attend_mask" if mask.dtype == torch.bool else "bias": mask}


def _jagged_attention(
    query: Any, key: Any, value: Any, dropout_p: float, is_causal: bool, scale: float | None
) -> Tensor:
    """Attention on nested (batch, heads, ragged length, dim) tensors."""
    inputs = (query, key, value)
    if not all(tensor.is_nested for tensor in inputs):
        raise ValueError("query, key and value must be all nested or all dense")
    check_same_float_dtype(query=query, key=key, value=value)
    if not all(_is_packed(tensor) for tensor in inputs):
        limit = (
            "the kernels take nested tensors that are jagged, without holes, and ragged in length"
        )
        takes_kernels("scaled_dot_product_attention", query, limit)
        return torch_attention(*inputs, None, dropout_p, is_causal, scale=scale)

    headless = query.dim() == 3
    q, k, v = (t.values().unsqueeze(1) if headless else t.transpose(1, 2).values() for t in inputs)
    output = packed_attention(
        q, k, v, query.offsets(), key.offsets(), _longest(query), _longest(key), causal=is_causal,
        diagonal=0, scale=scale, dropout_p=dropout_p,
    )  # fmt: skip
    shortest, longest = internals.cached_seqlens(query)
    nested = torch.nested.nested_tensor_from_jagged(
        output.squeeze(1) if headless else output,
        query.offsets(),
        min_seqlen=shortest,
        max_seqlen=longest,
    )
    return nested if headless else nested.transpose(1, 2)


def _is_packed(tensor: Any) -> bool:
    return (
        tensor.layout == torch.jagged
        and tensor.dim() in (3, 4)
        and internals.ragged_axis(tensor) == tensor.dim() - 2
        and tensor.lengths() is None
    )


def _longest(jagged: Any) -> int:
    """A bound on the lengths. Unless one is cached, the kernels' avoids reading the offsets."""
    if internals.cached_seqlens(jagged)[1] is None and reaches_kernels(jagged):
        return jagged.values().shape[-2]
    return internals.max_seqlen(jagged)  # the reference pads to it
