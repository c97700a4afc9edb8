"""A model in eval mode for one caller, while other threads may train it or generate from it."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, TypeVar

import torch
from torch import nn

from fastattn.blocks.guards import is_plain
from fastattn.models.kept import KeepsGraph

Module = TypeVar("Module", bound=nn.Module)

_switching = threading.RLock()


@contextmanager
def evaluating(model: Module) -> Iterator[Module]:
    """Yield `model` in eval mode: as a view, which leaves its own flags alone, where that works.

    A hook, a method set on an instance and TorchScript are bound to the original and would never
    see the view, and an overridden `train` may do anything. Such a model is switched itself, by one
    thread at a time.
    """
    if all(map(_may_be_viewed, model.modules())):
        yield _eval_view(model)
        return
    with _switching:
        modes = [(module, module.training) for module in model.modules()]
        if any(training for _, training in modes):
            try:
                yield model.eval()
            finally:
                for module, training in modes:  # a parent comes before its children
                    if module.training != training:
                        module.train(training)
            return
    yield model


def _may_be_viewed(module: nn.Module) -> bool:
    kind: type = type(module)
    return (
        is_plain(module, kind)
        and kind.train in (nn.Module.train, KeepsGraph.train)  # type: ignore[attr-defined]
        and kind.eval is nn.Module.eval  # type: ignore[attr-defined]
        and not isinstance(module, torch.jit.ScriptModule)
        and _methods(kind).isdisjoint(vars(module))
    )


@lru_cache
def _methods(kind: type) -> frozenset[str]:
    return frozenset(name for name in dir(kind) if callable(getattr(kind, name, None)))


def _eval_view(module: Any) -> Any:
    """`module` if all of it is in eval mode, else a copy that shares its weights and hooks."""
    children = {
        name: None if child is None else _eval_view(child)
        for name, child in module._modules.items()
    }
    if not module.training and children == module._modules:
        return module
    view = object.__new__(type(module))
    # Compiled code is left behind, since it is bound to the original.
    vars(view).update(vars(module), training=False, _modules=children, _compiled_call_impl=None)
    return view
