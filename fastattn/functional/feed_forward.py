"""`feed_forward` and `gated_feed_forward`: linear maps around an activation and dropout."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastattn.backend import may_hand_over, note, takes_kernels
from fastattn.casting import autocast, autocast_dtype
from fastattn.checks.arguments import (
    check_choice,
    check_probability,
    check_same_float_dtype,
    check_shape,
    check_tensors,
)
from fastattn.functional import handovers
from fastattn.functional.seeds import dropout_seed
from fastattn.ops import feed_forward as ops
from fastattn.ops.activation import activation as activate
from fastattn.plans.floats import as_float
from fastattn.plans.plan import planned
from fastattn.reference import feed_forward as reference

PLAIN = "x", "w1", "b1", "w2", "b2", "w_up", "b_up"
GATED = "x", "w_gate", "b_gate", "w_down", "b_down", "w_up", "b_up"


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

    "quick_gelu" is `x * sigmoid(1.702 * x)`. Pass a weight that is stored as (in, out), as GPT-2's
    are, as `weight.t()`. It isn't copied, and its gradient comes back in the same layout.

    Backward keeps `x`, unless `w1` is frozen, and one hidden tensor: for ReLU its result, whose
    zeros are the dropout mask, and otherwise the pre-activation.
    """
    return seeded_feed_forward(x, w1, b1, w2, b2, activation, dropout_p, None)


def gated_feed_forward(
    x: Tensor,
    w_gate: Tensor,
    w_up: Tensor,
    w_down: Tensor,
    *,
    activation: str = "silu",
    dropout_p: float = 0.0,
    b_gate: Tensor | None = None,
    b_up: Tensor | None = None,
    b_down: Tensor | None = None,
) -> Tensor:
    """linear(dropout(activation(linear(x, w_gate)) * linear(x, w_up)), w_down).

    Args:
        x: (..., width), with any strides.
        w_gate, w_up: (hidden, width), as `nn.Linear` holds them.
        w_down: (out, hidden).
        activation: any of `feed_forward`'s: "silu" makes SwiGLU, and a GELU makes GEGLU.
        dropout_p: the share of hidden units to drop. Pass 0 in evaluation.
        b_gate, b_up, b_down: the linear maps' biases: (hidden,), (hidden,) and (out,), or None.

    The tensors share one dtype, or are cast to one by autocast. The result is (..., out).

    Backward keeps `x`, unless `w_gate` and `w_up` are frozen, and both pre-activations.
    """
    if b_gate is b_up is b_down is None:  # a plan recognises a shorter call sooner
        return _gated(x, w_gate, w_up, w_down, activation, dropout_p)
    return _gated(x, w_gate, w_up, w_down, activation, dropout_p, b_gate, b_up, b_down)


@planned("gated_feed_forward")
def _gated(
    x: Tensor, w_gate: Tensor, w_up: Tensor, w_down: Tensor, activation: str, dropout_p: float,
    b_gate: Tensor | None = None, b_up: Tensor | None = None, b_down: Tensor | None = None,
) -> Tensor:  # fmt: skip
    if w_up is None:
        raise TypeError("w_up must be a tensor, got NoneType")
    return _feed_forward(
        x, w_gate, b_gate, w_down, b_down, activation, dropout_p, seed=None, w_up=w_up, b_up=b_up
    )


def _feed_forward(
    x: Tensor,
    w1: Tensor,
    b1: Tensor | None,
    w2: Tensor,
    b2: Tensor | None,
    activation: str,
    dropout_p: float,
    seed: Tensor | None,
    w_up: Tensor | None = None,
    b_up: Tensor | None = None,
    packed: str | None = None,
) -> Tensor:
    """Every feed-forward, with one of `dropout_seeds` or None. Internal.

    Args:
        w_up, b_up: with these it is gated: `w1` and `b1` are the gate's, and `w2` is `w_down`.
        packed: "gate_up" or "up_gate" says that `w1` and `b1` hold both halves, in that order.

    Pass an (in, out) weight as `weight.t()`. Nothing copies it, and its gradient has its layout.
    """
    gated = w_up is not None or packed is not None
    op = "gated_feed_forward" if gated else "feed_forward"
    names = PLAIN if w_up is None else GATED
    given: dict[str, Any] = dict(zip(names, (x, w1, b1, w2, b2, w_up, b_up), strict=True))
    check_tensors(
        {"x": x, names[1]: w1, names[3]: w2}, {n: given[n] for n in (*names[2::2], "w_up")}
    )
    _check_shapes(given, packed)
    _check_activation(activation)
    check_probability("dropout_p", dropout_p)
    if autocast_dtype(x) is not None:
        x, w1, b1 = autocast(x), _autocast_weight(w1), autocast(b1)
        w2, b2 = _autocast_weight(w2), autocast(b2)
        w_up, b_up = None if w_up is None else _autocast_weight(w_up), autocast(b_up)
    tensors = x, w1, b1, w2, b2, w_up, b_up
    check_same_float_dtype(**dict(zip(names, tensors, strict=True)))
    if not takes_kernels(op, x):
        return reference.feed_forward(
            *tensors, packed=packed, activation=activation, dropout_p=dropout_p
        )
    for_backward = torch.is_grad_enabled() and any(
        tensor is not None and tensor.requires_grad for tensor in tensors
    )
    x, seed = _as_linear_takes(x), dropout_seed(dropout_p, x, seed)
    options = seed, as_float(dropout_p), activation, _may_fuse(op, x, w2)
    if not gated:
        return ops.feed_forward(x, w1, b1, w2, b2, *options, for_backward)[0]
    if packed is None and b1 is None and b2 is None and b_up is None:
        return ops.gated_feed_forward(x, w1, w_up, w2, *options, for_backward)[0]
    return ops.general_feed_forward(x, *tensors[1:], *options, packed, for_backward)[0]


