"""Whether a stack runs on its real tokens alone. Where it doesn't, `explain()` hears why."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import has_torch_function

from fastattn.backend import note, reaches_kernels
from fastattn.casting import autocast_dtype
from fastattn.checks.layers import SOURCE_OF_STACK, Masks
from fastattn.fusion.batch import Batch
from fastattn.fusion.block import Block
from fastattn.fusion.guards import is_only_sharded, why_called
from fastattn.fusion.layer import Described
from fastattn.fusion.masks import dense_masks, why_unreadable
from fastattn.fusion.packing import (
    Lengths,
    Packing,
    Padded,
    check_budget,
    find_packing,
    is_padding,
    keeps_distances,
    keeps_positions,
    unread_masks,
    whole,
    why_unpackable,
)
from fastattn.fusion.stream import Stream, total
from fastattn.nn.transformer.describe import is_batch_first
from fastattn.nn.transformer.layers import (
    DECODER_LAYERS,
    ENCODER_LAYERS,
    check_decoding,
    check_encoding,
    describe_ahead,
)

NO_PADDING = Padded("there is no padding", blanks=False)
BROKEN_WINDOW = Padded("a window spans padding that lies between real tokens")
MASKED = Padded("there is an attention mask that is neither causal nor all False or zero")
UNREAD = Padded("with token_budget no attention mask is read: pass the causal hint, or no mask")


class Packed(NamedTuple):
    """A stack's call that may run on its real tokens alone."""

    layers: list[Described[Block]]
    queries: Packing
    keys: Packing  # the memory's, or in an encoder the queries' again


def check_unpad(unpad: bool | None, token_budget: int | None = None) -> None:
    if unpad is not None and not isinstance(unpad, bool):
        raise TypeError(f"unpad must be None, True or False, got {unpad!r}")
    check_budget(token_budget)
    if token_budget is not None and unpad is False:
        raise ValueError("token_budget is for packing, which unpad=False turns off: pass only one")


def unpad_of(stack: Any) -> bool | None:
    """A module's `unpad`, in which a token budget turns None into True."""
    unpad = getattr(stack, "unpad", None)
    return True if unpad is None and getattr(stack, "token_budget", None) is not None else unpad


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


def pack_encoding(
    layers: Sequence[Any], src: Tensor, masks: Masks, lengths: Lengths, demanded: bool,
    budget: int | None,
) -> Packed | Padded:  # fmt: skip
    """Unless packing is `demanded`, it is for trailing padding only, as in torch."""
    return _told(_encoding(layers, src, masks, lengths, demanded, budget), src)


def pack_decoding(
    layers: Sequence[Any], tgt: Tensor, batch: Batch, lengths: tuple[Lengths, Lengths],
    budget: int | None,
) -> Packed | Padded:  # fmt: skip
    return _told(_decoding(layers, tgt, batch, lengths, budget), tgt)


def blanked(stream: Stream, padding: Tensor, layer: nn.Module) -> Stream:
    """Zeros over the padding, as packing would have left."""
    real = ~is_padding(padding)  # a new tensor: the caller may edit its own before backward
    if real.dim() == 2 and not is_batch_first(layer):
        real = real.t()
    return Stream(torch.where(real[..., None], total(stream), 0.0))


def _encoding(
    layers: Sequence[Any], src: Tensor, masks: Masks, lengths: Lengths, demanded: bool,
    budget: int | None,
) -> Packed | Padded:  # fmt: skip
    if isinstance(lengths, Padded):
        return lengths
    if isinstance(found := _tokenwise(layers, ENCODER_LAYERS, budget, src, masks), Padded):
        return found
    check_encoding(layers[0], found[0].part, src, masks, SOURCE_OF_STACK)
    dense = dense_masks(masks)
    tokens = _packing(src, masks, lengths, layers[0], dense, budget)
    if isinstance(tokens, Padded):
        return tokens
    if tokens.rows is None:
        return NO_PADDING
    if not (demanded or tokens.trailing):
        return Padded("unpad=None skips only padding that follows the real tokens")
    if _has_window(found, cross=False) and not keeps_distances(tokens):
        return BROKEN_WINDOW
    return Packed(found, tokens, tokens) if _are_void(dense, tokens) else MASKED


