"""The operators `fastattn::linear_cross_entropy` and `fastattn::linear_cross_entropy_backward`.

Where it can, forward makes the gradients while it holds each chunk's logits, and backward only
scales them, which saves one matmul in four. Otherwise backward makes the logits again.

`fastattn::general_linear_cross_entropy` also takes class weights and a z-loss. Its mean still
divides by the number of targets. `fastattn::capped_linear_cross_entropy` takes a softcap too.
"""

from typing import Any

import torch
from torch import Tensor

from fastattn.ops.registration import MaybeTensor, gradient_buffers, register
from fastattn.ops.special_cases import register_case


def _forward(
    x: Tensor,
    weight: Tensor,
    bias: MaybeTensor,
    target: Tensor,
    class_weight: MaybeTensor,
    z_loss: float,
    softcap: float | None,
    smoothing: float,
    ignore_index: int,
    reduction: str,
    early: list[bool],
) -> tuple[Tensor, MaybeTensor, MaybeTensor, MaybeTensor]:
    from fastattn.kernels.cross_entropy import Terms, losses_and_gradients, reduced

    target, terms = target.contiguous(), Terms(smoothing, class_weight, z_loss, softcap)
    losses, grads = losses_and_gradients(
        x, weight, bias, target, terms, ignore_index=ignore_index, needs=early
    )
    return reduced(losses, target, weight.shape[0], ignore_index, reduction), *grads


def _forward_fake(x: Tensor, weight: Tensor, *rest: Any) -> tuple:
    reduction, early = rest[-2:]
    return (
        x.new_empty(x.shape[:1] if reduction == "none" else (), dtype=torch.float32),
        x.new_empty(x.shape) if early[0] else None,
        x.new_empty(weight.shape, dtype=torch.float32) if early[1] else None,
        x.new_empty(weight.shape[:1], dtype=torch.float32) if early[2] else None,
    )


def _backward(
    grad_loss: Tensor,
    early_x: MaybeTensor,
    early_weight: MaybeTensor,
    early_bias: MaybeTensor,
    x: Tensor,
    weight: Tensor,
    bias: MaybeTensor,
    target: Tensor,
    class_weight: MaybeTensor,
    z_loss: float,
    softcap: float | None,
    smoothing: float,
    ignore_index: int,
    reduction: str,
    needs: list[bool],
) -> tuple[MaybeTensor, MaybeTensor, MaybeTensor]:
    from fastattn.kernels.cross_entropy import Terms, grad_of_sum, losses_and_gradients, scaled

    target = target.contiguous()
    if reduction == "mean":
        grad_loss = grad_of_sum(grad_loss, target, ignore_index)
    early: Any = early_x, early_weight, early_bias
    grads: Any
    if _has_gradients(early, needs):
        pairs = zip(early, needs, strict=True)
        grads = (scaled(grad, grad_loss, x.dtype) if need else None for grad, need in pairs)
    else:
        _, grads = losses_and_gradients(
            x, weight, bias, target, Terms(smoothing, class_weight, z_loss, softcap),
            ignore_index=ignore_index, needs=needs,
            grad_losses=grad_loss.expand(x.shape[0]).contiguous(),
        )  # fmt: skip
    grad_x, grad_weight, grad_bias = (None if grad is None else grad.to(x.dtype) for grad in grads)
    return grad_x, grad_weight, grad_bias


def _has_gradients(early: tuple, needs: list[bool]) -> bool:
    return all(grad is not None for grad, need in zip(early, needs, strict=True) if need)


def _flops(x: Tensor, weight: Tensor, needs: list[bool]) -> int:
    """Of the logits, and of the gradients that are made from them."""
    return 2 * x.shape[0] * weight.numel() * (1 + needs[0] + needs[1])


def _backward_flops(grad_loss: Tensor, *rest: Any) -> int:
    early, (x, weight), needs = rest[:3], rest[3:5], rest[-1]
    return 0 if _has_gradients(early, needs) else _flops(x, weight, needs)


_GENERAL: dict[str, Any] = {
    "forward": _forward,
    "forward_fake": _forward_fake,
    "backward": _backward,
    "backward_fake": lambda *arguments: gradient_buffers(arguments[4:7], needs=arguments[-1]),
    "save": lambda outputs, *inputs: (*outputs[1:], *inputs[:-1]),
    "forward_flops": lambda x, weight, *rest: _flops(x, weight, needs=rest[-1]),
    "backward_flops": _backward_flops,
}


def _schemas(terms: str) -> tuple[str, str]:
    inputs = f"Tensor x, Tensor weight, Tensor? bias, Tensor target, {terms}"
    inputs += ", SymInt ignore_index, str reduction"
    early = "Tensor? early_x, Tensor? early_weight, Tensor? early_bias"
    return (
        f"({inputs}, bool[] early) -> (Tensor, Tensor?, Tensor?, Tensor?)",
        f"(Tensor grad_loss, {early}, {inputs}, bool[] needs) -> (Tensor?, Tensor?, Tensor?)",
    )


capped_linear_cross_entropy = register("capped_linear_cross_entropy", **_GENERAL)
general_linear_cross_entropy = register_case(
    "general_linear_cross_entropy",
    _GENERAL,
    _schemas("Tensor? class_weight, float z_loss, float smoothing"),
)
linear_cross_entropy = register_case(
    "linear_cross_entropy", _GENERAL, _schemas("float smoothing"), z_loss=0.0
)
