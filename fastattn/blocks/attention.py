"""The attention sublayer: a matmul for each distinct input, one kernel, and views between them.

Until the kernel, Q, K and V travel as `Stacks`: [QKV], [Q, KV] or [Q, K, V]. Those that one matmul
made stay together on a leading axis, so that backward writes their gradients into one buffer.
"""

from typing import Any

import torch
from torch import Tensor, nn

from fastattn.backend import check_local, reaches_kernels
from fastattn.blocks import native
from fastattn.blocks.batch import Batch, Sequences, Tables
from fastattn.blocks.block import Attention, Norm, Weights, weight_of
from fastattn.blocks.linear import narrowed, project, project_each
from fastattn.blocks.stream import Stream, normalize
from fastattn.checks.layers import Masks
from fastattn.functional.attention import packed_attention, stacked_attention
from fastattn.functional.rotary import Norms, Rotation, rotated_heads
from fastattn.reference.layer_norm import autocast_widens

Stacks = list[Tensor]


def attention_sublayer(
    attention: Attention, weights: Weights, layer: nn.Module | None, x: Tensor, batch: Batch,
    seed: Tensor | None,
) -> Tensor:  # fmt: skip
    if batch.cache is not None:
        heads = batch.cache.attend(attention, weights, layer, x, batch)
        return _project_out(attention, weights, layer, heads, x.shape)
    memory: Any = batch.memory if attention.cross else x
    masks, bias = (batch.cross, batch.cross_bias) if attention.cross else (batch.own, batch.bias)
    inputs = x, memory, memory
    if isinstance(masks, Sequences):
        return _attend_packed(attention, weights, layer, inputs, masks, bias, batch.rotary, seed)
    assert masks is not None
    return attend(
        attention, weights, layer, inputs, masks, bias=bias, rotary=batch.rotary, seed=seed,
        is_fixed=batch.is_fixed and not attention.cross,
    )[0]  # fmt: skip


