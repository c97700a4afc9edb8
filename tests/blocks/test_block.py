"""A `Block` that no `torch.nn` layer describes, and what `explain()` says of an opaque part."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fastattn
from fastattn.blocks.batch import Batch
from fastattn.blocks.block import Attention, Block, FeedForward, Linear, Norm, Sublayer
from fastattn.blocks.layer import described, run_layer
from fastattn.blocks.stream import Stream, total
from fastattn.checks.layers import Masks
from fastattn.testing.accuracy import assert_accurate
from tests.helpers import DEVICE, randn
from tests.nn.helpers import WIDTH, build


class Gated(nn.Module):
    """Separate Q, K and V, of which K has no bias, RMSNorm, a position bias and a gate."""

    def __init__(self):
        super().__init__()
        self.norm1, self.norm2 = nn.RMSNorm(WIDTH, 1e-6), nn.RMSNorm(WIDTH, 1e-6)
        self.q, self.k, self.v = (nn.Linear(WIDTH, 24, bias) for bias in (True, False, True))
        self.gate, self.up = nn.Linear(WIDTH, 32, False), nn.Linear(WIDTH, 32, False)
        self.out, self.down = nn.Linear(24, WIDTH), nn.Linear(32, WIDTH, False)

    def forward(self, x, bias, fused):
        if fused:
            batch = Batch(Masks(None, None, False), bias=bias)
            return total(run_layer(self, described(self, describe), Stream(x), batch))
        normed = self.norm1(x)
        q, k, v = (p(normed).unflatten(2, (3, 8)).transpose(1, 2) for p in (self.q, self.k, self.v))
        x = x + self.out(((q @ k.mT + bias).softmax(-1) @ v).transpose(1, 2).flatten(2))
        normed = self.norm2(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


def describe(layer):
    out, up, down, gate = (Linear(f"{n}.weight", f"{n}.bias") for n in "out up down gate".split())
    projections = tuple(Linear(f"{n}.weight", f"{n}.bias") for n in "qkv")
    attention = Attention(projections, out, 3, 8, scale=1.0)
    first, second = (Norm(f"{n}.weight", None, WIDTH, 1e-6, False) for n in ("norm1", "norm2"))
    feed_forward = FeedForward(up, down, "silu", gate=gate)
    return Block((Sublayer(first, attention, 0.0, True), Sublayer(second, feed_forward, 0.0, True)))


def test_a_block_of_every_other_kind_of_part(backend):
    layer = Gated().to(DEVICE)

    def run(fused):
        return lambda x, bias, **weights: torch.func.functional_call(
            layer, weights, (x, bias, fused)
        )

    inputs = {"x": randn(2, 5, WIDTH), "bias": randn(1, 3, 5, 5), **dict(layer.named_parameters())}
    assert_accurate(run(True), run(False), inputs)


@pytest.mark.parametrize("name", ["self_attn", "norm1", "linear1", "dropout", "dropout2"])
def test_explain_names_the_module_that_is_in_the_way(kernels, name):
    stack = build(fastattn.nn, "TransformerEncoder")
    stack.layers[1].get_submodule(name).register_forward_hook(lambda *_: None)
    with fastattn.explain() as log:
        stack(randn(2, 3, WIDTH))
    reasons = [choice.reason for choice in log if choice.backend == "reference"]
    assert reasons == [f"layers.1.{name} has to be called: it has a forward hook"]
