"""Runs a transformers model on a copy, to see what its own code does round the layers.

A layer isn't run: it is one node, with random results. transformers' functions that make masks are
one node too, which says what the mask means.
"""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastattn.integrations.transformers.masks import make_mask, pattern_of
from fastattn.recognize.copies import bind, call_own
from fastattn.recognize.forms import Arguments, Form, Shaped, form_of
from fastattn.recognize.graph import CASTS, Node, Refusal, Scope, mapped
from fastattn.recognize.guards import RATE, Entry, Structure, facts_of, modules_of
from fastattn.recognize.reading import Reading, Sides, returned
from fastattn.recognize.trace import Recorder
from fastattn.reference.attention import Window

ROUTE, LOSS = "fastattn_route", "fastattn_loss"  # keywords, which a model passes on like any other
_MASKING = "transformers.masking_utils"
_VIEWS = CASTS | {"bool", "long", "view"}


class Meaning(NamedTuple):
    """Of a mask that transformers has made."""

    causal: bool
    window: Window | None = None
    argument: str | None = None  # the model's argument that says which keys are real
    splits: bool = False  # whether, without that argument, `position_ids` may part sequences


class Mask(NamedTuple):
    meaning: Meaning | None
    real: Tensor | None  # (batch, keys)


class Visit(NamedTuple):
    """One call of a layer."""

    path: str
    node: Node
    arguments: Arguments
    form: Form | None
    answer: Any  # a `Reading`, or why there is none
    scope: tuple[Scope, ...]
    is_routed: bool


