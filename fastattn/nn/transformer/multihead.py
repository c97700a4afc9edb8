"""`MultiheadAttention`: one projection, one attention kernel, and only views between them."""

from typing import Any

import torch
from torch import Tensor, nn

from fastattn.blocks.attention import attend
from fastattn.blocks.block import Weights, with_rates
from fastattn.blocks.layer import described, subject
from fastattn.blocks.masks import unread_dropped, with_hint
from fastattn.blocks.weights import check_weights
from fastattn.checks.attention import check_window
from fastattn.checks.layers import MULTIHEAD, Masks, as_bool, check_input, check_shapes
from fastattn.checks.sizes import check_matrices
from fastattn.nn.transformer.describe import describe_attention
from fastattn.nn.transformer.fast_path import attention_applies
from fastattn.nn.transformer.nested import nest_like, unnest, unnest_keys
from fastattn.nn.transformer.ownership import unshared
from fastattn.nn.transformer.skipped import check_masked
from fastattn.plans.inputs import Fixed
from fastattn.plans.plan import planned
from fastattn.reference.attention import Window


class MultiheadAttention(nn.MultiheadAttention):
    """`torch.nn.MultiheadAttention` on the fused kernel, with its arguments and its state dict.

    Weights are returned by default, as torch does: pass `need_weights=False` if you don't use them.
    `is_causal=True` needs no `attn_mask`. As in torch, it stands for one only with
    `need_weights=False` and no padding mask, off torch's fast path. Otherwise the mask is applied.

    With `window=(left, right)`, query `i` sees keys `i - left` to `i + right`, and the kernel skips
    the tiles outside. None on a side is unbounded.

    `window` goes with neither `add_bias_kv` nor `add_zero_attn`. Under CUDA autocast the weights
    are float32, as in torch. In training, a batch-first attention saves a copy of its caller's
    input, also as in torch, so `h += block(h)` works.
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
        check_matrices(device, dtype, 3, embed_dim=embed_dim, kdim=kdim, vdim=vdim)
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
        is_causal = as_bool("is_causal", is_causal)
        need_weights = as_bool("need_weights", need_weights)
        average_attn_weights = as_bool("average_attn_weights", average_attn_weights)
        check_input(self, "query", query)
        if key is not query:
            check_input(self, "key", key)
        if value is not key:
            check_input(self, "value", value)
        is_fast = is_causal and query is key is value and attention_applies(self, query, attn_mask)
        masks = with_hint(attn_mask, key_padding_mask, is_causal, need_weights or is_fast)
        if query.is_nested or key.is_nested or value.is_nested:
            return _attend_nested(
                self, query, key, value, masks, need_weights, average_attn_weights
            )
        check_shapes(self, query, key, value, masks, MULTIHEAD)
        check_masked(key, masks, MULTIHEAD)
        if torch.is_grad_enabled():
            query, key, value = unshared(self, query, key, value)
        return _attend(self, query, key, value, masks, need_weights, average_attn_weights)


def set_window(module: Any, window: Window | None) -> None:
    if window is None:
        return
    if module.bias_k is not None or module.add_zero_attn:
        raise ValueError("window can't go with add_bias_kv or add_zero_attn: use one or the other")
    module.window = tuple(window)


def _attend(
    module: nn.MultiheadAttention, query: Tensor, key: Tensor, value: Tensor, masks: Masks,
    need_weights: bool, average_weights: bool,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    """What `module` returns for dense arguments that have passed the checks."""
    found = described(module, describe_attention, remember=type(module) is MultiheadAttention)
    weights, options = found.weights(module), (need_weights, average_weights)
    if found.key is None:
        check_weights(type(module).__name__, weights, query)
        return attend(found.part, weights, module, (query, key, value), masks, *options)
    distinct = query, None if key is query else key, None if value is key else value
    return _planned(found.key, found.rates, weights, distinct, unread_dropped(masks), options)


@planned("attention", subject)
def _planned(
    fixed: Fixed, rates: tuple, weights: Weights, distinct: tuple, masks: Masks,
    options: tuple[bool, bool],
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    """A trace can't see that two arguments are one tensor, so None stands for the one before."""
    (attention, owner), (query, key, value) = fixed.value, distinct
    key = query if key is None else key
    check_weights(owner, weights, query)
    inputs = query, key, key if value is None else value
    return attend(with_rates(attention, rates), weights, None, inputs, masks, *options)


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
    output, weights = _attend(module, queries, keys, values, masks, need_weights, average_weights)
    if weights is not None and absent is not None:
        rows = absent[:, :, None] if average_weights else absent[:, None, :, None]
        weights = weights.masked_fill(rows, 0.0)
    return nest_like(output, query), weights
