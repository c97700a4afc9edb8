"""A coarse map of a dense mask or bias: for each 16 x 16 cell, whether it lets anything through.

The map has the mask's own broadcast shape, so one small pass serves every head and batch row that
shares the mask, and every tile size. Attention's programs read it to find the tiles to skip.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastattn.kernels.common.device import cdiv, launch
from fastattn.kernels.common.views import View, across, decode_size, encode_size, locate, view

CELL = tl.constexpr(16)
STRIP = tl.constexpr(16)  # cells of one program


def live_cells(mask: Tensor) -> View:
    (batch, heads, rows, columns), cells = _stored_shape(mask), unread_cells(mask)
    programs = batch * heads * cdiv(rows, CELL.value) * cdiv(columns, CELL.value * STRIP.value)
    sizes = encode_size(heads), encode_size(rows), encode_size(columns)
    launch(attention_cells, (programs,), mask.device, view(mask), cells, sizes)
    return cells


def unread_cells(mask: Tensor) -> View:
    """An unfilled map. A head of one tile reads none, but shares the compiled kernel that does."""
    batch, heads, rows, columns = _stored_shape(mask)
    shape = batch, heads, cdiv(rows, CELL.value), cdiv(columns, CELL.value)
    cells = mask.new_empty(shape, dtype=torch.int8)
    geometry = view(cells, vectors=False)
    # A mask of one column broadcasts, but one of 2 to 16 needs no kernel of its own.
    return geometry._replace(column=1 if columns > 1 else 0)


def _stored_shape(mask: Tensor) -> list[int]:
    axes = zip(mask.shape, mask.stride(), strict=True)
    return [1] * (4 - mask.dim()) + [size if step != 0 else min(size, 1) for size, step in axes]


@triton.jit
def lets_through(values: tl.tensor) -> tl.tensor:
    """Where a mask allows attention: True in a bool mask, or not -inf in an additive one."""
    return values != (-float("inf") if values.dtype.is_floating() else 0)


@triton.jit
def attention_cells(mask: View, cells: View, sizes: tl.tuple) -> None:
    heads, rows = decode_size(sizes[0]), decode_size(sizes[1])
    columns = decode_size(sizes[2]) // mask.ALIGN * mask.ALIGN
    strips, row_cells = tl.cdiv(columns, CELL * STRIP), tl.cdiv(rows, CELL)
    strip, rest = tl.program_id(0) % strips, tl.program_id(0) // strips
    row_cell, rest = rest % row_cells, rest // row_cells
    batch, head = rest // heads, rest % heads

    cell = strip * STRIP + tl.arange(0, STRIP)
    column = cell[:, None] * CELL + tl.arange(0, CELL)[None, :]
    row = row_cell * CELL + tl.arange(0, CELL)
    # A cell's first row nearly always shows that it is live, so most of a bias is never read.
    first_row = locate(mask, batch, head, row_cell * CELL) + across(mask, column)
    live = _any(first_row, column < columns)
    all_rows = locate(mask, batch, head, row)[:, None, None] + across(mask, column)[None, :, :]
    undecided = (column < columns) & (live == 0)[:, None]
    live |= tl.max(_any(all_rows, (row < rows)[:, None, None] & undecided[None, :, :]), 0)
    target = locate(cells, batch, head, row_cell) + across(cells, cell)
    tl.store(target, live.to(tl.int8), cell * CELL < columns)


@triton.jit
def _any(pointers: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    through = lets_through(tl.load(pointers, wanted, other=0)) & wanted
    return tl.max(through.to(tl.int32), len(pointers.shape) - 1)
