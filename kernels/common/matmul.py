"""A tile of a matmul, for a kernel that has an epilogue to fuse.

From sm_90 on, the copy engine (TMA) loads the factors and programs are persistent. Older
GPUs would turn that source into scalar loads, so they load through pointers, a tile a program.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastattn import tuning
from fastattn.kernels.common.device import cdiv, dot_precision, gpu
from fastattn.kernels.common.launching import descriptor
from fastattn.kernels.common.matrices import addresses, load_tile, matrix_argument


@dataclass(frozen=True)
class Tiles:
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    registers: int | None = None  # the limit per thread
    resident: int = 0  # persistent programs per SM, which load by TMA; 0 is one program per tile


EPILOGUE_ALONE = Tiles(32, 128, 1, 4, 1)


def fuses(left: Tensor, right: Tensor) -> bool:
    """Whether a kernel does this matmul. Otherwise cuBLAS does, and the epilogue runs alone."""
    depth = left.shape[1]
    if depth % 16 or left.stride(1) != 1 or min(right.stride()) != 1:
        return False
    # Short of this alignment, Triton loads one element at a time and can't pipeline.
    steps = left.stride(0), max(right.stride()), left.data_ptr(), right.data_ptr()
    return all(step % 16 == 0 for step in steps)


def linear_into(buffer: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    """`linear` by cuBLAS, into a matrix of our own, which a kernel may then overwrite."""
    if bias is None:
        torch.mm(x, weight.t(), out=buffer)
    else:
        torch.addmm(bias, x, weight.t(), out=buffer)


def arrange(
    setting: str, choose_tiles: Callable[..., Tiles], left: Tensor, rights: tuple[Tensor, ...],
    width: int,
) -> tuple[Tiles, int, tuple, dict[str, Any]]:  # fmt: skip
    """The tiles, programs, operands and launch options for `left` times each of `rights`.

    With no `rights`, `left` is a finished matmul. `choose_tiles(gpu, dtype, small=True)` is for a
    result whose large tiles would leave most of the SMs idle. The tuner calls those `setting`.
    """
    target = gpu(left.device)

    def count(tiles: Tiles) -> int:  # a second bias has a gradient even at width 0
        return cdiv(left.shape[0], tiles.rows) * max(cdiv(width, tiles.columns), 1)

    tiles = choose_tiles(target, left.dtype, small=False) if rights else EPILOGUE_ALONE
    if rights and 2 * count(tiles) < target.sms:
        tiles = choose_tiles(target, left.dtype, small=True)
    elif rights and left.itemsize == 2 and (row := tuning.setting(left.device, setting, None)):
        tiles = Tiles(*row)
    programs, loads = count(tiles), "pointers"
    operands: tuple = tuple(map(matrix_argument, (left, *rights)))
    if tiles.resident and _suit_tma(left, rights):
        programs = min(programs, tiles.resident * target.sms)
        loads, operands = _descriptors(left, rights, tiles)
    constants = {
        "WIDTH": width,
        "ROWS": tiles.rows,
        "COLUMNS": tiles.columns,
        "DEPTH": tiles.depth,
        "RAGGED": left.shape[1] % tiles.depth != 0,
        "LOADS": loads,
        "PRECISION": dot_precision(left.dtype),
        "num_warps": tiles.warps,
        "num_stages": tiles.stages,
        "maxnreg": tiles.registers,
    }
    return tiles, programs, operands, constants


def _suit_tma(left: Tensor, rights: tuple[Tensor, ...]) -> bool:
    """Of aligned matrices: none overlaps itself, 32 bits index them, and `rights` lie alike."""
    for matrix in (left, *rights):
        inner = matrix.shape[1] if matrix.stride(1) == 1 else matrix.shape[0]
        if inner > max(matrix.stride()) or not all(0 < size < 2**31 for size in matrix.shape):
            return False
    return len({bool(right.stride(1) == 1) for right in rights}) == 1


def _descriptors(left: Tensor, rights: tuple[Tensor, ...], tiles: Tiles) -> tuple[str, tuple]:
    """LOADS and the operands. A descriptor's last axis has to be the contiguous one."""
    first = descriptor(left, [tiles.rows, tiles.depth])
    if rights[0].stride(1) == 1:
        return "tma", (first, *(descriptor(each, [tiles.depth, tiles.columns]) for each in rights))
    others = (descriptor(each.t(), [tiles.columns, tiles.depth]) for each in rights)
    return "tma_transposed", (first, *others)


