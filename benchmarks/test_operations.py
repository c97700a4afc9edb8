"""Each operation by itself, on the inputs and beside the rivals of `fastattn bench`."""

from functools import partial

import torch

from benchmarks.harness import DEVICE, size, suite
from benchmarks.summary import BEST, COPY
from fastattn.bench.contenders import (
    COMPILED,
    FLEX,
    KERNELS,
    OURS,
    STOCK,
    calling,
    eager_and_compiled,
    rounded,
)
from fastattn.bench.operations.attention_rivals import BACKENDS, FLASH_MODULES
from fastattn.bench.points import Point
from fastattn.bench.problem import Problem
from fastattn.bench.runs import Workload
from fastattn.functional.local_attention import local_attention

# The contenders of attention. Flex has no dropout, no weights, and no head wider than 256.
PLAIN = OURS, STOCK, COMPILED
SDPA = *PLAIN, *BACKENDS
EVERYONE = *SDPA, FLEX, *FLASH_MODULES
DENSE = *EVERYONE, KERNELS  # for a call that `auto` hands to PyTorch


def workload(name, point, targets=None, among=None, **fields):
    def rounding(contender, **inputs):
        loss = contender(**inputs)
        return lambda: rounded(loss(), inputs)

    contenders = {each: point.contenders[each] for each in among or (OURS, *point.bench.rivals)}
    if point.operation == "linear_cross_entropy":
        contenders = {name: partial(rounding, each) for name, each in contenders.items()}
    return point.workload(name, DEVICE, contenders=contenders, targets=targets or {}, **fields)


def attention(name, among, shape, targets=None, key_heads=None, **options):
    """`shape` is (batch, heads, length, dim)."""
    shape = size(shape, (1, 2 if key_heads else 1, 16, 16))
    point = Point.of("attention", shape, key_heads=size(key_heads, 1), **options)
    return workload(f"attention_{name}", point, targets, among)


def decoding(**lengths):
    batch, key_heads, keys, dim = size((16, 8, 4096, 128), (1, 1, 80, 16))
    shape = batch, 4 * key_heads, 1, dim
    return Point.of("attention", shape, "forward", keys=keys, key_heads=key_heads, **lengths)


def causal(which, length, target):
    shape = size((32_768 // length, 8, length, 64), (1, 1, 16, 16))
    name, point = (
        f"causal_{which}_{length // 1024}k",
        Point.of("attention", shape, which, causal=True),
    )
    among = [each for each in DENSE if each != "math"]  # whose scores would fill the GPU's memory
    return workload(name, point, {"cudnn": target}, among, subject=KERNELS)


def rows(operation, widths, which="training", **options):
    """On 25,000 tokens."""
    shape = size((25_000, *widths), (9, 32, 48)[: 1 + len(widths)])
    return Point.of(operation, shape, which, **options)


def rotary(**options):
    """On 16,384 tokens of Qwen3-0.6B's heads."""
    *shape, key_heads = size((8, 16, 2048, 128, 8), (1, 2, 5, 16, 1))
    return Point.of("apply_rotary", shape, key_heads=key_heads, **options)


def additive(queries, keys):
    return Point.of(
        "additive_attention", size((64, queries, keys, 512), (2, min(queries, 3), 8, 32))
    )


def score_then_mask(query, key, value, score_weight, centres, half_window):
    """Local-p as it is usually written: over the whole source."""
    scores = torch.tanh(query[:, :, None] + key[:, None]) @ score_weight
    positions, centres = torch.arange(key.shape[1], device=key.device), centres[:, :, None]
    outside = (positions - centres.floor()).abs() > half_window
    bell = torch.exp(-((positions - centres) ** 2) / (2 * (half_window / 2) ** 2))
    return (scores.masked_fill(outside, -torch.inf).softmax(-1) * bell).to(value.dtype) @ value


def local_p(name, point):
    def build():
        batch, queries, keys, _ = point.sizes.values()
        centres = torch.rand(batch, queries, device=DEVICE).sort().values * keys
        local = {"centres": centres.requires_grad_(), "half_window": size(10, 2)}
        return Problem(point.problem(DEVICE).inputs | local)

    ours = {OURS: calling(lambda **inputs: local_attention(**inputs)[0])}
    return Workload(name, build, ours | eager_and_compiled(calling(score_then_mask)))


norm = partial(rows, "add_layer_norm", dropout_p=0.1)
feed_forward = partial(rows, "feed_forward", dropout_p=0.1)
packed = Point.of(
    "varlen_attention", size((196, 8, 248, 64), (2, 1, 9, 16)), padding=size(0.97, 0.5)
)
LENGTHS = 2048, 4096, 8192, 16_384

test_operations = suite(
    attention("padding_dropout", SDPA, (98, 8, 256, 64), {STOCK: 2}, padding=0.75, dropout_p=0.1),
    attention("bias", (*SDPA, FLEX), (24, 8, 1024, 64), {STOCK: 1.5}, bias=True),
    attention("weights", PLAIN, (48, 8, 512, 64), {STOCK: 2}, need_weights=True),
    attention("window", EVERYONE, (6, 8, 4096, 64), {FLEX: 1.1}, window=(size(256, 1), 0)),
    workload("attention_decoding", decoding(), {BEST: 1}, DENSE),
    workload("attention_decoding_ragged", decoding(cache=True, padding=0.875)),
    attention("sentences", SDPA, (782, 8, 32, 64), padding=0.75, dropout_p=0.1),
    attention("causal", DENSE, (6, 8, 4096, 64), causal=True),
    attention("mask", (*SDPA, FLEX), (12, 8, 2048, 64), documents=4),
    attention("grouped", DENSE, (4, 32, 2048, 128), causal=True, key_heads=8),
    workload("attention_packed", packed),
    attention("wide", SDPA, (390, 1, 64, 512), padding=0.75),
    attention(
        "softcap", (*PLAIN, FLEX, *FLASH_MODULES), (12, 8, 2048, 64), causal=True, softcap=30.0
    ),
    attention("sinks", (*PLAIN, FLEX), (12, 8, 2048, 64), causal=True, sinks=True),
    *(causal("forward", length, 1.0) for length in LENGTHS),
    *(causal("backward", length, 0.8) for length in LENGTHS),
    workload(
        "linear_cross_entropy",
        rows("linear_cross_entropy", [512, 37_000], label_smoothing=0.1),
        {STOCK: 1.5},
    ),
    workload("feed_forward_relu", feed_forward([512, 2048]), {STOCK: 1.3, COMPILED: 1.1}),
    workload("feed_forward_gelu_1024", feed_forward([1024, 4096], activation="gelu")),
    workload(
        "gated_feed_forward",
        rows("gated_feed_forward", [512, 1536], activation="silu", dropout_p=0.1),
    ),
    workload("layer_norm_forward", norm([512], "forward"), {COPY: 0.9}),
    workload("layer_norm_backward", norm([512], "backward"), {COPY: 0.9}),
    workload("layer_norm_training", norm([512]), {COPY: 0.9}),
    workload("layer_norm_training_4096", norm([4096])),
    workload("rms_norm_training", rows("add_rms_norm", [512], dropout_p=0.1)),
    workload("rotary_training", rotary(), {COPY: 0.8}),
    workload("rotary_norms_training", rotary(norms=True), {COPY: 0.8}),
    workload("additive_128x128", additive(128, 128), {STOCK: 5.0, COMPILED: 1.5}),
    workload("additive_step", additive(1, 128), {STOCK: 2.0}),
    local_p("local_p_128x128", additive(128, 128)),
    local_p("local_p_step_1000", additive(1, 1000)),
)
