"""`gated_feed_forward`."""

from typing import Any

from fastattn.reference import gated_feed_forward as reference
from fastattn.testing.bench.contenders import calling, eager_and_compiled
from fastattn.testing.bench.feed_forward import FEED_FORWARD, round_to_grid
from fastattn.testing.bench.problem import Bench, Draw, Problem, nbytes


def build(
    draw: Draw, tokens: int = 16_384, width: int = 512, hidden: int = 1536, *,
    dropout_p: float = 0.0, **options: Any,
) -> Problem:  # fmt: skip
    inputs = {"x": draw.random(tokens, width)}
    inputs |= {name: draw.random(hidden, width, scale=width**-0.5) for name in ("w_gate", "w_up")}
    inputs["w_down"] = draw.random(width, hidden, scale=hidden**-0.5)
    if draw.for_check and options.get("activation") == "relu":
        round_to_grid(inputs["x"], inputs["w_gate"], None)
    flops = draw.work(6, 12) * tokens * width * hidden
    moved = draw.moved(nbytes(inputs), inputs["x"].nbytes)
    return Problem(inputs | options, flops, moved, dropout_p)


GATED = Bench(
    build=build,
    rivals=eager_and_compiled(calling(reference.gated_feed_forward)),
    tiles=FEED_FORWARD.tiles,
)
