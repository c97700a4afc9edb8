"""The Transformer's feed-forward block, with or without a gate, in plain PyTorch."""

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
    w_up: Tensor | None = None,
    b_up: Tensor | None = None,
    *,
    packed: str | None = None,
    activation: str = "relu",
    dropout_p: float = 0.0,
    keep: Tensor | None = None,
) -> Tensor:
    """linear(dropout(activation(linear(x)))). With a gate, linear(x, w_up) joins the activation.

    `packed` is "gate_up" or "up_gate" where `w1` and `b1` hold both. Dropout is torch's own, unless
    `keep` gives its mask: bool, (..., hidden), and True where a unit survives.
    """
    pre, up = F.linear(x, w1, b1), None if w_up is None else F.linear(x, w_up, b_up)
    if packed is not None:
        pre, up = pre.chunk(2, -1)[:: 1 if packed == "gate_up" else -1]
    hidden = ACTIVATIONS[activation](pre)
    if up is not None:
        hidden = hidden * up
    if keep is not None:
        hidden = hidden * keep * (1 / (1 - dropout_p) if dropout_p < 1 else 0.0)
    elif dropout_p > 0:
        hidden = F.dropout(hidden, dropout_p)
    return F.linear(hidden, w2, b2)


def gated_feed_forward(
    x: Tensor, w_gate: Tensor, w_up: Tensor, w_down: Tensor, *, activation: str = "silu",
    dropout_p: float = 0.0, b_gate: Tensor | None = None, b_up: Tensor | None = None,
    b_down: Tensor | None = None, keep: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """The same, with the arguments of the public function."""
    tensors = x, w_gate, b_gate, w_down, b_down, w_up, b_up
    return feed_forward(*tensors, activation=activation, dropout_p=dropout_p, keep=keep)
