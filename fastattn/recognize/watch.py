"""Where a module asks what it computes. The answer is made again once anything has changed."""

import weakref
from collections.abc import Callable, Iterable
from operator import attrgetter, getitem
from threading import Lock
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastattn.blocks.block import Attention, Block, rates_of, with_rates
from fastattn.blocks.guards import Snapshot, why_hooked_globally
from fastattn.blocks.layer import Described
from fastattn.blocks.weights import attribute, locations
from fastattn.internals import constant_for_dynamo, layout_guard
from fastattn.recognize.forms import Form, flattened, unflattened
from fastattn.recognize.guards import (
    Entry,
    Facts,
    Structure,
    modules_of,
    structure_of,
    watch_attributes,
)
from fastattn.recognize.layers import read_layer
from fastattn.recognize.reading import Reading
from fastattn.recognize.stacks import Loop, read_stack
from fastattn.recognize.state import Held
from fastattn.recognize.trace import in_isolation
from fastattn.reference.attention import Window

WATCH = "_fastattn_watch"  # the attribute under which a module keeps its own
MOST_READINGS = 64  # of one module. One that changes with every call has to keep its code.
MOST_STRUCTURES = 1024
_STATES = 3  # that a module is remembered in: training, eval, and FSDP's between calls
_SHAPE_AND_DTYPE = attrgetter("shape", "dtype")

Checked = set[Facts | Held]  # what was found to hold just now, for a layer like this one

_entries: dict[tuple, dict[tuple, list[Entry]]] = {}  # by structure, and then by question
_questions: dict[str, tuple] = {}
_lock = Lock()


class Found(NamedTuple):
    """A layer's reading, with the rates and the window that it has now."""

    reading: Reading
    recorded: tuple[str, ...]  # the outputs that transformers can record inside it
    described: Any  # in eager code

    def ready(self, layer: nn.Module) -> Described:
        """A compiler follows the weights from the module, and a replica has its own."""
        if torch.compiler.is_compiling() or "_is_replica" in layer.__dict__:
            return Described(layer, self.reading.block)
        return self.described


class State:
    """A module as it was at one time."""

    def __init__(self, module: nn.Module, ends: dict[str, nn.Module], before: Any) -> None:
        self.ends = ends
        # The snapshot comes first, in case a thread changes the module.
        self.snapshot = (
            before and before.is_same_within(set()) and before.snapshot.with_new_floats(module)
        )
        if self.snapshot:  # as on a dropout schedule
            self.within, self.slots, self.shapes = before.within, before.slots, before.shapes
            loose = {name: _attribute(module, name) for name in before.structure.loose}
            self.structure: Structure = before.structure._replace(loose=loose)
            self.entries = before.entries
        else:
            self.snapshot = Snapshot(module, {}, ends.values())
            modules = modules_of(module, ends.values()).values()
            tables = [t for m in modules for t in (m._parameters, m._buffers, vars(m))]
            slots = [(t, key) for t in tables for key, x in t.items() if isinstance(x, Tensor)]
            self.within, self.slots = watch_attributes(modules), list(zip(*slots, strict=True))
            self.shapes = list(map(_SHAPE_AND_DTYPE, self.tensors()))
            self.structure = structure_of(module, ends.values())
            with _lock:
                self.entries = _entries.setdefault(self.structure.key, {})
                if len(_entries) > MOST_STRUCTURES:
                    del _entries[next(iter(_entries))]
        self.answers: dict[tuple, tuple[Entry, Any]] = {}
        self._are_as_before: Callable[..., bool] = _no

    def tensors(self) -> Iterable[Tensor]:
        return map(getitem, *self.slots) if self.slots else ()

    def holds(self, module: nn.Module, held: Checked) -> bool:
        return self.snapshot.holds(module) and self.is_same_within(held)

    def is_same_within(self, held: Checked) -> bool:
        """An edit through `.data`, as by `half()` or by pruning, leaves the tensor itself."""
        try:
            tensors = list(self.tensors())
            if not self._are_as_before(*tensors):  # which is quick, but asks for more than shapes
                if list(map(_SHAPE_AND_DTYPE, tensors)) != self.shapes:
                    return False
                self._are_as_before = layout_guard(*tensors) if _are_plain(tensors) else _no
        except (AttributeError, KeyError):  # one is None now, or gone
            return False
        return _holds(self.within, held)


def _no(*_: Any) -> bool:
    return False


def _are_plain(tensors: list[Tensor]) -> bool:
    return len(set(map(id, tensors))) == len(tensors) and all(
        type(x) is nn.Parameter and x.layout is torch.strided and not x.is_nested for x in tensors
    )


def _holds(facts: Facts | Held, held: Checked) -> bool:
    if facts not in held:
        if not facts.hold():
            return False
        held.add(facts)
    return True


def _attribute(module: nn.Module, name: str) -> Any:
    path, _, key = name.rpartition(".")
    return vars(module.get_submodule(path))[key]


