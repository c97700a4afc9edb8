"""A module beside its description, which is made again only when something in it has changed."""

from collections.abc import Callable
from functools import lru_cache
from itertools import repeat
from operator import getitem
from typing import Any, Generic, TypeVar

import torch
from torch import nn

from fastattn.backend import listeners, reaches_kernels
from fastattn.blocks.batch import Batch
from fastattn.blocks.block import (
    Attention,
    Block,
    Opaque,
    Weights,
    opaque_parts,
    rates_of,
    weight_names,
    with_rates,
)
from fastattn.blocks.guards import ReplicaSnapshot, Snapshot
from fastattn.blocks.precision import cast_ahead, with_rounded_copy
from fastattn.blocks.runner import run_block
from fastattn.blocks.stacking import stack_projections
from fastattn.blocks.stages import Calls, stages
from fastattn.blocks.stream import Stream
from fastattn.blocks.weights import Locations, check_weights, fetch, locations
from fastattn.plans.inputs import Fixed
from fastattn.plans.plan import note_op_by_op, planned
from fastattn.plans.tensors import TracedTensor

Part = TypeVar("Part", bound=Block | Attention | Opaque)

MEMO = "_fastattn_memo"  # the attribute under which a module keeps its `Described`


class Described(Generic[Part]):
    """It refers to no tensor and not to the module, so it keeps neither alive."""

    def __init__(self, module: nn.Module, part: Part) -> None:
        self.part: Part = part
        self.names = weight_names(part)
        self.opaque = opaque_parts(part)
        self.locations: Locations | None = None
        self.snapshot: Snapshot | None = None
        # What a plan is for. Equal layers get the same object, and so share their programs. The
        # dropout rates are the plan's arguments, since they may follow a schedule.
        self.key: Fixed | None = None
        self.rates: tuple[float, ...] = ()
        if not self.opaque and not torch.compiler.is_compiling():
            self.rates = rates_of(part)
            self.key = _key(with_rates(part, repeat(0.0)), type(module).__name__)
        self._stages: dict[str, list[Described[Block] | Calls]] = {}

    def stages(self, module: nn.Module, name: str) -> "list[Described[Block] | Calls]":
        """Of a block, whose layer has this `name`."""
        if name not in self._stages and isinstance(self.part, Block):
            self._stages[name] = [
                each if isinstance(each, Calls) else Described(module, each)
                for each in stages(self.part.named(name))
            ]
        return self._stages[name]

    def __reduce__(self) -> tuple:
        return tuple, ()  # a copy of the module, or a pickle, starts afresh

    def weights(self, module: nn.Module) -> Weights:
        if self.locations is None:
            return fetch(module, self.names)
        return dict(zip(self.names, map(getitem, *self.locations), strict=False))


def described(
    module: nn.Module, describe: Callable[[Any], Part], remember: bool = True
) -> Described[Part]:
    """Don't `remember` a user's subclass: a snapshot sees nothing that happens to a class."""
    if not remember or torch.compiler.is_compiling():
        return Described(module, describe(module))
    if "_is_replica" in module.__dict__:
        return _described_replica(module, describe)
    memo = module.__dict__.get(MEMO)
    if memo and memo.snapshot.holds(module):
        return memo
    # The snapshot comes first, in case a thread changes the module.
    updated = memo and memo.snapshot.with_new_floats(module)
    snapshot = updated or Snapshot(module, beside={MEMO: Described})
    memo = Described(module, describe(module))
    memo.snapshot, memo.locations = snapshot, locations(module, memo.names)
    module.__dict__[MEMO] = memo
    return memo


def drop_description(module: nn.Module) -> None:
    """Drop the module's description, and its replicas'."""
    vars(module).pop(MEMO, None)
    vars(module._state_dict_hooks).pop(MEMO, None)


