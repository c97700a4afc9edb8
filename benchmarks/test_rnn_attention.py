"""Training passes of additive and local attention, beside the usual broadcast code."""

from functools import partial

import torch

import fastattn
from benchmarks.harness import DEVICE, Workload, draw, size, suite
from fastattn.bench.contenders import COMPILED, OURS, STOCK, calling, eager_and_compiled
from fastattn.bench.operations import additive_attention as bench
from fastattn.bench.problem import Problem
from fastattn.functional.local_attention import local_attention


def score_then_mask(query, key, value, score_weight, centres, half_window):
    """Local-p as it is usually written: over the whole source."""
    scores = torch.tanh(query[:, :, None] + key[:, None]) @ score_weight
    positions, centres = torch.arange(key.shape[1], device=key.device), centres[:, :, None]
    outside = (positions - centres.floor()).abs() > half_window
    bell = torch.exp(-((positions - centres) ** 2) / (2 * (half_window / 2) ** 2))
    return (scores.masked_fill(outside, -torch.inf).softmax(-1) * bell).to(value.dtype) @ value


def build(queries, keys, half_window=None):
    batch, queries, keys, dim = size((64, queries, keys, 512), (2, min(queries, 3), 8, 32))
    problem = bench.build(draw(), batch, queries, keys, dim)
    if half_window is None:
        return problem
    centres = torch.rand(batch, queries, device=DEVICE).sort().values * keys
    local = {"centres": centres.requires_grad_(), "half_window": size(half_window, 2)}
    return Problem(problem.inputs | local)


ADDITIVE = {OURS: calling(fastattn.additive_attention), **bench.ADDITIVE.rivals}
LOCAL = {OURS: calling(lambda **inputs: local_attention(**inputs)[0])}
LOCAL |= eager_and_compiled(calling(score_then_mask))

test_rnn_attention = suite(
    Workload("additive_128x128", partial(build, 128, 128), ADDITIVE, {STOCK: 5.0, COMPILED: 1.5}),
    Workload("additive_step", partial(build, 1, 128), ADDITIVE, {STOCK: 2.0}),
    Workload("local_p_128x128", partial(build, 128, 128, half_window=10), LOCAL),
    Workload("local_p_step_1000", partial(build, 1, 1000, half_window=10), LOCAL),
)
