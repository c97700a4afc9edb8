"""The encoder and decoder layers: their modules, and how a stack checks and calls them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastattn.blocks import native
from fastattn.blocks.batch import Batch
from fastattn.blocks.block import Attention, Block, Norm
from fastattn.blocks.layer import Described, described, run_layer
from fastattn.blocks.masks import unread_dropped, with_hint
from fastattn.blocks.sharded import is_sharded, original_type
from fastattn.blocks.stream import Stream, total
from fastattn.checks.arguments import check_is_tensor
from fastattn.checks.attention import check_window
from fastattn.checks.layers import (
    MEMORY,
    SOURCE,
    TARGET,
    Masks,
    Names,
    as_bool,
    check_input,
    check_shapes,
)
from fastattn.checks.sizes import check_matrices
from fastattn.nn.tracing import traced_forward
from fastattn.nn.transformer.describe import attention_module, describe_layer
from fastattn.nn.transformer.fast_path import layer_applies
from fastattn.nn.transformer.multihead import MultiheadAttention, set_window
from fastattn.nn.transformer.nested import nest_like, unnest_keys
from fastattn.nn.transformer.ownership import unshared
from fastattn.nn.transformer.skipped import check_masked
from fastattn.reference.attention import Window


class TransformerEncoderLayer(nn.TransformerEncoderLayer):
    """`torch.nn.TransformerEncoderLayer` on the fused kernels: same arguments, same weights.

    `window` goes to the self-attention: see `MultiheadAttention`.
    """

    _slow_forward = traced_forward

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Callable[[Tensor], Tensor] = F.relu,
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        window: Window | None = None,
    ) -> None:
        check_window(window)
        check_matrices(device, dtype, 3, d_model=d_model, dim_feedforward=dim_feedforward)
        super().__init__(
            d_model, nhead, dim_feedforward, dropout, activation, layer_norm_eps, batch_first,
            norm_first, bias, device, dtype,
        )  # fmt: skip
        self.self_attn.__class__ = MultiheadAttention
        set_window(self.self_attn, window)

    def forward(
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool = False,
        *,
        _batch: Batch | None = None,
    ) -> Tensor:
        found = describe(self)
        if _batch is not None:  # from a stack, under FSDP
            return total(run_layer(self, found, Stream(src), _batch))
        check_is_tensor("src", src)
        masks = own_masks((self,), src, src_mask, src_key_padding_mask, "is_causal", is_causal)
        if (output := encode_natively((self,), src, masks, SOURCE)) is not None:
            return output
        x, masks = unnest_keys("src", src, masks, self)
        check_encoding(self, found.part, x, masks, SOURCE)
        stream = entering(self, found.part, x)
        batch = without_unread_masks(found, Batch(masks))
        return nest_like(total(run_layer(self, found, stream, batch)), src)


class TransformerDecoderLayer(nn.TransformerDecoderLayer):
    """`torch.nn.TransformerDecoderLayer` on the fused kernels: same arguments, same weights.

    `window` goes to the self-attention: see `MultiheadAttention`.
    """

    _slow_forward = traced_forward

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Callable[[Tensor], Tensor] = F.relu,
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        window: Window | None = None,
    ) -> None:
        check_window(window)
        check_matrices(device, dtype, 3, d_model=d_model, dim_feedforward=dim_feedforward)
        super().__init__(
            d_model, nhead, dim_feedforward, dropout, activation, layer_norm_eps, batch_first,
            norm_first, bias, device, dtype,
        )  # fmt: skip
        self.self_attn.__class__ = self.multihead_attn.__class__ = MultiheadAttention
        set_window(self.self_attn, window)

    def forward(
        self,
        tgt: Tensor,
        memory: Tensor,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        tgt_is_causal: bool = False,
        memory_is_causal: bool = False,
        *,
        _batch: Batch | None = None,
    ) -> Tensor:
        found = describe(self)
        if _batch is not None:
            return total(run_layer(self, found, Stream(tgt), _batch._replace(memory=memory)))
        check_is_tensor("tgt", tgt)
        check_is_tensor("memory", memory)
        masks = own_masks(
            (self,), tgt, tgt_mask, tgt_key_padding_mask, "tgt_is_causal", tgt_is_causal
        )
        memory_masks = with_hint(
            memory_mask, memory_key_padding_mask, as_bool("memory_is_causal", memory_is_causal)
        )
        x, masks = unnest_keys("tgt", tgt, masks, self)
        memory, memory_masks = unnest_keys("memory", memory, memory_masks, self)
        batch = Batch(masks, memory_masks, memory)
        check_decoding(self, found.part, x, batch)
        stream = entering(self, found.part, x)
        batch = without_unread_masks(found, batch._replace(memory=unshared_memory(self, memory)))
        return nest_like(total(run_layer(self, found, stream, batch)), tgt)


ENCODER_LAYERS = (TransformerEncoderLayer, nn.TransformerEncoderLayer)
DECODER_LAYERS = (TransformerDecoderLayer, nn.TransformerDecoderLayer)
_LAYERS = ENCODER_LAYERS + DECODER_LAYERS


def describe(layer: nn.Module) -> Described[Block]:
    """Of one of our layers or torch's, as it is in its call."""
    remember = type(layer) in _LAYERS or original_type(layer) in _LAYERS
    return described(layer, _describe, remember)


