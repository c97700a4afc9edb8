"""Additive attention that stores the (queries, keys) scores, but never the tanh of each pair.

    factoring  tanh(query + key) from one exponential of each, and when that is safe
    scores     the scores
    softmax    their softmax times the values, and the backward pass of that
    gradients  from the scores' gradient to those of query, key and score_weight

A single query can't share exponentials with others, so it takes local attention's kernels, with the
whole source as its window.
"""

from torch import Tensor

from fastattn.kernels import local_attention
from fastattn.kernels.additive_attention.gradients import write_gradients
from fastattn.kernels.additive_attention.scores import write_scores
from fastattn.kernels.additive_attention.softmax import mix_values, mix_values_backward
from fastattn.kernels.local_attention import Call, Gradients, Saved, write_weights

__all__ = ["Call", "Gradients", "Saved", "backward", "forward", "write_weights"]


def forward(call: Call, output: Tensor, saved: Saved) -> None:
    if call.query.shape[1] == 1:
        local_attention.forward(call, output, saved)
    else:
        write_scores(call, saved.scores)
        mix_values(call, output, saved)


def backward(
    call: Call, saved: Saved, grad_output: Tensor | None, grad_weights: Tensor | None,
    gradients: Gradients,
) -> None:  # fmt: skip
    if call.query.shape[1] == 1:
        local_attention.backward(call, saved, grad_output, grad_weights, gradients)
        return
    grad_scores = mix_values_backward(call, saved, grad_output, grad_weights, gradients)
    if grad_scores is not None:
        write_gradients(call, grad_scores, gradients)
