"""Whether a stack runs on its real tokens alone. Where it doesn't, `explain()` hears why."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import has_torch_function

from fastattn.backend import note, reaches_kernels
from fastattn.casting import autocast_dtype
from fastattn.checks.layers import SOURCE_OF_STACK, Masks
from fastattn.fusion.guards import (
    activation_name,
    dropout_rate,
    is_only_sharded,
    is_plain,
)
from fastattn.fusion.masks import dense_masks, is_batch_first, why_unreadable
from fastattn.fusion.packing import (
    Lengths,
    Packing,
    Padded,
    Sequences,
    find_packing,
    is_padding,
    unread_masks,
    whole,
)
from fastattn.fusion.sharded import is_sharded
from fastattn.fusion.stream import Stream, total
from fastattn.nn.transformer.layers import (
    DECODER_LAYERS,
    ENCODER_LAYERS,
    TransformerDecoderLayer,
    TransformerEncoderLayer,
    check_decoding,
    check_encoding,
)
from fastattn.nn.transformer.sublayers import fuses_attention, is_stock

NO_PADDING = Padded("there is no padding", blanks=False)
BROKEN_WINDOW = Padded("a window spans padding that lies between real tokens")
MASKED = Padded("there is an attention mask that is neither causal nor all False or zero")


def check_unpad(unpad: bool | None) -> None:
    if unpad is not None and not isinstance(unpad, bool):
        raise TypeError(f"unpad must be None, True or False, got {unpad!r}")


def torch_would_nest(encoder: Any, src: Tensor, masks: Masks) -> bool:
    """Whether torch's encoder would skip this call's padding, provided that it is trailing."""
    return (
        getattr(encoder, "use_nested_tensor", False)
        and not encoder.layers[0].training
        and not torch.compiler.is_compiling()
        and not has_torch_function((src,))  # as under `with torch.device(...)`
        and masks.dense is None
        and not masks.causal
        and src.dim() == 3
        and autocast_dtype(src) is None
        and torch.backends.mha.get_fastpath_enabled()
        and not (torch.is_grad_enabled() and (src.requires_grad or _learns(encoder.layers[0])))
    )


def _learns(layer: nn.Module) -> bool:
    """A `DataParallel` replica has no `parameters()`: its weights are ordinary attributes."""
    return any(
        isinstance(weight, Tensor) and weight.requires_grad
        for module in layer.modules()
        for weight in (*module._parameters.values(), *vars(module).values())
    )


def plan_encoding(
    layers: Sequence[Any], src: Tensor, masks: Masks, lengths: Lengths, demanded: bool
) -> Sequences | Padded:
    """Unless packing is `demanded`, it is for trailing padding only, as in torch."""
    return _told(_encoding(layers, src, masks, lengths, demanded), src)


def plan_decoding(
    layers: Sequence[Any],
    tgt: Tensor,
    memory: Tensor,
    own: Masks,
    cross: Masks,
    lengths: tuple[Lengths, Lengths],
) -> Sequences | Padded:
    """The cross-attention's sequences, whose queries are also both sides of the self-attention."""
    return _told(_decoding(layers, tgt, memory, own, cross, lengths), tgt)


def blanked(stream: Stream, padding: Tensor, layer: nn.Module) -> Stream:
    """Zeros over the padding, as packing would have left."""
    real = ~is_padding(padding)  # a new tensor: the caller may edit its own before backward
    if real.dim() == 2 and not is_batch_first(layer):
        real = real.t()
    return Stream(torch.where(real[..., None], total(stream), 0.0))


def _encoding(
    layers: Sequence[Any], src: Tensor, masks: Masks, lengths: Lengths, demanded: bool
) -> Sequences | Padded:
    if isinstance(lengths, Padded):
        return lengths
    if reason := _obstacle(layers, src, masks):
        return Padded(reason)
    check_encoding(layers[0], src, masks, SOURCE_OF_STACK)
    dense = dense_masks(masks)
    tokens = _packing(src, masks, lengths, layers[0], dense)
    if isinstance(tokens, Padded):
        return tokens
    if tokens.rows is None:
        return NO_PADDING
    if not (demanded or tokens.trailing):
        return Padded("unpad=None skips only padding that follows the real tokens")
    if not tokens.unbroken and _has_window(layers, "self_attn"):
        return BROKEN_WINDOW
    return Sequences(tokens, tokens, masks.causal) if _are_void(dense, tokens) else MASKED


