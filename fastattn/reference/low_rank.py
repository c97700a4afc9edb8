"""A linear map's low-rank term (LoRA), in plain PyTorch."""

import torch.nn.functional as F
from torch import Tensor


def low_rank(
    x: Tensor, a: Tensor, b: Tensor, scale: float, dropout_p: float = 0.0,
    keep: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """`scale * linear(linear(dropout(x), a), b)`, in the dtype of `a` unless autocast sets one.

    Dropout is torch's own, unless `keep` gives its mask: bool, and shaped as `x`.
    """
    x = x.to(a.dtype)
    if keep is not None:
        x = x * keep * (1 / (1 - dropout_p) if dropout_p < 1 else 0.0)
    elif dropout_p > 0:
        x = F.dropout(x, dropout_p)
    return F.linear(F.linear(x, a), b) * scale
