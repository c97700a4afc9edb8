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
    class_weight: Tensor | None = None,
    z_loss: float = 0.0,
    softcap: float | None = None,
) -> Tensor:
    """The definition, on (tokens, width) `x`. As under autocast, the loss is at least float32."""
    logits = F.linear(x, weight, bias).to(torch.promote_types(x.dtype, torch.float32))
    if softcap is not None:
        logits = softcap * torch.tanh(logits / softcap)
    loss = F.cross_entropy(
        logits,
        target,
        None if class_weight is None else class_weight.to(logits.dtype),
        ignore_index=ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
    )
    if not z_loss:
        return loss
    counted = target != ignore_index
    penalty = torch.where(counted, z_loss * logits.logsumexp(-1).square(), 0.0)
    if reduction == "none":
        return loss + penalty
    return loss + (penalty.sum() / counted.sum() if reduction == "mean" else penalty.sum())
