"""The encoder and decoder layers: their modules, and how a stack checks and calls them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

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
from fastattn.fusion.packing import Sequences
from fastattn.fusion.sharded import is_sharded
from fastattn.fusion.stream import Stream, total
from fastattn.nn.transformer import native
from fastattn.nn.transformer.multihead import MultiheadAttention, set_window
from fastattn.nn.transformer.nested import nest_like, unnest_keys
from fastattn.nn.transformer.sublayers import (
    decoder_chain,
    encoder_chain,
    fuses_attention,
    is_stock,
)
from fastattn.reference.attention import Window


class TransformerEncoderLayer(nn.TransformerEncoderLayer):
    """`torch.nn.TransformerEncoderLayer` on the fused kernels: same arguments, same weights.

    `window` goes to the self-attention: see `MultiheadAttention`.
    """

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
    ) -> Tensor:
        if isinstance(src_mask, Sequences):  # from a stack that unpads: see `encode`
            return total(encoder_chain(self, Stream(src), src_mask))
        check_is_tensor("src", src)
        masks = Masks(src_mask, src_key_padding_mask, as_bool("is_causal", is_causal))
        if (output := encode_natively((self,), src, masks, SOURCE)) is not None:
            return output
        x, masks = unnest_keys("src", src, masks, self)
        check_encoding(self, x, masks, SOURCE)
        return nest_like(total(encoder_chain(self, Stream(x), masks)), src)


class TransformerDecoderLayer(nn.TransformerDecoderLayer):
    """`torch.nn.TransformerDecoderLayer` on the fused kernels: same arguments, same weights.

    `window` goes to the self-attention: see `MultiheadAttention`.
    """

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
    ) -> Tensor:
        if isinstance(tgt_mask, Sequences) and isinstance(memory_mask, Sequences):  # likewise
            return total(decoder_chain(self, Stream(tgt), memory, tgt_mask, memory_mask))
        check_is_tensor("tgt", tgt)
        check_is_tensor("memory", memory)
        masks = Masks(tgt_mask, tgt_key_padding_mask, as_bool("tgt_is_causal", tgt_is_causal))
        memory_masks = Masks(
            memory_mask, memory_key_padding_mask, as_bool("memory_is_causal", memory_is_causal)
        )
        x, masks = unnest_keys("tgt", tgt, masks, self)
        memory, memory_masks = unnest_keys("memory", memory, memory_masks, self)
        check_decoding(self, x, memory, masks, memory_masks)
        return nest_like(total(decoder_chain(self, Stream(x), memory, masks, memory_masks)), tgt)


ENCODER_LAYERS = (TransformerEncoderLayer, nn.TransformerEncoderLayer)
DECODER_LAYERS = (TransformerDecoderLayer, nn.TransformerDecoderLayer)


def encode(layer: Any, stream: Stream, masks: Masks | Sequences) -> Stream:
    """Run an encoder layer, ours or the stock one, on arguments that passed the checks.

    FSDP gathers a layer's weights when it is called, so packed tokens go through that call.
    """
    if is_sharded(layer):
        return Stream(layer(total(stream), masks))
    return encoder_chain(layer, stream, masks)


def decode(
    layer: Any, stream: Stream, memory: Tensor, own: Masks | Sequences, cross: Masks | Sequences
) -> Stream:
    """Run a decoder layer, likewise."""
    if is_sharded(layer):
        return Stream(layer(total(stream), memory, own, cross))
    return decoder_chain(layer, stream, memory, own, cross)


def encode_natively(
    layers: Sequence[Any], src: Tensor, masks: Masks, names: Names, may_nest: bool = False
) -> Tensor | None:
    """The output of encoder layers by torch's own CPU operator, or None where that won't do."""
    if layers[0].training or not native.applies(layers[0].self_attn, src):
        return None
    for layer in layers:
        if not (fuses_attention(layer, "_sa_block", "self_attn") and is_stock(layer, "_ff_block")):
            return None
    if src.is_nested and (masks.dense is not None or masks.padding is not None or masks.causal):
        return None
    check_encoding(layers[0], src, masks, names)
    return native.encoder_layers(layers, src, masks, may_nest)


def check_encoding(layer: Any, src: Tensor, masks: Masks, names: Names) -> None:
    """Raise now for what would fail once kernels are under way."""
    if fuses_attention(layer, "_sa_block", "self_attn"):
        attention = layer.self_attn
        check_shapes(attention, src, src, src, masks, names)
        may_cast = is_sharded(layer) or (layer.norm_first and type(layer.norm1) is not nn.LayerNorm)
        if not may_cast:
            check_input(attention, names.query, src)


def check_decoding(
    layer: Any, tgt: Tensor, memory: Tensor, masks: Masks, memory_masks: Masks
) -> None:
    check_encoding(layer, tgt, masks, TARGET)
    if fuses_attention(layer, "_mha_block", "multihead_attn"):
        check_shapes(layer.multihead_attn, tgt, memory, memory, memory_masks, MEMORY)
        if not is_sharded(layer):
            check_input(layer.multihead_attn, "memory", memory)
