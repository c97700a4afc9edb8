"""Each setting of `fastattn.tuning`: its default, its candidates, and the calls that time it."""

import re
from collections.abc import Iterator
from dataclasses import astuple, dataclass, replace
from typing import Any

import torch

from fastattn.bench.points import Point
from fastattn.bench.problem import Pass
from fastattn.functional import handovers
from fastattn.kernels import feed_forward
from fastattn.kernels.attention import tiles
from fastattn.kernels.common.device import Gpu, gpu

TOKENS, HEADS = 32_768, 4  # of a call of attention
DROPOUT = {"dropout_p": 0.1}
PADDED = {"padding": 0.5}
CASES_OF_WIDTH = {64: "40|64", 128: "128", 256: "256|1000"}  # the head dims of `fastattn check`
LENGTHS = 128, 256, 512, 2048  # at which attention may be handed over
DEPTHS = 512, 768, 1024, 2048, 4096  # and a feed-forward's matmuls

# The other side of each choice in attention's table, by head dim. The larger tiles fill an SM with
# one program, but read each key less often. Whichever is a GPU's default drops out.
RIVALS: dict[str, tuple[list[tiles.Row], ...]] = {
    "forward": (
        [(128, 64, 8, 3), (64, 64, 4, 3)],
        [(128, 64, 8, 3), (128, 32, 8, 3)],
        [(64, 32, 4, 2), (64, 32, 4, 1)],
    ),
    "grad_query": (
        [(128, 64, 8, 3), (64, 64, 4, 3)],
        [(128, 64, 8, 2), (128, 32, 8, 2)],
        [(64, 32, 8, 2)],
    ),
    "grad_key_value": (
        [(32, 64, 4, 3), (64, 64, 4, 3), (32, 128, 8, 3)],
        [(32, 128, 8, 2), (32, 64, 8, 2)],
        [(32, 64, 8, 2)],
    ),
    "grad_short": ([(32, 32, 2, 1)], [(32, 32, 8, 1), (64, 64, 8, 1)], [(32, 32, 8, 1)]),
    "scores": ([(32, 32, 4, 1)], [(64, 64, 8, 1)], [(64, 64, 8, 1)]),
    "packed": ([(32, 32, 2, 1), (32, 32, 1, 1)], [(32, 32, 4, 1)], [(32, 32, 8, 1)]),
}


@dataclass(frozen=True)
class Call(Point):
    """A point that a setting is timed on."""

    checked_batch: int = 2  # in the place of the first size, as the formula is slow and large
    stacked: bool = False  # attention's three inputs lie in one buffer, as in a layer
    tiny: bool = False

    def __str__(self) -> str:
        options = "".join(f", {name}={value}" for name, value in self.options.items())
        shape = tuple(self.sizes.values())
        return f"{self.operation} {self.which} {shape}{options}" + ", stacked" * self.stacked


@dataclass(frozen=True, eq=False)
class Tunable:
    name: str
    default: Any
    rivals: tuple[Any, ...]
    axes: tuple[tuple[Any, ...], ...]  # the values of each field of a tile, or a handover's own
    calls: tuple[Call, ...]
    cases: str | None = None  # a pattern for the cases of `fastattn check` that use the setting

    @property
    def is_handover(self) -> bool:
        return self.name.startswith("handover")

    def reaches(self, case: str) -> bool:
        return self.cases is not None and re.match(self.cases, case) is not None

    def near(self, value: Any) -> Iterator[Any]:
        """The tiles that are one step away in one field, or every value of a handover."""
        for field, axis in enumerate(self.axes):
            if self.is_handover:
                yield from axis
            elif value[field] in axis:
                place = axis.index(value[field])
                for other in (*axis[max(place - 1, 0) : place], *axis[place + 1 : place + 2]):
                    yield *value[:field], other, *value[field + 1 :]


def all_tunables(device: torch.device, tiny: bool) -> list[Tunable]:
    """What most models use comes first, and each handover after the tiles that it weighs."""
    target = gpu(device)
    common, *wider = ([*_attention(target.family, width)] for width in tiles.WIDTHS)
    tunables = [*common, *_feed_forward(target), *(t for each in wider for t in each), *_float32()]
    for place, each in enumerate(tunables):
        rivals = tuple(value for value in dict.fromkeys(each.rivals) if value != each.default)
        calls = tuple(map(_tiny, each.calls)) if tiny else each.calls
        tunables[place] = replace(each, rivals=rivals[: 1 if tiny else None], calls=calls)
    return tunables


