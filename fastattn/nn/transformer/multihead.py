"""`MultiheadAttention`: one projection, one attention kernel, and only views between them."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastattn.backend import check_local, reaches_kernels
from fastattn.checks.attention import check_window
from fastattn.checks.layers import (
    MULTIHEAD,
    Masks,
    as_bool,
    check_input,
    check_loaded,
    check_shapes,
)
from fastattn.functional.attention import packed_attention, stacked_attention
from fastattn.fusion.packing import Sequences
from fastattn.fusion.sharded import check_not_split, is_sharded
from fastattn.nn.transformer import native
from fastattn.nn.transformer.nested import nest_like, unnest, unnest_keys
from fastattn.reference.attention import Window
from fastattn.reference.layer_norm import autocast_widens


class MultiheadAttention(nn.MultiheadAttention):
    """`torch.nn.MultiheadAttention` on the fused kernel, with its arguments and its state dict.

    Weights are returned by default, as torch does: pass `need_weights=False` if you don't use them.
    `is_causal=True` needs no `attn_mask`, and doesn't read one.

    With `window=(left, right)`, query `i` sees keys `i - left` to `i + right`, and the kernel skips
    the tiles outside. None on a side is unbounded.
    """

    window: Window | None = None  # also that of a stock module which has become one of ours

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        window: Window | None = None,
    ) -> None:
        check_window(window)
        super().__init__(
            embed_dim, num_heads, dropout, bias, add_bias_kv, add_zero_attn, kdim, vdim,
            batch_first, device, dtype,
        )  # fmt: skip
        set_window(self, window)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        masks = Masks(attn_mask, key_padding_mask, as_bool("is_causal", is_causal))
        need_weights = as_bool("need_weights", need_weights)
        average_attn_weights = as_bool("average_attn_weights", average_attn_weights)
        check_input(self, "query", query)
        if key is not query:
            check_input(self, "key", key)
        if value is not key:
            check_input(self, "value", value)
        if query.is_nested or key.is_nested or value.is_nested:
            return _attend_nested(
                self, query, key, value, masks, need_weights, average_attn_weights
            )
        check_shapes(self, query, key, value, masks, MULTIHEAD)
        return attend(self, query, key, value, masks, need_weights, average_attn_weights)


def set_window(module: Any, window: Window | None) -> None:
    if window is None:
        return
    if module.bias_k is not None or module.add_zero_attn:
        raise ValueError("window can't go with add_bias_kv or add_zero_attn: use one or the other")
    module.window = tuple(window)


def attend(
    module: nn.MultiheadAttention,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    masks: Masks,
    need_weights: bool = False,
    average_weights: bool = False,
    seed: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """What `module` returns for dense arguments that have passed the checks."""
    if query is key and key is value and native.applies(module, query):
        done = native.self_attention(module, query, masks, need_weights, average_weights)
        if done is not None:
            return done
    extra = (module.bias_k is not None) + bool(module.add_zero_attn)
    queries, keys, values = _project(module, query, key, value, split_heads, stack_query=not extra)
    dense, padding = None if masks.causal else masks.dense, masks.padding
    batched = query.dim() == 3
    if padding is not None and not batched:
        padding = padding[None]
    if dense is not None and dense.dim() == 3:
        dense = dense.unflatten(0, (queries.shape[-4], module.num_heads))
    if extra and keys is not None:
        # Torch appends these keys. In front they lie below every query's diagonal, so that
        # causality still needs no mask.
        keys, values = _with_extra_keys(module, keys, values)
        dense, padding = (None if m is None else F.pad(m, (extra, 0)) for m in (dense, padding))
    if need_weights and not reaches_kernels(queries):
        # The formula's products would copy the heads anyway, and the keys in the slow direction.
        queries, keys = queries.contiguous(), None if keys is None else keys.contiguous()
    is_bool = dense is not None and dense.dtype == torch.bool

    result = stacked_attention(
        queries,
        keys,
        values,
        causal=masks.causal,
        window=getattr(module, "window", None),
        diagonal=extra,
        key_padding_mask=padding,
        attend_mask=~dense if dense is not None and is_bool else None,
        bias=None if is_bool else dense,
        dropout_p=module.dropout if module.training else 0.0,
        need_weights=need_weights,
        average_weights=need_weights and average_weights,
        seed=seed,
    )
    heads, weights = result if isinstance(result, tuple) else (result, None)
    if weights is not None:
        if autocast_widens(weights):  # it treats torch's softmax as it does LayerNorm
            weights = weights.to(torch.promote_types(weights.dtype, torch.float32))
        weights = weights.roll(-extra, -1) if extra else weights
        weights = weights if batched else weights.squeeze(0)
    return project_heads(module, heads, query.shape), weights


def attend_packed(
    module: nn.MultiheadAttention,
    x: Tensor,
    memory: Tensor,
    sequences: Sequences,
    seed: Tensor | None,
) -> Tensor:
    """The output for (tokens, width) inputs, of a module that adds no keys of its own."""
    queries, keys, causal = sequences
    heads = packed_attention(
        *_project(module, x, memory, memory, _split_packed, stack_query=True),
        queries.offsets, keys.offsets, queries.longest, keys.longest, causal=causal,
        window=getattr(module, "window", None), diagonal=0,
        dropout_p=module.dropout if module.training else 0.0, has_gaps=False, seed=seed,
    )  # fmt: skip
    return _project_out(module, heads.flatten(1))


def project_heads(module: nn.MultiheadAttention, heads: Tensor, shape: torch.Size) -> Tensor:
    """The output, of the query's `shape`, from (batch, heads, length, dim)."""
    heads = heads.transpose(1, 2) if module.batch_first else heads.permute(2, 0, 1, 3)
    return _project_out(module, heads.reshape(shape))


