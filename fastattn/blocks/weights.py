"""Fetching the weights that a description names, without calling their modules."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from fastattn.backend import check_local
from fastattn.blocks.block import Weights
from fastattn.blocks.sharded import check_not_split
from fastattn.checks.layers import not_loaded


class Locations(NamedTuple):
    tables: list[dict]
    keys: list[str]


def fetch(module: nn.Module, names: Sequence[str]) -> Weights:
    return {name: attribute(module, name) for name in names}


def locations(module: nn.Module, names: Sequence[str]) -> Locations | None:
    """Where the weights lie, which is ten times as fast to read as their names.

    None if some weight is no parameter, as under a parametrization or in a `DataParallel` replica.
    """
    found = Locations([], [])
    for name in names:
        path, _, key = name.rpartition(".")
        owner = module.get_submodule(path)
        if key not in owner._parameters or key in vars(owner) or hasattr(type(owner), key):
            return None
        found.tables.append(owner._parameters)
        found.keys.append(key)
    return found


def attribute(module: nn.Module, name: str) -> Any:
    for step in name.split("."):
        module = getattr(module, step)
    return module


def submodule(module: Any, path: str) -> Any:
    """As `get_submodule`, in a tenth of the time."""
    for step in path.split("."):
        module = module._modules[step]
    return module


def check_weights(owner: str, weights: Weights, x: Tensor) -> None:
    """They are about to be applied to `x`. `owner` is the class of the module that names them."""
    for name, weight in weights.items():
        if weight is not None:
            if weight.is_meta and not x.is_meta:
                raise not_loaded(name, owner, x)
            if type(weight) is not nn.Parameter:
                check_not_split(name, weight)
    check_local("the input", x)