def _attention(family: int, width: int) -> Iterator[Tunable]:
    def call(which: Pass, length: int, operation: str = "attention", /, **options: Any) -> Call:
        return Call.of(operation, (TOKENS // length, HEADS, length, width), which, **options)

    causal = {"causal": True}
    calls = {
        "forward": [
            call("forward", 1024, **causal),
            call("forward", 512, **PADDED, **DROPOUT),
            call("forward", 64, **PADDED, **DROPOUT),
        ],
        "grad_query": [
            call("backward", 1024, **causal),
            call("backward", 512, **PADDED, **DROPOUT),
        ],
        "grad_key_value": [
            call("backward", 1024, **causal),
            call("backward", 512, **PADDED),
            call("backward", 512, documents=2),  # the check's dense masks come with dropout
        ],
        "grad_key_value dropout": [call("backward", n, **PADDED, **DROPOUT) for n in (512, 128)],
        # A length that the tile doesn't hold takes two kernels, as it would in use.
        "grad_short": [call("backward", n, **PADDED, **DROPOUT) for n in (16, 32, 64)],
        "scores": [call("forward", 512, need_weights=True), call("backward", 512, bias=True)],
        "packed": [
            replace(call("training", n, "varlen_attention", **DROPOUT), checked_batch=16)
            for n in (24, 48)
        ],
    }
    column, cases = tiles.WIDTHS.index(width), rf"attention (bf|fp)16 d({CASES_OF_WIDTH[width]}) "
    for row, by_family in tiles._HALF.items():
        sides, warps, stages = (16, 32, 64, 128), (2, 4, 8), (1, 2, 3, 4)
        axes: tuple = sides, sides[1:], warps, stages
        if row in ("grad_short", "scores"):  # one tile a program: nothing to pipeline
            axes = sides[:3], sides[1:3], warps
        elif row == "packed":
            axes = sides[:3], sides[:3], (1, *warps), stages[:2]
        name, rivals = f"attention {row} d{width}", tuple(RIVALS[row.split()[0]][column])
        row_in_use = by_family[family][column]
        yield Tunable(name, row_in_use, rivals, axes=axes, calls=tuple(calls[row]), cases=cases)
    dense = [replace(call("training", n), stacked=s) for s in (False, True) for n in LENGTHS]
    default = f"0, or {handovers.STACKED_LENGTH} in a layer"  # no one length says that
    yield _threshold(f"handover attention d{width}", default, LENGTHS, tuple(dense))


def _feed_forward(target: Gpu) -> Iterator[Tunable]:
    def call(operation: str, activation: str, width: int, tokens: int, **options: Any) -> Call:
        shape, options["activation"] = (tokens, width, min(4 * width, 4096)), activation
        return replace(Call.of(operation, shape, **options), checked_batch=4096)

    def matmul(name: str, activation: str, cases: str) -> Tunable:
        operation = name.split()[0]
        default = feed_forward.choose_tiles(name, target, torch.bfloat16, small=False)
        calls = (
            call(operation, activation, 512, 25_000, **DROPOUT),
            call(operation, activation, 768, 8192),
        )
        rivals = [replace(default, columns=columns) for columns in (64, 128)]
        axes: tuple = (64, 128, 256), (64, 128, 256), (32, 64, 128), (4, 8), (2, 3, 4, 5)
        if default.resident:  # one program on an SM, with all of its registers
            alone = replace(default, registers=None, resident=1)
            rivals += [replace(alone, columns=2 * default.columns), replace(alone, stages=4)]
            axes += (), (0, 1, 2)
        cases = rf"{operation} (bf|fp)16 ({cases}) large"
        return Tunable(
            name, astuple(default), tuple(map(astuple, rivals)), axes=axes, calls=calls, cases=cases
        )

    yield matmul(feed_forward.SMOOTH, "gelu", r"(?!relu )\w+")
    yield matmul(feed_forward.RELU, "relu", "relu")
    yield matmul(feed_forward.GATED, "silu", r"\w+")
    widths = tuple(call("feed_forward", "gelu", depth, 8192) for depth in DEPTHS)
    yield _threshold("handover feed_forward", handovers.WIDE_DEPTH, DEPTHS, widths)


def _float32() -> Iterator[Tunable]:
    attention = [((TOKENS // 4 // n, HEADS, n, 64), PADDED, 2) for n in (64, 512)]
    blocks = [((4096, n, 4 * n), {"activation": "gelu"}, 512) for n in (256, 768)]
    for operation, sizes in (("attention", attention), ("feed_forward", blocks)):
        calls = tuple(
            replace(
                Call.of(operation, shape, **options), dtype=torch.float32, checked_batch=checked
            )
            for shape, options, checked in sizes
        )
        yield Tunable(f"handover float32 {operation}", True, (False,), axes=(), calls=calls)


def _threshold(name: str, default: Any, sizes: tuple[int, ...], calls: tuple[Call, ...]) -> Tunable:
    """There is a call at each size. Never and always, between them, time both sides of each."""
    return Tunable(name, default, (None, sizes[0]), axes=((*sizes, None),), calls=calls)


def _tiny(call: Call) -> Call:
    if "attention" in call.operation:
        shape: tuple[int, ...] = 2, 1, min(call.sizes["length"], 136), call.sizes["dim"]
    else:
        shape = 130, 64, 128
    sizes = dict(zip(call.sizes, shape, strict=True))
    return replace(call, sizes=sizes, checked_batch=shape[0], tiny=True)
