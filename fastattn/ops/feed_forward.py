"""The operator `fastattn::general_feed_forward`, its cases `feed_forward` and `gated_feed_forward`,
and their backwards.

Backward keeps one tensor of the hidden size, and with a gate two. For ReLU without a gate that is
the hidden tensor, whose zeros are both the activation's mask and dropout's. The others keep the
results of the first linear maps, from which the hidden tensor is made again.
"""

from math import prod
from typing import Any

import torch
from torch import Tensor

from fastattn.ops.registration import MaybeTensor, register
from fastattn.ops.special_cases import register_case


def is_transposed(weight: Tensor) -> bool:
    """Whether it lies in memory as (in, out)."""
    return not weight.is_contiguous() and weight.t().is_contiguous()


def _forward(
    x: Tensor, w1: Tensor, b1: MaybeTensor, w2: Tensor, b2: MaybeTensor, w_up: MaybeTensor,
    b_up: MaybeTensor, seed: MaybeTensor, dropout_p: float, activation: str, may_fuse: bool,
    packed: str | None, for_backward: bool,
) -> tuple[Tensor, MaybeTensor, MaybeTensor]:  # fmt: skip
    from fastattn.kernels import feed_forward
    from fastattn.kernels.common.matmul import linear_into
    from fastattn.kernels.common.matrices import as_matrix

    gated = w_up is not None or packed is not None
    epilogue = feed_forward.Epilogue(activation, dropout_p, seed, may_fuse, gated, packed)
    hidden, kept, up = feed_forward.forward(
        as_matrix(x), (w1, w_up), (b1, b_up), epilogue, for_backward
    )
    # Written in place of a reshaped result: autograd forbids in-place edits of a view made here.
    output = x.new_empty((*x.shape[:-1], w2.shape[0]))
    linear_into(as_matrix(output), hidden, w2, b2)
    return output, kept, up


def _forward_fake(
    x: Tensor, w1: Tensor, b1: MaybeTensor, w2: Tensor, b2: MaybeTensor, w_up: MaybeTensor,
    *rest: Any,
) -> tuple[Tensor, MaybeTensor, MaybeTensor]:  # fmt: skip
    (packed, for_backward), shape = rest[-2:], (prod(x.shape[:-1]), w2.shape[1])
    kept = x.new_empty(shape) if for_backward else None
    up = x.new_empty(shape) if for_backward and (w_up is not None or packed) else None
    return x.new_empty((*x.shape[:-1], w2.shape[0])), kept, up


def _save(
    outputs: tuple, x: Tensor, w1: Tensor, b1: MaybeTensor, w2: Tensor, b2: MaybeTensor,
    w_up: MaybeTensor, b_up: MaybeTensor, *rest: Any,
) -> tuple:  # fmt: skip
    *epilogue, _for_backward = rest
    keeps_x = w1.requires_grad or (w_up is not None and w_up.requires_grad)
    return x if keeps_x else None, w1, w2, w_up, *outputs[1:], *epilogue


def _backward(
    grad_output: Tensor, x: MaybeTensor, w1: Tensor, w2: Tensor, w_up: MaybeTensor,
    kept: MaybeTensor, up: MaybeTensor, seed: MaybeTensor, dropout_p: float, activation: str,
    may_fuse: bool, packed: str | None, needs: list[bool],
) -> tuple[
    MaybeTensor, MaybeTensor, MaybeTensor, MaybeTensor, MaybeTensor, MaybeTensor, MaybeTensor
]:  # fmt: skip
    from fastattn.kernels import feed_forward
    from fastattn.kernels.common.matrices import as_matrix

    if kept is None:
        raise RuntimeError("the feed-forward was traced without gradients: trace it with them on")
    needs_x, needs_w1, needs_b1, needs_w2, needs_b2, needs_w_up, needs_b_up = needs
    epilogue = feed_forward.Epilogue(activation, dropout_p, seed, may_fuse, up is not None, packed)
    # One copy of an expanded or scattered gradient here spares one inside each matmul.
    grad = as_matrix(grad_output.contiguous())

    def buffer(weight: MaybeTensor, needed: bool, *rows: int) -> Any:
        return grad.new_empty((*rows, weight.shape[0])) if needed and weight is not None else None

    grad_pre = buffer(w1, needs_x or needs_w1 or needs_b1, grad.shape[0])
    grad_up = buffer(w_up, needs_x or needs_w_up or needs_b_up, grad.shape[0])
    grad_b1, grad_b_up = buffer(w1, needs_b1), buffer(w_up, needs_b_up)
    hidden: Any
    if grad_pre is None and grad_up is None:
        hidden = feed_forward.hidden_again(kept, up, epilogue) if needs_w2 else None
        grad_b2 = grad.sum(0, dtype=grad.dtype) if needs_b2 else None
    else:
        grad_b2 = buffer(w2, needs_b2)
        hidden = feed_forward.backward(
            grad, w2, kept, up, epilogue, grad_linears=(grad_pre, grad_up),
            grad_biases=(grad_b1, grad_b_up, grad_b2), needs_hidden=needs_w2,
        )  # fmt: skip

    grad_x, x_shape = None, (*grad_output.shape[:-1], w1.shape[1])
    if needs_x and w_up is None:
        grad_x = torch.mm(grad_pre, w1).view(x_shape)
    elif needs_x and w_up is not None:
        total = as_matrix(grad_x := grad.new_empty(x_shape))
        torch.mm(grad_pre, w1, out=total)
        torch.addmm(total, grad_up, w_up, out=total)
    rows: Any = None if x is None else as_matrix(x)
    grad_w1 = _weight_gradient(w1, grad_pre, rows) if needs_w1 else None
    grad_w_up = _weight_gradient(w_up, grad_up, rows) if needs_w_up and w_up is not None else None
    grad_w2 = _weight_gradient(w2, grad, hidden) if needs_w2 else None
    return grad_x, grad_w1, grad_b1, grad_w2, grad_b2, grad_w_up, grad_b_up


