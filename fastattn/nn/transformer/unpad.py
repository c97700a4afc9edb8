"""Whether a stack runs on its real tokens alone. Where it doesn't, `explain()` says why.

With `unpad=None` an encoder packs where torch's would use nested tensors: with
`enable_nested_tensor`, in eval, without gradients, CUDA autocast or a default device, and with
trailing padding as its only mask. If it can't pack then, as under a hook, it still leaves zeros.

With `unpad=True` padding may lie anywhere in a row. An attention mask that is just causal, or all
False or zero, is checked in the padding mask's host sync. Given the lengths, an empty mask takes a
sync of its own for each stack, and a hinted one isn't read: it is added to the packed scores.

In these cases a stack runs padded. With `unpad=True` its padded outputs are still zeroed, except in
the last.

- The call is compiled, exported or being captured in a CUDA graph, and has no token budget.
- The call is traced, is under `torch.func`, or has no batch axis.
- An attention mask is neither causal nor empty. Or it is hinted and isn't read, but has three axes
  or is a cross-attention's.
- A mask requires a gradient, or a padding mask holds numbers other than 0 and -inf.
- A part of a layer isn't fused, or an attention has `add_bias_kv` or `add_zero_attn`.
- A window spans padding between real tokens, or a causal or windowed cross-attention has padding
  that isn't trailing.
- A `Transformer`'s `memory_key_padding_mask` differs from its source's, so the decoder may read the
  encoder's padded outputs. The decoder can still pack. With `unpad=None` it reads zeros there, as
  in torch.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import has_torch_function

from fastattn.backend import note, reaches_kernels
from fastattn.blocks.batch import Batch
from fastattn.blocks.block import Block
from fastattn.blocks.guards import is_only_sharded, why_called
from fastattn.blocks.layer import Described
from fastattn.blocks.masks import (
    additive,
    dense_masks,
    differs_from_causal,
    hidden,
    hinted_masks,
    why_unreadable,
)
from fastattn.blocks.packing import (
    Lengths,
    Packing,
    Padded,
    between,
    check_budget,
    find_packing,
    is_padding,
    keeps_distances,
    keeps_positions,
    unread_masks,
    watched,
    whole,
    why_unpackable,
)
from fastattn.blocks.stream import Stream, total
from fastattn.checks.layers import SOURCE_OF_STACK, Masks
from fastattn.checks.values import require
from fastattn.nn.transformer.describe import is_batch_first
from fastattn.nn.transformer.layers import (
    DECODER_LAYERS,
    ENCODER_LAYERS,
    check_decoding,
    check_encoding,
    describe_ahead,
)

NO_PADDING = Padded("there is no padding", zeroes_padding=False)
BROKEN_WINDOW = Padded("a window spans padding that lies between real tokens")
MASKED = Padded("there is an attention mask that is neither causal nor all False or zero")
UNREAD = Padded("with token_budget no attention mask is read: pass the causal hint, or no mask")
UNREAD_HINTED = Padded("a mask beside the causal hint can't be read here: pass the hint alone")


class Packed(NamedTuple):
    """A stack's call that may run on its real tokens alone."""

    layers: list[Described[Block]]
    queries: Packing
    keys: Packing  # the memory's, or in an encoder the queries' again
    batch: Batch  # without its memory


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


def torch_would_nest(encoder: Any, first: nn.Module, src: Tensor, masks: Masks) -> bool:
    """Whether torch's encoder would skip this call's padding, provided that it is trailing.

    These are its very conditions. It asks nothing about hooks, or about any layer but the `first`.
    """
    if not (
        getattr(encoder, "use_nested_tensor", False)
        and not first.training
        and masks.dense is None
        and isinstance(masks.padding, Tensor)
        and src.dim() == 3
        and not src.is_nested
        and not masks.padding.is_nested
        and (masks.padding.shape, masks.padding.device) == (src.shape[:2], src.device)
        and (src.is_cuda or src.is_cpu or src.is_xpu)
        and not (torch.compiler.is_compiling() and getattr(encoder, "mask_check", True))
        and not torch.is_autocast_enabled()  # CUDA's, on any device
        and torch.backends.mha.get_fastpath_enabled()
    ):
        return False
    tensors = [src, *_deciding_weights(first)]
    if has_torch_function(tensors):  # as under `with torch.device(...)`
        return False
    return not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors))


def _deciding_weights(layer: nn.Module) -> list[Tensor]:
    modules: Any = layer._modules
    attention = modules.get("self_attn")
    parts = [modules.get(name) for name in ("norm1", "norm2", "linear1", "linear2")]
    places = [(attention, "in_proj_weight"), (attention, "in_proj_bias")]
    for part in (*parts, attention and attention._modules.get("out_proj")):
        places += (part, "weight"), (part, "bias")
    weights = [  # a module's own lookup is ten times as slow as its table
        part._parameters[name] if name in part._parameters else getattr(part, name, None)
        for part, name in places
        if part is not None
    ]
    return [weight for weight in weights if isinstance(weight, Tensor)]