def attend(
    attention: Attention,
    weights: Weights,
    layer: nn.Module | None,
    inputs: tuple[Tensor, Tensor, Tensor],
    masks: Masks,
    need_weights: bool = False,
    average_weights: bool = False,
    *,
    bias: Tensor | None = None,
    rotary: Tables | None = None,
    seed: Tensor | None = None,
    is_fixed: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """The output and the attention weights, for a query, key and value that passed the checks."""
    query, key, value = inputs
    if query is key and key is value and bias is None and native.applies(query):
        done = native.self_attention(
            attention, weights, query, masks, need_weights, average_weights
        )
        if done is not None:
            return done
    extra = attention.extra_keys
    stacks = _stacks(attention, weights, layer, inputs, rotary)
    dense, padding = None if masks.causal else masks.dense, masks.padding
    batched = query.dim() == 3
    if padding is not None and not batched:
        padding = padding[None]
    if dense is not None and dense.dim() == 3:
        dense = dense.unflatten(0, (stacks[0].shape[-4], attention.heads))
    if extra:
        # Torch appends these keys. In front they lie below every query's diagonal, so that
        # causality still needs no mask.
        stacks = _with_extra_keys(attention, weights, stacks)
        dense, padding = (_pad_front(mask, extra) for mask in (dense, padding))
    if need_weights and not reaches_kernels(stacks[0]):
        # The formula's matmuls would copy the heads anyway, and the keys in the slow direction.
        stacks[:2] = [each.contiguous() for each in stacks[:2]]
    attend_mask = None
    if dense is not None and dense.dtype == torch.bool:
        attend_mask = ~dense
    elif dense is not None:
        bias = dense if bias is None else bias + dense

    result = stacked_attention(
        *_as_arguments(stacks),
        causal=masks.causal,
        window=attention.window,
        diagonal=extra,
        key_padding_mask=padding,
        attend_mask=attend_mask,
        bias=bias,
        scale=attention.scale,
        dropout_p=attention.dropout_p,
        softcap=attention.softcap,
        need_weights=need_weights,
        average_weights=need_weights and average_weights,
        is_fixed=is_fixed,
        seed=seed,
    )
    heads, shares = result if isinstance(result, tuple) else (result, None)
    if shares is not None:
        if autocast_widens(shares):  # it treats torch's softmax as it does LayerNorm
            shares = shares.to(torch.promote_types(shares.dtype, torch.float32))
        if extra:
            sizes, last = (extra, shares.shape[-1] - extra), shares.dim() - 1
            shares = torch.cat(shares.split_with_sizes(sizes, last)[::-1], last)
        shares = shares if batched else shares.squeeze(0)
    return _project_out(attention, weights, layer, heads, query.shape), shares


def _attend_packed(
    attention: Attention, weights: Weights, layer: nn.Module | None,
    inputs: tuple[Tensor, Tensor, Tensor], sequences: Sequences, bias: Tensor | None,
    rotary: Tables | None, seed: Tensor | None,
) -> Tensor:  # fmt: skip
    """The output for (tokens, width) inputs, of an attention that adds no keys of its own."""
    stacks = _stacks(attention, weights, layer, inputs, rotary, is_packed=True)
    if bias is not None and bias.dim() == 2:
        bias = bias.expand(1, attention.heads, *bias.shape)
    q, k, v = _as_arguments(stacks)
    heads = packed_attention(
        q, k, v, *sequences[:4], causal=sequences.causal, window=attention.window,
        diagonal=0, bias=bias, scale=attention.scale, dropout_p=attention.dropout_p,
        softcap=attention.softcap, has_gaps=False, seed=seed,
    )  # fmt: skip
    return project(attention.out, weights, layer, heads.flatten(1))


def project_heads(
    attention: Attention, weights: Weights, layer: nn.Module | None, x: Tensor,
    memory: Tensor | None, rotary: Tables | None,
) -> tuple[Tensor, Any, Any]:  # fmt: skip
    """For a cache: Q, K and V as (batch, heads, length, dim), after their norms and rotation.

    A cross-attention without a `memory` gives Q and two Nones, and needs only Q's projection.
    """
    if attention.cross and memory is None:
        part = narrowed(attention.projections[0], 0, attention.widths[0])
        query = _normed(attention.query_norm, weights, project(part, weights, layer, x))
        return split_heads(attention, query), None, None
    source: Any = memory if attention.cross else x
    stacks = _stacks(attention, weights, layer, (x, source, source), rotary)
    *single, last = stacks
    q, k, v = stacks if len(stacks) == 3 else (*single, *last.unbind())
    return q, k, v


def project_memory(
    attention: Attention, weights: Weights, layer: nn.Module | None, memory: Tensor
) -> tuple[Tensor, Tensor]:
    """The K and V of `project_heads`, for a cross-attention."""
    (first, *parts), widths = attention.projections, attention.widths
    parts = parts or [narrowed(first, widths[0], sum(widths))]
    keys, values = _apart(project_each(parts, weights, layer, (memory, memory)), widths[1:], 2)
    keys = _normed(attention.key_norm, weights, keys)
    return split_heads(attention, keys), split_heads(attention, values)


def _as_arguments(stacks: Stacks) -> tuple[Tensor, Any, Any]:
    """The query, key and value of an attention operator, in whose schema the rest are None."""
    key, value, *_ = *stacks[1:], None, None
    return stacks[0], key, value


def _project_out(
    attention: Attention, weights: Weights, layer: nn.Module | None, heads: Tensor, shape: tuple
) -> Tensor:
    """The output for a query of this `shape`, from (batch, heads, length, dim)."""
    heads = heads.transpose(1, 2) if attention.batch_first else heads.permute(2, 0, 1, 3)
    joined = heads.reshape(*shape[:-1], attention.heads * attention.head_dim)
    return project(attention.out, weights, layer, joined)


def _stacks(
    attention: Attention,
    weights: Weights,
    layer: nn.Module | None,
    inputs: tuple[Tensor, Tensor, Tensor],
    rotary: Tables | None,
    is_packed: bool = False,
) -> Stacks:
    """From one matmul for each distinct input, where the projections are packed."""
    query, key, value = inputs
    check_local("key", key)
    parts, widths = list(attention.projections), attention.widths
    distinct = 3 if key is not value else 2 if query is not key or attention.extra_keys else 1
    for index in range(len(parts) - 1, distinct - 1):
        width, packed = widths[index], parts.pop()
        parts += narrowed(packed, 0, width), narrowed(packed, width, sum(widths[index:]))
    projected = project_each(parts, weights, layer, inputs)

    if attention.rotary or attention.query_norm or attention.key_norm:
        if not is_packed:
            projected = [_batch_first(attention, each) for each in projected]
        return _rotated(attention, weights, projected, rotary)
    if widths[0] != widths[1]:  # a stack has one number of heads
        projected = _apart(projected, widths, 2)
    (*single, last), split = projected, _split_packed if is_packed else split_heads
    return [*(split(attention, each) for each in single), split(attention, last, 3 - len(single))]


def _rotated(
    attention: Attention, weights: Weights, projected: list[Tensor], tables: Tables | None
) -> Stacks:
    """The heads after their norms and rotation, which share a launch where they can."""
    rotation = None
    if attention.rotary:
        if tables is None or attention.cross:
            raise ValueError("only self-attention rotates, and it needs the tables in its Batch")
        rotation = Rotation(*tables, attention.rotary.interleaved)
    norms = _norms_of_rotary(attention, weights)
    if norms is None and (attention.query_norm or attention.key_norm):
        q, k, v = _apart(projected, attention.widths, 3)
        q, k = _normed(attention.query_norm, weights, q), _normed(attention.key_norm, weights, k)
        projected = [q, k, v]
    elif len(projected) == 2:
        projected = _apart(projected, attention.widths, 3)
    heads = attention.heads, attention.key_heads or attention.heads
    return list(rotated_heads(projected, *heads, rotation, norms))


def _norms_of_rotary(attention: Attention, weights: Weights) -> Norms | None:
    """That kernel takes two RMSNorms that are alike, over the same tokens."""
    query, key = attention.query_norm, attention.key_norm
    if query is None or key is None or attention.cross or query.eps is None:
        return None
    for norm in query, key:
        if norm != Norm(norm.weight, None, norm.width, query.eps, False, query.offset):
            return None
    across_heads = (query.width, key.width) != (attention.head_dim,) * 2
    if across_heads and (query.width, key.width) != attention.widths[:2]:
        return None
    scales = weight_of(query.weight, weights), weight_of(key.weight, weights)
    return Norms(*scales, query.eps, query.offset, across_heads)


def _apart(projected: list[Tensor], widths: tuple[int, ...], count: int) -> list[Tensor]:
    """The same columns in at least `count` views."""
    *single, last = projected
    if len(projected) >= count:
        return projected
    sizes = *widths[len(single) : count - 1], sum(widths[count - 1 :])
    return [*single, *last.split_with_sizes(sizes, last.dim() - 1)]


def _normed(norm: Norm | None, weights: Weights, x: Tensor) -> Tensor:
    """Of a projection, which is as wide as one or many of the norm."""
    if norm is None:
        return x
    normed = normalize(norm, weights, None, Stream(x.unflatten(-1, (-1, norm.width))))
    return normed.flatten(-2).to(x.dtype)


def _batch_first(attention: Attention, projected: Tensor) -> Tensor:
    if projected.dim() == 2:
        return projected.unsqueeze(0)
    return projected if attention.batch_first else projected.transpose(0, 1)


def split_heads(attention: Attention, projected: Tensor, stacked: int = 1) -> Tensor:
    """A view as (batch, heads, length, dim), behind an axis of `stacked` if that isn't 1."""
    batch_first, dim = attention.batch_first, attention.head_dim
    if projected.dim() == 2:
        projected = projected.unsqueeze(0 if batch_first else 1)
    outer, inner, width = projected.shape
    if stacked > 1:
        split = projected.view(outer, inner, stacked, width // (stacked * dim), dim)
        return split.permute(2, 0, 3, 1, 4) if batch_first else split.permute(2, 1, 3, 0, 4)
    split = projected.view(outer, inner, width // dim, dim)
    return split.transpose(1, 2) if batch_first else split.permute(1, 2, 0, 3)


def _split_packed(attention: Attention, projected: Tensor, stacked: int = 1) -> Tensor:
    """A view as (tokens, heads, dim), likewise."""
    if stacked > 1:
        return projected.unflatten(1, (stacked, -1, attention.head_dim)).transpose(0, 1)
    return projected.unflatten(1, (-1, attention.head_dim))


def _pad_front(mask: Tensor | None, count: int) -> Tensor | None:
    """`F.pad`, in operators that a plan can replay."""
    return (
        None if mask is None else torch.cat([mask.new_zeros((*mask.shape[:-1], count)), mask], -1)
    )


def _with_extra_keys(attention: Attention, weights: Weights, stacks: Stacks) -> Stacks:
    """Put the learned key and then the zero key, with their values, in front of the others."""
    queries, keys, *values = stacks
    shape = (2, 1, keys.shape[-3], 1, attention.head_dim)
    extras = []
    if attention.learned_key:
        learned: Any = [weights[name] for name in attention.learned_key]
        extras.append(torch.cat(learned).view(shape).to(keys.dtype))
    if attention.zero_key:
        extras.append(keys.new_zeros(shape))

    def behind(fronts: list[Tensor], rest: Tensor) -> Tensor:
        return torch.cat([*(front.expand(*rest.shape[:-2], 1, -1) for front in fronts), rest], -2)

    if not values:
        return [queries, behind(extras, keys)]
    return [queries, *(behind([pair[i] for pair in extras], stacks[1 + i]) for i in (0, 1))]
