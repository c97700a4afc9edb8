"""Many casts and copies in one launch: a layer's weights under autocast, and their gradients."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fastattn.kernels.common.device import cdiv, launch
from fastattn.kernels.common.views import constant, decode_size, encode_size

BLOCK = tl.constexpr(4096)


class Copy(NamedTuple):
    source: Any
    target: Any
    size: Any  # encoded, in units of ALIGN
    ALIGN: Any
    ZEROS: Any  # and `source` is unused. Triton 3.6 can't take None in a tuple of tuples


def copy_all(pairs: Sequence[tuple[Tensor | None, Tensor]]) -> None:
    """Fill each (source, target) pair's target. Both are contiguous, and None is zeros."""
    jobs, programs = [], 0
    for source, target in pairs:
        align = 8 if target.numel() % 8 == 0 else 1
        sizes, zeros = (encode_size(target.numel() // align), constant(align)), source is None
        jobs.append(Copy(target if zeros else source, target, *sizes, constant(zeros)))
        programs += cdiv(target.numel(), BLOCK.value)
    if jobs:  # with empty ones, so that layers of several shapes share a compiled kernel
        jobs += [jobs[-1]._replace(size=encode_size(0))] * (-len(jobs) % 4)
        launch(copies, (programs,), jobs[0].target.device, tuple(jobs), num_warps=8)


@triton.jit
def copies(jobs: tl.tuple) -> None:
    block = tl.program_id(0).to(tl.int64)
    for index in tl.static_range(len(jobs)):
        block -= _copy(jobs[index], block)


@triton.jit
def _copy(job: Copy, block: tl.tensor) -> tl.tensor:
    """Copy one block, if the job has it. Returns how many it has."""
    size = decode_size(job.size).to(tl.int64) * job.ALIGN
    blocks = tl.cdiv(size, BLOCK)
    if (0 <= block) & (block < blocks):
        offsets = block * BLOCK + tl.arange(0, BLOCK)
        values = tl.zeros((BLOCK,), tl.float32)
        if not job.ZEROS:
            values = tl.load(job.source + offsets, offsets < size, other=0.0).to(tl.float32)
        tl.store(job.target + offsets, values, offsets < size)
    return blocks
