"""Random shapes, strides, dtypes and combinations of options, held to the accuracy rule."""

from unittest import mock

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fastattn
from fastattn.kernels.attention import tiles
from tests.attention.oracle import as_float, check, check_packed, packed, qkv, tensor
from tests.helpers import DEVICE, DTYPES, LAYOUTS, laid_out, randn

sides = st.none() | st.integers(0, 50)
head_counts = st.sampled_from([(1, 1), (2, 2), (2, 1), (3, 1)])
tile_sizes = st.sampled_from([(16, 32), (32, 32), (32, 64), (64, 32)])


def shared_options(draw, heads, dtype):
    return {
        "causal": draw(st.booleans()),
        "window": draw(st.none() | st.tuples(sides, sides)),
        "scale": draw(st.sampled_from([None, None, 0.1, -0.2])),
        "dropout_p": draw(st.sampled_from([0.0, 0.0, 0.25])),
        "softcap": draw(st.sampled_from([None, None, 2.0, 30.0])),
        "sinks": randn(heads, dtype=dtype) if draw(st.booleans()) else None,
    }


def blocky(shape):
    """A random bool mask with whole runs of False, so that some tiles die."""
    mask = torch.rand(shape, device=DEVICE) > 0.2
    start = int(torch.randint(shape[-1] + 1, ()))
    mask[..., : (shape[-2] + 1) // 2, start : start + 48] = False
    return mask


def tiled(sizes):
    return mock.patch.object(tiles, "choose", lambda *_: tiles.Tiles(*sizes, warps=4, stages=2))


@settings(max_examples=30)
@given(st.data())
def test_attention(data):
    draw = data.draw
    torch.manual_seed(draw(st.integers(0, 2**16)))
    dtype, (heads, key_heads) = draw(st.sampled_from(DTYPES)), draw(head_counts)
    scores = (draw(st.integers(1, 2)), heads, draw(st.integers(1, 50)), draw(st.integers(1, 100)))
    batch, _, queries, keys = scores
    dim, value_dim = (draw(st.sampled_from([8, 16, 19, 40])) for _ in range(2))
    inputs = qkv(
        queries, keys, dim, batch=batch, heads=heads, key_heads=key_heads, value_dim=value_dim,
        dtype=dtype,
    )  # fmt: skip

    def broadcastable():
        return [size if draw(st.booleans()) else 1 for size in scores[:3]] + [keys]

    if draw(st.booleans()):
        padding = ~blocky((batch, keys))
        inputs["key_padding_mask"] = as_float(padding, dtype) if draw(st.booleans()) else padding
    if draw(st.booleans()):
        inputs["attend_mask"] = blocky(broadcastable())
    if draw(st.booleans()):
        shape = broadcastable()
        bias = randn(*shape, dtype=dtype, grad=False) + as_float(~blocky(shape), dtype)
        inputs["bias"] = bias.requires_grad_()
    if draw(st.booleans()):
        inputs["cache_lengths"] = tensor([draw(st.integers(0, keys)) for _ in range(batch)])
    inputs = {name: laid_out(t, draw(st.sampled_from(LAYOUTS))) for name, t in inputs.items()}
    inputs |= shared_options(draw, heads, dtype)
    with fastattn.use_backend("triton"), tiled(draw(tile_sizes)):
        check(inputs, need_weights=draw(st.booleans()))


@settings(max_examples=10)
@given(st.data())
def test_varlen_attention(data):
    draw = data.draw
    torch.manual_seed(draw(st.integers(0, 2**16)))
    dtype, (heads, key_heads) = draw(st.sampled_from(DTYPES)), draw(head_counts)
    pairs = st.tuples(st.integers(0, 40), st.integers(0, 80))
    lengths = zip((9, 12), *draw(st.lists(pairs, min_size=1, max_size=2)), strict=True)
    dim, margin = draw(st.sampled_from([8, 19, 32])), draw(st.integers(0, 2))
    inputs = packed(*lengths, dim, heads, key_heads, margin, dtype=dtype)
    for name in ("query", "key", "value"):
        inputs[name] = laid_out(inputs[name], draw(st.sampled_from(LAYOUTS[:-1])))
    with fastattn.use_backend("triton"), tiled(draw(tile_sizes)):
        check_packed(inputs, **shared_options(draw, heads, dtype))
