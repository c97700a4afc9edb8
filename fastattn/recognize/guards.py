"""What a reading depended on: the layer's `Structure`, and `Facts` about the code that it ran."""

import os
import re
import sys
import threading
import weakref
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from contextvars import ContextVar
from functools import cache, partial
from logging import Logger
from operator import attrgetter, is_
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from fastattn.blocks.guards import ORDINARY, why_called
from fastattn.blocks.sharded import is_sharded, original_type
from fastattn.blocks.wrapped import placement
from fastattn.recognize.state import CODE, DEPTH, SIMPLE, Held, is_plain_object, parts

INDEX = "layer_idx"  # transformers' name for a layer's place in the cache
# Torch's, accelerate's and transformers' bookkeeping, which no `forward` computes with.
_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training"} | {
    "forward", "_old_forward", "_original_forward", "_hf_hook", "_compiled_call_impl",
    "_is_replica", "_former_parameters", "_is_hf_initialized", "_gradient_checkpointing_func",
    "_is_fsdp_managed_module", "_fsdp_use_orig_params", "_output_capturing_hooks_installed",
}  # fmt: skip
RATE = re.compile(r"(\bp|drop\w*)$")  # the names of rates that a call makes no use of
_CONTENTS, _CODE = attrgetter("cell_contents"), attrgetter("__code__")
_NO_STATE = "__dict__", "__doc__", "__module__"


def attributes(module: nn.Module) -> dict[str, Any]:
    return {
        name: value
        for name, value in vars(module).items()
        if name not in _BOOKKEEPING and not name.startswith(("_fastattn", "__composable"))
    }


def is_ordinary(weight: Tensor) -> bool:
    return type(weight) in ORDINARY


def recorded_by(hook: Any) -> str | None:
    """transformers leaves such hooks behind for good. They act in a call that asks for outputs."""
    if getattr(hook, "__module__", None) != "transformers.utils.output_capturing":
        return None
    cells = dict(zip(hook.__code__.co_freevars, hook.__closure__, strict=True))
    return cells["key"].cell_contents


def modules_of(module: nn.Module, ends: Collection[nn.Module] = ()) -> dict[str, nn.Module]:
    """By path, without `ends` and what is inside them."""
    return dict(module.named_modules(memo=set(ends)))


class Structure(NamedTuple):
    """All that a module's code can learn of it, but its weights' values."""

    key: tuple  # equal for modules that are alike
    loose: dict[str, Any]  # floats and the cache's index, which a reading may not depend on
    called: dict[str, str]  # the submodules that have to be called, each with the reason
    recorded: frozenset[str]  # the outputs that transformers can record inside it


def structure_of(module: nn.Module, ends: Collection[nn.Module] = ()) -> Structure:
    key, loose, called, recorded = [], {}, {}, set()
    known: dict[int, Any] = {}
    on, ungathered = placement(module), is_sharded(module)
    for path, each in modules_of(module, ends).items():
        prefix, values = f"{path}." if path else "", []
        for name, value in attributes(each).items():
            if isinstance(value, float) or (name == INDEX and type(value) is int):
                loose[prefix + name], value = value, ...
            values.append((name, _by_value(value, DEPTH, known)))
        tensors = *each._parameters.items(), *each._buffers.items()
        values += [(name, _by_value(tensor, 0, known)) for name, tensor in tensors]
        key.append((path, original_type(each), tuple(each._modules), *values))
        if path:
            reason = why_called(each, type(each), ungathered=ungathered, idle=recorded_by, on=on)
            if reason := "it is sharded" if is_sharded(each) else reason:
                called[path] = reason
            recorded |= set(map(recorded_by, each._forward_hooks.values()))
    return Structure((*key, *called.items()), loose, called, frozenset(filter(None, recorded)))


def _by_value(value: Any, depth: int, known: dict[int, Any]) -> Any:
    if isinstance(value, SIMPLE):
        return value
    if isinstance(value, Tensor):
        return tuple(value.shape), value.dtype
    if id(value) not in known:
        known[id(value)] = _Same(value)
        if depth and (inner := parts(value)) is not None:
            entries = ((key, _by_value(each, depth - 1, known)) for key, each in inner.items())
            known[id(value)] = type(value), *entries
    return known[id(value)]


def watch_attributes(modules: Collection[nn.Module]) -> Held:
    """What lies within them. A `Snapshot` has the attributes themselves."""
    held, seen = Held(), set(map(id, modules))
    for module in modules:
        for value in attributes(module).values():
            held.add_within(value, seen)
    return held.shared()


class _Same:
    """Equals only what stands for the same object. It keeps no module alive."""

    def __init__(self, value: Any) -> None:
        self.id = id(value)
        self.get = weakref.ref(value) if type(value).__weakrefoffset__ else lambda: value

    def __hash__(self) -> int:
        return self.id

    def __eq__(self, other: Any) -> bool:
        return type(other) is _Same and self.get() is other.get() is not None


