"""The operators `fastattn::add_layer_norm` and `fastattn::add_layer_norm_backward`."""

import torch
from torch import Tensor

from fastattn.ops.registration import register
from fastattn.plans.tensors import TracedTensor


def _allocate_outputs(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    seed: Tensor | None,
    dropout_p: float,
    eps: float,
    float32_result: bool,
    return_sum: bool,
    for_backward: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The result, the sum unless it is `x` itself or unwanted, and each row's two statistics."""
    dtype = x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype)
    stores_sum = (return_sum or for_backward) and (residual is not None or seed is not None)
    return (
        x.new_empty(x.shape, dtype=torch.float32 if float32_result else dtype),
        x.new_empty(x.shape, dtype=dtype) if stores_sum else None,
        x.new_empty((*x.shape[:-1], 2), dtype=torch.float32) if for_backward else None,
    )


def _forward(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    seed: Tensor | None,
    dropout_p: float,
    eps: float,
    float32_result: bool,
    return_sum: bool,
    for_backward: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    from fastattn.kernels import layer_norm

    outputs = _allocate_outputs(
        x, residual, weight, bias, seed, dropout_p, eps, float32_result, return_sum, for_backward
    )
    layer_norm.forward(x, residual, weight, bias, seed, dropout_p, eps, into=outputs)
    if return_sum and outputs[1] is None and isinstance(x, TracedTensor) and x.requires_grad:
        return outputs[0], x.view(x.shape), outputs[2]  # so backward adds the sum's gradient too
    return outputs


def _save(
    outputs: tuple[Tensor, Tensor | None, Tensor | None],
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    seed: Tensor | None,
    dropout_p: float,
    *_: float | bool,
) -> tuple:
    _normed, total, statistics = outputs
    # Of x and the residual, backward needs the dtypes alone. A schema here spells them as names.
    dtypes = (str((x if t is None else t).dtype).removeprefix("torch.") for t in (x, residual))
    return x if total is None else total, statistics, weight, bias, seed, dropout_p, *dtypes


def _allocate_gradients(
    grad_normed: Tensor | None,
    grad_sum: Tensor | None,
    total: Tensor,
    statistics: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    seed: Tensor | None,
    dropout_p: float,
    x_dtype: str,
    residual_dtype: str,
    needs: list[bool],
) -> tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None]:
    if statistics is None:
        raise RuntimeError("add_layer_norm was traced without gradients: trace it with them on")
    # The parameters have no part in the sum, so they get nothing when it alone was used.
    normed = grad_normed is not None
    return (
        total.new_empty(total.shape, dtype=getattr(torch, x_dtype)) if needs[0] else None,
        total.new_empty(total.shape, dtype=getattr(torch, residual_dtype)) if needs[1] else None,
        weight.new_empty(weight.shape) if weight is not None and needs[2] and normed else None,
        bias.new_empty(bias.shape) if bias is not None and needs[3] and normed else None,
    )


def _backward(
    grad_normed: Tensor | None,
    grad_sum: Tensor | None,
    total: Tensor,
    statistics: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    seed: Tensor | None,
    dropout_p: float,
    x_dtype: str,
    residual_dtype: str,
    needs: list[bool],
) -> tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None]:
    from fastattn.kernels import layer_norm

    known = (grad_normed, grad_sum, total, statistics, weight)
    gradients = _allocate_gradients(*known, bias, seed, dropout_p, x_dtype, residual_dtype, needs)
    layer_norm.backward(*known, seed, dropout_p, into=gradients)
    return gradients


add_layer_norm = register(
    "add_layer_norm",
    forward=_forward,
    forward_fake=_allocate_outputs,
    backward=_backward,
    backward_fake=_allocate_gradients,
    save=_save,
    forward_flops=lambda *_: 0,
    backward_flops=lambda *_: 0,
    differentiable_outputs=2,
)
