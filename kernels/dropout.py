"""Dropout masks, made again from a seed wherever they are needed and never stored.

One Philox call yields 16 random bits for each of 8 columns. Its counter is (column group, row,
stream), so an element's fate depends on its position alone and not on how a kernel tiles the work.
The two masks below differ in which 8 columns share a call, and so are different masks: a forward
kernel and its backward must use the same one.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor


class Dropout(NamedTuple):
    """A kernel argument. Pass None in its place to compile dropout out."""

    seed: Any  # one int64 on the device
    threshold: Any  # an element is dropped when its 16 bits are below this
    scale: Any  # what the survivors are multiplied by


def dropout_argument(p: float, seed: Tensor | None) -> Dropout | None:
    if seed is None:
        return None
    # As a float, the threshold never becomes part of the kernel's compile key.
    return Dropout(seed, float(min(round(float(p) * 2**16), 2**16 - 1)), keep_scale(p))


def keep_scale(p: float) -> float:
    return 1 / (1 - float(p)) if p < 1 else 0.0


@triton.jit
def load_seed(dropout: Dropout) -> Dropout:
    """The argument with its seed read, as the masks take it. Call it once, outside any loop."""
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
        n_rounds=7,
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
def keep_for_product(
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
