"""The forward pass: a program holds one query, and reads each key and value in its window once."""

import triton
import triton.language as tl
from torch import Tensor

from fastattn.kernels.common.activations import shifted_exp, tanh
from fastattn.kernels.common.device import launch
from fastattn.kernels.common.views import decode_size
from fastattn.kernels.local_attention.call import (
    Call,
    Problem,
    Saved,
    load_rows,
    load_score_weight,
    store_rows,
)
from fastattn.kernels.local_attention.windows import (
    gaussian,
    load_softmax,
    normaliser,
    slots,
    unpadded,
    window_of_row,
)


def forward(call: Call, output: Tensor, saved: Saved) -> None:
    """Fill the contiguous `output`, and `saved`, whose scores are only written inside windows."""
    call.launch_by_query(window_forward, saved.scores.shape[2], 32, output, saved)


def write_weights(call: Call, saved: Saved, weights: Tensor) -> None:
    """Fill the contiguous (batch, queries, keys) `weights`, with zeros outside each window."""
    batch, queries, span = saved.scores.shape
    launch(
        window_weights, (batch * queries,), weights.device, call.problem(span), saved, weights,
        KEYS=128, num_warps=1,
    )  # fmt: skip


@triton.jit
def window_forward(
    problem: Problem, output: tl.tensor, saved: Saved, KEYS: tl.constexpr, BLOCK: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    window = window_of_row(problem, tl.program_id(0))
    columns, value_columns = tl.arange(0, BLOCK)[None, :], tl.arange(0, VALUE_BLOCK)[None, :]
    query = load_rows(problem.query, window.batch, window.query, True, columns, problem.DIM)
    if problem.score_weight is not None:
        score_weight = load_score_weight(problem, columns)

    # Each row of the tile keeps an online softmax of its own, so the loop never sums over keys.
    maxima = tl.full((KEYS,), -float("inf"), tl.float32)
    sums = tl.zeros((KEYS,), tl.float32)
    mixed = tl.zeros((KEYS, VALUE_BLOCK), tl.float32)
    for first in range(window.start, window.end, KEYS):
        positions = first + tl.arange(0, KEYS)
        real = unpadded(problem, window.batch, positions, positions < window.end)
        rows, valid = positions[:, None], real[:, None]
        key = load_rows(problem.key, window.batch, rows, valid, columns, problem.DIM)
        value = load_rows(
            problem.value, window.batch, rows, valid, value_columns, problem.VALUE_DIM
        )
        if problem.score_weight is not None:
            terms = score_weight * tanh(query + key)
        else:
            terms = query * key
        scores = tl.where(real, tl.sum(terms, 1), -float("inf"))
        tl.store(saved.scores + slots(problem, window, positions), scores, positions < window.end)

        raised = tl.maximum(maxima, scores)
        decay, weights = shifted_exp(maxima, raised), shifted_exp(scores, raised)
        maxima, sums = raised, sums * decay + weights
        weights *= gaussian(problem, window, positions)
        mixed = mixed * decay[:, None] + weights[:, None] * value

    row_max = tl.max(maxima, 0)
    shares = shifted_exp(maxima, row_max)
    factor = normaliser(tl.sum(sums * shares, 0))
    result = tl.sum(mixed * shares[:, None], 0, keep_dims=True) * factor
    store_rows(output, window.row, True, value_columns, problem.VALUE_DIM, result)
    tl.store(saved.statistics + 2 * window.row, row_max)
    tl.store(saved.statistics + 2 * window.row + 1, factor)


@triton.jit
def window_weights(problem: Problem, saved: Saved, weights: tl.tensor, KEYS: tl.constexpr) -> None:
    window, keys = window_of_row(problem, tl.program_id(0)), decode_size(problem.keys)
    for first in range(0, keys, KEYS):
        positions = first + tl.arange(0, KEYS)
        tile = tl.zeros((KEYS,), tl.float32)
        if (first < window.end) & (first + KEYS > window.start):
            softmax, _ = load_softmax(problem, saved, window, positions)
            tile = softmax * gaussian(problem, window, positions)
        tl.store(weights + window.row * keys + positions, tile, positions < keys)
