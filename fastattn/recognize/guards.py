"""What a reading depended on: the layer's `Structure`, and `Facts` about the code that it ran."""

import inspect
import re
import sys
import threading
import weakref
from collections.abc import Collection, Iterable, Iterator
from contextvars import ContextVar
from enum import Enum
from functools import partial
from operator import attrgetter, getitem, is_
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastattn.blocks.guards import ORDINARY, has_state, why_called
from fastattn.blocks.sharded import is_sharded, original_type
from fastattn.blocks.wrapped import placement

DEPTH = 4  # of the objects among a module's attributes, as far as they count by value
INDEX = "layer_idx"  # transformers' name for a layer's place in the cache
_SIMPLE = (type(None), bool, int, float, str, bytes, torch.dtype, torch.device, torch.Size, Enum)
# Torch's, accelerate's and transformers' bookkeeping, which no `forward` computes with.
_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training"} | {
    "forward", "_old_forward", "_original_forward", "_hf_hook", "_compiled_call_impl",
    "_is_replica", "_former_parameters", "_is_hf_initialized", "_gradient_checkpointing_func",
    "_is_fsdp_managed_module", "_fsdp_use_orig_params", "_output_capturing_hooks_installed",
}  # fmt: skip
RATE = re.compile(r"(\bp|drop\w*)$")  # the names of rates that a call makes no use of
_CONTENTS = attrgetter("cell_contents")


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
    if isinstance(value, _SIMPLE) or value is ...:
        return value
    if isinstance(value, Tensor):  # the last number shows which of them are one tensor
        return tuple(value.shape), value.dtype, known.setdefault(id(value), len(known))
    if type(value) is MethodType:
        return _Same(value.__func__), _by_value(value.__self__, 0, known)
    if not depth:
        return _Same(value)
    if isinstance(value, (list, tuple, set, frozenset)):
        return tuple(_by_value(each, depth - 1, known) for each in value)
    if isinstance(value, dict):
        return tuple((key, _by_value(each, depth - 1, known)) for key, each in value.items())
    if not has_state(value):
        return _Same(value)
    if id(value) not in known:
        known[id(value)] = None
        known[id(value)] = type(value), _by_value(vars(value), depth, known)
    return known[id(value)]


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
        self._tables: list[Any] = []
        self._keys: list[Any] = []
        self._sized: list[Any] = []  # tables that may gain a name, and lists and sets
        self._cells: list[CellType] = []
        self.is_by_thread = False  # whether any is another in each thread
        self.draws = False  # whether NumPy's generators are among them
        for root in roots:
            self._visit(root)
        self._values = list(map(getitem, self._tables, self._keys))
        self._contents = list(map(_CONTENTS, self._cells))
        self._sizes = list(map(len, self._sized))

    def hold(self) -> bool:
        return (
            self._sizes == list(map(len, self._sized))
            and self._are_in_place()
            and all(map(is_, map(_CONTENTS, self._cells), self._contents))
        )

    def _are_in_place(self) -> bool:
        try:
            return all(map(is_, map(getitem, self._tables, self._keys), self._values))
        except KeyError:
            return False

    def _visit(self, value: Any) -> None:
        if isinstance(value, (*_SIMPLE, Tensor)) or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        home = value.__name__ if isinstance(value, ModuleType) else str(type(value).__module__)
        self.draws |= home.startswith("numpy.random")
        self.is_by_thread |= isinstance(value, (threading.local, ContextVar))
        if isinstance(value, FunctionType):
            self._visit_function(value)
        elif isinstance(value, type):
            for base in value.__mro__:
                if base is not nn.Module and is_foreign(base.__module__):
                    self._hold(vars(base), self._names, may_grow=True)
        elif isinstance(value, ModuleType):
            self._hold(vars(value), self._names)
        elif isinstance(value, dict):
            self._hold(value, value if len(value) <= 64 else self._names, may_grow=True)
        elif isinstance(value, list):
            self._hold(dict(enumerate(value[:64])), range(64), may_grow=True, table=value)
        elif isinstance(value, set):
            self._sized.append(value)
        elif type(value).__name__ == "CompileableContextVar":
            pass  # transformers sets it within the call that reads it
        elif has_state(value) and is_foreign(home):
            self._hold(vars(value), self._names, may_grow=True)
            self._visit(type(value))
        else:
            for each in _wrapped_by(value):
                self._visit(each)

    def _visit_function(self, function: FunctionType) -> None:
        if function.__code__ not in self._executed:
            return
        self._hold(function.__globals__, function.__code__.co_names)
        for cell in function.__closure__ or ():
            if cell != CellType():
                self._cells.append(cell)
                self._visit(cell.cell_contents)
        self._visit(function.__defaults__)

    def _hold(self, items: Any, keys: Iterable, may_grow: bool = False, table: Any = None) -> None:
        table = items if table is None else table
        self._sized += [table] * may_grow
        for key in items.keys() & keys:
            if key not in ("__dict__", "__doc__", "__module__"):
                self._tables.append(table)
                self._keys.append(key)
                self._visit(items[key])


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
        roots += [type(module), *map(type, held), *filter(inspect.isfunction, held)]
    return Facts(executed, roots)


def is_foreign(home: str) -> bool:
    """Whether a Python module is neither the standard library's nor torch's machinery."""
    package = home.partition(".")[0]
    if package == "torch":
        return home.startswith("torch.nn.modules.") and home != "torch.nn.modules.module"
    return package == "__main__" or package not in (*sys.stdlib_module_names, "fastattn")


def _names_in(code: CodeType) -> set[str]:
    return {*code.co_names, *(each for each in code.co_consts if isinstance(each, str))}


def _wrapped_by(value: Any) -> Iterator[Any]:
    if isinstance(value, tuple):
        yield from value
    elif isinstance(value, partial):
        yield from (value.func, *value.args, value.keywords)
    elif isinstance(value, property):
        yield value.fget
    elif isinstance(value, (staticmethod, classmethod, MethodType)):
        yield value.__func__
