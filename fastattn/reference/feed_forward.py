"""The Transformer's feed-forward block in plain PyTorch."""

from collections.abc import Callable
from functools import partial

import torch.nn.functional as F
from torch import Tensor

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * (1.702 * x).sigmoid(),
    "silu": F.silu,
    "relu2": lambda x: F.relu(x).square(),
}


def feed_forward(
    x: Tensor,
    w1: Tensor,
    b1: Tensor | None,
    w2: Tensor,
    b2: Tensor | None,
    *,
    activation: str = "relu",
    dropout_p: float = 0.0,
) -> Tensor:
    """linear(dropout(activation(linear(x)))), with torch's own dropout."""
    hidden = ACTIVATIONS[activation](F.linear(x, w1, b1))
    if dropout_p > 0:
        hidden = F.dropout(hidden, dropout_p)
    return F.linear(hidden, w2, b2)


def formula(
    x: Tensor,
    w1: Tensor,
    b1: Tensor | None,
    w2: Tensor,
    b2: Tensor | None,
    *,
    activation: str = "relu",
    dropout_p: float = 0.0,
    keep: Tensor | None = None,
) -> Tensor:
    """The same with a given mask: `keep` is bool, (..., hidden), and True where a unit survives."""
    hidden = ACTIVATIONS[activation](F.linear(x, w1, b1))
    if keep is not None:
        hidden = hidden * keep * (1 / (1 - dropout_p) if dropout_p < 1 else 0.0)
    return F.linear(hidden, w2, b2)
