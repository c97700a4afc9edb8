"""A block that only looks like one that we fuse keeps its results, and so does one that changes."""

import argparse
import contextvars
import math
import os
import random
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fastattn
from tests.recognize import blocks
from tests.recognize.blocks import Block, build, converted, is_whole, results, tokens

PLACES = "normed q k v skip branch up hidden output".split()
SETTINGS = {"gain": 1.0}
LOCAL, VARIABLE = threading.local(), contextvars.ContextVar("gain", default=1.0)
LOG, FLAGS = [], argparse.Namespace(gain=1.0)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, gradient):
        return -2 * gradient


def clipped(block, x):
    x = x * 1
    if x.requires_grad:
        x.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))
    return x


def without_gradient(block, x):
    with torch.no_grad():
        return x * 1


def counted(block, x):
    block.calls = getattr(block, "calls", 0) + 1
    return x


def kept(block, x):
    block.last = x.detach()
    return x


def logged(block, x):
    LOG.append(1)
    return x


def tracked(block, x):
    block.steps += 1
    return x


def through_a_view(block, x):
    x = x * 1
    x[..., 0].mul_(2)
    return x


def length_of(x):
    return x.shape[-2]


# Each is the identity, or nearly, on small inputs of the usual sizes.
TWISTS = {
    "detached": lambda _, x: x.detach(),
    "half detached": lambda _, x: 0.5 * x + 0.5 * x.detach(),
    "data": lambda _, x: x.data,
    "custom gradient": lambda _, x: Reversed.apply(x),
    "gradient hook": clipped,
    "no_grad": without_gradient,
    "far clamp": lambda _, x: x.clamp(-60, 60),
    "far relu": lambda _, x: x - F.relu(x - 60),
    "soft clamp": lambda _, x: 300 * torch.tanh(x / 300),
    "nan_to_num": lambda _, x: x.nan_to_num(),
    "rounded": lambda _, x: x.bfloat16().to(x.dtype),
    "scaled": lambda _, x: x * 1.01,
    "shifted": lambda _, x: x + 0.01,
    "branch on a value": lambda _, x: x / 2 if x.abs().max() > 60 else x,
    "branch on an item": lambda _, x: x / 2 if x.abs().max().item() > 60 else x,
    "branch on a length": lambda _, x: x / 2 if length_of(x) > 30 else x,
    "branch on a float": lambda _, x: x / 2 if 0.1 * length_of(x) > 3.0 else x,
    "branch on a logarithm": lambda _, x: x / 2 if math.log2(length_of(x)) > 4.9 else x,
    "branch on a remainder": lambda _, x: x / 2 if length_of(x) % 8 == 0 else x,
    "branch on one token": lambda _, x: x / 2 if length_of(x) == 1 else x,
    "clamp on one token": lambda _, x: x.clamp(-60, 60) if length_of(x) == 1 else x,
    "branch on one row": lambda _, x: x / 2 if x.shape[0] < 2 else x,
    "branch on len": lambda _, x: x / 2 if len(x) > 30 else x,
    "branch on numel": lambda _, x: x / 2 if x.numel() > 2500 else x,
    "branch on eval": lambda block, x: x if block.training else x / 2,
    "scaled by the length": lambda _, x: x * length_of(x) ** 0.01,
    "flipped": lambda _, x: x.flip(-1),
    "rolled": lambda _, x: x.roll(1, -2),
    "rows swapped": lambda _, x: x.transpose(0, 1).reshape(x.shape),
    "counted": counted,
    "kept": kept,
    "logged": logged,
    "buffer": tracked,
    "through a view": through_a_view,
    "Python's random": lambda _, x: x / 2 if random.random() < 0.5 else x,
    "NumPy's random": lambda _, x: x / 2 if np.random.rand() < 0.5 else x,
    "torch's random": lambda _, x: x * (1 + (torch.rand(()) > 0.5).to(x)),
    "a global": lambda _, x: x * SETTINGS["gain"],
    "an attribute": lambda block, x: x * block.gain,
    "a list": lambda block, x: x * block.gains[0],
    "an object": lambda block, x: x * block.options.gain,
    "a namespace": lambda block, x: x * block.nested["inner"].gain,
    "an array": lambda block, x: x * float(block.array[0]),
    "a set": lambda block, x: x * len(block.names),
    "a method's object": lambda block, x: x * block.method(),
    "a buffer's shape": lambda block, x: x * block.table.shape[0],
    "a rate's root": lambda block, x: x * math.sqrt(block.dropout),
    "the environment": lambda _, x: x * float(os.environ.get("LOOK_ALIKE_GAIN", 1)),
    "a global namespace": lambda _, x: x * FLAGS.gain,
    "branch on an int": lambda _, x: x / 2 if isinstance(n := length_of(x), int) and n > 30 else x,
    "kept inside": lambda block, x: block.nested.update(last=x.shape) or x,
    "a thread's own": lambda _, x: x * getattr(LOCAL, "gain", 1.0),
    "a context's own": lambda _, x: x * VARIABLE.get(),
}
METHODS = {
    "heads within triples": {
        "split": lambda s, x: s.qkv(x).unflatten(2, (s.heads, 3, -1)).permute(3, 0, 2, 1, 4)
    },
    "heads innermost": {
        "split": lambda s, x: s.qkv(x).unflatten(2, (3, -1, s.heads)).permute(2, 0, 4, 1, 3)
    },
    "heads not turned back": {"join": lambda s, h: h.reshape(h.shape[0], h.shape[2], -1)},
    "keys cut short": {
        "attend": lambda s, q, k, v: F.scaled_dot_product_attention(q, k[:, :, :30], v[:, :, :30])
    },
    "softmax over the queries": {"attend": lambda s, q, k, v: (q @ k.mT).softmax(-2) @ v},
    "weights transposed": {"attend": lambda s, q, k, v: (q @ k.mT).softmax(-1).mT @ v},
    "keys for queries": {"attend": lambda s, q, k, v: (k @ q.mT).softmax(-1) @ v},
    "a wide window": {
        "attend": lambda s, q, k, v: F.scaled_dot_product_attention(
            q, k, v, q.new_ones(length_of(q), length_of(q), dtype=torch.bool).tril().triu(-30)
        )
    },
    "a leak": {"activate": lambda s, h: F.leaky_relu(h, 1e-3)},
    "relu6": {"activate": lambda s, h: F.relu6(h)},
    "nearly quick GELU": {"activate": lambda s, h: h * torch.sigmoid(1.7 * h)},
    "nothing": {},
}
SHAPES = (2, 6, 1.0), (1, 1, 100.0), (1, 5, 1.0), (2, 40, 1.0), (33, 2, 1.0), (2, 8, 100.0)


