"""Stand-ins for a call's arguments, and the function that recognises the next such call."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from fastattn import internals
from fastattn.plans import layouts
from fastattn.plans.floats import Float
from fastattn.plans.tensors import Storage, TracedTensor
from fastattn.plans.trace import Trace, Writer


class Fixed:
    """An argument that the function gets as it is. A trace holds for this very object."""

    def __init__(self, value: Any) -> None:
        self.value = value


class Private(tuple):
    """Tensors whose layouts the plan knows, as it made them. They get no guards, and no layout."""


_CONSTANTS = (type(None), bool, int, float, str, Fixed)


def device_of(arguments: Any) -> torch.device | None:
    """The one device of all the tensors, or None if the arguments hold what can't be traced."""
    devices = set()
    for leaf in _leaves(arguments):
        if type(leaf) in (Tensor, Parameter) and _has_memory(leaf):
            devices.add(leaf.device)
        elif type(leaf) not in _CONSTANTS or leaf != leaf:  # no guard could match a NaN
            return None
    return devices.pop() if len(devices) == 1 else None


def _leaves(tree: Any) -> Iterator[Any]:
    if type(tree) is Private:
        return
    if type(tree) in (tuple, list, dict) or (isinstance(tree, tuple) and hasattr(tree, "_fields")):
        for item in tree.values() if type(tree) is dict else tree:
            yield from _leaves(item)
    else:
        yield tree


def _has_memory(tensor: Tensor) -> bool:
    """Whether a kernel would find its values at its address."""
    return (
        tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_meta or tensor.is_neg())
        and internals.has_storage(tensor)
        and tensor.data_ptr() != 0
        and tensor.numel() > 0
    )


