"""The rows that attention's programs leave, when the offsets are a caller's.

Rows outside every sequence get zeros. The same launch checks the offsets, which the host can't do
without a sync. A sequence that is longer than was said gets NaN, and so does every row if the
offsets decrease or leave the tensor.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fastattn.kernels.attention.call import Call
from fastattn.kernels.common.device import cdiv, launch
from fastattn.kernels.common.matrices import vector_argument
from fastattn.kernels.common.views import across, constant, decode_size, encode_size, locate, view

ROWS, COLUMNS, OFFSETS = tl.constexpr(32), tl.constexpr(32), tl.constexpr(1024)  # in one step


class Side(NamedTuple):
    """The queries or the keys."""

    offsets: Any
    rows: Any  # encoded
    longest: Any


class Target(NamedTuple):
    tensor: Any
    side: Any
    HEADS: Any
    WIDTH: Any
    EMPTY: Any  # the value of a row that belongs to no sequence


def fill(
    call: Call, by_query: Sequence[Tensor | None], by_key: Sequence[Tensor | None] = (),
    lse: Tensor | None = None,
) -> None:  # fmt: skip
    """Finish these (1, heads, rows, width) results, after the kernels that write them."""
    if not (call.packed and call.has_gaps):
        return
    queries, keys = (
        Side(vector_argument(offsets), encode_size(tensor.shape[2]), encode_size(longest))
        for offsets, tensor, longest in (
            (call.query_offsets, call.query, call.queries),
            (call.key_offsets, call.key, call.keys),
        )
    )
    wanted = [(each, queries, 0.0) for each in by_query] + [(each, keys, 0.0) for each in by_key]
    wanted.append((None if lse is None else lse.unsqueeze(3), queries, -math.inf))
    targets = tuple(
        Target(view(each, False), side, *map(constant, (each.shape[1], each.shape[3], empty)))
        for each, side, empty in wanted
        if each is not None
    )
    programs = min(cdiv(call.query.shape[2] + call.key.shape[2], 1024), call.gpu.sms)
    sequences = encode_size(call.sequences)
    if targets:
        launch(attention_gaps, (programs,), call.query.device, (queries, keys), targets, sequences)


@triton.jit
def attention_gaps(sides: tl.tuple, targets: tl.tuple, encoded_sequences: tl.tensor) -> None:
    """Each program reads all the offsets, and takes a share of the rows."""
    sequences = decode_size(encoded_sequences)
    invalid, first_long, end_long = 0 * sequences, sequences, 0 * sequences
    for first in range(0, sequences + 1, OFFSETS):
        numbers = first + tl.arange(0, OFFSETS)
        for index in tl.static_range(2):
            start = tl.load(sides[index].offsets + tl.minimum(numbers, sequences))
            end = tl.load(sides[index].offsets + tl.minimum(numbers + 1, sequences))
            is_invalid = (start < 0) | (end < start) | (end > decode_size(sides[index].rows))
            is_long = end - start > decode_size(sides[index].longest)
            invalid |= tl.max(is_invalid.to(tl.int32))
            first_long = tl.min(tl.where(is_long, tl.minimum(numbers, first_long), first_long))
            end_long = tl.max(tl.where(is_long, tl.maximum(numbers + 1, end_long), end_long))

    for index in tl.static_range(len(targets)):
        target = targets[index]
        offsets, rows = target.side.offsets, decode_size(target.side.rows)
        if invalid:
            _fill(target, 0 * rows, rows, float("nan"))
        else:
            _fill(target, 0 * rows, tl.load(offsets), target.EMPTY)
            for number in range(first_long, end_long):
                if _is_long(sides[0], number) | _is_long(sides[1], number):
                    extent = tl.load(offsets + number), tl.load(offsets + number + 1)
                    _fill(target, extent[0], extent[1], float("nan"))
            _fill(target, tl.load(offsets + sequences), rows, target.EMPTY)


@triton.jit
def _is_long(side: Side, number: tl.tensor) -> tl.tensor:
    length = tl.load(side.offsets + number + 1) - tl.load(side.offsets + number)
    return length > decode_size(side.longest)


@triton.jit
def _fill(target: Target, start: tl.tensor, end: tl.tensor, VALUE: tl.constexpr) -> None:
    start, end = start.to(tl.int32), end.to(tl.int32)
    for first in range(start + tl.program_id(0) * ROWS, end, tl.num_programs(0) * ROWS):
        rows = first + tl.arange(0, ROWS)
        for head in range(target.HEADS):
            for first_column in range(0, target.WIDTH, COLUMNS):
                columns = first_column + tl.arange(0, COLUMNS)
                starts = locate(target.tensor, 0, head, rows)
                pointers = starts[:, None] + across(target.tensor, columns)[None, :]
                inside = (rows < end)[:, None] & (columns < target.WIDTH)[None, :]
                tl.store(pointers, tl.full(pointers.shape, VALUE, tl.float32), inside)
