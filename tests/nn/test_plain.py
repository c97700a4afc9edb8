"""A submodule is fused while it is plain and else called, with torch's results both ways."""

import copy
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.modules import module as registry
from torch.nn.utils import parametrize, prune

import fastattn
from tests.helpers import DEVICE, randn
from tests.nn.helpers import (
    HIDDEN,
    WIDTH,
    assert_infers,
    assert_matches,
    build,
    causal_mask,
    floats,
    padding,
    twins,
)

LAYER = "TransformerEncoderLayer"


class Doubling(nn.Module):
    def forward(self, x):
        return 2 * x


class DoublingLinear(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class DoubledWeight(torch.Tensor):
    """Stands for a quantised weight: only its own `linear` knows what its numbers mean."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function is not F.linear:
            return super().__torch_function__(function, types, args, kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            return 2 * function(*args, **(kwargs or {}))


def double_output(module, inputs, output):
    return (2 * output[0], None) if isinstance(output, tuple) else 2 * output


def hooked(name):
    return lambda layer: layer.get_submodule(name).register_forward_hook(double_output)


def pruned(name, parameter):
    def change(layer):
        module = prune.l1_unstructured(layer.get_submodule(name), parameter, 0.5)
        setattr(module, parameter, torch.zeros_like(getattr(module, parameter)))  # stale

    return change


def parametrized(name, parameter):
    return lambda layer: parametrize.register_parametrization(
        layer.get_submodule(name), parameter, Doubling()
    )


def assigned(name, make):
    def change(layer):
        owner, _, attribute = name.rpartition(".")
        module = layer.get_submodule(owner)
        setattr(module, attribute, make(module))

    return change


def overridden(name):
    def doubled(module, *arguments, **keywords):
        return 2 * getattr(type(module), name.rpartition(".")[2])(module, *arguments, **keywords)

    return assigned(name, lambda module: types.MethodType(doubled, module))


CHANGES = {
    **{f"hook on {n}": hooked(n) for n in ("self_attn", "linear1", "dropout", "dropout1", "norm2")},
    "pre-hook": lambda layer: layer.linear2.register_forward_pre_hook(lambda _, x: 2 * x[0]),
    "backward hook": lambda layer: layer.norm1.register_full_backward_hook(
        lambda _, gradients, __: (2 * gradients[0],)
    ),
    "backward pre-hook": lambda layer: layer.linear2.register_full_backward_pre_hook(
        lambda _, gradients: (2 * gradients[0],)
    ),
    "pruned linear": pruned("linear1", "weight"),
    "pruned norm": pruned("norm1", "weight"),
    "pruned attention": pruned("self_attn", "in_proj_weight"),
    "parametrized linear": parametrized("linear2", "weight"),
    "parametrized attention": parametrized("self_attn", "in_proj_weight"),
    "parametrized out_proj": parametrized("self_attn.out_proj", "weight"),
    "subclassed linear": assigned("linear1.__class__", lambda _: DoublingLinear),
    "forward on the instance": overridden("linear2.forward"),
    "own attention block": overridden("_sa_block"),
    "own feed-forward block": overridden("_ff_block"),
    "another norm": assigned("norm1", lambda _: nn.RMSNorm(WIDTH, 1e-5, device=DEVICE)),
    "norm without weights": assigned("norm2", lambda _: nn.LayerNorm(WIDTH, 1e-5, False)),
    "norm over two axes": assigned("norm2", lambda _: nn.LayerNorm((4, WIDTH), device=DEVICE)),
    "no dropout": assigned("dropout2", lambda _: nn.Identity()),
    "live eps": assigned("norm2.eps", lambda _: 0.5),
    "live activation": assigned("activation", lambda _: F.gelu),
    "live tanh GELU": assigned("activation", lambda _: nn.GELU("tanh")),
    "live zero attention": assigned("self_attn.add_zero_attn", lambda _: True),
    "custom activation": assigned("activation", lambda _: nn.PReLU(device=DEVICE)),
    **{
        f"{name} alone training": lambda layer, name=name: setattr(
            layer.get_submodule(name).train(), "dropout" if name == "self_attn" else "p", 1.0
        )
        for name in ("self_attn", "dropout", "dropout1", "dropout2")
    },
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_submodule_gives_the_slow_paths_results(backend, change):
    norm_first = list(CHANGES).index(change) % 2 == (backend == "triton")
    ours, stock = (layer.eval() for layer in twins(LAYER, dropout=0.5, norm_first=norm_first))
    for layer in (ours, stock):
        CHANGES[change](layer)
    inputs = {"src": randn(1, 4, WIDTH)}
    if backend == "reference":  # where torch's native operator would overlook the change
        assert_infers(ours, stock, inputs)
    assert_matches(ours, stock, inputs)


def test_a_weight_of_a_tensor_subclass_gets_its_own_linear(backend):
    ours, stock = twins(LAYER)
    ours.linear1.weight = nn.Parameter(ours.linear1.weight.detach().as_subclass(DoubledWeight))
    stock.linear1.__class__ = DoublingLinear
    assert_infers(ours.eval(), stock.eval(), {"src": randn(1, 4, WIDTH)})


@pytest.mark.parametrize(
    "register",
    [
        registry.register_module_forward_hook,
        registry.register_module_forward_pre_hook,
        registry.register_module_full_backward_hook,
        registry.register_module_full_backward_pre_hook,
    ],
)
def test_global_hooks_see_the_modules_that_they_see_in_torch(kernels, register):
    seen = []
    for model in twins("Transformer", layers=1, heads=1, norm_first=True):
        names, calls = {module: name for name, module in model.named_modules()}, []
        with register(lambda module, *_, names=names, calls=calls: calls.append(names[module])):
            model(randn(1, 3, WIDTH), randn(1, 4, WIDTH)).sum().backward()
        seen.append(sorted(calls))
    assert seen[0] == seen[1] and "decoder.layers.0.dropout3" in seen[0]


def test_a_custom_activation_leaves_the_rest_fused_and_so_does_a_hook_until_removed(kernels):
    def fused(layer):
        with fastattn.explain() as log:
            layer(randn(1, 4, WIDTH))
        return [choice.op for choice in log if choice.backend == "triton"]

    rest = ["attention", "add_layer_norm", "plan", "add_layer_norm"]
    assert fused(build(fastattn.nn, LAYER, activation=F.mish)) == rest
    layer = build(fastattn.nn, LAYER)
    with layer.linear1.register_forward_hook(double_output):
        assert fused(layer) == ["attention", "add_layer_norm", "activation", "add_layer_norm"]
    assert "feed_forward" in fused(layer)


def test_a_decoders_copies_use_the_activation_that_torchs_use(backend):
    """Copying a decoder layer shadows an activation module with ReLU, in torch and so here."""
    ours, stock = twins("TransformerDecoder", layers=1, activation=nn.GELU())
    assert_matches(ours, stock, {"tgt": randn(1, 4, WIDTH), "memory": randn(1, 3, WIDTH)})


def test_a_stock_layer_in_eval_reaches_our_attention_once_its_native_path_is_off(kernels):
    ours, stock = (layer.eval() for layer in twins(LAYER))
    ours.__class__, ours.activation_relu_or_gelu = nn.TransformerEncoderLayer, 0
    assert_infers(ours, stock, {"src": randn(2, 4, WIDTH), "src_mask": causal_mask(4)})


@pytest.mark.parametrize("name", ["layers.0", "layers.0.multihead_attn", "layers.0.dropout3"])
def test_a_hook_inside_a_decoder(kernels, name):
    ours, stock = twins("TransformerDecoder", layers=1, heads=1, norm_first=True)
    for stack in (ours, stock):
        hooked(name)(stack)
    assert_matches(ours, stock, {"tgt": randn(1, 12, WIDTH), "memory": randn(1, 9, WIDTH)})


def test_a_gated_activation_may_change_the_width(kernels):
    ours, stock = twins(LAYER, activation=F.glu)
    ours.linear2 = nn.Linear(HIDDEN // 2, WIDTH, device=DEVICE)
    stock.linear2 = copy.deepcopy(ours.linear2)
    assert_matches(ours, stock, {"src": randn(1, 4, WIDTH)})


@pytest.mark.parametrize("name", ["layers.0", "layers.1", "layers.0.dropout2", "norm"])
def test_a_hook_inside_a_pre_norm_stack_sees_the_whole_sum(kernels, name):
    ours, stock = twins("TransformerEncoder", heads=1, norm_first=True)
    for stack in (ours, stock):
        hooked(name)(stack)
    assert_matches(ours, stock, {"src": randn(1, 12, WIDTH)})


@pytest.mark.parametrize(
    "name",
    [
        "encoder.layers.0",
        "encoder.layers.0.self_attn",
        "decoder.layers.0",
        "decoder.layers.0.self_attn",
        "decoder.layers.0.multihead_attn",
    ],
)
def test_a_users_subclass_gets_the_masks_that_torch_gives_it(name):
    ours, stock = twins("Transformer", layers=1)
    base, seen = type(stock.get_submodule(name)), []

    class Theirs(base):
        def forward(self, *arguments, **keywords):
            seen.append(keywords)
            return super().forward(*arguments, **keywords)

    for model in (ours, stock):
        model.get_submodule(name).__class__ = Theirs
    hints = {"src_is_causal": True, "tgt_is_causal": True, "memory_is_causal": True}
    inputs = {"src": randn(2, 3, WIDTH), "tgt": randn(2, 4, WIDTH), **hints}
    inputs["src_key_padding_mask"] = padding([3, 2], 3)
    masks = {"src_mask": causal_mask(3), "tgt_mask": floats(causal_mask(4))}
    assert_matches(ours, stock, inputs, masks | {"memory_mask": floats(causal_mask(4, 3))})
    torch.testing.assert_close(seen[0], seen[1])


@pytest.mark.parametrize("kind", ["TransformerEncoder", "TransformerDecoder"])
def test_a_hook_may_cast_a_layers_input_as_mixed_precision_wrappers_do(kind):
    ours, stock = twins(kind)
    for stack in (ours, stock):
        stack.layers[0].register_forward_pre_hook(
            lambda _, inputs: (inputs[0].float(), *inputs[1:])
        )
    inputs = [randn(1, 4, WIDTH, dtype=torch.float16), randn(1, 3, WIDTH)][: 1 + ("De" in kind)]
    torch.testing.assert_close(ours(*inputs), stock(*inputs))


def test_a_subclass_of_ours_may_override_a_block(backend):
    def subclass(library):
        class Halved(library.TransformerDecoderLayer):
            def _mha_block(self, *arguments):
                return super()._mha_block(*arguments) / 2

        return Halved

    ours, stock = twins("TransformerDecoderLayer")
    ours.__class__, stock.__class__ = subclass(fastattn.nn), subclass(nn)
    assert_matches(ours, stock, {"tgt": randn(1, 4, WIDTH), "memory": randn(1, 3, WIDTH)})
