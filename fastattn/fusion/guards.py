"""Which submodules a layer may fuse. To fuse one is to skip its call, so nothing may hang on that.

Hooks, parameters and flags change over a module's life, so every call asks again.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.nn.modules import module as registry

from fastattn.backend import is_dtensor, reaches_kernels, takes_kernels
from fastattn.fusion.sharded import is_sharded, original_type, other_hooks

# `functional_call` puts bare tensors in the parameters' place, and tracing puts its own.
_ORDINARY = (nn.Parameter, type(None), Tensor, FakeTensor, FunctionalTensor)
_GELUS = {"none": "gelu", "tanh": "gelu_tanh"}


def worth_fusing(op: str, x: Tensor) -> bool:
    """Away from the kernels there is nothing to gain over calling the submodules, as torch does.

    `explain()` still hears why, and a demand for the kernels still raises.
    """
    return reaches_kernels(x) or takes_kernels(op, x)


def is_plain(module: Any, *types: type, ungathered: bool = False) -> bool:
    """Whether `module` is exactly one of `types`, with ordinary parameters and no hooks.

    `ungathered` asks ahead of the call in which FSDP makes the parameters ordinary.
    """
    if (
        type(module) not in types
        or module._forward_hooks
        or module._forward_pre_hooks
        or _is_intercepted(module)
    ):
        return False
    for parameter in module._parameters.values():
        if type(parameter) not in _ORDINARY and not (ungathered and is_dtensor(parameter)):
            return False
    return True


def is_only_sharded(module: Any, kind: type) -> bool:
    """Whether `module` was a plain `kind` until `fully_shard`, and has had no other change."""
    return (
        is_sharded(module)
        and original_type(module) is kind
        and not other_hooks(module._forward_hooks)
        and not other_hooks(module._forward_pre_hooks)
        and not _is_intercepted(module)
    )


def _is_intercepted(module: nn.Module) -> bool:
    """By anything but forward hooks of its own."""
    return bool(
        module._backward_hooks
        or module._backward_pre_hooks
        or registry._global_forward_hooks
        or registry._global_forward_pre_hooks
        or registry._global_backward_hooks
        or registry._global_backward_pre_hooks
        or "forward" in module.__dict__
    )


def is_plain_norm(norm: Any) -> bool:
    return is_plain(norm, nn.LayerNorm) and len(norm.normalized_shape) == 1


def inherits(module: nn.Module, method: str, owner: type) -> bool:
    """Whether `module`'s method is still `owner`'s: neither overridden nor set on the instance."""
    return getattr(type(module), method) is getattr(owner, method) and method not in module.__dict__


def dropout_rate(dropout: Any) -> float | None:
    """What a plain dropout drops right now, or None if it has to be called."""
    if is_plain(dropout, nn.Dropout):
        return dropout.p if dropout.training else 0.0
    return 0.0 if is_plain(dropout, nn.Identity) else None


def activation_name(activation: Any) -> str | None:
    """`feed_forward`'s name for a function or a module, or None if it has to be called."""
    if activation is F.relu or activation is torch.relu or is_plain(activation, nn.ReLU):
        return "relu"
    if activation is F.gelu:
        return "gelu"
    if is_plain(activation, nn.GELU):
        return _GELUS.get(activation.approximate)
    if activation is F.silu or is_plain(activation, nn.SiLU):
        return "silu"
    if isinstance(activation, partial) and activation.func is F.gelu:
        return _GELUS.get(activation.keywords.get("approximate", "none"))
    return None
