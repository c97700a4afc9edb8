"""What `convert` changes in a transformers model, what it leaves alone, and the way back."""

import copy
import inspect
import pickle

import pytest
import torch
from torch import nn

import fastattn
from benchmarks.families import FAMILIES, batch
from tests.integrations import tiny
from tests.integrations.tiny import assert_as_stock, build, called, converted, packed_stacks

transformers = tiny.transformers


@pytest.mark.parametrize("family", FAMILIES)
def test_only_classes_change_and_stock_loads_what_is_saved(tmp_path, caplog, family):
    model = build(family).eval()
    stock, parameters, inputs = copy.deepcopy(model), list(model.parameters()), batch(model)
    fastattn.convert(model, unpad=True)
    assert not [record for record in caplog.records if record.name == "fastattn"]
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert list(model.state_dict()) == list(stock.state_dict())
    assert inspect.signature(model.forward) == inspect.signature(stock.forward)

    loss, expected = model(**inputs).loss, stock(**inputs).loss
    for each, folder in ((model, "ours"), (stock, "stock")):
        each.save_pretrained(tmp_path / folder)
    for name in ("config.json", "model.safetensors"):
        assert (tmp_path / "ours" / name).read_bytes() == (tmp_path / "stock" / name).read_bytes()
    loaded = type(stock).from_pretrained(tmp_path / "ours").to(tiny.DEVICE)
    torch.testing.assert_close(loaded(**inputs).loss, loss)

    fastattn.revert(model)
    for ours, theirs in zip(model.modules(), stock.modules(), strict=True):
        assert type(ours) is type(theirs) and not [key for key in vars(ours) if "fastattn" in key]
    assert torch.equal(model(**inputs).loss, expected)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_converted_with_the_same_options(clone):
    stock = build("t5")
    model, inputs = converted(stock, unpad=True, fused_loss=True), batch(stock)
    model(**inputs)
    model = clone(model)
    assert packed_stacks(assert_as_stock(model, stock, inputs)) == 2
    assert model(**inputs).logits is None


def test_converting_again_replaces_the_options():
    model = fastattn.convert(converted(build("bert"), unpad=True, fused_loss=True))
    with fastattn.explain() as choices:
        assert model(**batch(model)).logits is not None
    assert not packed_stacks(choices)


def subclassed(layer):
    class Doubled(type(layer)):
        def forward(self, *args, **kwargs):
            return 2 * super().forward(*args, **kwargs)

    layer.__class__ = Doubled


def doubled(path):
    return lambda layer: layer.get_submodule(path).register_forward_hook(lambda *call: 2 * call[2])


def assigned(path, name, value):
    return lambda layer: setattr(layer.get_submodule(path), name, value)


MISMATCHES = {
    "Doubled keeps its code: its mul": subclassed,
    "BertLayer keeps its code: its cat": assigned("", "chunk_size_feed_forward", 1),
    "act_fn has to be called: its mish": assigned("intermediate", "intermediate_act_fn", nn.Mish()),
    "output has to be called: it has a forward hook": doubled("output"),
    "key has to be called: it has a forward hook": doubled("attention.self.key"),
}


@pytest.mark.parametrize("reason", MISMATCHES)
def test_a_layer_that_does_not_match_keeps_its_code_and_is_named(caplog, reason):
    stock = build("bert", layers=2)
    MISMATCHES[reason](stock.bert.encoder.layer[1])
    ours = converted(stock, unpad=True)
    assert "1 of 2" in caplog.text and "bert.encoder.layer.1: " in caplog.text
    assert reason in caplog.text
    assert_as_stock(ours, stock, batch(stock))


@pytest.mark.parametrize("path", ["", "intermediate", "output.LayerNorm"])
def test_a_later_hook_runs_from_the_next_call_until_it_is_removed(path):
    stock = build("bert", layers=2)
    ours, inputs = converted(stock, unpad=True), batch(stock)
    ours(**inputs)
    hooks = [doubled(path)(model.bert.encoder.layer[0]) for model in (ours, stock)]
    assert not packed_stacks(assert_as_stock(ours, stock, inputs))
    for hook in hooks:
        hook.remove()
    assert packed_stacks(assert_as_stock(ours, stock, inputs)) == 1


def test_a_loop_of_the_users_own_gets_tensors_and_transformers_masks():
    class Summing(nn.Module):
        def __init__(self, layers):
            super().__init__()
            self.layers = layers

        def forward(self, x, attention_mask, **_):
            for layer in self.layers:
                x = x + layer(x, attention_mask)
            return transformers.modeling_outputs.BaseModelOutputWithPastAndCrossAttentions(x)

    stock = build("bert", layers=2)
    stock.bert.encoder = Summing(stock.bert.encoder.layer)
    (reason,) = called(assert_as_stock(converted(stock, unpad=True), stock, batch(stock)))
    assert reason.startswith("the stack runs padded: encoder has to be called")


def test_a_layer_of_another_shape_is_left_alone_and_told_so(caplog):
    config = transformers.GPTJConfig(
        n_embd=8, n_head=1, n_layer=1, rotary_dim=4, vocab_size=8, bos_token_id=0, eos_token_id=0
    )
    fastattn.convert(transformers.GPTJModel(config), fused_loss=True)
    reasons = "its add doesn't join one branch", "it returns more than"  # the second in 5.17
    assert any(f"GPTJBlock keeps its code: {reason}" in caplog.text for reason in reasons)
    assert "fused_loss changes nothing" in caplog.text


def test_t5_in_float16_keeps_its_clamps(caplog):
    stock = build("t5").half().eval()
    ours, inputs = converted(stock), batch(stock)
    assert "its clamp" in caplog.text
    assert torch.equal(ours(**inputs).logits, stock(**inputs).logits)


def test_a_hook_on_the_head_keeps_the_loss_unfused(caplog):
    stock = build("bart")
    doubled("lm_head")(stock)
    ours = converted(stock, fused_loss=True)
    assert "left the loss of BartForConditionalGeneration unfused" in caplog.text
    assert called(assert_as_stock(ours, stock, batch(stock)))


@pytest.mark.parametrize("family", ["bert", "vit", "m2m_100", "t5"])
def test_hidden_states_and_attentions_are_returned_and_fusion_goes_on(family):
    stock = build(family, layers=2, attention="eager")
    ours, inputs = converted(stock, unpad=True), batch(stock)
    with fastattn.explain() as choices:
        outputs = ours(**inputs, output_hidden_states=True)
    assert not called(choices) and packed_stacks(choices) == tiny.stacks_with_padding(family)
    expected = stock(**inputs, output_hidden_states=True)
    for name in [name for name in expected if name.endswith("hidden_states")]:
        real = inputs["labels"] != -100 if "decoder" in name else inputs.get("attention_mask")
        real = ... if real is None else real.bool()
        assert len(outputs[name]) == 3
        for state, right in zip(outputs[name], expected[name], strict=True):
            torch.testing.assert_close(state[real], right[real])

    outputs, expected = (model(**inputs, output_attentions=True) for model in (ours, stock))
    names = [name for name in expected if name.endswith("attentions")]
    assert names and all(len(outputs[name]) == 2 for name in names)
    torch.testing.assert_close(*([each[name] for name in names] for each in (outputs, expected)))

    choices = assert_as_stock(ours, stock, inputs)  # the hooks that recorded them are still there
    assert not called(choices) and packed_stacks(choices) == tiny.stacks_with_padding(family)
