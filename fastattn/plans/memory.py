"""Allocations that skip the dispatcher, by the functions that Inductor's code calls."""

from typing import Any

import torch

from fastattn import internals


def must_dispatch() -> bool:
    """A dispatch mode has to see each allocation, and deterministic mode fills them."""
    return bool(internals.dispatch_mode_count()) or internals.is_deterministic()


def allocator(device: torch.device) -> Any:
    """A function of (shape, strides, dtype). It allocates on the current device of that type."""
    return None if must_dispatch() else internals.EMPTY_STRIDED.get(device.type)