class Inputs:
    """Every number and every size of a tensor becomes a symbol, apart from a parameter's."""

    def __init__(self, trace: Trace, arguments: tuple, differentiable: bool) -> None:
        self.tensors: list[TracedTensor] = []
        self._trace, self._differentiable = trace, differentiable
        self._writer = Writer()
        self._names = 0
        self._last_guards: list[str] = []  # a call seldom fails these, and they take the longest
        self._weights: dict[str, Tensor] = {}
        self._aligned: list[str] = []
        self.arguments = self._stand_in("arguments", arguments)

    def parameters(self) -> str:
        """What the matcher returns, which is what the steps take."""
        names = *self._trace.facts.symbols, *(tensor.storage.name for tensor in self.tensors)
        return ", ".join(names)

    def matcher(self, settings: tuple) -> Callable[[tuple, tuple], tuple | None]:
        """A function that gives `parameters` if every decision of the trace holds, else None."""
        writer = self._writer
        writer.lines.insert(0, f"if settings != {writer.constant(settings)}: return None")
        if weights := self._weights:
            check = internals.layout_guard(*weights.values())
            self._require(f"{writer.constant(check)}({', '.join(weights)})")
            weights.clear()
        facts = self._trace.facts
        # A stack's layers have the same sizes, so only the first one's are gone through.
        writer.line(f"sizes = ({''.join(f'{name}, ' for name in facts.symbols)})")
        writer.line(f"if sizes != {(passed := writer.constant([None], 'passed'))}[0]:")
        for guard in facts.guards():
            writer.line(f"    if not ({guard}): return None")
        writer.line(f"    {passed}[0] = sizes")
        for guard in [*self._trace.tensor_guards, *self._last_guards]:
            self._require(guard)
        if self._aligned:
            self._require(f"({' | '.join(f'{n}.data_ptr()' for n in self._aligned)}) % 16 == 0")
        for function, arguments, value in self._trace.assumptions.values():
            call = f"{writer.constant(function)}{writer.value(arguments)}"
            self._require(f"{call} == {writer.constant(value)}")
        writer.line(f"return sizes + ({''.join(f'{t.storage.name}, ' for t in self.tensors)})")
        return writer.function("match(settings, arguments)")

    def _require(self, condition: str) -> None:
        self._writer.line(f"if not ({condition}): return None")

    def _new_name(self, value: Any) -> str:
        if type(value) in (Tensor, Parameter):
            return self._trace.new_name()
        self._names += 1
        return f"a{self._names}"

    def _stand_in(self, name: str, value: Any) -> Any:
        writer, kind = self._writer, type(value)
        if value is None or kind is bool:
            self._require(f"{name} is {value}")
            return value
        if kind is Fixed:
            self._require(f"{name} is {writer.constant(value)}")
            return value
        if kind is Parameter:
            return self._weight(name, value)
        self._require(f"type({name}) is {writer.constant(kind)}")
        if kind is Tensor:
            return self._tensor(name, value)
        if kind is int:
            symbol, size = self._trace.facts.symbol(value)
            writer.line(f"{symbol} = {name}")
            return size
        if kind is float and value != 0:
            symbol = self._trace.facts.new_name()
            writer.line(f"{symbol} = {name}")
            return Float(self._trace.facts, symbol, value)
        if kind in _CONSTANTS:
            self._require(f"{name} == {writer.value(value)}")
            return value

        if kind is Private:
            tensors = [self._add(Storage(self._trace.new_name(), (), (), t), t) for t in value]
            writer.line(f"[{', '.join(tensor.storage.name for tensor in tensors)}] = {name}")
            return tensors
        names = list(map(self._new_name, value.values() if kind is dict else value))
        if kind is dict:
            self._require(f"list({name}) == {list(value)!r}")
            writer.line(f"[{', '.join(names)}] = {name}.values()")
            return dict(zip(value, map(self._stand_in, names, value.values()), strict=True))
        if not hasattr(kind, "_fields"):
            self._require(f"len({name}) == {len(value)}")
        writer.line(f"[{', '.join(names)}] = {name}")
        items = list(map(self._stand_in, names, value))
        return kind(*items) if hasattr(kind, "_fields") else kind(items)

    def _weight(self, name: str, weight: Tensor) -> TracedTensor:
        # The weights' one guard refuses a tensor that it is given twice.
        if tied := next((first for first, each in self._weights.items() if each is weight), None):
            self._require(f"{name} is {tied}")
        else:
            self._weights[name] = weight
        shape = tuple(weight.shape)
        strides = layouts.dense_strides(shape) if weight.is_contiguous() else weight.stride()
        return self._located(name, shape, strides, weight)

    def _tensor(self, name: str, tensor: Tensor) -> TracedTensor:
        writer, guards = self._writer, self._last_guards
        shape = self._symbols(f"{name}.shape", tensor.shape)
        if tensor.is_contiguous():
            strides = layouts.dense_strides(shape)
            guards.append(f"{name}.is_contiguous()")
        else:
            strides = self._symbols(f"{name}.stride()", tensor.stride())
        guards.append(f"{name}.dtype is {writer.constant(tensor.dtype)} and not {name}.is_neg()")
        guards.append(f"{name}.device == {writer.constant(self._trace.device)}")
        if self._differentiable:
            guards.append(f"{name}.requires_grad is {tensor.requires_grad}")
        return self._located(name, shape, strides, tensor)

    def _located(self, name: str, shape: tuple, strides: tuple, tensor: Tensor) -> TracedTensor:
        misalignment = tensor.data_ptr() % 16
        if misalignment:
            self._last_guards.append(f"{name}.data_ptr() % 16 == {misalignment}")
        else:
            self._aligned.append(name)
        traced = self._add(Storage(name, shape, strides, tensor, misalignment), tensor)
        traced.requires_grad = self._differentiable and tensor.requires_grad
        return traced

    def _add(self, storage: Storage, tensor: Tensor) -> TracedTensor:
        self.tensors.append(traced := TracedTensor(self._trace, storage, tensor.dtype))
        return traced

    def _symbols(self, source: str, values: tuple[int, ...]) -> tuple:
        pairs = [self._trace.facts.symbol(value) for value in values]
        self._writer.line(f"[{', '.join(name for name, _ in pairs)}] = {source}")
        return tuple(size for _, size in pairs)