def _decoding(
    layers: Sequence[Any],
    tgt: Tensor,
    memory: Tensor,
    own: Masks,
    cross: Masks,
    lengths: tuple[Lengths, Lengths],
) -> Sequences | Padded:
    if reason := _obstacle(layers, tgt, own, cross):
        return Padded(reason)
    check_decoding(layers[0], tgt, memory, own, cross)
    dense = dense_masks(own, cross)
    if isinstance(keys := _packing(memory, cross, lengths[1], layers[0], dense), Padded):
        return Padded(keys.reason)
    unread = unread_masks(dense, keys)
    if isinstance(queries := _packing(tgt, own, lengths[0], layers[0], unread), Padded):
        return queries
    if queries.rows is None and keys.rows is None:
        return NO_PADDING
    if not queries.unbroken and _has_window(layers, "self_attn"):
        return BROKEN_WINDOW
    aligned = cross.causal or _has_window(layers, "multihead_attn")
    if aligned and not (queries.trailing and keys.trailing):
        return Padded("the cross-attention goes by positions, which this padding would shift")
    return Sequences(queries, keys, cross.causal) if _are_void(dense, keys, queries) else MASKED


def _are_void(dense: Sequence[Tensor], *packings: Packing) -> bool:
    """Whether these attention masks change no score. Any that no packing read cost one sync."""
    if any(packing.is_void(mask) is False for packing in packings for mask in dense):
        return False
    unread = unread_masks(dense, *packings)
    return not (unread and torch.stack([mask.any() for mask in unread]).any())


def _obstacle(layers: Sequence[Any], x: Tensor, *all_masks: Masks) -> str | None:
    """What rules packing out, before any mask is read."""
    for mask in [masks.padding for masks in all_masks] + dense_masks(*all_masks):
        if mask is not None and (reason := why_unreadable(mask)):
            return reason
    if x.dim() != 3 or x.numel() == 0:
        return "there is no batch, or it is empty"
    for index, layer in enumerate(layers):
        if not _is_tokenwise(layer, layers[0]):
            return f"layer {index} has hooks, extra keys, or a part that has to be called"
    return None


def _is_tokenwise(layer: Any, first: Any) -> bool:
    """Whether nothing in `layer` could tell packed tokens from a batch in the `first`'s layout."""
    decodes = is_plain(layer, *DECODER_LAYERS) or is_only_sharded(layer, TransformerDecoderLayer)
    encodes = is_plain(layer, *ENCODER_LAYERS) or is_only_sharded(layer, TransformerEncoderLayer)
    if not (decodes or encodes):
        return False
    sharded = is_sharded(layer)
    blocks = [("_sa_block", "self_attn")] + [("_mha_block", "multihead_attn")] * decodes
    for block, name in blocks:
        module = getattr(layer, name)
        if not fuses_attention(layer, block, name) or module.bias_k is not None:
            return False
        if module.add_zero_attn or module.batch_first != first.self_attn.batch_first:
            return False
    norms = [layer.norm1, layer.norm2] + ([layer.norm3] if decodes else [])
    dropouts = [layer.dropout, layer.dropout1, layer.dropout2]
    dropouts += [layer.dropout3] if decodes else []
    return (
        is_stock(layer, "_ff_block")
        and is_plain(layer.linear1, nn.Linear, ungathered=sharded)
        and is_plain(layer.linear2, nn.Linear, ungathered=sharded)
        and activation_name(layer.activation) is not None
        and all(_is_tokenwise_norm(norm, sharded) for norm in norms)
        and all(dropout_rate(dropout) is not None for dropout in dropouts)
    )


def _is_tokenwise_norm(norm: Any, sharded: bool) -> bool:
    known = is_plain(norm, nn.LayerNorm, nn.RMSNorm, ungathered=sharded)
    return known and len(norm.normalized_shape) == 1


def _packing(
    x: Tensor, masks: Masks, lengths: Lengths, layer: nn.Module, dense: Sequence[Tensor]
) -> Packing | Padded:
    batch_first = is_batch_first(layer)
    if masks.padding is not None:
        return find_packing(masks.padding, lengths, batch_first, dense=dense)
    batch, length = x.shape[:2] if batch_first else (x.shape[1], x.shape[0])
    return whole(batch, length, batch_first, x.device)


def _has_window(layers: Sequence[Any], attention: str) -> bool:
    return any(getattr(getattr(layer, attention), "window", None) for layer in layers)


def _told(plan: Sequences | Padded, x: Tensor) -> Sequences | Padded:
    if isinstance(plan, Padded):
        note("unpad", "reference", f"the stack runs padded: {plan.reason}")
    else:
        note("unpad", "triton" if reaches_kernels(x) else "reference", "the stack runs packed")
    return plan
