"""A training pass of `linear_cross_entropy` on 25,000 tokens and 37,000 words."""

import torch

import fastattn
from benchmarks.harness import (
    CHUNKED_LOSS,
    COMPILED,
    DEVICE,
    Problem,
    Workload,
    compiling,
    installed,
    random,
    size,
    suite,
)
from benchmarks.stock_model import chunked_loss
from benchmarks.summary import OURS, STOCK
from fastattn.reference.cross_entropy import linear_cross_entropy as stock

SMOOTHING = 0.1


def build():
    tokens, width, vocabulary = size((25_000, 512, 37_000), (9, 32, 50))
    inputs = {
        "x": random(tokens, width),
        "weight": random(vocabulary, width, scale=width**-0.5),
        "target": torch.randint(vocabulary, (tokens,), device=DEVICE),
    }
    return Problem(inputs, flops=6 * tokens * width * vocabulary)


def contender(loss):
    """The loss is rounded, because the reference's error in one number can be zero by chance."""

    def prepare(x, weight, target, dropout_p):
        return lambda: loss(x, weight, target, label_smoothing=SMOOTHING).to(x.dtype)

    return prepare


def liger(x, weight, target, dropout_p):
    kind = installed("liger_kernel.transformers", "LigerFusedLinearCrossEntropyLoss")
    loss = kind(label_smoothing=SMOOTHING)
    return lambda: loss(weight, x, target).to(x.dtype)


CONTENDERS = {
    OURS: contender(fastattn.linear_cross_entropy),
    STOCK: contender(stock),
    COMPILED: compiling(contender(stock)),
    CHUNKED_LOSS: contender(chunked_loss),
    "liger": liger,
}
test_cross_entropy = suite(Workload("linear_cross_entropy", build, CONTENDERS, {STOCK: 1.5}))
