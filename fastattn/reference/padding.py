"""Zeroing the padding, since a NaN there would survive multiplication by a weight of zero."""

import torch
from torch import Tensor


def without_padding(source: Tensor, mask: Tensor | None, lengths: Tensor | None = None) -> Tensor:
    """(batch, [heads,] keys, dim), cleared under a bool (batch, keys) mask and past `lengths`."""
    # Backward gets this new tensor, since the caller may edit its own mask before then.
    real = ~mask if mask is not None and mask.dtype == torch.bool else None
    if lengths is not None:
        filled = torch.arange(source.shape[-2], device=source.device) < lengths[:, None]
        real = filled if real is None else real & filled
    if real is None:
        return source
    rows = real[:, None, :, None] if source.dim() == 4 else real[:, :, None]
    return torch.where(rows, source, 0.0)
