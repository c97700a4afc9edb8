"""A tile of a matmul, for a kernel that has an epilogue to fuse.

From sm_90 on, the copy engine (TMA) loads the factors and programs are persistent. Older
GPUs would turn that source into scalar loads, so they load through pointers, a tile a program.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastattn.kernels.common.launching import descriptor
from fastattn.kernels.common.matrices import addresses, load_tile


def linear_into(buffer: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    """`linear` by cuBLAS, into a matrix of our own, which a kernel may then overwrite."""
    if bias is None:
        torch.mm(x, weight.t(), out=buffer)
    else:
        torch.addmm(bias, x, weight.t(), out=buffer)


def suits_tma(matrix: Tensor) -> bool:
    """Of an aligned matrix: its rows, or its columns, don't overlap, and 32 bits index them."""
    inner = matrix.shape[1] if matrix.stride(1) == 1 else matrix.shape[0]
    return 0 < inner <= max(matrix.stride()) and 0 < min(matrix.shape) and max(matrix.shape) < 2**31


def descriptors(
    left: Tensor, right: Tensor, rows: int, columns: int, depth: int
) -> tuple[str, tuple]:
    """`matmul`'s LOADS and its operands. A descriptor's last axis has to be the contiguous one."""
    first = descriptor(left, [rows, depth])
    if right.stride(1) == 1:
        return "tma", (first, descriptor(right, [depth, columns]))
    return "tma_transposed", (first, descriptor(right.t(), [columns, depth]))


@triton.jit
def turns(tile_count: tl.tensor) -> tl.tensor:
    """How many tiles fall to this program, when all take turns."""
    return tl.cdiv(tile_count - tl.program_id(0), tl.num_programs(0))


@triton.jit
def matmul(
    left: tl.tuple | tl.tensor_descriptor,
    right: tl.tuple | tl.tensor_descriptor | None,
    corner: tl.tuple,
    rows: tl.tensor,
    columns: tl.tensor,
    row_count: tl.tensor,
    depth: tl.tensor,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    RAGGED: tl.constexpr,
    LOADS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """A float32 tile of `left @ right`. Without `right`, `left` is the finished matmul.

    Each factor is a `Matrix`, or a descriptor that is read from the tile's `corner`.
    """
    has_row, has_column = (rows < row_count)[:, None], (columns < WIDTH)[None, :]
    if right is None:
        total = load_tile(left, rows, columns, has_row & has_column).to(tl.float32)
    elif LOADS != "pointers":  # TMA fills what overhangs with zeros
        total = tl.zeros((rows.shape[0], columns.shape[0]), tl.float32)
        for done in range(0, depth, DEPTH):
            if LOADS == "tma":
                factor = right.load([done, corner[1]])
            else:
                factor = tl.trans(right.load([corner[1], done]))
            total = tl.dot(left.load([corner[0], done]), factor, total, input_precision=PRECISION)
    else:
        steps = tl.arange(0, DEPTH)
        left_tile, right_tile = addresses(left, rows, steps), addresses(right, steps, columns)
        total = tl.zeros((rows.shape[0], columns.shape[0]), tl.float32)
        for done in range(0, depth, DEPTH):
            left_mask, right_mask = has_row, has_column
            if RAGGED:
                left_mask &= (steps < depth - done)[None, :]
                right_mask &= (steps < depth - done)[:, None]
            total = tl.dot(
                tl.load(left_tile, left_mask, other=0.0),
                tl.load(right_tile, right_mask, other=0.0),
                total,
                input_precision=PRECISION,
            )
            left_tile += tl.cast(left.column_stride, tl.int64) * DEPTH
            right_tile += tl.cast(right.row_stride, tl.int64) * DEPTH
    return total
