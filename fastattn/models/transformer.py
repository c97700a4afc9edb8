"""The encoder-decoder of "Attention Is All You Need"."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastattn.backend import note
from fastattn.blocks.packing import HostLengths, Packing, Padded
from fastattn.casting import autocast
from fastattn.checks.models import check_config
from fastattn.models.config import Seq2SeqTransformerConfig
from fastattn.models.search import Decoding, parent_rows
from fastattn.models.seq2seq import Seq2Seq
from fastattn.nn import (
    TransformerDecoder,
    TransformerDecoderLayer,
    TransformerEncoder,
    TransformerEncoderLayer,
)
from fastattn.nn.decoding.cache import KeyValueCache
from fastattn.nn.decoding.cached_decoder import CachedDecoder, why_uncacheable
from fastattn.nn.transformer.model import share_packings, unpads


class Seq2SeqTransformer(Seq2Seq):
    """A Transformer from token ids to a loss or a translation: see `loss` and `generate`.

    Its alignments are the last decoder layer's weights over the source, averaged over the heads.
    """

    config_class = Seq2SeqTransformerConfig
    config: Seq2SeqTransformerConfig

    def __init__(self, config: Seq2SeqTransformerConfig) -> None:
        check_config(config, Seq2SeqTransformerConfig)
        super().__init__(config, config.d_model)
        self.encoder = TransformerEncoder(
            _layer(TransformerEncoderLayer, config),
            config.num_encoder_layers,
            _final_norm(config),
            enable_nested_tensor=False,
            unpad=config.unpad,
            token_budget=config.token_budget,
        )
        self.decoder = TransformerDecoder(
            _layer(TransformerDecoderLayer, config),
            config.num_decoder_layers,
            _final_norm(config),
            unpad=config.unpad,
            token_budget=config.token_budget,
        )
        self._reset_matrices()  # a stack's layers begin as copies of one

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self._reset_matrices()

    def _reset_matrices(self) -> None:
        for weight in (*self.encoder.parameters(), *self.decoder.parameters()):
            if weight.dim() > 1:
                nn.init.xavier_uniform_(weight)

    def _states(self, source: Tensor, inputs: Tensor) -> Tensor:
        return self._scored_states(source, inputs, None, None, None)[0]

    def _scored_states(
        self, source: Tensor, inputs: Tensor, target: Tensor | None, *lengths: HostLengths | None
    ) -> tuple[Tensor, Packing | None]:
        padding, ended = source == self.config.pad_id, None
        packs = unpads(self.decoder) and (
            self.decoder.token_budget is not None or not torch.compiler.is_compiling()
        )
        if target is not None and packs:
            # A pad_id before a real token isn't scored, but the tokens after it attend to it.
            ended = (target != self.config.pad_id).flip(1).cumsum(1).flip(1) == 0
        encoding, decoding = share_packings(self, True, padding, ended, padding, *lengths)
        memory = self.encoder(self._embed(source), src_key_padding_mask=padding, **encoding)
        if not isinstance(scored := decoding.get("tgt_lengths"), Packing):
            ended, scored = None, None
            decoding.pop("tgt_lengths", None)
        return self._decode(inputs, memory, padding, tgt_key_padding_mask=ended, **decoding), scored

    def _decoding(self, source: Tensor, capacity: int, beams: int) -> Decoding:
        if reason := why_uncacheable(self.decoder):
            note("generate", "reference", f"the decoder runs without a cache: {reason}")
            return _UncachedDecoding(self, source, capacity, beams)
        return _CachedDecoding(self, source, capacity, beams)

    def _decoding_in(self, cache: KeyValueCache, source: Tensor) -> Decoding:
        return _CachedDecoding(self, source, cache.capacity, cache.beams, cache)

    def _encode(self, source: Tensor) -> tuple[Tensor, Tensor]:
        padding = source == self.config.pad_id
        return self.encoder(self._embed(source), src_key_padding_mask=padding), padding

    def _decode(self, inputs: Tensor, memory: Tensor, padding: Tensor, **packing: Any) -> Tensor:
        # Only to unpad does the target need a mask: no real token comes after its padding.
        return self.decoder(
            self._embed(inputs), memory, memory_key_padding_mask=padding, tgt_is_causal=True,
            **packing,
        )  # fmt: skip

    def _embed(self, tokens: Tensor, positions: Tensor | None = None) -> Tensor:
        width, embedded = self.config.d_model, self.embedding(tokens)
        if positions is None:
            positions = sinusoids(tokens.shape[1], width, embedded)
        return self.dropout(torch.add(positions, embedded, alpha=width**0.5))


class _CachedDecoding:
    def __init__(
        self, model: Seq2SeqTransformer, source: Tensor, capacity: int, beams: int,
        cache: KeyValueCache | None = None,
    ) -> None:  # fmt: skip
        self.model = model
        memory, padding = model._encode(source)
        room = capacity if cache is None else 1
        self.decoder = CachedDecoder(
            model.decoder, memory, room, memory_key_padding_mask=padding, beams=beams
        )
        if cache is not None:
            cache.reset()
            self.decoder.cache = cache
        self.decoder._cast_once()
        self.projection = autocast(model.embedding.weight)
        self.positions = sinusoids(capacity, model.config.d_model, model.embedding.weight)

    def step(self, tokens: Tensor, need_weights: bool) -> tuple[Tensor, Tensor | None]:
        position = self.positions.index_select(0, self.decoder.cache.length[None])
        embedded = self.model._embed(tokens[:, None], position)
        states, weights = self.decoder(embedded, need_weights=need_weights)
        return F.linear(states[:, 0], self.projection), None if weights is None else weights[:, 0]

    def reorder(self, parents: Tensor) -> None:
        self.decoder.cache.reorder(parents)

    def grow(self, capacity: int) -> None:
        self.decoder.cache._grow(capacity)
        self.positions = sinusoids(capacity, self.model.config.d_model, self.positions)


class _UncachedDecoding:
    """Calls the decoder on all of the target at each step, so that hooks and adapters run."""

    def __init__(
        self, model: Seq2SeqTransformer, source: Tensor, capacity: int, beams: int
    ) -> None:
        self.model = model
        self.encoded = [part.repeat_interleave(beams, 0) for part in model._encode(source)]
        self.inputs = torch.zeros(
            len(source) * beams, capacity, dtype=torch.long, device=source.device
        )
        self.position = self.inputs.new_zeros(1)
        unread = {"memory_lengths": Padded("a decoding step reads nothing back to the host")}
        self.keywords = unread if unpads(model.decoder) else {}

    def step(self, tokens: Tensor, need_weights: bool) -> tuple[Tensor, Tensor | None]:
        if need_weights:
            reason = why_uncacheable(self.model.decoder)
            raise ValueError(f"need_alignments needs a decoder that can be cached, but {reason}")
        self.inputs.index_copy_(1, self.position, tokens[:, None])
        memory, padding = self.encoded
        states = self.model._decode(self.inputs, memory, padding, **self.keywords)
        states = states.index_select(1, self.position)
        self.position.add_(1)
        return self.model._project(states[:, 0]), None

    def reorder(self, parents: Tensor) -> None:
        self.inputs.copy_(self.inputs.index_select(0, parent_rows(parents)))

    def grow(self, capacity: int) -> None:
        self.inputs = F.pad(self.inputs, (0, capacity - self.inputs.shape[1]))


def sinusoids(length: int, width: int, like: Tensor) -> Tensor:
    """(length, width) positions, with sines in the even columns and cosines in the odd ones.

    They are made for each call, so no length is too long, and `model.half()` rounds no angle.
    """
    wide: Any = {"device": like.device, "dtype": torch.promote_types(like.dtype, torch.float32)}
    rates = 10000.0 ** (torch.arange(0, width, 2, **wide) / -width)
    angles = torch.arange(length, **wide)[:, None] * rates
    return torch.stack((angles.sin(), angles.cos()), 2).flatten(1)[:, :width].to(like.dtype)


def _layer(kind: type, config: Seq2SeqTransformerConfig) -> Any:
    layer = kind(
        config.d_model, config.nhead, config.dim_feedforward, config.dropout, config.activation,
        batch_first=True, norm_first=config.norm_first,
        window=None if config.window is None else (config.window, config.window),
    )  # fmt: skip
    # Torch's layers have one rate for three dropouts. The paper has only the residual one.
    layer.dropout.p = config.activation_dropout
    for module in layer.children():
        if isinstance(module, nn.MultiheadAttention):
            module.dropout = config.attention_dropout
    return layer


def _final_norm(config: Seq2SeqTransformerConfig) -> nn.Module | None:
    return nn.LayerNorm(config.d_model) if config.norm_first else None
