"""The operators `fastattn::gated_feed_forward` and `fastattn::gated_feed_forward_backward`.

Backward keeps two tensors of the hidden size, `gate` and `up`, and recomputes the hidden tensor.
"""

from math import prod
from typing import Any

import torch
from torch import Tensor

from fastattn.ops.registration import register


def _forward(
    x: Tensor,
    w_gate: Tensor,
    w_up: Tensor,
    w_down: Tensor,
    seed: Tensor | None,
    dropout_p: float,
    activation: str,
    may_fuse: bool,
    for_backward: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    from fastattn.kernels import gated_feed_forward
    from fastattn.kernels.common.matmul import Epilogue, linear_into
    from fastattn.kernels.common.matrices import as_matrix

    epilogue = Epilogue(activation, dropout_p, seed, may_fuse)
    hidden, gate, up = gated_feed_forward.forward(
        as_matrix(x), w_gate, w_up, epilogue, for_backward
    )
    # Written in place of a reshaped result: autograd forbids in-place edits of a view made here.
    output = x.new_empty((*x.shape[:-1], w_down.shape[0]))
    linear_into(as_matrix(output), hidden, w_down, None)
    return output, gate, up


def _forward_fake(x: Tensor, w_gate: Tensor, w_up: Tensor, w_down: Tensor, *rest: Any) -> tuple:
    for_backward, shape = rest[-1], (prod(x.shape[:-1]), w_gate.shape[0])
    kept = (x.new_empty(shape), x.new_empty(shape)) if for_backward else (None, None)
    return x.new_empty((*x.shape[:-1], w_down.shape[0])), *kept


def _save(
    outputs: tuple, x: Tensor, w_gate: Tensor, w_up: Tensor, w_down: Tensor, *rest: Any
) -> tuple:
    *epilogue, _for_backward = rest
    keeps_x = w_gate.requires_grad or w_up.requires_grad
    return x if keeps_x else None, w_gate, w_up, w_down, *outputs[1:], *epilogue


def _backward(
    grad_output: Tensor,
    x: Tensor | None,
    w_gate: Tensor,
    w_up: Tensor,
    w_down: Tensor,
    gate: Tensor | None,
    up: Tensor | None,
    seed: Tensor | None,
    dropout_p: float,
    activation: str,
    may_fuse: bool,
    needs: list[bool],
) -> tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None]:
    from fastattn.kernels import gated_feed_forward
    from fastattn.kernels.common.matmul import Epilogue
    from fastattn.kernels.common.matrices import as_matrix

    if gate is None or up is None:
        raise RuntimeError("gated_feed_forward was traced without gradients: trace it with them on")
    needs_x, needs_gate, needs_up, needs_down = needs
    epilogue = Epilogue(activation, dropout_p, seed, may_fuse)
    # One copy of an expanded or scattered gradient here spares one inside each matmul.
    grad = as_matrix(grad_output.contiguous())
    if not (needs_x or needs_gate or needs_up):
        hidden = gated_feed_forward.hidden_again(gate, up, epilogue)
        return None, None, None, torch.mm(grad.t(), hidden)

    wanted = needs_x or needs_gate, needs_x or needs_up, needs_down
    buffers: Any = tuple(gate.new_empty(gate.shape) if need else None for need in wanted)
    gated_feed_forward.backward(grad, w_down, gate, up, epilogue, into=buffers)
    grad_gate, grad_up, hidden = buffers
    grad_x = None
    if needs_x:
        grad_x = grad.new_empty((*grad_output.shape[:-1], w_gate.shape[1]))
        total = as_matrix(grad_x)
        torch.mm(grad_gate, w_gate, out=total)
        torch.addmm(total, grad_up, w_up, out=total)
    rows: Any = None if x is None else as_matrix(x)
    return (
        grad_x,
        torch.mm(grad_gate.t(), rows) if needs_gate else None,
        torch.mm(grad_up.t(), rows) if needs_up else None,
        torch.mm(grad.t(), hidden) if needs_down else None,
    )


def _backward_fake(
    grad: Tensor, x: Tensor | None, w_gate: Tensor, w_up: Tensor, w_down: Tensor, *rest: Any
) -> tuple:
    shapes = (*grad.shape[:-1], w_gate.shape[1]), w_gate.shape, w_up.shape, w_down.shape
    pairs = zip(shapes, rest[-1], strict=True)
    return tuple(w_gate.new_empty(shape) if needed else None for shape, needed in pairs)


def _forward_flops(x: Tensor, w_gate: Tensor, w_up: Tensor, w_down: Tensor, *_: Any) -> int:
    return 2 * prod(x.shape[:-1]) * (w_gate.numel() + w_up.numel() + w_down.numel())


def _backward_flops(
    grad: Tensor, x: Tensor | None, w_gate: Tensor, w_up: Tensor, w_down: Tensor, *rest: Any
) -> int:
    needs_x, needs_gate, needs_up, needs_down = rest[-1]
    inward = 2 * needs_x + needs_gate + needs_up
    outward = (inward > 0) + needs_down
    return 2 * prod(grad.shape[:-1]) * (inward * w_gate.numel() + outward * w_down.numel())


gated_feed_forward = register(
    "gated_feed_forward",
    forward=_forward,
    forward_fake=_forward_fake,
    backward=_backward,
    backward_fake=_backward_fake,
    save=_save,
    forward_flops=_forward_flops,
    backward_flops=_backward_flops,
)
