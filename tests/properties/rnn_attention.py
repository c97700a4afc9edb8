"""Additive and local attention, and the layers on them, against the papers' formulas as loops."""

from functools import partial

import torch
from torch.func import functional_call

import fastattn
from fastattn.functional.local_attention import local_attention as local
from fastattn.testing.accuracy import assert_accurate
from tests.functional.rnn_attention import formulas
from tests.helpers import DEVICE, randn


def additive_attention(c):
    batch, queries, keys = c.size("batch", 2), c.one_of("queries", 1, 1, 2, 5, 10), _keys(c)
    inputs = _inputs(c, batch, queries, keys, scale=c.one_of("size", 1.0, 1.0, 0.01, 8.0))
    if c.flag("padded"):
        inputs["key_padding_mask"] = torch.rand(batch, keys, device=DEVICE) < 0.4
    inputs = c.varied(inputs) | {"need_weights": c.flag("need_weights")}
    function = c.with_strided_gradients(fastattn.additive_attention)
    with c.settings(c.backend()):
        assert_accurate(function, formulas.additive, inputs)


def local_attention(c):
    batch, queries, keys = c.size("batch", 2), c.size("queries", 4), _keys(c)
    inputs = _inputs(c, batch, queries, keys, scale=0.5)
    if c.flag("dot score"):
        inputs["score_weight"] = None
    if c.flag("padded"):
        inputs["lengths"] = torch.randint(keys + 1, (batch,), device=DEVICE)
    if c.flag("predicted"):
        inputs["centres"] = (torch.rand(batch, queries, device=DEVICE) * keys).requires_grad_()
    inputs = c.varied(inputs)
    inputs |= {"half_window": c.size("half_window", 20), "step": c.number("step", 0, 9)}
    function = c.with_strided_gradients(partial(local, need_weights=True))
    with c.settings(c.backend()):
        assert_accurate(function, formulas.local, inputs)


def rnn_layers(c):
    score = c.one_of("score", "bahdanau", "dot", "general", "concat")
    width = c.number("query_dim", 4, 24)
    key_width = width if score == "dot" else c.number("key_dim", 4, 24)
    options = {"score": "concat", "alignment": "global", "half_window": 1}
    if score == "bahdanau":
        layer = fastattn.nn.BahdanauAttention(width, key_width)
    else:
        alignment = c.one_of("alignment", "global", "local-m", "local-p")
        options = {"score": score, "alignment": alignment, "half_window": c.size("half_window", 6)}
        layer = fastattn.nn.LuongAttention(width, key_width, **options)
    batch, queries, keys = c.size("batch", 2), c.size("queries", 4), c.number("keys", 2, 20)
    padding = formulas.padding_of([c.number("length", 1, keys) for _ in range(batch)], keys)
    parameters = dict(layer.to(DEVICE).named_parameters())

    def fused(query, keys, **parameters):
        call = {"key_padding_mask": padding, "need_weights": True, "step": 0}
        return functional_call(layer, parameters, (query, keys), call)

    def formula(query, keys, **parameters):
        return formulas.layer(query, keys, padding, parameters, **options)

    inputs = {"query": randn(batch, queries, width), "keys": randn(batch, keys, key_width)}
    with fastattn.use_backend(c.backend()):
        assert_accurate(fused, formula, c.varied(inputs) | parameters)


def _keys(c):
    return c.size("keys", 40, 1, 2, 129)


def _inputs(c, *sizes, scale):
    return formulas.inputs(*sizes, c.size("dim", 70), c.size("value dim", 40), c.dtype(), scale)
