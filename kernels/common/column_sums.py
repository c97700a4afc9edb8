"""The last step of a parameter's gradient: the sum of what each program found, in a fixed order."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fastattn.kernels.common.device import cdiv, launch, next_power_of_2
from fastattn.kernels.common.matrices import Matrix, load_tile
from fastattn.kernels.common.views import constant, decode_size, encode_size
from fastattn.plans.shortcuts import defer_column_sums

TILE = tl.constexpr(4096)


class Sum(NamedTuple):
    partials: Any
    target: Any
    row_count: Any  # encoded
    row_stride: Any
    width: Any
    COLUMNS: Any


def sum_columns(partials: Tensor, *targets: Tensor | None) -> None:
    """Finish some parameters' gradients, which are contiguous. A plan finishes all its own at once.

    Each row of `partials` holds one program's float32 sums: those for each target in turn.
    """
    pairs, start = [], 0
    for target in targets:
        if target is not None:
            part = partials[:, start : start + target.numel()]
            start += target.numel()
            if not defer_column_sums(target, part):
                pairs.append((part, target))
    sum_all(pairs)


def sum_all(pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
    """Fill each (partial sums, target) pair's target."""
    jobs, programs = [], 0
    for partials, target in pairs:
        row_count, width = partials.shape
        columns = min(max(next_power_of_2(width) // 128, 32), 1024)
        sizes = encode_size(row_count), partials.stride(0), width, constant(columns)
        jobs.append(Sum(partials, target, *sizes))
        programs += cdiv(width, columns)
    if jobs:  # with empty ones, so that layers of several shapes share a compiled kernel
        jobs += [jobs[-1]._replace(width=0)] * (-len(jobs) % 4 if len(jobs) > 1 else 0)
        launch(column_sums, (programs,), jobs[0].target.device, tuple(jobs))


@triton.jit
def column_sums(jobs: tl.tuple) -> None:
    block = tl.program_id(0)
    for index in tl.static_range(len(jobs)):
        block -= _sum(jobs[index], block)


@triton.jit
def _sum(job: Sum, block: tl.tensor) -> tl.tensor:
    """Sum one block of columns, if the job has it. Returns how many it has."""
    ROWS: tl.constexpr = TILE // job.COLUMNS
    blocks = (job.width + job.COLUMNS - 1) // job.COLUMNS
    if (0 <= block) & (block < blocks):
        columns = block * job.COLUMNS + tl.arange(0, job.COLUMNS)
        row_count, partials = decode_size(job.row_count), Matrix(job.partials, job.row_stride, 1)
        sums = tl.zeros((ROWS, job.COLUMNS), tl.float32)
        for first_row in range(0, row_count, ROWS):
            rows = first_row + tl.arange(0, ROWS)
            inside = (rows < row_count)[:, None] & (columns < job.width)[None, :]
            sums += load_tile(partials, rows, columns, inside)
        tl.store(job.target + columns, tl.sum(sums, 0), columns < job.width)
    return blocks
