"""Every part of a `Block` against the plain formula."""

from functools import partial

import pytest
import torch
from torch.testing import assert_close

import fastattn
from fastattn.blocks.attention import project_heads
from fastattn.blocks.batch import Batch
from fastattn.blocks.block import (
    Block,
    Linear,
    Opaque,
    Rotary,
    Sublayer,
    opaque_parts,
    rates_of,
    weight_names,
    with_rates,
)
from fastattn.blocks.linear import project
from fastattn.checks.layers import Masks
from fastattn.testing.accuracy import assert_accurate
from tests.blocks import layers
from tests.blocks.layers import DIM, KINDS, LENGTHS, WIDTH, Layer, arguments, inputs_of, real
from tests.helpers import DEVICE, randn


def check(layer, packed, autocast=False, depth=1, dtype=torch.float32):
    """The real tokens' outputs, and all gradients."""
    given = inputs_of(layer, DIM // 2 if layer.block.attentions[0].rotary == (True,) else DIM)
    inputs = {
        name: each.detach().to(dtype).requires_grad_(each.requires_grad)
        for name, each in (given | dict(layer.named_parameters())).items()
    }

    def run(fused, **weights):
        call = {name: weights.pop(name) for name in given}
        with torch.autocast(DEVICE.type, torch.bfloat16, autocast):
            if fused:
                output = torch.func.functional_call(
                    layer, weights, (*arguments(packed, **call), depth)
                )
                return output if packed else output[real(LENGTHS)]
            for _ in range(depth):
                call["x"] = layers.formula(layer.block, weights, **call)
            return call["x"][real(LENGTHS)]

    if dtype == torch.float64:  # which is what the accuracy rule measures against
        assert_close(run(True, **inputs), run(False, **inputs), rtol=0, atol=1e-12)
    else:
        assert_accurate(partial(run, True), partial(run, False), inputs)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_on_the_reference(kind, packed):
    with fastattn.use_backend("reference"):
        for options in {}, {"autocast": True}, {"dtype": torch.bfloat16}, {"dtype": torch.float64}:
            check(Layer(KINDS[kind]), packed, depth=2, **options)


@pytest.mark.parametrize(("packed", "autocast"), [(False, False), (True, True)])
@pytest.mark.parametrize("kind", KINDS)
def test_on_the_kernels(kernels, kind, packed, autocast):
    with fastattn.explain() as log:
        check(Layer(KINDS[kind]), packed, autocast)
    assert not [choice for choice in log if choice.op == "plan" or choice.backend != "triton"]


def called(layer, part):
    """A `Linear` as an opaque part."""
    return Opaque("linear", part.weight, "", lambda _, x: project(part, layer._parameters, None, x))


@pytest.mark.parametrize("kind", ["glm", "gpt2"])
def test_opaque_fields_are_called_among_the_others(kind):
    layer = Layer(KINDS[kind])
    x, batch = arguments(False, **inputs_of(layer))
    expected = layer(x, batch)
    *attending, last = layer.block.sublayers
    doubling = Opaque("dropout", "doubling", "", lambda _, x: 2 * x)
    body = last.body._replace(up=called(layer, last.body.up), dropout_p=doubling)
    for index, each in enumerate(attending):
        projections = tuple(called(layer, part) for part in each.body.projections)
        attending[index] = each._replace(body=each.body._replace(projections=projections))
    with torch.no_grad():
        layer.get_parameter(body.down.weight).div_(2)
    layer.block = Block((*attending, last._replace(body=body)))
    assert_close(layer(x, batch), expected)
    assert {part.module[:2] for part in opaque_parts(layer.block.named("a"))} == {"a."}


def test_rotation_follows_the_layout(backend):
    """Length first, and with no batch at all."""
    layer = Layer(lambda make: [Sublayer(None, make.separate(2, 1, rotary=Rotary()))])
    x, angles = randn(2, 3, WIDTH), randn(1, 3, DIM, grad=False)
    batch = Batch(Masks(None, None, False), rotary=(angles.cos(), angles.sin()))
    expected, (sublayer,) = layer(x, batch), layer.block.sublayers
    layer.block = Block((sublayer._replace(body=sublayer.body._replace(batch_first=False)),))
    assert_close(layer(x.transpose(0, 1), batch).transpose(0, 1), expected)
    assert_close(layer(x[0], batch), expected[0])
    with pytest.raises(ValueError, match="needs the tables"):
        layer(x, batch._replace(rotary=None))


def test_a_cache_can_ask_for_the_query_alone():
    layer = Layer(layers.gpt2)
    weights, x, memory = dict(layer.named_parameters()), randn(2, 3, WIDTH), randn(2, 4, WIDTH)
    own, cross = layer.block.attentions
    for attention in cross, own._replace(cross=True):
        query, key, value = project_heads(attention, weights, layer, x, memory, None)
        assert key.shape == value.shape == (2, 2, 4, DIM)
        alone = attention._replace(projections=attention.projections[:1])
        assert_close(project_heads(alone, weights, layer, x, None, None), (query, None, None))


@pytest.mark.parametrize("layout", ["batch first", "length first", "packed"])
def test_stochastic_depth_draws_once_for_each_sequence(backend, layout):
    def build(make):
        attention = make.separate(2, 2, batch_first=layout != "length first")
        yield Sublayer(make.layer_norm(), attention, norm_first=True, drop_path=0.25)

    layer, lengths = Layer(build), torch.tensor([2, 1] * 6, device=DEVICE)
    x, own = randn(12, 2, WIDTH), Masks(None, None, False)
    if layout == "packed":
        offsets = torch.cat([lengths[:1] * 0, lengths.cumsum(0)]).int()
        x, own = randn(18, WIDTH), layers.Sequences(offsets, offsets, 2, 2, False)
    x = x.transpose(0, 1) if layout == "length first" else x
    dropped = layer(x, Batch(own)) - x
    layer.block = with_rates(layer.block, (0.0, 0.0, 0.0))
    whole = layer(x, Batch(own)) - x
    if layout == "packed":
        pairs = zip(*(each.split(lengths.tolist()) for each in (dropped, whole)), strict=True)
    else:
        pairs = zip(
            *(t.unbind(int(layout == "length first")) for t in (dropped, whole)), strict=True
        )
    kept = []
    for ours, theirs in pairs:
        kept.append(bool(ours.any()))
        assert_close(ours, theirs * kept[-1] / 0.75)
    assert 6 <= sum(kept) < 12


def test_rates_and_names_cover_every_field():
    layer = Layer(layers.dino)
    first, last = layer.block.sublayers
    assert sorted(weight_names(layer.block)) == sorted(layer._parameters)
    assert weight_names(Layer(layers.glm).block.attentions[0].projections) == ["w0", "w1"]
    opaque = called(layer, Linear("w0"))
    block = Block((first._replace(dropout=opaque), last._replace(body=opaque)))
    assert not block.drops and with_rates(block, (0, 0, 0, 0, 0, 0.1)).drops
    block = with_rates(block, (0.1, 0.2, 0.3, 0.4, 0.5, 0.6))
    assert rates_of(block) == (0.1, 0.0, 0.3, 0.0, 0.5, 0.6)
    assert opaque_parts(block) == [opaque, opaque]
