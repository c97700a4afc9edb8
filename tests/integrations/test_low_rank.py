"""Adapters are read from a layer's trace and fused, and all that is done to them shows at once."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import create_selective_checkpoint_contexts

import fastattn
from benchmarks.families import batch
from fastattn.testing import count_work
from tests.integrations import tiny
from tests.integrations.tiny import assert_as_stock, build, called, converted, packed_stacks
from tests.plans.helpers import traces

peft = pytest.importorskip("peft")


def config(targets="all-linear", r=2, **options):
    return peft.LoraConfig(r=r, target_modules=targets, init_lora_weights=False, **options)


def adapted(model, *args, **options):
    torch.manual_seed(1)
    return peft.get_peft_model(model, config(*args, **options))


def checkpointed(model, reentrant=False):
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return model


def unplanned(choices):
    return [choice.reason for choice in choices if choice.op == "plan"] + called(choices)


def adapters(choices):
    return sum(choice.op == "add_low_rank" for choice in choices)


@pytest.mark.parametrize(
    ("family", "autocast", "checkpoints"),
    [
        ("bert", torch.bfloat16, False),
        ("qwen3", None, True),
        pytest.param("flan_t5", torch.bfloat16, True, marks=pytest.mark.slow),
    ],
)
def test_adapters_on_all_linears_are_in_the_plan(kernels, family, autocast, checkpoints):
    stock = adapted(build(family, layers=1 + checkpoints, width=32), r=4, lora_alpha=0.5)
    ours = converted(stock, unpad=True)
    inputs = batch(stock, *tiny.MORE_TOKENS)
    choices = assert_as_stock(checkpointed(ours) if checkpoints else ours, stock, inputs, autocast)
    assert packed_stacks(choices) and not unplanned(choices) and "low_rank_gradient" in kernels


def test_float32_adapters_on_bfloat16_weights(kernels):
    stock = adapted(build("bert").bfloat16(), ["query", "value", "dense"], r=4)
    assert {p.dtype for p in stock.parameters() if p.requires_grad} == {torch.float32}
    choices = assert_as_stock(converted(stock, unpad=True), stock, batch(stock))
    assert adapters(choices) == 4 and not unplanned(choices)


def test_all_that_is_done_to_adapters_shows_on_the_next_call():
    base = build("bert")
    inputs, stock, ours = batch(base), copy.deepcopy(base), converted(base, unpad=True)
    losses = []

    def check(fused):
        with fastattn.explain() as choices:
            found = ours(**inputs).loss
        tiny.assert_close(found, stock(**inputs).loss)
        assert adapters(choices) == fused
        losses.append(round(found.item(), 3))

    def both(change):
        for model in (stock, ours):
            torch.manual_seed(2)
            change(model)

    def rescale(model):
        for module in model.modules():
            if isinstance(module, peft.tuners.lora.LoraLayer):
                module.set_scale("other", 3.0)

    check(0)
    stock, ours = (adapted(model, ["query", "value"]) for model in (stock, ours))
    check(2)
    with stock.disable_adapter(), ours.disable_adapter():
        check(0)
    check(2)
    both(lambda model: model.merge_adapter())
    check(0)
    both(lambda model: model.unmerge_adapter())
    check(2)
    both(lambda model: model.add_adapter("other", config(["key", "value", "dense"], r=3)))
    check(2)
    both(lambda model: model.set_adapter("other"))
    check(5)
    both(rescale)
    check(5)
    both(lambda model: model.base_model.set_adapter(["default", "other"]))
    check(6)
    both(lambda model: model.delete_adapter("other"))
    check(2)
    stock, ours = stock.merge_and_unload(), ours.merge_and_unload()
    check(0)
    assert len(set(losses)) == 5


def test_an_adapters_dropout_is_a_run_time_value(kernels):
    model = converted(adapted(build("bert"), ["query", "value"], lora_dropout=0.1), unpad=True)
    inputs, losses = batch(model), []
    for rate in (0.1, 0.6):
        for name, module in model.named_modules():
            if name.endswith("lora_dropout.default"):
                module.p = rate
        torch.manual_seed(0)
        with traces() as programs, fastattn.explain() as choices:
            losses.append(model(**inputs).loss)
        assert bool(programs) == (rate == 0.1) and not unplanned(choices)
    assert losses[0] != losses[1]


def test_dora_costs_only_its_own_sublayer(kernels):
    stock = adapted(build("bert"), ["query"], use_dora=True)
    choices = assert_as_stock(converted(stock, unpad=True), stock, batch(stock, *tiny.MORE_TOKENS))
    assert packed_stacks(choices) and not adapters(choices)
    assert all("query" in reason for reason in unplanned(choices))


class ByHand(nn.Module):
    def __init__(self, base, formula, shapes):
        super().__init__()
        self.base, self.formula, self.drop = base.requires_grad_(False), formula, nn.Dropout(0.0)
        self.a, self.b = (nn.Parameter(torch.randn(shape).to(base.weight) / 4) for shape in shapes)

    def forward(self, x):
        return self.formula(self, x)


def in_place(self, x):
    result = self.base(x)
    result += (self.drop(x) @ self.a.transpose(0, 1) @ self.b.transpose(0, 1)) * 0.5
    return result


STORED, TRANSPOSED = ((3, 16), (16, 3)), ((16, 3), (3, 16))
BY_HAND = {
    "in place": (in_place, STORED, True),
    "transposed": (lambda m, x: 2 * (x @ m.a @ m.b) / 3 + m.base(x), TRANSPOSED, True),
    "scaled inside": (lambda m, x: m.base(x) + F.linear(F.linear(x, m.a) * 3, m.b), STORED, True),
    "not linear": (lambda m, x: m.base(x) + (x @ m.a).relu() @ m.b, TRANSPOSED, False),
    "of the result": (lambda m, x: (y := m.base(x)) + y @ m.a @ m.b, TRANSPOSED, False),
    "subtracted": (lambda m, x: m.base(x).add(x @ m.a @ m.b, alpha=-1), TRANSPOSED, False),
}


@pytest.mark.parametrize("spelling", BY_HAND)
def test_a_hand_written_adapter(kernels, spelling):
    formula, shapes, is_fused = BY_HAND[spelling]
    stock = build("bert")
    attention = stock.bert.encoder.layer[0].attention.self
    attention.value = ByHand(attention.value, formula, shapes)
    choices = assert_as_stock(converted(stock), stock, batch(stock, *tiny.MORE_TOKENS))
    assert (adapters(choices), bool(called(choices))) == (is_fused, not is_fused)


@pytest.mark.parametrize(
    ("family", "reentrant"), [("bert", True), pytest.param("t5", False, marks=pytest.mark.slow)]
)
def test_one_seed_gives_the_same_masks_with_and_without_checkpointing(kernels, family, reentrant):
    model = adapted(build(family, layers=2, dropout=0.2), ["q", "v", "value"], lora_dropout=0.2)
    model = converted(model, unpad=True)
    expected = tiny.results(model, inputs := batch(model, (3, 2), (2, 3)))
    with fastattn.explain() as choices:
        tiny.assert_close(tiny.results(checkpointed(model, reentrant), inputs), expected)
    assert not unplanned(choices)


def test_a_selective_checkpoint_of_a_packed_stack(kernels):
    """Its second pass has to meet the same operators, though the layers share rotary tables."""
    stock = adapted(build("qwen3", layers=2), ["q_proj"])
    ours = converted(stock, unpad=True)
    aten, operators = torch.ops.aten, torch.ops.fastattn
    saved = [aten.mm.default, aten.index_select.default, operators.add_low_rank.default]
    contexts = partial(create_selective_checkpoint_contexts, saved)
    ours.gradient_checkpointing_enable({"use_reentrant": False, "context_fn": contexts})
    choices = assert_as_stock(ours, stock, batch(stock, (4, 2)))
    assert packed_stacks(choices) and adapters(choices) == 4


def cost_of_a_layer(family, is_ours, checkpoints):
    """Its launches, and the bytes that it saves for more tokens, of which half are padding."""
    costs = {}
    for layers, length in ((1, 8), (2, 8), (1, 16), (2, 16)):
        model = adapted(build(family, layers=layers, width=32, dropout=0.1), r=4, lora_dropout=0.1)
        model = checkpointed(model) if checkpoints else model
        model.enable_input_require_grads()
        if is_ours:
            fastattn.convert(model, unpad=True)
        else:  # or the CPU takes an unfused path that a GPU would not
            for module in model.modules():
                module.training &= not hasattr(module, "scaling") or hasattr(module, "lora_A")
        inputs = batch(model, (length, length // 4, length // 4))
        with count_work.count() as costs[layers, length]:
            tiny.results(model, inputs, torch.bfloat16)
    saved = [costs[2, n].saved_bytes - costs[1, n].saved_bytes for n in (8, 16)]
    return costs[2, 8].launches.total() - costs[1, 8].launches.total(), saved[1] - saved[0]


@pytest.mark.slow
@pytest.mark.interpreter
@pytest.mark.parametrize(
    ("family", "checkpoints", "share"), [("bert", False, 0.4), ("qwen3", True, 0.55)]
)
def test_a_layers_launches_and_saved_bytes(kernels, family, checkpoints, share):
    ours, stock = (cost_of_a_layer(family, is_ours, checkpoints) for is_ours in (True, False))
    assert 0 < ours[0] <= 0.4 * stock[0] and 0 < ours[1] <= share * stock[1]
