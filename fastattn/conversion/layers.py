"""A converted layer's call.

A stack that has read the masks hands its layers a `Route`. Without one, a layer goes by the masks
among its own arguments. A call for which it has no reading runs the layer's own `forward`.
"""

import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastattn.backend import active_transform, note
from fastattn.blocks.decoding import this_thread
from fastattn.casting import autocast_dtype
from fastattn.conversion.classes import ROLES, Role
from fastattn.conversion.route import Route
from fastattn.recognize.copies import call_own
from fastattn.recognize.forms import Arguments, Form, form_of
from fastattn.recognize.outline import LOSS, ROUTE
from fastattn.recognize.reading import run_alone
from fastattn.recognize.watch import Found, Watch


class _Call(NamedTuple):
    question: tuple
    arguments: Arguments  # which keep their ids
    form: Form
    held: set
    layers: set  # that have had it. If one comes again, the next step has begun.


def forward(layer: Any, arguments: Arguments, count: int) -> Any:
    route: Route | None = arguments.pop(ROUTE, None)
    arguments.pop(LOSS, None)
    if route is not None and route.chain:
        return route.run_next(layer, arguments)
    found = _ask(layer, arguments, count, route)
    if isinstance(found, str):
        note("layer", "reference", f"{type(layer).__name__} has to be called: {found}")
        arguments = arguments if route is None else route.with_masks(layer, arguments)
        return call_own(layer, arguments, count)
    if route is not None:
        return route.run_apart(layer, found, arguments)
    return run_alone(layer, found.reading, found.ready(layer), arguments)


def _ask(layer: Any, arguments: Arguments, count: int, route: Route | None) -> Found | str:
    first = layer._fastattn_first
    x = arguments.get(first)
    if not (isinstance(x, Tensor) and not x.is_nested and x.dim() == 3 and x.is_floating_point()):
        return "it takes no (batch, length, width) tensor first"
    if transform := active_transform():
        return f"{transform} follows its own code"
    if x.is_meta or x.numel() == 0:
        return "its input holds no values"
    (form, held), window = _form(layer, arguments, first, count), None
    if route is not None:
        form, window = route.question(layer, form)
    found = watch_of(layer).ask(form, window, held)
    if isinstance(found, Found) and found.recorded and is_recording(found.recorded):
        found = "the call asks for outputs from inside it, such as its attention weights"
    if held is not None and (isinstance(found, str) or found.described.opaque):
        assert this_thread.generation is not None
        this_thread.generation.begin(None)  # the code that it calls may change what was checked
    return found


def _form(layer: Any, arguments: Arguments, first: str, count: int) -> tuple[Form, set | None]:
    """With the facts that have just been checked. In `generate`, a step's layers share both."""
    if torch.compiler.is_compiling() or (generation := this_thread.generation) is None:
        return form_of(arguments, first, count), None
    x, rest = arguments[first], arguments | {first: None}
    question = (
        [*rest], [*map(id, rest.values())], count, x.shape, x.dtype, x.device, autocast_dtype(x),
        torch.is_grad_enabled(),
    )  # fmt: skip
    last = generation.call
    if last is None or last.question != question or layer in last.layers:
        last = _Call(question, rest, form_of(arguments, first, count), set(), set())
        generation.begin(last)
    last.layers.add(layer)
    if layer._forward_pre_hooks or layer._forward_hooks:  # they run between two layers
        generation.begin(None)
        return last.form, None
    return last.form, last.held


def watch_of(module: Any) -> Watch:
    """A replica asks its original's. Any other shallow copy gets its own."""
    watch = module._fastattn_watch
    if not torch.compiler.is_compiling() and watch.module() is not module:
        if "_is_replica" not in module.__dict__:
            watch = module._fastattn_watch = type(watch)(module)
    return watch


def is_recording(outputs: tuple[str, ...]) -> bool:
    """Whether a model of transformers' that is running collects any of these."""
    capturing = sys.modules.get("transformers.utils.output_capturing")
    collector = None if capturing is None else capturing._active_collector
    if collector is None or (torch.compiler.is_dynamo_compiling() and not collector.compiling):
        return False
    collected = collector.get()
    return collected is not None and any(name in collected for name in outputs)


ROLES["layer"] = Role(forward, Watch)
