"""`add_layer_norm` and `add_rms_norm`: dropout, residual and a norm as one operation."""

import math
from typing import Any, Literal, cast, overload

import torch
from torch import Tensor

from fastattn.backend import KERNEL_DTYPES, takes_kernels
from fastattn.casting import autocast_dtype
from fastattn.checks.arguments import (
    check_choice,
    check_flag,
    check_integers,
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
from fastattn.reference.layer_norm import Sequences

MAX_WIDTH = 32768
FLOAT32_EPS = torch.finfo(torch.float32).eps
NAMES = {"layer": "add_layer_norm", "rms": "add_rms_norm", None: "add"}  # for `explain()`


@overload
def add_layer_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor | None = ..., bias: Tensor | None = ..., *,
    eps: float = ..., dropout_p: float = ..., return_sum: Literal[False] = ...,
) -> Tensor: ...  # fmt: skip


@overload
def add_layer_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor | None = ..., bias: Tensor | None = ..., *,
    eps: float = ..., dropout_p: float = ..., return_sum: Literal[True],
) -> tuple[Tensor, Tensor]: ...  # fmt: skip


@overload
def add_layer_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor | None = ..., bias: Tensor | None = ..., *,
    eps: float = ..., dropout_p: float = ..., return_sum: bool,
) -> Tensor | tuple[Tensor, Tensor]: ...  # fmt: skip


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
    With no residual and no dropout, the sum is `x` itself. Backward keeps the sum, and 8 bytes a
    row.
    """
    check_flag("return_sum", return_sum)
    return _layer_norm(x, residual, weight, bias, eps, dropout_p, return_sum)


@overload
def add_rms_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor | None = ..., *, eps: float | None = ...,
    dropout_p: float = ..., return_sum: Literal[False] = ...,
) -> Tensor: ...  # fmt: skip


@overload
def add_rms_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor | None = ..., *, eps: float | None = ...,
    dropout_p: float = ..., return_sum: Literal[True],
) -> tuple[Tensor, Tensor]: ...  # fmt: skip


@overload
def add_rms_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor | None = ..., *, eps: float | None = ...,
    dropout_p: float = ..., return_sum: bool,
) -> Tensor | tuple[Tensor, Tensor]: ...  # fmt: skip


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

    The result has the sum's dtype, or float32 where autocast gives that to torch's RMSNorm: on
    CUDA it does in torch 2.13, and doesn't in 2.11.
    """
    check_flag("return_sum", return_sum)
    return _rms_norm(x, residual, weight, eps, dropout_p, return_sum)


def _add_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    norm: str | None,
    eps: float | None = 1e-5,
    offset: bool = False,
    dropout_p: float = 0.0,
    scale: float = 1.0,
    layer_scale: Tensor | None = None,
    drop_path_p: float = 0.0,
    sequences: Sequences | None = None,
    return_sum: bool = False,
    seed: Tensor | None = None,
) -> Any:
    """norm(residual + drop_path(scale * layer_scale * dropout(x))), for a layer. Internal.

    Args:
        norm: "layer", "rms", or None for the sum alone, which is then the only result.
        offset: multiply by `1 + weight`, added in float32.
        scale: a constant factor of `x`.
        layer_scale: (width,), a learned one. Its dtype takes part in the sum's.
        drop_path_p: the share of sequences whose `x` is dropped whole. Pass 0 in evaluation.
        sequences: which rows make a sequence. By default the first axis of `x` is the batch.
        seed: one of `dropout_seeds`, which serves both kinds of dropout, or None.

    The others are those of `add_layer_norm`, or of `add_rms_norm`.
    """
    check_choice("norm", norm, tuple(NAMES))
    kernel_eps: Any = FLOAT32_EPS if eps is None and norm != "layer" else eps
    _check(x, residual, weight, bias, kernel_eps, dropout_p)
    _check_norm(norm, x, residual, weight, bias, offset, return_sum)
    _check_branch(x, scale, layer_scale, drop_path_p, sequences)
    limit = _limit(x, residual=residual, weight=weight, bias=bias, layer_scale=layer_scale)
    if not takes_kernels(NAMES[norm], x, limit):
        return reference.add_norm(
            x, residual, weight, bias, norm=norm, eps=eps, offset=offset, dropout_p=dropout_p,
            scale=scale, layer_scale=layer_scale, drop_path_p=drop_path_p, sequences=sequences,
            return_sum=return_sum,
        )  # fmt: skip

    for_backward = torch.is_grad_enabled() and any(
        tensor is not None and tensor.requires_grad
        for tensor in (x, residual, weight, bias, layer_scale)
    )
    is_scaled = layer_scale is not None or drop_path_p > 0 or scale != 1
    widens, branch = reference.autocast_widens_norm(x, norm), x
    if for_backward and widens and x.dtype != torch.float32:
        if residual is None and not (dropout_p or is_scaled):
            branch = cast(Tensor, snapshot(x))  # torch would save autocast's copy, and not `x`
    seed = dropout_seed(drop_path_p or dropout_p, x, seed)
    options = seed, as_float(dropout_p), float(kernel_eps), widens, bool(return_sum), for_backward
    if norm is None or offset or is_scaled:
        batch, stride, places = (sequences or Sequences.of(x)) if drop_path_p else (1, 1, None)
        result, total, _ = ops.add_norm(
            branch, residual, weight, bias, layer_scale, *options, norm, bool(offset),
            as_float(scale), as_float(drop_path_p), batch, stride, places,
        )  # fmt: skip
    else:
        operator = ops.add_rms_norm if norm == "rms" else ops.add_layer_norm
        result, total, _ = operator(branch, residual, weight, bias, *options)
    if not return_sum:
        return result
    return result, x if total is None else total


