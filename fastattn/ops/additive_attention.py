"""`fastattn::additive_attention`: `softmax(score_weight . tanh(query + key)) @ value`."""

from typing import Any

from torch import Tensor

from fastattn.ops.local_attention import backward_flops, forward_flops, output_buffers
from fastattn.ops.registration import MaybeTensor, gradient_buffers, register, snapshot


def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_weight: Tensor,
    padding: MaybeTensor,
    need_weights: bool,
) -> tuple[Tensor, MaybeTensor, Tensor, Tensor]:
    from fastattn.kernels.additive_attention import Call, Saved, forward, write_weights

    call = Call(query, key, value, score_weight, padding)
    output, weights, scores, statistics = _forward_fake(query, key, value, need_weights)
    forward(call, output, Saved(scores, statistics))
    if weights is not None:
        write_weights(call, Saved(scores, statistics), weights)
    return output, weights, scores, statistics


def _forward_fake(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> tuple:
    return output_buffers(query, value, span=key.shape[1], need_weights=rest[-1])


def _save(outputs: tuple, query: Tensor, *rest: Any) -> tuple:
    *differentiable, padding, _ = rest
    # A single query's backward finds the padding in the scores, so a decoder's step copies nothing.
    is_step = type(queries := query.shape[1]) is int and queries == 1
    return *outputs[2:], query, *differentiable, None if is_step else snapshot(padding)


def _backward(
    grad_output: MaybeTensor,
    grad_weights: MaybeTensor,
    scores: Tensor,
    statistics: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_weight: Tensor,
    padding: MaybeTensor,
    needs: list[bool],
) -> tuple[MaybeTensor, MaybeTensor, MaybeTensor, MaybeTensor]:
    from fastattn.kernels.additive_attention import Call, Gradients, Saved, backward

    call = Call(query, key, value, score_weight, padding)
    results = gradient_buffers((query, key, value, score_weight), needs)
    backward(call, Saved(scores, statistics), grad_output, grad_weights, Gradients(*results))
    return results


additive_attention = register(
    "additive_attention",
    forward=_forward,
    forward_fake=_forward_fake,
    backward=_backward,
    backward_fake=lambda *arguments: gradient_buffers(arguments[4:8], needs=arguments[-1]),
    save=_save,
    forward_flops=lambda query, key, value, *_: forward_flops(query, value, span=key.shape[1]),
    backward_flops=backward_flops,
    differentiable_outputs=2,
)
