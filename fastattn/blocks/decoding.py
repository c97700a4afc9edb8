"""A layer's call with a cache, as two plans: up to the cache's update, and all that follows it.

Inside `generating`, a layer casts and stacks its weights once. Elsewhere nothing tells how long a
copy would stay right, and to make one for each token would cost more than it saves.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from operator import getitem, is_
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from fastattn.backend import reaches_kernels
from fastattn.blocks.attention import project_heads
from fastattn.blocks.batch import Batch, Tables
from fastattn.blocks.block import Attention, Block, Weights, weight_names
from fastattn.blocks.layer import Described
from fastattn.blocks.precision import cast_names
from fastattn.blocks.runner import run_block
from fastattn.blocks.sharded import is_sharded
from fastattn.blocks.stacking import stack_projections
from fastattn.blocks.stream import Stream, normalize, total
from fastattn.blocks.weights import check_weights
from fastattn.casting import autocast, cast_dtype
from fastattn.checks.layers import Masks
from fastattn.functional.attention import stacked_attention
from fastattn.internals import version_of
from fastattn.plans.inputs import Fixed
from fastattn.plans.plan import planned, replay_settings

_UNMASKED = Batch(Masks(None, None, False))


class Keys(NamedTuple):
    """All that an attention sees, as (batch, heads, length, dim)."""

    keys: Tensor
    values: Tensor
    masks: dict[str, Any]  # keywords of `stacked_attention`


class Store(Protocol):
    """One layer's place in a cache."""

    def extended(self, keys: Tensor, values: Tensor) -> Keys:
        """Self-attention's, with these new ones."""

    def of_memory(self, attention: Attention, queries: int) -> Keys:
        """Cross-attention's."""


class _Halves(NamedTuple):
    key: Fixed  # of the block that follows the update, and the layer's class name
    first_key: Fixed  # likewise, of the first sublayer
    names: list[str]
    first_names: list[str]
    cast_names: list[str]


class _Step(NamedTuple):
    """A layer that is ready to decode."""

    halves: _Halves
    first_weights: Weights
    weights: Weights
    cross: Attention | None

    def run(self, settings: tuple | None, x: Tensor, rotary: Tables | None, store: Store) -> Tensor:
        halves, first_weights, weights, attention = self
        query, keys, values = _before_update.under(
            settings, (halves.first_key, first_weights, x, rotary), {}
        )
        own = store.extended(keys, values)
        cross = None if attention is None else store.of_memory(attention, x.shape[1])
        return _after_update.under(settings, (halves.key, weights, x, query, own, cross), {})


class _Prepared:
    """A `_Step` on copies of a layer's weights, beside what those were made from."""

    def __init__(self, step: _Step, described: Described, dtype: torch.dtype | None) -> None:
        self.step, self._described, self._dtype = step, described, dtype
        assert described.locations is not None
        self._locations = described.locations
        self._weights: list[Any] = list(map(getitem, *self._locations))
        self._tensors = [each for each in self._weights if each is not None]
        self._contents = self._read()
        # Else a later `.data` could be given the address of this one.
        self._storages = [each.untyped_storage() for each in self._tensors]

    def holds(self, described: Described, dtype: torch.dtype | None) -> bool:
        return (
            described is self._described
            and dtype is self._dtype
            and all(map(is_, map(getitem, *self._locations), self._weights))
            and self._contents == self._read()
        )

    def _read(self) -> list[int]:
        """It changes with any edit in place but one through `.data`, and with a new `.data`."""
        return [*map(version_of, self._tensors), *map(Tensor.data_ptr, self._tensors)]


class _Modes(NamedTuple):
    decodes: bool
    dtype: torch.dtype | None  # autocast's
    settings: tuple | None  # the plans'


class Generation:
    """What the layers keep until one `generate` call ends."""

    def __init__(self) -> None:
        self.steps: dict[nn.Module, _Prepared] = {}
        self.masks: dict[bool, tuple] = {}  # the last that a layer read, by `Attention.cross`
        self.call: Any = None  # what the last layer made of its arguments
        self.modes: _Modes | None = None  # and of its thread's state

    def begin(self, call: Any) -> None:
        """The next layer can take nothing over from the last."""
        self.call, self.modes = call, None


class _Thread(threading.local):
    generation: Generation | None = None


this_thread = _Thread()


@contextmanager
def generating() -> Iterator[None]:
    outer, this_thread.generation = this_thread.generation, Generation()
    try:
        yield
    finally:
        this_thread.generation = outer


def run_step(
    layer: nn.Module, described: Described[Block], x: Tensor, rotary: Tables | None, store: Store
) -> Tensor | None:
    """None if the call has to run op by op."""
    if torch.compiler.is_compiling():
        return None
    generation = this_thread.generation
    if generation is None or (modes := generation.modes) is None:
        decodes = not torch.is_grad_enabled() and reaches_kernels(x)
        modes = _Modes(decodes, cast_dtype(x), replay_settings())
        if generation is not None and generation.call is not None:
            generation.modes = modes
    step = _step_of(layer, described, x, modes.dtype, generation) if modes.decodes else None
    return None if step is None else step.run(modes.settings, x, rotary, store)


