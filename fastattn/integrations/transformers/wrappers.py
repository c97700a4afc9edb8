"""A `forward` that accelerate has set on an instance holds the function that its class had then.

When the class changes, the wrapper is made again round the new function. Copies of a model share
their wrappers' closures, so none is changed in place.
"""

import inspect
from collections.abc import Callable
from types import MethodType
from typing import Any

from torch import nn

Function = Callable[..., Any]


def runs_class_forward(module: nn.Module) -> bool:
    """Whether a call ends in its class's `forward`, through no wrappers but accelerate's."""
    return "forward" not in vars(module) or _rebound(module, type(module)) is not None


def change_class(module: nn.Module, kind: type) -> None:
    if "forward" in vars(module):
        vars(module).update(methods := _rebound(module, kind) or {})
        if "_old_forward" in methods:  # that hook's wrapper is this instance's alone
            vars(module)["forward"].__wrapped__ = methods["_old_forward"]
    module.__class__ = kind


def _rebound(module: Any, kind: Any) -> dict[str, Any] | None:
    """The instance's methods as they would be round `kind.forward`, or None if that is unknown."""
    state = vars(module)
    # A device_map's `forward` calls `_old_forward`, and `prepare` keeps `_original_forward`.
    is_hooked = "_old_forward" in state and _is_from(state["forward"], "accelerate.hooks")
    names = ["_old_forward" if is_hooked else "forward", "_original_forward"]
    methods = {}
    for name in names:
        method = state.get(name)
        if isinstance(method, MethodType) and method.__self__ is module:
            if (function := _around(method.__func__, type(module), kind.forward)) is not None:
                methods[name] = MethodType(function, module)
    return methods if names[0] in methods else None


def _around(function: Any, old: Any, new: Function) -> Function | None:
    """`function`, with `new` where it calls the `forward` of the class `old`."""
    if function is old.forward or function is inspect.unwrap(old.forward):  # as `unwrap_model` has
        return new
    inner = getattr(function, "__wrapped__", None)
    if _is_from(function, "accelerate.utils.operations") and hasattr(inner, "model_forward"):
        from accelerate.utils import convert_outputs_to_fp32  # type: ignore[import-untyped]

        inner = _around(inner.model_forward, old, new)  # type: ignore[union-attr]
        return None if inner is None else convert_outputs_to_fp32(inner)
    if _is_from(function, "torch.amp.autocast_mode"):
        autocast = inspect.getclosurevars(function).nonlocals.get("autocast_instance")
        inner = _around(inner, old, new)
        return None if inner is None or autocast is None else autocast(inner)
    return None


def _is_from(function: Any, home: str) -> bool:
    """By where its code was written: a wrapper takes the `__module__` of what it wraps."""
    function = getattr(function, "func", function)  # of a partial
    return getattr(function, "__globals__", {}).get("__name__") == home
