"""Which tiles a program visits, and which of them need no mask.

A program owns a tile of queries and iterates over the keys, or the other way round. It has two
loops. The first is pipelined, over one run of plain tiles, which need no padding mask and no
comparison of positions. The second masks the edge tiles on either side, and skips any that is dead,
which means fully masked.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fastattn.kernels.attention.call import Problem
from fastattn.kernels.attention.cells import CELL
from fastattn.kernels.attention.rows import Rows, Sequence, clamp, read_padding
from fastattn.kernels.common.views import across, decode_size, locate

SURVEY_STEP = tl.constexpr(16)  # tiles looked at together


class Span(NamedTuple):
    """Tiles `first:last`, of which `plain_first:plain_last` are plain."""

    first: Any
    plain_first: Any
    plain_last: Any
    last: Any


@triton.jit
def edge_count(span: Span) -> tl.tensor:
    return (span.last - span.first) - (span.plain_last - span.plain_first)


@triton.jit
def edge_tile(span: Span, index: tl.tensor) -> tl.tensor:
    tile = span.first + index
    return tl.where(tile < span.plain_first, tile, tile + (span.plain_last - span.plain_first))


@triton.jit
def ordered(
    first: tl.tensor, plain_first: tl.tensor, plain_last: tl.tensor, last: tl.tensor
) -> Span:
    last = tl.maximum(first, last)
    plain_first = clamp(plain_first, first, last)
    return Span(first, plain_first, clamp(plain_last, plain_first, last), last)


@triton.jit
def key_span(problem: Problem, sequence: Sequence, first: tl.tensor, end: tl.tensor) -> Span:
    """The key tiles that queries `first:end` can see, by causality, the window and the lengths."""
    low = first + sequence.diagonal
    high = tl.minimum(end, sequence.queries) - 1 + sequence.diagonal
    return _band(low, high, problem.left, problem.right, sequence.keys, problem.KEYS)


@triton.jit
def query_span(problem: Problem, sequence: Sequence, first: tl.tensor, end: tl.tensor) -> Span:
    """The query tiles that can see keys `first:end`, by causality, the window and the lengths."""
    low = first - sequence.diagonal
    high = tl.minimum(end, sequence.keys) - 1 - sequence.diagonal
    return _band(low, high, problem.right, problem.left, sequence.queries, problem.QUERIES)


@triton.jit
def _band(
    low: tl.tensor,
    high: tl.tensor,
    before: tl.tensor,
    after: tl.tensor,
    size: tl.tensor,
    TILE: tl.constexpr,
) -> Span:
    """The tiles that a window of (`before`, `after`) reaches from diagonals `low` to `high`."""
    some_first, all_first, all_end, some_end = 0, 0, size, size
    # Clamp before dividing: division truncates negative numbers upward.
    if before is not None:
        some_first, all_first = clamp(low - before, 0, size), clamp(high - before, 0, size)
    if after is not None:
        all_end, some_end = clamp(low + after + 1, 0, size), clamp(high + after + 1, 0, size)
    last = tl.where((low <= high) & (some_first < some_end), tl.cdiv(some_end, TILE), 0)
    return ordered(some_first // TILE, tl.cdiv(all_first, TILE), all_end // TILE, last)


@triton.jit
def share(span: Span, part: tl.tensor, parts: tl.tensor) -> Span:
    """One of `parts` even shares of the span."""
    size = tl.cdiv(span.last - span.first, parts)
    first = span.first + part * size
    return ordered(first, span.plain_first, span.plain_last, tl.minimum(first + size, span.last))


@triton.jit
def for_padding(problem: Problem, span: Span, keys: Rows) -> Span:
    """The span for `keys`: empty if all are padding, and all edge tiles if a float mask adds."""
    if problem.padding is not None:
        alive = tl.max(keys.valid.to(tl.int32)) > 0
        adds = tl.max((keys.valid & (keys.addend != 0)).to(tl.int32)) > 0
        plain_last, last = tl.where(adds, 0, span.plain_last), tl.where(alive, span.last, 0)
        span = ordered(span.first, span.plain_first, plain_last, last)
    return span


@triton.jit
def surveyed(
    problem: Problem, sequence: Sequence, span: Span, owned: Rows, head: tl.tensor,
    OWNS_KEYS: tl.constexpr,
) -> Span:  # fmt: skip
    """The span without the dead tiles at its ends, and with the first run that is really plain."""
    if len(problem.cells) > 0 or (problem.SURVEY and not OWNS_KEYS):
        first, plain_first, plain_last, last = span.last, span.last, span.last, span.first
        for start in range(span.first, span.last, SURVEY_STEP):
            tiles = start + tl.arange(0, SURVEY_STEP)
            live, plain = _survey(problem, sequence, tiles, owned, head, OWNS_KEYS)
            live &= tiles < span.last
            plain &= live & (span.plain_first <= tiles) & (tiles < span.plain_last)
            first = _earliest(tiles, live, first)
            plain_first = _earliest(tiles, plain, plain_first)
            plain_last = _earliest(tiles, (tiles > plain_first) & ~plain, plain_last)
            last = tl.max(tl.where(live, tiles + 1, last))
        span = ordered(first, plain_first, plain_last, last)
    elif problem.padding is not None and not OWNS_KEYS:
        span = Span(span.first, 0, 0, span.last)
    return span


@triton.jit
def _earliest(tiles: tl.tensor, chosen: tl.tensor, so_far: tl.tensor) -> tl.tensor:
    return tl.min(tl.where(chosen, tl.minimum(tiles, so_far), so_far))


@triton.jit
def is_live(
    problem: Problem, sequence: Sequence, tile: tl.tensor, owned: Rows, head: tl.tensor,
    OWNS_KEYS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Whether the masks let anything in the tile through. Without masks, a constant."""
    live = True
    if len(problem.cells) > 0 or (problem.SURVEY and not OWNS_KEYS):
        tiles = tile + tl.arange(0, 1)
        live = tl.max(_survey(problem, sequence, tiles, owned, head, OWNS_KEYS)[0].to(tl.int32)) > 0
    return live


