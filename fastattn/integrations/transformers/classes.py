"""Subclasses of transformers' layers and models, made on demand, which change only `forward`.

Each has the name and the module of its base. transformers goes by those: for `architectures`, for
`_no_split_modules`, for the outputs that it can record and for the weights' names on disk.
"""

import inspect
from collections.abc import Callable
from functools import cache, wraps
from typing import Any, NamedTuple

from torch import nn

Arguments = dict[str, Any]


class Options(NamedTuple):
    """`convert`'s, which it leaves on stacks and heads."""

    unpad: bool = False
    token_budget: int | None = None
    fused_loss: bool = False
    is_pooled: bool = False  # unused, but the pickles of 0.2.0 have a field here
    why_padded: str = ""  # any of a stack's padding may be read
    is_memory: bool = False  # a stack is the encoder of an encoder-decoder


class Converted(nn.Module):
    """Marks those classes. It is their last base, so that it hides nothing of transformers'."""

    _fastattn_stock: Any
    _fastattn_row: Any  # of `FAMILIES`
    _fastattn_options = Options()

    def __reduce_ex__(self, protocol: Any) -> Any:
        """By its name, pickle would find transformers' class."""
        reduced = super().__reduce_ex__(2)
        if not is_converted(type(self)):  # FSDP's subclass of ours, or a user's
            return reduced
        from fastattn.integrations.transformers.convert import new_converted

        return new_converted, (self._fastattn_stock,), *reduced[2:]


def is_converted(kind: type) -> bool:
    return "_fastattn_stock" in kind.__dict__


@cache
def subclass(stock: Any, row: Any, run: Callable[[Any, Arguments], Any]) -> type:
    """`stock`, whose `forward` is `run` of the module and all its arguments by name."""
    parameters = list(inspect.signature(stock.forward).parameters.values())[1:]
    names = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]

    @wraps(stock.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        arguments = dict(zip(names, args, strict=False), **kwargs)
        # With too many, or one twice, it raises. A wrapper may keep this function past `revert`.
        if len(arguments) != len(args) + len(kwargs) or not isinstance(self, Converted):
            return stock.forward(self, *args, **kwargs)
        return run(self, arguments)

    # `Trainer`, `generate` and PEFT read the signature, and accelerate strips whatever is wrapped.
    del vars(forward)["__wrapped__"]
    vars(forward)["__signature__"] = inspect.signature(stock.forward)
    body = {"__module__": stock.__module__, "__doc__": stock.__doc__, "forward": forward}
    body |= {"_fastattn_stock": stock, "_fastattn_row": row}
    return type(stock.__name__, (stock, Converted), body)


def call_stock(module: Converted, arguments: Arguments) -> Any:
    return module._fastattn_stock.forward(module, **arguments)


def cache_of(arguments: Arguments) -> Any:
    """The keyword is `past_key_values` in transformers 5.17, and `cache` in 5.27."""
    found = arguments.get("cache")
    return arguments.get("past_key_values") if found is None else found
