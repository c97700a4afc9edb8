"""The gated feed-forward block (SwiGLU, GEGLU, ReGLU) in plain PyTorch."""

import torch.nn.functional as F
from torch import Tensor

from fastattn.reference.feed_forward import ACTIVATIONS


def gated_feed_forward(
    x: Tensor,
    w_gate: Tensor,
    w_up: Tensor,
    w_down: Tensor,
    *,
    activation: str = "silu",
    dropout_p: float = 0.0,
) -> Tensor:
    """linear(dropout(activation(linear(x)) * linear(x))), with torch's own dropout."""
    hidden = ACTIVATIONS[activation](F.linear(x, w_gate)) * F.linear(x, w_up)
    if dropout_p > 0:
        hidden = F.dropout(hidden, dropout_p)
    return F.linear(hidden, w_down)


def formula(
    x: Tensor,
    w_gate: Tensor,
    w_up: Tensor,
    w_down: Tensor,
    *,
    activation: str = "silu",
    dropout_p: float = 0.0,
    keep: Tensor | None = None,
) -> Tensor:
    """The same with a given mask: `keep` is bool, (..., hidden), and True where a unit survives."""
    hidden = ACTIVATIONS[activation](F.linear(x, w_gate)) * F.linear(x, w_up)
    if keep is not None:
        hidden = hidden * keep * (1 / (1 - dropout_p) if dropout_p < 1 else 0.0)
    return F.linear(hidden, w_down)
