"""`apply_rotary` on 16,384 tokens of Qwen3-0.6B's heads. It is memory-bound."""

from functools import partial

import fastattn
from benchmarks.harness import Workload, draw, size, suite
from benchmarks.summary import COPY
from fastattn.bench.contenders import OURS, calling
from fastattn.bench.operations.rotary import ROTARY

CONTENDERS = {OURS: calling(fastattn.apply_rotary), **ROTARY.rivals}


def build(norms):
    *shape, key_heads = size((8, 16, 2048, 128, 8), (1, 2, 5, 16, 1))
    return ROTARY.build(draw("training"), *shape, key_heads=key_heads, norms=norms)


test_rotary = suite(
    Workload("rotary_training", partial(build, False), CONTENDERS, {COPY: 0.8}),
    Workload("rotary_norms_training", partial(build, True), CONTENDERS, {COPY: 0.8}),
)
