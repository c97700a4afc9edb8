"""Each feature of attention, forward and backward. Decoding is forward alone.

The dense causal kernels are also timed each way by themselves, at lengths from 2k to 16k.
"""

from functools import partial

import fastattn
from benchmarks.harness import Workload, draw, size, suite
from benchmarks.summary import BEST
from fastattn.bench.contenders import COMPILED, FLEX, KERNELS, OURS, STOCK, calling
from fastattn.bench.operations.attention import ATTENTION, VARLEN
from fastattn.bench.operations.attention_rivals import BACKENDS, FLASH_MODULES


def kernels(**inputs):
    """Our kernels, on a call that `auto` hands to PyTorch."""
    return fastattn.use_backend("triton")(partial(fastattn.attention, **inputs))


def against(*names):
    rivals = {name: ATTENTION.rivals[name] for name in (STOCK, COMPILED, *names)}
    return {OURS: calling(fastattn.attention), **rivals}


SDPA = against(*BACKENDS)
WITH_FLEX = against(*BACKENDS, FLEX)  # it has no dropout, no weights, and no head wider than 256
EVERYONE = against(*BACKENDS, FLEX, *FLASH_MODULES)
DENSE = EVERYONE | {KERNELS: kernels}
PACKED = {OURS: calling(fastattn.varlen_attention), **VARLEN.rivals}


def problem(shape, which="training", key_heads=None, **options):
    """`shape` is (batch, heads, length, dim)."""
    shape = size(shape, (1, 2 if key_heads else 1, 16, 16))
    return ATTENTION.build(draw(which), *shape, key_heads=size(key_heads, 1), **options)


def packed():
    return VARLEN.build(draw(), *size((196, 8, 248, 64), (2, 1, 9, 16)), padding=size(0.97, 0.5))


def decoding(ragged):
    batch, key_heads, keys, dim = size((16, 8, 4096, 128), (1, 1, 80, 16))
    shape, lengths = (batch, 4 * key_heads, 1, dim), {"cache": ragged, "padding": 0.875 * ragged}
    return ATTENTION.build(draw("forward"), *shape, keys=keys, key_heads=key_heads, **lengths)


def feature(name, contenders, shape, targets=None, **options):
    build = partial(problem, shape, **options)
    return Workload(f"attention_{name}", build, contenders, targets or {})


def against_cudnn(which, length, target):
    # Unfused scores of 16k by 16k would fill the GPU's memory.
    contenders = {name: contender for name, contender in DENSE.items() if name != "math"}
    build = partial(problem, (32_768 // length, 8, length, 64), which, causal=True)
    return Workload(
        f"causal_{which}_{length // 1024}k", build, contenders, {"cudnn": target}, subject=KERNELS,
        backward_only=which == "backward",
    )  # fmt: skip


LENGTHS = 2048, 4096, 8192, 16_384
test_attention = suite(
    feature("padding_dropout", SDPA, (98, 8, 256, 64), {STOCK: 2}, padding=0.75, dropout_p=0.1),
    feature("bias", WITH_FLEX, (24, 8, 1024, 64), {STOCK: 1.5}, bias=True),
    feature("weights", against(), (48, 8, 512, 64), {STOCK: 2}, need_weights=True),
    feature("window", EVERYONE, (6, 8, 4096, 64), {FLEX: 1.1}, window=(size(256, 1), 0)),
    Workload("attention_decoding", partial(decoding, False), DENSE, {BEST: 1}),
    Workload("attention_decoding_ragged", partial(decoding, True), EVERYONE),
    feature("sentences", SDPA, (782, 8, 32, 64), padding=0.75, dropout_p=0.1),
    feature("causal", DENSE, (6, 8, 4096, 64), causal=True),
    feature("mask", WITH_FLEX, (12, 8, 2048, 64), documents=4),
    feature("grouped", DENSE, (4, 32, 2048, 128), causal=True, key_heads=8),
    Workload("attention_packed", packed, PACKED),
    feature("wide", SDPA, (390, 1, 64, 512), padding=0.75),
    feature("softcap", against(FLEX, *FLASH_MODULES), (12, 8, 2048, 64), causal=True, softcap=30.0),
    feature("sinks", against(FLEX), (12, 8, 2048, 64), causal=True, sinks=True),
    *(against_cudnn("forward", length, 1.0) for length in LENGTHS),
    *(against_cudnn("backward", length, 0.8) for length in LENGTHS),
)
