"""The output projection and its loss in plain PyTorch, a chunk of tokens at a time.

As on the kernels, forward computes the gradients while it holds each chunk's logits, where it can.
No result of an operator is overwritten, since a checkpointing policy may have cached it.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastattn.reference import cross_entropy as whole
from fastattn.reference.chunks import spans
from fastattn.reference.tracing import has_values, is_exporting, is_transformed, surely

CHUNK_LOGITS = 2**21
WHOLE_LOGITS = 2**23  # up to here one chunk is the fastest, and further if backward would recompute

Gradients = tuple[Tensor | None, Tensor | None, Tensor | None]  # of x, the weight and the bias


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    label_smoothing: float = 0.0,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Tensor:
    """The reference's `linear_cross_entropy`, which holds only one chunk's logits."""
    tokens = x.shape[0]
    wanted = torch.is_grad_enabled() and any(
        tensor is not None and tensor.requires_grad for tensor in (x, weight, bias)
    )
    # Gradients can be made in forward if one number will scale them all. In float16 that number is
    # the loss scale, without which they would underflow.
    early = reduction != "none" and x.dtype != torch.float16
    is_whole = (
        torch.jit.is_tracing()
        or not surely(tokens > 2 * _chunk_rows(weight))
        or not surely(tokens * weight.shape[0] > WHOLE_LOGITS * (2 if wanted and not early else 1))
    )
    if is_whole and not label_smoothing:  # which torch would do in place
        return whole.linear_cross_entropy(
            x, weight, target, bias, ignore_index=ignore_index, reduction=reduction
        )
    counted = target != ignore_index
    inputs = x, weight, bias, torch.where(counted, target, 0), counted, label_smoothing
    if wanted and not (is_whole or is_exporting() or is_transformed()):
        loss = _Loss.apply(*inputs, reduction != "none", early)
    else:
        loss = (_losses if is_whole else _sweep)(*inputs)[0]
        loss = loss if reduction == "none" else loss.sum()
    return loss / counted.sum() if reduction == "mean" else loss


class _Loss(torch.autograd.Function):
    """Each token's loss, or their sum."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, counted: Tensor,
        smoothing: float, summed: bool, early: bool,
    ) -> Tensor:  # fmt: skip
        ctx.early, ctx.smoothing = early, smoothing
        ctx.needs = tuple(t is not None and t.requires_grad for t in (x, weight, bias))
        needs = ctx.needs if ctx.early else (False, False, False)
        losses, grads = _sweep(x, weight, bias, target, counted, smoothing, None, needs)
        ctx.save_for_backward(x, weight, bias, target, counted, *grads)
        return losses.sum() if summed else losses

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, target, counted, *early = ctx.saved_tensors
        if ctx.early and not torch.is_grad_enabled():
            scale = torch.where(counted.any(), grad_loss, 0.0).view(1)  # a mean of nothing is 0 / 0
            grads: Any = [None if grad is None else grad * scale for grad in early]
        else:  # autograd can differentiate this again
            grads = _sweep(x, weight, bias, target, counted, ctx.smoothing, grad_loss, ctx.needs)[1]
        return *(None if grad is None else grad.to(x.dtype) for grad in grads), *(None,) * 5


def _chunk_rows(weight: Tensor) -> int:
    """Logits smaller than the weight would save little, since each chunk adds to its gradient."""
    return max(CHUNK_LOGITS // weight.shape[0], weight.shape[1], 256 if weight.is_cpu else 1024)


def _losses(
    x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, counted: Tensor,
    smoothing: float,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Each token's loss, and its log-probabilities."""
    wide = torch.promote_types(x.dtype, torch.float32)
    log_probs = F.linear(x, weight, bias).log_softmax(-1, dtype=wide)
    losses = -log_probs.gather(1, target[:, None])[:, 0]
    if smoothing:
        losses = (1 - smoothing) * losses - smoothing / weight.shape[0] * log_probs.sum(1)
    return torch.where(counted, losses, 0.0), log_probs


def _sweep(
    x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, counted: Tensor,
    smoothing: float, grad_losses: Tensor | None = None, needs: tuple[bool, ...] = (False,) * 3,
) -> tuple[Tensor, Gradients]:  # fmt: skip
    """Each token's loss, and the gradients of their sum, weighted by `grad_losses` if given."""
    wide = torch.promote_types(x.dtype, torch.float32)
    shares = counted.to(wide) if grad_losses is None else torch.where(counted, grad_losses, 0.0)
    losses = x.new_zeros(x.shape[0], dtype=wide)
    grad_x = x.new_zeros(x.shape) if needs[0] else None
    grad_weight = weight.new_zeros((), dtype=wide) if needs[1] else None
    grad_bias = weight.new_zeros((), dtype=wide) if needs[2] else None
    for start, end in spans(x.shape[0], _chunk_rows(weight)):
        rows, words, share = x[start:end], target[start:end], shares[start:end, None]
        loss, grad = _losses(rows, weight, bias, words, counted[start:end], smoothing)
        losses = _filled(losses, start, end, loss)
        if not any(needs):
            continue
        # Reusing one name frees each logits-sized tensor as soon as the next one exists.
        grad = grad.exp()
        grad = torch.addcmul(share * (-smoothing / weight.shape[0]), grad, share)
        grad = grad.scatter_add(1, words[:, None], share * (smoothing - 1)).to(x.dtype)
        if grad_x is not None:
            grad_x = _filled(grad_x, start, end, grad @ weight)
        if grad_weight is not None and x.dtype == wide:
            grad_weight = torch.addmm(grad_weight, grad.T, rows)
        elif grad_weight is not None:  # summed in float32, so that the error doesn't grow
            grad_weight = grad_weight + (grad.T @ rows).to(wide)
        if grad_bias is not None:
            grad_bias = grad_bias + grad.sum(0, dtype=wide)
        del grad
    return losses, (grad_x, grad_weight, grad_bias)


def _filled(buffer: Tensor, start: int, end: int, rows: Tensor) -> Tensor:
    """Our buffer with these rows, written in place unless a dispatch mode may have cached it.

    A list of each chunk's rows would fragment the CPU's heap, up to the size of all the logits.
    """
    if not has_values(buffer) or torch._C._len_torch_dispatch_stack():
        return buffer.slice_scatter(rows, 0, start, end)
    buffer[start:end] = rows
    return buffer
