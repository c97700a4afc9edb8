"""A tiny random model of each of a few families, and the rule that holds it to stock."""

import copy

import pytest
import torch

import fastattn
from benchmarks import families
from fastattn.testing.accuracy import judge
from tests.helpers import DEVICE

transformers = pytest.importorskip("transformers")

VOCABULARY = 40
# Source and target lengths. With fewer tokens, one token's rounding can set every error.
MORE_TOKENS = (15, 9, 4), (2, 9, 5)


def build(family, **options):
    """In training mode. No bias is zero and no norm's weight is one, as they would be when new."""
    torch.manual_seed(0)
    model = families.build(family, **options)
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if tensor.dim() == 1 or name == "final_logits_bias":
                tensor += 0.2 * torch.randn_like(tensor)
    return model.to(DEVICE)


def results(model, inputs, autocast=None):
    dtype = next(model.parameters()).dtype
    inputs = {
        name: each.to(dtype) if torch.is_tensor(each) and each.is_floating_point() else each
        for name, each in inputs.items()
    }
    model.zero_grad()
    torch.manual_seed(3)
    with torch.autocast(DEVICE.type, autocast, enabled=autocast is not None):
        loss = model(**inputs).loss
    loss.backward()
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return {"loss": loss} | gradients


def assert_as_stock(ours, stock, inputs, autocast=None):
    """The loss and every gradient obey the accuracy rule. Returns what `explain()` heard."""
    with fastattn.explain() as choices:
        if fastattn.backend.current() == "triton":
            fused = results(ours, inputs, autocast)
        else:  # these are torch's operators, and float64 takes the luck out of their rounding
            fused = {name: each.float() for name, each in results(ours.double(), inputs).items()}
            ours.float()
    unfused, exact = results(stock, inputs, autocast), results(widened(stock), inputs)
    assert fused.keys() == exact.keys() and len(exact) > 2
    if autocast is not None:  # in float32, the error of one number can be next to zero by chance
        for each in (fused, unfused):
            each["loss"] = each["loss"].to(autocast)
    verdicts = [judge(name, fused[name], unfused[name], exact[name]) for name in exact]
    assert all(each.ok for each in verdicts), [str(each) for each in verdicts if not each.ok]
    return choices


def assert_close(found, expected):
    """In float32, for results that `assert_as_stock` can't make."""
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=2e-5)


def widened(model):
    return copy.deepcopy(model).double()


def converted(model, **options):
    return fastattn.convert(copy.deepcopy(model), **options)


def stacks_with_padding(family):
    return {"vit": 0, "whisper": 1}.get(family, 2 if family in families.SEQ2SEQ else 1)


def packed_stacks(choices):
    return sum(choice.reason == "the stack runs packed" for choice in choices)


def called(choices):
    return [choice.reason for choice in choices if "has to be called" in choice.reason]
