"""`fastattn::local_attention`: each query attends to a window around its own centre."""

from typing import Any

import torch
from torch import Tensor

from fastattn.ops.registration import MaybeTensor, gradient_buffers, register, snapshot
from fastattn.plans.tensors import TracedTensor


def output_buffers(
    query: Tensor, value: Tensor, span: int, need_weights: bool
) -> tuple[Tensor, MaybeTensor, Tensor, Tensor]:
    """The output, the weights, and the `span` scores and the statistics that backward needs."""
    rows = query.shape[:2]
    return (
        query.new_empty(*rows, value.shape[2]),
        query.new_empty(*rows, value.shape[1]) if need_weights else None,
        query.new_empty(*rows, span, dtype=torch.float32),
        query.new_empty(*rows, 2, dtype=torch.float32),
    )


def span_of(key: Tensor, half_window: int | None) -> int:
    """The most keys that one query sees."""
    if half_window is None:
        return key.shape[1]
    least = min if type(key) is TracedTensor else torch.sym_min
    return least(2 * half_window + 1, key.shape[1])


def forward_flops(query: Tensor, value: Tensor, span: int) -> int:
    """Each query takes a dot product for each of `span` scores, and sums as many values."""
    batch, queries, dim = query.shape
    return 2 * batch * queries * span * (dim + value.shape[2])


def backward_flops(grad_output: MaybeTensor, grad_weights: MaybeTensor, *saved: Any) -> int:
    scores, _, query, _, value = saved[:5]
    return 2 * forward_flops(query, value, span=scores.shape[2])


def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_weight: MaybeTensor,
    centres: MaybeTensor,
    lengths: MaybeTensor,
    steps: MaybeTensor,
    step: int,
    half_window: int,
    need_weights: bool,
) -> tuple[Tensor, MaybeTensor, Tensor, Tensor]:
    from fastattn.kernels.local_attention import Call, Saved, forward, write_weights

    call = Call(
        query, key, value, score_weight, lengths=lengths, centres=centres, steps=steps, step=step,
        half_window=half_window,
    )  # fmt: skip
    results = output, weights, *saved = _forward_fake(query, key, value, half_window, need_weights)
    forward(call, output, Saved(*saved))
    if weights is not None:
        write_weights(call, Saved(*saved), weights)
    return results


def _forward_fake(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> Any:
    half_window, need_weights = rest[-2:]
    return output_buffers(query, value, span_of(key, half_window), need_weights)


def _save(outputs: tuple, *inputs: Any) -> tuple:
    *tensors, steps, step, half_window, _ = inputs  # the lengths are `prepare`'s, not the caller's
    return *outputs[2:], *tensors, snapshot(steps), step, half_window


def _backward(
    grad_output: MaybeTensor,
    grad_weights: MaybeTensor,
    scores: Tensor,
    statistics: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_weight: MaybeTensor,
    centres: MaybeTensor,
    lengths: MaybeTensor,
    steps: MaybeTensor,
    step: int,
    half_window: int,
    needs: list[bool],
) -> tuple[MaybeTensor, MaybeTensor, MaybeTensor, MaybeTensor, MaybeTensor]:
    from fastattn.kernels.local_attention import Call, Gradients, Saved, backward

    call = Call(
        query, key, value, score_weight, lengths=lengths, centres=centres, steps=steps, step=step,
        half_window=half_window,
    )  # fmt: skip
    results = gradient_buffers((query, key, value, score_weight, centres), needs)
    backward(call, Saved(scores, statistics), grad_output, grad_weights, Gradients(*results))
    return results


local_attention = register(
    "local_attention",
    forward=_forward,
    forward_fake=_forward_fake,
    backward=_backward,
    backward_fake=lambda *arguments: gradient_buffers(arguments[4:9], needs=arguments[-1]),
    save=_save,
    forward_flops=lambda q, k, v, *rest: forward_flops(q, v, span_of(k, rest[-2])),
    backward_flops=backward_flops,
    differentiable_outputs=2,
)
