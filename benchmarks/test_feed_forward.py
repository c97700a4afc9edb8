"""A training pass of `feed_forward` or `gated_feed_forward` on 25,000 tokens, with dropout 0.1."""

from functools import partial

import fastattn
from benchmarks.harness import COMPILED, Problem, Workload, calling, compiled, random, size, suite
from benchmarks.summary import OURS, STOCK
from fastattn.reference.feed_forward import feed_forward as stock  # linear, dropout and so on
from fastattn.reference.gated_feed_forward import gated_feed_forward as stock_gated

CONTENDERS = {
    OURS: calling(fastattn.feed_forward),
    STOCK: calling(stock),
    COMPILED: lambda **inputs: partial(compiled(stock), **inputs),
}
GATED = {
    OURS: calling(fastattn.gated_feed_forward),
    STOCK: calling(stock_gated),
    COMPILED: lambda **inputs: partial(compiled(stock_gated), **inputs),
}


def build(activation, width, hidden):
    tokens, width, hidden = size((25_000, width, hidden), (9, 32, 48))
    inputs = {
        "x": random(tokens, width),
        "w1": random(hidden, width, scale=width**-0.5),
        # Small, as nn.Linear draws it. Inductor adds it after rounding, which flips ReLU's signs.
        "b1": random(hidden, scale=width**-0.5),
        "w2": random(width, hidden, scale=hidden**-0.5),
        "b2": random(width),
        "activation": activation,
    }
    return Problem(inputs, flops=12 * tokens * width * hidden, dropout_p=0.1)


def build_gated():
    """Flan-T5-base's."""
    tokens, width, hidden = size((25_000, 768, 2048), (9, 32, 48))
    inputs = {
        "x": random(tokens, width),
        "w_gate": random(hidden, width, scale=width**-0.5),
        "w_up": random(hidden, width, scale=width**-0.5),
        "w_down": random(width, hidden, scale=hidden**-0.5),
        "activation": "gelu_tanh",
    }
    return Problem(inputs, flops=18 * tokens * width * hidden, dropout_p=0.1)


test_feed_forward = suite(
    Workload(
        "feed_forward_relu",
        partial(build, "relu", 512, 2048),
        CONTENDERS,
        targets={STOCK: 1.3, COMPILED: 1.1},
    ),
    Workload("feed_forward_gelu_1024", partial(build, "gelu", 1024, 4096), CONTENDERS),
    Workload("gated_feed_forward", build_gated, GATED),
)
