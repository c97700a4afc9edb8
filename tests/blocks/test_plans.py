"""A block of any parts is one plan, and one graph."""

from itertools import chain, repeat
from unittest import mock

import pytest
import torch

import fastattn
from fastattn import backend, tuning
from fastattn.blocks import layer as blocks
from fastattn.blocks.batch import Batch
from fastattn.blocks.block import Block, Opaque, Rotary, Sublayer, with_rates
from fastattn.blocks.linear import project
from fastattn.checks.layers import Masks
from fastattn.plans.tensors import is_traced
from fastattn.testing import count_work
from tests.blocks.layers import KINDS, WIDTH, Layer, arguments, inputs_of
from tests.helpers import randn
from tests.plans.helpers import assert_plans_agree, results, traces


def call_and_leaves(kind, packed, rates=(0.0, 0.0, 0.0), depth=2):
    layer = Layer(KINDS[kind])
    layer.block = with_rates(
        layer.block, chain(rates * len(layer.block.sublayers), repeat(rates[0]))
    )
    inputs = inputs_of(layer)
    leaves = [*inputs.values(), *layer.parameters()]
    return lambda: layer(*arguments(packed, **inputs), depth), leaves


@pytest.mark.parametrize(
    ("kind", "packed", "autocast"),
    [
        ("dino", True, True),
        ("lora", True, True),
        pytest.param("packed_lora", False, False, marks=pytest.mark.slow),
        pytest.param("olmo2", False, False, marks=pytest.mark.slow),
        pytest.param("glm", False, True, marks=pytest.mark.slow),
        pytest.param("grouped", True, False, marks=pytest.mark.slow),
    ],
)
def test_with_every_rate_a_plan_agrees_with_the_operations(kernels, kind, packed, autocast):
    call, leaves = call_and_leaves(kind, packed, rates=(0.1, 0.2, 0.3))
    assert_plans_agree(call, leaves, autocast)


@pytest.mark.interpreter
@pytest.mark.parametrize(
    ("kind", "launches"), [("modernbert", 24), ("qwen3", 27), ("glm", 24), ("gpt2", 35)]
)
def test_under_autocast_one_launch_casts_all_the_weights_each_way(kernels, kind, launches):
    """Nor does a stacked, packed or transposed weight cost a copy, or its gradient."""
    layer = Layer(KINDS[kind])
    inputs = {name: each.detach() for name, each in inputs_of(layer).items()}
    x, batch = arguments(True, **inputs | {"cross_bias": None})
    gradient = torch.randn_like(x.requires_grad_())
    with count_work.count() as cost:
        with torch.autocast("cpu", torch.bfloat16):
            output = layer(x, batch)
        output.backward(gradient)
    assert cost.launches["triton:copies"] == 2 and cost.launches.total() <= launches
    assert not {"cat", "copy_", "clone", "sum"} & set(cost.launches)


@pytest.mark.parametrize("rotary", [None, Rotary()])
def test_grouped_heads_that_go_to_pytorch_stay_in_the_plan(monkeypatch, rotary):
    monkeypatch.setattr(backend, "_why_not_on", lambda device: None)
    monkeypatch.setattr(backend, "may_launch", lambda _: True)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    layer = Layer(lambda make: [Sublayer(None, make.separate(4, 2, rotary=rotary))])
    x, angles = randn(2, 3, WIDTH), randn(1, 3, 8, grad=False)
    batch = Batch(Masks(None, None, True), rotary=(angles.cos(), angles.sin()))
    with tuning.trying({"handover attention d64": 2}), fastattn.explain() as log:
        assert_plans_agree(lambda: layer(x, batch), [x, *layer.parameters()], autocast=True)
    assert {choice.backend for choice in log if choice.op == "attention"} == {"reference"}


@pytest.mark.parametrize("kind", ["qwen3", "lora"])
def test_rates_follow_a_schedule_on_one_program(kernels, kind):
    layer = Layer(KINDS[kind])
    x, batch = arguments(True, **inputs_of(layer))
    for step, rate in enumerate((0.1, 0.2)):
        layer.block = with_rates(layer.block, repeat(rate))
        with traces() as programs:
            layer(x, batch)
        assert bool(programs) == (step == 0)


