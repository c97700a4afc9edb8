"""The operators `fastattn::feed_forward` and `fastattn::feed_forward_backward`.

Backward keeps one tensor of the hidden size. For ReLU that is the hidden tensor, whose zeros are
both the activation's mask and dropout's. For the others it is the pre-activation, from which the
hidden tensor is made again.
"""

from math import prod
from typing import Any

import torch
from torch import Tensor

from fastattn.ops.registration import register


def _forward(
    x: Tensor,
    w1: Tensor,
    b1: Tensor | None,
    w2: Tensor,
    b2: Tensor | None,
    seed: Tensor | None,
    dropout_p: float,
    activation: str,
    may_fuse: bool,
    for_backward: bool,
) -> tuple[Tensor, Tensor | None]:
    from fastattn.kernels import feed_forward
    from fastattn.kernels.common.matmul import Epilogue, linear_into
    from fastattn.kernels.common.matrices import as_matrix

    epilogue = Epilogue(activation, dropout_p, seed, may_fuse)
    hidden, kept = feed_forward.forward(as_matrix(x), w1, b1, epilogue, for_backward)
    # Written in place of a reshaped result: autograd forbids in-place edits of a view made here.
    output = x.new_empty((*x.shape[:-1], w2.shape[0]))
    linear_into(as_matrix(output), hidden, w2, b2)
    return output, kept


def _forward_fake(
    x: Tensor,
    w1: Tensor,
    b1: Tensor | None,
    w2: Tensor,
    b2: Tensor | None,
    seed: Tensor | None,
    dropout_p: float,
    activation: str,
    may_fuse: bool,
    for_backward: bool,
) -> tuple[Tensor, Tensor | None]:
    kept = x.new_empty((prod(x.shape[:-1]), w1.shape[0])) if for_backward else None
    return x.new_empty((*x.shape[:-1], w2.shape[0])), kept


def _save(
    outputs: tuple[Tensor, Tensor | None],
    x: Tensor,
    w1: Tensor,
    b1: Tensor | None,
    w2: Tensor,
    b2: Tensor | None,
    seed: Tensor | None,
    dropout_p: float,
    activation: str,
    may_fuse: bool,
    for_backward: bool,
) -> tuple:
    return (
        x if w1.requires_grad else None,
        w1,
        w2,
        outputs[1],
        seed,
        dropout_p,
        activation,
        may_fuse,
    )


def _backward(
    grad_output: Tensor,
    x: Tensor | None,
    w1: Tensor,
    w2: Tensor,
    kept: Tensor | None,
    seed: Tensor | None,
    dropout_p: float,
    activation: str,
    may_fuse: bool,
    needs: list[bool],
) -> tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None, Tensor | None]:
    from fastattn.kernels import feed_forward
    from fastattn.kernels.common.matmul import Epilogue
    from fastattn.kernels.common.matrices import as_matrix

    if kept is None:
        raise RuntimeError("feed_forward was traced without gradients: trace it with them on")
    needs_x, needs_w1, needs_b1, needs_w2, needs_b2 = needs
    epilogue = Epilogue(activation, dropout_p, seed, may_fuse)
    # One copy of an expanded or scattered gradient here spares one inside each matmul.
    grad = as_matrix(grad_output.contiguous())
    grad_x = grad_w1 = grad_b1 = None

    if needs_x or needs_w1 or needs_b1:
        grad_pre, hidden, grad_b1, grad_b2 = feed_forward.backward(
            grad, w2, kept, epilogue, needs_hidden=needs_w2, needs_b1=needs_b1, needs_b2=needs_b2
        )
        if needs_x:
            grad_x = torch.mm(grad_pre, w1).view(*grad_output.shape[:-1], w1.shape[1])
        if needs_w1 and x is not None:
            grad_w1 = torch.mm(grad_pre.t(), as_matrix(x))
    else:
        hidden = feed_forward.hidden_again(kept, epilogue) if needs_w2 else None
        grad_b2 = grad.sum(0, dtype=grad.dtype) if needs_b2 else None
    grad_w2 = None if hidden is None else torch.mm(grad.t(), hidden)
    return grad_x, grad_w1, grad_b1, grad_w2, grad_b2


def _backward_fake(
    grad_output: Tensor,
    x: Tensor | None,
    w1: Tensor,
    w2: Tensor,
    kept: Tensor | None,
    seed: Tensor | None,
    dropout_p: float,
    activation: str,
    may_fuse: bool,
    needs: list[bool],
) -> tuple[Tensor | None, ...]:
    x_shape = (*grad_output.shape[:-1], w1.shape[1])
    shapes = (x_shape, w1.shape, w1.shape[:1], w2.shape, w2.shape[:1])
    return tuple(
        w1.new_empty(shape) if need else None for shape, need in zip(shapes, needs, strict=True)
    )


def _forward_flops(x: Tensor, w1: Tensor, b1: Tensor | None, w2: Tensor, *_: Any) -> int:
    return 2 * prod(x.shape[:-1]) * (w1.numel() + w2.numel())


def _backward_flops(grad: Tensor, x: Tensor | None, w1: Tensor, w2: Tensor, *rest: Any) -> int:
    needs_x, needs_w1, needs_b1, needs_w2, _ = rest[-1]
    through_w1, through_w2 = needs_x + needs_w1, (needs_x or needs_w1 or needs_b1) + needs_w2
    return 2 * prod(grad.shape[:-1]) * (through_w1 * w1.numel() + through_w2 * w2.numel())


feed_forward = register(
    "feed_forward",
    forward=_forward,
    forward_fake=_forward_fake,
    backward=_backward,
    backward_fake=_backward_fake,
    save=_save,
    forward_flops=_forward_flops,
    backward_flops=_backward_flops,
)
