"""Sizes that would run on for hours or die in the allocator are refused at once, by name.

A size that is no int is left to the checks that follow, which for a drop-in are torch's.
"""

from typing import Any

import torch

MOST_LAYERS = 10_000  # each is built by Python, also on the meta device
MOST_TOKENS = 2**31 - 1
_SURELY_FITS = 2**28

Device = torch.device | str | None


def check_depth(**counts: Any) -> None:
    for name, count in counts.items():
        if isinstance(count, int) and count > MOST_LAYERS:
            raise ValueError(f"{name} must be at most {MOST_LAYERS:,}, got {count}")


def check_fits(what: str, size: int, device: Device, /, **causes: Any) -> None:
    """`what` takes at least `size` bytes, because of the arguments in `causes`."""
    if size <= _SURELY_FITS:
        return
    device = torch.get_default_device() if device is None else torch.device(device)
    if size >= 2**63 or not _has_room(size, device):
        named = ", ".join(f"{name}={value}" for name, value in causes.items())
        raise ValueError(
            f"with {named}, {what} would take at least {size / 2**30:,.0f} GiB, which is more than "
            f"{device} has"
        )


def check_matrices(device: Device, dtype: Any, stacked: int = 1, /, **widths: Any) -> None:
    """For a module with a weight of the first width by each of the others, and by `stacked` times
    itself. Only the largest counts, as a model may be built and offloaded a weight at a time."""
    widths = {name: width for name, width in widths.items() if isinstance(width, int)}
    if widths and isinstance(dtype := dtype or torch.get_default_dtype(), torch.dtype):
        first, *others = widths.values()
        size = first * max([stacked * first, *others]) * dtype.itemsize
        check_fits("a weight", size, device, **widths)


def _has_room(size: int, device: torch.device) -> bool:
    if device.type == "cuda":
        return size <= torch.cuda.get_device_properties(device).total_memory
    try:
        torch.empty(size, dtype=torch.uint8, device=device)  # untouched pages cost nothing
    except RuntimeError:
        return False
    return True
