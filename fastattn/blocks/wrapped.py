"""The `forward` that accelerate sets on an instance.

A `device_map` wraps a module's `forward` in a hook, and `Accelerator.prepare` wraps it in autocast.
Both hold on to the function that the class had then, so a change of class makes them again round
the new one. Copies of a model share their wrappers' closures, so none is changed in place.
"""

import inspect
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import nn

# Where the code of the two wrappers that `prepare` makes was written.
_WIDENS, _AUTOCASTS = "accelerate.utils.operations", "torch.amp.autocast_mode"


def runs_forward_of(module: nn.Module, owner: Any) -> bool:
    """Whether a call of `module` ends in `owner.forward`, directly or inside accelerate's."""
    if type(module).forward is not owner.forward:
        return False
    state = module.__dict__
    return "forward" not in state or _wrappers(module, state[_called(state)]) is not None


def own_forward(module: nn.Module) -> Callable[..., Any]:
    """The `forward` that the module's class had before `convert`."""
    kind: Any = getattr(type(module), "_fastattn_stock", type(module))
    return kind.forward


def change_class(module: nn.Module, kind: Any) -> None:
    """Of a module that runs its class's `forward`, and is to run that of `kind`."""
    state = vars(module)
    if "forward" in state:
        for name in (_called(state), "_original_forward"):  # `prepare` keeps the second
            if (wrappers := _wrappers(module, state.get(name))) is not None:
                state[name] = MethodType(_around(kind.forward, wrappers), module)
        if _called(state) != "forward":  # that hook's wrapper is this instance's alone
            _beneath(state["forward"]).__wrapped__ = state["_old_forward"]
    module.__class__ = kind


def placement(module: nn.Module) -> torch.device | None:
    """The device to which a `device_map`'s hook moves the inputs of `module`."""
    hook: Any = module.__dict__.get("_hf_hook")
    if type(hook).__name__ != "AlignDevicesHook" or hook.execution_device is None:
        return None
    return torch.device(hook.execution_device)


def only_moves_to(module: nn.Module, device: torch.device | None) -> bool:
    """Whether the `forward` set on `module` adds nothing to a call whose inputs are on `device`."""
    state = module.__dict__
    if _wrappers(module, state[_called(state)]) != []:
        return False
    if _called(state) == "forward":  # the class's own, as unwrapping leaves it
        return True
    if _beneath(state["forward"]) is not state["forward"]:
        return False
    hook = state["_hf_hook"]
    is_there = device is not None and placement(module) == device
    return is_there and not (hook.offload or hook.io_same_device or hook.no_grad)


def _called(state: dict[str, Any]) -> str:
    """The name of the instance's method that does the work. A `device_map`'s hook calls another."""
    is_hooked = (
        "_old_forward" in state and _defined_in(_beneath(state["forward"])) == "accelerate.hooks"
    )
    return "_old_forward" if is_hooked else "forward"


def _wrappers(module: nn.Module, method: Any) -> list[Any] | None:
    """Those between `method` and its class's `forward`, or None if any isn't accelerate's."""
    if not (isinstance(method, MethodType) and method.__self__ is module):
        return None
    function: Any = method.__func__
    found, own = [], type(module).forward
    while function is not own and function is not inspect.unwrap(own):  # `unwrap_model` leaves that
        found.append(function)
        if (function := _inner(function)) is None:
            return None
    return found


def _inner(function: Any) -> Any:
    """What one of the wrappers of `prepare` calls. None for any other function."""
    if _defined_in(function) == _AUTOCASTS:
        return function.__wrapped__
    if _defined_in(function) == _WIDENS:
        return getattr(function.__wrapped__, "model_forward", None)
    return None


def _beneath(function: Any) -> Any:
    """What is left without the wrappers of `prepare`, which may go round a `device_map`'s hook."""
    while (inner := _inner(function)) is not None:
        function = inner
    return function


def _around(forward: Callable[..., Any], wrappers: list[Any]) -> Callable[..., Any]:
    for wrapper in reversed(wrappers):
        if _defined_in(wrapper) == _WIDENS:
            forward = wrapper.__globals__["convert_outputs_to_fp32"](forward)
        else:
            forward = inspect.getclosurevars(wrapper).nonlocals["autocast_instance"](forward)
    return forward


def _defined_in(function: Any) -> str | None:
    """The module in which it was written. A wrapper takes the `__module__` of what it wraps."""
    function = getattr(function, "func", function)  # of a partial
    return getattr(function, "__globals__", {}).get("__name__")
