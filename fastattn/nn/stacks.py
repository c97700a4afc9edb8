"""The encoder, the decoder and the Transformer that holds both.

One residual stream runs through all the plain layers of a stack, so a pre-norm layer's last sum is
fused with the next layer's first norm, or with the stack's own.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastattn.nn.checks import (
    SOURCE,
    SOURCE_OF_STACK,
    check_is_tensor,
    check_same_batch,
    check_sequences,
)
from fastattn.nn.layers import (
    TransformerDecoderLayer,
    TransformerEncoderLayer,
    check_decoding,
    check_encoding,
    decode,
    encode,
    encode_natively,
)
from fastattn.nn.masks import Masks, as_floats, is_causal_mask, length, spelled_out
from fastattn.nn.multihead import MultiheadAttention
from fastattn.nn.nested import nest_like, unnest_keys
from fastattn.nn.plain import inherits, is_plain
from fastattn.nn.residual import Stream, normalize, total

ENCODER_LAYERS = (TransformerEncoderLayer, nn.TransformerEncoderLayer)
DECODER_LAYERS = (TransformerDecoderLayer, nn.TransformerDecoderLayer)


class TransformerEncoder(nn.TransformerEncoder):
    """`torch.nn.TransformerEncoder` on the fused kernels. Its layer may be the stock one."""

    def __init__(
        self,
        encoder_layer: nn.TransformerEncoderLayer,
        num_layers: int,
        norm: nn.Module | None = None,
        enable_nested_tensor: bool = True,
        mask_check: bool = True,
    ) -> None:
        super().__init__(encoder_layer, num_layers, norm, enable_nested_tensor, mask_check)
        _adopt(self.layers)

    def forward(
        self,
        src: Tensor,
        mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool | None = None,
    ) -> Tensor:
        check_is_tensor("src", src)
        layers = tuple(self.layers)
        if not layers:
            return finish(self, Stream(src))
        first = layers[0]
        masks = Masks(mask, src_key_padding_mask, _is_causal(is_causal, mask, src, first))
        plain = [is_plain(layer, *ENCODER_LAYERS) for layer in layers]
        if all(plain) or all(map(_keeps_stock_forward, layers)):
            may_nest = getattr(self, "use_nested_tensor", False)
            output = encode_natively(layers, src, masks, SOURCE_OF_STACK, may_nest)
            if output is not None:
                return output if self.norm is None else self.norm(output)

        x, masks = unnest_keys("src", src, masks, first)
        stream, checked = Stream(x), False
        for layer, fused in zip(layers, plain, strict=True):
            if fused:
                if not checked:
                    check_encoding(layer, stream.residual, masks, SOURCE_OF_STACK)
                stream, checked = encode(layer, stream, masks), True
                continue
            if not inherits(layer, "forward", TransformerEncoderLayer):
                masks = as_floats(spelled_out(masks, x, x, first), x.dtype)
            keywords = {"src_mask": masks.dense, "src_key_padding_mask": masks.padding}
            stream, checked = (
                Stream(layer(total(stream), **keywords, is_causal=masks.causal)),
                False,
            )
        return nest_like(finish(self, stream), src)


class TransformerDecoder(nn.TransformerDecoder):
    """`torch.nn.TransformerDecoder` on the fused kernels. Its layer may be the stock one."""

    def __init__(
        self,
        decoder_layer: nn.TransformerDecoderLayer,
        num_layers: int,
        norm: nn.Module | None = None,
    ) -> None:
        super().__init__(decoder_layer, num_layers, norm)
        _adopt(self.layers)

    def forward(
        self,
        tgt: Tensor,
        memory: Tensor,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> Tensor:
        check_is_tensor("tgt", tgt)
        check_is_tensor("memory", memory)
        layers = tuple(self.layers)
        if not layers:
            return finish(self, Stream(tgt))
        first = layers[0]
        own = Masks(tgt_mask, tgt_key_padding_mask, _is_causal(tgt_is_causal, tgt_mask, tgt, first))
        cross = Masks(memory_mask, memory_key_padding_mask, bool(memory_is_causal))
        x, own = unnest_keys("tgt", tgt, own, first)
        memory, cross = unnest_keys("memory", memory, cross, first)
        stream, checked = Stream(x), False
        for layer in layers:
            if is_plain(layer, *DECODER_LAYERS):
                if not checked:
                    check_decoding(layer, stream.residual, memory, own, cross)
                stream, checked = decode(layer, stream, memory, own, cross), True
                continue
            if not inherits(layer, "forward", TransformerDecoderLayer):
                own, cross = spelled_out(own, x, x, first), spelled_out(cross, x, memory, first)
            output = layer(
                total(stream),
                memory,
                tgt_mask=own.dense,
                memory_mask=cross.dense,
                tgt_key_padding_mask=own.padding,
                memory_key_padding_mask=cross.padding,
                tgt_is_causal=own.causal,
                memory_is_causal=cross.causal,
            )
            stream, checked = Stream(output), False
        return nest_like(finish(self, stream), tgt)


class Transformer(nn.Transformer):
    """`torch.nn.Transformer` on the fused kernels. A custom encoder or decoder is left as it is."""

    def __init__(
        self,
        d_model: int = 512,
        nhead: int = 8,
        num_encoder_layers: int = 6,
        num_decoder_layers: int = 6,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Callable[[Tensor], Tensor] = F.relu,
        custom_encoder: Any | None = None,
        custom_decoder: Any | None = None,
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(
            d_model, nhead, num_encoder_layers, num_decoder_layers, dim_feedforward, dropout,
            activation, custom_encoder, custom_decoder, layer_norm_eps, batch_first, norm_first,
            bias, device, dtype,
        )  # fmt: skip
        if custom_encoder is None:
            _adopt(self.encoder)
        if custom_decoder is None:
            _adopt(self.decoder)

    def forward(
        self,
        src: Tensor,
        tgt: Tensor,
        src_mask: Tensor | None = None,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        src_is_causal: bool | None = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> Tensor:
        for name, tensor in (("src", src), ("tgt", tgt)):
            check_is_tensor(name, tensor)
            check_sequences(name, tensor, self.d_model)
        check_same_batch("tgt", tgt, "src", src, self.batch_first)
        if not (src.is_nested or tgt.is_nested) and _is_plain_throughout(self):
            # Here, or a fault in the decoder's arguments would wait for the whole encoder.
            source = Masks(src_mask, src_key_padding_mask, bool(src_is_causal))
            own = Masks(tgt_mask, tgt_key_padding_mask, bool(tgt_is_causal))
            cross = Masks(memory_mask, memory_key_padding_mask, bool(memory_is_causal))
            check_encoding(self.encoder.layers[0], src, source, SOURCE)
            check_decoding(self.decoder.layers[0], tgt, src, own, cross)
        return super().forward(
            src, tgt, src_mask, tgt_mask, memory_mask, src_key_padding_mask, tgt_key_padding_mask,
            memory_key_padding_mask, src_is_causal, tgt_is_causal, memory_is_causal,
        )  # fmt: skip


# Ours keep no state beyond the stock classes', so changing `__class__` makes one of the other.
DROP_INS: dict[type, type] = {
    nn.MultiheadAttention: MultiheadAttention,
    nn.TransformerEncoderLayer: TransformerEncoderLayer,
    nn.TransformerDecoderLayer: TransformerDecoderLayer,
    nn.TransformerEncoder: TransformerEncoder,
    nn.TransformerDecoder: TransformerDecoder,
    nn.Transformer: Transformer,
}


def _adopt(built: nn.Module) -> None:
    """Make ours of the stock modules that a stock constructor has just built or copied."""
    for module in built.modules():
        if type(module) in DROP_INS:
            module.__class__ = DROP_INS[type(module)]


def _keeps_stock_forward(layer: nn.Module) -> bool:
    """Of a subclass. Torch's own CPU path serves it too, unless it overrides a block."""
    return (
        is_plain(layer, type(layer))
        and inherits(layer, "__call__", nn.Module)
        and inherits(layer, "forward", nn.TransformerEncoderLayer)
    )


def _is_plain_throughout(model: nn.Transformer) -> bool:
    """Whether the first layers get the model's own arguments, and a memory shaped as the source."""
    encoder, decoder = model.encoder, model.decoder
    return (
        is_plain(encoder, TransformerEncoder)
        and is_plain(decoder, TransformerDecoder)
        and len(encoder.layers) > 0
        and len(decoder.layers) > 0
        and all(is_plain(layer, *ENCODER_LAYERS) for layer in encoder.layers)
        and is_plain(encoder.norm, nn.LayerNorm)
        and is_plain(decoder.layers[0], *DECODER_LAYERS)
    )


def _is_causal(hint: bool | None, mask: Tensor | None, x: Tensor, layer: nn.Module) -> bool:
    if hint is not None or not isinstance(mask, Tensor) or x.is_nested or x.dim() < 2:
        return bool(hint)
    return is_causal_mask(mask, length(x, layer))


def finish(stack: Any, stream: Stream) -> Tensor:
    return total(stream) if stack.norm is None else normalize(stream, stack.norm)
