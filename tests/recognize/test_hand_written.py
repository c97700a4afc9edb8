"""Blocks that nobody has named are fused, however they are spelled."""

import copy
import pickle
import threading

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fastattn
from fastattn.recognize import watch
from tests.helpers import DEVICE
from tests.recognize import blocks
from tests.recognize.blocks import Block, assert_as_its_copy, build, converted, is_whole, tokens

KINDS = (
    Block, blocks.WithBuffer, blocks.WithEinsum, blocks.WithBmm, blocks.WithAlibi, blocks.Vision,
    blocks.WithMultihead, blocks.Subclass,
)  # fmt: skip


@pytest.fixture
def readings(monkeypatch):
    """The class of each layer that is read, from an empty memory."""
    read, original = [], watch.read_layer
    monkeypatch.setattr(watch, "_entries", {})
    monkeypatch.setattr(watch, "read_layer", lambda m, *a: read.append(type(m)) or original(m, *a))
    return read


@pytest.mark.parametrize("kind", KINDS)
def test_it_fuses_whole_and_gives_its_own_results(kernels, caplog, kind):
    stock = build(kind)
    ours = converted(stock)
    assert not caplog.records
    with fastattn.explain() as choices:
        assert assert_as_its_copy(ours, stock, tokens())
    assert {"attention", "feed_forward", "add_layer_norm"} <= {each.op for each in choices}
    assert all(each.backend == "triton" and each.op != "plan" for each in choices)


@pytest.mark.parametrize("kind", KINDS)
def test_any_batch_and_length(kind):
    stock = build(kind).double()
    ours = converted(stock)
    for shape in ((1, 1), (1, 5), (3, 1), (4, 4), (2, 32), (32, 2)):
        x = tokens(*shape).double()
        with fastattn.explain() as choices:
            torch.testing.assert_close(ours(x), stock(x))
        assert is_whole(choices)


def test_torchs_masks(backend):
    padding = torch.arange(6, device=DEVICE) >= torch.tensor([[6], [3]], device=DEVICE)
    stock = build(blocks.WithMultihead)
    assert assert_as_its_copy(converted(stock), stock, tokens(), padding)
    stock = nn.TransformerEncoder(build(blocks.Subclass), 2, enable_nested_tensor=False)
    mask = torch.rand(6, 6, device=DEVICE).triu(1) > 0.5
    assert assert_as_its_copy(converted(stock), stock, tokens(), mask, padding)


def test_stochastic_depth_keeps_or_drops_a_whole_row(backend):
    stock, x = build(blocks.Vision, 0.25), tokens(1, 2).expand(200, -1, -1)
    outcomes = stock(x).unique(dim=0)
    with fastattn.explain() as choices:
        errors = (converted(stock)(x)[:, None] - outcomes).abs().amax((2, 3))
    assert is_whole(choices) and errors.amin(1).max() < 1e-4
    assert 30 < min((errors < 1e-4).sum(0)) < 70


def test_dropout_is_where_the_block_has_it():
    """On a CPU both draw from the generator in the same order."""
    stock, x = build(Block, 0.3).cpu(), tokens(8).cpu()
    with fastattn.explain() as choices:
        found = blocks.results(converted(stock), x)
    assert is_whole(choices)
    torch.testing.assert_close(found, blocks.results(stock, x), rtol=1e-4, atol=1e-4)


def test_layers_that_are_alike_are_read_once_at_any_dropout_rate(readings):
    model = fastattn.convert(nn.Sequential(*(build(Block, 0.1 * n) for n in (1, 2, 3))))
    for rate in (0.15, 0.25, 0.35):
        model[0].p = model[0].drop.p = rate
        model(tokens(2, int(20 * rate)))
    copy.deepcopy(model)(tokens())
    assert len(readings) == 1
    model[0].p = model[0].drop.p = 0.0
    model.eval()(tokens())
    assert len(readings) == 3