@triton.jit
def turns(tile_count: tl.tensor) -> tl.tensor:
    """How many tiles fall to this program, when all take turns."""
    return tl.cdiv(tile_count - tl.program_id(0), tl.num_programs(0))


@triton.jit
def matmuls(
    left: tl.tuple | tl.tensor_descriptor,
    right: tl.tuple | tl.tensor_descriptor | None,
    second: tl.tuple | tl.tensor_descriptor | None,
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
) -> tuple[tl.tensor, tl.tensor]:
    """The same float32 tile of `left @ right` and of `left @ second`, from one read of `left`.

    Each factor is a `Matrix`, or a descriptor that is read from the tile's `corner`. Without
    `second`, its tile is zero. Without `right`, `left` and `second` are finished matmuls.
    """
    has_row, has_column = (rows < row_count)[:, None], (columns < WIDTH)[None, :]
    one = tl.zeros((rows.shape[0], columns.shape[0]), tl.float32)
    other = tl.zeros((rows.shape[0], columns.shape[0]), tl.float32)
    if right is None:
        one = load_tile(left, rows, columns, has_row & has_column).to(tl.float32)
        if second is not None:
            other = load_tile(second, rows, columns, has_row & has_column).to(tl.float32)
    elif LOADS != "pointers":  # TMA fills what overhangs with zeros
        for done in range(0, depth, DEPTH):
            shared = left.load([corner[0], done])
            factor = _load_right(right, done, corner[1], LOADS)
            if second is not None:
                second_factor = _load_right(second, done, corner[1], LOADS)
            one = tl.dot(shared, factor, one, input_precision=PRECISION)
            if second is not None:
                other = tl.dot(shared, second_factor, other, input_precision=PRECISION)
    else:
        steps = tl.arange(0, DEPTH)
        left_tile, right_tile = addresses(left, rows, steps), addresses(right, steps, columns)
        if second is not None:
            second_tile = addresses(second, steps, columns)
        for done in range(0, depth, DEPTH):
            left_mask, right_mask = has_row, has_column
            if RAGGED:
                left_mask &= (steps < depth - done)[None, :]
                right_mask &= (steps < depth - done)[:, None]
            shared = tl.load(left_tile, left_mask, other=0.0)
            factor = tl.load(right_tile, right_mask, other=0.0)
            if second is not None:
                second_factor = tl.load(second_tile, right_mask, other=0.0)
            one = tl.dot(shared, factor, one, input_precision=PRECISION)
            if second is not None:
                other = tl.dot(shared, second_factor, other, input_precision=PRECISION)
                second_tile += tl.cast(second.row_stride, tl.int64) * DEPTH
            left_tile += tl.cast(left.column_stride, tl.int64) * DEPTH
            right_tile += tl.cast(right.row_stride, tl.int64) * DEPTH
    return one, other


@triton.jit
def _load_right(
    right: tl.tensor_descriptor, done: tl.tensor, first_column: tl.tensor, LOADS: tl.constexpr
) -> tl.tensor:
    if LOADS == "tma":
        factor = right.load([done, first_column])
    else:
        factor = tl.trans(right.load([first_column, done]))
    return factor


@triton.jit
def strips(tile: tl.tensor, COLUMNS: tl.constexpr) -> tuple:
    """The tile as a tuple of strips this wide, from the left, for an epilogue that would spill."""
    pieces = (tile,)
    if tile.shape[1] > COLUMNS:
        halves = tl.reshape(tile, (tile.shape[0], 2, tile.shape[1] // 2))
        left, right = tl.split(tl.permute(halves, (0, 2, 1)))
        pieces = strips(left, COLUMNS) + strips(right, COLUMNS)
    return pieces
