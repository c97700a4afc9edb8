"""An operation's flags, read from the signatures of its function and of its entry's `build`."""

import argparse
import inspect
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path
from types import NoneType
from typing import Any, NamedTuple, get_type_hints

from fastattn.backend import KERNEL_DTYPES
from fastattn.bench.operations import BENCHES
from fastattn.bench.points import Point
from fastattn.bench.problem import Bench
from fastattn.cli.terminal import positive, probability
from fastattn.reference.attention import Window
from fastattn.testing.operations import ALL_OPERATIONS

DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in KERNEL_DTYPES}
SHORT_NAMES = {"dropout_p": "dropout", "is_causal": "causal"}


@dataclass(frozen=True)
class Request:
    operation: str
    points: list[Point]
    swept: str | None
    rivals: list[str]
    tf32: bool
    seed: int
    json: Path | None
    plot: Path | None


class _Option(NamedTuple):
    name: str
    default: Any
    parse: Callable[[str], Any]
    help: str


def parse(name: str, words: Sequence[str]) -> Request:
    bench, operation = BENCHES[name], ALL_OPERATIONS[name]
    axes = bench.axes
    # `build` takes dropout_p only to pass it on, so the function's own account of it stands.
    own = [each for each in _options(bench.build, positive) if each.name not in axes]
    options = {each.name: each for each in (*own, *_options(operation.function, int))}
    sizes = [*axes, *(each.name for each in own if each.parse is positive)]

    parser = argparse.ArgumentParser(prog=f"fastattn bench {name}", allow_abbrev=False)
    _add_common_flags(parser, bench, sizes)
    group = parser.add_argument_group(f"options of {name}")
    for option in options.values():
        _add_option(group, option, bench.follows.get(option.name, option.default))
    flags = parser.parse_args(words)

    dtypes = flags.dtype or ["float32" if flags.tf32 else "bfloat16"]
    if flags.tf32 and "float32" not in dtypes:
        parser.error("--tf32 needs --dtype float32")
    if flags.json and flags.plot and flags.json.resolve() == flags.plot.resolve():
        parser.error("--json and --plot name the same file")
    given = {n: v for n, each in options.items() if (v := getattr(flags, n)) != each.default}
    more = {name: given.pop(name) for name in sizes if name in given}
    swept, values = flags.sweep or (None, [None])
    passes = flags.passes or ["forward", "training"]
    points = [
        Point(name, shape | more | ({swept: value} if swept else {}), which, given, DTYPES[dtype])
        for shape, dtype, which, value in product(flags.shape or [axes], dtypes, passes, values)
    ]
    rivals = list(dict.fromkeys(flags.against or bench.rivals))
    return Request(
        name, points, swept, rivals, tf32=flags.tf32, seed=flags.seed, json=flags.json,
        plot=flags.plot,
    )  # fmt: skip


def _add_common_flags(parser: argparse.ArgumentParser, bench: Bench, sizes: list[str]) -> None:
    axes, add = bench.axes, parser.add_argument
    repeated = partial(add, action="append")
    parser.epilog = "--shape, --dtype, --pass and --against may each be repeated."
    usual = ",".join(map(str, axes.values()))
    repeated("--shape", type=partial(_shape, list(axes)), metavar=",".join(axes).upper(),
             help=f"(default: {usual})")  # fmt: skip
    repeated("--dtype", choices=DTYPES, help="(default: bfloat16)")
    add("--tf32", action="store_true", help="allow TF32 in float32 matmuls")
    repeated("--pass", dest="passes", choices=bench.passes,
             help="training is forward and backward (default: forward, and training)")  # fmt: skip
    add("--sweep", type=partial(_sweep, sizes), metavar="SIZE=VALUES",
        help=f"one of {', '.join(sizes)}, over 96,160,512 or doubling over 512..4096")  # fmt: skip
    repeated("--against", choices=bench.rivals, metavar="RIVAL",
             help=f"{', '.join(bench.rivals)} (default: all)")  # fmt: skip
    add("--seed", type=_seed, default=0, metavar="N", help="of the inputs (default: 0)")
    add("--json", type=_output, metavar="FILE", help="write every figure here")
    add("--plot", type=_output, metavar="FILE", help="draw them here, as .png, .svg or .pdf")


