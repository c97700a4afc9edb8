"""`feed_forward`: two linear maps, with an activation and dropout between them."""

import torch
from torch import Tensor

from fastattn.backend import may_hand_over, note, takes_kernels
from fastattn.casting import autocast
from fastattn.checks.arguments import (
    check_probability,
    check_same_float_dtype,
    check_shape,
    check_tensors,
)
from fastattn.functional import handovers
from fastattn.functional.seeds import dropout_seed
from fastattn.ops import feed_forward as ops
from fastattn.plans.floats import as_float
from fastattn.plans.plan import planned
from fastattn.reference import feed_forward as reference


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
    """linear(dropout(activation(linear(x, w1, b1))), w2, b2).

    Args:
        x: (..., width), with any strides.
        w1, b1: (hidden, width), and (hidden,) or None, as `nn.Linear` holds them.
        w2, b2: (out, hidden), and (out,) or None.
        activation: "relu", "gelu", "gelu_tanh", "quick_gelu", "silu" or "relu2" (ReLU squared).
        dropout_p: the share of hidden units to drop. Pass 0 in evaluation.

    The tensors share one dtype, or are cast to one by autocast. The result is (..., out).
    """
    return seeded_feed_forward(x, w1, b1, w2, b2, activation, dropout_p, None)


@planned("feed_forward")
def seeded_feed_forward(
    x: Tensor,
    w1: Tensor,
    b1: Tensor | None,
    w2: Tensor,
    b2: Tensor | None,
    activation: str,
    dropout_p: float,
    seed: Tensor | None,
) -> Tensor:
    """`feed_forward`, with one of `dropout_seeds` or None. Internal."""
    check_tensors({"x": x, "w1": w1, "w2": w2}, {"b1": b1, "b2": b2})
    check_linear_maps(x, w1=w1, w2=w2)
    check_shape("b1", b1, w1.shape[:1], "(hidden,)")
    check_shape("b2", b2, w2.shape[:1], "(out,)")
    check_activation(activation)
    check_probability("dropout_p", dropout_p)
    x, w1, b1, w2, b2 = autocast(x), autocast(w1), autocast(b1), autocast(w2), autocast(b2)
    check_same_float_dtype(x=x, w1=w1, b1=b1, w2=w2, b2=b2)
    if not takes_kernels("feed_forward", x):
        return reference.feed_forward(x, w1, b1, w2, b2, activation=activation, dropout_p=dropout_p)
    for_backward = torch.is_grad_enabled() and any(
        tensor is not None and tensor.requires_grad for tensor in (x, w1, b1, w2, b2)
    )
    seed = dropout_seed(dropout_p, x, seed)
    options = as_float(dropout_p), activation, may_fuse("feed_forward", x, w2), for_backward
    return ops.feed_forward(as_linear_takes(x), w1, b1, w2, b2, seed, *options)[0]


def as_linear_takes(x: Tensor) -> Tensor:
    """Where no one stride steps through its rows, `F.linear` copies `x` and saves only the copy."""
    if x.dim() < 3 or x.is_contiguous():
        return x
    return x.flatten(0, -2).view(x.shape)


def may_fuse(op: str, x: Tensor, last_weight: Tensor) -> bool:
    """Whether our kernels may do `op`'s matmuls. If cuBLAS is the faster, `explain()` hears so."""
    reason = handovers.feed_forward_matmuls(x, last_weight.shape[0]) if may_hand_over(x) else None
    if reason is not None:
        note(f"{op} products", "reference", reason)
    return reason is None


def check_linear_maps(x: Tensor, **weights: Tensor) -> None:
    """The first of two weights takes `x` to the hidden units, and the second takes those."""
    if x.dim() == 0:
        raise ValueError("x must have shape (..., width), got a scalar")
    inputs, meanings = x.shape[-1], ("(hidden, width)", "(out, hidden)")
    for (name, weight), meaning in zip(weights.items(), meanings, strict=True):
        if weight.dim() != 2:
            raise ValueError(f"{name} must have shape {meaning}, got {tuple(weight.shape)}")
        check_shape(name, weight, (weight.shape[0], inputs), meaning)
        inputs = weight.shape[0]


def check_activation(activation: str) -> None:
    if not isinstance(activation, str) or activation not in reference.ACTIVATIONS:
        error = ValueError if isinstance(activation, str) else TypeError
        names = ", ".join(map(repr, reference.ACTIVATIONS))
        raise error(f"activation must be one of {names}, got {activation!r}")
