"""The converted, the stock and the float64 copy of a model."""

import copy
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parameter import is_lazy

from fastattn.comparison.call import tensors_in
from fastattn.comparison.survey import hookable
from fastattn.internals import pytree


class SharedModule(TypeError):
    """A copy has called a part of its original."""


def copied(model: nn.Module) -> nn.Module:
    """Also of a model that has kept a result, such as a spectral norm's weight."""
    for name, parameter in model.named_parameters():
        if is_lazy(parameter):
            raise ValueError(f"model has yet to make {name}: call it once before compare")
        if parameter.is_meta:
            raise ValueError(f"model has {name} on meta: compare needs its weights loaded")
    kept = (tensor for module in model.modules() for _, tensor in tensors_in(vars(module), ""))
    memo: dict[int, Any] = {
        id(tensor): tensor.detach().clone() for tensor in kept if not tensor.is_leaf
    }
    try:
        result = copy.deepcopy(model, memo)
    except Exception as error:
        raise TypeError(f"compare works on copies, but model can't be copied: {error}") from error
    # `__setstate__` may hide a child behind a default, as torch's decoder layer its activation.
    for module in model.modules():
        own = vars(memo.get(id(module), module))
        for name in module._modules.keys() - vars(module).keys():
            own.pop(name, None)
    return result


def widened(model: nn.Module) -> nn.Module:
    """A copy in float64. Each module widens its arguments, as `forward` may make narrower ones.

    Hooks would take torch's encoder off its fast path, whose outputs differ over the padding.
    """
    wide = copied(model).double()
    for _, module in hookable(wide):
        own = vars(module)
        own |= {name: _wide(value) for name, value in own.items() if isinstance(value, Tensor)}
        own["forward"] = partial(_call_wide, module.forward)
    return wide


def shorten(model: nn.Module, fused: list[str], most: int) -> bool:
    """Cut each list of `fused` layers to its first `most`. Says whether any was longer."""
    stacks = [
        module
        for name, module in model.named_modules()
        if isinstance(module, nn.ModuleList)
        and len(module) > most
        and all(f"{name}.{index}" in fused for index in range(len(module)))
    ]
    for stack in stacks:
        del stack[most:]
    return bool(stacks)


def share_buffers(source: nn.Module, *others: nn.Module) -> None:
    """The copies have run different numbers of passes, each of which may update a buffer."""
    buffers = dict(source.named_buffers())
    with torch.no_grad():
        for other in others:
            for name, buffer in other.named_buffers():
                if name in buffers and buffers[name].shape == buffer.shape:
                    buffer.copy_(buffers[name])


@contextmanager
def protecting(model: nn.Module) -> Iterator[None]:
    """Stops a copy that calls into `model`, before that changes anything."""
    names = {module: name for name, module in model.named_modules()}

    def check(module: nn.Module, args: Any) -> None:
        if module in names:
            raise SharedModule(
                f"compare works on copies, but a copy of model still calls the original's "
                f"{names[module] or 'forward'}: use a method in place of the lambda or wrapper "
                "that refers to it"
            )

    with register_module_forward_pre_hook(check), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*when there are global hooks")  # of `torch.compile`
        yield


def _call_wide(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return forward(*_wide(args), **{name: _wide(value) for name, value in kwargs.items()})


def _wide(tree: Any) -> Any:
    """Also inside tuples, as an LSTM's state. A list or a dict may be shared, so it stays."""

    def widen(leaf: Any) -> Any:
        return leaf.double() if isinstance(leaf, Tensor) and leaf.is_floating_point() else leaf

    return pytree.tree_map(widen, tree, is_leaf=lambda node: type(node) is not tuple)
