"""A caller may change its tensors in place before backward wherever torch lets it."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import fastattn
from tests.helpers import DEVICE, randn
from tests.nn.helpers import KINDS, WIDTH, build, causal_mask, floats, padding, tensors

CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def assert_as_forgiving(ours, stock, *leaves):
    """Each input and the output is changed after the call, and then backward has to be torch's."""
    results = []
    for function in (stock, ours):
        inputs = [leaf * 1 for leaf in leaves]
        output = tensors(function(*inputs))[0]
        for tensor in (output, *inputs):
            tensor += 1
        results.append((output, torch.autograd.grad(output.sin().sum(), leaves)))
    assert_close(*results, **CLOSE)


def calling(model, pad):
    def call(x, memory):
        if isinstance(model, nn.MultiheadAttention):
            return model(x, x, x)[0] + model(x, memory, memory, need_weights=False)[0]
        if isinstance(model, nn.Transformer):
            return model(memory, x, src_key_padding_mask=pad, memory_key_padding_mask=pad)
        if hasattr(getattr(model, "layers", [model])[0], "multihead_attn"):
            return model(x, memory, memory_key_padding_mask=pad)
        return model(x) + memory

    return call


@pytest.mark.parametrize("kind", KINDS)
def test_the_inputs_of_a_batch_first_module(backend, kind):
    stock = build(nn, kind, layers=1)
    ours = fastattn.convert(copy.deepcopy(stock))
    assert_as_forgiving(calling(ours, None), calling(stock, None), *randn(2, 2, 3, WIDTH))


SLICES = {
    "features": np.s_[..., :WIDTH],
    "every other feature": np.s_[..., ::2],
    "tokens": np.s_[:, :3, :WIDTH],
    "every other token": np.s_[:, ::2, :WIDTH],
}


@pytest.mark.parametrize("part", SLICES.values(), ids=SLICES)
@pytest.mark.parametrize("kind", ["MultiheadAttention", "TransformerDecoderLayer"])
def test_inputs_that_are_slices(backend, kind, part):
    stock = build(nn, kind, layers=1)

    def sliced(model):
        return lambda x, memory: calling(model, None)(x[part], memory[part])

    ours = fastattn.convert(copy.deepcopy(stock))
    assert_as_forgiving(sliced(ours), sliced(stock), *randn(2, 2, 4, 2 * WIDTH))


def test_a_side_that_an_unpadded_decoder_does_not_gather(backend):
    stock, pad = build(nn, "TransformerDecoder", layers=1), padding([3, 2], 3)
    ours = fastattn.convert(copy.deepcopy(stock), unpad=True)
    assert_as_forgiving(calling(ours, pad), calling(stock, pad), *randn(2, 2, 3, WIDTH))

    def padded_target(model):
        return lambda x, memory: model(x, memory, tgt_key_padding_mask=pad)[~pad]

    assert_as_forgiving(padded_target(ours), padded_target(stock), *randn(2, 2, 3, WIDTH))


@pytest.mark.parametrize("options", [{}, {"token_budget": 6}])
def test_a_mask_beside_its_hint(backend, options):
    stock, pad = build(nn, "TransformerEncoder", layers=1), padding([3, 2], 3)
    x, results = randn(2, 3, WIDTH), []
    for model in (stock, fastattn.convert(copy.deepcopy(stock), **options)):
        mask = floats(causal_mask(3))
        output = model(x, mask, floats(pad), True)[~pad]
        mask.zero_()
        results.append(torch.autograd.grad(output.sin().sum(), x))
    assert_close(*results, **CLOSE)


def test_an_input_that_a_linear_layer_would_copy(backend):
    x, (w1, w2, w3) = randn(3, 2, 8), randn(3, 8, 8)
    assert_as_forgiving(
        lambda x: fastattn.feed_forward(x.transpose(0, 1), w1, None, w2, None),
        lambda x: F.linear(F.linear(x.transpose(0, 1), w1).relu(), w2),
        x,
    )
    assert_as_forgiving(
        lambda x: fastattn.gated_feed_forward(x.transpose(0, 1), w1, w2, w3),
        lambda x: F.linear(F.silu(F.linear(y := x.transpose(0, 1), w1)) * F.linear(y, w2), w3),
        x,
    )


@pytest.mark.parametrize(
    ("ours", "stock"),
    [(fastattn.add_layer_norm, F.layer_norm), (fastattn.add_rms_norm, F.rms_norm)],
)
def test_both_terms_of_a_norms_sum(backend, ours, stock):
    assert_as_forgiving(
        lambda x, residual: ours(x, residual, eps=1e-5) * 1,
        lambda x, residual: stock(x + residual, (8,), eps=1e-5) * 1,
        *randn(2, 3, 8),
    )


@pytest.mark.gpu
def test_a_half_precision_input_of_a_norm_under_autocast(backend):
    x, gradients = randn(3, 8, dtype=torch.bfloat16), []
    for norm in (lambda h: F.layer_norm(h, (8,)), lambda h: fastattn.add_layer_norm(h, None)):
        with torch.autocast("cuda", torch.bfloat16):
            h = x * 1
            h += norm(h)
        gradients.append(torch.autograd.grad(h.sin().sum(), x))
    assert_close(*gradients, rtol=0.05, atol=0.05)


def test_the_states_under_a_frozen_head(backend):
    weight, target = randn(5, 8, grad=False), torch.tensor([0, 4, 2], device=DEVICE)
    assert_as_forgiving(
        lambda x: fastattn.linear_cross_entropy(x, weight, target) * 1,
        lambda x: F.cross_entropy(F.linear(x, weight), target) * 1,
        randn(3, 8),
    )


@pytest.mark.parametrize("alignment", ["global", "local-m", "local-p"])
@pytest.mark.parametrize("score", ["general", "concat"])
@pytest.mark.parametrize("queries", [(2,), (2, 2)])
def test_the_context_of_a_recurrent_attention(backend, score, alignment, queries):
    layer = fastattn.nn.LuongAttention(4, score=score, alignment=alignment, device=DEVICE)
    query, keys, gradients = randn(*queries, 4), randn(2, 3, 4), []
    for in_place in (False, True):
        context = layer(query, layer.prepare(keys), step=0)[0]
        context = context.add_(query) if in_place else context + query
        gradients.append(torch.autograd.grad(context.sin().sum(), (query, keys)))
    assert_close(*gradients)
