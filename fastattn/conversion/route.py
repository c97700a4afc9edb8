"""What a stack has worked out for one call of its layers, which it hands them as a keyword."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastattn.blocks.batch import Batch
from fastattn.blocks.graphs.graph import LayerCall
from fastattn.blocks.packing import pack
from fastattn.blocks.stack import Driver
from fastattn.blocks.stream import Stream, total
from fastattn.checks.layers import Masks
from fastattn.integrations.transformers.fully_masked import (
    averaging,
    with_cross_bias,
    with_position_bias,
)
from fastattn.recognize.forms import Arguments, Form, Shaped
from fastattn.recognize.outline import Meaning
from fastattn.recognize.reading import Reading, Sides, limited, returned
from fastattn.recognize.stacks import Loop, Step
from fastattn.recognize.watch import Found

# Over skipped padding. Sums hardly notice it, and unlike zeros it can be divided by its norm. Its
# signs alternate, or a LayerNorm would make zeros of it. Float16 just holds its square.
FILL = 2.0**-12


class Route(Driver):
    """With a `chain`, nothing looks at what passes between the layers. They then hand on the route
    itself, whose stream stays packed, or if they are checkpointed, a packed tensor. Otherwise each
    takes and returns a padded tensor."""

    def __init__(
        self, loop: Loop, layers: list[Any], found: tuple[Found, ...], is_chain: bool,
        paddings: dict[str | None, Tensor | None], is_fixed: bool, is_checkpointed: bool,
    ) -> None:  # fmt: skip
        super().__init__()
        self.steps, self.layers, self.found = loop.steps, layers, found
        self.drops = loop.drops
        self.chain = found if is_chain else ()
        self.is_checkpointed = is_checkpointed
        self.paddings, self.is_fixed = paddings, is_fixed
        self.packed: Batch | None = None  # the sequences, if the stack packs
        self.replaying: Any = None  # the stack, if its chain may run as a graph
        self._calls: list[LayerCall] = []
        self._done = 0
        self._shape: tuple[int, ...] = ()
        self._batches: dict[int, tuple[Batch, tuple]] = {}
        self._memory: Tensor | None = None

    def run_next(self, layer: Any, arguments: Arguments) -> Any:
        if self.is_checkpointed:
            return self._run_checkpointed(layer, arguments)
        step, found = self.steps[self._done], self.chain[self._done]
        reading = found.reading
        if self._done == 0:
            self._shape = arguments[reading.hidden].shape[:2]
            self.enter(arguments[reading.hidden])
        self._done += 1
        if step.like not in self._batches:
            self._batches[step.like] = self._batch(layer, step, reading, arguments, self._shape)
        batch, rest = self._batches[step.like]
        followed = self._done < len(self.chain)
        if self.replaying is None:
            self._run(layer, found, batch, followed)
        else:  # each call's arguments make its batch, so the last call runs them all
            self._calls.append(LayerCall(layer, found.ready(layer), batch, reading.limit))
            if not followed:
                self._run_all()
        return returned(reading, self if followed else self._leave(), rest)

    def _run_all(self) -> None:
        if not self.replay(self.replaying, self._calls):
            for call, found in zip(self._calls, self.chain, strict=True):
                self._run(call.layer, found, call.batch, call is not self._calls[-1])

    def _run_checkpointed(self, layer: Any, arguments: Arguments) -> Any:
        """Backward calls this again, in any order. It has to run the same operators then, and all
        that has a gradient has to come from the arguments."""
        index = self.layers.index(layer)
        step, found = self.steps[index], self.chain[index]
        reading, x = found.reading, arguments[found.reading.hidden]
        self.stream = Stream(x)
        if index == 0:
            self._shape = x.shape[:2]
            self.enter(x)
        if index != step.like and step.like in self._batches:
            batch, rest = self._batches[step.like]
        else:
            batch, rest = self._batch(layer, step, reading, arguments, self._shape)
            are_constant = all(not each.requires_grad for each in batch.rotary or ())
            if reading.side_inputs is not None and are_constant:
                if batch.memory is batch.bias is batch.cross_bias is None:
                    self._batches[index] = batch, rest
        self._run(layer, found, batch)
        return returned(reading, self._leave(unpacks=index == len(self.chain) - 1), rest)

    def run_apart(self, layer: Any, found: Found, arguments: Arguments) -> Any:
        """All that has a gradient comes from the arguments, as FSDP expects."""
        reading, x = found.reading, arguments[found.reading.hidden]
        self.enter(x)
        batch, rest = self._batch(layer, self._step(layer), reading, arguments, x.shape[:2])
        self._run(layer, found, batch)
        return returned(reading, self._leave(), rest)

    def question(self, layer: Any, form: Form) -> tuple[Form, Any]:
        """The call's form as it would be with transformers' masks, and the layer's window."""
        step = self._step(layer)
        reading = self.found[self.steps.index(step)].reading
        known = dict(step.form.arguments)
        unmade = reading.own.argument, reading.cross.argument
        specs = []
        for name, spec in form.arguments:
            usual = known.get(name)
            is_side = type(usual) is Shaped and (usual.is_zero or name == reading.bias_source)
            specs.append((name, usual if is_side or name in unmade else spec))
        return form._replace(arguments=tuple(specs)), step.own.window

    def with_masks(self, layer: Any, arguments: Arguments) -> Arguments:
        """For a layer that has to be called after all, as when FSDP changes its dtype."""
        step = self._step(layer)
        reading = self.found[self.steps.index(step)].reading
        x = arguments[reading.hidden]
        if self.queries is not None and (reading.bias_source or self.queries.mask is None):
            raise RuntimeError(f"{step.path} changed while its packed stack was running")
        for masking, meaning in ((reading.own, step.own), (reading.cross, step.cross)):
            if masking.argument is not None and meaning is not None:
                keys = x if masking is reading.own else arguments[str(reading.memory)]
                seen = _dense(meaning, self.paddings[meaning.argument], x, keys)
                lowest = x.new_full((), torch.finfo(x.dtype).min)
                mask = seen if masking.kind == "keeps" else torch.where(seen, 0.0, lowest)
                arguments = arguments | {masking.argument: mask}
        return arguments

    def _step(self, layer: Any) -> Step:
        """Where all are alike, a compiled layer needn't know which it is."""
        if self.steps[-1].like == 0 and all(step.like == 0 for step in self.steps):
            return self.steps[0]
        return next(s for s, each in zip(self.steps, self.layers, strict=True) if each is layer)

    def _run(self, layer: Any, found: Found, batch: Batch, followed: bool = False) -> None:
        self.run(layer, found.ready(layer), batch, type(layer).__name__, followed)
        self.stream = limited(found.reading, self.stream)

    def _leave(self, unpacks: bool = True) -> Tensor:
        """A checkpoint keeps the route for backward, so that must keep no hidden states."""
        skips = unpacks and self.queries is not None and self.queries.rows is not None
        fill = fill_like(self.stream.residual) if skips else None
        output = self.leave(fill) if unpacks else total(self.stream)
        self.stream = None  # type: ignore[assignment]
        return output

    def _batch(
        self, layer: Any, step: Step, reading: Reading, arguments: Arguments,
        shape: tuple[int, ...],
    ) -> tuple[Batch, tuple]:  # fmt: skip
        """With what the layer returns beside its hidden states."""
        (count, length), queries, x = shape, self.queries, self.stream.residual
        if queries is not None and reading.bias_source == "distances":
            length = min(queries.longest, x.shape[0])
        sides = Sides(*reading.sides(layer, arguments, x.device, count, length))
        bias, tables = sides.bias, sides.rotary
        if reading.bias_source == "distances":
            bias = _with_wide_rows(bias)
        rest = tuple([bias if kind == "bias" else None for kind in reading.returns])
        memory = None if reading.memory is None else self._packed(arguments[reading.memory])
        if self.packed is None:
            own, cross = (
                self._masks(step.own, reading, length),
                self._masks(step.cross, reading, length),
            )
            batch = Batch(own, cross, memory, is_fixed=self.is_fixed)
            batch = with_cross_bias(batch, sides.cross_bias)
            mask = dict(step.form.arguments).get(reading.own.argument or "")
            batch = with_position_bias(batch, bias, getattr(mask, "dtype", None) == torch.bool)
            return batch._replace(rotary=tables), rest
        if tables is not None and queries is not None:
            cos, sin = (pack(each.expand(count, -1, -1), queries) for each in tables)
            tables = cos, sin
        return self.packed._replace(memory=memory, bias=bias, rotary=tables), rest

    def _packed(self, memory: Tensor) -> Tensor:
        if not self.chain or self.is_checkpointed:
            return self.pack_memory(memory)
        if self._memory is None:
            self._memory = self.pack_memory(memory)
        return self._memory

    def _masks(self, meaning: Meaning | None, reading: Reading, length: int) -> Masks:
        if meaning is None:
            return Masks(None, None, False)
        masks = Masks(None, self.paddings[meaning.argument], meaning.causal)
        return averaging(masks, length) if averages(reading) else masks


def averages(reading: Reading) -> bool:
    """Whether a query that sees no key averages the values. See `fully_masked`."""
    return reading.own.averages or reading.own.kind == "adds"


def fill_like(like: Tensor) -> Tensor:
    fill = like.new_full(like.shape[-1:], FILL)
    fill[::2] = -FILL
    return fill


def _with_wide_rows(bias: Any) -> Tensor:
    """Its keys are adjacent and its rows padded, so one compiled kernel reads any as vectors."""
    keys = bias.shape[-1]
    if torch.compiler.is_compiling() or keys % 8 == 0:
        return bias.contiguous()
    return F.pad(bias, (0, -keys % 8)).contiguous()[..., :keys]


def _dense(meaning: Meaning, padding: Tensor | None, x: Tensor, keys: Tensor) -> Tensor:
    seen = x.new_ones((x.shape[0], 1, x.shape[1], keys.shape[1]), dtype=torch.bool)
    seen = seen.tril() if meaning.causal else seen
    if meaning.window is not None:
        seen = seen.triu(-meaning.window[0]).tril(meaning.window[1])  # type: ignore[operator, arg-type]
    return seen if padding is None else seen & ~padding[:, None, None]
