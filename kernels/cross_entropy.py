"""The output projection and its loss, a chunk of tokens at a time.

cuBLAS makes a chunk's logits, a kernel turns them into losses and, in place, into their own
gradient, and cuBLAS takes that back through the projection. One buffer serves every chunk.

A second kernel sums the losses, counts the targets and checks their range. The weight's gradient is
summed in float32. cuBLAS has its fastest kernels only for aligned extents, so a vocabulary that
fills no whole 16 bytes is padded to a multiple of 64, in a copy of the weight.

A mean or a sum computes its gradients in forward, for three matmuls in all. "none" takes four,
since backward recomputes the logits. So does float16, which needs its loss scale first.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastattn import internals
from fastattn.kernels.common.activations import LOG2_E, shifted_exp, tanh
from fastattn.kernels.common.device import cdiv, launch, next_power_of_2
from fastattn.kernels.common.matmul import linear_into
from fastattn.plans.operators import one_step

TILE = 4096  # logits, or tokens, in one step of a program


class Terms(NamedTuple):
    """What shapes a token's loss besides its logits and its target."""

    smoothing: float
    class_weight: Tensor | None
    z_loss: float
    softcap: float | None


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
    terms: Terms,
    *,
    ignore_index: int,
    needs: list[bool],
    grad_losses: Tensor | None = None,
) -> tuple[Tensor, Gradients]:
    """Each token's loss, and the gradients of their sum, weighted by `grad_losses` if given."""
    tokens, vocabulary = x.shape[0], int(weight.shape[0])
    weight, bias = _aligned(weight), _aligned(bias)
    extent = weight.shape[0]
    losses = x.new_empty(tokens, dtype=torch.float32)
    grads = Gradients(
        x.new_empty(x.shape) if needs[0] else None,
        weight.new_zeros(weight.shape, dtype=torch.float32) if needs[1] else None,
        weight.new_zeros(extent, dtype=torch.float32) if needs[2] else None,
    )
    step = chunk_rows(tokens, vocabulary)
    # Rows are padded, so that the kernel's loads are vectors whatever the vocabulary.
    buffer = x.new_empty(min(step, tokens), cdiv(extent, 16) * 16)
    columns = min(next_power_of_2(buffer.shape[1]), TILE)
    rows = TILE // columns
    smoothing, class_weight, z_loss, softcap = terms
    if class_weight is not None:
        class_weight = class_weight.contiguous()

    first = 0
    while first < tokens:  # a `range` would make a plan of each number of tokens
        count = min(step, tokens - first)
        chunk, logits = slice(first, first + count), buffer[:count, :extent]
        linear_into(logits, x[chunk], weight, bias)
        launch(
            cross_entropy_rows, (cdiv(count, rows),), x.device, buffer, target, losses, grad_losses,
            first, count, ignore_index, smoothing or None, class_weight, z_loss or None, softcap,
            VOCABULARY=vocabulary, STRIDE=buffer.shape[1], ROWS=rows, COLUMNS=columns,
            DIFFERENTIATE=any(needs), num_warps=8,
        )  # fmt: skip
        if grads.x is not None:
            torch.mm(logits, weight, out=grads.x[chunk])
        if grads.weight is not None:
            _accumulate(grads.weight, logits.t(), x[chunk])
        if grads.bias is not None:
            _accumulate_rows(grads.bias, logits)
        first += count
    of_words = (None if grad is None else grad[:vocabulary] for grad in grads[1:])
    return losses, Gradients(grads.x, *of_words)


def _aligned(words: Any) -> Any:
    """A weight or a bias, with zeros up to a multiple of 64 words if the vocabulary is unaligned.
    cuBLAS has its fastest kernels only for extents of whole 16-byte vectors."""
    if words is None or words.shape[0] * words.itemsize % 16 == 0:
        return words
    return torch.cat([words, words.new_zeros(-words.shape[0] % 64, *words.shape[1:])])


def reduced(
    losses: Tensor, target: Tensor, vocabulary: int, ignore_index: int, reduction: str
) -> Tensor:
    """The tokens' losses under `reduction`. The same launch checks the targets' range."""
    total = None if reduction == "none" else losses.new_empty(())
    in_range = losses.new_empty((), dtype=torch.int32).fill_(1)  # a dry launch writes nothing
    launch(
        cross_entropy_total, (1,), losses.device, losses, target, total, in_range, target.numel(),
        ignore_index, VOCABULARY=vocabulary, MEAN=reduction == "mean", BLOCK=TILE, num_warps=8,
    )  # fmt: skip
    _assert_in_range(in_range, vocabulary, ignore_index)
    return losses if total is None else total


def grad_of_sum(grad_mean: Tensor, target: Tensor, ignore_index: int) -> Tensor:
    """From the gradient of the mean loss."""
    grad_sum = grad_mean.new_empty(())
    launch(
        cross_entropy_grad_sum, (1,), target.device, grad_mean, target, grad_sum, target.numel(),
        ignore_index, BLOCK=TILE, num_warps=8,
    )  # fmt: skip
    return grad_sum


