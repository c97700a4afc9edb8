"""DDP averages only the gradients of calls that go through its wrapper, and is silent on others.

So under DDP a model's `loss`, its `logits` and a direct call raise RuntimeError, except under
`no_grad()` or `no_sync()`. Compiled code, a copied wrapper and a call from inside another wrapper
have no such guard.
"""

import gc
from functools import cache
from typing import Any
from weakref import WeakSet

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from fastattn import internals

_wrappers: WeakSet[Any] = WeakSet()


def _notice_wrapper(parent: nn.Module, name: str, child: nn.Module) -> None:
    if isinstance(parent, DistributedDataParallel):
        _wrappers.add(parent)


@cache
def watch_for_wrappers() -> None:
    """DDP leaves no mark on the module that it wraps, so only this hook can learn of it.

    The hook is for the whole process, so it is registered only once there is a model to guard.
    """
    register_module_module_registration_hook(_notice_wrapper)


def check_not_bypassing_ddp(model: nn.Module) -> None:
    """Raise if this call's gradients would stay on one rank, though DDP wraps `model`."""
    if torch.compiler.is_compiling() or not (_wrappers and torch.is_grad_enabled()):
        return
    recomputing = internals.graph_task_id() != -1  # for activation checkpointing
    if recomputing or internals.is_inside_ddp():
        return
    if _expects_to_sync(model):
        gc.collect()  # a wrapper that was dropped may live on in a cycle
        if _expects_to_sync(model):
            raise RuntimeError(
                "this call goes around the model's DistributedDataParallel wrapper, so its "
                "gradients wouldn't be averaged over the ranks. Call wrapper(source, target) for "
                "the loss, or wrapper(source, target, return_logits=True). To evaluate, use "
                "torch.no_grad(), and for one rank's own gradients, wrapper.no_sync()"
            )


def _expects_to_sync(model: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in model.parameters()) and any(
        getattr(wrapper, "require_backward_grad_sync", False)
        and not internals.uses_python_reducer(wrapper)  # it hooks the weights, and sees every call
        and model in wrapper.modules()
        for wrapper in _wrappers
    )
