"""Drawn constructor options and calls, against torch's slow path."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

import fastattn
from tests.helpers import DEVICE, randn
from tests.nn.helpers import WIDTH, assert_infers, assert_matches, causal_mask, floats, twins

ACTIVATIONS = ["relu", "gelu", F.silu, nn.GELU("tanh"), partial(F.gelu, approximate="tanh"), F.mish]
DENSE = [None, None, "bool", "float", "bool 3-D", "float 3-D", "causal", "hinted", "hint alone"]
PADDING = [None, "bool", "infinite", "finite"]


class Call:
    """Draws one call's tensors, for our module and, where torch needs more, for the stock one."""

    def __init__(self, c, heads):
        self.c, self.heads = c, heads
        self.batch_first = c.flag("batch_first")
        self.batch = c.one_of("batch", 2, 1, None)
        self.inputs, self.stock_inputs = {}, {}

    def sequences(self, length, width=WIDTH):
        if self.batch is None:
            return randn(length, width)
        return randn(*((self.batch, length) if self.batch_first else (length, self.batch)), width)

    def masks(self, dense, padding, hint, queries, keys):
        """The first key stays visible: torch's weights are NaN for a query that sees none."""
        kind = self.c.one_of(dense, *DENSE)
        if kind in ("causal", "hinted"):
            self.inputs[dense] = causal_mask(queries, keys)
        elif kind == "hint alone":
            self.stock_inputs[dense] = causal_mask(queries, keys)
        elif kind is not None:
            shape = ((self.batch or 1) * self.heads,) * ("3-D" in kind) + (queries, keys)
            learned = "float" in kind and self.c.flag("learned")
            self.inputs[dense] = randn(*shape, grad=learned) if "float" in kind else _holes(shape)
        if kind in ("hinted", "hint alone"):
            self.inputs[hint] = True

        kind = self.c.one_of(padding, *PADDING)
        shape = (keys,) if self.batch is None else (self.batch, keys)
        if kind == "finite":
            self.inputs[padding] = randn(*shape, grad=False)
        elif kind is not None:
            self.inputs[padding] = _holes(shape) if kind == "bool" else floats(_holes(shape))

    def check(self, ours, stock):
        backend = self.c.backend()
        with fastattn.use_backend(backend), fastattn.explain() as log:
            self._compare(ours, stock)
        assert {choice.backend for choice in log if choice.op != "feed_forward"} == {backend}

    def _compare(self, ours, stock):
        if self.c.flag("inference"):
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


def multihead_attention(c):
    call = Call(c, heads=c.one_of("heads", 2, 1))
    flags = {name: c.flag(name) for name in ("bias", "add_bias_kv", "add_zero_attn")}
    sharing = c.one_of("sharing", "self", "memory", "query and key", "none", "widths")
    widths = {"kdim": 12, "vdim": c.one_of("vdim", 12, 20)} if sharing == "widths" else {}
    ours, stock = twins(
        "MultiheadAttention", heads=call.heads, batch_first=call.batch_first, **flags, **widths
    )
    queries = keys = c.number("queries", 3, 9)
    query = key = call.sequences(queries)
    if sharing not in ("self", "query and key"):
        keys = c.number("keys", 3, 9)
        key = call.sequences(keys, stock.kdim)
    value = key if sharing in ("self", "memory") else call.sequences(keys, stock.vdim)
    call.inputs |= {"query": query, "key": key, "value": value}
    call.inputs["need_weights"] = c.flag("need_weights")
    call.inputs["average_attn_weights"] = c.flag("average_attn_weights")
    call.masks("attn_mask", "key_padding_mask", "is_causal", queries, keys)
    call.stock_inputs["is_causal"] = False  # given the hint, torch may hide the appended keys
    call.check(ours, stock)


def transformer_layers(c):
    _transformer(c, c.one_of("kind", "TransformerEncoderLayer", "TransformerDecoderLayer"))


def transformer_stacks(c):
    _transformer(c, c.one_of("kind", "TransformerEncoder", "TransformerDecoder", "Transformer"))


def _transformer(c, kind):
    call = Call(c, heads=c.one_of("heads", 2, 1))
    options = {name: c.flag(name) for name in ("bias", "norm_first", "norm")}
    ours, stock = twins(
        kind,
        heads=call.heads,
        batch_first=call.batch_first,
        layers=1 if kind == "Transformer" else 2,
        activation=c.one_of("activation", *ACTIVATIONS),
        layer_norm_eps=c.one_of("eps", 1e-5, 0.1),
        **options,
    )
    sources, targets = c.number("sources", 3, 9), c.number("targets", 3, 9)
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
