"""Tile sizes, from a static table by GPU, or from what `fastattn tune` has measured.

In half precision no matmul loop spills, with dropout and padding on, and at head dims up to 128 two
programs fit on an SM of sm_80 to sm_90, so that one's softmax overlaps the other's matmuls. The
float32 tiles promise neither. The table has not been timed.

Each tile is one more kernel to compile, so lengths choose among two: the table's, and a small one.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch

from fastattn import tuning

Kernel = Literal["forward", "grad_query", "grad_key_value", "grad_short", "scores", "packed"]
Row = tuple[int, int, int, int]

WIDTHS = 64, 128, 256
SHORT = 32  # the tile of a batch in which nothing is longer


@dataclass(frozen=True)
class Tiles:
    queries: int
    keys: int
    warps: int
    stages: int


class Shape(NamedTuple):
    """What a call's tiles depend on."""

    family: int
    width: int  # of a program's share of a head
    itemsize: int
    queries: int
    keys: int
    dense: bool = False  # whether a mask or a bias is read with each tile
    drops: bool = False
    device: torch.device = torch.device("cpu")

    @property
    def is_short(self) -> bool:
        return self.queries <= SHORT and self.keys <= SHORT


# (queries, keys, warps, stages) in half precision, at head dims up to 64, 128 and 256.
_HALF: dict[str, dict[int, tuple[Row, Row, Row]]] = {
    "forward": {
        80: ((64, 64, 4, 3), (64, 32, 4, 3), (32, 32, 4, 2)),
        86: ((64, 64, 4, 3), (64, 32, 4, 2), (32, 32, 4, 1)),
        90: ((64, 64, 4, 3), (64, 64, 4, 3), (128, 32, 8, 2)),
        100: ((128, 64, 8, 3), (128, 64, 8, 3), (64, 32, 8, 2)),
    },
    "grad_query": {
        80: ((64, 32, 4, 3), (64, 32, 4, 2), (32, 32, 8, 1)),
        86: ((64, 32, 4, 3), (32, 32, 4, 2), (32, 32, 8, 1)),
        90: ((64, 64, 4, 3), (64, 32, 4, 3), (32, 32, 8, 2)),
        100: ((128, 64, 8, 3), (128, 64, 8, 2), (64, 32, 8, 1)),
    },
    "grad_key_value": {
        80: ((32, 64, 4, 3), (32, 32, 4, 2), (32, 32, 8, 1)),
        86: ((32, 64, 4, 3), (32, 32, 4, 2), (32, 32, 8, 1)),
        90: ((64, 64, 4, 3), (16, 64, 4, 3), (32, 32, 8, 2)),
        100: ((32, 128, 8, 3), (64, 128, 8, 2), (32, 32, 8, 1)),
    },
    # Dropout's mask takes registers of its own.
    "grad_key_value dropout": {
        80: ((32, 64, 4, 3), (32, 32, 4, 2), (32, 32, 8, 1)),
        86: ((32, 64, 4, 3), (32, 32, 4, 2), (32, 32, 8, 1)),
        90: ((32, 64, 4, 3), (16, 64, 4, 3), (32, 32, 8, 2)),
        100: ((32, 128, 8, 3), (64, 128, 8, 2), (32, 32, 8, 1)),
    },
    # The longest sequences that take a backward pass of one launch.
    "grad_short": {
        80: ((64, 64, 4, 1), (32, 32, 4, 1), (16, 32, 8, 1)),
        86: ((64, 64, 4, 1), (32, 32, 4, 1), (16, 32, 8, 1)),
        90: ((64, 64, 4, 1), (32, 32, 4, 1), (16, 32, 8, 1)),
        100: ((64, 64, 4, 1), (32, 32, 4, 1), (16, 32, 8, 1)),
    },
    # The kernels that write a tile of scores: weights, and the gradient of a bias.
    "scores": {
        80: ((64, 64, 4, 1), (32, 32, 4, 1), (32, 32, 4, 1)),
        86: ((64, 64, 4, 1), (32, 32, 4, 1), (32, 32, 4, 1)),
        90: ((64, 64, 4, 1), (32, 32, 4, 1), (32, 32, 4, 1)),
        100: ((64, 64, 4, 1), (32, 32, 4, 1), (32, 32, 4, 1)),
    },
    # Every kernel of packed sentences. Most have 10 to 20 tokens, and would not fill a larger tile.
    "packed": {
        80: ((16, 16, 1, 1), (16, 16, 2, 1), (16, 16, 4, 1)),
        86: ((16, 16, 1, 1), (16, 16, 2, 1), (16, 16, 4, 1)),
        90: ((16, 16, 1, 1), (16, 16, 2, 1), (16, 16, 4, 1)),
        100: ((16, 16, 1, 1), (16, 16, 2, 1), (16, 16, 4, 1)),
    },
}
_FLOAT32_PACKED: Row = (16, 16, 4, 1)
# float32 tiles take twice the room, and without TF32 their matmuls are unrolled.
_FLOAT32: tuple[Row, Row, Row] = ((32, 32, 4, 2), (32, 32, 8, 1), (16, 32, 8, 1))


def choose(kernel: Kernel, shape: Shape) -> Tiles:
    rows, columns, warps, stages = _row(kernel, shape)
    family, width, itemsize = shape[:3]
    if shape.dense and kernel not in ("grad_short", "packed"):
        # The mask's tiles are pipelined too, and in float32 outweigh those of keys and values.
        stages = min(stages, 2)
        if kernel == "grad_key_value":
            # Before sm_90, 32 float16 queries spill once padding and dropout join the mask.
            rows = min(rows, 16 if family < 90 and width <= 64 and itemsize == 2 else 32)
        elif family != 90 or width > 64:
            columns = min(columns, 32)
    if kernel in ("scores", "packed") or max(rows, columns) <= SHORT or not shape.is_short:
        return Tiles(rows, columns, warps, stages)
    if kernel != "grad_short" and width <= 128:
        warps = min(warps, 4 if width > 64 else 2)
    return Tiles(min(rows, SHORT), min(columns, SHORT), warps, stages)


def _row(kernel: Kernel, shape: Shape) -> Row:
    column = (shape.width > 64) + (shape.width > 128)
    if shape.itemsize == 4:
        return _FLOAT32_PACKED if kernel == "packed" else _FLOAT32[column]
    name = f"{kernel} dropout" if shape.drops and f"{kernel} dropout" in _HALF else kernel
    guess = _HALF[name][shape.family][column]
    return tuning.setting(shape.device, f"attention {name} d{WIDTHS[column]}", guess)


def for_decoding(width: int, itemsize: int, rows: int) -> Tiles:
    """The tiles for `rows` queries of grouped heads against many keys. Memory sets the pace."""
    row_bytes = width * itemsize
    return Tiles(
        queries=16 if rows <= 16 or row_bytes > 256 else 32,
        keys=64 if row_bytes <= 256 and itemsize == 2 else 32,
        warps=4,
        stages=2 if row_bytes <= 256 else 1,
    )
