"""A `TransformerDecoder` that takes a target a few tokens at a time, and repeats no work."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastattn.blocks.attention import project_heads, split_heads
from fastattn.blocks.batch import Batch
from fastattn.blocks.block import Attention, Block, Weights
from fastattn.blocks.guards import is_plain, why_called
from fastattn.blocks.layer import Described, run_layer
from fastattn.blocks.linear import narrowed, project
from fastattn.blocks.precision import cast_names
from fastattn.blocks.stream import Stream
from fastattn.casting import autocast, autocast_dtype, cast_dtype
from fastattn.checks.arguments import check_flag, check_is_tensor
from fastattn.checks.layers import (
    MEMORY,
    Masks,
    check_input,
    check_loaded,
    check_positive,
    check_shapes,
)
from fastattn.functional.attention import stacked_attention
from fastattn.nn.decoding.cache import KeyValueCache, Slot, beams_as_queries, beams_as_rows
from fastattn.nn.transformer.describe import attention_module
from fastattn.nn.transformer.layers import DECODER_LAYERS, describe
from fastattn.nn.transformer.skipped import check_masked
from fastattn.nn.transformer.stacks import TransformerDecoder, finish

_STACKS = TransformerDecoder, nn.TransformerDecoder


class CachedDecoder:
    """Gives what `decoder(tgt, memory, tgt_is_causal=True)` would, one piece of `tgt` a call.

    The memory is projected here, once, and a sentence's beams share it. There are no gradients.
    A call that raises or is interrupted leaves the cache's tokens as they were.

    A step stands in for the calls of the stack, its layers and their attentions. So it raises
    ValueError if one of those has or later gets a hook, or is of another class, or if an attention
    is offloaded or has `kdim`, `vdim`, extra keys or a window over the memory. Merge attentions'
    adapters into the weights. Hooks and adapters on feed-forwards and norms can stay.

    Args:
        decoder: Ours or the stock one, in eval mode. Its own weights are used.
        memory: The encoder's output, batched, in the decoder's layout.
        capacity: The most tokens that a target can reach.
        memory_key_padding_mask: (batch, source), as in the decoder's `forward`.
        beams: Hypotheses of each sentence. Hypothesis `j` of sentence `i` is row `i * beams + j`.

    Attributes:
        cache: The `KeyValueCache`. Its `length` is the next token's position, and beam search calls
            its `reorder`.
    """

    _casts: tuple[Weights, ...] = ()  # of each layer, after `_cast_once`
    _checked: frozenset[Described[Block]] = frozenset()  # a kept graph would look into a tuple

    @torch.no_grad()
    def __init__(
        self,
        decoder: nn.TransformerDecoder,
        memory: Tensor,
        capacity: int,
        *,
        memory_key_padding_mask: Tensor | None = None,
        beams: int = 1,
    ) -> None:
        if not isinstance(decoder, nn.TransformerDecoder):
            raise TypeError(f"decoder must be a TransformerDecoder, got {type(decoder).__name__}")
        check_is_tensor("memory", memory)
        for module in decoder.modules():
            if isinstance(module, nn.MultiheadAttention):  # never called, so no hook would load it
                check_loaded(decoder, module, memory)
        _check_cacheable(decoder)
        check_positive(capacity=capacity, beams=beams)
        self.decoder, self._layers = decoder, tuple[Any, ...](decoder.layers)
        if not torch.compiler.is_compiling():
            self._checked = frozenset(map(describe, self._layers))
        own, cross = (attention_module(self._layers[0], cross) for cross in (False, True))
        check_input(cross, "memory", memory)
        if memory.is_nested or memory.dim() != 3:
            raise ValueError(f"memory must be dense, with a batch: 3 axes, got {memory.dim()}")
        if memory.numel() == 0:
            raise ValueError(f"memory must not be empty, got shape {tuple(memory.shape)}")
        masks = Masks(None, memory_key_padding_mask, False)
        check_shapes(cross, memory, memory, memory, masks, MEMORY._replace(query="memory"))
        check_masked(memory, masks, MEMORY)

        self._padding = memory_key_padding_mask
        self._memories = [_keys_and_values(layer, memory) for layer in self._layers]
        projected = self._memories[0]
        self.cache = KeyValueCache(
            len(self._layers), projected.shape[1], own.num_heads, capacity, own.head_dim,
            beams=beams, device=projected.device, dtype=projected.dtype,
        )  # fmt: skip

    def __call__(self, tgt: Tensor, *, need_weights: bool = False) -> tuple[Tensor, Tensor | None]:
        """The output for the next tokens: (batch * beams, tokens, width), in the decoder's layout.

        With `need_weights`, also the last layer's (batch * beams, tokens, source) weights over the
        memory, averaged over its heads.
        """
        check_flag("need_weights", need_weights)
        layers = self._described()
        self.cache._begin(self._checked_length(tgt))
        result = self._decode(layers, tgt, need_weights)
        self.cache._commit()  # last, so that a call that is interrupted can be made again
        return result

    def _described(self) -> tuple[Described[Block], ...]:
        """A layer gets a new description at any change, which may be one that rules a cache out."""
        layers = tuple(describe(layer) for layer in self._layers)
        if torch.compiler.is_compiling():
            _check_cacheable(self.decoder)
        elif not self._checked.issuperset(layers) or not is_plain(self.decoder, *_STACKS):
            _check_cacheable(self.decoder)
            self._checked = frozenset(layers)
        return layers

    @torch.no_grad()
    def _decode(
        self, layers: tuple[Described[Block], ...], tgt: Tensor, need_weights: bool
    ) -> tuple[Tensor, Tensor | None]:
        cache, stream, unmasked = self.cache, Stream(tgt), Masks(None, None, False)
        masks: dict[int | None, Tensor] = {}
        alignment = None
        for index, (layer, memory) in enumerate(zip(self._layers, self._memories, strict=True)):
            described, is_last = layers[index], index == len(self._layers) - 1
            if need_weights and is_last:
                rows, tokens = cache.batch * cache.beams, cache._positions.shape[0]
                alignment = memory.new_empty(rows, tokens, memory.shape[3])
            behind, _ = described.part.attentions[0].window or (None, None)
            step = _Step(cache._slot(index, behind, masks), memory, self._padding, alignment)
            weights = described.weights(layer) | self._casts[index] if self._casts else None
            stream = run_layer(
                layer, described, stream, Batch(unmasked, cache=step), f"layers.{index}",
                not is_last, weights,
            )  # fmt: skip
        return finish(self.decoder, stream), alignment

    @torch.no_grad()
    def _cast_once(self) -> None:
        """Keep autocast's copies of the weights, for a caller that changes none between steps."""
        if autocast_dtype(self._memories[0]) is None or torch.compiler.is_compiling():
            return
        for layer in self._layers:
            described = describe(layer)
            own = described.weights(layer)
            self._casts += ({name: autocast(own[name]) for name in cast_names(described.part)},)

    def _checked_length(self, tgt: Tensor) -> int:
        module, rows = attention_module(self._layers[0]), self.cache.batch * self.cache.beams
        check_input(module, "tgt", tgt)
        axis = 0 if module.batch_first else 1
        if tgt.is_nested:
            raise ValueError("tgt must be a dense tensor, got a nested one: rows advance together")
        if tgt.dim() != 3 or tgt.shape[axis] != rows or tgt.shape[2] != module.embed_dim:
            raise ValueError(
                f"tgt must have 3 axes, with batch * beams = {rows} on axis {axis} and the last "
                f"{module.embed_dim} wide, got {tuple(tgt.shape)}"
            )
        if not 0 < (tokens := tgt.shape[1 - axis]) <= self.cache.capacity:
            raise ValueError(
                f"tgt must have from 1 to capacity = {self.cache.capacity} tokens, got {tokens}"
            )
        dtype = cast_dtype(tgt) or tgt.dtype
        if dtype != self.cache.dtype:
            raise TypeError(
                f"tgt would be projected in {dtype} but the cache is {self.cache.dtype}: "
                "make the CachedDecoder under the same autocast as its steps"
            )
        return tokens


