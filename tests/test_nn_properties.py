"""Drawn constructor options and calls, against torch's slow path."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import fastattn
from tests.helpers import DEVICE, randn
from tests.nn_helpers import WIDTH, assert_infers, assert_matches, floats, future, twins

ACTIVATIONS = ["relu", "gelu", F.silu, nn.GELU("tanh"), partial(F.gelu, approximate="tanh"), F.mish]
DENSE = [None, None, "bool", "float", "bool 3-D", "float 3-D", "causal", "hinted", "hint alone"]
PADDING = [None, "bool", "infinite", "finite"]
EXAMPLES = {"reference": 150, "triton": 18}


class Call:
    """Draws one call's tensors, for our module and, where torch needs more, for the stock one."""

    def __init__(self, draw, heads):
        self.draw, self.heads = draw, heads
        self.batch_first = draw(st.booleans(), "batch_first")
        self.batch = draw(st.sampled_from([2, 1, None]), "batch")
        self.inputs, self.stock_inputs = {}, {}
        torch.manual_seed(draw(st.integers(0, 99), "seed"))

    def sequences(self, length, width=WIDTH):
        if self.batch is None:
            return randn(length, width)
        return randn(*((self.batch, length) if self.batch_first else (length, self.batch)), width)

    def masks(self, dense, padding, hint, queries, keys):
        """The first key stays visible: torch's weights are NaN for a query that sees none."""
        kind = self.draw(st.sampled_from(DENSE), dense)
        if kind in ("causal", "hinted"):
            self.inputs[dense] = future(queries, keys)
        elif kind == "hint alone":
            self.stock_inputs[dense] = future(queries, keys)
        elif kind is not None:
            shape = ((self.batch or 1) * self.heads,) * ("3-D" in kind) + (queries, keys)
            learned = "float" in kind and self.draw(st.booleans(), "learned")
            self.inputs[dense] = randn(*shape, grad=learned) if "float" in kind else _holes(shape)
        if kind in ("hinted", "hint alone"):
            self.inputs[hint] = True

        kind = self.draw(st.sampled_from(PADDING), padding)
        shape = (keys,) if self.batch is None else (self.batch, keys)
        if kind == "finite":
            self.inputs[padding] = randn(*shape, grad=False)
        elif kind is not None:
            self.inputs[padding] = _holes(shape) if kind == "bool" else floats(_holes(shape))

    def check(self, ours, stock):
        if self.draw(st.booleans(), "inference"):
            for module in ours.modules():  # its zeros over the padding have a test of their own
                if hasattr(module, "use_nested_tensor"):
                    module.use_nested_tensor = False
            assert_infers(ours.eval(), stock.eval(), self.inputs, self.stock_inputs)
        else:
            assert_matches(ours, stock, self.inputs, self.stock_inputs)


def _holes(shape):
    mask = torch.rand(shape) < 0.4
    mask[..., 0] = False
    return mask.to(DEVICE)


def attention_property(draw):
    call = Call(draw, heads=draw(st.sampled_from([2, 1]), "heads"))
    flags = {name: draw(st.booleans(), name) for name in ("bias", "add_bias_kv", "add_zero_attn")}
    sharing = draw(
        st.sampled_from(["self", "memory", "query and key", "none", "widths"]), "sharing"
    )
    widths = {"kdim": 12, "vdim": draw(st.sampled_from([12, 20]))} if sharing == "widths" else {}
    ours, stock = twins(
        "MultiheadAttention", heads=call.heads, batch_first=call.batch_first, **flags, **widths
    )
    queries = keys = draw(st.integers(3, 9), "queries")
    query = key = call.sequences(queries)
    if sharing not in ("self", "query and key"):
        keys = draw(st.integers(3, 9), "keys")
        key = call.sequences(keys, stock.kdim)
    value = key if sharing in ("self", "memory") else call.sequences(keys, stock.vdim)
    call.inputs |= {"query": query, "key": key, "value": value}
    call.inputs["need_weights"] = draw(st.booleans(), "need_weights")
    call.inputs["average_attn_weights"] = draw(st.booleans(), "average_attn_weights")
    call.masks("attn_mask", "key_padding_mask", "is_causal", queries, keys)
    call.stock_inputs["is_causal"] = False  # given the hint, torch may hide the appended keys
    call.check(ours, stock)


def transformer_property(draw, kinds):
    kind = draw(st.sampled_from(kinds), "kind")
    call = Call(draw, heads=draw(st.sampled_from([2, 1]), "heads"))
    options = {name: draw(st.booleans(), name) for name in ("bias", "norm_first", "norm")}
    ours, stock = twins(
        kind,
        heads=call.heads,
        batch_first=call.batch_first,
        layers=1 if kind == "Transformer" else 2,
        activation=draw(st.sampled_from(ACTIVATIONS), "activation"),
        layer_norm_eps=draw(st.sampled_from([1e-5, 0.1]), "eps"),
        **options,
    )
    sources, targets = draw(st.integers(3, 9), "sources"), draw(st.integers(3, 9), "targets")
    if "Decoder" in kind:
        call.inputs["memory"] = call.sequences(sources)
    else:
        call.inputs["src"] = call.sequences(sources)
        dense = "mask" if kind == "TransformerEncoder" else "src_mask"
        hint = "src_is_causal" if kind == "Transformer" else "is_causal"
        call.masks(dense, "src_key_padding_mask", hint, sources, sources)
    if "Encoder" not in kind:
        call.inputs["tgt"] = call.sequences(targets)
        call.masks("tgt_mask", "tgt_key_padding_mask", "tgt_is_causal", targets, targets)
        call.masks("memory_mask", "memory_key_padding_mask", "memory_is_causal", targets, sources)
    call.check(ours, stock)


PROPERTIES = {
    "attention": (attention_property, 1),
    "layers": (
        partial(transformer_property, kinds=["TransformerEncoderLayer", "TransformerDecoderLayer"]),
        2,
    ),
    "stacks": (
        partial(
            transformer_property, kinds=["TransformerEncoder", "TransformerDecoder", "Transformer"]
        ),
        3,
    ),
}


@pytest.mark.parametrize("family", PROPERTIES)
def test_drawn_options_and_calls_match_the_slow_path(family, backend):
    check, cost = PROPERTIES[family]

    @settings(max_examples=EXAMPLES[backend] // cost)
    @given(st.data())
    def run(data):
        with fastattn.explain() as log:
            check(data.draw)
        assert {choice.backend for choice in log if choice.op != "feed_forward"} == {backend}

    run()
