"""Each feature of attention, forward and backward. Decoding is forward alone.

The dense causal kernels are also timed each way by themselves, at lengths from 2k to 16k.
"""

from dataclasses import replace
from functools import partial
from itertools import accumulate

import torch

import fastattn
from benchmarks import attention_rivals as rivals
from benchmarks.harness import (
    COMPILED,
    DEVICE,
    FLEX,
    Problem,
    Workload,
    calling,
    compiling,
    random,
    right_padding,
    size,
    suite,
)
from benchmarks.summary import BEST, KERNELS, OURS, STOCK
from fastattn.reference.attention import additive_mask

# For each head dim: 2 matmuls forward, and 5 backward with the scores recomputed.
FLOPS_BY_PASS = {"forward": 4, "backward": 10}
FLOPS_A_PAIR = sum(FLOPS_BY_PASS.values())
FLASH_MODULES = {"flash-attn": "flash_attn", "flash-attn-3": "flash_attn_interface"}


def with_backends(ours, stock):
    forced = {name: partial(rivals.on_backend, b, stock) for name, b in rivals.BACKENDS.items()}
    return {OURS: calling(ours), STOCK: stock, COMPILED: compiling(stock), **forced}


def kernels(**inputs):
    """Our kernels, on a call that `auto` hands to PyTorch."""
    return fastattn.use_backend("triton")(partial(fastattn.attention, **inputs))


SDPA = with_backends(fastattn.attention, rivals.sdpa)
UNFUSED = {OURS: calling(fastattn.attention), STOCK: rivals.unfused}
UNFUSED |= {COMPILED: compiling(rivals.unfused)}
WITH_FLASH = {name: partial(rivals.flash_attn, module) for name, module in FLASH_MODULES.items()}
WITH_FLEX = {FLEX: rivals.flex}  # it has no dropout, no weights, and no head wider than 256
EVERYONE = SDPA | WITH_FLEX | WITH_FLASH
DENSE = EVERYONE | {KERNELS: kernels}
PACKED = with_backends(fastattn.varlen_attention, rivals.jagged)
PACKED |= {"varlen": rivals.varlen, FLEX: rivals.packed_flex}
PACKED |= {name: partial(rivals.packed_flash_attn, m) for name, m in FLASH_MODULES.items()}


def training(shape, options, key_heads=None, dropout_p=0.0):
    """`shape` is (batch, heads, length, dim), and `options` makes the other arguments."""
    batch, heads, length, dim = size(shape, (1, 2 if key_heads else 1, 16, 16))
    query = random(batch, heads, length, dim)
    key_heads = size(key_heads or heads, 1)
    key, value = (random(batch, key_heads, length, dim) for _ in range(2))
    inputs = options(batch, heads, length) if callable(options) else options
    names = ("causal", "window", "key_padding_mask", "attend_mask")
    mask = additive_mask(query, key, **{name: inputs[name] for name in names if name in inputs})
    visible = 1.0 if mask is None else float((mask == 0).float().mean())
    flops = int(FLOPS_A_PAIR * dim * batch * heads * length**2 * visible)
    inputs = {"query": query, "key": key, "value": value, **inputs}
    return Problem(inputs, flops=flops, dropout_p=dropout_p)


def padding(batch, heads, length):
    return {"key_padding_mask": right_padding(batch, length, length // 4)}


def documents(batch, heads, length):
    """Each row holds about four documents, which don't see each other."""
    document = (torch.rand(batch, length, device=DEVICE) < 3 / length).cumsum(1)
    return {"attend_mask": document[:, None, :, None] == document[:, None, None, :]}


def bias(batch, heads, length):
    return {"bias": random(1, heads, length, length)}


def window(batch, heads, length):
    return {"window": (length // 16, 0)}


def sinks(batch, heads, length):
    return {"causal": True, "sinks": random(heads)}


def packed():
    lengths, heads, dim = size(([8 + n * 37 % 241 for n in range(196)], 8, 64), ([9, 4], 1, 16))
    offsets = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=DEVICE)
    inputs = {name: random(sum(lengths), heads, dim) for name in ("query", "key", "value")}
    inputs |= {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets}
    inputs |= {"max_seqlen_q": max(lengths), "max_seqlen_k": max(lengths)}
    return Problem(inputs, flops=FLOPS_A_PAIR * dim * heads * sum(n * n for n in lengths))


def decoding(ragged):
    batch, key_heads, keys, dim = size((16, 8, 4096, 128), (1, 1, 80, 16))
    inputs = {"query": random(batch, 4 * key_heads, 1, dim, grad=False)}
    inputs |= {name: random(batch, key_heads, keys, dim, grad=False) for name in ("key", "value")}
    filled = batch * keys
    if ragged:
        inputs["cache_lengths"] = (~right_padding(batch, keys, keys // 8)).sum(1)
        filled = int(inputs["cache_lengths"].sum())
    return Problem(inputs, bytes=2 * filled * key_heads * dim * inputs["key"].element_size())


def feature(name, contenders, *problem, targets=None, **keywords):
    build = partial(training, *problem, **keywords)
    return Workload(f"attention_{name}", build, contenders, targets or {})


def one_pass(which, length):
    problem = training((32_768 // length, 8, length, 64), CAUSAL)
    for name in ("query", "key", "value"):
        problem.inputs[name].requires_grad_(which == "backward")
    return replace(problem, flops=problem.flops // FLOPS_A_PAIR * FLOPS_BY_PASS[which])


def against_cudnn(which, length, target):
    # Unfused scores of 16k by 16k would fill the GPU's memory.
    contenders = {name: contender for name, contender in DENSE.items() if name != "math"}
    return Workload(
        f"causal_{which}_{length // 1024}k", partial(one_pass, which, length), contenders,
        {"cudnn": target}, subject=KERNELS, backward_only=which == "backward",
    )  # fmt: skip


CAUSAL, SOFTCAP = {"causal": True}, {"causal": True, "softcap": 30.0}
LENGTHS = 2048, 4096, 8192, 16_384
test_attention = suite(
    feature("padding_dropout", SDPA, (98, 8, 256, 64), padding, dropout_p=0.1, targets={STOCK: 2}),
    feature("bias", SDPA | WITH_FLEX, (24, 8, 1024, 64), bias, targets={STOCK: 1.5}),
    feature("weights", UNFUSED, (48, 8, 512, 64), {"need_weights": True}, targets={STOCK: 2}),
    feature("window", EVERYONE, (6, 8, 4096, 64), window, targets={FLEX: 1.1}),
    Workload("attention_decoding", partial(decoding, False), DENSE, {BEST: 1}),
    Workload("attention_decoding_ragged", partial(decoding, True), EVERYONE),
    feature("sentences", SDPA, (782, 8, 32, 64), padding, dropout_p=0.1),
    feature("causal", DENSE, (6, 8, 4096, 64), CAUSAL),
    feature("mask", SDPA | WITH_FLEX, (12, 8, 2048, 64), documents),
    feature("grouped", DENSE, (4, 32, 2048, 128), CAUSAL, key_heads=8),
    Workload("attention_packed", packed, PACKED),
    feature("wide", SDPA, (390, 1, 64, 512), padding),
    feature("softcap", UNFUSED | WITH_FLEX | WITH_FLASH, (12, 8, 2048, 64), SOFTCAP),
    feature("sinks", UNFUSED | WITH_FLEX, (12, 8, 2048, 64), sinks),
    *(against_cudnn("forward", length, 1.0) for length in LENGTHS),
    *(against_cudnn("backward", length, 0.8) for length in LENGTHS),
)
