"""Which tile of which head each program owns.

Ordinarily every sequence gets as many programs as the longest needs, and the spare ones return at
once. Where packed sequences are mostly far shorter than that, the programs are laid along the
tokens instead, and each searches the offsets for its sequence.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fastattn.kernels.attention.call import Call, Problem
from fastattn.kernels.attention.rows import clamp
from fastattn.kernels.common.device import cdiv
from fastattn.kernels.common.views import decode_size, encode_size

# A search is a chain of dependent loads, so it is used only if it shrinks the grid by this factor.
SEARCH_GAIN = 8


class Owned(NamedTuple):
    number: Any  # of the sequence
    head: Any
    tile: Any
    slot: Any  # its place among the programs of that head


def programs_per_head(call: Call, rows: int, longest: int, tile: int) -> tuple[int, int | None]:
    """The programs for sequences of up to `longest` among `rows`, and the `searched` argument."""
    by_sequence, by_token = call.sequences * cdiv(longest, tile), rows // tile + call.sequences
    is_uneven = call.packed and not (call.decoding or call.has_sentences)
    if is_uneven and by_sequence > SEARCH_GAIN * by_token:
        return by_token, encode_size(call.sequences)
    return by_sequence, None


@triton.jit
def owned_queries(problem: Problem, searched: tl.tensor | None, SHARING: tl.constexpr) -> Owned:
    """SHARING heads count as one. Under a causal mask the last tiles have the most keys, so they
    start first."""
    tile_count = tl.cdiv(decode_size(problem.queries) * SHARING, problem.QUERIES)
    heads = problem.heads // SHARING
    if searched is None:
        tile, rest = tile_count - 1 - tl.program_id(0) % tile_count, tl.program_id(0) // tile_count
        owned = Owned(rest // heads, rest % heads, tile, rest // heads * tile_count + tile)
    else:
        packing = problem.query_offsets, decode_size(problem.query_rows), decode_size(searched)
        program = tl.num_programs(0) - 1 - tl.program_id(0)
        owned = _search(packing, program, tile_count, problem.QUERIES)
    return owned


@triton.jit
def owned_keys(problem: Problem, searched: tl.tensor | None) -> Owned:
    tile_count, heads = (
        tl.cdiv(decode_size(problem.keys), problem.KEYS),
        problem.heads // problem.GROUP,
    )
    if searched is None:
        tile, rest = tl.program_id(0) % tile_count, tl.program_id(0) // tile_count
        owned = Owned(rest // heads, rest % heads, tile, rest // heads * tile_count + tile)
    else:
        packing = problem.key_offsets, decode_size(problem.key_rows), decode_size(searched)
        owned = _search(packing, tl.program_id(0), tile_count, problem.KEYS)
    return owned


@triton.jit
def _search(
    packing: tl.tuple, program: tl.tensor, tile_count: tl.tensor, TILE: tl.constexpr
) -> Owned:
    """Sequence `n` has the slots from `offsets[n] // TILE + n` on, which cover all of its tiles."""
    offsets, rows, sequences = packing
    slots = rows // TILE + sequences
    slot, low, high = program % slots, 0 * sequences, sequences
    while high - low > 1:
        middle = (low + high) // 2
        reached = _first_slot(offsets, rows, middle, TILE) <= slot
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle)
    tile = slot - _first_slot(offsets, rows, low, TILE)
    # A slot before the first sequence gets a tile past its end, and so nothing to do.
    return Owned(low, program // slots, tl.where(tile < 0, tile_count, tile), slot)


@triton.jit
def _first_slot(
    offsets: tl.tensor, rows: tl.tensor, number: tl.tensor, TILE: tl.constexpr
) -> tl.tensor:
    return clamp(tl.load(offsets + number), 0, rows).to(tl.int32) // TILE + number
