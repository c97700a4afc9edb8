"""`feed_forward`."""

from typing import Any

import torch
from torch import Tensor

from fastattn.reference import feed_forward as reference
from fastattn.testing.bench.contenders import calling, eager_and_compiled
from fastattn.testing.bench.problem import Bench, Draw, Problem, nbytes


def build(
    draw: Draw, tokens: int = 16_384, width: int = 512, hidden: int = 2048, *, bias: bool = True,
    dropout_p: float = 0.0, **options: Any,
) -> Problem:  # fmt: skip
    """
    Args:
        bias: Give both linear maps a bias.
    """
    x, w1 = draw.random(tokens, width), draw.random(hidden, width, scale=width**-0.5)
    # Small, as nn.Linear draws it. Inductor adds it after rounding, which flips ReLU's signs.
    b1 = draw.random(hidden, scale=width**-0.5) if bias else None
    w2, b2 = draw.random(width, hidden, scale=hidden**-0.5), draw.random(width) if bias else None
    if draw.for_check and options.get("activation", "relu") == "relu":
        round_to_grid(x, w1, b1)
    inputs = {"x": x, "w1": w1, "b1": b1, "w2": w2, "b2": b2}
    flops = draw.work(4, 8) * tokens * width * hidden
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


FEED_FORWARD = Bench(
    build=build,
    rivals=eager_and_compiled(calling(reference.feed_forward)),
    tiles={"tokens": 64, "width": 128, "hidden": 128},
)
