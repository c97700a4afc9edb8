"""Reads one layer for one form of call: trace, cut, verify, and note what that depended on."""

from collections import Counter
from itertools import count, islice
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from fastattn.blocks.block import rates_of, with_rates
from fastattn.internals import version_of
from fastattn.recognize.assemble import assemble
from fastattn.recognize.forms import Form, cache_of
from fastattn.recognize.graph import CASTS, MOVES, Node, Refusal, leaves, mapped
from fastattn.recognize.guards import (
    INDEX,
    RATE,
    Entry,
    Facts,
    Structure,
    attributes,
    facts_of,
    modules_of,
    watch_attributes,
)
from fastattn.recognize.inputs import Case, make_arguments, sizes_for
from fastattn.recognize.pieces import Pieces
from fastattn.recognize.reading import Reading
from fastattn.recognize.symbols import Rate, Touched, Unread
from fastattn.recognize.trace import LayerRecorder, dropout_arguments
from fastattn.recognize.verify import verify

_SIDE_EFFECT = "it changes something outside the layer"


class Trace(NamedTuple):
    recorder: LayerRecorder
    output: Any  # with nodes in place of tensors
    proxies: dict[str, Any]


def read_layer(layer: nn.Module, form: Form, structure: Structure) -> Entry:
    answer: Reading | str
    reader, state = _Reader(layer, form, structure), np.random.get_state()
    try:
        answer, rates, free = reader.read()
    except Refusal as refusal:
        answer, rates, free = reader.explain(refusal), (), ()
    facts = reader.facts()
    if facts.draws:
        np.random.set_state(state)
        answer = "it draws from NumPy's generator"
    elif facts.unwatched is not None:
        answer = f"it reads a {facts.unwatched}, which can't be watched"
    if answer == _SIDE_EFFECT:  # or each call would have it read again
        facts = facts_of((), layer.modules())
    fixed = {name: x for name, x in structure.loose.items() if name not in (*free, *reader.indices)}
    return Entry(answer, facts, fixed, rates, free)


class _Reader:
    def __init__(self, layer: nn.Module, form: Form, structure: Structure) -> None:
        self.layer, self.form, self.loose = layer, form, structure.loose
        self.called = dict(structure.called)
        self.indices = {name for name in self.loose if name.endswith(INDEX)}
        self.executed: set[Any] = set()
        self.primes = _primes(layer, form)
        self.first: Refusal | None = None

    def read(self) -> tuple[Reading, tuple[str | None, ...], tuple[str, ...]]:
        """With its `Entry`'s rates and free values."""
        trace, reading = self._understand()
        calls = [node for node in trace.recorder.nodes if node.op == "call" and node.flows]
        widths = {node.name: (node.parents[0].shape[-1], node.shape[-1]) for node in calls}
        before, traces = self.facts(), [trace]
        for case in (cases := [Case()]):
            if case != Case():
                traces.append(self._trace(case))
                _check_within(traces[-1].recorder, trace.recorder)
                verify(self.layer, self.form, case, reading, widths, {})
            cases += [each for each in _others(case, traces[-1].recorder) if each not in cases]
        used = {name for each in traces for name, x in each.proxies.items() if _is_used(x)}
        given = rates_of(reading.block)
        rates = tuple(x.name if type(x) is Rate and x.name not in used else None for x in given)
        block = with_rates(reading.block, map(float, given))
        idle = [n for n, x in trace.proxies.items() if type(x) is Rate and RATE.search(n)]
        free = {*filter(None, rates), *idle} - used
        try:  # a rate may have gone where we can't see, as into `math.sqrt`
            others = {name: self.loose[name] / 2 for name in free}
            verify(self.layer, self.form, Case(), reading, widths, others)
        except Refusal:
            verify(self.layer, self.form, Case(), reading, widths, {})
            free, rates = set(), (None,) * len(rates)
        if not before.hold():
            raise Refusal(_SIDE_EFFECT)
        return reading._replace(block=block), rates, tuple(free)

    def _understand(self) -> tuple[Trace, Reading]:
        """A submodule that maps a tensor to a tensor can be called, if it isn't understood."""
        while True:
            try:
                trace = self._trace(Case())
                return trace, self._cut(trace)
            except Refusal as refusal:
                if isinstance(refusal, Touched) and refusal.name in self.indices:
                    self.indices.remove(refusal.name)
                    continue
                scopes = [each for each in refusal.scope or () if each.path not in self.called]
                if not (paths := [each.path for each in scopes if each.is_unary]):
                    raise
                self.first = self.first or refusal
                self.called[paths[-1]] = refusal.reason or self.explain(refusal)

    def _cut(self, trace: Trace) -> Reading:
        try:
            return assemble(Pieces(trace.recorder, self.layer, self.called), trace.output)
        except (IndexError, RuntimeError) as error:  # from its operators, run on a probe
            raise Refusal("it moves its tensors in a way that we can't follow") from error

    def explain(self, refusal: Refusal) -> str:
        """With the first cause, if calling that part only led to another refusal."""
        refusal = self.first if self.first and refusal.scope is None else refusal
        for scope in refusal.scope or ():
            if scope.path in self.called and not refusal.reason:
                refusal.reason = self.called[scope.path]
        return str(refusal)

    def _trace(self, case: Case) -> Trace:
        sizes = sizes_for(self.form, case, self.primes)
        recorder = LayerRecorder(self.layer, self.form, sizes, self.called, case.overflows)
        copy, proxies, given = recorder.copy, {}, []

        def note(tensor: Tensor, path: tuple, spec: Any) -> Tensor:
            flows = path[0] == self.form.arguments[0][0]
            op = "zeros" if getattr(spec, "is_zero", False) else "argument"
            given.append((tensor, version_of(tensor)))
            return recorder.add(Node(op, name=path, flows=flows), tensor)

        def mark(kind: str, index: Any, run: Any, args: tuple) -> Any:
            name = vars(index)["name"] if type(index) is Unread else index
            node = Node(kind, None, mapped(recorder.node_of, args), name=name)
            with recorder.paused():
                result = recorder.add(node, run(*args))
            recorder.cached |= set(recorder.nodes[-2:]) if kind == "cache" else set()
            return result

        arguments = make_arguments(self.form, case, sizes, copy, note, mark, sizes["past"])
        given += [(weight, version_of(weight)) for weight in copy.weights.values()]
        for name, value in self.loose.items():
            path, _, key = name.rpartition(".")
            if name in self.indices or (isinstance(value, float) and 0 < value < 1):
                proxies[name] = Unread(name) if name in self.indices else Rate(value, name)
                vars(copy.module.get_submodule(path))[key] = proxies[name]
        ends = [copy.module.get_submodule(path) for path in self.called]
        modules = list(modules_of(copy.module, ends).values())
        before, within = list(map(_tables, modules)), watch_attributes(modules)
        try:
            output = mapped(recorder.node_of, recorder.record(arguments))
        finally:
            self.executed |= recorder.executed
        for old, new in zip(before, map(_tables, modules), strict=True):
            if changed := [name for name in old | new if old.get(name) is not new.get(name)]:
                raise Refusal(f"it changes its attribute {changed[0]}")
        if not within.hold():
            raise Refusal("it changes something inside an attribute")
        if any(version_of(tensor) != version for tensor, version in given):
            raise Refusal("it changes an argument or a buffer in place")
        cache = cache_of(arguments)
        is_filled = any(node.op == "cross cache" for node in recorder.nodes)
        if is_filled and not cache.is_updated.value:
            raise Refusal("it fills its cache in another way")
        return Trace(recorder, output, proxies)

    def facts(self) -> Facts:
        return facts_of(self.executed, self.layer.modules())


