"""The softmax of the scores and its matmul with the values, forward and backward."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastattn.kernels.common.activations import shifted_exp
from fastattn.kernels.common.device import cdiv, dot_precision, launch, next_power_of_2
from fastattn.kernels.common.dot import dot
from fastattn.kernels.common.views import View, across, decode_size, locate
from fastattn.kernels.local_attention.call import (
    Call,
    Gradients,
    Problem,
    Saved,
    scalars,
    store_rows,
)
from fastattn.kernels.local_attention.windows import (
    Window,
    load_by_key,
    load_softmax,
    normaliser,
    unpadded,
    weighted_mean,
    widened,
    window_of_row,
)

TILE = tl.constexpr(32)  # queries, and keys, of the matmul with the values
ROW_STEP = tl.constexpr(128)


def mix_values(call: Call, output: Tensor, saved: Saved) -> None:
    """Fill `output` and `saved.statistics`. cuBLAS would let a NaN under padding through."""
    batch, queries, value_dim = output.shape
    columns = min(max(next_power_of_2(value_dim), 16), 256 // output.element_size())
    launch(
        additive_mix, (batch * cdiv(queries, TILE.value), cdiv(value_dim, columns)), output.device,
        call.problem(call.key.shape[1]), output, saved, COLUMNS=columns,
        PRECISION=dot_precision(output.dtype), num_stages=2,
    )  # fmt: skip


def mix_values_backward(
    call: Call, saved: Saved, grad_output: Tensor | None, grad_weights: Tensor | None,
    gradients: Gradients,
) -> Tensor | None:  # fmt: skip
    """Fill `gradients.value`, and return the scores' gradient if any other input needs it."""
    shape = batch, queries, keys = saved.scores.shape
    through_output = grad_scores = weights = None
    if any(t is not None for t in (gradients.query, gradients.key, gradients.score_weight)):
        grad_scores = call.scratch(*shape)
        if grad_output is not None:  # a padded value affects only its own column, which is not read
            through_output = torch.bmm(grad_output, call.value.mT, out=call.value.new_empty(shape))
    if gradients.value is not None and grad_output is not None:
        weights = call.value.new_empty(shape)
    launch(
        additive_softmax_backward, (batch * queries,), call.query.device, call.problem(keys), saved,
        scalars(through_output), scalars(grad_weights), grad_scores, weights, num_warps=1,
    )  # fmt: skip
    if weights is not None and grad_output is not None:
        torch.bmm(weights.mT, grad_output, out=gradients.value)
    elif gradients.value is not None:
        gradients.value.zero_()
    return grad_scores


@triton.jit
def additive_mix(
    problem: Problem, output: tl.tensor, saved: Saved, COLUMNS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    queries, keys = decode_size(problem.queries), decode_size(problem.keys)
    batch = tl.program_id(0) // tl.cdiv(queries, TILE)
    indices = tl.program_id(0) % tl.cdiv(queries, TILE) * TILE + tl.arange(0, TILE)
    rows, valid = batch.to(tl.int64) * queries + indices, indices < queries
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]

    row_max = tl.full((TILE,), -float("inf"), tl.float32)
    row_sum = tl.zeros((TILE,), tl.float32)
    mixed = tl.zeros((TILE, COLUMNS), tl.float32)
    for first in range(0, keys, TILE):
        positions = first + tl.arange(0, TILE)
        scores = tl.load(
            saved.scores + rows[:, None] * keys + positions[None, :],
            valid[:, None] & (positions < keys)[None, :],
            other=-float("inf"),
        )
        real = unpadded(problem, batch, positions, positions < keys)
        value = tl.load(
            locate(problem.value, 0, batch, positions[:, None]) + across(problem.value, columns),
            real[:, None] & (columns < problem.VALUE_DIM),
            other=0.0,
        )
        raised = tl.maximum(row_max, tl.max(scores, 1))
        decay, weights = shifted_exp(row_max, raised), shifted_exp(scores, raised[:, None])
        row_max, row_sum = raised, row_sum * decay + tl.sum(weights, 1)
        mixed = dot(weights.to(value.dtype), value, mixed * decay[:, None], PRECISION)

    factor = normaliser(row_sum)
    mixed *= factor[:, None]
    store_rows(output, rows[:, None], valid[:, None], columns, problem.VALUE_DIM, mixed)
    mine = valid & (tl.program_id(1) == 0)
    tl.store(saved.statistics + 2 * rows, row_max, mine)
    tl.store(saved.statistics + 2 * rows + 1, factor, mine)


@triton.jit
def additive_softmax_backward(
    problem: Problem, saved: Saved, through_output: View | None, grad_weights: View | None,
    grad_scores: tl.tensor | None, weights: tl.tensor | None,
) -> None:  # fmt: skip
    """A program takes one row. The gradients through the output and the weights are summed."""
    window, keys = window_of_row(problem, tl.program_id(0)), decode_size(problem.keys)
    if grad_scores is not None:
        means = widened(problem, tl.zeros((ROW_STEP,), tl.float32))
        sums = means
        for first in range(0, keys, ROW_STEP):
            positions = first + tl.arange(0, ROW_STEP)
            softmax, real = load_softmax(problem, saved, window, positions)
            gradient = _sum_of(through_output, grad_weights, window, positions, real)
            means += widened(problem, softmax) * gradient
            sums += softmax
        mean = weighted_mean(means, sums)
    for first in range(0, keys, ROW_STEP):
        positions = first + tl.arange(0, ROW_STEP)
        offsets, inside = window.row * keys + positions, positions < keys
        softmax, real = load_softmax(problem, saved, window, positions)
        if weights is not None:
            tl.store(weights + offsets, softmax, inside)
        if grad_scores is not None:
            gradient = _sum_of(through_output, grad_weights, window, positions, real)
            tl.store(grad_scores + offsets, softmax * (gradient - mean).to(tl.float32), inside)


@triton.jit
def _sum_of(
    one: View | None, other: View | None, window: Window, positions: tl.tensor, real: tl.tensor
) -> tl.tensor:
    return load_by_key(one, window, positions, real) + load_by_key(other, window, positions, real)
