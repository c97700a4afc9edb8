"""Allocations and views that skip the dispatcher, by the functions that Inductor's code calls."""

from typing import Any

import torch

guards: Any = torch._C._dynamo.guards
reinterpret = guards._reinterpret_tensor  # (tensor, shape, strides, further offset)
_ALLOCATORS = {"cpu": guards._empty_strided_cpu, "cuda": guards._empty_strided_cuda}


def must_dispatch() -> bool:
    """A dispatch mode has to see each allocation, and deterministic mode fills them."""
    return bool(torch._C._len_torch_dispatch_stack()) or torch._C._get_deterministic_algorithms()


def allocator(device: torch.device) -> Any:
    """A function of (shape, strides, dtype). It allocates on the current device of that type."""
    return None if must_dispatch() else _ALLOCATORS.get(device.type)
