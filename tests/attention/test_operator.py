"""The operator, as torch's compiler sees it."""

import pytest
import torch

import fastattn
from tests.attention.oracle import assert_identical, packed, qkv, results, right_padding
from tests.helpers import randn


@pytest.mark.parametrize("stacked", [False, True])
def test_opcheck(kernels, stacked):
    inputs = (randn(3, 2, 1, 5, 16), None, None) if stacked else qkv(5, 5, batch=2).values()
    masks = (randn(5, 5), right_padding([5, 2], 5), randn(1), None, None, None, None)
    seed = masks[1].new_ones(1, dtype=torch.int64)
    options = (5, 5, None, 0, None, None, 0.2, None, False, "mean" if stacked else "none")
    torch.library.opcheck(torch.ops.fastattn.attention.default, (*inputs, *masks, seed, *options))


def padded_call(length):
    return fastattn.attention, qkv(length, length + 3, batch=2, heads=3, key_heads=1) | {
        "key_padding_mask": right_padding([length, 2], length + 3),
        "bias": randn(length, length + 3),
        "causal": True,
        "dropout_p": 0.2,
    }


def drop_in_call(length):
    attend = ~right_padding([length, 2], length)[:, None, None]
    return fastattn.scaled_dot_product_attention, qkv(length, length, batch=2) | {
        "attn_mask": attend
    }


def packed_call(length):
    return fastattn.varlen_attention, packed([length, 4], [4, length + 2]) | {"window": (3, 1)}


@pytest.mark.parametrize("make", [padded_call, drop_in_call, packed_call])
def test_one_compiled_graph_serves_every_length(backend, make):
    torch.compiler.reset()
    compiled = torch.compile(make(5)[0], backend="aot_eager", fullgraph=True, dynamic=True)
    for length, stance in ((7, "default"), (19, "fail_on_recompile")):
        function, inputs = make(length)
        torch.manual_seed(1)
        expected = results(inputs, function)
        torch.manual_seed(1)
        with torch.compiler.set_stance(stance):
            assert_identical(results(inputs, compiled), expected)
