"""`linear_cross_entropy`: the output projection and its loss as one operation."""

import torch
from torch import Tensor

from fastattn.backend import takes_kernels
from fastattn.casting import autocast
from fastattn.checks.arguments import (
    check_int,
    check_integers,
    check_probability,
    check_same_float_dtype,
    check_shape,
    check_tensors,
)
from fastattn.checks.values import check_range
from fastattn.ops import cross_entropy as ops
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

    The loss is float32, also for half-precision inputs.
    """
    _check(x, weight, target, bias, label_smoothing, ignore_index, reduction)
    x, weight, bias = autocast(x), autocast(weight), autocast(bias)
    check_same_float_dtype(x=x, weight=weight, bias=bias)
    rows, labels = x.reshape(target.numel(), x.shape[-1]), target.reshape(-1).long()
    if takes_kernels("linear_cross_entropy", x):
        # Gradients can be made in forward if one number will scale them all. In float16 that
        # number is the loss scale, without which they would underflow.
        early = torch.is_grad_enabled() and reduction != "none" and x.dtype != torch.float16
        wanted = [early and t is not None and t.requires_grad for t in (rows, weight, bias)]
        loss = ops.linear_cross_entropy(
            rows, weight, bias, labels, float(label_smoothing), ignore_index, reduction, wanted
        )[0]
    else:
        loss = reference.linear_cross_entropy(
            rows, weight, labels, bias, label_smoothing=float(label_smoothing),
            ignore_index=ignore_index, reduction=reduction,
        )  # fmt: skip
    return loss.view(target.shape) if reduction == "none" else loss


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