def _decoding(
    layers: Sequence[Any], tgt: Tensor, batch: Batch, lengths: tuple[Lengths, Lengths],
    budget: int | None,
) -> Packed | Padded:  # fmt: skip
    own, cross, memory = batch[:3]
    assert isinstance(own, Masks) and isinstance(cross, Masks) and memory is not None
    if isinstance(found := _tokenwise(layers, DECODER_LAYERS, budget, tgt, own, cross), Padded):
        return found
    check_decoding(layers[0], found[0].part, tgt, batch)
    dense = dense_masks(own, cross)
    if isinstance(keys := _packing(memory, cross, lengths[1], layers[0], dense, budget), Padded):
        return Padded(keys.reason)
    unread = unread_masks(dense, keys)
    if isinstance(queries := _packing(tgt, own, lengths[0], layers[0], unread, budget), Padded):
        return queries
    if queries.rows is None and keys.rows is None:
        return NO_PADDING
    if _has_window(found, cross=False) and not keeps_distances(queries):
        return BROKEN_WINDOW
    by_positions = cross.causal or _has_window(found, cross=True)
    if by_positions and not (keeps_positions(queries) and keeps_positions(keys)):
        return Padded("the cross-attention goes by positions, which this padding would shift")
    return Packed(found, queries, keys) if _are_void(dense, keys, queries) else MASKED


def _are_void(dense: Sequence[Tensor], *packings: Packing) -> bool:
    """Whether these attention masks change no score. Any that no packing read cost one sync."""
    if any(packing.is_void(mask) is False for packing in packings for mask in dense):
        return False
    unread = unread_masks(dense, *packings)
    return not (unread and torch.stack([mask.any() for mask in unread]).any())


def _tokenwise(
    layers: Sequence[Any], kinds: tuple[type, ...], budget: int | None, x: Tensor, *all_masks: Masks
) -> list[Described[Block]] | Padded:
    """The layers, if nothing in them could tell packed tokens from a batch. No mask is read."""
    for masks in all_masks:
        if masks.padding is not None and (reason := why_unpackable(masks.padding, budget)):
            return Padded(reason)
    for mask in dense_masks(*all_masks):
        if budget is not None:
            return UNREAD
        if reason := why_unreadable(mask):
            return Padded(reason)
    if x.dim() != 3 or x.numel() == 0:
        return Padded("there is no batch, or it is empty")
    found: list[Described[Block]] = []
    for index, layer in enumerate(layers):
        if (reason := why_called(layer, *kinds)) and not is_only_sharded(layer, kinds[0]):
            return Padded(f"layers.{index} has to be called: {reason}")
        found.append(this := describe_ahead(layer))
        if index and this.key is not None and this.key is found[0].key:
            continue
        # An output projection that loads its own weights treats every token alike.
        if parts := [part for part in this.opaque if not part.module.endswith("out_proj")]:
            return Padded(f"layers.{index}.{parts[0].module} has to be called: {parts[0].reason}")
        for attention in this.part.attentions:
            if attention.extra_keys or attention.batch_first != is_batch_first(layers[0]):
                return Padded(f"layers.{index} has extra keys, or another batch_first")
    return found


def _packing(
    x: Tensor, masks: Masks, lengths: Lengths, layer: nn.Module, dense: Sequence[Tensor],
    budget: int | None,
) -> Packing | Padded:  # fmt: skip
    batch_first = is_batch_first(layer)
    if masks.padding is not None:
        return find_packing(masks.padding, lengths, batch_first, dense=dense, budget=budget)
    batch, length = x.shape[:2] if batch_first else (x.shape[1], x.shape[0])
    return whole(batch, length, batch_first, x.device)


def _has_window(layers: Sequence[Described[Block]], cross: bool) -> bool:
    return any(a.window for each in layers for a in each.part.attentions if a.cross == cross)


def _told(choice: Packed | Padded, x: Tensor) -> Packed | Padded:
    if isinstance(choice, Padded):
        note("unpad", "reference", f"the stack runs padded: {choice.reason}")
    else:
        note("unpad", "triton" if reaches_kernels(x) else "reference", "the stack runs packed")
    return choice