def describe_ahead(layer: nn.Module) -> Described[Block]:
    """The same, before that call. Only then does FSDP gather a layer's weights."""
    if is_sharded(layer):
        return Described(layer, describe_layer(layer, MultiheadAttention, ungathered=True))
    return describe(layer)


def _describe(layer: nn.Module) -> Block:
    return describe_layer(layer, MultiheadAttention)


def own_masks(
    layers: Sequence[Any], x: Tensor, mask: Tensor | None, padding: Tensor | None, name: str,
    hint: bool | None,
) -> Masks:  # fmt: skip
    """Those of the self-attention of `layers`. `name` is the hint's."""
    hint = as_bool(name, hint)
    may_stand = hint and mask is not None and padding is None
    is_fast = may_stand and any(layer_applies(layer, x, mask) for layer in layers)
    return with_hint(mask, padding, hint, is_fast)


def entering(layer: nn.Module, block: Block, x: Tensor) -> Stream:
    """A caller's tensor as the stream of `layer`. A norm that comes first may save it."""
    norm, body, _, norm_first = block.sublayers[0][:4]
    if torch.is_grad_enabled() and isinstance(body, Attention):
        if not (norm_first and isinstance(norm, Norm)):
            (x,) = unshared(attention_module(layer), x)
    return Stream(x)


def unshared_memory(layer: nn.Module, memory: Tensor) -> Tensor:
    if torch.is_grad_enabled():
        (memory,) = unshared(attention_module(layer, cross=True), memory)
    return memory


def without_unread_masks(found: Described[Block], batch: Batch) -> Batch:
    """A mask that a causal hint stands for is needed only by a part that has to be called."""
    own, cross = batch.own, batch.cross
    if not found.opaque and isinstance(own, Masks) and own.causal:
        batch = batch._replace(own=unread_dropped(own))
    if not found.opaque and isinstance(cross, Masks) and cross.causal:
        batch = batch._replace(cross=unread_dropped(cross))
    return batch


def encode_natively(
    layers: Sequence[Any], src: Tensor, masks: Masks, names: Names, may_nest: bool = False
) -> Tensor | None:
    """The output of encoder layers by torch's own CPU operator, or None where that won't do."""
    if layers[0].training or not native.applies(src):
        return None
    found = [describe(layer) for layer in layers]
    if any(each.opaque for each in found):
        return None
    if src.is_nested and (masks.dense is not None or masks.padding is not None or masks.causal):
        return None
    if not all(attention.batch_first for attention in found[0].part.attentions):
        return None
    check_encoding(layers[0], found[0].part, src, masks, names)
    blocks = [(each.part, each.weights(layer)) for each, layer in zip(found, layers, strict=True)]
    return native.encoder_layers(blocks, src, masks, may_nest)


def check_encoding(layer: Any, block: Block, src: Tensor, masks: Masks, names: Names) -> None:
    """Raise now for what would fail once kernels are under way."""
    norm, body, _, norm_first = block.sublayers[0][:4]
    if isinstance(body, Attention):
        module = attention_module(layer)
        check_shapes(module, src, src, src, masks, names)
        check_masked(src, masks, names)
        is_layer_norm = isinstance(norm, Norm) and norm.centered
        if not is_sharded(layer) and (is_layer_norm or not norm_first):  # or those may cast
            check_input(module, names.query, src)


def check_decoding(layer: Any, block: Block, tgt: Tensor, batch: Batch) -> None:
    own, cross, memory = batch[:3]
    assert isinstance(own, Masks) and isinstance(cross, Masks) and memory is not None
    check_encoding(layer, block, tgt, own, TARGET)
    if isinstance(block.sublayers[1].body, Attention):
        module = attention_module(layer, cross=True)
        check_shapes(module, tgt, memory, memory, cross, MEMORY)
        check_masked(memory, cross, MEMORY)
        if not is_sharded(layer):
            check_input(module, "memory", memory)
