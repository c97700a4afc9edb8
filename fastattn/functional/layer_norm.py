"""`add_layer_norm` and `add_rms_norm`: dropout, residual and a norm as one operation."""

import math
from collections.abc import Callable
from typing import Literal, cast, overload

import torch
from torch import Tensor

from fastattn.backend import KERNEL_DTYPES, takes_kernels
from fastattn.casting import autocast_dtype
from fastattn.checks.arguments import (
    check_flag,
    check_number,
    check_probability,
    check_same_float_dtype,
    check_shape,
    check_tensors,
)
from fastattn.functional.seeds import dropout_seed
from fastattn.ops import layer_norm as ops
from fastattn.ops.registration import snapshot
from fastattn.plans.floats import as_float
from fastattn.plans.plan import planned
from fastattn.reference import layer_norm as reference

MAX_WIDTH = 32768
FLOAT32_EPS = torch.finfo(torch.float32).eps


@overload
def add_layer_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None = ...,
    bias: Tensor | None = ...,
    *,
    eps: float = ...,
    dropout_p: float = ...,
    return_sum: Literal[False] = ...,
) -> Tensor: ...


@overload
def add_layer_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None = ...,
    bias: Tensor | None = ...,
    *,
    eps: float = ...,
    dropout_p: float = ...,
    return_sum: Literal[True],
) -> tuple[Tensor, Tensor]: ...


@overload
def add_layer_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None = ...,
    bias: Tensor | None = ...,
    *,
    eps: float = ...,
    dropout_p: float = ...,
    return_sum: bool,
) -> Tensor | tuple[Tensor, Tensor]: ...


def add_layer_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-5,
    dropout_p: float = 0.0,
    return_sum: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """LayerNorm(residual + dropout(x)) over the last axis.

    Args:
        x: (..., width), with any strides.
        residual: shaped as `x`, or None. Its dtype may differ, and the sum then takes the wider.
        weight, bias: (width,) or None, in the dtype of `x`, that of the sum, or float32.
        eps: added to the variance.
        dropout_p: the share of `x` to drop. Pass 0 in evaluation.
        return_sum: return `(normed, sum)`, for a pre-norm block. Both carry gradients.

    The result has the sum's dtype, or float32 where autocast gives that to torch's LayerNorm.
    """
    check_flag("return_sum", return_sum)
    return seeded_add_layer_norm(x, residual, weight, bias, eps, dropout_p, return_sum, None)


@planned("add_layer_norm")
def seeded_add_layer_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    dropout_p: float,
    return_sum: bool,
    seed: Tensor | None,
) -> Tensor | tuple[Tensor, Tensor]:
    """`add_layer_norm`, with one of `dropout_seeds` or None. Internal."""
    _check(x, residual, weight, bias, eps, dropout_p)
    _check_parameter_dtype(x, residual, weight, bias)
    if not takes_kernels("add_layer_norm", x, _limit(x, residual=residual)):
        return reference.add_layer_norm(
            x, residual, weight, bias, eps=eps, dropout_p=dropout_p, return_sum=return_sum
        )
    tensors, widens = (x, residual, weight, bias), reference.autocast_widens(x)
    return _launch(ops.add_layer_norm, tensors, eps, dropout_p, return_sum, seed, widens)


@overload
def add_rms_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None = ...,
    *,
    eps: float | None = ...,
    dropout_p: float = ...,
    return_sum: Literal[False] = ...,
) -> Tensor: ...


@overload
def add_rms_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None = ...,
    *,
    eps: float | None = ...,
    dropout_p: float = ...,
    return_sum: Literal[True],
) -> tuple[Tensor, Tensor]: ...


@overload
def add_rms_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None = ...,
    *,
    eps: float | None = ...,
    dropout_p: float = ...,
    return_sum: bool,
) -> Tensor | tuple[Tensor, Tensor]: ...


