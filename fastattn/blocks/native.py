"""Torch's one-call inference operators, which beat its separate ones on the CPU.

They know less than the modules that they stand for: no hooks, dropout or causal hint, exact GELU
only, any nonzero mask entry masks, and a query with no key gives NaN. Each function here returns
None unless the call stays clear of all that.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.overrides import has_torch_function

from fastattn import internals
from fastattn.backend import active_transform, reaches_kernels, takes_kernels
from fastattn.blocks.block import (
    Attention,
    Block,
    FeedForward,
    Linear,
    Norm,
    Opaque,
    Sublayer,
    Weights,
    weight_of,
)
from fastattn.blocks.masks import causal_mask
from fastattn.checks.layers import Masks

# These operators store the scores. Under a mask, torch's tiled attention overtakes them here.
LONGEST_MASKED = 128

Mask = tuple[Tensor | None, int | None]  # and its kind: 1 is over the keys, 2 over the scores


def applies(x: Tensor) -> bool:
    """The cheap test, which comes first: inference on the CPU, away from the kernels."""
    return (
        x.is_cpu
        and not (x.requires_grad and torch.is_grad_enabled())
        and not torch.compiler.is_compiling()
        and not reaches_kernels(x)
        and active_transform() is None
        and not internals.dispatch_mode_count()  # a FLOP counter has no formula for these
        and type(x) is Tensor
        and not has_torch_function((x,))
        and x.dim() == 3
        and x.numel() > 0
        and not torch.is_autocast_enabled("cpu")
        and torch.backends.mha.get_fastpath_enabled()
    )


def self_attention(
    attention: Attention, weights: Weights, x: Tensor, masks: Masks, need_weights: bool,
    average_weights: bool,
) -> tuple[Tensor, Tensor | None] | None:  # fmt: skip
    arguments = _attention_arguments(attention, weights)
    if arguments is None or (mask := _merged(masks, x, attention.heads)) is None:
        return None
    takes_kernels("MultiheadAttention", x)  # tells explain(), or raises if kernels were demanded
    call: tuple = (x, x, x, *arguments, mask[0], need_weights, average_weights, mask[1])
    return internals.native_multi_head_attention(*call)


def encoder_layers(
    layers: Sequence[tuple[Block, Weights]], x: Tensor, masks: Masks, may_nest: bool = False
) -> Tensor | None:
    """With `may_nest`, padding at the rows' ends is skipped and comes out as zeros, as in torch."""
    calls = []
    for block, weights in layers:
        if (arguments := _layer_arguments(block, weights)) is None:
            return None
        calls.append(arguments)
    heads = calls[0][1]
    if any(call[1] != heads for call in calls):
        return None
    shape = None
    mask: Mask | None
    if may_nest and (real := _real_tokens(masks)) is not None:
        shape, mask = x.shape, (None, None)
        x = internals.nested_from_mask(x, real, mask_check=False)
    elif (mask := _merged(masks, x, heads)) is None:
        return None
    takes_kernels("TransformerEncoderLayer", x)  # as above
    for arguments in calls:
        x = internals.native_encoder_layer(x, *arguments + mask)
    return x if shape is None else x.to_padded_tensor(0.0, shape)


def _attention_arguments(attention: Attention, weights: Weights) -> tuple | None:
    projections, out, heads, head_dim = attention[:4]
    if heads % 2 or len(projections) != 1:
        return None
    if attention != Attention(projections, out, heads, head_dim, cross=attention.cross):
        return None  # it has an option that these operators lack
    tensors = _constants(weights, *projections, out)
    return (heads * head_dim, heads, *tensors) if tensors else None


def _layer_arguments(block: Block, weights: Weights) -> tuple | None:
    first, second = block.sublayers
    (norm1, attention), (norm2, feed_forward), norm_first = first[:2], second[:2], first.norm_first
    if not (
        first == Sublayer(norm1, attention, norm_first=norm_first)
        and second == Sublayer(norm2, feed_forward, norm_first=norm_first)
        and isinstance(attention, Attention)
        and isinstance(feed_forward, FeedForward)
        and feed_forward[2:] in (("relu", 0.0, None), ("gelu", 0.0, None))
        and isinstance(norm1, Norm)
        and isinstance(norm2, Norm)
        and norm1 == Norm(*norm1[:4])
        and norm2 == Norm(*norm2[:3], norm1.eps)
    ):
        return None
    of_attention = _attention_arguments(attention, weights)
    tensors = _constants(weights, norm1, norm2, feed_forward.up, feed_forward.down)
    if of_attention is None or not tensors:
        return None
    return (*of_attention, feed_forward.activation == "gelu", norm_first, norm1.eps, *tensors)


def _constants(weights: Weights, *parts: Linear | Norm | Opaque) -> list:
    """Each part's weight and bias, if all are whole parameters on the CPU that want no gradient."""
    tensors: list[Tensor | None] = []
    records = torch.is_grad_enabled()
    for part in parts:
        if isinstance(part, Opaque) or (
            isinstance(part, Linear) and (part.rows or part.transposed or part.low_rank)
        ):
            return []
        tensors += weight_of(part.weight, weights), weight_of(part.bias, weights)
    for tensor in tensors:  # these operators would read garbage from meta
        if (
            type(tensor) is not nn.Parameter
            or not tensor.is_cpu
            or (records and tensor.requires_grad)
        ):
            return []
    return tensors


def _as_bool(mask: Tensor) -> Tensor | None:
    """The same mask as bool, if it only masks."""
    if mask.dtype == torch.bool:
        return mask
    masked = mask.isneginf()
    return masked if not mask.requires_grad and torch.equal(masked, mask.bool()) else None


def _real_tokens(masks: Masks) -> Tensor | None:
    """Where the tokens are, if the only mask is padding that follows at least one in each row."""
    if masks.padding is None or masks.dense is not None or masks.causal:
        return None
    padding = _as_bool(masks.padding)
    if padding is None or padding[:, 0].any() or (padding[:, :-1] > padding[:, 1:]).any():
        return None
    return ~padding


def _merged(masks: Masks, x: Tensor, heads: int) -> Mask | None:
    dense, padding, causal, _ = masks
    if dense is None and padding is None and not causal:
        return None, None
    batch, length, _ = x.shape
    if length > LONGEST_MASKED:
        return None
    if padding is not None and (padding := _as_bool(padding)) is None:
        return None
    if causal:
        dense = causal_mask((length, length), torch.bool, x.device)
    elif dense is not None and (dense := _as_bool(dense)) is None:
        return None
    if dense is None:
        return None if padding is None or padding.all(-1).any() else (padding, 1)
    if dense.dim() == 3:
        dense = dense.unflatten(0, (batch, heads))
    if padding is not None:
        dense = dense | padding[:, None, None, :]
    return None if dense.all(-1).any() else (dense.expand(batch, heads, length, length), 2)
