"""Dropout masks, regenerated from a seed wherever they are needed and never stored.

Each element gets 16 random bits from Philox. The counter is made of its position, so the mask
doesn't depend on how a kernel tiles the work. The masks below differ in which elements share
a Philox call, and so are different masks: a forward kernel and its backward must use the same one.

Only `keep_for_scores` may feed a `tl.dot`. The others use `tl.join`, and a join together with a
byte load makes Triton count half the terms of a 16-deep dot twice (triton#10645, triton#11691).
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fastattn.plans.floats import formula

# Of Philox 2x32 (Salmon et al., 2011).
MULTIPLIER = tl.constexpr(0xD256D193)
KEY_STEP = tl.constexpr(0x9E3779B9)
ROUNDS = tl.constexpr(7)

# Of a rate. As a float, the threshold never becomes part of the kernel's compile key.
_threshold = formula("float(min(round({0} * 65536), 65535))")
keep_scale = formula("1 / (1 - {0}) if {0} < 1 else 0.0")


class Dropout(NamedTuple):
    """A kernel argument. Pass None in its place to compile dropout out."""

    seed: Any  # one int64 on the device
    threshold: Any  # an element is dropped when its 16 bits are below this
    scale: Any  # what the kept elements are multiplied by


def dropout_argument(p: float, seed: Tensor | None) -> Dropout | None:
    if seed is None:
        return None
    return Dropout(seed, _threshold(p), keep_scale(p))


@triton.jit
def load_seed(dropout: Dropout) -> Dropout:
    """The argument with its seed loaded, for the masks. Call it once, outside any loop."""
    return Dropout(tl.load(dropout.seed), tl.cast(dropout.threshold, tl.uint32), dropout.scale)


@triton.jit
def _draw(
    dropout: Dropout,
    stream: tl.tensor,
    rows: tl.tensor,
    first_column: tl.tensor,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """Keep-or-drop bits, shaped (rows, group, half of a word, word % 2, word // 2)."""
    zeros = tl.zeros((rows.shape[0], COLUMNS // 8), tl.uint32)
    groups = first_column // 8 + tl.arange(0, COLUMNS // 8)
    a, b, c, d = tl.philox(
        dropout.seed,
        zeros + groups.to(tl.uint32)[None, :],
        zeros + rows.to(tl.uint32)[:, None],
        zeros + tl.cast(stream, tl.uint32),
        zeros,
        n_rounds=ROUNDS,
    )
    # Comparing at the top of a word ignores the bits below, so its upper half needs no shift.
    a, b, c, d = tl.join(a << 16, a), tl.join(b << 16, b), tl.join(c << 16, c), tl.join(d << 16, d)
    return tl.join(tl.join(a, b), tl.join(c, d)) >= (dropout.threshold << 16)


@triton.jit
def keep_for_rows(
    dropout: Dropout,
    stream: tl.tensor,
    rows: tl.tensor,
    first_column: tl.tensor,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """The (rows, COLUMNS) mask of a tile loaded from memory, where a thread holds 8 neighbours.

    `first_column` and COLUMNS are multiples of 8. `stream` is a scalar or a column vector.
    """
    keep = _draw(dropout, stream, rows, first_column, COLUMNS)
    return tl.reshape(keep, (rows.shape[0], COLUMNS))


@triton.jit
def keep_for_matmul(
    dropout: Dropout,
    stream: tl.tensor,
    rows: tl.tensor,
    first_column: tl.tensor,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """The (rows, COLUMNS) mask of a `tl.dot` result.

    Of every 32 columns, a thread holds four pairs that lie 8 apart. Giving those one Philox call
    keeps the bits in that thread's registers. `first_column` and COLUMNS are multiples of 32.
    """
    keep = _draw(dropout, stream, rows, first_column, COLUMNS)
    keep = tl.reshape(keep, (rows.shape[0], COLUMNS // 32, 4, 2, 4))  # thread, half, word
    return tl.reshape(tl.permute(keep, (0, 1, 4, 2, 3)), (rows.shape[0], COLUMNS))


@triton.jit
def keep_for_sequences(dropout: Dropout, sequences: tl.tensor) -> tl.tensor:
    """Stochastic depth's draw for each sequence. It is stream 1, so a mask of stream 0 may share
    its seed."""
    zeros = tl.zeros(sequences.shape, tl.uint32)
    word, _, _, _ = tl.philox(
        dropout.seed, zeros, sequences.to(tl.uint32), zeros + 1, zeros, n_rounds=ROUNDS
    )
    return word >= (dropout.threshold << 16)


@triton.jit
def paired(positions: tl.tensor, first: tl.tensor) -> tuple:
    """A side of `keep_for_scores`: the lower of each position's pair, and whether it is the upper.

    Positions count up from `first`, a multiple of 16, and pair up 8 apart. Both of a pair get the
    same value in the IR, so the compiler is sure to merge their Philox calls.
    """
    SIZE: tl.constexpr = positions.shape[0]
    lower = 16 * tl.arange(0, SIZE // 16)[:, None, None] + tl.arange(0, 8)[None, None, :]
    lower = tl.reshape(tl.broadcast_to(lower, (SIZE // 16, 2, 8)), (SIZE,)) + first
    return lower, tl.arange(0, SIZE) & 8 != 0


@triton.jit
def keep_for_scores(
    dropout: Dropout, stream: tl.tensor, queries: tl.tuple, keys: tl.tuple
) -> tl.tensor:
    """The mask of a tile of attention's weights. Its sides are `paired`, and broadcast together.

    A thread holds the block {q, q + 8} x {k, k + 8} of a matmul's result whichever way round it is
    computed, so those four share one Philox 2x32 call. The code is elementwise and asks for the
    call four times. The compiler merges them, and no bit ever moves between threads.
    """
    # Philox 2x32 has a key of 32 bits. The rest of what seed and stream say offsets the counter.
    philox_key, left, right, _ = tl.randint4x(dropout.seed, stream, ROUNDS)
    left, right = left + queries[0].to(tl.uint32), right + keys[0].to(tl.uint32)
    for _ in tl.static_range(ROUNDS):
        wide = left.to(tl.uint64) * MULTIPLIER
        left, right = (wide >> 32).to(tl.uint32) ^ philox_key ^ right, wide.to(tl.uint32)
        philox_key += KEY_STEP
    word = tl.where(queries[1], left, right)
    return tl.where(keys[1], word, word << 16) >= (dropout.threshold << 16)