def _step_of(
    layer: nn.Module, described: Described[Block], x: Tensor, dtype: torch.dtype | None,
    generation: Generation | None,
) -> _Step | None:  # fmt: skip
    known = None if generation is None else generation.steps.get(layer)
    if known is not None and known.holds(described, dtype):
        return known.step
    if described.key is None or any(described.rates):
        return None
    weights = described.weights(layer)
    tensors = [each for each in weights.values() if each is not None]
    block, owner = described.key.value
    if not _splits(block):
        return None
    cross = next((each for each in block.attentions if each.cross), None)
    if generation is None or described.locations is None or not _stay_in_place(layer, tensors):
        if dtype is not None and any(each.dtype != dtype for each in tensors):
            return None  # autocast keeps the casts that `F.linear` makes, and not a plan's
        return _step(_halves(block, owner), weights, cross)

    check_weights(owner, weights, x)
    first, copies = stack_projections(Block(block.sublayers[:1]), weights)
    halves = _halves(Block((*first.sublayers, *block.sublayers[1:])), owner)
    if dtype is not None:
        copies |= {name: autocast(copies[name]) for name in halves.cast_names}
    step = _step(halves, copies, cross)
    generation.steps[layer] = _Prepared(step, described, dtype)
    return step


def _stay_in_place(layer: nn.Module, tensors: list[Tensor]) -> bool:
    """Copies would undo what sharding or offloading saves. An inference tensor has no version."""
    state = vars(layer)
    if is_sharded(layer) or "_is_fsdp_managed_module" in state or "_is_replica" in state:
        return False
    if "forward" in state and getattr(state.get("_hf_hook"), "offload", True):
        return False
    return all(type(each) is nn.Parameter and not each.is_inference() for each in tensors)


def _splits(block: Block) -> bool:
    """Whether it starts with self-attention, and has at most a cross-attention besides."""
    attentions = block.attentions
    return (
        [each.cross for each in attentions] in ([False], [False, True])
        and block.sublayers[0].body is attentions[0]
        and all(each.batch_first and not each.extra_keys for each in attentions)
    )


def _without_memory(block: Block) -> Block:
    """The cache has what cross-attention makes of it."""
    return Block(
        tuple(
            each._replace(body=each.body._replace(projections=each.body.projections[:1]))
            if isinstance(each.body, Attention) and each.body.cross
            else each
            for each in block.sublayers
        )
    )


def _step(halves: _Halves, weights: Weights, cross: Attention | None) -> _Step:
    first, rest = (
        {name: _guarded_as_weight(weights[name]) for name in names}
        for names in (halves.first_names, halves.names)
    )
    return _Step(halves, first, rest, cross)


def _guarded_as_weight(tensor: Tensor | None) -> Tensor | None:
    """A plan checks all its parameters in one call, and other tensors one by one."""
    return nn.Parameter(tensor, requires_grad=False) if type(tensor) is Tensor else tensor


@lru_cache(maxsize=1024)
def _halves(block: Block, owner: str) -> _Halves:
    block = _without_memory(block)
    first, *others = block.sublayers
    body: Any = first.body
    before, after = (first.norm, None) if first.norm_first else (None, first.norm)
    attends = body._replace(projections=(), query_norm=None, key_norm=None)
    rest = Block((first._replace(norm=after, body=attends), *others))
    first_names = weight_names((before, body.projections, body.query_norm, body.key_norm))
    keys = Fixed((rest, owner)), Fixed(((before, body), owner))
    return _Halves(*keys, weight_names(rest), first_names, cast_names(block))


def _subject(key: Fixed, *_: Any) -> str:
    return key.value[1]


@planned("layer", _subject)
def _before_update(
    key: Fixed, weights: Weights, x: Tensor, rotary: Tables | None
) -> tuple[Tensor, Tensor, Tensor]:
    (norm, attention), owner = key.value
    check_weights(owner, weights, x)
    x = x if norm is None else normalize(norm, weights, None, Stream(x))
    return project_heads(attention, weights, None, x, None, rotary)


@planned("layer", _subject)
def _after_update(
    key: Fixed, weights: Weights, x: Tensor, query: Tensor, own: Keys, cross: Keys | None
) -> Tensor:
    block, owner = key.value
    check_weights(owner, weights, x)
    batch = _UNMASKED._replace(cache=_Updated(query, own, cross))
    return total(run_block(block, weights, None, Stream(x), batch))


class _Updated(NamedTuple):
    """A `Batch.cache` that has this step's keys already."""

    query: Tensor
    own: Keys
    cross: Any

    def attend(
        self, attention: Attention, weights: Weights, layer: nn.Module | None, x: Tensor,
        batch: Batch,
    ) -> Tensor:  # fmt: skip
        query, (keys, values, masks) = self.query, self.own
        if attention.cross:
            query = project_heads(attention, weights, layer, x, None, None)[0]
            keys, values, masks = self.cross
        return stacked_attention(
            query, keys, values, scale=attention.scale, softcap=attention.softcap, **masks
        )
