"""What a layer was found to compute, and how that takes a call's arguments."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastattn.blocks.attention import project_heads, project_memory
from fastattn.blocks.batch import Batch
from fastattn.blocks.block import Attention, Block, Weights
from fastattn.blocks.decoding import Keys, run_step, this_thread
from fastattn.blocks.layer import Described, run_layer
from fastattn.blocks.masks import unread_dropped, with_hint
from fastattn.blocks.stream import Stream, total
from fastattn.blocks.weights import attribute
from fastattn.checks.layers import Masks
from fastattn.checks.values import host_values
from fastattn.integrations.transformers.fully_masked import (
    averaging,
    with_cross_bias,
    with_position_bias,
)
from fastattn.integrations.transformers.interface import attention_forward, read_mask
from fastattn.integrations.transformers.masks import Pattern
from fastattn.internals import version_of
from fastattn.nn.transformer.ownership import unshared
from fastattn.recognize.forms import Arguments, cache_of
from fastattn.recognize.replay import Program


class Masking(NamedTuple):
    """What an attention does with its mask."""

    kind: str | None = None  # it "keeps" or "hides" by it, "adds" it, or reads it as "torch" does
    argument: str | None = None  # the layer's argument, if that is the mask just as it is
    causal: bool = False
    averages: bool = False  # see `fully_masked`
    replaces: bool = False  # such a query's scores are constants, which pass no gradient on
    overruled: bool = False  # whether torch would apply the mask beside the causal hint


class Sides(NamedTuple):
    """What a layer computes beside its hidden states and its masks."""

    bias: Tensor | None
    cross_bias: Tensor | None
    rotary: tuple[Tensor, Tensor] | None
    returned: tuple  # after the hidden states


class Reading(NamedTuple):
    block: Block
    own: Masking
    cross: Masking
    masks: Program  # of each attention: the dense mask, and torch's padding mask
    sides: Program  # `Sides`
    hidden: str  # the names of two arguments
    memory: str | None
    container: type | None  # of the output, if it is no bare tensor
    limit: float | None  # at which the output is clamped
    places: tuple[Any, Any]  # of each attention in the cache. An `Entry` may name an attribute.
    multihead: tuple[str | None, str | None]  # the torch modules that would copy those arguments
    side_inputs: tuple[str, ...] | None  # the arguments that `sides` reads, if it reads no weight
    bias_source: str | None  # an argument, "distances" if it depends on just those, or "other"
    returns: tuple[str | None, ...]  # of `Sides.returned`: "zeros", "bias" or "other"

    def is_called_like(self, other: "Reading") -> bool:
        """Whether the two differ in nothing but their blocks."""
        return self[1:] == other[1:]


def run_alone(
    layer: nn.Module, reading: Reading, described: Described, arguments: Arguments
) -> Any:
    """A call under the masks among its own arguments."""
    x = arguments[reading.hidden]
    memory = None if reading.memory is None else arguments[reading.memory]
    call = layer, arguments, x.device, x.shape[0], x.shape[1]
    sides, (own, cross) = Sides(*reading.sides(*call)), reading.masks(*call)
    if torch.is_grad_enabled():
        if reading.multihead[0] is not None:
            (x,) = unshared(attribute(layer, reading.multihead[0]), x)
        if reading.multihead[1] is not None:
            assert memory is not None
            (memory,) = unshared(attribute(layer, reading.multihead[1]), memory)
    is_intricate = _is_inexpressible(reading.own, own[0]) or _is_inexpressible(
        reading.cross, cross[0]
    )
    if reading.places != (None, None) or is_intricate:
        cache = _Attending(layer, reading, described, arguments, (own[0], cross[0]), sides)
        output = run_step(layer, described, x, sides.rotary, cache) if cache.is_decoding else None
        if output is not None:
            output = output if reading.limit is None else limited(reading, Stream(output)).residual
            return returned(reading, output, sides.returned)
        batch = Batch(Masks(None, None, False), None, memory, sides.bias, cache)
    else:
        masks = _masks(reading.own, own, x.shape[1]), _masks(reading.cross, cross, x.shape[1])
        is_bool = isinstance(own[0], Tensor) and own[0].dtype == torch.bool
        batch = with_position_bias(Batch(*masks, memory), sides.bias, is_bool)
    batch = with_cross_bias(batch, sides.cross_bias)._replace(rotary=sides.rotary)
    stream = run_layer(layer, described, Stream(x), batch, type(layer).__name__)
    return returned(reading, total(limited(reading, stream)), sides.returned)


def limited(reading: Reading, stream: Stream) -> Stream:
    if reading.limit is None:
        return stream
    return Stream(total(stream).clamp(-reading.limit, reading.limit))


def returned(reading: Reading, output: Any, rest: tuple) -> Any:
    return output if reading.container is None else reading.container((output, *rest))


def _masks(masking: Masking, given: tuple, length: int) -> Masks:
    mask, padding = given
    if masking.kind == "torch":
        return unread_dropped(with_hint(mask, padding, masking.causal, masking.overruled))
    if mask is None:
        return Masks(None, None, masking.causal)
    if type(mask) is Pattern:
        masks = Masks(None, mask.padding, mask.causal)
    else:
        mask = mask[(None,) * (4 - mask.dim())] if mask.dim() < 4 else mask
        masks = Masks(~mask if masking.kind == "keeps" else mask, None, False)
    return averaging(masks, length) if masking.averages else masks


def _is_inexpressible(masking: Masking, mask: Any) -> bool:
    """Whether a `Batch` can't say what the mask does."""
    if masking.replaces and torch.is_grad_enabled():
        is_keyless = host_values(mask.all(-1) if masking.kind == "hides" else ~mask.any(-1))
        return is_keyless is None or bool(is_keyless.any())
    return type(mask) is Pattern and not (
        mask.window is None and mask.cache_lengths is None and mask.packing is None
    )


