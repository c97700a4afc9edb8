"""The two ways in which a maximum goes wrong: it takes in a stray 0, or it drops a NaN."""

from functools import partial

import pytest
import torch

import fastattn
from fastattn.functional.local_attention import local_attention
from fastattn.testing.accuracy import assert_accurate
from tests.functional.attention.oracle import check, qkv, tensor
from tests.functional.rnn_attention import formulas
from tests.helpers import DEVICE, randn

FAR_BELOW = -200.0  # its exponential is 0 in float32


@pytest.mark.parametrize(("queries", "keys"), [(1, 520), (3, 40)], ids=["split", "whole"])
def test_attention_scores_far_below_zero(kernels, queries, keys):
    """The short cache leaves one split, and the end of a tile, with no keys."""
    bias = torch.full((keys,), FAR_BELOW, device=DEVICE)
    check(qkv(queries, keys, grad=False), bias=bias, cache_lengths=tensor([5]))
    assert ("attention_merge" in kernels) == (queries == 1)


@pytest.mark.parametrize("queries", [1, 2], ids=["step", "many"])
def test_additive_scores_far_below_zero(kernels, queries):
    """Such scores are coarsely rounded, so it takes many for their errors to average out."""
    inputs = formulas.inputs(6, queries, 13, 12, 4)
    inputs["query"].data[..., 0], inputs["score_weight"].data[0] = 30, FAR_BELOW
    assert_accurate(fastattn.additive_attention, formulas.additive, inputs)


def test_logits_far_below_zero(kernels):
    x, weight, target = randn(2, 4), randn(5, 4), tensor([0, 4])
    loss = partial(fastattn.linear_cross_entropy, x, weight, target)
    lowered = loss(torch.full((5,), FAR_BELOW, device=DEVICE))
    torch.testing.assert_close(lowered, loss(), rtol=0, atol=1e-4)


def calls():
    """Each takes (1, 2, 16) numbers, and gives a row for each of the two."""
    other, square = (randn(*shape, dtype=torch.float16) for shape in ((1, 520, 16), (16, 16)))
    few, vector = other[:, :3], square[0]
    return {
        "relu": lambda x: fastattn.feed_forward(x, square, None, square, None),
        "layer_norm": lambda x: fastattn.add_layer_norm(x, None),
        "loss": lambda x: fastattn.linear_cross_entropy(
            x, square, tensor([[0, 1]]), reduction="none"
        ),
        "attention": lambda x: fastattn.attention(x[None], few[None], few[None], softcap=5.0),
        "decoding": lambda x: fastattn.attention(x[None], other[None], other[None]),
        "additive": lambda x: fastattn.additive_attention(x, few, few, vector),
        "local": lambda x: local_attention(x, few, few, half_window=1)[0],
    }


@pytest.mark.filterwarnings("ignore:All-NaN slice")
@pytest.mark.parametrize("name", list(calls()))
def test_nan_reaches_its_own_row_and_no_other(kernels, name):
    x = randn(1, 2, 16, dtype=torch.float16, grad=False)
    x[0, 1, 3] = torch.nan
    spoiled = calls()[name](x).reshape(2, -1).isnan()
    assert not spoiled[0].any() and spoiled[1].all()
