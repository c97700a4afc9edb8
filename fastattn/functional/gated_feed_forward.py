"""`gated_feed_forward`: a feed-forward block whose hidden units are scaled by a gate."""

import torch
from torch import Tensor

from fastattn.backend import takes_kernels
from fastattn.casting import autocast
from fastattn.checks.arguments import (
    check_probability,
    check_same_float_dtype,
    check_shape,
    check_tensors,
)
from fastattn.functional.feed_forward import (
    as_linear_takes,
    check_activation,
    check_linear_maps,
    may_fuse,
)
from fastattn.functional.seeds import dropout_seed
from fastattn.ops import gated_feed_forward as ops
from fastattn.plans.floats import as_float
from fastattn.plans.plan import planned
from fastattn.reference import gated_feed_forward as reference


def gated_feed_forward(
    x: Tensor,
    w_gate: Tensor,
    w_up: Tensor,
    w_down: Tensor,
    *,
    activation: str = "silu",
    dropout_p: float = 0.0,
) -> Tensor:
    """linear(dropout(activation(linear(x, w_gate)) * linear(x, w_up)), w_down).

    Args:
        x: (..., width), with any strides.
        w_gate, w_up: (hidden, width), as `nn.Linear` holds them.
        w_down: (out, hidden).
        activation: any of `feed_forward`'s: "silu" makes SwiGLU, and a GELU makes GEGLU.
        dropout_p: the share of hidden units to drop. Pass 0 in evaluation.

    The tensors share one dtype, or are cast to one by autocast. The result is (..., out).
    """
    return seeded_gated_feed_forward(x, w_gate, w_up, w_down, activation, dropout_p, None)


@planned("gated_feed_forward")
def seeded_gated_feed_forward(
    x: Tensor,
    w_gate: Tensor,
    w_up: Tensor,
    w_down: Tensor,
    activation: str,
    dropout_p: float,
    seed: Tensor | None,
) -> Tensor:
    """`gated_feed_forward`, with one of `dropout_seeds` or None. Internal."""
    check_tensors({"x": x, "w_gate": w_gate, "w_up": w_up, "w_down": w_down}, {})
    check_linear_maps(x, w_gate=w_gate, w_down=w_down)
    check_shape("w_up", w_up, w_gate.shape, "w_gate.shape")
    check_activation(activation)
    check_probability("dropout_p", dropout_p)
    x, w_gate, w_up, w_down = autocast(x), autocast(w_gate), autocast(w_up), autocast(w_down)
    check_same_float_dtype(x=x, w_gate=w_gate, w_up=w_up, w_down=w_down)
    tensors = x, w_gate, w_up, w_down
    if not takes_kernels("gated_feed_forward", x):
        return reference.gated_feed_forward(*tensors, activation=activation, dropout_p=dropout_p)
    for_backward = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    seed = dropout_seed(dropout_p, x, seed)
    options = (
        as_float(dropout_p),
        activation,
        may_fuse("gated_feed_forward", x, w_down),
        for_backward,
    )
    return ops.gated_feed_forward(as_linear_takes(x), *tensors[1:], seed, *options)[0]