class Watch:
    """Of a layer. It holds no tensor, and a copy or a pickle of its module starts afresh."""

    def __init__(self, module: nn.Module) -> None:
        self.module = weakref.ref(module)
        self.states: list[State] = []
        self.readings = 0
        # Dynamo doesn't trace through a proxy. It reads the attribute again before each call.
        self.proxy = weakref.proxy(self)

    def __reduce__(self) -> tuple:
        return tuple, ()

    def ask(self, form: Form, window: Window | None = None, held: Checked | None = None) -> Any:
        """A `Found`, or why the module keeps its own code in such a call."""
        if torch.compiler.is_dynamo_compiling():
            return getattr(self.proxy, _name_of(flattened((form, window))))
        return self._answer(form, window, torch.compiler.is_compiling(), held)

    def latest(self) -> Reading | str | None:
        """The answer to the last new question, if the module hasn't changed since."""
        module: Any = self.module()
        for entry, answer in reversed(self._state(module, set()).answers.values()):
            if entry.facts.hold() and "stand-in inputs" not in str(entry.answer):
                return answer if isinstance(answer, str) else answer.reading
        return None

    def state(self) -> "State":
        """The module as it was when it last asked."""
        return self.states[0]

    def __getattr__(self, name: str) -> Any:
        if name not in _questions:
            raise AttributeError(name)
        return self._answer(_questions[name][0], _questions[name][1], True)

    def _answer(
        self, form: Form, window: Window | None, is_compiled: bool, held: Checked | None = None
    ) -> Any:
        module = self.module()
        assert module is not None
        held = set() if held is None else held
        state = self._state(module, held)
        known = state.answers.get((form, window, is_compiled))
        if known and _holds(known[0].facts, held):
            if answer := self._renewed(state, *known):
                return answer
        if reason := why_hooked_globally():
            return reason
        entries = state.entries.setdefault((type(self), form, is_compiled), [])
        entries[:] = [each for each in entries[-MOST_READINGS:] if each.facts.hold()]
        for entry in entries:
            if entry.suits(state.structure.loose) and self._is_current(state, entry):
                break
        else:
            if self.readings == MOST_READINGS:
                return f"it has changed, or its calls have, {MOST_READINGS} times"
            self.readings += 1
            entries.append(entry := in_isolation(lambda: self._read(module, form, state)))
        answer = self._made(module, state, entry, window)
        state.answers[form, window, is_compiled] = entry, answer
        return self._renewed(state, entry, answer)

    def _state(self, module: nn.Module, held: Checked) -> State:
        states = self.states
        for state in states:
            if state.holds(module, held):
                if state is not states[0]:
                    self.states = [state, *(other for other in states if other is not state)]
                return state
        state = State(module, self._ends(module), states[0] if states else None)
        is_rate = bool(states) and state.shapes is states[0].shapes
        self.states = [state, *states[is_rate : _STATES - 1 + is_rate]]
        return state

    def _ends(self, module: nn.Module) -> dict[str, nn.Module]:
        return {}

    def _read(self, module: nn.Module, form: Form, state: State) -> Entry:
        return read_layer(module, form, state.structure)

    def _is_current(self, state: State, entry: Entry) -> bool:
        return True

    def _renewed(self, state: State, entry: Entry, answer: Any) -> Any:
        return answer

    def _made(self, module: nn.Module, state: State, entry: Entry, window: Window | None) -> Any:
        if isinstance(entry.answer, str):
            return entry.answer
        block, loose = entry.answer.block, state.structure.loose
        rates = zip(entry.rates, rates_of(block), strict=True)
        block = with_rates(block, (float(loose[name]) if name else rate for name, rate in rates))
        described = Described(module, block if window is None else _windowed(block, window))
        described.locations = locations(module, described.names)
        places = (attribute(module, p) if type(p) is str else p for p in entry.answer.places)
        reading = entry.answer._replace(block=described.part, places=tuple(places))
        return Found(reading, tuple(state.structure.recorded), described)


class StackWatch(Watch):
    """Its answer is a `Loop`, beside the `Found` of each step."""

    def _ends(self, module: nn.Module) -> dict[str, nn.Module]:
        return layers_in(module)

    def _read(self, module: nn.Module, form: Form, state: State) -> Entry:
        return read_stack(module, form, state.structure, state.ends, reading_of)

    def _is_current(self, state: State, entry: Entry) -> bool:
        return all(
            path in state.ends and _is_same(reading_of(state.ends[path], form), answer)
            for path, form, answer in entry.asked
        )

    def _made(self, module: nn.Module, state: State, entry: Entry, window: Window | None) -> Any:
        return entry.answer

    def _renewed(self, state: State, entry: Entry, answer: Any) -> Any:
        if not isinstance(answer, Loop):
            return answer if self._is_current(state, entry) else None
        found: list[Found] = []
        held: Checked = set()
        for step, (_, _, reading) in zip(answer.steps, entry.asked, strict=True):
            each = vars(state.ends[step.path]).get(WATCH)
            each = each and each._answer(step.form, step.own.window, False, held)
            if type(each) is not Found or not each.reading.is_called_like(reading):
                return None
            found.append(each)
        return answer, tuple(found)


def layers_in(module: nn.Module) -> dict[str, nn.Module]:
    return {path: m for path, m in module.named_modules() if type(vars(m).get(WATCH)) is Watch}


def reading_of(layer: nn.Module, form: Form) -> Reading | str:
    if WATCH not in vars(layer):
        return "it is not converted"
    found = vars(layer)[WATCH]._answer(form, None, False)
    return found if isinstance(found, str) else found.reading


def _is_same(a: Reading | str, b: Reading | str) -> bool:
    """To a stack, which doesn't look into the block."""
    return a == b if isinstance(a, str) or isinstance(b, str) else a.is_called_like(b)


def _windowed(block: Block, window: Window) -> Block:
    return Block(
        tuple(
            each._replace(body=each.body._replace(window=window))
            if isinstance(each.body, Attention) and not each.body.cross
            else each
            for each in block.sublayers
        )
    )


@constant_for_dynamo
def _name_of(flat: tuple) -> str:
    question = unflattened(flat)
    with _lock:
        name = next((name for name, each in _questions.items() if each == question), None)
        _questions[name := name or f"question{len(_questions)}"] = question
    return name
