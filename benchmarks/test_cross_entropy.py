"""A training pass of `linear_cross_entropy` on 25,000 tokens and 37,000 words."""

from functools import partial

import fastattn
from benchmarks.harness import Workload, draw, size, suite
from fastattn.bench.contenders import OURS, STOCK, calling, rounded
from fastattn.bench.operations.cross_entropy import CROSS_ENTROPY


def build():
    shape = size((25_000, 512, 37_000), (9, 32, 50))
    return CROSS_ENTROPY.build(draw(), *shape, label_smoothing=0.1)


def rounding(contender, **inputs):
    loss = contender(**inputs)
    return lambda: rounded(loss(), inputs)


LOSSES = {OURS: calling(fastattn.linear_cross_entropy), **CROSS_ENTROPY.rivals}
CONTENDERS = {name: partial(rounding, contender) for name, contender in LOSSES.items()}
test_cross_entropy = suite(Workload("linear_cross_entropy", build, CONTENDERS, {STOCK: 1.5}))
