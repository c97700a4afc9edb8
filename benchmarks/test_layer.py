"""A training pass of the base Transformer's layers on 25,000 tokens, with dropout 0.1."""

from functools import partial

import torch

import fastattn
from benchmarks.harness import DEVICE, loaded, random, right_padding, size, suite
from fastattn.bench.contenders import COMPILED, OURS, STOCK, compiled
from fastattn.bench.problem import Problem
from fastattn.bench.runs import Workload

WIDTH, HEADS, HIDDEN = size((512, 8, 2048), (32, 1, 32))
ENCODER, DECODER = "TransformerEncoderLayer", "TransformerDecoderLayer"
MULTIHEAD = "MultiheadAttention"


def module(library, kind, dropout_p):
    shape = (WIDTH, HEADS) if kind == MULTIHEAD else (WIDTH, HEADS, HIDDEN)
    return getattr(library, kind)(*shape, dropout=dropout_p, batch_first=True)


def build(kind, length, shortest):
    batch = size(25_000 // length, 2)
    length, shortest = size((length, shortest), (12, 7))
    parameters = dict(module(torch.nn, kind, 0.0).to(DEVICE, torch.bfloat16).named_parameters())
    inputs = {"x": random(batch, length, WIDTH), "padding": right_padding(batch, length, shortest)}
    if kind == DECODER:
        inputs["memory"] = random(batch, length, WIDTH)
    weights = sum(parameter.numel() for parameter in parameters.values() if parameter.dim() == 2)
    pairs = length * int((~inputs["padding"]).sum())
    pairs += batch * length * (length + 1) // 2 * (kind == DECODER)
    flops = 6 * batch * length * weights + 12 * WIDTH * pairs
    return Problem(inputs | parameters, flops=flops, dropout_p=0.1)


def contender(library, kind, wrap, x, padding, dropout_p, memory=None, **parameters):
    layer = wrap(loaded(parameters, module, library, kind, dropout_p))
    if kind == ENCODER:
        return partial(layer, x, src_key_padding_mask=padding)
    if kind == MULTIHEAD:  # with its default, the weights averaged over heads
        return partial(layer, x, x, x, key_padding_mask=padding)
    causal_mask = padding.new_ones(x.shape[1], x.shape[1]).triu(1)
    return partial(
        layer, x, memory, causal_mask, memory_key_padding_mask=padding, tgt_is_causal=True
    )


def workload(name, kind, length, shortest, targets=None):
    contenders = {
        OURS: partial(contender, fastattn.nn, kind, lambda layer: layer),
        STOCK: partial(contender, torch.nn, kind, lambda layer: layer),
        COMPILED: partial(contender, torch.nn, kind, compiled),
    }
    problem = partial(build, kind, length, shortest)
    return Workload(name, problem, contenders, targets or {})


test_layer = suite(
    workload("encoder_layer", ENCODER, 50, 40, targets={STOCK: 1.5}),
    workload("encoder_layer_long", ENCODER, 500, 250),
    workload("decoder_layer", DECODER, 50, 40),
    workload("multihead_weights", MULTIHEAD, 200, 100),
)
