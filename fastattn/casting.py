"""What autocast does to an operation's inputs. Our operators cast for themselves."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor

MaybeTensor = TypeVar("MaybeTensor", Tensor, Tensor | None)


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    """The dtype of matmuls on this tensor's device, or None when autocast is off."""
    device = "cuda" if tensor.is_cuda else "cpu" if tensor.is_cpu else tensor.device.type  # quicker
    if device == "meta" or not torch.is_autocast_enabled(device):
        return None
    return torch.get_autocast_dtype(device)


def cast_dtype(tensor: Tensor) -> torch.dtype | None:
    """What autocast casts this very tensor to, or None if it leaves the tensor alone."""
    if not tensor.is_floating_point() or tensor.dtype == torch.float64:
        return None
    return autocast_dtype(tensor)


def autocast(tensor: MaybeTensor) -> MaybeTensor:
    """The tensor as autocast would hand it to a matmul."""
    if tensor is None or (dtype := cast_dtype(tensor)) is None:
        return tensor
    return tensor.to(dtype)


def without_autocast(tensor: Tensor) -> AbstractContextManager[Any]:
    """For a reference whose inputs are cast already: autocast would round its float32 masks too."""
    if autocast_dtype(tensor) is None:
        return nullcontext()
    return torch.autocast(tensor.device.type, enabled=False)
