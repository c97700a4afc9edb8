"""Training passes of additive and local attention, beside the usual broadcast code."""

from functools import partial

import torch

import fastattn
from benchmarks.harness import (
    COMPILED,
    DEVICE,
    Problem,
    Workload,
    compiled,
    random,
    size,
    suite,
)
from benchmarks.summary import OURS, STOCK
from fastattn.functional.local_attention import local_attention


def broadcast(query, key, value, score_weight):
    scores = torch.tanh(query[:, :, None] + key[:, None]) @ score_weight
    return scores.softmax(-1) @ value


def score_then_mask(query, key, value, score_weight, centres, half_window):
    """Local-p as it is usually written: over the whole source."""
    scores = torch.tanh(query[:, :, None] + key[:, None]) @ score_weight
    positions, centres = torch.arange(key.shape[1], device=key.device), centres[:, :, None]
    outside = (positions - centres.floor()).abs() > half_window
    bell = torch.exp(-((positions - centres) ** 2) / (2 * (half_window / 2) ** 2))
    return (scores.masked_fill(outside, -torch.inf).softmax(-1) * bell).to(value.dtype) @ value


def contenders(ours, stock):
    return {
        OURS: lambda dropout_p, **inputs: partial(ours, **inputs),
        STOCK: lambda dropout_p, **inputs: partial(stock, **inputs),
        COMPILED: lambda dropout_p, **inputs: partial(compiled(stock), **inputs),
    }


def build(queries, keys, half_window=None):
    batch, queries, keys, dim = size((64, queries, keys, 512), (2, min(queries, 3), 8, 32))
    inputs = {
        "query": random(batch, queries, dim),
        "key": random(batch, keys, dim),
        "value": random(batch, keys, dim),
        "score_weight": random(dim, scale=dim**-0.5),
    }
    if half_window is not None:
        centres = torch.rand(batch, queries, device=DEVICE).sort().values * keys
        inputs |= {"centres": centres.requires_grad_(), "half_window": size(half_window, 2)}
    return Problem(inputs)


ADDITIVE = contenders(fastattn.additive_attention, broadcast)
LOCAL = contenders(lambda **inputs: local_attention(**inputs)[0], score_then_mask)

test_rnn_attention = suite(
    Workload("additive_128x128", partial(build, 128, 128), ADDITIVE, {STOCK: 5.0, COMPILED: 1.5}),
    Workload("additive_step", partial(build, 1, 128), ADDITIVE, {STOCK: 2.0}),
    Workload("local_p_128x128", partial(build, 128, 128, half_window=10), LOCAL),
    Workload("local_p_step_1000", partial(build, 1, 1000, half_window=10), LOCAL),
)