def _weight_gradient(weight: Tensor, grad_result: Tensor, inputs: Tensor) -> Tensor:
    """In the weight's own layout, or autograd would copy it into that."""
    if is_transposed(weight):
        return torch.mm(inputs.t(), grad_result).t()
    return torch.mm(grad_result.t(), inputs)


def _backward_fake(
    grad: Tensor, x: MaybeTensor, w1: Tensor, w2: Tensor, w_up: MaybeTensor, *rest: Any
) -> tuple[MaybeTensor, ...]:
    needs_x, *needs = rest[-1]
    gradients = [grad.new_empty((*grad.shape[:-1], w1.shape[1])) if needs_x else None]
    weight: Any
    for weight, needs_weight, needs_bias in zip(
        (w1, w2, w_up), needs[::2], needs[1::2], strict=True
    ):
        if needs_weight and is_transposed(weight):
            gradients.append(grad.new_empty(weight.shape[::-1]).t())
        else:
            gradients.append(grad.new_empty(weight.shape) if needs_weight else None)
        gradients.append(grad.new_empty(weight.shape[:1]) if needs_bias else None)
    return tuple(gradients)


def _forward_flops(
    x: Tensor, w1: Tensor, b1: MaybeTensor, w2: Tensor, b2: MaybeTensor, w_up: MaybeTensor, *_: Any
) -> int:
    return 2 * prod(x.shape[:-1]) * sum(w.numel() for w in (w1, w2, w_up) if w is not None)


def _backward_flops(
    grad: Tensor, x: MaybeTensor, w1: Tensor, w2: Tensor, w_up: MaybeTensor, *rest: Any
) -> int:
    needs_x, needs_w1, needs_b1, needs_w2, _, needs_w_up, needs_b_up = rest[-1]
    needs_hidden = needs_x or needs_w1 or needs_b1 or needs_w_up or needs_b_up
    counts = (w1, needs_x + needs_w1), (w2, needs_hidden + needs_w2), (w_up, needs_x + needs_w_up)
    return 2 * prod(grad.shape[:-1]) * sum(n * w.numel() for w, n in counts if w is not None)


_GENERAL: dict[str, Any] = {
    "forward": _forward,
    "forward_fake": _forward_fake,
    "backward": _backward,
    "backward_fake": _backward_fake,
    "save": _save,
    "forward_flops": _forward_flops,
    "backward_flops": _backward_flops,
}
_EPILOGUE = "Tensor? seed, float dropout_p, str activation, bool may_fuse"
_PLAIN = (
    f"(Tensor x, Tensor w1, Tensor? b1, Tensor w2, Tensor? b2, {_EPILOGUE}, bool for_backward)"
    " -> (Tensor, Tensor?)",
    f"(Tensor grad_output, Tensor? x, Tensor w1, Tensor w2, Tensor? kept, {_EPILOGUE}, "
    "bool[] needs) -> (Tensor?, Tensor?, Tensor?, Tensor?, Tensor?)",
)
_GATED = (
    f"(Tensor x, Tensor w_gate, Tensor w_up, Tensor w_down, {_EPILOGUE}, bool for_backward)"
    " -> (Tensor, Tensor?, Tensor?)",
    "(Tensor grad_output, Tensor? x, Tensor w_gate, Tensor w_up, Tensor w_down, Tensor? gate, "
    f"Tensor? up, {_EPILOGUE}, bool[] needs) -> (Tensor?, Tensor?, Tensor?, Tensor?)",
)

general_feed_forward = register("general_feed_forward", **_GENERAL)
feed_forward = register_case("feed_forward", _GENERAL, _PLAIN)
gated_feed_forward = register_case(
    "gated_feed_forward", _GENERAL, _GATED, {"w_gate": "w1", "w_down": "w2", "gate": "kept"}
)
