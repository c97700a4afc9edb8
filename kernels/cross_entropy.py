"""The output projection and its loss, a chunk of tokens at a time.

cuBLAS makes a chunk's logits, a kernel turns them into losses and, in place, into their own
gradient, and cuBLAS takes that back through the projection. One buffer serves every chunk.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastattn.kernels.common.activations import LOG2_E, shifted_exp
from fastattn.kernels.common.device import cdiv, launch, next_power_of_2
from fastattn.kernels.common.matmul import linear_into

TILE = 4096  # logits in one step of a program


class Gradients(NamedTuple):
    """The sums over chunks are float32, so that their error doesn't grow with the chunks."""

    x: Tensor | None
    weight: Tensor | None
    bias: Tensor | None


def chunk_rows(tokens: int, vocabulary: int) -> int:
    """An eighth of the tokens, within what keeps the matmuls efficient and the buffer small."""
    rows = max(min(cdiv(tokens, 8), 4096), 1024, 2**24 // vocabulary)
    return cdiv(rows, 128) * 128


def losses_and_gradients(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    smoothing: float,
    ignore_index: int,
    needs: list[bool],
    grad_losses: Tensor | None = None,
    class_weight: Tensor | None = None,
    z_loss: float = 0.0,
) -> tuple[Tensor, Gradients]:
    """Each token's loss, and the gradients of their sum, weighted by `grad_losses` if given."""
    tokens, vocabulary = len(x), len(weight)
    losses = x.new_empty(tokens, dtype=torch.float32)
    grads = Gradients(
        x.new_empty(x.shape) if needs[0] else None,
        weight.new_zeros(weight.shape, dtype=torch.float32) if needs[1] else None,
        weight.new_zeros(vocabulary, dtype=torch.float32) if needs[2] else None,
    )
    step = chunk_rows(tokens, vocabulary)
    # Rows are padded, so that the kernel's loads are vectors whatever the vocabulary.
    buffer = x.new_empty(min(step, tokens), cdiv(vocabulary, 16) * 16)
    columns = min(next_power_of_2(buffer.shape[1]), TILE)
    rows = TILE // columns
    if class_weight is not None:
        class_weight = class_weight.contiguous()

    for first in range(0, tokens, step):
        chunk, count = slice(first, first + step), min(step, tokens - first)
        logits = buffer[:count, :vocabulary]
        linear_into(logits, x[chunk], weight, bias)
        launch(
            cross_entropy_rows, (cdiv(count, rows),), x.device, buffer, target, losses, grad_losses,
            first, count, ignore_index, smoothing or None, class_weight, z_loss or None,
            VOCABULARY=vocabulary, STRIDE=buffer.shape[1], ROWS=rows, COLUMNS=columns,
            DIFFERENTIATE=any(needs), num_warps=8,
        )  # fmt: skip
        if grads.x is not None:
            torch.mm(logits, weight, out=grads.x[chunk])
        if grads.weight is not None:
            _accumulate(grads.weight, logits.t(), x[chunk])
        if grads.bias is not None:
            grads.bias.add_(logits.sum(0, dtype=torch.float32))
    return losses, grads


def _accumulate(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Add a matmul to a float32 total, without rounding it to its factors' dtype first."""
    if left.dtype == torch.float32:
        torch.addmm(total, left, right, out=total)
    elif not left.is_cpu:  # a GPU, or the meta device on which its launches are counted
        torch.addmm(total, left, right, out_dtype=torch.float32, out=total)
    else:  # the CPU has no `out_dtype`, so widen a slab at a time
        wide = right.float()
        for part, slab in zip(total.split(1024), left.split(1024), strict=True):
            torch.addmm(part, slab.float(), wide, out=part)


@triton.jit(do_not_specialize=["first_token", "row_count"])
def cross_entropy_rows(
    logits: tl.tensor,
    targets: tl.tensor,
    losses: tl.tensor,
    grad_losses: tl.tensor,
    first_token: tl.tensor,
    row_count: tl.tensor,
    ignore_index: tl.tensor,
    smoothing: tl.tensor,
    class_weight: tl.tensor,
    z_loss: tl.tensor,
    VOCABULARY: tl.constexpr,
    STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DIFFERENTIATE: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    tokens, exists = first_token + rows, rows < row_count
    target = tl.load(targets + tokens, exists, other=0)
    counts = exists & (target != ignore_index)  # an ignored row isn't even read
    target = target.to(tl.int32)[:, None]
    starts = logits + rows[:, None] * STRIDE

    row_max = tl.full((ROWS,), -float("inf"), tl.float32)
    row_sum = tl.zeros((ROWS,), tl.float32)
    # The logits' mean under the smoothed target, in parts that are added up once, at the end.
    expected = tl.zeros((ROWS, COLUMNS), tl.float32)
    shares = tl.zeros((ROWS, COLUMNS), tl.float32)  # which sum to 1 unless classes have weights
    for first in range(0, VOCABULARY, COLUMNS):
        columns = first + tl.arange(0, COLUMNS)[None, :]
        real = columns < VOCABULARY
        tile = tl.load(starts + columns, counts[:, None] & (columns < STRIDE), other=0.0)
        tile = tile.to(tl.float32)
        share = _target_share(columns, target, smoothing, VOCABULARY)
        has_share = real & (share > 0)
        if class_weight is not None:
            share *= _class_weights(class_weight, columns, target, smoothing, VOCABULARY)
            shares += share
        expected += tl.where(has_share, share * tile, 0.0)  # 0 * -inf would be NaN
        tile = tl.where(real, tile, -float("inf"))
        new_max = tl.maximum(row_max, tl.max(tile, 1))
        row_sum *= shifted_exp(row_max, new_max)
        row_sum += tl.sum(shifted_exp(tile, new_max[:, None]), 1)
        row_max = new_max

    grad_lse = 1.0 if class_weight is None else tl.sum(shares, 1)
    loss = grad_lse * row_max - tl.sum(expected, 1) + grad_lse * tl.log(row_sum)
    if z_loss is not None:
        lse = row_max + tl.log(row_sum)
        loss += z_loss * lse * lse
        grad_lse += 2 * z_loss * lse
    tl.store(losses + tokens, tl.where(counts, loss, 0.0), exists)

    if DIFFERENTIATE:
        scale = counts.to(tl.float32)
        if grad_losses is not None:
            scale = tl.load(grad_losses + tokens, counts, other=0.0)
        factor = (grad_lse / row_sum)[:, None]
        for first in range(0, VOCABULARY, COLUMNS):
            columns = first + tl.arange(0, COLUMNS)[None, :]
            tile = tl.load(starts + columns, counts[:, None] & (columns < STRIDE), other=0.0)
            predicted = tl.exp2((tile.to(tl.float32) - row_max[:, None]) * LOG2_E) * factor
            share = _target_share(columns, target, smoothing, VOCABULARY)
            if class_weight is not None:
                share *= _class_weights(class_weight, columns, target, smoothing, VOCABULARY)
            grad = predicted - share
            tl.store(starts + columns, grad * scale[:, None], exists[:, None] & (columns < STRIDE))


@triton.jit
def _target_share(
    columns: tl.tensor, target: tl.tensor, smoothing: tl.tensor, VOCABULARY: tl.constexpr
) -> tl.tensor:
    if smoothing is None:
        share = tl.where(columns == target, 1.0, 0.0)
    else:
        spread = smoothing / VOCABULARY
        share = tl.where(columns == target, 1 - smoothing + spread, spread)
    return share


@triton.jit
def _class_weights(
    class_weight: tl.tensor, columns: tl.tensor, target: tl.tensor, smoothing: tl.tensor,
    VOCABULARY: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Without smoothing only the target has a share, so only its weight is read."""
    classes = target if smoothing is None else columns
    return tl.load(class_weight + classes, (classes >= 0) & (classes < VOCABULARY), other=0.0)
