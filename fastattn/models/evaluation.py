"""A model in eval mode for one caller, while other threads may train it or generate from it."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, TypeVar

from torch import nn

Module = TypeVar("Module", bound=nn.Module)

_switching = threading.RLock()


@contextmanager
def evaluating(model: Module) -> Iterator[Module]:
    """Yield `model` in eval mode: as a view, which leaves its own flags alone, where that works.

    A method set on an instance, as accelerate and `torch.compile` set `forward`, is bound to that
    instance and would never see the view. Such a model is switched itself, by one thread at a time.
    """
    if not any(map(_has_own_method, model.modules())):
        yield _eval_view(model)
        return
    with _switching:
        training = [module for module in model.modules() if module.training]
        try:
            model.eval()
            yield model
        finally:
            for module in training:
                module.training = True


def _has_own_method(module: nn.Module) -> bool:
    kind: type = type(module)
    return not _methods(kind).isdisjoint(vars(module))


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