@triton.jit
def _survey(
    problem: Problem, sequence: Sequence, tiles: tl.tensor, owned: Rows, head: tl.tensor,
    OWNS_KEYS: tl.constexpr,
) -> tuple:  # fmt: skip
    """For each tile, whether the masks leave it alive, and whether it is free of padding."""
    live = tl.full(tiles.shape, True, tl.int1)
    plain = live
    if problem.padding is not None and not OWNS_KEYS:
        keys = tiles[:, None] * problem.KEYS + tl.arange(0, problem.KEYS)[None, :]
        valid, addend = read_padding(problem, sequence, keys)
        live = tl.max(valid.to(tl.int32), 1) > 0
        plain = tl.min((valid & (addend == 0)).to(tl.int32), 1) > 0

    # Cells are laid out as (tile, its cells along the loop's axis, the owned tile's cells).
    TILE: tl.constexpr = problem.QUERIES if OWNS_KEYS else problem.KEYS
    for index in tl.static_range(len(problem.cells)):
        walked = (tiles[:, None] * (TILE // CELL) + tl.arange(0, TILE // CELL)[None, :])[:, :, None]
        if len(head.shape) == 0:
            own = owned.start // CELL + tl.arange(0, owned.steps.shape[0] // CELL)[None, None, :]
            heads = head
        else:
            own, heads = (owned.position // CELL)[None, None, :], head[None, None, :]
        row, column = (walked, own) if OWNS_KEYS else (own, walked)
        inside = (row * CELL < decode_size(problem.queries)) & (
            column * CELL < decode_size(problem.keys)
        )
        pointers = locate(problem.cells[index], sequence.batch, heads, row)
        cells = tl.load(pointers + across(problem.cells[index], column), inside, other=0)
        live &= tl.max(tl.max(cells.to(tl.int32), 2), 1) > 0
    return live, plain


@triton.jit
def sees(problem: Problem, sequence: Sequence, queries: Rows, key_tile: tl.tensor) -> tl.tensor:
    """For a program that owns one tile of the scores: whether anything in it is visible."""
    first = queries.start - sequence.first_query
    span = key_span(problem, sequence, first, first + problem.QUERIES)
    in_span = (span.first <= key_tile) & (key_tile < span.last)
    return in_span & is_live(problem, sequence, key_tile, queries, queries.head, OWNS_KEYS=False)
