"""The `forward` that accelerate sets on an instance, told without importing accelerate.

A `device_map` wraps a module's `forward` in a hook, and `Accelerator.prepare` wraps it in autocast.
Both hold on to the function that the class had then, so they would miss a change of class.
"""

from types import MethodType
from typing import Any

import torch
from torch import nn

_KEPT = "_old_forward", "_original_forward"  # where each of the two keeps what it wrapped


def runs_forward_of(module: nn.Module, owner: Any) -> bool:
    """Whether a call of `module` ends in `owner.forward`, directly or inside accelerate's."""
    if type(module).forward is not owner.forward:
        return False
    forward = module.__dict__.get("forward")
    return forward is None or _is_own(module, forward) or _innermost_wrapper(module) is not None


def follow_class(module: nn.Module) -> bool:
    """Make a call of `module` run the `forward` of whatever class it has then. False if it can't.

    A deep copy shares its original's wrapping function, so this changes no call's result.
    """
    state = vars(module)
    if "forward" in state and _is_own(module, state["forward"]):  # as unwrapping leaves it
        del state["forward"]
    if "forward" not in state:
        return True
    if (wrapper := _innermost_wrapper(module)) is None:
        return False
    bound = MethodType(forward, module)
    state.update({name: bound for name in _KEPT if _is_own(module, state.get(name))})
    for cell in getattr(wrapper, "__closure__", None) or ():
        if cell.cell_contents is type(module).forward:
            cell.cell_contents = forward
    wrapper.__wrapped__ = bound if isinstance(wrapper.__wrapped__, MethodType) else forward
    return True


def forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """A pickle finds a bound method by its name, so this one has that of the method it calls."""
    return type(module).forward(module, *args, **kwargs)


def placement(module: nn.Module) -> torch.device | None:
    """The device to which a `device_map`'s hook moves the inputs of `module`."""
    hook: Any = module.__dict__.get("_hf_hook")
    if type(hook).__name__ != "AlignDevicesHook" or hook.execution_device is None:
        return None
    return torch.device(hook.execution_device)


def only_moves_to(module: nn.Module, device: torch.device | None) -> bool:
    """Whether the `forward` set on `module` adds nothing to a call whose inputs are on `device`."""
    state = module.__dict__
    if _is_own(module, state["forward"]):
        return True
    if device is None or placement(module) != device or "_original_forward" in state:
        return False
    hook = state["_hf_hook"]
    if hook.offload or hook.io_same_device or hook.no_grad:
        return False
    return _innermost_wrapper(module) is state["forward"]


def _is_own(module: nn.Module, method: Any) -> bool:
    return (
        isinstance(method, MethodType)
        and method.__self__ is module
        and method.__func__ in (type(module).forward, forward)
    )


def _innermost_wrapper(module: nn.Module) -> Any:
    """Of accelerate's, if that one calls the class's `forward`."""
    if not any(name in module.__dict__ for name in _KEPT):
        return None
    wrapper = module.__dict__["forward"]
    while (inner := getattr(wrapper, "__wrapped__", None)) is not None:
        if inner in (type(module).forward, forward) or _is_own(module, inner):
            return getattr(wrapper, "__func__", wrapper)
        wrapper = inner
    return None
