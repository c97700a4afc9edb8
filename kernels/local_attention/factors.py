"""The gradient of a decoder's keys and values, made once from the factors of all its steps.

A step's share of that gradient is as large as the source, but follows from a few vectors:

    value[s] += weights[s] * grad_output
    key[s]   += grad_scores[s] * query                                        (dot)
    key[s]   += grad_scores[s] * score_weight * (1 - tanh(query + key[s])**2)  (additive)

So the step writes only those, as one row of a float32 tensor for each sentence. The query and the
output's gradient lie packed there in their own dtype. A row of zeros adds nothing.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastattn.kernels.common.activations import tanh
from fastattn.kernels.common.device import cdiv, launch, next_power_of_2
from fastattn.kernels.common.views import View, constant, decode_size, encode_size, view
from fastattn.kernels.local_attention.call import Problem, load_rows, store_rows
from fastattn.kernels.local_attention.windows import Window

GATHERED_KEYS = 16
GATHERED_COLUMNS = 128
SCANNED_STEPS = 128


class Row(NamedTuple):
    """Pointers to the parts of a row, in their order. `ops.slots.row_width` counts them."""

    vectors: Any  # the query and then the output's gradient
    score_weight: Any  # empty for the dot score
    bounds: Any  # the window's start and end
    grad_scores: Any  # `span` of them, from the window's start
    weights: Any


class Factors(NamedTuple):
    """The contiguous (steps, batch, row width) factors. Integers are encoded by `encode_size`."""

    pointer: Any
    span: Any
    DIM: Any
    VALUE_DIM: Any
    ADDITIVE: Any
    WORDS: Any  # the float32 entries that the vectors take


def described(
    factors: Tensor, span: int, dim: int, value_dim: int, dtype: torch.dtype, additive: bool
) -> Factors:
    words = cdiv((dim + value_dim) * dtype.itemsize, 4)
    return Factors(factors, encode_size(span), *map(constant, (dim, value_dim, additive, words)))


def gather(
    factors: Factors, key: Tensor | None, grad_key: Tensor | None, grad_value: Tensor | None,
    shared: bool,
) -> None:  # fmt: skip
    """Fill the contiguous gradients. Only an additive score's `grad_key` needs `key`.

    `shared` says that the keys are the values, so that `grad_key` takes both gradients.
    """
    steps, batch, _ = factors.pointer.shape
    wanted = [gradient for gradient in (grad_key, grad_value) if gradient is not None]
    keys, width = wanted[0].shape[1], max(gradient.shape[2] for gradient in wanted)
    columns = min(next_power_of_2(width), GATHERED_COLUMNS)
    launch(
        factors_gather, (batch * cdiv(keys, GATHERED_KEYS), cdiv(width, columns)), wanted[0].device,
        factors, None if key is None else view(key), grad_key, grad_value,
        *map(encode_size, (steps, batch, keys)), SHARED=shared, KEYS=GATHERED_KEYS,
        COLUMNS=columns, STEPS=SCANNED_STEPS,
    )  # fmt: skip


@triton.jit
def locate_row(factors: Factors, row: tl.tensor) -> Row:
    """`row` has 64 bits, and may be a vector."""
    span = decode_size(factors.span)
    FIXED: tl.constexpr = factors.WORDS + factors.DIM * factors.ADDITIVE
    start = factors.pointer + row * (FIXED + 2 + 2 * span)
    bounds = start + FIXED
    return Row(start, start + factors.WORDS, bounds, bounds + 2, bounds + 2 + span)


@triton.jit
def begin_row(
    factors: Factors, problem: Problem, window: Window, query: tl.tensor, grad_output: tl.tensor,
    score_weight: tl.tensor, KEYS: tl.constexpr, VALUE_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Store all of a row but the scores' gradient and the weights inside the window."""
    row, span = locate_row(factors, window.row), decode_size(factors.span)
    columns = tl.arange(0, query.shape[1])[None, :]
    value_columns = tl.arange(0, VALUE_BLOCK)[None, :]
    vectors = row.vectors.to(problem.key.pointer.dtype)
    tl.store(vectors + columns, query, columns < problem.DIM)
    tl.store(vectors + problem.DIM + value_columns, grad_output, value_columns < problem.VALUE_DIM)
    if factors.ADDITIVE:
        tl.store(row.score_weight + columns, score_weight, columns < problem.DIM)
    tl.store(row.bounds, window.start.to(tl.float32))
    tl.store(row.bounds + 1, window.end.to(tl.float32))
    # Nothing reads these, but anomaly detection would find the NaNs of uninitialised memory.
    USED: tl.constexpr = factors.DIM + factors.VALUE_DIM
    if USED % 2 == 1 and USED != factors.WORDS:
        tl.store(vectors + USED, 0.0)
    for first in range(tl.maximum(window.end - window.start, 0), span, KEYS):
        places = first + tl.arange(0, KEYS)
        tl.store(row.grad_scores + places, 0.0, places < span)
        tl.store(row.weights + places, 0.0, places < span)