def _described_replica(replica: nn.Module, describe: Callable[[Any], Part]) -> Described[Part]:
    """A replica lasts one step, and has no link to its original. They do share their tables of
    hooks, so one of those keeps the description for all."""
    shared = vars(replica._state_dict_hooks)
    memo = shared.get(MEMO)
    if not (memo and memo.snapshot.holds(replica)):
        snapshot = ReplicaSnapshot(replica)
        memo = Described(replica, describe(replica))
        memo.snapshot, shared[MEMO] = snapshot, memo
    return memo


def run_layer(
    layer: nn.Module, described: Described[Block], stream: Stream, batch: Batch, name: str = "",
    followed: bool = False, weights: Weights | None = None,
) -> Stream:  # fmt: skip
    """As one plan where that can be, and with opaque parts in `stages`.

    `name` is the layer's in its stack, and `followed` says that the stream goes on to another.
    `weights` take the place of its own.
    """
    weights = weights or described.weights(layer)
    if described.key is not None and (batch.cache is None or isinstance(batch.cache, tuple)):
        return _planned_block(described.key, described.rates, weights, stream, batch, followed)
    if batch.cache is not None or torch.compiler.is_compiling() or not reaches_kernels(stream[0]):
        block = described.part.named(name) if described.opaque else described.part
        return _op_by_op(layer, block, weights, stream, batch)
    steps = described.stages(layer, name)
    for stage in steps:
        if isinstance(stage, Calls):
            stream, results = stage.run(layer, stream, batch)
            weights |= results
            continue
        own, given = {each: weights[each] for each in stage.names}, batch
        if stage.key is None:
            stream = _op_by_op(layer, stage.part, own, stream, batch)
            continue
        if batch.memory is not None and not any(each.cross for each in stage.part.attentions):
            stream, given = stream._replace(memory=None), batch._replace(memory=None)
        is_followed = followed and stage is steps[-1]
        stream = _planned_block(stage.key, stage.rates, own, stream, given, is_followed)
    return stream


def _op_by_op(
    layer: nn.Module, block: Block, weights: Weights, stream: Stream, batch: Batch
) -> Stream:
    check_weights(type(layer).__name__, weights, stream.residual)
    if reaches_kernels(stream.residual):
        if batch.cache is None:
            block, weights = stack_projections(block, weights)
        if not torch.compiler.is_compiling() and listeners:
            note_op_by_op(type(layer).__name__, _why_unplanned(opaque_parts(block)))
    return run_block(block, weights, layer, stream, batch)


def _why_unplanned(opaque: list[Opaque]) -> str:
    if not opaque:
        return "it reads and fills a cache"
    return f"its {opaque[0].module} is not fused: {opaque[0].reason}"


def subject(key: Fixed, rates: tuple, weights: Weights, inputs: tuple, *_: Any) -> str | None:
    """What `explain()` calls a module that has no plan, if its first input takes the kernels."""
    return key.value[1] if reaches_kernels(inputs[0]) else None


@planned("layer", subject)
def _planned_block(
    key: Fixed, rates: tuple, weights: Weights, stream: Stream, batch: Batch, followed: bool
) -> Stream:
    block, owner = with_rates(key.value[0], rates), key.value[1]
    check_weights(owner, weights, stream.residual)
    if (
        reaches_kernels(stream.residual) and batch.cache is None
    ):  # elsewhere the copy costs more than two launches
        block, weights = stack_projections(block, weights)
    if not isinstance(stream.residual, TracedTensor):
        return run_block(block, weights, None, stream, batch)
    memory: Any = batch.memory
    if stream.memory is not None:
        memory.trace.shortcuts.know_rounded(memory, stream.memory)
    weights, batch = cast_ahead(block, weights, batch)
    stream = run_block(block, weights, None, stream, batch)
    if followed and batch.memory is not None and batch.memory is not memory:
        stream = stream._replace(memory=batch.memory.detach())
    return with_rounded_copy(stream) if followed else stream


@lru_cache(maxsize=1024)
def _key(part: Block | Attention | Opaque, owner: str) -> Fixed:
    return Fixed((part, owner))
