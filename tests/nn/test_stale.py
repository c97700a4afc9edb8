"""Run, change something, run again: what a layer fuses is right on the very next call."""

from contextlib import ExitStack
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.modules import module as registry
from torch.testing import assert_close

import fastattn
from fastattn.testing.accuracy import tf32
from tests.helpers import DEVICE, randn
from tests.nn.helpers import (
    HIDDEN,
    WIDTH,
    assert_matches,
    padding,
    slow_path,
    twins,
    unpadding,
)
from tests.nn.test_plain import CHANGES as SUBMODULE_CHANGES
from tests.nn.test_plain import DoubledWeight, DoublingLinear, assigned, hooked, overridden

LAYER = "TransformerEncoderLayer"


def seeded(change):
    """So that both twins get the same new weights."""

    def with_seed(layer):
        torch.manual_seed(1)
        change(layer)

    return with_seed


def new_parameter(name):
    def make(module):
        return nn.Parameter(2 * getattr(module, name.rpartition(".")[2]).detach())

    return assigned(name, make)


def new_data(name):
    def change(layer):
        weight = layer.get_parameter(name)
        weight.data = 2 * weight.data

    return change


WEIGHTS = ["self_attn.in_proj_weight", "linear1.weight", "norm2.weight"]
CHANGES = {
    **SUBMODULE_CHANGES,
    **{f"new {name}": new_parameter(name) for name in WEIGHTS},
    **{f"new data in {name}": new_data(name) for name in WEIGHTS},
    "new linear": seeded(assigned("linear1", lambda _: nn.Linear(WIDTH, HIDDEN, device=DEVICE))),
    "new attention": seeded(
        assigned(
            "self_attn", lambda _: nn.MultiheadAttention(WIDTH, 4, batch_first=True).to(DEVICE)
        )
    ),
    "tied norms": lambda layer: setattr(layer, "norm2", layer.norm1),
    "tied biases": lambda layer: setattr(layer.linear2, "bias", layer.norm1.bias),
    "no bias": assigned("linear2.bias", lambda _: None),
    "norm_first": assigned("norm_first", lambda _: True),
    "heads": lambda layer: vars(layer.self_attn).update(num_heads=4, head_dim=WIDTH // 4),
}
del CHANGES["no dropout"]  # which changes nothing in eval


def results(model, x, *arguments):
    """The output and, with gradients on, all of them."""
    output = model(x, *arguments)
    if not torch.is_grad_enabled():
        return [output]
    leaves = [leaf for leaf in (x, *model.parameters()) if leaf.requires_grad]
    return [output, *torch.autograd.grad(output.sin().sum(), leaves, materialize_grads=True)]


def assert_same(ours, stock, *inputs):
    with slow_path():
        expected = results(stock, *inputs)
    assert_close(results(ours, *inputs), expected, atol=1e-4, rtol=1e-4)
    return expected


def assert_follows(change, ours, stock, *inputs, part=""):
    """After a first call, `change` shows in torch's results and equally in ours."""
    ours(*inputs)
    with slow_path():
        before = results(stock, *inputs)[:2]
    for model in (ours, stock):
        change(model.get_submodule(part))
    after = assert_same(ours, stock, *inputs)[:2]
    assert not all(map(torch.allclose, before, after))


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_shows_on_the_kernels(kernels, change):
    ours, stock = (layer.eval() for layer in twins(LAYER, dropout=0.5, heads=1))
    with torch.set_grad_enabled(any(word in change for word in ("backward", "1.weight", "tied"))):
        assert_follows(CHANGES[change], ours, stock, randn(1, 4, WIDTH))


def test_weights_that_were_tied_and_are_no_longer(kernels):
    ours, stock = twins(LAYER)
    for layer in (ours, stock):
        layer.norm2.weight = layer.norm1.weight
    assert_follows(new_parameter("norm2.weight"), ours, stock, randn(1, 4, WIDTH))


def test_one_parameter_as_keys_and_values(kernels):
    query, memory = randn(1, 2, 3, 16), nn.Parameter(randn(1, 2, 4, 16).detach())
    for _ in range(2):
        outputs = [
            library.scaled_dot_product_attention(query, memory, memory)
            for library in (fastattn, nn.functional)
        ]
        assert_close(*((y, *torch.autograd.grad(y.sin().sum(), memory)) for y in outputs))


def test_a_number_that_becomes_a_tensor_is_only_a_change():
    ours, stock = twins(LAYER)
    ours.linear1.largest, ours.counts, x = 0.0, {"tokens": 0}, randn(1, 4, WIDTH)
    ours(x)
    ours.linear1.largest = ours.counts["tokens"] = torch.ones(3)
    assert_same(ours, stock, x)


def test_a_method_patched_on_our_class(monkeypatch):
    ours, stock = twins(LAYER)

    def change(layer):
        monkeypatch.setattr(type(layer), "_ff_block", lambda self, x: x.sin())

    assert_follows(change, ours, stock, randn(1, 4, WIDTH))


def test_an_activations_keywords():
    ours, stock = twins(LAYER)
    for layer in (ours, stock):
        layer.activation = partial(nn.functional.gelu, approximate="none")
    x = randn(1, 4, WIDTH)
    before = ours(x)
    ours.activation.keywords["approximate"] = "tanh"
    assert not torch.equal(ours(x), before)


@pytest.mark.parametrize("change", [name for name in CHANGES if "backward" not in name])
@torch.no_grad()
def test_a_change_shows_in_inference(change):
    """On the CPU, the first call takes torch's fast path."""
    ours, stock = (layer.eval() for layer in twins(LAYER, dropout=0.5))
    assert_follows(CHANGES[change], ours, stock, randn(1, 4, WIDTH))


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_shows_in_a_stack_that_was_packed(change):
    ours, stock = (stack.eval() for stack in unpadding("TransformerEncoder", dropout=0.5))
    inputs = randn(2, 4, WIDTH), None, padding([4, 2], 4)
    with fastattn.use_backend("reference"):
        assert_follows(CHANGES[change], ours, stock, *inputs, part="layers.0")


@pytest.mark.parametrize(
    "change",
    [hooked("layers.0"), hooked("norm"), overridden("layers.0._mha_block")],
    ids=["layer", "final norm", "cross-attention"],
)
def test_a_change_shows_in_a_decoder(kernels, change):
    ours, stock = twins("TransformerDecoder", layers=1, heads=1, norm_first=True)
    assert_follows(change, ours, stock, randn(1, 4, WIDTH), randn(1, 3, WIDTH))


def doubled(module, tensors, *rest):
    """A global hook of any kind, which doubles what passes through each LayerNorm."""
    if isinstance(module, nn.LayerNorm):
        is_output = rest and torch.is_tensor(rest[0])
        return 2 * rest[0] if is_output else (2 * tensors[0] + torch.arange(WIDTH, device=DEVICE),)


@pytest.mark.parametrize(
    "register",
    [
        registry.register_module_forward_hook,
        registry.register_module_forward_pre_hook,
        registry.register_module_full_backward_hook,
        registry.register_module_full_backward_pre_hook,
    ],
)
def test_a_global_hook_shows_until_it_is_removed(kernels, register):
    (ours, stock), x = twins(LAYER, heads=1), randn(1, 4, WIDTH)
    with ExitStack() as hooks:
        assert_follows(
            lambda layer: layer is ours and hooks.enter_context(register(doubled)), ours, stock, x
        )
    with fastattn.explain() as log:
        ours(x)
    assert [choice.backend for choice in log] == ["triton"] * 4


def test_a_weight_that_becomes_a_tensor_subclass(kernels):
    (ours, stock), x = twins(LAYER, heads=1), randn(1, 4, WIDTH)
    with torch.no_grad():
        ours(x)
        ours.linear1.weight = nn.Parameter(ours.linear1.weight.detach().as_subclass(DoubledWeight))
        stock.linear1.__class__ = DoublingLinear
        assert_close(ours(x).as_subclass(torch.Tensor), stock(x))


def test_gradients_follow_requires_grad_and_the_grad_mode(backend):
    ours, stock = (layer.eval() for layer in twins(LAYER))
    x = randn(1, 4, WIDTH, grad=False)
    with torch.no_grad():
        ours(x)
    for learned in ("linear2", "self_attn", ""):
        for layer in (ours, stock):
            layer.requires_grad_(False).get_submodule(learned).requires_grad_()
        assert_same(ours, stock, x)


def test_dropout_follows_the_mode_and_the_rate(kernels):
    (ours, stock), x = twins(LAYER, dropout=1.0, heads=1), randn(1, 4, WIDTH)
    assert_follows(nn.Module.eval, ours, stock, x)
    assert_follows(nn.Module.train, ours, stock, x)
    assert_follows(assigned("dropout1.p", lambda _: 0.0), ours, stock, x)


def test_the_dtype_and_autocast_are_followed(kernels):
    (ours, stock), x = twins(LAYER, heads=1, activation="gelu"), randn(1, 4, WIDTH)
    ours(x)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        assert_matches(ours, stock, {"src": x})
    assert_same(ours, stock, x)
    assert_matches(ours.half(), stock.half(), {"src": x.detach().half().requires_grad_()})


def test_tf32_is_followed(kernels):
    layer, x = twins(LAYER, heads=1)[0], randn(1, 4, WIDTH)
    strict = layer(x)
    with tf32():
        rounded = layer(x)
    assert 0 < (rounded - strict).abs().max() < 0.02
    assert torch.equal(layer(x), strict)


def test_the_backend_is_followed(kernels):
    layer, x = twins(LAYER, heads=1)[0], randn(1, 4, WIDTH)
    launches = []
    for backend in ("triton", "reference", "triton"):
        before = len(kernels)
        with fastattn.use_backend(backend):
            layer(x)
        launches.append(len(kernels) - before)
    assert launches[0] == launches[2] > launches[1] == 0
