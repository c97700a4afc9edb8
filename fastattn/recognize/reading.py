"""What a layer was found to compute, and how that takes a call's arguments."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastattn.blocks.attention import project_heads
from fastattn.blocks.batch import Batch
from fastattn.blocks.block import Attention, Block, Weights
from fastattn.blocks.layer import Described, run_layer
from fastattn.blocks.masks import unread_dropped, with_hint
from fastattn.blocks.stream import Stream, total
from fastattn.blocks.weights import attribute
from fastattn.checks.layers import Masks
from fastattn.checks.values import host_values
from fastattn.integrations.transformers.blind import averaging, with_position_bias
from fastattn.integrations.transformers.interface import attention_forward
from fastattn.integrations.transformers.masks import Pattern
from fastattn.nn.transformer.ownership import unshared
from fastattn.recognize.forms import Arguments, cache_of
from fastattn.recognize.replay import Program


class Masking(NamedTuple):
    """What an attention does with its mask."""

    kind: str | None = None  # it "keeps" or "hides" by it, "adds" it, or reads it as "torch" does
    argument: str | None = None  # the layer's argument, if that is the mask just as it is
    causal: bool = False
    averages: bool = False  # see `blind`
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
    places: tuple[Any, Any]  # of each attention in the cache, or the attribute that holds that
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
    is_intricate = _is_intricate(reading.own, own[0]) or _is_intricate(reading.cross, cross[0])
    if reading.places != (None, None) or is_intricate:
        cache = _Attending(reading, arguments, own[0], cross[0])
        batch = Batch(Masks(None, None, False), None, memory, sides.bias, cache)
    else:
        masks = _masks(reading.own, own, x.shape[1]), _masks(reading.cross, cross, x.shape[1])
        is_bool = isinstance(own[0], Tensor) and own[0].dtype == torch.bool
        batch = with_position_bias(Batch(*masks, memory), sides.bias, is_bool)
    batch = batch._replace(cross_bias=sides.cross_bias, rotary=sides.rotary)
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


def _is_intricate(masking: Masking, mask: Any) -> bool:
    """Whether a `Batch` can't say what the mask does."""
    if masking.replaces and torch.is_grad_enabled():
        is_blind = host_values(mask.all(-1) if masking.kind == "hides" else ~mask.any(-1))
        return is_blind is None or bool(is_blind.any())
    return type(mask) is Pattern and not (
        mask.window is None and mask.cache_lengths is None and mask.packing is None
    )


class _Attending:
    """A `Batch.cache`: attention as transformers calls it, against any of its caches or none."""

    def __init__(self, reading: Reading, arguments: Arguments, own: Any, cross: Any) -> None:
        self._reading, self._cache, self._masks = reading, cache_of(arguments), (own, cross)

    def attend(
        self, attention: Attention, weights: Weights, layer: Any, x: Tensor, batch: Batch
    ) -> Tensor:
        reading, cache, cross = self._reading, self._cache, attention.cross
        place = reading.places[cross]
        index = attribute(layer, place) if type(place) is str else place
        is_kept = cross and index is not None and cache.is_updated.get(index)
        memory = None if is_kept else batch.memory
        queries, keys, values = project_heads(attention, weights, layer, x, memory, batch.rotary)
        if is_kept:
            kept = cache.cross_attention_cache.layers[index]
            keys, values = kept.keys, kept.values
        elif index is not None and cross:
            keys, values = cache.cross_attention_cache.update(keys, values, index)
            cache.is_updated[index] = True
        elif index is not None:
            keys, values = getattr(cache, "self_attention_cache", cache).update(keys, values, index)
        masking, mask = reading.cross if cross else reading.own, self._masks[cross]
        if isinstance(mask, Tensor):
            mask = (~mask if masking.kind == "hides" else mask)[(None,) * (4 - mask.dim())]
            if masking.replaces:
                queries = queries * mask.any(-1, keepdim=True)
        output, _ = attention_forward(
            layer, queries, keys, values, mask, attention.dropout_p, attention.scale,
            is_causal=masking.causal, position_bias=batch.cross_bias if cross else batch.bias,
            softcap=attention.softcap, output_attentions=False, averages=masking.averages,
        )  # fmt: skip
        return output.transpose(1, 2)
