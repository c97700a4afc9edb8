"""`MultiheadAttention`: torch's habits, and what reaches the attention kernel."""

from unittest import mock

import pytest
import torch

import fastattn
from fastattn.blocks import attention as sublayer
from fastattn.testing import count_work
from tests.helpers import DEVICE, DTYPES, randn
from tests.nn.helpers import (
    HEADS,
    WIDTH,
    assert_matches,
    build,
    causal_mask,
    floats,
    padding,
    twins,
)

KIND = "MultiheadAttention"


def self_attending(x, **keywords):
    return {"query": x, "key": x, "value": x, **keywords}


@pytest.mark.parametrize("dtype", DTYPES)
def test_weights_come_by_default_averaged_over_heads(kernels, dtype):
    inputs = self_attending(randn(2, 7, WIDTH, dtype=dtype), key_padding_mask=padding([7, 4], 7))
    assert_matches(*twins(KIND, dtype=dtype), inputs)


def test_weights_are_those_left_by_dropout(backend):
    ours = build(fastattn.nn, KIND, dropout=0.5, bias=False)
    x = randn(1, 12, WIDTH)
    output, weights = ours(x, x, x, average_attn_weights=False)
    assert 0.3 < (weights == 0).float().mean() < 0.7
    values = (x @ ours.in_proj_weight[2 * WIDTH :].T).view(1, 12, HEADS, -1).transpose(1, 2)
    torch.testing.assert_close(output, ours.out_proj((weights @ values).transpose(1, 2).flatten(2)))
    assert (ours.eval()(x, x, x)[1] > 0).all()


def test_true_means_masked(backend):
    x = randn(1, 4, WIDTH)
    weights = build(fastattn.nn, KIND)(x, x, x, attn_mask=causal_mask(4))[1]
    assert torch.equal(weights[0] == 0, causal_mask(4))


@pytest.mark.parametrize("queries, keys", [(2, 5), (5, 2)])
@pytest.mark.parametrize("mask", ["absent", "wrong"])
def test_the_causal_hint_is_top_left_and_the_mask_unread(backend, queries, keys, mask):
    memory = randn(1, keys, WIDTH)
    inputs = {"query": randn(1, queries, WIDTH), "key": memory, "value": memory, "is_causal": True}
    if mask == "wrong":
        inputs |= {"attn_mask": ~causal_mask(queries, keys), "need_weights": False}
    assert_matches(*twins(KIND), inputs, {"attn_mask": causal_mask(queries, keys)})


@pytest.mark.parametrize("need_weights", [False, True])
def test_appended_keys_stay_visible_to_every_query(backend, need_weights):
    inputs = self_attending(randn(2, 5, WIDTH), is_causal=True, need_weights=need_weights)
    spelled_out = {"attn_mask": causal_mask(5), "is_causal": False}
    assert_matches(*twins(KIND, add_bias_kv=True, add_zero_attn=True), inputs, spelled_out)


@pytest.mark.parametrize("training", [True, False])
def test_a_query_that_sees_no_key_gets_zero_weights(backend, training):
    ours = twins(KIND)[0].train(training)
    x = randn(2, 4, WIDTH)
    with torch.set_grad_enabled(training):
        output, weights = ours(x, x, x, key_padding_mask=padding([4, 0], 4))
    assert not weights[1].any()
    torch.testing.assert_close(output[1], ours.out_proj.bias.expand(4, -1))
    if training:
        assert torch.autograd.grad(output.sum(), x)[0].isfinite().all()


@pytest.mark.parametrize("batch, queries, keys", [(0, 3, 4), (2, 0, 4), (2, 3, 0), (1, 1, 1)])
def test_empty_and_single_sizes(backend, batch, queries, keys):
    ours = build(fastattn.nn, KIND)
    query, memory = randn(batch, queries, WIDTH), randn(batch, keys, WIDTH)
    masks = {
        "attn_mask": randn(batch * HEADS, queries, keys, grad=False),
        "key_padding_mask": randn(batch, keys, grad=False),
    }
    output, weights = ours(query, memory, memory, **masks)
    assert (output.shape, weights.shape) == (query.shape, (batch, queries, keys))
    torch.testing.assert_close(torch.autograd.grad(output.sum(), query)[0], torch.zeros_like(query))


def test_a_learned_padding_mask_gets_its_gradient(backend):
    inputs = self_attending(randn(2, 5, WIDTH), key_padding_mask=randn(2, 5))
    assert_matches(*twins(KIND, add_zero_attn=True), inputs)


def test_causality_and_padding_reach_the_kernel_apart(kernels):
    x, pad = randn(2, 6, WIDTH), floats(padding([6, 3], 6))
    with mock.patch.object(sublayer, "stacked_attention", wraps=sublayer.stacked_attention) as spy:
        build(fastattn.nn, KIND)(x, x, x, pad, False, is_causal=True)
    given = spy.call_args.kwargs
    assert given["causal"] and given["key_padding_mask"].shape == pad.shape
    assert given["attend_mask"] is None and given["bias"] is None


@pytest.mark.interpreter
@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize("cross", [False, True])
def test_one_matmul_for_each_input_and_no_copy_that_torch_does_not_make(
    kernels, batch_first, cross
):
    ours = build(fastattn.nn, KIND, batch_first=batch_first)
    x = randn(3, 3, WIDTH)
    memory, gradient = (randn(3, 3, WIDTH) if cross else x), torch.randn_like(x)
    with count_work.count() as cost:
        ours(x, memory, memory, need_weights=False)[0].backward(gradient)
    ran = {name: n for name, n in cost.launches.items() if not name.startswith("triton:")}
    matmuls = 3 if cross else 2
    # Attention's backward kernel gives `in_proj_bias` its gradient, so only `out_proj` sums.
    assert ran.pop("clone", 0) == batch_first * (1 + cross)
    assert ran == {"addmm": matmuls, "mm": 2 * matmuls, "sum": 1}


def test_out_proj_is_read_and_not_called_as_in_torch(backend):
    ours, stock = twins(KIND)
    for module in (ours, stock):
        module.out_proj.register_forward_hook(lambda module, inputs, output: 2 * output)
    assert_matches(ours, stock, self_attending(randn(1, 4, WIDTH)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_with_appended_keys_and_float32_masks(backend, dtype):
    ours, stock = twins(KIND, add_bias_kv=True, add_zero_attn=True)
    inputs = self_attending(randn(2, 5, WIDTH), attn_mask=randn(5, 5, grad=False))
    with torch.autocast(DEVICE.type, dtype):
        assert_matches(ours, stock, inputs)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_weights_under_autocast_have_torchs_dtype_which_is_float32_on_a_gpu(dtype):
    x = randn(1, 3, WIDTH, dtype=dtype)
    with torch.autocast(DEVICE.type, torch.float16):
        ours, stock = ([t.dtype for t in module(x, x, x)] for module in twins(KIND, dtype=dtype))
    assert ours == stock
