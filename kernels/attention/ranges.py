"""Which tiles a program visits, and which of them need no mask.

A program owns a tile of queries and iterates over the keys, or the other way round. It has two
pipelined loops. The first walks the plain tiles, which need no padding mask and no comparison of
positions. The second walks the edge tiles, and masks them. Neither visits a dead tile, which means
a fully masked one.

Causality, windows and lengths give those tiles by arithmetic. Padding and dense masks are scanned
before the loops, into a bit for each tile, so that no loop needs a branch round its matmuls.

Past 64 tiles, neighbours share a bit and are skipped together.

ptxas serialises all of a kernel's matmuls on sm_90 (warning C7515) if it finds an accumulator set
between a matmul and its wait. A loop whose first tile comes from the scan leads to that, so a
test counts the waits. Triton 3.8 alone still serialises the gradients of keys and values, under
padding with a bias and no dropout.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fastattn.kernels.attention.call import Problem
from fastattn.kernels.attention.cells import CELL
from fastattn.kernels.attention.rows import Rows, Sequence, clamp, read_padding
from fastattn.kernels.common.views import across, decode_size, locate

SCAN_STEP = tl.constexpr(16)  # tiles looked at together


class Span(NamedTuple):
    """Tiles `first:last`, of which `plain_first:plain_last` are plain."""

    first: Any
    plain_first: Any
    plain_last: Any
    last: Any


class Walk(NamedTuple):
    """The `count` tiles of one loop, from `first` on."""

    first: Any
    count: Any
    gap_start: Any  # without a scan, it steps over `gap` tiles there
    gap: Any
    groups: Any  # with one, a bit for each group of `1 << shift` tiles that it has yet to visit
    shift: Any


class Walks(NamedTuple):
    plain: Any
    edges: Any
    live: Any  # both of those


@triton.jit
def _has_tiles_to_skip(problem: Problem) -> tl.tensor:
    """With one tile there is nothing to skip, and looking would only delay its loads."""
    queries, keys = decode_size(problem.queries), decode_size(problem.keys)
    return (queries > problem.QUERIES) | (keys > problem.KEYS)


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
def walks(
    problem: Problem, sequence: Sequence, span: Span, owned: Rows, head: tl.tensor,
    OWNS_KEYS: tl.constexpr,
) -> Walks:  # fmt: skip
    size, run = span.last - span.first, span.plain_last - span.plain_first
    if len(problem.cells) > 0 or (problem.SCAN_MASKS and not OWNS_KEYS):
        # Past 64 tiles, neighbours share a bit.
        shift = _log2(tl.maximum((size - 1) // 32, 1).to(tl.uint64))
        live = (size > 0).to(tl.uint64)
        masked = live
        if _has_tiles_to_skip(problem):
            live, masked = _scanned_groups(problem, sequence, span, shift, owned, head, OWNS_KEYS)
        masked &= live
        plain, edges = _over(span, live ^ masked, shift), _over(span, masked, shift)
        found = Walks(plain, edges, _over(span, live, shift))
    else:
        no_bits = tl.zeros((), tl.int1)
        plain = Walk(span.plain_first, run, 0, 0, no_bits, 0)
        edges = Walk(span.first, size - run, span.plain_first, run, no_bits, 0)
        found = Walks(plain, edges, Walk(span.first, size, 0, 0, no_bits, 0))
    return found


@triton.jit
def advance(walk: Walk, index: tl.tensor) -> tuple:
    """The tile of this step, and the walk for the next."""
    if walk.groups.dtype == tl.uint64:
        rest, last_member = walk.groups & (walk.groups - 1), (1 << walk.shift) - 1
        tile = walk.first + (_log2(walk.groups ^ rest) << walk.shift) + (index & last_member)
        groups = tl.where(index & last_member == last_member, rest, walk.groups)
        walk = Walk(walk.first, walk.count, walk.gap_start, walk.gap, groups, walk.shift)
    else:
        tile = walk.first + index
        tile = tl.where(tile < walk.gap_start, tile, tile + walk.gap)
    return tile, walk


@triton.jit
def _scanned_groups(
    problem: Problem, sequence: Sequence, span: Span, shift: tl.tensor, owned: Rows,
    head: tl.tensor, OWNS_KEYS: tl.constexpr,
) -> tuple:  # fmt: skip
    """The bits of the groups in which some tile is alive, and in which some tile isn't plain."""
    alive, masked = tl.zeros((SCAN_STEP,), tl.uint64), tl.zeros((SCAN_STEP,), tl.uint64)
    for start in range(span.first, span.last, SCAN_STEP):
        tiles = start + tl.arange(0, SCAN_STEP)
        live, plain = _scan(problem, sequence, tiles, owned, head, OWNS_KEYS)
        plain &= (span.plain_first <= tiles) & (tiles < span.plain_last)
        bits = (tiles < span.last).to(tl.uint64) << ((tiles - span.first) >> shift & 63)
        alive, masked = alive | tl.where(live, bits, 0), masked | tl.where(plain, 0, bits)
    return tl.reduce_or(alive, 0), tl.reduce_or(masked, 0)


@triton.jit
def _over(span: Span, groups: tl.tensor, shift: tl.tensor) -> Walk:
    """A walk over these groups. The span's last may be short."""
    size = span.last - span.first
    has_last = (groups >> ((size - 1) >> shift & 63)).to(tl.int32) & 1
    count = (_count_bits(groups) << shift) - has_last * (-size & ((1 << shift) - 1))
    return Walk(span.first, count, 0, 0, groups, shift)


@triton.jit
def _log2(number: tl.tensor) -> tl.tensor:
    """Rounded down, of a power of 2 or of anything below 2^24. It is a float's exponent."""
    return (number.to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127


@triton.jit
def _count_bits(bits: tl.tensor) -> tl.tensor:
    """Those of each pair, each four and each byte, whose sum a multiplication leaves on top."""
    bits -= bits >> 1 & 0x5555555555555555
    bits = (bits & 0x3333333333333333) + (bits >> 2 & 0x3333333333333333)
    bits = (bits + (bits >> 4)) & 0x0F0F0F0F0F0F0F0F
    return (bits * 0x0101010101010101 >> 56).to(tl.int32)


@triton.jit
def _scan(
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
    is_live = (span.first <= key_tile) & (key_tile < span.last)
    if problem.SCAN_MASKS:
        if _has_tiles_to_skip(problem):
            tiles = key_tile + tl.arange(0, 1)
            live = _scan(problem, sequence, tiles, queries, queries.head, OWNS_KEYS=False)[0]
            is_live &= tl.max(live.to(tl.int32)) > 0
    return is_live