class Options:
    def __init__(self):
        self.gain = 1.0

    def get(self):
        return self.gain


CHANGES = (
    "gain = 2.0", "gains[0] = 2.0", "options.gain = 2.0", "nested['inner'].gain = 2.0",
    "array[0] = 2.0", "names.add('b')", "method.__self__.gain = 2.0", "dropout = 0.25",
    "table = block.table.repeat(2)", "norm2.bias = torch.nn.Parameter(2 * block.norm1.bias.data)",
    "eval()",
)  # fmt: skip


def mutant(twists, methods):
    """`twists` has one for each of some places."""

    def at(block, place, x):
        return twists[place](block, x) if place in twists else x

    def make():
        block = build(type("Mutant", (Block,), {"at": at, **methods})).double()
        block.gain, block.gains, block.options = 1.0, [1.0], Options()
        block.register_buffer("steps", torch.zeros((), device=blocks.DEVICE))
        block.register_buffer("table", torch.ones(1, device=blocks.DEVICE))
        block.nested, block.array = {"inner": SimpleNamespace(gain=1.0)}, np.ones(1)
        block.names, block.method, block.dropout = {"a"}, Options().get, 0.5
        block.norm2.bias = block.norm1.bias
        return block

    return make


def observe(block, x):
    """All that a caller could see of a call."""
    random.seed(x.numel())
    np.random.seed(x.numel())
    LOG.clear()
    found = results(block, x) | {"steps": block.steps.clone()}
    draws = [random.random(), np.random.rand(), torch.rand(()).item()]
    return found | {"last": getattr(block, "last", 0)}, [
        getattr(block, "calls", 0),
        block.nested.get("last"),
        *draws,
    ]


def assert_keeps_its_results(make, monkeypatch, shapes=SHAPES, changes=CHANGES[-2:]):
    stock, ours = make(), fastattn.convert(make())

    def compare(batch, length, size):
        x = size * tokens(batch, length)
        for block in (ours, stock):
            block.norm1.weight.data.fill_(size)
        observe(ours, x), observe(stock, x)  # a reading runs the block's code once more
        found, logs = observe(ours, x), len(LOG)
        expected = observe(stock, x)
        torch.testing.assert_close(found[0], expected[0], rtol=1e-6, atol=1e-6 * size**2)
        assert found[1] == expected[1] and logs == len(LOG)

    for shape in shapes:
        compare(*shape)
    token = VARIABLE.set(1.5)
    monkeypatch.setitem(SETTINGS, "gain", 1.5)
    monkeypatch.setattr(LOCAL, "gain", 1.5, raising=False)
    monkeypatch.setattr(FLAGS, "gain", 1.5)
    monkeypatch.setenv("LOOK_ALIKE_GAIN", "1.5")
    compare(*shapes[0])
    for change in changes:
        for block in (ours, stock):
            exec(f"block.{change}", {"block": block, "torch": torch})
        compare(*shapes[0])
    VARIABLE.reset(token)


