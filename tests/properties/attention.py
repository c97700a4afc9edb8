"""Attention under every combination of options, held to the accuracy rule."""

from contextlib import nullcontext
from unittest import mock

import torch

import fastattn
from fastattn.kernels.attention import tiles
from fastattn.testing.accuracy import assert_accurate
from tests.functional.attention.oracle import (
    as_float,
    check,
    check_packed,
    packed,
    qkv,
    tensor,
    torchs,
)
from tests.helpers import DEVICE, LAYOUTS, randn


def attention(c):
    backend, dtype, (heads, key_heads) = c.backend(), c.dtype(), _heads(c)
    form = c.one_of("form", *["usual"] * 10, "wide", "decoding")
    if form == "decoding":  # enough keys to split
        scores = 1, heads, c.number("queries", 1, 4), c.number("keys", 512, 600)
    else:
        sizes = c.size("queries", 50, 0, 1, 65), c.size("keys", 100, 0, 1, 2, 129)
        scores = c.size("batch", 2), heads, *sizes
    batch, _, queries, keys = scores
    dims = (130, 257, 8) if form == "wide" else (8, 16, 19, 40, 1)
    inputs = qkv(
        queries, keys, c.one_of("dim", *dims), value_dim=c.one_of("value dim", *dims), batch=batch,
        heads=heads, key_heads=key_heads, dtype=dtype, scale=c.one_of("size", 1.0, 1.0, 0.1, 2.0),
    )  # fmt: skip

    def broadcastable(name):
        return [size if c.flag(f"{name} is full") else 1 for size in scores[:3]] + [keys]

    if kind := c.one_of("key_padding_mask", None, None, "bool", "float"):
        padding = ~_blocky((batch, keys))
        inputs["key_padding_mask"] = padding if kind == "bool" else as_float(padding, dtype)
    if c.one_of("attend_mask", False, False, True):
        inputs["attend_mask"] = _blocky(broadcastable("attend_mask"))
    if c.one_of("bias", False, False, True):
        shape = broadcastable("bias")
        bias = randn(*shape, dtype=dtype, grad=False) + as_float(~_blocky(shape), dtype)
        inputs["bias"] = bias.requires_grad_()
    if c.one_of("cache_lengths", False, False, True):
        inputs["cache_lengths"] = tensor([c.number("length", 0, keys) for _ in range(batch)])
    inputs = c.varied(inputs | _options(c, backend, heads, dtype))
    function = c.with_strided_gradients(fastattn.attention)
    with c.settings(backend), _tiles(c, shipped=form != "usual"):
        check(inputs, function, need_weights=c.flag("need_weights"), need_lse=c.flag("need_lse"))


def varlen_attention(c):
    backend, dtype, (heads, key_heads) = c.backend(), c.dtype(), _heads(c)
    pairs = [
        (c.number("queries", least, 40), c.number("keys", least, 80))
        for least in (0, 1, 0)[: c.number("sequences", 2, 3)]
    ]
    dim, margin = c.one_of("dim", 8, 19, 32), c.number("rows outside", 0, 2)
    inputs = packed(*zip(*pairs, strict=True), dim, heads, key_heads, margin, dtype=dtype)
    inputs = c.varied(inputs | _options(c, backend, heads, dtype), LAYOUTS[:-1])
    with c.settings(backend), _tiles(c):
        check_packed(inputs, need_lse=c.flag("need_lse"))


def scaled_dot_product_attention(c):
    backend, dtype = c.backend(), c.dtype()
    leading = [c.number("axis", 1, 2) for _ in range(c.number("leading axes", 0, 3))]
    queries, keys, dim = c.size("queries", 40), c.size("keys", 70), c.one_of("dim", 8, 19)

    def broadcastable(name, shape):
        axes = shape[c.number(f"{name} lacks", 0, len(leading)) :]
        return [1 if c.rarely(f"{name} broadcasts") else size for size in axes]

    inputs = {
        "query": randn(*leading, queries, dim, dtype=dtype),
        "key": randn(*broadcastable("key", leading), keys, dim, dtype=dtype),
        "value": randn(*broadcastable("value", leading), keys, 8, dtype=dtype),
        "scale": c.one_of("scale", None, 0.1),
    }
    kind = c.one_of("attn_mask", None, "causal", "bool", "float")
    if kind in ("bool", "float"):
        shape = *broadcastable("attn_mask", [*leading, queries]), keys
        inputs["attn_mask"] = _blocky(shape) if kind == "bool" else randn(*shape, dtype=dtype)
    inputs = c.varied(inputs) | {"is_causal": kind == "causal"}
    with c.settings(backend):
        assert_accurate(fastattn.scaled_dot_product_attention, _each_step_rounded, inputs)


def _each_step_rounded(**inputs):
    allowed = torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed()
    torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)
    try:
        return torchs(**inputs)
    finally:
        torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(allowed)


def _heads(c):
    return c.one_of("heads, key heads", (1, 1), (2, 2), (2, 1), (3, 1))


def _options(c, backend, heads, dtype):
    def side(name):
        return c.number(name, 0, 50) if c.flag(f"has {name}") else None

    return {
        "causal": c.flag("causal"),
        "window": (side("left"), side("right")) if c.flag("window") else None,
        "scale": c.one_of("scale", None, None, None, 0.1, -0.2, 0.0),
        "dropout_p": c.one_of("dropout_p", 0.0, 0.0, 0.25) if backend == "triton" else 0.0,
        "softcap": c.one_of("softcap", None, None, 2.0, 30.0),
        "sinks": randn(heads, dtype=dtype) if c.one_of("sinks", False, False, True) else None,
    }


def _blocky(shape):
    """A random bool mask with whole runs of False, so that some tiles die."""
    mask = torch.rand(shape, device=DEVICE) > 0.2
    start = int(torch.randint(shape[-1] + 1, ()))
    mask[..., : (shape[-2] + 1) // 2, start : start + 48] = False
    return mask


def _tiles(c, shipped=False):
    sizes = None if shipped else c.one_of("tiles", None, (16, 32), (32, 32), (32, 64), (64, 32))
    if sizes is None:
        return nullcontext()
    return mock.patch.object(tiles, "choose", lambda *_: tiles.Tiles(*sizes, warps=4, stages=2))
