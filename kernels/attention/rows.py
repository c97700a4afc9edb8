"""Which sequence, queries and keys a tile holds, and how their rows are read and written."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fastattn.kernels.attention.call import Problem
from fastattn.kernels.common.dot import correct_tf32_bias
from fastattn.kernels.common.views import View, across, decode_size, locate, stride

REDUCTION_STEP = tl.constexpr(64)  # columns of a wide head in each matmul


class Sequence(NamedTuple):
    number: Any
    batch: Any  # its place on the tensors' batch axis
    first_query: Any  # and along their rows
    first_key: Any
    queries: Any
    keys: Any  # those that can be attended
    stored_keys: Any  # including the unfilled end of a cache
    diagonal: Any


class Rows(NamedTuple):
    """The queries or the keys of one tile."""

    batch: Any
    head: Any  # a vector when grouped heads share a tile
    start: Any  # the tensor's row from which `steps` count
    steps: Any  # the same for every tile, so that a loop computes their offsets once
    position: Any  # within the sequence
    valid: Any
    addend: Any  # of keys under a float padding mask


@triton.jit
def open_sequence(problem: Problem, number: tl.tensor) -> Sequence:
    batch, first_query, first_key = number, 0, 0
    queries, stored_keys = decode_size(problem.queries), decode_size(problem.keys)
    if problem.query_offsets is not None:
        batch = 0
        first_query, queries = _extent(problem.query_offsets + number, problem.query_rows, queries)
        first_key, stored_keys = _extent(
            problem.key_offsets + number, problem.key_rows, stored_keys
        )
    keys = stored_keys
    if problem.cache_lengths is not None:
        keys = clamp(tl.load(problem.cache_lengths + number), 0, stored_keys).to(tl.int32)
    diagonal = keys - queries if problem.diagonal is None else problem.diagonal
    return Sequence(number, batch, first_query, first_key, queries, keys, stored_keys, diagonal)


@triton.jit
def _extent(offsets: tl.tensor, encoded_rows: tl.tensor, longest: tl.tensor) -> tuple:
    """A packed sequence's start and length. Both are clamped, and gaps.py shows if they were."""
    rows = decode_size(encoded_rows)
    start = clamp(tl.load(offsets), 0, rows).to(tl.int32)
    end = clamp(tl.load(offsets + 1), start, rows).to(tl.int32)
    return start, tl.minimum(end - start, longest)


@triton.jit
def clamp(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(x, low), high)


@triton.jit
def query_rows(
    problem: Problem, sequence: Sequence, head: tl.tensor, tile: tl.tensor, EDGE: tl.constexpr
) -> Rows:
    """A tile of one head's queries. Only an EDGE tile can overhang the sequence."""
    first, steps = tile * problem.QUERIES, tl.arange(0, problem.QUERIES)
    position = first + steps
    valid = position < sequence.queries if EDGE else tl.full(steps.shape, True, tl.int1)
    return Rows(sequence.batch, head, sequence.first_query + first, steps, position, valid, 0.0)


@triton.jit
def grouped_query_rows(
    problem: Problem, sequence: Sequence, key_head: tl.tensor, tile: tl.tensor
) -> Rows:
    """A tile of the queries of all the heads that share `key_head`, ordered by position."""
    index = tile * problem.QUERIES + tl.arange(0, problem.QUERIES)
    position = index // problem.GROUP
    head = key_head * problem.GROUP + (index - position * problem.GROUP)
    valid = position < sequence.queries
    return Rows(sequence.batch, head, sequence.first_query, position, position, valid, 0.0)


@triton.jit
def key_rows(
    problem: Problem, sequence: Sequence, head: tl.tensor, tile: tl.tensor, EDGE: tl.constexpr
) -> Rows:
    """A tile of keys. In an EDGE tile padding is not valid, so whatever it holds is never read."""
    first, steps = tile * problem.KEYS, tl.arange(0, problem.KEYS)
    position = first + steps
    if EDGE:
        valid, addend = read_padding(problem, sequence, position)
        if problem.padding is not None:
            # A reduction hides the mask's byte load from Triton, which would otherwise lay out
            # every matmul that it reaches for 8-bit operands, at the cost of shuffles.
            valid = tl.max(valid.to(tl.int32)[:, None], 1) != 0
    else:
        valid, addend = tl.full(steps.shape, True, tl.int1), 0.0
    return Rows(sequence.batch, head, sequence.first_key + first, steps, position, valid, addend)