class Facts:
    """The methods, globals, closures and registries that the `executed` code can have read.

    They are found by following its names from `roots`. Each is held by identity.
    """

    def __init__(self, executed: Iterable[CodeType], roots: Iterable[Any]) -> None:
        self._executed = set(executed)
        self._names = {"forward", "__call__"}.union(*map(_names_in, self._executed))
        self._seen: dict[int, Any] = {}
        self._held = Held()
        self._cells: list[CellType] = []
        self._functions: list[FunctionType] = []
        self.unwatched: str | None = None  # something that may change with no sign
        self.draws = False  # whether NumPy's generators are among them
        for root in roots:
            self._visit(root)
        self._contents = self._read()
        texts = (each for code in self._executed for each in code.co_consts if type(each) is str)
        self._variables = list(filter(str.isupper, texts)) * (id(os) in self._seen)
        self._environment = list(map(os.environ.get, self._variables))

    def hold(self) -> bool:
        return (
            self._held.hold()
            and all(map(is_, self._read(), self._contents))
            and self._environment == list(map(os.environ.get, self._variables))
        )

    def _read(self) -> list[Any]:
        return [*map(_CONTENTS, self._cells), *map(_CODE, self._functions)]

    def _visit(self, value: Any) -> None:
        if isinstance(value, (*SIMPLE, Tensor, Logger)) or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        origin = value.__name__ if isinstance(value, ModuleType) else str(type(value).__module__)
        self.draws |= origin.startswith("numpy.random")
        if isinstance(value, FunctionType):
            self._visit_function(value)
        elif isinstance(value, type):
            for base in value.__mro__:
                if base is not nn.Module and is_foreign(base.__module__):
                    self._hold(vars(base), self._names)
        elif isinstance(value, ModuleType):
            self._hold(vars(value), self._names, is_whole=False)
        elif isinstance(value, (property, staticmethod, classmethod)):
            self._visit(value.fget if isinstance(value, property) else value.__func__)
        elif value is os.environ or type(value).__name__ == "CompileableContextVar":
            pass  # transformers sets the second within the call that reads it
        elif isinstance(value, (threading.local, ContextVar, np.ndarray, deque)) or (
            is_foreign(origin) and bool(getattr(value, "__slots__", None))
            and not (isinstance(value, tuple) or hasattr(value, "__dict__"))
        ):  # fmt: skip
            self.unwatched = type(value).__name__
        elif isinstance(value, (dict, list, set)):
            keys = value if isinstance(value, dict) else range(len(value))
            if isinstance(value, set):
                self._held.add(value, ())
            else:
                self._hold(value, keys if len(value) <= 256 else self._names)
        elif is_plain_object(value) and not origin.startswith("torch."):
            self._hold(vars(value), self._names)
            self._visit(type(value))
        elif isinstance(value, (tuple, MethodType, partial)):
            for each in (parts(value) or dict(enumerate(value))).values():  # type: ignore[arg-type]
                self._visit(each)

    def _visit_function(self, function: FunctionType) -> None:
        if function.__code__ not in self._executed:
            return
        self._functions.append(function)
        self._hold(function.__globals__, function.__code__.co_names, is_whole=False)
        for cell in function.__closure__ or ():
            if cell != CellType():
                self._cells.append(cell)
                self._visit(cell.cell_contents)
        self._visit(function.__defaults__)

    def _hold(self, table: Any, keys: Iterable, is_whole: bool = True) -> None:
        present = range(len(table)) if isinstance(table, list) else table
        found = [key for key in keys if key in present and key not in _NO_STATE]
        self._held.add(table, found, is_whole)
        for key in found:
            self._visit(table[key])


class Entry(NamedTuple):
    """A reading, or why there is none. It serves each module of a structure while it `holds`."""

    answer: Any
    facts: Facts
    fixed: dict[str, Any]  # the structure's loose values, without those that may differ
    rates: tuple[str | None, ...] = ()  # for each of the block's `rates_of`, its attribute
    free: tuple[str, ...] = ()  # the loose values that may be anything between 0 and 1
    asked: tuple = ()  # of a stack: each layer's path, the form of its call, and its answer

    def suits(self, loose: dict[str, Any]) -> bool:
        are_rates = all(0 < loose[name] < 1 for name in self.free)
        return are_rates and self.fixed.items() <= loose.items()


def facts_of(executed: Any, modules: Any) -> Facts:
    """A module's own attributes are in its structure, but not the code that they hold."""
    roots = []
    for module in modules:
        held = attributes(module).values()
        roots += [type(module), *(code for value in held for code in _code_in(value, DEPTH))]
    return Facts(executed, roots)


def _code_in(value: Any, depth: int) -> Iterator[Any]:
    if isinstance(value, CODE):
        yield value
    elif depth and not isinstance(value, SIMPLE) and (inner := parts(value)) is not None:
        yield type(value)
        for each in inner.values():
            yield from _code_in(each, depth - 1)


@cache
def is_foreign(origin: str) -> bool:
    """Whether a Python module is neither the standard library's nor torch's machinery."""
    package = origin.partition(".")[0]
    if package == "torch":
        return origin.startswith("torch.nn.modules.") and origin != "torch.nn.modules.module"
    return package == "__main__" or package not in (*sys.stdlib_module_names, "fastattn")


def _names_in(code: CodeType) -> set[str]:
    return {*code.co_names, *(each for each in code.co_consts if isinstance(each, str))}
