"""The output projection and its loss in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    label_smoothing: float = 0.0,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Tensor:
    """The definition, on (tokens, width) `x`. As under autocast, the loss is at least float32."""
    logits = F.linear(x, weight, bias).to(torch.promote_types(x.dtype, torch.float32))
    return F.cross_entropy(
        logits,
        target,
        ignore_index=ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
    )
