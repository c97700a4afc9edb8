"""What a plan promises: few traces, one autograd node, and the errors of an ordinary call."""

import gc
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fastattn
from fastattn.plans import plan
from fastattn.plans.tensors import TracedTensor
from fastattn.testing import dry_launch
from tests.helpers import DEVICE, randn
from tests.nn.helpers import WIDTH, build, padding
from tests.plans.helpers import assert_plans_agree, traces

LAYER = "TransformerEncoderLayer"


@pytest.mark.slow
def test_layers_and_lengths_share_programs(kernels):
    stack = build(fastattn.nn, "TransformerEncoder", layers=3, heads=1, dropout=0.1, norm=False)
    with traces() as programs:
        for batch, length in ((2, 5), (3, 7), (2, 9), (4, 3)):
            mask = padding([length] + [2] * (batch - 1), length)
            stack(randn(batch, length, WIDTH), None, mask).backward(randn(batch, length, WIDTH))
    # Forward and backward, of the last layer and of the others.
    assert len(programs) == 4 and all(program.run for program in programs)


def test_a_layer_is_one_autograd_node(kernels):
    layer, x = build(fastattn.nn, LAYER, dropout=0.1), randn(2, 5, WIDTH)
    with torch.autocast(DEVICE.type, torch.bfloat16):  # or it would first copy its input
        output = layer(x)
    sources = [node.variable for node, _ in output.grad_fn.next_functions if node]
    assert {*map(id, sources)} == {id(x), *map(id, layer.parameters())}


@pytest.mark.parametrize(
    "spoil",
    [
        lambda x, mask: (x[..., 1:], None, mask),
        lambda x, mask: (x.half(), None, mask),
        lambda x, mask: (x, None, mask[:, 1:]),
        lambda x, mask: (x, None, mask[:1]),
        lambda x, mask: (x, None, mask.long()),
        lambda x, mask: (x, mask, mask),
    ],
)
def test_a_warm_layer_raises_what_a_cold_one_does(kernels, spoil):
    layer, x, mask = build(fastattn.nn, LAYER), randn(2, 5, WIDTH), padding([5, 3], 5)
    errors = []
    for _ in range(2):
        with pytest.raises((ValueError, TypeError)) as error:
            layer(*spoil(x, mask))
        errors.append(repr(error.value))
        layer(x, None, mask)
    assert errors[0] == errors[1]


@pytest.mark.parametrize(
    "change",
    [
        {"key": (2, 2, 6, 16)},
        {"value": (2, 2, 5, 8)},
        {"query": (3, 2, 5, 8)},
        {"query": (2, 3, 5, 8)},
        {"query": (2, 5, 8)},
    ],
)
def test_a_warm_function_raises_what_a_cold_one_does(kernels, change):
    shapes = {"query": (2, 2, 5, 8), "key": (2, 2, 6, 8), "value": (2, 2, 6, 8)}
    errors = []
    for _ in range(2):
        with pytest.raises(ValueError) as error:
            fastattn.attention(**{name: randn(*s) for name, s in (shapes | change).items()})
        errors.append(str(error.value))
        fastattn.attention(**{name: randn(*shape) for name, shape in shapes.items()})
    assert errors[0] == errors[1]


def test_a_second_derivative_is_refused(kernels):
    layer, x = build(fastattn.nn, LAYER), randn(2, 5, WIDTH)
    (gradient,) = torch.autograd.grad(layer(x).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="no double backward"):
        gradient.square().sum().backward()


def test_backward_runs_twice_and_leaves_the_incoming_gradient(kernels):
    layer, x = build(fastattn.nn, LAYER, dropout=0.1, norm_first=True), randn(2, 5, WIDTH)
    output, incoming = layer(x), randn(2, 5, WIDTH, grad=False)
    before, leaves = incoming.clone(), [x, *layer.parameters()]
    first, second = (torch.autograd.grad(output, leaves, incoming, True) for _ in range(2))
    assert torch.equal(incoming, before) and all(map(torch.equal, first, second))


def test_a_weight_changed_before_backward_is_an_error(kernels):
    layer = build(fastattn.nn, LAYER)
    output = layer(randn(2, 5, WIDTH))
    with torch.no_grad():
        layer.linear1.weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


def test_a_backward_pass_under_a_dispatch_mode_runs_op_by_op(kernels):
    from torch.utils.flop_counter import FlopCounterMode

    layer, x = build(fastattn.nn, LAYER, dropout=0.1), randn(2, 5, WIDTH)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        output = layer(x)
    leaves, incoming = [x, *layer.parameters()], torch.randn_like(output)
    planned = torch.autograd.grad(output, leaves, incoming, retain_graph=True)
    with FlopCounterMode(display=False) as counter:
        watched = torch.autograd.grad(output, leaves, incoming)
    assert torch.ops.fastattn.attention_backward in counter.get_flop_counts()["Global"]
    torch.testing.assert_close(planned, watched, rtol=0.02, atol=0.05)