class _Step(NamedTuple):
    """One layer's attentions in one call. As it holds just tensors, the layer runs as one plan."""

    slot: Slot
    memory: Tensor  # its keys and its values
    padding: Tensor | None
    alignment: Tensor | None  # gets the mean of the heads' weights

    def attend(
        self, attention: Attention, weights: Weights, layer: nn.Module | None, x: Tensor,
        batch: Batch,
    ) -> Tensor:  # fmt: skip
        query, key, value = project_heads(attention, weights, layer, x, None, None)
        if not attention.cross:
            return self.slot.attend(query, key, value, None)
        sentences, _, _, beams, _ = self.slot.keys.shape
        heads = stacked_attention(
            beams_as_queries(query, sentences), self.memory, None, key_padding_mask=self.padding,
            need_weights=self.alignment is not None, average_weights=self.alignment is not None,
        )  # fmt: skip
        if self.alignment is not None:
            heads, averaged = heads
            self.alignment.copy_(averaged.reshape(self.alignment.shape))
        return beams_as_rows(heads, beams)


def _check_cacheable(decoder: nn.Module) -> None:
    if reason := why_uncacheable(decoder):
        raise ValueError(f"decoder can't be cached: {reason}")


def why_uncacheable(decoder: Any) -> str | None:
    """A cached step stands in for the calls of the stack, its layers and their attentions."""
    if why_called(decoder, *_STACKS):
        return "it is a subclass, or has hooks (global ones count)"
    if not decoder.layers:
        return "it has no layers"
    for index, layer in enumerate(decoder.layers):
        attentions = [] if why_called(layer, *DECODER_LAYERS) else describe(layer).part.attentions
        if len(attentions) != 2:
            return f"layer {index} or one of its attentions is replaced, or has hooks"
        if attentions[1].window is not None:
            return f"layer {index} has a window over the memory"
        for attention in attentions:
            if attention_module(layer, attention.cross).training:
                return "it is in training mode, so call eval() first"
            if len(attention.projections) != 1 or attention.extra_keys:
                return f"layer {index} has kdim, vdim, add_bias_kv or add_zero_attn"
    return None


def _keys_and_values(layer: nn.Module, memory: Tensor) -> Tensor:
    found = describe(layer)
    attention = found.part.attentions[1]
    width = attention.widths[0]
    of_both = narrowed(attention.projections[0], width, 3 * width)
    return split_heads(attention, project(of_both, found.weights(layer), layer, memory), 2)
