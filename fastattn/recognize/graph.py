"""The operators of one call of a module."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fastattn.internals import pytree

# They move elements and compute nothing.
RESHAPES = frozenset("view reshape flatten unflatten unsqueeze squeeze".split())
SLICES = frozenset("getitem split chunk unbind narrow select split_with_sizes item".split())
COPIES = frozenset("contiguous clone".split())
TURNS = frozenset("transpose permute swapaxes movedim mT expand repeat_interleave".split())
MOVES = RESHAPES | SLICES | COPIES | TURNS
CASTS = frozenset("to type float half bfloat16".split())


class Refusal(BaseException):
    """Why a module keeps its own code. It passes through that code's `except Exception`."""

    def __init__(self, reason: str, scope: tuple["Scope", ...] | None = None) -> None:
        self.reason, self.scope = reason, scope

    def __str__(self) -> str:
        path = self.scope[-1].path if self.scope else ""
        return f"{path} has to be called: {self.reason}" if path else self.reason


@dataclass(eq=False)
class Scope:
    """One call of a submodule."""

    path: str
    is_unary: bool  # it maps one tensor to one, so it could be called as a part


@dataclass(eq=False, repr=False)
class Node:
    """An operator's result, with nodes in place of the tensors among its arguments.

    The leaves are "argument" and "weight", whose `name` says which. An operator with several
    results has an "item" for each. A submodule that isn't looked into is a "call".
    """

    op: str
    function: Any = None
    args: tuple = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    shape: tuple[int, ...] = ()
    dtype: Any = None  # None unless it is one tensor
    name: Any = None
    scope: tuple[Scope, ...] = ()
    index: int = 0
    flows: bool = False  # whether it depends on the hidden states

    def __post_init__(self) -> None:
        self.parents = [each for each in leaves((self.args, self.kwargs)) if type(each) is Node]
        self.flows |= any(parent.flows for parent in self.parents)

    def __repr__(self) -> str:
        return f"<{self.op} {self.name or ''} {self.shape}>"

    def bind(self, names: str, **defaults: Any) -> list[Any]:
        """The arguments of these names, in their order, however they were passed."""
        given = defaults | dict(zip(names.split(), self.args, strict=False)) | self.kwargs
        if len(self.args) > len(names.split()) or self.kwargs.keys() - set(names.split()):
            raise self.refusal(f"its {self.op} has an argument that no kernel takes")
        return [given.get(name) for name in names.split()]

    def operands(self, op: str) -> Iterator[tuple["Node", Any]]:
        """If this is just `a + b` or `a * b`: each operand that is a tensor, beside the other."""
        if self.op == op and len(self.args) == 2 and not self.kwargs:
            yield from (pair for pair in (self.args, self.args[::-1]) if type(pair[0]) is Node)

    def ancestors(self) -> list["Node"]:
        """With itself, in the order of the call."""
        found: dict[Node, None] = {}

        def visit(node: Node) -> None:
            if node not in found:
                for parent in node.parents:
                    visit(parent)
                found[node] = None

        visit(self)
        return list(found)

    def refusal(self, reason: str = "") -> Refusal:
        return Refusal(reason or f"its {self.op} is no part of a layer that we fuse", self.scope)


def leaves(tree: Any) -> list[Any]:
    """A slice's bounds count, as they don't to torch."""
    found: list[Any] = []
    for leaf in pytree.tree_leaves(tree):
        found += (leaf.start, leaf.stop, leaf.step) if type(leaf) is slice else (leaf,)
    return found


def mapped(function: Any, tree: Any) -> Any:
    if type(tree) is slice:
        return slice(*map(function, (tree.start, tree.stop, tree.step)))
    if type(tree) in (tuple, list, torch.Size):
        return (list if type(tree) is list else tuple)(mapped(function, each) for each in tree)
    if type(tree) is dict:
        return {key: mapped(function, each) for key, each in tree.items()}
    return function(tree)


def evaluate(node: Node, given: dict[Node, Any], keeps_dtype: bool = True) -> Any:
    """The value of `node` from those `given`. With `keeps_dtype`, casts do nothing."""

    def value(each: Any) -> Any:
        if isinstance(each, torch.SymInt):
            return each.value  # type: ignore[attr-defined]
        if isinstance(each, torch.device):
            return torch.device("cpu")
        if type(each) is not Node:
            return each
        if each not in known:
            if each.function is None:
                raise each.refusal()
            args, kwargs = mapped(value, (each.args, each.kwargs))
            if keeps_dtype and each.op in CASTS:
                known[each] = args[0]
            elif each.op == "view" and each.dtype == each.parents[0].dtype:  # of any strides
                known[each] = args[0].reshape(*args[1:], **kwargs)
            elif args and isinstance(args[0], Tensor) and each.op not in MOVES:
                known[each] = each.function(args[0].clone(), *args[1:], **kwargs)  # if in place
            else:
                known[each] = each.function(*args, **kwargs)
        return known[each]

    known = dict(given)
    return value(node)
