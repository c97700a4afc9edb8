"""A saved-tensor hook gives back the same values, but may lay them out in any way.

`save_on_cpu(pin_memory=True)` makes them contiguous, and a plan finds its views by their strides.
"""

import torch
from torch import Tensor

Layout = tuple[torch.Size, tuple[int, ...], torch.dtype, torch.device]


def layout_of(tensor: Tensor) -> Layout:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device


def laid_out(tensor: Tensor, layout: Layout) -> Tensor:
    """The tensor itself if it has this layout and is aligned, and else a copy that has."""
    is_plain = type(tensor) is Tensor or type(tensor) is torch.nn.Parameter
    if is_plain and layout_of(tensor) == layout and tensor.data_ptr() % 16 == 0:
        return tensor
    shape, strides, dtype, device = layout
    if tensor.shape != shape:
        raise RuntimeError(
            f"a saved-tensor hook took a tensor of shape {tuple(shape)}, and gave back one of "
            f"shape {tuple(tensor.shape)}"
        )
    copy = torch.empty_strided(shape, strides, dtype=dtype, device=device)
    once = tuple(slice(None if stride else 1) for stride in strides)  # an expanded axis
    copy[once] = tensor.detach()[once]
    return copy
