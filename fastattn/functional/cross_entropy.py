"""`linear_cross_entropy`: the output projection and its loss as one operation."""

import math
from typing import cast

import torch
from torch import Tensor

from fastattn.backend import takes_kernels
from fastattn.casting import autocast
from fastattn.checks.arguments import (
    check_int,
    check_integers,
    check_number,
    check_probability,
    check_same_float_dtype,
    check_shape,
    check_softcap,
    check_tensors,
)
from fastattn.checks.values import check_range
from fastattn.ops import cross_entropy as ops
from fastattn.ops.registration import snapshot
from fastattn.plans.floats import as_float
from fastattn.plans.operators import step_result
from fastattn.plans.plan import planned
from fastattn.reference import chunked_cross_entropy as reference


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
    """`cross_entropy(linear(x, weight, bias), target)`, without ever holding all the logits.

    Args:
        x: (..., width).
        weight: (vocabulary, width), as `nn.Linear` and `nn.Embedding` hold it.
        target: (...), int32 or int64. On a GPU, one out of range fails an assertion there.
        bias: (vocabulary,) or None.
        label_smoothing: The share of each target that is spread over the whole vocabulary.
        ignore_index: A target that counts for nothing, in the mean's divisor too.
        reduction: "mean", "sum", or "none" for a loss shaped as `target`.
        class_weight: (vocabulary,) floats with no gradient: the `weight` of `F.cross_entropy`. As
            there, the mean divides by the sum of the targets' weights.
        z_loss: Adds `z_loss * logsumexp(logits) ** 2` for each token that isn't ignored. Class
            weights don't apply to this term, and its mean is over those tokens.
        softcap: Replaces the logits by `softcap * tanh(logits / softcap)`, after `bias`.

    The loss is float32, also for half-precision inputs. With every target ignored, the mean is NaN
    and the gradients are zero, as in torch. A mean or a sum computes its gradients in forward, so
    evaluate under `torch.no_grad()`. Under `softcap`, a bias of -inf leaves a logit of `-softcap`,
    and the z-loss sees the capped logits.

    In torch 2.13's `F.linear_cross_entropy`, `weight` is our `class_weight`, and our `weight` and
    `bias` are `linear_weight` and `linear_bias`. It also takes probabilities as targets and
    K-dimensional losses. It has no z-loss or softcap, and works in chunks only if given `options`.
    """
    if isinstance(weight, Tensor):
        # Outside the plan, so that backward frees its float32 sums before it widens the gradient.
        weight = autocast(weight)
    return _linear_cross_entropy(
        x, weight, target, bias, label_smoothing, ignore_index, reduction, class_weight, z_loss,
        softcap,
    )  # fmt: skip


@planned("linear_cross_entropy")
def _linear_cross_entropy(
    x: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None, label_smoothing: float,
    ignore_index: int, reduction: str, class_weight: Tensor | None, z_loss: float,
    softcap: float | None,
) -> Tensor:  # fmt: skip
    _check(x, weight, target, bias, label_smoothing, ignore_index, reduction)
    check_softcap(softcap)
    is_plain = class_weight is None and type(z_loss) in (float, int) and z_loss == 0
    if not is_plain:
        _check_terms(x, weight, class_weight, z_loss)
    x, bias = autocast(x), autocast(bias)
    check_same_float_dtype(x=x, weight=weight, bias=bias)
    rows, labels = x.reshape(target.numel(), x.shape[-1]), target.reshape(-1).to(torch.int64)
    if torch.is_grad_enabled() and rows.requires_grad and not weight.requires_grad:
        rows = cast(Tensor, snapshot(rows))  # backward keeps it, and a frozen `F.linear` wouldn't
    if class_weight is not None:
        class_weight = class_weight.to(torch.promote_types(x.dtype, torch.float32))
        if reduction == "mean":
            like = class_weight, class_weight.shape, class_weight.dtype
            class_weight = step_result(*like, _with_mean_one, class_weight, labels, ignore_index)
    if takes_kernels("linear_cross_entropy", x):
        # Gradients can be made in forward if one number will scale them all. In float16 that
        # number is the loss scale, without which they would underflow.
        early = torch.is_grad_enabled() and reduction != "none" and x.dtype != torch.float16
        wanted = [early and t is not None and t.requires_grad for t in (rows, weight, bias)]
        inputs = rows, weight, bias, labels
        options = as_float(label_smoothing), ignore_index, reduction, wanted
        if softcap is not None:
            loss, *_ = ops.capped_linear_cross_entropy(
                *inputs, class_weight, as_float(z_loss), as_float(softcap), *options
            )
        elif is_plain:
            loss, *_ = ops.linear_cross_entropy(*inputs, *options)
        else:
            terms = class_weight, as_float(z_loss)
            loss, *_ = ops.general_linear_cross_entropy(*inputs, *terms, *options)
    else:
        loss = reference.linear_cross_entropy(
            rows, weight, labels, bias, label_smoothing=float(label_smoothing),
            ignore_index=ignore_index, reduction=reduction, class_weight=class_weight,
            z_loss=float(z_loss), softcap=None if softcap is None else float(softcap),
        )  # fmt: skip
    return loss.view(target.shape) if reduction == "none" else loss


def _with_mean_one(class_weight: Tensor, target: Tensor, ignore_index: int) -> Tensor:
    """Scaled to a mean of 1 over the targets, so that a weighted mean divides by their number."""
    counted = target != ignore_index
    of_targets = class_weight[target.clamp(0, class_weight.shape[0] - 1)]
    count, total = counted.sum(), torch.where(counted, of_targets, 0.0).sum()
    return class_weight * torch.where(count > 0, count / total, 1.0)


def _check_terms(x: Tensor, weight: Tensor, class_weight: Tensor | None, z_loss: float) -> None:
    check_number("z_loss", z_loss)
    if not 0 <= as_float(z_loss) < math.inf:
        raise ValueError(f"z_loss must be 0 or more and finite, got {z_loss}")
    if class_weight is not None:
        check_tensors({"x": x, "class_weight": class_weight}, {})
        check_same_float_dtype(class_weight=class_weight)
        check_shape("class_weight", class_weight, weight.shape[:1], "(vocabulary,)")
        if class_weight.requires_grad and torch.is_grad_enabled():
            raise ValueError("class_weight gets no gradient, as in F.cross_entropy: detach it")


def _check(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None,
    label_smoothing: float,
    ignore_index: int,
    reduction: str,
) -> None:
    check_tensors({"x": x, "weight": weight, "target": target}, {"bias": bias})
    if x.dim() == 0:
        raise ValueError("x must have shape (..., width), got a scalar")
    if weight.dim() != 2 or weight.shape[0] == 0:
        raise ValueError(
            f"weight must have shape (vocabulary, width) and a row, got {tuple(weight.shape)}"
        )
    check_shape("weight", weight, (weight.shape[0], x.shape[-1]), "(vocabulary, width)")
    check_shape("bias", bias, weight.shape[:1], "(vocabulary,)")
    check_integers("target", target)
    check_shape("target", target, x.shape[:-1], "x.shape[:-1]")
    check_probability("label_smoothing", label_smoothing)
    check_int("ignore_index", ignore_index)
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', got {reduction!r}")
    check_range("target", target, weight.shape[0], "or ignore_index", ignore_index)
