"""Subclasses of a model's own classes, made on demand, which change only `forward` and `generate`.

Each has the name and the module of its base. transformers goes by those: for `architectures`, for
`_no_split_modules`, for the outputs that it can record and for the weights' names on disk.
"""

import inspect
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache, wraps
from typing import Any, NamedTuple

import torch
from torch import nn

from fastattn.blocks.decoding import generating
from fastattn.blocks.wrapped import change_class
from fastattn.recognize.copies import argument_names, parameter_names
from fastattn.recognize.forms import Arguments
from fastattn.recognize.watch import WATCH, Watch


class Options(NamedTuple):
    """`convert`'s, which it leaves on stacks and heads."""

    unpad: bool = False
    token_budget: int | None = None
    fused_loss: bool = False
    reads_last: bool = False  # the model pools a stack's last position, even if that is padding
    why_padded: str = ""  # any of a stack's padding may be read
    is_memory: bool = False  # a stack is the encoder of an encoder-decoder
    reads_tokens: bool = False  # the model finds a decoder's last token by `pad_token_id`
    cuda_graph: bool = False


class Role(NamedTuple):
    run: Callable[[Any, Arguments, int], Any]  # of the module, and what `call_own` takes
    watch: type[Watch]


ROLES: dict[str, Role] = {}  # "layer", "stack" and "head", each from the file of that name


class Converted(nn.Module):
    """Marks those classes. It is their last base, so that it hides nothing of the model's."""

    _fastattn_stock: Any
    _fastattn_role: str
    _fastattn_first: str  # the name of its first argument
    _fastattn_takes_cache: bool
    _fastattn_watch: Watch
    _fastattn_options = Options()

    def __reduce_ex__(self, protocol: Any) -> Any:
        """By its name, pickle would find the model's own class."""
        reduced = super().__reduce_ex__(2)
        if not is_converted(type(self)):  # FSDP's subclass of ours, or a user's
            return reduced
        return new_converted, (self._fastattn_stock, self._fastattn_role), *reduced[2:]


def is_converted(kind: type) -> bool:
    return "_fastattn_stock" in kind.__dict__


def has_role(module: Any, role: str) -> bool:
    return isinstance(module, Converted) and module._fastattn_role == role


def give_role(module: nn.Module, role: str) -> None:
    kind: Any = type(module)
    change_class(module, _subclass(kind, role))
    _watch(module)


def new_converted(stock: Any, role: str | None = None) -> nn.Module:
    """Where a pickle or a copy of a converted module starts. Those of 0.2.0 name no role."""
    if role is None:
        is_head = "labels" in parameter_names(stock.forward)
        role = "head" if is_head else "stack" if hasattr(stock, "config_class") else "layer"
    return object.__new__(_subclass(stock, role))


def _watch(module: Any) -> None:
    vars(module)[WATCH] = ROLES[module._fastattn_role].watch(module)


@cache
def _subclass(stock: Any, role: str) -> type:
    names, run = argument_names(stock), ROLES[role].run

    @wraps(stock.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        arguments = dict(zip(names, args, strict=False), **kwargs)
        # With too many, or one twice, it raises. A wrapper may keep this function past `revert`.
        if len(arguments) != len(args) + len(kwargs) or not isinstance(self, Converted):
            return stock.forward(self, *args, **kwargs)
        return run(self, arguments, len(args))

    def __setstate__(self: Any, state: Any) -> None:
        stock.__setstate__(self, state)
        _watch(self)

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:  # as by `type(model)(config)`
        stock.__init__(self, *args, **kwargs)
        _watch(self)

    # `Trainer`, `generate` and PEFT read the signature, and accelerate strips whatever is wrapped.
    del vars(forward)["__wrapped__"]
    vars(forward)["__signature__"] = inspect.signature(stock.forward)
    body = {"__module__": stock.__module__, "__doc__": stock.__doc__, "forward": forward}
    body |= {"__setstate__": __setstate__, "__init__": wraps(stock.__init__)(__init__)}
    body |= {"_fastattn_stock": stock, "_fastattn_role": role}
    body |= {"_fastattn_first": (*names, "")[0], "_fastattn_takes_cache": "use_cache" in names}
    if role == "head" and hasattr(stock, "generate"):
        body["generate"] = _generate_of(stock)
    return type(stock)(stock.__name__, (stock, Converted), body)


def _generate_of(stock: Any) -> Callable[..., Any]:
    @wraps(stock.generate)
    def generate(self: Any, *args: Any, **kwargs: Any) -> Any:
        with nullcontext() if torch.compiler.is_compiling() else generating():
            return stock.generate(self, *args, **kwargs)

    return generate
