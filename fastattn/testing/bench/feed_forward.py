"""`feed_forward`, `gated_feed_forward`, and the latter on one packed weight."""

from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor

from fastattn.reference import feed_forward as reference
from fastattn.testing.bench.contenders import calling, eager_and_compiled
from fastattn.testing.bench.problem import Bench, Draw, Problem, nbytes


def build(
    draw: Draw, tokens: int = 16_384, width: int = 512, hidden: int = 2048, *, bias: bool = True,
    transposed: bool = False, dropout_p: float = 0.0, **options: Any,
) -> Problem:  # fmt: skip
    """
    Args:
        bias: Give both linear maps a bias.
        transposed: Store the weights as (in, out), as GPT-2 does.
    """
    maps = {"1": (hidden, width), "2": (width, hidden)}
    options = {"activation": "relu"} | options
    return _problem(draw, tokens, maps, bias, transposed, dropout_p, options)


def build_gated(
    draw: Draw, tokens: int = 16_384, width: int = 512, hidden: int = 1536, *, bias: bool = False,
    transposed: bool = False, dropout_p: float = 0.0, **options: Any,
) -> Problem:  # fmt: skip
    """
    Args:
        bias: Give each linear map a bias.
        transposed: Store the weights as (in, out), as GPT-2 does.
    """
    maps = {"_gate": (hidden, width), "_up": (hidden, width), "_down": (width, hidden)}
    return _problem(draw, tokens, maps, bias, transposed, dropout_p, options)


@wraps(build_gated)
def build_packed(
    draw: Draw, tokens: int = 16_384, width: int = 512, hidden: int = 1536, *, bias: bool = False,
    transposed: bool = False, dropout_p: float = 0.0, **options: Any,
) -> Problem:  # fmt: skip
    maps = {"1": (2 * hidden, width), "2": (width, hidden)}
    return _problem(draw, tokens, maps, bias, transposed, dropout_p, options)


def _problem(
    draw: Draw, tokens: int, maps: dict[str, tuple[int, int]], bias: bool, transposed: bool,
    dropout_p: float, options: dict[str, Any],
) -> Problem:  # fmt: skip
    """`maps` has each weight's shape, by the end of its name. The first feeds the activation."""
    first = next(iter(maps))
    inputs: dict[str, Any] = {"x": (x := draw.random(tokens, maps[first][1]))}
    for name, shape in maps.items():
        weight = draw.random(*shape, scale=shape[1] ** -0.5)
        if transposed:
            weight = weight.detach().t().contiguous().t().requires_grad_(weight.requires_grad)
        # The first is small, as nn.Linear draws it. Inductor adds it after rounding, which flips
        # ReLU's signs.
        scale = shape[1] ** -0.5 if name == first else 1.0
        inputs[f"w{name}"] = weight
        inputs[f"b{name}"] = draw.random(shape[0], scale=scale) if bias else None
    if draw.for_check and options.get("activation") == "relu":
        round_to_grid(x, inputs[f"w{first}"], inputs[f"b{first}"])
    flops = draw.work(2, 4) * tokens * sum(rows * columns for rows, columns in maps.values())
    return Problem(inputs | options, flops, draw.moved(nbytes(inputs), x.nbytes), dropout_p)


@torch.no_grad()
def round_to_grid(x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    """Rounding may flip the sign of a ReLU's input near zero, and with it a whole term of the
    gradient. On this grid every sum is exact, and with a bias lies half a step from zero or more.
    """
    x.round_()
    weight.mul_(32).round_().div_(32)
    if bias is not None:
        bias.mul_(8).round_().div_(8).clamp_(-1, 1).add_(1 / 64)


packed_formula = partial(reference.feed_forward, packed="gate_up", activation="silu")
_KINDS: Any = (
    (build, reference.feed_forward),
    (build_gated, reference.gated_feed_forward),
    (build_packed, packed_formula),
)
FEED_FORWARD, GATED, PACKED = (
    Bench(
        build=builder,
        rivals=eager_and_compiled(calling(stock)),
        tiles={"tokens": 64, "width": 128, "hidden": 128},
    )
    for builder, stock in _KINDS
)
