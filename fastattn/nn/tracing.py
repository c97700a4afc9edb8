"""Lets the TorchScript ONNX exporter call a `forward` that has keyword-only parameters."""

import inspect
from typing import Any

from torch import nn


def traced_forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """A module's `_slow_forward`, which torch calls in place of `forward` while it traces.

    That exporter passes a value for every parameter, and all of them by position.
    """
    spec = inspect.getfullargspec(type(module).forward)
    positional = len(spec.args) - 1
    if spec.varargs is None and len(args) == positional + len(spec.kwonlyargs):
        kwargs |= zip(spec.kwonlyargs, args[positional:], strict=True)
        args = args[:positional]
    return nn.Module._slow_forward(module, *args, **kwargs)