def dropped_by_nesting(padding: Tensor) -> Tensor:
    """The positions that torch's nested tensor would leave out. It makes none unless all padding is
    trailing. A mask that adds to some scores is no mere padding, whatever torch takes it for."""
    absent = hidden(padding)
    is_irregular = (absent[:, :-1] & ~absent[:, 1:]).any()
    if padding.dtype != torch.bool:
        is_irregular = is_irregular | ((padding != 0) & ~absent).any()
    return absent & ~is_irregular


def pack_encoding(
    layers: Sequence[Any], src: Tensor, masks: Masks, lengths: Lengths, demanded: bool,
    budget: int | None,
) -> Packed | Padded:  # fmt: skip
    """Unless packing is `demanded`, it is for trailing padding only, as in torch."""
    return _noted(_encoding(layers, src, masks, lengths, demanded, budget), src)


def pack_decoding(
    layers: Sequence[Any], tgt: Tensor, batch: Batch, lengths: tuple[Lengths, Lengths],
    budget: int | None,
) -> Packed | Padded:  # fmt: skip
    return _noted(_decoding(layers, tgt, batch, lengths, budget), tgt)


def zero_padding(stream: Stream, padding: Tensor, layer: nn.Module) -> Stream:
    """Zeros over the padding, as packing would have left."""
    real = ~is_padding(padding)  # a new tensor: the caller may edit its own before backward
    if real.dim() == 2 and not is_batch_first(layer):
        real = real.t()
    output = torch.where(real[..., None], total(stream), 0.0)
    return Stream(watched(output, padding, is_batch_first(layer)))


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
    if not _are_empty(dense, tokens):
        return MASKED
    batch = _self_attention(masks, tokens, src.dtype)
    return batch if isinstance(batch, Padded) else Packed(found, tokens, tokens, batch)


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
    for mask in hinted_masks(cross):
        if not (is_causal := keys.is_causal(mask)):
            return UNREAD_HINTED if is_causal is None else MASKED
    by_positions = cross.hint or _has_window(found, cross=True)
    if by_positions and not (keeps_positions(queries) and keeps_positions(keys)):
        return Padded("the cross-attention goes by positions, which this padding would shift")
    if not _are_empty(dense, keys, queries):
        return MASKED
    if isinstance(within := _self_attention(own, queries, tgt.dtype), Padded):
        return within
    return Packed(found, queries, keys, within._replace(cross=between(queries, keys, cross.hint)))


def _self_attention(masks: Masks, tokens: Packing, dtype: torch.dtype) -> Batch | Padded:
    """What stands for `masks` between packed tokens.

    A mask that overrules the causal hint is nearly always just causal. Where the host hasn't seen
    that, the mask goes along as a bias, which each sequence reads from its top left corner.
    """
    batch, mask = Batch(between(tokens, tokens, masks.hint)), masks.dense
    if mask is None or not masks.overruled:
        return batch
    if (is_causal := tokens.is_causal(mask)) is not None:
        return batch if is_causal else MASKED
    if mask.dim() != 2 or mask.requires_grad:
        return UNREAD_HINTED
    if tokens.spare is None and not tokens.trailing:
        return UNREAD_HINTED
    require(
        ~(~hidden(mask)).triu(1).any(),
        "with token_budget or lengths, a mask beside the causal hint has to hide every later key: "
        "pass is_causal=False with any other",
    )
    if tokens.spare is not None and tokens.mask is not None:
        padding = is_padding(tokens.mask)
        require(
            (padding[:, :-1] <= padding[:, 1:]).all() | ~differs_from_causal(mask),
            "with token_budget, a causal mask that holds more needs all padding on the right",
        )
    longest = tokens.longest if tokens.rows is None else min(tokens.longest, tokens.rows.shape[0])
    corner = mask[:longest, :longest]
    # A new tensor either way: the caller may edit its own before backward.
    return batch._replace(
        bias=corner.clone() if corner.is_floating_point() else additive(corner, dtype)
    )


def _are_empty(dense: Sequence[Tensor], *packings: Packing) -> bool:
    """Whether these attention masks change no score. Any that no packing read cost one sync."""
    if any(packing.is_empty(mask) is False for packing in packings for mask in dense):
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
        reason = why_called(layer, *kinds, on=x.device)
        if reason and not is_only_sharded(layer, kinds[0]):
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
        return find_packing(
            masks.padding, lengths, batch_first, None, dense, budget, hinted_masks(masks)
        )
    batch, length = x.shape[:2] if batch_first else (x.shape[1], x.shape[0])
    return whole(batch, length, batch_first, x.device)


def _has_window(layers: Sequence[Described[Block]], cross: bool) -> bool:
    return any(a.window for each in layers for a in each.part.attentions if a.cross == cross)


def _noted(choice: Packed | Padded, x: Tensor) -> Packed | Padded:
    if isinstance(choice, Padded):
        note("unpad", "reference", f"the stack runs padded: {choice.reason}")
    else:
        note("unpad", "triton" if reaches_kernels(x) else "reference", "the stack runs packed")
    return choice
