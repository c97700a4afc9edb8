"""Decoding: too few queries to fill the GPU, so the forward kernel's programs split the keys.

Each split attends to its share as if that were all, and a second kernel merges the results. The
number of splits follows the cache's capacity, and each finds its share of the filled part on the
device, so that a CUDA graph can replay the step as the cache grows.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastattn.kernels.attention import softmax
from fastattn.kernels.attention.call import Call, Problem
from fastattn.kernels.attention.rows import Rows, load_block, store_block
from fastattn.kernels.attention.tiles import Tiles
from fastattn.kernels.common.activations import LOG2_E
from fastattn.kernels.common.dropout import Dropout
from fastattn.kernels.common.views import View, decode_size, encode_size, view

MAX_SPLITS = tl.constexpr(32)
MIN_SPLIT_KEYS = 256  # with fewer, a split's partial result rivals the keys that it reads


def split_count(call: Call, programs: int) -> int:
    """Enough for two programs on each SM, while the keys last."""
    if not call.decoding or call.packed or programs == 0:
        return 1
    wanted = 2 * call.gpu.sms // programs
    return max(1, min(wanted, call.keys // MIN_SPLIT_KEYS, MAX_SPLITS.value))


def partial_results(output: Tensor, splits: int) -> tuple[Tensor, Tensor]:
    """Room for an output and statistics from each split, as so many more rows of the batch."""
    batch, heads, queries, dim = output.shape
    shape = (batch * splits, heads, queries)
    return (
        output.new_empty(*shape, dim, dtype=torch.float32),
        output.new_empty(*shape, 2, dtype=torch.float32),
    )


@triton.jit
def partial_rows(queries: Rows) -> Rows:
    """Where this program's split stores its queries' results."""
    batch = queries.batch * tl.num_programs(2) + tl.program_id(2)
    return Rows(
        batch, queries.head, queries.start, queries.steps, queries.position, queries.valid, 0.0
    )


def merge(
    call: Call,
    partial_output: Tensor,
    partial_statistics: Tensor,
    output: Tensor,
    statistics: Tensor,
    lse: Tensor | None,
) -> None:
    call.launch(
        attention_merge, (call.sequences * call.heads * call.queries, call.value_chunks),
        Tiles(1, 32, warps=4, stages=1), view(partial_output),
        view(partial_statistics, vectors=False), view(output), view(statistics, vectors=False),
        softmax.lse_view(lse), encode_size(partial_output.shape[0] // call.sequences),
        skips=False,
    )  # fmt: skip


@triton.jit
def attention_merge(
    problem: Problem,
    dropout: Dropout | None,
    partial_output: View,
    partial_statistics: View,
    output: View,
    statistics: View,
    lse: View | None,
    encoded_splits: tl.tensor,
) -> None:
    """One query a program. A softmax over the splits weighs their outputs."""
    queries, splits = decode_size(problem.queries), decode_size(encoded_splits)
    position, rest = tl.program_id(0) % queries, tl.program_id(0) // queries
    batch, head = rest // problem.heads, rest % problem.heads
    split = tl.arange(0, MAX_SPLITS)
    parts = Rows(batch * splits + split, head, position, 0 * split, 0, split < splits, 0.0)

    part = softmax.load_statistics(partial_statistics, parts)
    saw_keys = part.log2_sum != float("inf")
    row_max = tl.max(tl.where(saw_keys, part.row_max, -float("inf")), 0, keep_dims=True)
    shares = tl.where(saw_keys, tl.exp2((part.row_max - row_max) * LOG2_E + part.log2_sum), 0.0)
    factor, merged = softmax.finish(problem, row_max, tl.sum(shares, 0, keep_dims=True))
    outputs = load_block(problem, partial_output, parts, VALUES=True) * (shares * factor)[:, None]

    only = tl.arange(0, 1)
    row = Rows(batch, head, position, only, 0, only == 0, 0.0)
    store_block(problem, output, row, tl.sum(outputs, 0, keep_dims=True), VALUES=True)
    softmax.store_statistics(statistics, lse, row, merged)
