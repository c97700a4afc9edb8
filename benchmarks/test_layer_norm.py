"""`add_layer_norm` and `add_rms_norm` on 25,000 tokens, with dropout 0.1. They are memory-bound."""

from functools import partial

import torch.nn.functional as F

import fastattn
from benchmarks.harness import (
    COMPILED,
    Problem,
    Workload,
    calling,
    compiled,
    installed,
    random,
    size,
    suite,
)
from benchmarks.summary import COPY, OURS, STOCK
from fastattn.reference.layer_norm import add_layer_norm as stock  # dropout, +, layer_norm
from fastattn.reference.layer_norm import add_rms_norm as stock_rms


def liger(x, residual, weight, bias, dropout_p):
    norm = installed("liger_kernel.transformers.functional", "liger_layer_norm")
    return lambda: norm(residual + F.dropout(x, dropout_p), weight, bias, 1e-5)


CONTENDERS = {
    OURS: calling(fastattn.add_layer_norm),
    STOCK: calling(stock),
    COMPILED: lambda **inputs: partial(compiled(stock), **inputs),
    "liger": liger,
}
RMS = {
    OURS: calling(fastattn.add_rms_norm),
    STOCK: calling(stock_rms),
    COMPILED: lambda **inputs: partial(compiled(stock_rms), **inputs),
}
# Forward reads two tensors and writes one. Training also writes their sum, and backward reads that
# and a gradient to write two more.
TENSORS_MOVED = {"forward": 3, "backward": 4, "training": 8}


def build(width, which, parameters=("weight", "bias")):
    training = which != "forward"
    tokens, width = size((25_000, width), (9, 32))
    inputs = {name: random(tokens, width, grad=training) for name in ("x", "residual")}
    inputs |= {name: random(width, grad=training) for name in parameters}
    return Problem(inputs, bytes=TENSORS_MOVED[which] * inputs["x"].nbytes, dropout_p=0.1)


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
    Workload("rms_norm_training", partial(build, 768, "training", ["weight"]), RMS, {COPY: 0.9}),
)