@pytest.mark.parametrize(
    ("kind", "which"), [("modernbert", 0), pytest.param("gpt2", 1, marks=pytest.mark.slow)]
)
def test_an_opaque_part_costs_only_its_own_sublayer(kernels, kind, which):
    layer = Layer(KINDS[kind])
    inputs, sublayers = inputs_of(layer), list(layer.block.sublayers)
    leaves = [*inputs.values(), *layer.parameters()]

    def call():
        return layer(*arguments(True, **inputs), 2)

    expected = results(call, leaves)
    identity = Opaque("dropout", "identity", "it is a test's", lambda _, x: x)
    sublayers[which] = sublayers[which]._replace(dropout=identity)
    layer.block = Block(tuple(sublayers))
    with mock.patch.object(blocks, "run_block", wraps=blocks.run_block) as runs:
        torch.testing.assert_close(results(call, leaves), expected, rtol=1e-4, atol=1e-4)
    unplanned = [each.args[0] for each in runs.call_args_list if each.args[2] is layer]
    assert [[part.dropout for part in block.sublayers] for block in unplanned] == [[identity]] * 2
    traced = [each for each in runs.call_args_list if each.args[2] is None]
    assert traced and all(is_traced(each.args[3].residual) for each in traced)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kind"), [("triton", "qwen3"), ("reference", "glm"), ("triton", "lora")]
)
def test_a_block_compiles_whole(name, kind):
    layer = Layer(KINDS[kind])
    layer.block = with_rates(layer.block, chain([0.0, 0.0, 1e-9] * 2, repeat(0.0)))
    inputs = inputs_of(layer)
    x, batch = arguments(True, **inputs)
    leaves = [x := x.detach().requires_grad_(), *layer.parameters()]
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    with fastattn.use_backend(name):
        found, expected = (results(lambda f=f: f(x, batch, 2), leaves) for f in (compiled, layer))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def with_called_linears(layer, fields):
    """These fields of each body are opaque, and of `projections` the first and the last."""

    def called(part):
        def call(layer, x):
            return project(part, layer._parameters, None, x)

        return part and Opaque("linear", part.weight, "it is a test's", call)

    def changed(body):
        changes = {name: getattr(body, name) for name in fields if name in body._fields}
        if parts := changes.pop("projections", None):
            ends = 0, len(parts) - 1
            parts = [called(part) if i in ends else part for i, part in enumerate(parts)]
            body = body._replace(projections=tuple(parts))
        return body._replace(**{name: called(part) for name, part in changes.items()})

    return Block(tuple(each._replace(body=changed(each.body)) for each in layer.block.sublayers))


@pytest.mark.parametrize(
    ("kind", "fields", "autocast"),
    [
        ("qwen3", ("projections", "gate", "down"), True),
        pytest.param("lora", ("out", "up"), False, marks=pytest.mark.slow),
        pytest.param("gpt2", ("projections", "out", "up", "down"), False, marks=pytest.mark.slow),
    ],
)
def test_all_round_an_opaque_linear_is_planned(kernels, kind, fields, autocast):
    layer = Layer(KINDS[kind])
    inputs = inputs_of(layer)
    leaves = [*inputs.values(), *layer.parameters()]

    def call():
        return layer(*arguments(True, **inputs))

    expected = results(call, leaves, autocast)
    layer.block = with_called_linears(layer, fields)
    with fastattn.explain() as choices:
        found = results(call, leaves, autocast)
    assert not [choice for choice in choices if choice.op == "plan"]
    assert any("has to be called" in choice.reason for choice in choices)
    largest = max(each.norm() for each in expected[1:])
    for ours, theirs in zip(found, expected, strict=True):
        size = max(theirs.norm(), 0.01 * largest)  # the keys' bias has no gradient but rounding
        assert (ours - theirs).norm() <= (0.05 if autocast else 1e-4) * size
