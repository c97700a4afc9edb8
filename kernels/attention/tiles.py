"""Tile sizes, from a static table by GPU. Nothing is tuned at run time.

In half precision no matmul loop spills, with dropout and padding on, and at head dims up to 128 two
programs fit on an SM of sm_80 to sm_90, so that one's softmax overlaps the other's matmuls. The
float32 tiles promise neither. The table has not been timed.
"""

from dataclasses import dataclass
from typing import Literal

from fastattn.kernels.common.device import tile_for

Kernel = Literal["forward", "grad_query", "grad_key_value", "grad_short", "scores"]
Row = tuple[int, int, int, int]


@dataclass(frozen=True)
class Tiles:
    queries: int
    keys: int
    warps: int
    stages: int


# (queries, keys, warps, stages) in half precision, at head dims up to 64, 128 and 256.
_HALF: dict[Kernel, dict[int, tuple[Row, Row, Row]]] = {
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
}
# float32 tiles take twice the room, and without TF32 their matmuls are unrolled.
_FLOAT32: tuple[Row, Row, Row] = ((32, 32, 4, 2), (32, 32, 8, 1), (16, 32, 8, 1))


def choose(
    kernel: Kernel, family: int, width: int, itemsize: int, queries: int, keys: int, dense: bool
) -> Tiles:
    """The tiles for heads `width` wide. `dense` says that a mask or a bias is read with each."""
    column = (width > 64) + (width > 128)
    rows, columns, warps, stages = (_FLOAT32 if itemsize == 4 else _HALF[kernel][family])[column]
    if dense and kernel != "grad_short":
        # The mask's tiles are pipelined too, and in float32 outweigh those of keys and values.
        stages = min(stages, 2)
        if kernel == "grad_key_value":
            # Before sm_90, 32 float16 queries spill once padding and dropout join the mask.
            rows = min(rows, 16 if family < 90 and width <= 64 and itemsize == 2 else 32)
        elif family != 90 or width > 64:
            columns = min(columns, 32)
    # A short sentence would leave most of a tile empty.
    short_rows, short_columns = tile_for(queries, 32, rows), tile_for(keys, 32, columns)
    if kernel != "grad_short" and width <= 128 and short_rows * short_columns < rows * columns:
        owned = short_columns if kernel == "grad_key_value" else short_rows
        warps = min(warps, max(owned // 16, 4 if width > 64 or itemsize == 4 else 2))
    return Tiles(short_rows, short_columns, warps, stages)


def for_decoding(width: int, itemsize: int, rows: int) -> Tiles:
    """The tiles for `rows` queries of grouped heads against many keys. Memory sets the pace."""
    row_bytes = width * itemsize
    return Tiles(
        queries=16 if rows <= 16 or row_bytes > 256 else 32,
        keys=64 if row_bytes <= 256 and itemsize == 2 else 32,
        warps=4,
        stages=2 if row_bytes <= 256 else 1,
    )