seeded_add_norm = planned("add_norm")(_add_norm)


# The public functions have plans of their own, as a call without keywords is recognised sooner.
@planned("add_layer_norm")
def _layer_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None, eps: float,
    p: float, return_sum: bool,
) -> Any:  # fmt: skip
    return _add_norm(
        x, residual, weight, bias, norm="layer", eps=eps, dropout_p=p, return_sum=return_sum
    )


@planned("add_rms_norm")
def _rms_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor | None, eps: float | None, p: float,
    return_sum: bool,
) -> Any:  # fmt: skip
    return _add_norm(x, residual, weight, norm="rms", eps=eps, dropout_p=p, return_sum=return_sum)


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


def _check_norm(
    norm: str | None, x: Tensor, residual: Tensor | None, weight: Tensor | None,
    bias: Tensor | None, offset: bool, return_sum: bool,
) -> None:  # fmt: skip
    check_flag("offset", offset)
    check_flag("return_sum", return_sum)
    if offset and weight is None:
        raise ValueError("offset needs a weight to add 1 to")
    name, parameter = ("bias", bias) if weight is None else ("weight", weight)
    if norm is None and (parameter is not None or return_sum):
        raise ValueError(f"{'return_sum' if parameter is None else name} needs a norm")
    # LayerNorm's rule. Torch's RMSNorm takes any mixture, and so does ours.
    if parameter is None or norm != "layer":
        return
    sum_dtype = x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype)
    if parameter.dtype in (x.dtype, sum_dtype, torch.float32):
        return
    if parameter.dtype not in KERNEL_DTYPES or autocast_dtype(x) is None:
        raise TypeError(
            f"{name} is {parameter.dtype} but x is {x.dtype}: cast it to that or to torch.float32"
        )


def _check_branch(
    x: Tensor, scale: float, layer_scale: Tensor | None, drop_path_p: float,
    sequences: Sequences | None,
) -> None:  # fmt: skip
    check_number("scale", scale)
    if not -math.inf < scale < math.inf:
        raise ValueError(f"scale must be finite, got {scale}")
    check_probability("drop_path_p", drop_path_p)
    if layer_scale is not None:
        check_tensors({"x": x, "layer_scale": layer_scale}, {})
        check_shape("layer_scale", layer_scale, x.shape[-1:], "(width,)")
        check_same_float_dtype(layer_scale=layer_scale)
    if sequences is None:
        return
    if not isinstance(sequences, Sequences):
        raise TypeError(f"sequences must be a Sequences, got {type(sequences).__name__}")
    if x.numel() and (sequences.batch < 1 or sequences.stride < 1):
        raise ValueError(f"sequences needs a batch and a stride of 1 or more, got {sequences[:2]}")
    if (places := sequences.places) is not None:
        check_tensors({"x": x, "sequences.places": places}, {})
        check_integers("sequences.places", places)
        check_shape("sequences.places", places, (math.prod(x.shape[:-1]),), "(rows,)")
