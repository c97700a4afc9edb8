"""`add_layer_norm` and `add_rms_norm` on 25,000 tokens, with dropout 0.1. They are memory-bound."""

from functools import partial

import fastattn
from benchmarks.harness import Workload, draw, size, suite
from benchmarks.summary import COPY
from fastattn.bench.contenders import OURS, calling
from fastattn.bench.operations.layer_norm import LAYER_NORM, RMS_NORM

CONTENDERS = {OURS: calling(fastattn.add_layer_norm), **LAYER_NORM.rivals}


def build(width, which, bench=LAYER_NORM):
    return bench.build(draw(which), *size((25_000, width), (9, 32)), dropout_p=0.1)


test_layer_norm = suite(
    Workload("layer_norm_forward", partial(build, 512, "forward"), CONTENDERS, {COPY: 0.9}),
    Workload(
        "layer_norm_backward",
        partial(build, 512, "backward"),
        CONTENDERS,
        {COPY: 0.9},
        backward_only=True,
    ),
    Workload("layer_norm_training", partial(build, 512, "training"), CONTENDERS, {COPY: 0.9}),
    Workload("layer_norm_training_4096", partial(build, 4096, "training"), CONTENDERS),
    Workload(
        "rms_norm_training",
        partial(build, 512, "training", RMS_NORM),
        {OURS: calling(fastattn.add_rms_norm), **RMS_NORM.rivals},
    ),
)
