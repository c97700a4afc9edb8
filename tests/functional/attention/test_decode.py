"""A few queries against a long cache."""

import pytest
import torch

import fastattn
from tests.functional.attention.oracle import check, qkv, right_padding, tensor
from tests.helpers import DEVICE, DTYPES, randn


@pytest.mark.parametrize(
    "dtype", [pytest.param(DTYPES[0], marks=pytest.mark.portable), *DTYPES[1:]]
)
def test_split_keys(kernels, dtype):
    inputs = qkv(1, 800, batch=3, heads=4, key_heads=1, dtype=dtype, grad=False)
    check(inputs, cache_lengths=tensor([700, 5, 0]))
    assert kernels == ["attention_forward", "attention_merge"]


@pytest.mark.slow
def test_every_option_at_once_with_gradients(kernels):
    half = {"dtype": torch.bfloat16}
    attend = torch.rand(3, 2, 520, device=DEVICE) > 0.2
    attend[:2, :, 320:448] = False  # dead for two of the heads that share a tile
    check(
        qkv(2, 520, heads=3, key_heads=1, **half),
        cache_lengths=tensor([500]), causal=True, window=(300, None), attend_mask=attend,
        key_padding_mask=right_padding([490], 520), bias=randn(3, 1, 520, **half), softcap=4.0,
        sinks=randn(3, **half), need_weights=True,
    )  # fmt: skip
    assert "attention_merge" in kernels


@pytest.mark.parametrize("dim", [16, 144], ids=["narrow", "wide"])
def test_a_heavy_sink_counts_once_among_the_splits(kernels, dim):
    inputs = qkv(1, 512, dim, heads=2, key_heads=1, grad=False)
    check(inputs, sinks=tensor([3.0, 5.0]), cache_lengths=tensor([40]))
    assert "attention_merge" in kernels


def test_a_group_that_spans_several_tiles(kernels):
    inputs = qkv(7, 70, heads=10, key_heads=2, dtype=torch.float16, grad=False)
    check(inputs, causal=True, window=(40, 0), sinks=randn(10, dtype=torch.float16, grad=False))


def test_a_wide_head(kernels):
    check(qkv(1, 512, 300, dtype=torch.float16, grad=False), cache_lengths=tensor([100]))
    assert "attention_merge" in kernels


def test_splits_whose_scores_are_all_finfo_min(kernels):
    padding = torch.full((2, 520), torch.finfo(torch.float32).min, device=DEVICE)
    padding[1, 500:] = 0
    check(qkv(1, 520, batch=2, grad=False), key_padding_mask=padding)


@pytest.mark.gpu
def test_a_graph_replays_a_step_as_the_cache_grows(kernels):
    inputs = qkv(1, 2048, 64, heads=4, key_heads=1, dtype=torch.float16, grad=False)
    lengths = tensor([10])
    fastattn.attention(**inputs, cache_lengths=lengths)  # compiles
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = fastattn.attention(**inputs, cache_lengths=lengths)
    lengths.fill_(1500)
    graph.replay()
    assert torch.equal(output, fastattn.attention(**inputs, cache_lengths=lengths))