def _is_used(proxy: Any) -> bool:
    return type(proxy) is Rate and proxy.is_used


def _tables(module: nn.Module) -> dict[str, Any]:
    return attributes(module) | module._parameters | module._buffers | module._modules


def _primes(layer: nn.Module, form: Form) -> list[int]:
    """Sizes for a trace, which divide none of the layer's own."""
    own = {size for weight in layer.parameters() for size in weight.shape}
    own |= {size for size in leaves(form.arguments) if type(size) is int}
    primes = (n for n in count(3) if all(n % d for d in range(2, n)))
    return list(islice((n for n in primes if all(size % n for size in own - {0})), 5))


def _others(case: Case, recorder: LayerRecorder) -> list[Case]:
    """The ways through the code that this trace has shown there are."""
    special = recorder.sizes.special - {"keys", "past"}
    if any(node.op == "cache" for node in recorder.nodes):
        special |= {"length"}
    if "patches" in recorder.form.symbols:  # there are several, and more tokens still
        special -= {"length", "patches"}
    found = [case._replace(ones=case.ones | {symbol}) for symbol in sorted(special)]
    found += [case._replace(overflows=False)] * bool(recorder.checked)
    for node in recorder.nodes:
        if node.op == "cross cache" and "length" in case.ones:
            found.append(case._replace(kept=node.parents[0].shape[1::2]))
    return found


def _check_within(other: LayerRecorder, usual: LayerRecorder) -> None:
    """Another way through the code may do less or move its tensors differently, but nothing new."""

    def op_counts(recorder: LayerRecorder) -> tuple[Counter, list[str]]:
        nodes = [node for node in recorder.nodes if node.flows and node.dtype is not None]
        drops = [
            dropout_arguments(n.function, n.args, n.kwargs) for n in nodes if n.op == "dropout"
        ]
        rates = [rate for _, rate, is_on, _ in drops if is_on]
        rates += [node.kwargs.get("dropout_p", 0.0) for node in nodes if node.op == "sdpa"]
        ops = Counter(node.op for node in nodes if node.op not in MOVES | CASTS)
        return ops, [float.__repr__(rate) for rate in rates if rate and isinstance(rate, float)]

    (ops, rates), (known, known_rates) = op_counts(other), op_counts(usual)
    if ops - known or rates != known_rates:
        raise Refusal(f"it has another {next(iter(ops - known), 'dropout')} at a size of 1")
