"""The attention sublayer: a matmul for each distinct input, one kernel, and views between them."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastattn.backend import check_local, reaches_kernels
from fastattn.blocks import native
from fastattn.blocks.batch import Batch, Sequences
from fastattn.blocks.block import Attention, Linear, Opaque, Weights
from fastattn.blocks.stream import call
from fastattn.checks.layers import Masks
from fastattn.functional.attention import packed_attention, stacked_attention
from fastattn.reference.layer_norm import autocast_widens


def attention_sublayer(
    attention: Attention, weights: Weights, layer: nn.Module | None, x: Tensor, batch: Batch,
    seed: Tensor | None,
) -> Tensor:  # fmt: skip
    if batch.cache is not None:
        heads = batch.cache.attend(attention, weights, x)
        return _project_heads(attention, weights, layer, heads, x.shape)
    memory: Any
    memory, masks = (batch.memory, batch.cross) if attention.cross else (x, batch.own)
    bias = batch.bias if attention.position_bias else None
    if isinstance(masks, Sequences):
        return _attend_packed(attention, weights, layer, x, memory, masks, bias, seed)
    assert masks is not None
    inputs, is_fixed = (x, memory, memory), batch.is_fixed and not attention.cross
    return attend(
        attention, weights, layer, inputs, masks, bias=bias, seed=seed, is_fixed=is_fixed
    )[0]


def attend(
    attention: Attention,
    weights: Weights,
    owner: nn.Module | None,
    inputs: tuple[Tensor, Tensor, Tensor],
    masks: Masks,
    need_weights: bool = False,
    average_weights: bool = False,
    *,
    bias: Tensor | None = None,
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
    queries, keys, values = _project(attention, weights, owner, inputs, split_heads, not extra)
    dense, padding = None if masks.causal else masks.dense, masks.padding
    batched = query.dim() == 3
    if padding is not None and not batched:
        padding = padding[None]
    if dense is not None and dense.dim() == 3:
        dense = dense.unflatten(0, (queries.shape[-4], attention.heads))
    if extra and keys is not None:
        # Torch appends these keys. In front they lie below every query's diagonal, so that
        # causality still needs no mask.
        keys, values = _with_extra_keys(attention, weights, keys, values)
        dense, padding = (_behind_zeros(mask, extra) for mask in (dense, padding))
    if need_weights and not reaches_kernels(queries):
        # The formula's matmuls would copy the heads anyway, and the keys in the slow direction.
        queries, keys = queries.contiguous(), None if keys is None else keys.contiguous()
    attend_mask = None
    if dense is not None and dense.dtype == torch.bool:
        attend_mask = ~dense
    elif dense is not None:
        bias = dense if bias is None else bias + dense

    result = stacked_attention(
        queries,
        keys,
        values,
        causal=masks.causal,
        window=attention.window,
        diagonal=extra,
        key_padding_mask=padding,
        attend_mask=attend_mask,
        bias=bias,
        scale=attention.scale,
        dropout_p=attention.dropout_p,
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
    return _project_heads(attention, weights, owner, heads, query.shape), shares


def _attend_packed(
    attention: Attention, weights: Weights, owner: nn.Module | None, x: Tensor, memory: Tensor,
    sequences: Sequences, bias: Tensor | None, seed: Tensor | None,
) -> Tensor:  # fmt: skip
    """The output for (tokens, width) inputs, of an attention that adds no keys of its own."""
    inputs = x, memory, memory
    q, k, v = _project(attention, weights, owner, inputs, _split_packed, stack_query=True)
    if bias is not None and bias.dim() == 2:
        bias = bias.expand(1, attention.heads, *bias.shape)
    heads = packed_attention(
        q, k, v, *sequences[:4], causal=sequences.causal, window=attention.window, diagonal=0,
        bias=bias, scale=attention.scale, dropout_p=attention.dropout_p, has_gaps=False, seed=seed,
    )  # fmt: skip
    return project(attention.out, weights, owner, heads.flatten(1))


def _project_heads(
    attention: Attention, weights: Weights, owner: nn.Module | None, heads: Tensor, shape: tuple
) -> Tensor:
    """The output for a query of this `shape`, from (batch, heads, length, dim)."""
    heads = heads.transpose(1, 2) if attention.batch_first else heads.permute(2, 0, 1, 3)
    joined = heads.reshape(*shape[:-1], attention.heads * attention.head_dim)
    return project(attention.out, weights, owner, joined)


def project(part: Linear | Opaque, weights: Weights, owner: nn.Module | None, x: Tensor) -> Tensor:
    return linear(part, weights, x) if isinstance(part, Linear) else call(part, owner, x)


def linear(part: Linear, weights: Weights, x: Tensor) -> Tensor:
    weight: Any = weights[part.weight]
    return F.linear(x, weight, weights[part.bias])


def projections(attention: Attention, weights: Weights, *groups: int) -> list[tuple[Any, Any]]:
    """The weight and the bias of each group of Q, K and V. (1, 2) is Q, then K stacked on V."""
    sizes = [count * attention.heads * attention.head_dim for count in groups]

    def split(names: tuple[str, ...]) -> Any:
        first = weights[names[0]]
        if len(names) == len(groups):
            return [weights[name] for name in names]
        return [None] * len(groups) if first is None else first.split_with_sizes(sizes)

    return list(zip(split(attention.weights), split(attention.biases), strict=True))


def _project(
    attention: Attention,
    weights: Weights,
    owner: nn.Module | None,
    inputs: tuple[Tensor, Tensor, Tensor],
    split: Callable[..., Tensor],
    stack_query: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The inputs of `stacked_attention`, from one matmul for each distinct input."""
    query, key, value = inputs
    check_local("key", key)
    if attention.projections:
        queries, keys, values = (
            split(attention, project(part, weights, owner, x))
            for part, x in zip(attention.projections, inputs, strict=True)
        )
        return queries, keys, values
    if len(attention.weights) < 3 and key is value:
        if query is key and stack_query and len(attention.weights) == 1:
            (of_all,) = projections(attention, weights, 3)
            return split(attention, F.linear(query, *of_all), 3), None, None
        of_query, of_both = projections(attention, weights, 1, 2)
        queries = split(attention, F.linear(query, *of_query))
        return queries, split(attention, F.linear(key, *of_both), 2), None
    parts = zip(inputs, projections(attention, weights, 1, 1, 1), strict=True)
    queries, keys, values = (split(attention, F.linear(x, *part)) for x, part in parts)
    return queries, keys, values


