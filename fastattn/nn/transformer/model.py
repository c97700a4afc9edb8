"""The Transformer: two stacks, which share what is known of the padding."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastattn.blocks.batch import Batch
from fastattn.blocks.guards import is_plain
from fastattn.blocks.masks import dense_masks, hinted_masks, why_unreadable, with_hint
from fastattn.blocks.packing import (
    SEEN_BY_DECODER,
    Lengths,
    Packing,
    check_lengths,
    find_packing,
    unread_masks,
)
from fastattn.blocks.wrapped import runs_forward_of
from fastattn.checks.arguments import check_is_tensor
from fastattn.checks.layers import SOURCE, as_bool, check_same_batch, check_sequences
from fastattn.checks.sizes import check_depth, check_matrices
from fastattn.nn.tracing import traced_forward
from fastattn.nn.transformer.layers import (
    DECODER_LAYERS,
    ENCODER_LAYERS,
    check_decoding,
    check_encoding,
    describe,
)
from fastattn.nn.transformer.nested import check_unmasked
from fastattn.nn.transformer.stacks import (
    PARTS,
    TransformerDecoder,
    TransformerEncoder,
    adopt,
    set_unpad,
)
from fastattn.nn.transformer.unpad import check_unpad, unpad_of


class Transformer(nn.Transformer):
    """`torch.nn.Transformer` on the fused kernels. A custom encoder or decoder is left as it is.

    `unpad` and `token_budget` go to both stacks: see `TransformerEncoder`. `src_lengths` describes
    the padding masks of the source and of the memory.
    """

    _slow_forward = traced_forward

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
        *,
        unpad: bool | None = None,
        token_budget: int | None = None,
    ) -> None:
        check_unpad(unpad, token_budget)
        check_depth(num_encoder_layers=num_encoder_layers, num_decoder_layers=num_decoder_layers)
        check_matrices(device, dtype, 3, d_model=d_model, dim_feedforward=dim_feedforward)
        super().__init__(
            d_model, nhead, num_encoder_layers, num_decoder_layers, dim_feedforward, dropout,
            activation, custom_encoder, custom_decoder, layer_norm_eps, batch_first, norm_first,
            bias, device, dtype,
        )  # fmt: skip
        if custom_encoder is None:
            adopt(self.encoder)
            set_unpad(self.encoder, unpad, token_budget)
        if custom_decoder is None:
            adopt(self.decoder)
            set_unpad(self.decoder, unpad, token_budget)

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
        *,
        src_lengths: Lengths = None,
        tgt_lengths: Lengths = None,
    ) -> Tensor:
        for name, tensor in (("src", src), ("tgt", tgt)):
            check_is_tensor(name, tensor)
            check_sequences(name, tensor, self.d_model)
        check_same_batch("tgt", tgt, "src", src, self.batch_first)
        check_lengths("src_lengths", src_lengths, "src_key_padding_mask", src_key_padding_mask)
        check_lengths("tgt_lengths", tgt_lengths, "tgt_key_padding_mask", tgt_key_padding_mask)
        source = with_hint(src_mask, src_key_padding_mask, as_bool("src_is_causal", src_is_causal))
        own = with_hint(tgt_mask, tgt_key_padding_mask, as_bool("tgt_is_causal", tgt_is_causal))
        cross = with_hint(
            memory_mask, memory_key_padding_mask, as_bool("memory_is_causal", memory_is_causal)
        )
        if _is_plain_throughout(self):
            # Here, or a fault in the decoder's arguments would wait for the whole encoder.
            check_unmasked("tgt", tgt, own)
            check_unmasked("src", src, cross)
            if not (src.is_nested or tgt.is_nested):
                first = self.encoder.layers[0]
                check_encoding(first, describe(first).part, src, source, SOURCE)
                first = self.decoder.layers[0]
                check_decoding(first, describe(first).part, tgt, Batch(own, cross, src))
        encoding, decoding = share_packings(
            self, self.batch_first, src_key_padding_mask, tgt_key_padding_mask,
            memory_key_padding_mask, src_lengths, tgt_lengths,
            dense=dense_masks(source, own, cross),
            hinted=(hinted_masks(source, cross), hinted_masks(own)),
        )  # fmt: skip
        memory = self.encoder(
            src, mask=src_mask, src_key_padding_mask=src_key_padding_mask, is_causal=src_is_causal,
            **encoding,
        )  # fmt: skip
        return self.decoder(
            tgt, memory, tgt_mask=tgt_mask, memory_mask=memory_mask,
            tgt_key_padding_mask=tgt_key_padding_mask,
            memory_key_padding_mask=memory_key_padding_mask, tgt_is_causal=tgt_is_causal,
            memory_is_causal=memory_is_causal, **decoding,
        )  # fmt: skip


DROP_INS: dict[type, type] = PARTS | {nn.Transformer: Transformer}


def unpads(stack: Any) -> bool:
    """Whether `stack` runs our `forward`, with `unpad=True` or a token budget."""
    return bool(unpad_of(stack)) and _takes_lengths(stack)


def _takes_lengths(stack: Any) -> bool:
    if isinstance(stack, TransformerEncoder):
        return runs_forward_of(stack, TransformerEncoder)
    return isinstance(stack, TransformerDecoder) and runs_forward_of(stack, TransformerDecoder)


def share_packings(
    model: Any,
    batch_first: bool,
    source_mask: Tensor | None,
    target_mask: Tensor | None,
    memory_mask: Tensor | None,
    source: Lengths,
    target: Lengths,
    *,
    dense: Sequence[Tensor] = (),
    hinted: tuple[Sequence[Tensor], Sequence[Tensor]] = ((), ()),
) -> tuple[dict[str, Lengths], dict[str, Lengths]]:
    """The lengths to pass to `model.encoder` and to `model.decoder`, as keywords.

    Each mask is read once, and before the encoder fills the queue that a read has to wait for.
    The attention masks, `dense`, share the first host sync. Those that are `hinted` share the
    source's and the target's.
    """
    memory = None if memory_mask is None else source
    if source_mask is not None and unpads(model.encoder):
        if memory_mask is None:
            source = SEEN_BY_DECODER
        else:
            budget = model.encoder.token_budget
            source = find_packing(
                source_mask, source, batch_first, memory_mask, dense, budget, hinted[0]
            )
            if isinstance(source, Packing):
                memory = source._replace(mask=memory_mask)
            elif memory_mask is source_mask:
                memory = source
    elif source_mask is not None and memory_mask is not source_mask:
        if (
            not _takes_lengths(model.encoder)
            and any(unpad_of(module) for module in model.encoder.modules())
            and not _are_equal(source_mask, memory_mask)
        ):
            raise ValueError(
                "a wrapped encoder with unpad=True leaves zeros over its padding, which the "
                "decoder would read: pass src_key_padding_mask as memory_key_padding_mask too"
            )
    if target_mask is not None and unpads(model.decoder):
        unread, budget = unread_masks(dense, memory), model.decoder.token_budget
        target = find_packing(target_mask, target, batch_first, None, unread, budget, hinted[1])
    encodes = source is not None and _takes_lengths(model.encoder)
    decodes = (target is not None or memory is not None) and unpads(model.decoder)
    return (
        {"src_lengths": source} if encodes else {},
        {"tgt_lengths": target, "memory_lengths": memory} if decodes else {},
    )


def _are_equal(mask: Tensor, other: Tensor | None) -> bool:
    """A wrapper that moves a call's arguments to its device makes two copies of one mask."""
    if other is None or why_unreadable(mask) or why_unreadable(other):
        return False
    return mask.device == other.device and torch.equal(mask, other)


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