@triton.jit
def read_padding(problem: Problem, sequence: Sequence, position: tl.tensor) -> tuple:
    """Whether these keys exist and are not padding, and what a float mask adds to their scores."""
    valid = position < sequence.keys
    addend = tl.zeros(position.shape, tl.float32)
    if problem.padding is not None:
        row = locate(problem.padding, 0, 0, sequence.batch)
        mask = tl.load(row + across(problem.padding, position), valid, other=0)
        if mask.dtype.is_floating():
            addend = mask.to(tl.float32)
            valid &= addend != -float("inf")
        else:
            valid &= mask == 0
    return valid, addend


@triton.jit
def with_validity(rows: Rows, valid: tl.tensor) -> Rows:
    return Rows(rows.batch, rows.head, rows.start, rows.steps, rows.position, valid, rows.addend)


@triton.jit
def row_pointers(view: View, rows: Rows) -> tl.tensor:
    return locate(view, rows.batch, rows.head, rows.start) + rows.steps * stride(view, view.row)


@triton.jit
def scalar_pointers(view: View, rows: Rows, WIDTH: tl.constexpr) -> tl.tensor:
    """Into our own buffer of WIDTH numbers a row. A constant stride saves a register a row."""
    return locate(view, rows.batch, rows.head, rows.start) + rows.steps * WIDTH


@triton.jit
def _address(view: View, rows: Rows, columns: tl.tensor, DIM: tl.constexpr) -> tuple:
    """Pointers and their mask. DIM is None where the columns can't overhang the row."""
    pointers = row_pointers(view, rows)[:, None] + across(view, columns)[None, :]
    inside = rows.valid[:, None]
    if DIM is not None:
        inside &= (columns < DIM)[None, :]
    return pointers, inside


@triton.jit
def _own_block(problem: Problem, view: View, rows: Rows, VALUES: tl.constexpr) -> tuple:
    """The address of this program's columns: the whole head, unless it is wide."""
    DIM: tl.constexpr = problem.VALUE_DIM if VALUES else problem.DIM
    BLOCK: tl.constexpr = problem.VALUE_BLOCK if VALUES else problem.BLOCK
    columns = tl.arange(0, BLOCK)
    if problem.WIDE:
        columns += tl.program_id(1) * BLOCK
    return _address(view, rows, columns, DIM if problem.WIDE or DIM != BLOCK else None)


@triton.jit
def load_block(problem: Problem, view: View, rows: Rows, VALUES: tl.constexpr = False) -> tl.tensor:
    """Rows of a tensor as wide as the keys, or with VALUES as wide as the values."""
    pointers, inside = _own_block(problem, view, rows, VALUES)
    return tl.load(pointers, inside, other=0.0)


@triton.jit
def store_block(
    problem: Problem, view: View, rows: Rows, block: tl.tensor, VALUES: tl.constexpr = False
) -> None:
    pointers, inside = _own_block(problem, view, rows, VALUES)
    tl.store(pointers, block.to(pointers.dtype.element_ty), inside)


@triton.jit
def store_column_sums(
    partials: tl.tensor, slot: tl.tensor, heads: tl.tensor, head: tl.tensor, block: tl.tensor,
    DIM: tl.constexpr,
) -> None:  # fmt: skip
    """A block's share of its projection's bias gradient. `partials` is (slots, heads, DIM)."""
    if partials is not None:
        columns = tl.arange(0, block.shape[1])
        own = partials + (slot.to(tl.int64) * heads + head) * DIM
        tl.store(own + columns, tl.sum(block, 0), columns < DIM)


@triton.jit
def load_step(view: View, rows: Rows, first: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    """One step of a sum over all the columns of a wide head."""
    pointers, inside = _address(view, rows, first + tl.arange(0, REDUCTION_STEP), DIM)
    return tl.load(pointers, inside, other=0.0)


@triton.jit
def inner_products(problem: Problem, a: tl.tuple, b: tl.tuple, DIM: tl.constexpr) -> tl.tensor:
    """Every row of `a` times every row of `b`. Each is (its loaded block, its view, its rows)."""
    if problem.WIDE:  # the blocks hold only part of each row
        products = tl.zeros((a[0].shape[0], b[0].shape[0]), tl.float32)
        for first in range(0, DIM, REDUCTION_STEP):
            left, right = load_step(a[1], a[2], first, DIM), load_step(b[1], b[2], first, DIM)
            products = tl.dot(left, tl.trans(right), products, input_precision=problem.PRECISION)
    else:
        products = tl.dot(a[0], tl.trans(b[0]), input_precision=problem.PRECISION)
    return correct_tf32_bias(products, a[0].dtype, problem.PRECISION)
