"""A training pass of `feed_forward` and `gated_feed_forward` on 25,000 tokens, with dropout 0.1."""

from functools import partial

import fastattn
from benchmarks.harness import Workload, draw, size, suite
from fastattn.bench.contenders import COMPILED, OURS, STOCK, calling
from fastattn.bench.operations.feed_forward import FEED_FORWARD, GATED

CONTENDERS = {OURS: calling(fastattn.feed_forward), **FEED_FORWARD.rivals}


def build(activation, width, hidden, bench=FEED_FORWARD):
    shape = size((25_000, width, hidden), (9, 32, 48))
    return bench.build(draw(), *shape, activation=activation, dropout_p=0.1)


test_feed_forward = suite(
    Workload(
        "feed_forward_relu",
        partial(build, "relu", 512, 2048),
        CONTENDERS,
        targets={STOCK: 1.3, COMPILED: 1.1},
    ),
    Workload("feed_forward_gelu_1024", partial(build, "gelu", 1024, 4096), CONTENDERS),
    Workload(
        "gated_feed_forward",
        partial(build, "silu", 512, 1536, GATED),
        {OURS: calling(fastattn.gated_feed_forward), **GATED.rivals},
    ),
)
