"""The output projection and its loss in plain PyTorch, a chunk of tokens at a time.

As on the kernels, forward computes the gradients while it holds each chunk's logits, where it can.
No result of an operator is overwritten, since a checkpointing policy may have cached it.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastattn import internals
from fastattn.internals import is_exporting
from fastattn.reference import cross_entropy as whole
from fastattn.reference.chunks import spans
from fastattn.reference.tracing import has_values, is_transformed, surely

CHUNK_LOGITS = 2**21
WHOLE_LOGITS = 2**23  # up to here one chunk is the fastest, and further if backward would recompute

Gradients = tuple[Tensor | None, Tensor | None, Tensor | None]  # of x, the weight and the bias


class Terms(NamedTuple):
    """What shapes a token's loss besides its logits and its target."""

    smoothing: float
    class_weight: Tensor | None
    z_loss: float
    softcap: float | None


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    label_smoothing: float = 0.0,
    ignore_index: int = -100,
    reduction: str = "mean",
    class_weight: Tensor | None = None,
    z_loss: float = 0.0,
    softcap: float | None = None,
) -> Tensor:
    """The reference's `linear_cross_entropy`, which holds only one chunk's logits.

    `class_weight` has the loss's dtype, and for a mean it averages 1 over the targets.
    """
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
            x, weight, target, bias, ignore_index=ignore_index, reduction=reduction,
            class_weight=class_weight, z_loss=z_loss, softcap=softcap,
        )  # fmt: skip
    counted = target != ignore_index
    inputs = x, weight, bias, torch.where(counted, target, 0), counted
    terms = Terms(label_smoothing, class_weight, z_loss, softcap)
    if wanted and not (is_whole or is_exporting() or is_transformed()):
        loss = _Loss.apply(*inputs, *terms, reduction != "none", early)
    else:
        loss = (_losses if is_whole else _sweep)(*inputs, terms)[0]
        loss = loss if reduction == "none" else loss.sum()
    return loss / counted.sum() if reduction == "mean" else loss


class _Loss(torch.autograd.Function):
    """Each token's loss, or their sum."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, counted: Tensor,
        smoothing: float, class_weight: Tensor | None, z_loss: float, softcap: float | None,
        summed: bool, early: bool,
    ) -> Tensor:  # fmt: skip
        ctx.early, ctx.smoothing, ctx.z_loss, ctx.softcap = early, smoothing, z_loss, softcap
        ctx.needs = tuple(t is not None and t.requires_grad for t in (x, weight, bias))
        needs = ctx.needs if ctx.early else (False, False, False)
        terms = Terms(smoothing, class_weight, z_loss, softcap)
        losses, grads = _sweep(x, weight, bias, target, counted, terms, needs=needs)
        ctx.save_for_backward(x, weight, bias, target, counted, class_weight, *grads)
        return losses.sum() if summed else losses

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, target, counted, class_weight, *early = ctx.saved_tensors
        if ctx.early and not torch.is_grad_enabled():
            scale = torch.where(counted.any(), grad_loss, 0.0).view(1)  # a mean of nothing is 0 / 0
            grads: Any = [None if grad is None else grad * scale for grad in early]
        else:  # autograd can differentiate this again
            terms = Terms(ctx.smoothing, class_weight, ctx.z_loss, ctx.softcap)
            _, grads = _sweep(
                x, weight, bias, target, counted, terms, needs=ctx.needs, grad_losses=grad_loss
            )
        return *(None if grad is None else grad.to(x.dtype) for grad in grads), *(None,) * 8


def _chunk_rows(weight: Tensor) -> int:
    """Logits smaller than the weight would save little, since each chunk adds to its gradient."""
    return max(CHUNK_LOGITS // weight.shape[0], weight.shape[1], 256 if weight.is_cpu else 1024)


def _losses(
    x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, counted: Tensor, terms: Terms
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    """Each token's loss, its log-probabilities, a z-loss's logsumexp, and a softcap's tanh."""
    smoothing, class_weight, z_loss, softcap = terms
    wide = torch.promote_types(x.dtype, torch.float32)
    logits, squashed = F.linear(x, weight, bias), None
    if softcap is not None:
        squashed = torch.tanh(logits.to(wide) / softcap)
        logits = softcap * squashed
    lse = logits.to(wide).logsumexp(-1) if z_loss else None
    log_probs = logits.log_softmax(-1, dtype=wide)
    del logits
    losses = -log_probs.gather(1, target[:, None])[:, 0]
    if class_weight is not None:
        losses = losses * class_weight[target]
    if smoothing:
        spread = (log_probs if class_weight is None else log_probs * class_weight).sum(1)
        losses = (1 - smoothing) * losses - smoothing / weight.shape[0] * spread
    if lse is not None:
        losses = losses + z_loss * lse.square()
    return torch.where(counted, losses, 0.0), log_probs, lse, squashed


def _factors(
    scale: Tensor, target: Tensor, lse: Tensor | None, terms: Terms, vocabulary: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The logits' gradient is `of_probs * probs + of_all`, plus `of_target` in the target's column.

    `scale` is each token's gradient, as a column.
    """
    smoothing, class_weight, z_loss, _ = terms
    of_probs, of_all, of_target = scale, scale * (-smoothing / vocabulary), scale * (smoothing - 1)
    if class_weight is not None:
        of_target = of_target * class_weight[target, None]
        of_probs = -of_target - of_all * class_weight.sum()
        of_all = of_all * class_weight if smoothing else of_all
    if lse is not None:
        of_probs = of_probs + 2 * z_loss * scale * lse[:, None]
    return of_probs, of_all, of_target


def _sweep(
    x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, counted: Tensor,
    terms: Terms, *, grad_losses: Tensor | None = None, needs: tuple[bool, ...] = (False,) * 3,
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
        loss, grad, lse, squashed = _losses(rows, weight, bias, words, counted[start:end], terms)
        losses = _filled(losses, start, end, loss)
        if not any(needs):
            continue
        # Reusing one name frees each logits-sized tensor as soon as the next one exists.
        grad = grad.exp()
        of_probs, of_all, of_target = _factors(share, words, lse, terms, weight.shape[0])
        grad = torch.addcmul(of_all, grad, of_probs)
        del of_all
        grad = grad.scatter_add(1, words[:, None], of_target)
        if squashed is not None:
            grad = grad * (1 - squashed.square())
        grad = grad.to(x.dtype)
        if grad_x is not None:
            grad_x = _filled(grad_x, start, end, grad @ weight)
        if grad_weight is not None and x.dtype == wide:
            grad_weight = torch.addmm(grad_weight, grad.T, rows)
        elif grad_weight is not None:  # summed in float32, so that the error doesn't grow
            grad_weight = grad_weight + (grad.T @ rows).to(wide)
        if grad_bias is not None:
            grad_bias = grad_bias + grad.sum(0, dtype=wide)
        del grad, squashed
    return losses, (grad_x, grad_weight, grad_bias)


def _filled(buffer: Tensor, start: int, end: int, rows: Tensor) -> Tensor:
    """Our buffer with these rows, written in place unless a dispatch mode may have cached it.

    A list of each chunk's rows would fragment the CPU's heap, up to the size of all the logits.
    """
    if not has_values(buffer) or internals.dispatch_mode_count():
        return buffer.slice_scatter(rows, 0, start, end)
    buffer[start:end] = rows
    return buffer
