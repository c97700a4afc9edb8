"""A snapshot that has held once goes by its tables' versions. It still has to see each change."""

from collections import OrderedDict
from functools import partial

import pytest
import torch
from torch import nn

from fastattn.blocks import guards
from fastattn.blocks.guards import Snapshot

pytestmark = pytest.mark.portable


def hook(*_):
    pass


def retype(tensor):
    tensor.__class__ = type("Quantized", (nn.Parameter,), {})


CHANGES = {
    "attribute": lambda m: setattr(m[1], "p", 0.25),
    "new attribute": lambda m: setattr(m[1], "forward", hook),
    "deleted attribute": lambda m: delattr(m[0], "scales"),
    "through vars": lambda m: vars(m[1]).update(training=False),
    "another __dict__": lambda m: setattr(m[1], "__dict__", vars(m[1]) | {"p": 0.25}),
    "table": lambda m: m[0].scales.update(default=2.0),
    "empty table in a table": lambda m: m[0].scales["more"].update(other=1),
    "list": lambda m: m[0].active.append("other"),
    "list in a table": lambda m: m[0].scales["merged"].append("other"),
    "set": lambda m: m[0].frozen.add("default"),
    "keywords": lambda m: m[0].function.keywords.update(approximate="tanh"),
    "forward hook": lambda m: m[0].register_forward_hook(hook),
    "pre-hook": lambda m: m[1].register_forward_pre_hook(hook, with_kwargs=True),
    "backward hook": lambda m: m[1].register_full_backward_hook(hook),
    "submodule": lambda m: m.__setitem__(1, nn.Dropout()),
    "new submodule": lambda m: m[1].add_module("more", nn.ReLU()),
    "no bias": lambda m: setattr(m[0], "bias", None),
    "new parameter": lambda m: m[1].register_parameter("scale", nn.Parameter(torch.ones(1))),
    "new buffer": lambda m: m[1].register_buffer("scale", torch.ones(1)),
    "class": lambda m: setattr(m[1], "__class__", nn.AlphaDropout),
    "weight's class": lambda m: retype(m[0].weight),
}


def renew_tables(model):
    """Equal ones take their place, so the snapshot still holds, and has to watch those."""
    for module in model:
        module._forward_hooks, module._forward_pre_hooks = OrderedDict(), OrderedDict()
    model[0].scales = {"default": 1.0, "more": {}, "merged": []}
    model[0].active, model[0].frozen = ["default"], set()


@pytest.mark.parametrize("is_renewed", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_shows_after_many_calls(change, is_renewed):
    model = nn.Sequential(nn.Linear(2, 2), nn.Dropout())
    model[0].function = partial(nn.functional.gelu, approximate="none")
    renew_tables(model)
    snapshot = Snapshot(model, {})
    assert snapshot.holds(model)
    if is_renewed:
        renew_tables(model)
    assert snapshot.holds(model) and snapshot.holds(model)
    CHANGES[change](model)
    assert not snapshot.holds(model) and not snapshot.holds(model)


def test_an_empty_table_is_not_trusted_to_its_version(monkeypatch):
    """From Python 3.12, torch doesn't count an `update` that clones another dict into it."""
    monkeypatch.setattr(guards, "dict_version", id)
    (model := nn.Identity()).scales = {}
    snapshot = Snapshot(model, {})
    model.scales = {}
    assert snapshot.holds(model)
    model.scales.update(default=2.0)
    assert not snapshot.holds(model)


def test_versions_that_miss_an_attribute_are_not_trusted(monkeypatch):
    """As on Python 3.13.0."""
    monkeypatch.setattr(guards, "dict_version", lambda _: 0)
    monkeypatch.setattr(guards, "VERSIONS_SEE_ATTRIBUTES", guards._versions_see_attributes())
    snapshot = Snapshot(model := nn.Sequential(nn.Dropout()), {})
    assert snapshot.holds(model) and snapshot.holds(model)
    assert not snapshot.holds(model.eval())