@pytest.mark.parametrize("name", TWISTS)
def test_each_twist_where_it_would_otherwise_fuse(monkeypatch, name):
    reads_state = name.startswith(("a ", "an "))
    changes = CHANGES if reads_state else CHANGES[-1:]
    assert_keeps_its_results(mutant({"q": TWISTS[name]}, {}), monkeypatch, changes=changes)


@pytest.mark.parametrize("name", METHODS)
def test_each_other_method(monkeypatch, name):
    assert_keeps_its_results(mutant({}, METHODS[name]), monkeypatch)


@pytest.mark.parametrize("seed", range(24))
def test_seeded_mutants(monkeypatch, seed):
    choose = random.Random(seed)
    places = choose.sample(PLACES, choose.randint(1, 2))
    twists = {place: TWISTS[choose.choice([*TWISTS])] for place in places}
    methods = METHODS[choose.choice([*METHODS, *["nothing"] * 20])]
    assert_keeps_its_results(mutant(twists, methods), monkeypatch, choose.sample(SHAPES, 3))


@pytest.mark.parametrize("name", ["scaled", "a global", "an attribute", "an object"])
def test_a_twist_that_a_block_can_hold_is_fused(name):
    """So that the tests above don't pass by refusing everything."""
    block = fastattn.convert(mutant({"q": TWISTS[name]}, {})())
    with fastattn.explain() as choices:
        block(tokens().double())
    assert is_whole(choices)


@pytest.mark.parametrize(
    ("owner", "name", "make"),
    [
        (nn.LayerNorm, "forward", lambda old: lambda self, x: old(self, x) + 1),
        (Block, "activate", lambda old: lambda self, h: F.silu(h)),
        (F, "gelu", lambda old: lambda h: old(h) * 2),
        (blocks, "F", lambda old: type("F", (), vars(old) | {"gelu": torch.relu})),
    ],
)
def test_code_that_is_patched_after_a_first_call(monkeypatch, owner, name, make):
    stock, x = build(Block).double(), tokens().double()
    ours = converted(stock)
    before = ours(x)
    monkeypatch.setattr(owner, name, make(getattr(owner, name)))
    torch.testing.assert_close(ours(x), stock(x))
    assert not torch.allclose(ours(x), before)
    monkeypatch.undo()
    with fastattn.explain() as choices:
        assert torch.equal(ours(x), before) and is_whole(choices)


def test_a_block_that_changes_with_every_call_is_read_only_so_often():
    stock, x = build(Block).double(), tokens().double()
    ours = converted(stock)
    for step in range(70):
        ours.norm1.eps = stock.norm1.eps = 0.01 * (step + 1)
        with fastattn.explain() as choices, torch.no_grad():
            torch.testing.assert_close(ours(x), stock(x))
    assert "has changed" in choices[0].reason


def positions(scores):
    return 0.5 * torch.arange(scores.shape[-1], device=scores.device)


def later(scores):
    return torch.full(scores.shape[-2:], -1e9, device=scores.device).triu(1)


MASKINGS = {
    "replaced": lambda scores, seen: scores.masked_fill(seen == 0, -1e9),
    "added": lambda scores, seen: scores + ~seen * -1e9,
    "replaced before a bias": lambda s, seen: s.masked_fill(~seen, -6e4) + positions(s),
    "replaced after a bias": lambda s, seen: torch.where(seen, s + positions(s), -1e9),
    "hidden after a bias": lambda s, seen: (s + positions(s)).masked_fill(~seen, -math.inf),
    "beside a finite causal mask": lambda s, seen: s + ~seen * -1e30 + later(s),
}


@pytest.mark.parametrize("name", MASKINGS)
def test_a_query_that_sees_no_key_gets_the_gradients_of_its_spelling(backend, name):
    class Masked(Block):
        def attend(self, q, k, v, seen):
            return MASKINGS[name](q @ k.mT / 4, seen).softmax(-1) @ v

        def forward(self, x, mask):
            x = x + self.out(self.join(self.attend(*self.split(self.norm1(x)), mask)))
            return x + self.down(F.gelu(self.up(self.norm2(x))))

    real = torch.arange(6) >= torch.tensor([[0], [3]])
    seen = real[:, None, None] & torch.ones(6, 6, dtype=torch.bool).tril()
    seen |= torch.eye(6, dtype=torch.bool) * name.startswith("hidden")  # or stock gives NaN
    stock, inputs = build(Masked), (tokens(), seen.to(blocks.DEVICE))
    with fastattn.explain() as choices:
        found = results(converted(stock), *inputs)
    torch.testing.assert_close(found, results(stock, *inputs), rtol=1e-3, atol=1e-4)
    assert is_whole(choices) == ("before" not in name and "beside" not in name)