def scaled(grad: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    # A scale with no axes would be rounded to a half-precision gradient's dtype, and bias it.
    _multiply(result := grad.new_empty(grad.shape, dtype=dtype), grad, scale.view(1))
    return result


@one_step
def _multiply(result: Tensor, left: Tensor, right: Tensor) -> None:
    torch.mul(left, right, out=result)


@one_step
def _assert_in_range(in_range: Tensor, vocabulary: int, ignore_index: int) -> None:
    message = f"each target must be from 0 to {vocabulary - 1}, or ignore_index ({ignore_index})"
    internals.assert_async(in_range, message)


@one_step
def _accumulate_rows(total: Tensor, matrix: Tensor) -> None:
    total.add_(matrix.sum(0, dtype=torch.float32))


@one_step
def _accumulate(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Add a matmul to a float32 total, without rounding it to its factors' dtype first."""
    if left.dtype == torch.float32:
        torch.addmm(total, left, right, out=total)
    elif left.dtype == torch.float16 and torch.backends.cuda.matmul.allow_fp16_accumulation:
        total.add_(torch.mm(left, right))  # cuBLAS then has no float32 result
    elif not left.is_cpu:  # a GPU, or the meta device on which its launches are counted
        torch.addmm(total, left, right, out_dtype=torch.float32, out=total)
    else:  # the CPU has no `out_dtype`, so widen a chunk at a time
        wide = right.float()
        for part, chunk in zip(total.split(1024), left.split(1024), strict=True):
            torch.addmm(part, chunk.float(), wide, out=part)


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
    softcap: tl.tensor,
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
        tile, _ = _capped(tile, softcap)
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
            tile, slope = _capped(tile, softcap)
            predicted = tl.exp2((tile - row_max[:, None]) * LOG2_E) * factor
            share = _target_share(columns, target, smoothing, VOCABULARY)
            if class_weight is not None:
                share *= _class_weights(class_weight, columns, target, smoothing, VOCABULARY)
            grad = (predicted - share) * scale[:, None] * slope
            # A matmul may read a row's padding and multiply it by zero, as oneDNN's does with AMX.
            grad = tl.where(columns < VOCABULARY, grad, 0.0)
            tl.store(starts + columns, grad, exists[:, None] & (columns < STRIDE))


@triton.jit(do_not_specialize=["token_count"])
def cross_entropy_total(
    losses: tl.tensor, targets: tl.tensor, total: tl.tensor, in_range: tl.tensor,
    token_count: tl.tensor, ignore_index: tl.tensor, VOCABULARY: tl.constexpr, MEAN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One program, so the order of the sum is fixed. It reads 12 bytes a token."""
    sums = tl.zeros((BLOCK,), tl.float32)
    counts, out_of_range = tl.zeros((BLOCK,), tl.int32), tl.zeros((BLOCK,), tl.int32)
    for first in range(0, token_count, BLOCK):
        tokens = first + tl.arange(0, BLOCK)
        exists = tokens < token_count
        target = tl.load(targets + tokens, exists, other=0)
        counted = exists & (target != ignore_index)
        counts += counted.to(tl.int32)
        out_of_range += (counted & ((target < 0) | (target >= VOCABULARY))).to(tl.int32)
        if total is not None:
            sums += tl.load(losses + tokens, exists, other=0.0)
    tl.store(in_range, (tl.sum(out_of_range) == 0).to(tl.int32))
    if total is not None:
        result = tl.sum(sums)
        if MEAN:
            result = tl.div_rn(result, tl.sum(counts).to(tl.float32))
        tl.store(total, result)


@triton.jit(do_not_specialize=["token_count"])
def cross_entropy_grad_sum(
    grad_mean: tl.tensor, targets: tl.tensor, grad_sum: tl.tensor, token_count: tl.tensor,
    ignore_index: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    counts = tl.zeros((BLOCK,), tl.int32)
    for first in range(0, token_count, BLOCK):
        tokens = first + tl.arange(0, BLOCK)
        exists = tokens < token_count
        target = tl.load(targets + tokens, exists, other=0)
        counts += (exists & (target != ignore_index)).to(tl.int32)
    count = tl.maximum(tl.sum(counts), 1)  # with every target ignored, the gradients are zero
    tl.store(grad_sum, tl.div_rn(tl.load(grad_mean), count.to(tl.float32)))


@triton.jit
def _capped(logits: tl.tensor, softcap: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The logits in float32, under their cap if they have one, and that function's derivative."""
    logits, slope = logits.to(tl.float32), 1.0
    if softcap is not None:
        squashed = tanh(logits * (1 / softcap))
        logits, slope = softcap * squashed, (1 - squashed) * (1 + squashed)
    return logits, slope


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