def test_reading_leaves_no_trace(readings):
    block, calls = build(blocks.Vision, 0.5), []
    for module in (block, block.up):
        module.register_forward_hook(lambda *_: calls.append(1))
    before, state = copy.deepcopy(block.state_dict()), torch.get_rng_state()
    threads = threading.active_count()
    fastattn.convert(block)
    assert readings and not calls and threading.active_count() == threads
    assert torch.equal(state, torch.get_rng_state())
    assert all(parameter.grad is None for parameter in block.parameters())
    torch.testing.assert_close(block.state_dict(), before, rtol=0, atol=0)


def test_weights_on_meta_are_read_and_loaded_later(kernels, caplog):
    with torch.device("meta"):
        ours = fastattn.convert(Block(width=2**11, heads=16))
        assert not caplog.records
        ours = fastattn.convert(Block())
    stock = build(Block)
    ours.load_state_dict(stock.state_dict(), assign=True)
    assert assert_as_its_copy(ours, stock, tokens())


@pytest.mark.parametrize("context", ["checkpoint", "inference_mode", "autocast"])
def test_a_first_call_may_come_inside_anything(readings, context):
    stock, x = build(Block).eval(), tokens().requires_grad_()
    ours = converted(stock.train()).eval()
    with fastattn.explain() as choices:
        if context == "checkpoint":
            output = checkpoint(ours, x, use_reentrant=False)
            output.sum().backward()
        else:
            half = torch.autocast(DEVICE.type, torch.bfloat16)
            with half if context == "autocast" else torch.inference_mode():
                output = ours(x)
    assert is_whole(choices) and len(readings) == 2
    tolerance = 0.1 if context == "autocast" else 1e-5
    torch.testing.assert_close(output, stock(x), rtol=0, atol=tolerance)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda block: pickle.loads(pickle.dumps(block))])
def test_a_copy_is_fused_and_reverts(kernels, clone):
    stock = build(Block)
    ours = clone(converted(stock))
    assert assert_as_its_copy(ours, stock, tokens())
    assert type(fastattn.revert(ours)) is Block and vars(ours).keys() == vars(stock).keys()


@pytest.mark.parametrize("path", ["norm1", "qkv", "out", "up", "down", "drop"])
def test_a_part_with_a_hook_is_called_and_the_rest_is_fused(kernels, path):
    stock = build(Block)
    ours = converted(stock)
    ours(tokens())
    for block in (ours, stock):
        block.get_submodule(path).register_forward_hook(lambda *call: 2 * call[2])
    with fastattn.explain() as choices:
        assert not assert_as_its_copy(ours, stock, tokens())
    assert "attention" in {each.op for each in choices}
    assert any(f"{path} has to be called: it has a forward hook" in c.reason for c in choices)


def test_the_report_names_the_operator_that_stood_in_the_way(caplog):
    class Clamping(Block):
        def at(self, place, x):
            return x.clamp(-1e4, 1e4) if place == "q" else x

    fastattn.convert(nn.Sequential(Block(), Clamping(), Clamping()))
    (message,) = caplog.messages
    assert "1 of 3" in message and "1 and 1 more: Clamping keeps its code: its clamp" in message


@pytest.mark.slow
def test_one_compiled_graph_serves_all_blocks_and_notices_a_change():
    graphs = []

    def count(graph, _):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    stock = nn.Sequential(*(build(Block) for _ in range(3)))
    ours = converted(stock)
    for block in ours:
        block.compile(backend=count, fullgraph=True, dynamic=True)
    with fastattn.use_backend("triton"):
        for length in (5, 9):
            torch.testing.assert_close(ours(x := tokens(2, length).requires_grad_()), stock(x))
        assert len(graphs) == 1 and "fastattn" in graphs[0].code
        for model in (ours, stock):
            model[1].norm1.eps = 0.5
        torch.testing.assert_close(ours(x), stock(x))
