"""A copy of a module that can run whatever the original's device, dtype, size or state.

It has no hooks, and shares nothing that its code could change. Its weights are random, on the CPU,
and take next to no memory: the rows of each matrix overlap in one short vector.
"""

import inspect
import math
from collections.abc import Callable
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from fastattn.backend import is_dtensor
from fastattn.blocks.sharded import is_sharded, original_type
from fastattn.blocks.wrapped import own_forward
from fastattn.recognize.guards import attributes, is_ordinary
from fastattn.recognize.state import CODE, DEPTH, SIMPLE, parts, rebuilt
from fastattn.recognize.symbols import Unread

LARGEST_BUFFER = 2**24  # that keeps its values, in elements
HUGE = 2**22  # elements of a matrix, past which verifying takes no gradient for it


class Copy:
    """Each call of a submodule goes to `call`, with its path. With `dtype`, for verifying, every
    floating-point tensor has that one, and `seeds` are leaves that get the weights' gradients."""

    def __init__(
        self, module: nn.Module, call: Callable[..., Any], dtype: torch.dtype | None = None,
        gathered: Any = None,
    ) -> None:  # fmt: skip
        """`gathered` is the dtype in which FSDP is expected to gather its weights."""
        self.generator = torch.Generator().manual_seed(0)
        self.weights: dict[str, Tensor] = {}
        self.unreadable: set[str] = set()  # the weights that are no ordinary tensors
        self.seeds: list[Tensor] = []
        self._dtype = dtype
        self._gathered: Any = (
            (gathered or dtype) if any(map(is_sharded, module.modules())) else None
        )
        self._copies: dict[int, Any] = {}
        named = dict(module.named_modules())
        for each in named.values():
            self._copies[id(each)] = object.__new__(original_type(each))
        for path, each in named.items():
            self._fill(path, each, partial(call, path, self._copies[id(each)]))
        self.module: Any = self._copies[id(module)]

    def random(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        values = torch.randn(shape, generator=self.generator, dtype=torch.float32)
        return values.to(self._dtype or dtype)

    def matrix(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Its strides differ, so that it isn't its own transpose."""
        strides = range(len(shape), 0, -1)
        extent = 1 + sum(max(size - 1, 0) * step for size, step in zip(shape, strides, strict=True))
        seed = self.random(extent, dtype=dtype)
        seed = seed / math.sqrt(max(shape) or 1) if len(shape) > 1 else seed / 4 + 0.7
        if self._dtype is not None and math.prod(shape) <= HUGE:
            self.seeds.append(seed.requires_grad_())
        if len(shape) == 2 and min(shape) > 0:
            return seed.unfold(0, shape[1], 2)  # whose backward pass is the quicker
        return seed.as_strided(shape, tuple(strides))

    def _fill(self, path: str, module: nn.Module, call: Callable[..., Any]) -> None:
        made, prefix = self._copies[id(module)], f"{path}." if path else ""
        state = vars(made)
        state.update(vars(nn.Module()))
        for name, value in attributes(module).items():
            if isinstance(value, Tensor):
                state[name] = self._tensor(prefix + name, value, keeps_values=True)
            else:
                state[name] = self._value(prefix + name, value, DEPTH)
        for table in ("_parameters", "_buffers"):
            for name, value in getattr(module, table).items():
                state[table][name] = self._tensor(prefix + name, value, table == "_buffers")
        state["_modules"] |= {n: self._copies.get(id(m)) for n, m in module._modules.items()}
        state["_compiled_call_impl"] = call  # which no global hook sees

    def _tensor(self, name: str, tensor: Tensor | None, keeps_values: bool) -> Tensor | None:
        if tensor is None:
            return None
        shape = tuple(tensor.shape)
        is_ungathered = is_dtensor(tensor) and self._gathered is not None
        if not (is_ordinary(tensor) or is_ungathered):
            self.unreadable.add(name)
        is_small = tensor.numel() <= LARGEST_BUFFER
        if keeps_values and is_small and type(tensor) is Tensor and not tensor.is_meta:
            dtype = self._dtype if tensor.is_floating_point() else None
            made = tensor.detach().to("cpu", dtype, copy=True)
        elif tensor.is_floating_point():
            made = self.matrix(shape, self._gathered if is_ungathered else tensor.dtype)
        else:
            made = torch.zeros((), dtype=tensor.dtype).expand(shape)
        self.weights[name] = made  # tied ones too have each their own, so that they may be untied
        return made

    def _value(self, name: str, value: Any, depth: int) -> Any:
        if id(value) in self._copies:
            return self._copies[id(value)]
        if isinstance(value, (*SIMPLE, *CODE)) and not _holds_module(value):
            return value
        stand_in = self._copies[id(value)] = Unread(f"{name}, which can't be watched")
        if not depth or (inner := parts(value)) is None:
            return stand_in
        made = {key: self._value(name, each, depth - 1) for key, each in inner.items()}
        if type(value) in (MethodType, partial) and Unread in map(type, made.values()):
            return stand_in
        copy = self._copies[id(value)] = rebuilt(value, made)
        if isinstance(copy, nn.Module):
            vars(copy)["_compiled_call_impl"] = copy.forward
        return copy


def _holds_module(value: Any, depth: int = 3) -> bool:
    """Whether a function would run the original's submodules, and their hooks."""
    if type(value) is not FunctionType:
        return False
    cells = (cell for cell in value.__closure__ or () if cell != CellType())
    return any(
        isinstance(getattr(each, "__self__", each), nn.Module)
        or (depth > 0 and _holds_module(each, depth - 1))
        for each in (*(cell.cell_contents for cell in cells), *(value.__defaults__ or ()))
    )


def is_transformers(module: nn.Module) -> bool:
    """Whether transformers wrote that `forward`, and every wrapper round it."""

    def is_foreign(function: Any) -> bool:
        defined_in = getattr(function, "__globals__", {}).get("__name__", "")
        return not defined_in.startswith(("transformers.", "torch."))

    forward = inspect.unwrap(own_forward(module), stop=is_foreign)
    return not is_foreign(forward) and forward.__module__.startswith("transformers.")


def parameter_names(forward: Callable[..., Any]) -> list[str]:
    """Those after `self` that can be passed by position or by name."""
    parameters = list(inspect.signature(forward).parameters.values())[1:]
    if any(each.kind is each.POSITIONAL_ONLY for each in parameters):
        return []
    return [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]


def takes_keywords(forward: Callable[..., Any]) -> bool:
    return any(p.kind is p.VAR_KEYWORD for p in inspect.signature(forward).parameters.values())


def argument_names(kind: Any) -> list[str]:
    """Those of a class's `forward`. One that takes just `*args` passes them on to its base's."""
    names = (parameter_names(base.forward) for base in kind.__mro__ if issubclass(base, nn.Module))
    return next(filter(None, names), [])


def bind(module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> dict[str, Any] | None:
    """A call's arguments by name, with the first parameter's in front."""
    names = argument_names(type(module))
    arguments = dict(zip(names, args, strict=False), **kwargs)
    if len(arguments) != len(args) + len(kwargs) or not names or names[0] not in arguments:
        return None
    return {names[0]: None} | arguments


def call_own(module: nn.Module, arguments: dict[str, Any], count: int) -> Any:
    """Its own `forward`. The first `count` arguments go by position, as they came."""
    items = list(arguments.items())
    positional = [value for _, value in items[:count]]
    return own_forward(module)(module, *positional, **dict(items[count:]))
