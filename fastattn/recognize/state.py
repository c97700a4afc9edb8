"""What counts as the state of a module's attribute, for all that copy it, compare it or watch it.

An attribute is a constant, or it has `parts`, which are followed to a fixed depth. Nothing else can
be watched, so a layer's copy gets a stand-in for it, and a layer that reads that keeps its code.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Iterable
from enum import Enum
from functools import partial
from operator import getitem, is_
from types import (
    BuiltinFunctionType,
    FunctionType,
    MethodDescriptorType,
    MethodType,
    SimpleNamespace,
)
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import nn

from fastattn.blocks.guards import why_called

DEPTH = 4
SIMPLE = (
    type(None), bool, int, float, str, bytes, torch.dtype, torch.device, torch.Size, Enum, range,
    np.generic, frozenset, type(...),
)  # fmt: skip
CODE = FunctionType, BuiltinFunctionType, MethodDescriptorType, type  # which `Facts` follow
_TABLES = dict, OrderedDict, defaultdict
_LONG = 64  # entries of a table, past which only their number is watched

_shared: "WeakValueDictionary[tuple, Held]" = WeakValueDictionary()


def parts(value: Any) -> dict[Any, Any] | None:
    kind: Any = type(value)
    if kind in _TABLES:
        return value
    if kind in (list, tuple):
        return dict(enumerate(value))
    if kind is set:
        return dict(enumerate(value)) if all(isinstance(each, SIMPLE) for each in value) else None
    if kind is MethodType:
        return {"function": value.__func__, "owner": value.__self__}
    if kind is partial:
        return {"function": value.func, "args": value.args, "keywords": value.keywords}
    return vars(value) if is_plain_object(value) else None


def is_plain_object(value: Any) -> bool:
    """Whether its attributes are all there is to it, as with a config.

    A module is one if it is just a function: transformers keeps some beside its submodules.
    """
    kind: Any = type(value)
    if issubclass(kind, nn.Module):
        return not (value._parameters or value._modules or why_called(value, kind))
    has_slots = any(vars(base).get("__slots__") for base in kind.__mro__)
    is_bare = kind is SimpleNamespace or kind.__new__ is object.__new__
    return is_bare and bool(kind.__dictoffset__) and not has_slots


def rebuilt(like: Any, made: dict[Any, Any]) -> Any:
    """A value of the same class, with other `parts`."""
    kind: Any = type(like)
    if kind in (list, tuple, set):
        return kind(made.values())
    if kind in _TABLES:
        return kind(like.default_factory, made) if kind is defaultdict else kind(made)
    if kind is MethodType:
        return MethodType(made["function"], made["owner"])
    if kind is partial:
        return partial(made["function"], *made["args"], **made["keywords"])
    copy = kind.__new__(kind)
    vars(copy).update(made)
    return copy


class Held:
    """Entries of tables, lists and sets, and whether each is still the very same."""

    def __init__(self) -> None:
        self._tables: list[Any] = []
        self._keys: list[Any] = []
        self._values: list[Any] = []
        self._sized: list[Any] = []
        self._sizes: list[int] = []
        self._sets: list[set] = []
        self._members: list[set] = []

    def add(self, table: Any, keys: Iterable[Any], is_whole: bool = True) -> None:
        """If it `is_whole`, a new entry is a change too."""
        if isinstance(table, set):
            self._sets.append(table)
            self._members.append(set(table))
            return
        for key in keys:
            self._tables.append(table)
            self._keys.append(key)
            self._values.append(table[key])
        if is_whole:
            self._sized.append(table)
            self._sizes.append(len(table))

    def add_within(self, value: Any, seen: set[int], depth: int = DEPTH) -> None:
        """All the parts of `value`."""
        if id(value) in seen or not depth or (inner := parts(value)) is None:
            return
        seen.add(id(value))
        if type(value) not in (tuple, MethodType, partial):
            table = value if type(value) in (list, set) else inner
            self.add(table, inner if len(inner) <= _LONG or table is not value else ())
        for each in inner.values():
            self.add_within(each, seen, depth - 1)

    def shared(self) -> "Held":
        """One object for all that hold the same, as a stack's layers hold their config."""
        parts = self._tables, self._values, self._sized, self._sets
        key = *(tuple(map(id, each)) for each in parts), tuple(self._keys), tuple(self._sizes)
        return _shared.setdefault((*key, *map(frozenset, self._members)), self)

    def hold(self) -> bool:
        try:
            return (
                self._sizes == list(map(len, self._sized))
                and all(map(is_, map(getitem, self._tables, self._keys), self._values))
                and self._sets == self._members
            )
        except KeyError:
            return False