def split_heads(attention: Attention, projected: Tensor, stacked: int = 0) -> Tensor:
    """A view as (batch, heads, length, dim), behind an axis of `stacked` if that isn't 0."""
    batch_first = attention.batch_first
    if projected.dim() == 2:
        projected = projected.unsqueeze(0 if batch_first else 1)
    outer, inner, _ = projected.shape
    if stacked:
        split = projected.view(outer, inner, stacked, attention.heads, attention.head_dim)
        return split.permute(2, 0, 3, 1, 4) if batch_first else split.permute(2, 1, 3, 0, 4)
    split = projected.view(outer, inner, attention.heads, attention.head_dim)
    return split.transpose(1, 2) if batch_first else split.permute(1, 2, 0, 3)


def _split_packed(attention: Attention, projected: Tensor, stacked: int = 0) -> Tensor:
    """A view as (tokens, heads, dim), likewise."""
    if stacked:
        return projected.unflatten(1, (stacked, attention.heads, -1)).transpose(0, 1)
    return projected.unflatten(1, (attention.heads, -1))


def _behind_zeros(mask: Tensor | None, count: int) -> Tensor | None:
    """`F.pad`, in operators that a plan can replay."""
    return (
        None if mask is None else torch.cat([mask.new_zeros((*mask.shape[:-1], count)), mask], -1)
    )


def _with_extra_keys(
    attention: Attention, weights: Weights, keys: Tensor, values: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """Put the learned key and then the zero key, with their values, in front of the others."""
    shape = (2, 1, attention.heads, 1, attention.head_dim)
    extras = []
    if attention.learned_key:
        learned: Any = [weights[name] for name in attention.learned_key]
        extras.append(torch.cat(learned).view(shape).to(keys.dtype))
    if attention.zero_key:
        extras.append(keys.new_zeros(shape))

    def behind(fronts: list[Tensor], rest: Tensor) -> Tensor:
        return torch.cat([*(front.expand(*rest.shape[:-2], 1, -1) for front in fronts), rest], -2)

    if values is None:
        return behind(extras, keys), None
    return behind([pair[0] for pair in extras], keys), behind([pair[1] for pair in extras], values)
