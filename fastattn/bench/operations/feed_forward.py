"""`feed_forward`, `gated_feed_forward`, and the latter on one packed weight."""

from typing import Any

from fastattn.bench.contenders import calling, eager_and_compiled
from fastattn.bench.problem import Bench, Draw, Problem, nbytes
from fastattn.testing.operations import feed_forward as entries
from fastattn.testing.operations.entry import Operation


def _bench(operation: Operation, usual_hidden: int, **defaults: Any) -> Bench:
    def build(
        draw: Draw, tokens: int = 16_384, width: int = 512, hidden: int = usual_hidden, *,
        bias: bool = operation is entries.OPERATION, transposed: bool = False,
        dropout_p: float = 0.0, **options: Any,
    ) -> Problem:  # fmt: skip
        """
        Args:
            bias: Give each linear map a bias.
            transposed: Store the weights as (in, out), as GPT-2 does.
        """
        # The first bias is small, as nn.Linear draws it. Inductor adds it after rounding, which
        # flips ReLU's signs.
        inputs = entries.random_inputs(
            operation, draw.random, (tokens, width, hidden), bias=bias, transposed=transposed,
            first_bias=width**-0.5,
        )  # fmt: skip
        weights = sum(each.numel() for name, each in inputs.items() if name.startswith("w"))
        inputs |= defaults | options
        if draw.for_check:
            entries.round_for_relu(inputs)
        moved = draw.moved(nbytes(inputs), inputs["x"].nbytes)
        return Problem(inputs, draw.work(2, 4) * tokens * weights, moved, dropout_p)

    rivals = eager_and_compiled(calling(operation.formula))
    return Bench(build=build, rivals=rivals, tiles={"tokens": 64, "width": 128, "hidden": 128})


FEED_FORWARD = _bench(entries.OPERATION, 2048, activation="relu")
GATED = _bench(entries.GATED, 1536)
PACKED = _bench(entries.PACKED, 1536)
