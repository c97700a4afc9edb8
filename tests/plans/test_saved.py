"""Plans under checkpointing and other saved-tensor hooks."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

import fastattn
from fastattn.internals import TorchDispatchMode
from fastattn.plans import plan
from tests.helpers import DEVICE, randn
from tests.plans.helpers import op_by_op, results

WIDTH = 16


def layer_and_leaves():
    """Its input is strided, and the plan saves it as it lies."""
    layer = fastattn.nn.TransformerEncoderLayer(WIDTH, 1, WIDTH, 0.3, "gelu", device=DEVICE)
    x = randn(WIDTH, 3, grad=False).t().requires_grad_()
    return layer, [x, *layer.parameters()]


def op_by_op_reasons(choices):
    return [choice.reason for choice in choices if choice.op == "plan"]


class Watching(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return function(*args, **kwargs or {})


def misaligned(tensor):
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


HOOKS = {
    "save_on_cpu": save_on_cpu,
    "contiguous": partial(saved_tensors_hooks, torch.Tensor.contiguous, lambda t: t),
    "misaligned": partial(saved_tensors_hooks, misaligned, lambda t: t),
}


@pytest.mark.parametrize("autocast", [False, True])
def test_a_plan_gives_the_same_bits_under_any_hooks(kernels, autocast):
    layer, leaves = layer_and_leaves()
    call = partial(layer, leaves[0])
    expected = results(call, leaves, autocast)
    with fastattn.explain() as choices:
        for hooks in HOOKS.values():
            with hooks():
                torch.testing.assert_close(
                    results(call, leaves, autocast), expected, rtol=0, atol=0
                )
        found = results(partial(checkpoint, call, use_reentrant=False), leaves, autocast)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert not op_by_op_reasons(choices)


def test_a_hook_that_gives_back_another_shape_is_refused(kernels):
    layer, leaves = layer_and_leaves()
    with saved_tensors_hooks(torch.flatten, lambda t: t):
        output = layer(leaves[0])
    with pytest.raises(RuntimeError, match="saved-tensor hook took a tensor of shape"):
        output.sum().backward()


@pytest.mark.parametrize("watched", ["first", "second", "half of each"])
def test_a_checkpoints_second_pass_saves_what_its_first_did(kernels, watched):
    layer, leaves = layer_and_leaves()

    def tool(which):
        return Watching() if watched == which else nullcontext()

    def twice(x):
        x = layer(x)
        with tool("half of each"):
            return layer(x)

    def gradients(call):
        torch.manual_seed(1)
        with tool("first"):
            loss = call(leaves[0]).sin().sum()
        with tool("second"):
            return torch.autograd.grad(loss, leaves)

    found = gradients(partial(checkpoint, twice, use_reentrant=False))
    with op_by_op():
        torch.testing.assert_close(found, gradients(twice))


def test_both_passes_have_a_plan_when_programs_are_rationed(kernels, monkeypatch):
    monkeypatch.setattr(plan, "MOST_PROGRAMS", 1)
    layer, leaves = layer_and_leaves()
    layer(randn(1, WIDTH))
    with fastattn.explain() as choices:
        checkpoint(layer, leaves[0], use_reentrant=False).sum().backward()
    assert not op_by_op_reasons(choices)


def test_frozen_layers_below_the_first_trainable_one_save_nothing(kernels):
    (frozen, _), (trained, _) = layer_and_leaves(), layer_and_leaves()
    frozen.requires_grad_(False)
    trained.self_attn.requires_grad_(False)
    saved = []
    with saved_tensors_hooks(lambda t: saved.append(t.detach()) or saved[-1], lambda t: t):
        x = frozen(randn(3, WIDTH, grad=False))
        assert not saved
        output = trained(x)
    assert saved and x.data_ptr() not in [each.data_ptr() for each in saved]
    output.sum().backward()
    assert all((p.grad is not None) == p.requires_grad for p in trained.parameters())
