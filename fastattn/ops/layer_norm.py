"""The operator `fastattn::add_norm`, its cases `add_layer_norm` and `add_rms_norm`, and their
backwards.

Backward keeps the sum and each row's statistics, or without a norm nothing. Only LayerScale's
gradient needs `x` as well.
"""

from typing import Any

import torch
from torch import Tensor

from fastattn.ops.registration import MaybeTensor, register
from fastattn.ops.special_cases import register_case
from fastattn.plans.tensors import TracedTensor


def _forward(
    x: Tensor, residual: MaybeTensor, weight: MaybeTensor, bias: MaybeTensor,
    layer_scale: MaybeTensor, seed: MaybeTensor, dropout_p: float, eps: float,
    float32_result: bool, return_sum: bool, for_backward: bool, norm: str | None, offset: bool,
    scale: float, drop_path_p: float, batch: int, stride: int, places: MaybeTensor,
) -> tuple[Tensor, MaybeTensor, MaybeTensor]:  # fmt: skip
    from fastattn.kernels import layer_norm

    result, total, statistics = _allocate_outputs(
        x, residual, weight, bias, layer_scale, seed, dropout_p, eps, float32_result, return_sum,
        for_backward, norm, offset, scale,
    )  # fmt: skip
    branch = layer_norm.Branch(
        seed, dropout_p, scale, layer_scale, drop_path_p, batch=batch, stride=stride, places=places
    )
    layer_norm.forward(
        x,
        residual,
        branch,
        layer_norm.Norm(weight, bias, eps, norm == "rms", offset) if norm else None,
        into=(result, total, statistics) if norm else (None, result, None),
    )
    if return_sum and total is None and isinstance(x, TracedTensor) and x.requires_grad:
        total = x.view(x.shape)  # so backward adds its gradient too
    return result, total, statistics


def _allocate_outputs(
    x: Tensor, residual: MaybeTensor, weight: MaybeTensor, bias: MaybeTensor,
    layer_scale: MaybeTensor, seed: MaybeTensor, dropout_p: float, eps: float,
    float32_result: bool, return_sum: bool, for_backward: bool, norm: str | None, offset: bool,
    scale: float, *_: Any,
) -> tuple[Tensor, MaybeTensor, MaybeTensor]:  # fmt: skip
    """The result, the sum unless it is `x`, the result or unwanted, and each row's statistics."""
    dtype = x.dtype
    for term in (residual, layer_scale):
        dtype = dtype if term is None else torch.promote_types(dtype, term.dtype)
    if norm is None:
        return x.new_empty(x.shape, dtype=dtype), None, None
    sum_is_x = residual is None and seed is None and layer_scale is None and scale == 1
    stores_sum = (return_sum or for_backward) and not sum_is_x
    return (
        x.new_empty(x.shape, dtype=torch.float32 if float32_result else dtype),
        x.new_empty(x.shape, dtype=dtype) if stores_sum else None,
        x.new_empty((*x.shape[:-1], 2), dtype=torch.float32) if for_backward else None,
    )


def _save(
    outputs: tuple, x: Tensor, residual: MaybeTensor, weight: MaybeTensor, bias: MaybeTensor,
    layer_scale: MaybeTensor, seed: MaybeTensor, dropout_p: float, eps: float,
    float32_result: bool, return_sum: bool, for_backward: bool, norm: str | None, *options: Any,
) -> tuple:  # fmt: skip
    _result, total, statistics = outputs
    total = x if total is None and norm else total
    # Of x and the residual, backward needs the dtypes. A schema here spells them as names.
    dtypes = (str((x if t is None else t).dtype).removeprefix("torch.") for t in (x, residual))
    kept = x if layer_scale is not None and layer_scale.requires_grad else None
    tensors = total, statistics, weight, bias, layer_scale, kept
    return *tensors, *dtypes, seed, dropout_p, norm, *options


def _backward(
    grad_normed: MaybeTensor, grad_sum: MaybeTensor, total: MaybeTensor, statistics: MaybeTensor,
    weight: MaybeTensor, bias: MaybeTensor, layer_scale: MaybeTensor, x: MaybeTensor, x_dtype: str,
    residual_dtype: str, seed: MaybeTensor, dropout_p: float, norm: str | None, offset: bool,
    scale: float, drop_path_p: float, batch: int, stride: int, places: MaybeTensor,
    needs: list[bool],
) -> tuple[MaybeTensor, MaybeTensor, MaybeTensor, MaybeTensor, MaybeTensor]:  # fmt: skip
    from fastattn.kernels import layer_norm

    gradients = _allocate_gradients(
        grad_normed, grad_sum, total, statistics, weight, bias, layer_scale, x, x_dtype,
        residual_dtype, needs,
    )  # fmt: skip
    branch = layer_norm.Branch(
        seed, dropout_p, scale, layer_scale, drop_path_p, batch=batch, stride=stride, places=places
    )
    layer_norm.backward(
        *((grad_normed, grad_sum) if norm else (None, grad_normed)),
        (x, total, statistics),
        branch,
        layer_norm.Norm(weight, None, 0.0, norm == "rms", offset),
        into=gradients,
    )
    return gradients


def _allocate_gradients(
    grad_normed: MaybeTensor, grad_sum: MaybeTensor, total: MaybeTensor, statistics: MaybeTensor,
    weight: MaybeTensor, bias: MaybeTensor, layer_scale: MaybeTensor, x: MaybeTensor, x_dtype: str,
    residual_dtype: str, *rest: Any,
) -> Any:  # fmt: skip
    if total is not None and statistics is None:
        raise RuntimeError("the norm was traced without gradients: trace it with them on")
    like: Any = grad_sum if grad_normed is None else grad_normed
    if grad_normed is None:  # the norm's parameters have no part in the sum, which alone was used
        weight = bias = None
    needs = rest[-1]
    terms = zip((x_dtype, residual_dtype), needs[:2], strict=True)
    parameters = zip((weight, bias, layer_scale), needs[2:], strict=True)
    return (
        *(like.new_empty(like.shape, dtype=getattr(torch, d)) if n else None for d, n in terms),
        *(p.new_empty(p.shape) if n and p is not None else None for p, n in parameters),
    )


_GENERAL: dict[str, Any] = {
    "forward": _forward,
    "forward_fake": _allocate_outputs,
    "backward": _backward,
    "backward_fake": _allocate_gradients,
    "save": _save,
    "forward_flops": lambda *_: 0,
    "backward_flops": lambda *_: 0,
    "differentiable_outputs": 2,
}
_SCHEMAS = (
    "(Tensor x, Tensor? residual, Tensor? weight, Tensor? bias, Tensor? seed, float dropout_p, "
    "float eps, bool float32_result, bool return_sum, bool for_backward)"
    " -> (Tensor, Tensor?, Tensor?)",
    "(Tensor? grad_normed, Tensor? grad_sum, Tensor total, Tensor? statistics, Tensor? weight, "
    "Tensor? bias, Tensor? seed, float dropout_p, str x_dtype, str residual_dtype, bool[] needs)"
    " -> (Tensor?, Tensor?, Tensor?, Tensor?)",
)
_UNSCALED: dict[str, Any] = {"offset": False, "scale": 1.0, "drop_path_p": 0.0}

add_norm = register("add_norm", **_GENERAL)
add_layer_norm = register_case("add_layer_norm", _GENERAL, _SCHEMAS, norm="layer", **_UNSCALED)
add_rms_norm = register_case("add_rms_norm", _GENERAL, _SCHEMAS, norm="rms", **_UNSCALED)