def _options(function: Callable[..., Any], integer: Callable[[str], int]) -> Iterator[_Option]:
    """The parameters that have a default, and a type that a command line can spell."""
    parsers: dict[Any, Any] = {bool: bool, int: integer, float: float, str: str, Window: _window}
    hints, account = get_type_hints(function), inspect.getdoc(function) or ""
    for name, parameter in inspect.signature(function).parameters.items():
        kind = next((k for k in parsers if hints.get(name) in (k, k | NoneType)), None)
        if kind is not None and parameter.default is not parameter.empty:
            found = re.search(rf"^ +{name}: (.*(?:\n {{8}}.*)*)", account, re.MULTILINE)
            parse = probability if name == "dropout_p" else parsers[kind]
            yield _Option(name, parameter.default, parse, found[1] if found else "")


def _add_option(group: Any, option: _Option, usual: Any) -> None:
    names = dict.fromkeys([SHORT_NAMES.get(option.name, option.name), option.name])
    add = partial(
        group.add_argument, *(f"--{name.replace('_', '-')}" for name in names),
        dest=option.name, default=option.default,
    )  # fmt: skip
    text = option.help.replace("%", "%%")
    if option.parse is bool:
        add(action=argparse.BooleanOptionalAction if option.default else "store_true", help=text)
        return
    spellings: dict[Any, str] = {_window: "LEFT,RIGHT", str: "NAME", int: "N", positive: "N"}
    text += f" (default: {usual})" * (usual is not None)
    add(type=option.parse, metavar=spellings.get(option.parse, "X"), help=text)


def _shape(axes: list[str], text: str) -> dict[str, int]:
    parts = text.split(",")
    if len(parts) != len(axes):
        raise argparse.ArgumentTypeError(f"must be {','.join(axes)}, got {text!r}")
    return {axis: _size(axis, part) for axis, part in zip(axes, parts, strict=True)}


def _size(name: str, text: str) -> int:
    try:
        return positive(text.strip())
    except argparse.ArgumentTypeError as error:
        raise argparse.ArgumentTypeError(f"{name} {error}") from None


def _sweep(sizes: list[str], text: str) -> tuple[str, list[int]]:
    name, equals, values = text.partition("=")
    name = name.replace("-", "_")
    if not equals or name not in sizes:
        raise argparse.ArgumentTypeError(
            f"must be SIZE=VALUES with one of {', '.join(sizes)}, got {text!r}"
        )
    if ".." not in values:
        return name, list(dict.fromkeys(_size(name, value) for value in values.split(",")))
    first, last = (_size(name, value) for value in values.split("..", 1))
    if first > last:
        raise argparse.ArgumentTypeError(f"a range must rise, got {values!r}")
    return name, [first << n for n in range((last // first).bit_length())]


def _window(text: str) -> Window:
    sides = [side.strip().lower() for side in text.split(",")]
    if len(sides) != 2 or not all(side.isdecimal() or side == "none" for side in sides):
        raise argparse.ArgumentTypeError(
            f"must be LEFT,RIGHT, each a whole number or none, got {text!r}"
        )
    left, right = (None if side == "none" else min(int(side), 2**31) for side in sides)
    return left, right


def _seed(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**32:
        raise argparse.ArgumentTypeError(f"must be a whole number below 2**32, got {text!r}")
    return int(text)


def _output(text: str) -> Path:
    """Looked at now, so that a long run isn't lost at its end."""
    path = Path(text)
    if os.path.isdir(path):
        raise argparse.ArgumentTypeError(f"{text!r} is a folder")
    if not os.path.isdir(path.parent):
        raise argparse.ArgumentTypeError(f"there is no folder {str(path.parent)!r}")
    if not os.access(path if os.path.exists(path) else path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"can't write {text!r}: permission denied")
    return path


def spelled(sizes: dict[str, Any]) -> str:
    return ", ".join(f"{name} {size}" for name, size in sizes.items())