class Outline(Recorder):
    def __init__(
        self, model: nn.Module, form: Form, layers: dict[str, nn.Module],
        ask: Callable[[nn.Module, Form], Any], disturb: Callable[..., Tensor] | None = None,
    ) -> None:  # fmt: skip
        """`ask` gives the reading of one of `layers`. `disturb` may change each visit's result."""
        self.layers, self.ask, self.disturb = layers, ask, disturb
        self.visits: list[Visit] = []
        self.masks: dict[int, tuple[Any, Mask]] = {}
        self.results: dict[str, Any] = {}  # of each submodule's last call
        self.given_keyword: set[str] = set()  # the submodules that got the keyword `LOSS`
        self.hides_meaning = False  # it made no mask, where another call might have one
        self._making: tuple[FrameType, Any, Any] | None = None
        self._pattern: Any = None
        self._unread: dict[Any, Any] = {}
        super().__init__(model, form)

    def inputs(self, arguments: Arguments) -> Arguments:
        for name, value in arguments.items():
            if isinstance(value, Tensor):
                self.add(Node("argument", name=(name,)), value)
        return arguments

    def call(self, path: str, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self.is_paused:
            return super().call(path, module, *args, **kwargs)
        if LOSS in kwargs:
            self.given_keyword.add(path)
        if path in self.layers:
            with self.paused():
                return self._visit(path, module, bind(module, args, kwargs), len(args))
        self.scope += (Scope(path, len(args) == 1 and not kwargs),)
        self.results[path] = result = super().call(path, module, *args, **kwargs)
        self.scope = self.scope[:-1]
        return result

    def _visit(self, path: str, layer: Any, arguments: Arguments | None, count: int) -> Any:
        if not arguments:
            raise Refusal(f"{path} is called with arguments that have no names")
        is_routed = arguments.pop(ROUTE, None) is not None
        arguments.pop(LOSS, None)
        first, x = next(iter(arguments.items()))
        form, answer = None, "it takes no (batch, length, width) tensor first"
        if type(x) is Tensor and x.dim() == 3 and x.is_floating_point():
            form = self._form(arguments, first)._replace(positional=count)
            answer = self.ask(self.layers[path], form)
        self.foreign_modules.clear()  # so that it ends with those after the last layer
        node = Node("layer", None, (), mapped(self.node_of, arguments), name=path)
        self.visits.append(Visit(path, node, arguments, form, answer, self.scope, is_routed))
        if isinstance(answer, Reading):
            return self._stand_in(self.visits[-1], layer, x)
        key = type(layer), answer, form, getattr(x, "shape", None)
        if key not in self._unread:
            self._unread[key] = call_own(layer, arguments, count)
        result = self._unread[key]
        return self.add(node, mapped(lambda y: y.clone() if type(y) is Tensor else y, result))

    def _form(self, arguments: Arguments, first: str) -> Form:
        """As the call would have it, on its own device."""
        form = form_of(arguments, first)
        specs = [
            (name, spec._replace(is_zero=True) if self._is_zero(arguments[name]) else spec)
            for name, spec in form.arguments
        ]
        return self.form._replace(arguments=tuple(specs))

    def _is_zero(self, value: Any) -> bool:
        node = self.node_of(value)
        if type(node) is not Node or node.op != "item" or node.parents[0].op != "layer":
            return False
        answer = next(each.answer for each in self.visits if each.node is node.parents[0])
        return isinstance(answer, Reading) and (None, *answer.returns)[node.args[1]] == "zeros"

    def _stand_in(self, visit: Visit, layer: Any, x: Tensor) -> Any:
        reading, dtype = visit.answer, x.dtype
        last = reading.block.sublayers[-1]
        if self.form.autocast is not None and self.form.device == "cuda" and not last.norm_first:
            dtype = torch.float32
        output = self.copy.random(*x.shape, dtype=dtype)
        output = output if self.disturb is None else self.disturb(self, visit, output)
        sides = Sides(*reading.sides(layer, visit.arguments, x.device, *x.shape[:2]))
        rest = tuple(None if each is None else each.view(each.shape) for each in sides.returned)
        return self.add(visit.node, returned(reading, output, rest))

    def entry(self, answer: Any, model: nn.Module, structure: Structure) -> Entry:
        """It holds at any dropout rate between 0 and 1."""
        rates = [n for n, x in structure.loose.items() if RATE.search(n) and 0 < x < 1]
        fixed = {name: x for name, x in structure.loose.items() if name not in rates}
        facts = facts_of(self.executed, modules_of(model, self.layers.values()).values())
        return Entry(answer, facts, fixed, free=tuple(rates))

    def mask_of(self, value: Any) -> Mask | None:
        return self.masks.get(id(value), (None, None))[1]

    def run(self, op: str, function: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        result = super().run(op, function, args, kwargs)
        return torch.ones_like(result) if op == "rand" and not result.dim() else result  # LayerDrop

    def profile(self, frame: FrameType, event: str, argument: Any) -> None:
        super().profile(frame, event, argument)
        name = frame.f_code.co_name
        if self._making is None:
            if event == "call" and frame.f_globals.get("__name__") == _MASKING:
                if name.startswith("create_") and name.endswith("_mask"):
                    given = frame.f_locals
                    self._making = frame, given.get("attention_mask"), given.get("position_ids")
                    self._pattern, self.is_paused = None, True
        elif event == "call" and _caller(frame).startswith("create_"):
            if frame.f_code in _own_mask_functions():
                request = frame.f_locals
                request = request.get("kwargs", {}) | request.get("request", {}) | dict(request)
                is_two_way = request.get("allow_is_bidirectional_skip") or None
                self._pattern = pattern_of(**request | {"allow_is_bidirectional_skip": is_two_way})
        elif event == "return" and frame is self._making[0]:
            self._made(argument, *self._making[1:])
            self._making, self.is_paused = None, False

    def _made(self, mask: Any, real: Any, positions: Any) -> None:
        pattern, source = self._pattern, self.node_of(real)
        while (
            type(source) is Node and source.op in _VIEWS and source.shape == source.parents[0].shape
        ):
            source = source.parents[0]
        meaning = None
        if pattern is not None and (real is None or getattr(source, "op", "") == "argument"):
            argument = None if real is None else source.name[0]
            meaning = Meaning(pattern.causal, pattern.window, argument, positions is not None)
        self.hides_meaning |= mask is None and (meaning is None or meaning.window is not None)
        if mask is not None and mask is not real:
            self.masks[id(mask)] = mask, Mask(meaning, real if isinstance(real, Tensor) else None)
            self.add(Node("mask", None, (self.node_of(real),)), mask)


def _caller(frame: Any) -> str:
    """Its name, past the wrapper that transformers 5.17 has round `sdpa_mask`."""
    frame = frame.f_back
    while frame and frame.f_globals.get("__name__") == "transformers.utils.deprecation":
        frame = frame.f_back
    return frame.f_code.co_name if frame else ""


def _own_mask_functions() -> list[Any]:
    masking = sys.modules[_MASKING]
    functions = masking.sdpa_mask, masking.eager_mask, make_mask
    return [getattr(each, "__wrapped__", each).__code__ for each in functions]


def make_inputs(form: Form, config: Any, pads: bool = True) -> Arguments:
    """Three rows: one whole, one padded on the right and one on the left. Without `pads`, the
    padding holds ordinary tokens."""
    sizes: dict[Any, int] = {"batch": 3, "patches": 5, "length": 7, "memory": 11}
    generator = torch.Generator().manual_seed(0)

    def make(name: str, spec: Any) -> Any:
        if type(spec) is tuple:
            return tuple(make(name, each) for each in spec)
        if type(spec) is not Shaped:
            return spec if spec is None or type(spec) in (bool, str) else 1
        shape: Any = [sizes.get(axis, axis) for axis in spec.axes]
        if len(shape) == 2 and "mask" in name:
            return _real(shape[1]).to(spec.dtype)
        if spec.dtype.is_floating_point:
            return torch.randn(shape, generator=generator, dtype=torch.float32).to(spec.dtype)
        if len(shape) == 2 and name.endswith("input_ids"):
            return _tokens(_real(shape[1]), config, pads).to(spec.dtype)
        if name == "position_ids":
            return torch.arange(shape[-1]).expand(shape).to(spec.dtype)
        return torch.full(shape, int(not shape), dtype=spec.dtype)

    return {name: make(name, spec) for name, spec in form.arguments}


def _real(length: int) -> Tensor:
    positions, kept = torch.arange(length), length - length // 2
    return torch.stack((positions >= 0, positions < kept, positions >= length - kept))


def _tokens(real: Tensor, config: Any, pads: bool) -> Tensor:
    """Each row ends in the token that a pooler may look for."""
    config = config.get_text_config() if hasattr(config, "get_text_config") else config
    pad, end = (getattr(config, f"{name}_token_id", None) for name in ("pad", "eos"))
    count = getattr(config, "vocab_size", 0)
    pad, end = (each if type(each) is int and 0 <= each < count else None for each in (pad, end))
    word = max(set(range(min(count, 6))) - {pad, end}, default=0)
    ids = torch.where(real, word, (pad or 0) if pads else word)
    last = real.flip(1).int().argmax(1).neg() - 1
    ids[torch.arange(3), last] = word if end is None else end
    return ids