seeded_feed_forward = planned("feed_forward")(_feed_forward)


@planned("activation")
def seeded_activation(
    pre: Tensor, up: Tensor | None, activation: str, dropout_p: float, seed: Tensor | None
) -> Tensor:
    """`dropout(activation(pre) * up)`, of two linear maps' results. Internal."""
    _check_activation(activation)
    check_probability("dropout_p", dropout_p)
    check_shape("up", up, pre.shape, "pre.shape")
    if up is not None:
        pre, up = (each.to(torch.promote_types(pre.dtype, up.dtype)) for each in (pre, up))
    if not takes_kernels("activation", pre):
        hidden = reference.ACTIVATIONS[activation](pre)
        return F.dropout(hidden if up is None else hidden * up, dropout_p)
    rows = [None if each is None else each.reshape(-1, pre.shape[-1]) for each in (pre, up)]
    options = dropout_seed(dropout_p, pre, seed), as_float(dropout_p), activation
    return activate(*rows, *options)[0].view(pre.shape)


def _as_linear_takes(x: Tensor) -> Tensor:
    """Where no one stride steps through its rows, `F.linear` copies `x` and saves only the copy."""
    if x.dim() < 3 or x.is_contiguous():
        return x
    return x.flatten(0, -2).view(x.shape)


def _may_fuse(op: str, x: Tensor, last_weight: Tensor) -> bool:
    """Whether our kernels may do `op`'s matmuls. If cuBLAS is the faster, `explain()` says so."""
    reason = handovers.feed_forward_matmuls(x, last_weight.shape[0]) if may_hand_over(x) else None
    if reason is not None:
        note(f"{op} matmuls", "reference", reason)
    return reason is None


def _autocast_weight(weight: Tensor) -> Tensor:
    """A plan's casts are contiguous, so it casts a transposed weight as that lies."""
    return autocast(weight.t()).t() if ops.is_transposed(weight) else autocast(weight)


def _check_shapes(given: dict[str, Any], packed: str | None) -> None:
    """`given` holds the tensors by the caller's names for them, in the order of `PLAIN`."""
    (_, x), (w1_name, w1), b1, (w2_name, w2), b2, (_, w_up), b_up = given.items()
    check_choice("packed", packed, (None, "gate_up", "up_gate") if w_up is None else (None,))
    if x.dim() == 0:
        raise ValueError("x must have shape (..., width), got a scalar")
    units = "hidden" if packed is None else "2 * hidden"
    if w1.dim() != 2 or (packed is not None and w1.shape[0] % 2):
        raise ValueError(f"{w1_name} must have shape ({units}, width), got {tuple(w1.shape)}")
    check_shape(w1_name, w1, (w1.shape[0], x.shape[-1]), f"({units}, width)")
    if w2.dim() != 2:
        raise ValueError(f"{w2_name} must have shape (out, hidden), got {tuple(w2.shape)}")
    hidden = w1.shape[0] if packed is None else w1.shape[0] // 2
    check_shape(w2_name, w2, (w2.shape[0], hidden), "(out, hidden)")
    check_shape("w_up", w_up, w1.shape, "w_gate.shape")
    check_shape(*b1, w1.shape[:1], f"({units},)")
    check_shape(*b2, w2.shape[:1], "(out,)")
    check_shape(*b_up, (hidden,), "(hidden,)")
    if w_up is None and b_up[1] is not None:
        raise ValueError("b_up needs w_up")


def _check_activation(activation: str) -> None:
    if not isinstance(activation, str) or activation not in reference.ACTIVATIONS:
        error = ValueError if isinstance(activation, str) else TypeError
        names = ", ".join(map(repr, reference.ACTIVATIONS))
        raise error(f"activation must be one of {names}, got {activation!r}")
