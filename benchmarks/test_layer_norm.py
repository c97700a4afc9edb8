"""`add_layer_norm` on 25,000 tokens, with dropout 0.1. Memory sets its pace."""

from functools import partial

import fastattn
from benchmarks.harness import COMPILED, Problem, Workload, calling, compiled, random, size, suite
from benchmarks.summary import COPY, OURS, STOCK
from fastattn.reference.layer_norm import add_layer_norm as stock  # dropout, +, layer_norm

CONTENDERS = {
    OURS: calling(fastattn.add_layer_norm),
    STOCK: calling(stock),
    COMPILED: lambda **inputs: partial(compiled(stock), **inputs),
}


def build(width, training):
    tokens, width = size((25_000, width), (9, 32))
    inputs = {name: random(tokens, width, grad=training) for name in ("x", "residual")}
    inputs |= {name: random(width, grad=training) for name in ("weight", "bias")}
    # Forward reads two tensors and writes one. Training also writes their sum, and backward reads
    # that and a gradient to write two more.
    passes = 8 if training else 3
    return Problem(inputs, bytes=passes * inputs["x"].nbytes, dropout_p=0.1)


test_layer_norm = suite(
    Workload("layer_norm_forward", partial(build, 512, False), CONTENDERS, targets={COPY: 0.9}),
    Workload("layer_norm_training", partial(build, 512, True), CONTENDERS, targets={COPY: 0.9}),
    Workload("layer_norm_training_4096", partial(build, 4096, True), CONTENDERS),
)