def _stamp(mask: Any) -> Any:
    """Equal only for the same mask, unchanged. An inference tensor has no version to tell by."""
    if not isinstance(mask, Tensor):
        return id(mask)
    return object() if mask.is_inference() else (id(mask), version_of(mask))


class _Attending:
    """Attention as transformers calls it, against any of its caches or none.

    It is a `Store` to a layer that runs as plans, and a `Batch.cache` to one that runs op by op.
    """

    def __init__(
        self, layer: nn.Module, reading: Reading, described: Described, arguments: Arguments,
        masks: tuple[Any, Any], sides: Sides,
    ) -> None:  # fmt: skip
        self._layer, self._reading, self._described = layer, reading, described
        self._cache, self._masks, self._sides = cache_of(arguments), masks, sides
        self._memory: Any = None if reading.memory is None else arguments[reading.memory]
        self._places = reading.places

    @property
    def is_decoding(self) -> bool:
        own = self._masks[0]
        return self._places[0] is not None and (type(own) is not Pattern or own.packing is None)

    def extended(self, keys: Tensor, values: Tensor) -> Keys:
        return self._masked(False, keys.shape[2], *self._stored(False, keys, values))

    def of_memory(self, attention: Attention, queries: int) -> Keys:
        if (kept := self._kept()) is None:
            weights = self._described.weights(self._layer)
            kept = self._stored(True, *project_memory(attention, weights, None, self._memory))
        return self._masked(True, queries, *kept)

    def attend(
        self, attention: Attention, weights: Weights, layer: Any, x: Tensor, batch: Batch
    ) -> Tensor:
        cross = attention.cross
        kept = self._kept() if cross else None
        memory = batch.memory if kept is None else None
        queries, keys, values = project_heads(attention, weights, layer, x, memory, batch.rotary)
        keys, values = self._stored(cross, keys, values) if kept is None else kept
        masking, mask = self._reading.cross if cross else self._reading.own, self._mask(cross)
        if masking.replaces and isinstance(mask, Tensor):
            queries = queries * mask.any(-1, keepdim=True)
        output, _ = attention_forward(
            layer, queries, keys, values, mask, attention.dropout_p, attention.scale,
            is_causal=masking.causal, position_bias=batch.cross_bias if cross else batch.bias,
            softcap=attention.softcap, output_attentions=False, averages=masking.averages,
        )  # fmt: skip
        return output.transpose(1, 2)

    def _kept(self) -> tuple[Tensor, Tensor] | None:
        """Cross-attention's keys and values, after the first step."""
        index = self._places[1]
        if index is None or not self._cache.is_updated.get(index):
            return None
        kept = self._cache.cross_attention_cache.layers[index]
        return kept.keys, kept.values

    def _stored(self, cross: bool, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        cache, index = self._cache, self._places[int(cross)]  # torch 2.11 compiles no bool index
        if index is None:
            return keys, values
        if not cross:
            return getattr(cache, "self_attention_cache", cache).update(keys, values, index)
        stored = cache.cross_attention_cache.update(keys, values, index)
        cache.is_updated[index] = True
        return stored

    def _mask(self, cross: bool) -> Any:
        masking = self._reading.cross if cross else self._reading.own
        if not isinstance(mask := self._masks[int(cross)], Tensor):
            return mask
        return (~mask if masking.kind == "hides" else mask)[(None,) * (4 - mask.dim())]

    def _masked(self, cross: bool, queries: int, keys: Tensor, values: Tensor) -> Keys:
        """In `generate`, a layer reads no mask that the layer before it has just read."""
        masking = self._reading.cross if cross else self._reading.own
        mask, bias = self._masks[cross], self._sides.cross_bias if cross else self._sides.bias
        (batch, _, count, _), index = keys.shape, self._places[0]
        sizes, generation = (batch, queries, count), this_thread.generation
        question = _stamp(mask), _stamp(bias), sizes, keys.device, masking
        last = None if generation is None else generation.masks.get(cross)
        if last is not None and last[:2] == (index - 1, question):
            masks = last[2]
        else:
            given = self._mask(cross), sizes, keys.device
            keywords = read_mask(*given, masking.causal, bias, masking.averages)
            masks = {name: each for name, each in keywords.items() if each is not None}
        if generation is not None:
            generation.masks[cross] = index, question, masks, mask, bias  # which keep their ids
        return Keys(keys, values, masks)