def add_rms_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None = None,
    *,
    eps: float | None = 1e-6,
    dropout_p: float = 0.0,
    return_sum: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """RMSNorm(residual + dropout(x)) over the last axis.

    Args:
        x: (..., width), with any strides.
        residual: shaped as `x`, or None. Its dtype may differ, and the sum then takes the wider.
        weight: (width,) or None, in any floating-point dtype.
        eps: added to the mean square. None is float32's epsilon, or float64's, as in `nn.RMSNorm`.
        dropout_p: the share of `x` to drop. Pass 0 in evaluation.
        return_sum: return `(normed, sum)`, for a pre-norm block. Both carry gradients.

    The result has the sum's dtype, or float32 where autocast gives that to torch's RMSNorm.
    """
    check_flag("return_sum", return_sum)
    return seeded_add_rms_norm(x, residual, weight, eps, dropout_p, return_sum, None)


@planned("add_rms_norm")
def seeded_add_rms_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    eps: float | None,
    dropout_p: float,
    return_sum: bool,
    seed: Tensor | None,
) -> Tensor | tuple[Tensor, Tensor]:
    """`add_rms_norm`, with one of `dropout_seeds` or None. Internal."""
    kernel_eps = FLOAT32_EPS if eps is None else eps
    _check(x, residual, weight, None, kernel_eps, dropout_p)
    if not takes_kernels("add_rms_norm", x, _limit(x, residual=residual, weight=weight)):
        return reference.add_rms_norm(
            x, residual, weight, eps=eps, dropout_p=dropout_p, return_sum=return_sum
        )
    tensors, widens = (x, residual, weight, None), reference.autocast_widens_rms(x)
    return _launch(ops.add_rms_norm, tensors, kernel_eps, dropout_p, return_sum, seed, widens)


def _launch(
    operator: Callable[..., tuple],
    tensors: tuple[Tensor, Tensor | None, Tensor | None, Tensor | None],
    eps: float,
    dropout_p: float,
    return_sum: bool,
    seed: Tensor | None,
    float32_result: bool,
) -> Tensor | tuple[Tensor, Tensor]:
    x = tensors[0]
    for_backward = torch.is_grad_enabled() and any(
        tensor is not None and tensor.requires_grad for tensor in tensors
    )
    if for_backward and float32_result and x.dtype != torch.float32:
        if tensors[1] is None and not dropout_p:  # torch would save autocast's copy, and not `x`
            tensors = cast(Tensor, snapshot(x)), *tensors[1:]
    options = as_float(dropout_p), float(eps), float32_result, bool(return_sum), for_backward
    normed, total, _ = operator(*tensors, dropout_seed(dropout_p, x, seed), *options)
    if not return_sum:
        return normed
    return normed, x if total is None else total


def _limit(x: Tensor, **others: Tensor | None) -> str | None:
    if x.shape[-1] > MAX_WIDTH:
        return f"the kernels take widths up to {MAX_WIDTH}"
    for name, tensor in others.items():
        if tensor is not None and tensor.dtype not in KERNEL_DTYPES:
            return f"the kernels take float16, bfloat16 and float32, not a {tensor.dtype} {name}"
    return None


def _check(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    dropout_p: float,
) -> None:
    check_tensors({"x": x}, {"residual": residual, "weight": weight, "bias": bias})
    if x.dim() == 0:
        raise ValueError("x must have shape (..., width), got a scalar")
    check_shape("residual", residual, x.shape, "x.shape")
    check_shape("weight", weight, x.shape[-1:], "(width,)")
    check_shape("bias", bias, x.shape[-1:], "(width,)")
    check_probability("dropout_p", dropout_p)
    check_number("eps", eps)
    if not 0 <= eps < math.inf:
        raise ValueError(f"eps must be 0 or more, and finite, got {eps}")

    check_same_float_dtype(x=x)
    if residual is not None:
        check_same_float_dtype(residual=residual)
    if weight is not None or bias is not None:
        check_same_float_dtype(weight=weight, bias=bias)


def _check_parameter_dtype(
    x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None
) -> None:
    """LayerNorm's rule. Torch's RMSNorm takes any mixture, and so does ours."""
    name, parameter = ("bias", bias) if weight is None else ("weight", weight)
    if parameter is None:
        return
    sum_dtype = x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype)
    if parameter.dtype in (x.dtype, sum_dtype, torch.float32):
        return
    if parameter.dtype not in KERNEL_DTYPES or autocast_dtype(x) is None:
        raise TypeError(
            f"{name} is {parameter.dtype} but x is {x.dtype}: cast it to that or to torch.float32"
        )