def test_a_replaced_table_of_parameters_shows(kernels):
    layer, x = build(fastattn.nn, LAYER), randn(2, 5, WIDTH)
    before = layer(x)
    layer.norm2._parameters = {**layer.norm2._parameters, "bias": nn.Parameter(x[0, 0].detach())}
    torch.testing.assert_close(layer(x), before + x[0, 0])


def test_a_plan_keeps_no_model_and_no_input_alive(kernels):
    layer, x = build(fastattn.nn, LAYER), randn(2, 5, WIDTH)
    layer(x).sum().backward()
    references = [weakref.ref(each) for each in (layer, layer.linear1.weight, x)]
    del layer, x
    gc.collect()
    assert not any(reference() is not None for reference in references)


def test_an_argument_that_keeps_changing_stops_being_traced(kernels, monkeypatch):
    monkeypatch.setattr(plan, "MOST_PROGRAMS", 3)
    x = randn(2, WIDTH, grad=False)
    with traces() as programs:
        for step in range(1, 12):
            expected = nn.functional.layer_norm(x, (WIDTH,), eps=step / 10)
            torch.testing.assert_close(fastattn.add_layer_norm(x, None, eps=step / 10), expected)
    assert len(programs) <= 8


def why_op_by_op(call):
    with fastattn.explain() as choices:
        call()
    return [each.reason for each in choices if each.op == "plan"]


def test_explain_says_why_a_layer_runs_op_by_op(kernels):
    layer, x = build(fastattn.nn, LAYER), randn(2, 5, WIDTH)
    assert why_op_by_op(lambda: layer(x)) == []
    assert why_op_by_op(lambda: checkpoint(layer, x, use_reentrant=False)) == []
    with torch.autograd.set_detect_anomaly(True):
        (reason,) = why_op_by_op(lambda: layer(x))
    assert reason.startswith(LAYER) and "anomaly" in reason
    layer.linear1.register_forward_hook(lambda *_: None)
    assert why_op_by_op(lambda: layer(x)) == []
    layer.norm1.register_forward_hook(lambda *_: None)
    (reason,) = why_op_by_op(lambda: layer(x))
    assert "norm1" in reason and "hook" in reason


def test_an_unforeseen_failure_to_trace_warns_and_so_fails_any_test(kernels, monkeypatch):
    layer, x = build(fastattn.nn, LAYER), randn(2, 5, WIDTH)
    expected = layer(x)
    plan.forget()
    monkeypatch.delitem(TracedTensor.functions, nn.functional.linear)
    with pytest.raises(UserWarning, match="failed to plan layer"):
        layer(x)
    with pytest.warns(UserWarning, match="failed to plan layer"):
        (reason,) = why_op_by_op(lambda: torch.testing.assert_close(layer(x), expected))
    assert "its trace failed" in reason and "linear" in reason


@pytest.mark.slow
@pytest.mark.portable
@pytest.mark.parametrize("autocast", [False, True])
def test_a_decoders_plans_agree_with_its_operators(kernels, autocast):
    stack = build(fastattn.nn, "TransformerDecoder", heads=1, dropout=0.2)
    x, memory, mask = randn(2, 5, WIDTH), randn(2, 7, WIDTH), padding([7, 2], 7)
    leaves = [x, memory, *stack.parameters()]
    assert_plans_agree(lambda: stack(x, memory, memory_key_padding_mask=mask), leaves, autocast)


def bound_launches():
    import triton

    weight = torch.ones(WIDTH, requires_grad=True)
    for rows in (5, 7, 9):
        x = torch.zeros(rows, WIDTH, requires_grad=True)
        fastattn.add_layer_norm(x, x, weight, dropout_p=0.1).backward(x)
        run, triton.JITFunction.run = triton.JITFunction.run, None  # it is needed only once
        try:
            fastattn.add_layer_norm(x[1:], x[1:], weight, dropout_p=0.1).backward(x[1:])
        finally:
            triton.JITFunction.run = run


def planned_zeros():
    with traces() as programs:
        weight, target = torch.ones(5, WIDTH, requires_grad=True), torch.arange(5)
        fastattn.linear_cross_entropy(weight, weight, target).backward()
    assert len(programs) == 2 and not [each.obstacle for each in programs if each.obstacle]


@pytest.mark.dry
@pytest.mark.portable
def test_a_plan_that_fills_zeros_compiles():
    assert "copies" in {each.name for each in dry_launch.compiled(90, planned_zeros)}


@pytest.mark.dry
@pytest.mark.portable
def test_a_warm_call_goes_straight_to_tritons_launcher():
    launches = {each.name: each.launches for each in dry_launch.compiled(90, bound_launches)}
    assert launches == {"layer_norm_forward": 6, "layer_norm_backward": 6, "column_sums": 6}