def _project_out(module: nn.MultiheadAttention, heads: Tensor) -> Tensor:
    """Torch reads `out_proj`'s parameters and never calls it, and so do we.

    The exception is where only its call brings them here: under FSDP, or when they are offloaded.
    """
    out_proj = module.out_proj
    if is_sharded(out_proj):
        return out_proj(heads)
    weight = out_proj.weight
    if weight.is_meta and ("forward" in vars(out_proj) or out_proj._forward_pre_hooks):
        return out_proj(heads)
    check_loaded(module, out_proj, heads)
    check_not_split("out_proj.weight", weight)
    return F.linear(heads, weight, out_proj.bias)


def _project(
    module: nn.MultiheadAttention,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    split: Callable[..., Tensor],
    stack_query: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The inputs of `stacked_attention`, from one product for each distinct input."""
    width, weight, bias = module.embed_dim, module.in_proj_weight, module.in_proj_bias
    check_loaded(module, module, query)
    check_not_split("in_proj_weight", weight)
    check_local("query", query)
    check_local("key", key)
    if weight is not None and key is value:
        if query is key and stack_query:
            return split(module, F.linear(query, weight, bias), 3), None, None
        weights = weight.split_with_sizes((width, 2 * width))
        biases = (None, None) if bias is None else bias.split_with_sizes((width, 2 * width))
        queries = split(module, F.linear(query, weights[0], biases[0]))
        return queries, split(module, F.linear(key, weights[1], biases[1]), 2), None
    if weight is None:
        weights = module.q_proj_weight, module.k_proj_weight, module.v_proj_weight
        for name, part in zip("qkv", weights, strict=True):
            check_not_split(f"{name}_proj_weight", part)
    else:
        weights = weight.chunk(3)
    parts = zip(
        (query, key, value), weights, (None,) * 3 if bias is None else bias.chunk(3), strict=True
    )
    queries, keys, values = (split(module, F.linear(*part)) for part in parts)
    return queries, keys, values


def split_heads(module: nn.MultiheadAttention, projected: Tensor, stacked: int = 0) -> Tensor:
    """A view as (batch, heads, length, dim), behind an axis of `stacked` if that isn't 0."""
    batch_first = module.batch_first
    if projected.dim() == 2:
        projected = projected.unsqueeze(0 if batch_first else 1)
    outer, inner, _ = projected.shape
    if stacked:
        split = projected.view(outer, inner, stacked, module.num_heads, module.head_dim)
        return split.permute(2, 0, 3, 1, 4) if batch_first else split.permute(2, 1, 3, 0, 4)
    split = projected.view(outer, inner, module.num_heads, module.head_dim)
    return split.transpose(1, 2) if batch_first else split.permute(1, 2, 0, 3)


def _split_packed(module: nn.MultiheadAttention, projected: Tensor, stacked: int = 0) -> Tensor:
    """A view as (tokens, heads, dim), likewise."""
    if stacked:
        return projected.unflatten(1, (stacked, module.num_heads, -1)).transpose(0, 1)
    return projected.unflatten(1, (module.num_heads, -1))


def _with_extra_keys(
    module: nn.MultiheadAttention, keys: Tensor, values: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """Put the learned key and then the zero key, with their values, in front of the others."""
    shape = (2, 1, module.num_heads, 1, module.head_dim)
    extras = []
    if module.bias_k is not None and module.bias_v is not None:
        extras.append(torch.stack((module.bias_k, module.bias_v)).view(shape).to(keys.dtype))
    if module.add_zero_attn:
        extras.append(keys.new_zeros(shape))

    def behind(fronts: list[Tensor], rest: Tensor) -> Tensor:
        return torch.cat([*(front.expand(*rest.shape[:-2], 1, -1) for front in fronts), rest], -2)

    if values is None:
        return behind(extras, keys), None
    return behind([pair[0] for pair in extras], keys), behind([pair[1] for pair in extras], values)


def _attend_nested(
    module: nn.MultiheadAttention,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    masks: Masks,
    need_weights: bool,
    average_weights: bool,
) -> tuple[Tensor, Tensor | None]:
    """The output is nested as `query` is. The weights are dense, and zero over the padding."""
    if key.is_nested != value.is_nested:
        raise ValueError("key and value must both be nested or both be dense")
    keys, masks = unnest_keys("key", key, masks, module)
    values = keys if value is key else unnest("value", value, module)[0]
    queries, absent = (keys, masks.padding) if query is key else unnest("query", query, module)
    check_shapes(module, queries, keys, values, masks, MULTIHEAD)
    output, weights = attend(module, queries, keys, values, masks, need_weights, average_weights)
    if weights is not None and absent is not None:
        rows = absent[:, :, None] if average_weights else absent[:, None, :, None]
        weights = weights.masked_fill(rows, 0.0)
    return nest_like(output, query), weights