@triton.jit
def store_by_key(
    factors: Factors, window: Window, positions: tl.tensor, grad_scores: tl.tensor,
    weights: tl.tensor,
) -> None:  # fmt: skip
    row, places = locate_row(factors, window.row), positions - window.start
    tl.store(row.grad_scores + places, grad_scores, positions < window.end)
    tl.store(row.weights + places, weights, positions < window.end)


@triton.jit
def factors_gather(
    factors: Factors, key: View | None, grad_key: tl.tensor | None, grad_value: tl.tensor | None,
    encoded_steps: tl.tensor, encoded_batch: tl.tensor, encoded_keys: tl.tensor,
    SHARED: tl.constexpr, KEYS: tl.constexpr, COLUMNS: tl.constexpr, STEPS: tl.constexpr,
) -> None:  # fmt: skip
    """A program owns some columns of a tile of keys, and visits the steps that saw them."""
    steps, keys = decode_size(encoded_steps), decode_size(encoded_keys)
    sentences = decode_size(encoded_batch).to(tl.int64)
    batch = tl.program_id(0) // tl.cdiv(keys, KEYS)
    first = tl.program_id(0) % tl.cdiv(keys, KEYS) * KEYS
    positions = first + tl.arange(0, KEYS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside, in_key, in_value = positions < keys, columns < factors.DIM, columns < factors.VALUE_DIM
    if key is not None:
        tile = load_rows(key, batch, positions, inside, columns, factors.DIM)

    first_step, last_step = steps, -1
    for base in range(0, steps, STEPS):
        indices = tl.minimum(base + tl.arange(0, STEPS), steps - 1)
        starts, ends = _bounds(locate_row(factors, indices * sentences + batch))
        meets = (starts < first + KEYS) & (ends > first)
        first_step = tl.minimum(first_step, tl.min(tl.where(meets, indices, steps), 0))
        last_step = tl.maximum(last_step, tl.max(tl.where(meets, indices, -1), 0))

    key_sum = tl.zeros((KEYS, COLUMNS), tl.float32)
    value_sum = tl.zeros((KEYS, COLUMNS), tl.float32)
    for step in range(first_step, last_step + 1):
        row = locate_row(factors, sentences * step + batch)
        start, end = _bounds(row)
        vectors = row.vectors.to((grad_value if grad_key is None else grad_key).dtype)  # type: ignore[union-attr]
        seen, places = (positions >= start) & (positions < end), positions - start
        if grad_key is not None:
            grad_scores = tl.load(row.grad_scores + places, seen, other=0.0)
            derivative = tl.load(vectors + columns, in_key, other=0.0).to(tl.float32)
            if factors.ADDITIVE:
                # A key that this step masked may hold NaN.
                hidden = tl.where(grad_scores == 0, 0.0, tanh(derivative + tile))
                score_weight = tl.load(row.score_weight + columns, in_key, other=0.0)
                derivative = score_weight * (1 - hidden * hidden)
            key_sum += grad_scores * derivative
        if SHARED or grad_value is not None:
            grad_output = tl.load(vectors + factors.DIM + columns, in_value, other=0.0).to(
                tl.float32
            )
            value_sum += tl.load(row.weights + places, seen, other=0.0) * grad_output

    rows = batch.to(tl.int64) * keys + positions
    if SHARED:
        key_sum += value_sum
    if grad_key is not None:
        store_rows(grad_key, rows, inside, columns, factors.DIM, key_sum)
    if grad_value is not None:
        store_rows(grad_value, rows, inside, columns, factors.VALUE_DIM, value_sum)


@triton.jit
def _bounds(row: Row) -> tuple:
    return tl.load(row.bounds).to(tl.int32), tl.load(row.bounds + 1).to(tl.int32)
