"""A converted transformers model that is indexed, pruned or frozen acts as stock does."""

import copy
import pickle

import pytest
import torch
from torch import nn

import fastattn
from benchmarks.families import FAMILIES, MASKED, SEQ2SEQ, batch
from fastattn.testing import count_work
from tests.integrations import tiny
from tests.integrations.tiny import (
    assert_as_stock,
    assert_close,
    build,
    called,
    converted,
    packed_stacks,
    stacks_with_padding,
)
from tests.plans.helpers import op_by_op

pytestmark = pytest.mark.slow
transformers = tiny.transformers


# Outputs by position


def kind(value):
    return value.shape if torch.is_tensor(value) else type(value)


@pytest.mark.parametrize("options", [{}, {"unpad": True}, {"fused_loss": True}], ids=str)
@pytest.mark.parametrize("family", MASKED + SEQ2SEQ)
def test_each_position_holds_what_stocks_does_or_says_why_not(family, options):
    stock = build(family)
    ours = converted(stock, **options)
    extras = [{}, {"output_hidden_states": True}] + [{"use_cache": True}] * (family in SEQ2SEQ)
    for training in (True, False):
        for extra in extras:
            inputs = batch(stock) | extra
            outputs, expected = (model.train(training)(**inputs) for model in (ours, stock))
            assert isinstance(outputs, type(expected))
            assert list(outputs) == list(expected)
            assert list(map(id, outputs.values())) == list(map(id, outputs.to_tuple()))
            for index, name in enumerate(expected):
                if getattr(outputs, name) is not None:
                    assert kind(outputs[index]) == kind(expected[index])
                    assert outputs[index - len(expected)] is outputs[index:][0] is outputs[name]
                    continue
                cause = "fused_loss" if name == "logits" else "use_cache=True"
                with pytest.raises(ValueError, match=cause):
                    outputs[index]
                assert outputs.to_tuple()[index] is None

            outputs = ours(**inputs, return_dict=False)
            assert list(map(kind, outputs)) == list(map(kind, expected.to_tuple()))
            assert_close(outputs[0], expected.loss)


def test_an_output_that_is_made_anew_keeps_its_gaps():
    model = converted(build("t5"), unpad=True, fused_loss=True)
    with torch.no_grad():
        outputs = model(**batch(model))
    copies = type(outputs)(dict(outputs)), pickle.loads(pickle.dumps(outputs))
    gathered = type(outputs)((name, outputs[name]) for name in outputs)  # as DataParallel does
    widened = pytest.importorskip("accelerate").utils.convert_to_fp32(outputs)
    for each in (*copies, gathered, widened, torch.utils._pytree.tree_map(torch.clone, outputs)):
        loss, logits, cache, states = each.values()
        assert loss == outputs.loss and logits is cache is None and states is each[3]
        assert torch.equal(states, outputs.encoder_last_hidden_state)
        with pytest.raises(ValueError, match="fused_loss"):
            each[1]


# Pruned heads


def prune(model, how):
    """Half of each attention's heads, with the stated sizes left as they were."""

    def halve(module, name, axis):
        if (old := getattr(module, name)) is not None:
            half = old.data.chunk(2, axis)[0].clone()
            if how == "data":
                old.data, old.grad = half, None
            else:
                setattr(module, name, nn.Parameter(half))

    inputs = "query key value q_lin k_lin v_lin q_proj k_proj v_proj q k v".split()
    outputs = "attention.output.dense", ".out_lin", ".out_proj", ".o_proj", ".o"
    for path, module in model.named_modules():
        if path.rpartition(".")[2] in inputs:
            halve(module, "weight", 0)
            halve(module, "bias", 0)
        elif path.endswith((*outputs, "relative_attention_bias")):
            halve(module, "weight", 1)
        if hasattr(module, "n_heads") and hasattr(module, "o"):  # stock T5 reads this one
            module.n_heads //= 2
        if type(module).__name__ == "WhisperAttention":  # and Whisper this
            module.num_heads //= 2


@pytest.mark.parametrize("how", ["parameter", "data"])
@pytest.mark.parametrize("unpad", [False, True])
@pytest.mark.parametrize(
    ("family", "backend"),
    [*((each, "reference") for each in FAMILIES if each != "flan_t5"), ("bert", "triton")],
    indirect=["backend"],
)
def test_pruned_heads(family, backend, unpad, how):
    stock = build(family, heads=4)
    ours, inputs = converted(stock, unpad=unpad), batch(stock)
    if how == "data":
        ours(**inputs)
    for model in (ours, stock):
        prune(model, how)
    choices = assert_as_stock(ours, stock, inputs)
    assert not called(choices) and packed_stacks(choices) == unpad * stacks_with_padding(family)


def test_pruned_heads_under_adapters():
    peft = pytest.importorskip("peft")
    stock = build("bert", heads=4)
    prune(stock, "parameter")
    config = peft.LoraConfig(r=2, target_modules=["query"], init_lora_weights=False)
    stock.bert.encoder.layer[0].attention.self.query.out_features = 8
    stock = peft.get_peft_model(stock, config)
    assert packed_stacks(assert_as_stock(converted(stock, unpad=True), stock, batch(stock))) == 1


# Memory


def saved_bytes(model, inputs, autocast):
    """Beside the parameters, with each layer run op by op."""
    storages = {}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with op_by_op(), torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        with torch.autocast(tiny.DEVICE.type, torch.bfloat16, enabled=autocast):
            model(**inputs)
    for parameter in model.parameters():
        storages.pop(parameter.untyped_storage().data_ptr(), None)
    return sum(storage.nbytes() for storage in storages.values())


def saved_bytes_of_plans(model, inputs, autocast):
    with count_work.count() as cost:
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            model(**inputs)
    return cost.saved_bytes


@pytest.mark.parametrize(
    "measure", [saved_bytes, pytest.param(saved_bytes_of_plans, marks=pytest.mark.interpreter)]
)
@pytest.mark.parametrize(
    ("dtype", "autocast"),
    [(torch.float32, False), (torch.float32, True), (torch.bfloat16, True)],
    ids=str,
)
@pytest.mark.parametrize("family", ["bert", "bart"])
def test_a_small_batch_saves_no_more_than_stock(kernels, family, dtype, autocast, measure):
    stock = build(family, width=64).to(dtype)
    inputs = batch(stock, (4, 3), (3, 4))
    assert 0 < measure(converted(stock), inputs, autocast) <= measure(stock, inputs, autocast)


@pytest.mark.parametrize("frozen", ["key", "embeddings", "attention.self", "bias"])
@pytest.mark.parametrize("anomaly", [False, True], ids=["plan", "op by op"])
def test_the_gradients_of_q_k_and_v_with_some_parameters_frozen(kernels, frozen, anomaly):
    stock = build("bert")
    for name, parameter in stock.named_parameters():
        parameter.requires_grad_(frozen not in name)
    with torch.autograd.set_detect_anomaly(anomaly):
        assert_as_stock(converted(stock), stock, batch(stock))


# What transformers does to a model


@pytest.mark.parametrize("asked", ["output_hidden_states", "output_attentions"])
@pytest.mark.parametrize("first", ["convert", "ask"])
@pytest.mark.parametrize("family", FAMILIES)
def test_asking_once_for_states_or_attentions_leaves_fusion_on(caplog, family, first, asked):
    stock = build(family, attention="eager")
    ours, inputs = copy.deepcopy(stock), batch(stock)
    if first == "convert":
        fastattn.convert(ours, unpad=True)
    ours(**inputs, **{asked: True})
    assert any(module._forward_hooks for module in ours.modules())
    if first == "ask":
        fastattn.convert(ours, unpad=True)
    with fastattn.explain() as choices:
        assert_close(ours(**inputs).loss, stock(**inputs).loss)
    assert not [record for record in caplog.records if record.name == "fastattn"]
    assert choices and not called(choices)
    assert packed_stacks(choices) == stacks_with_padding(family)


@pytest.mark.parametrize("family", SEQ2SEQ)
def test_a_cache_goes_by_either_name_and_arguments_by_position(family):
    """The installed transformers' own name for it, and `past_key_values`, which all take."""
    stock = build(family).eval()
    inputs = batch(stock)
    words = inputs.pop("labels").abs() % tiny.VOCABULARY
    positional = *inputs.values(), *[None] * (family == "whisper")

    def logits(model):
        found = []
        for use_old_name in (False, True):
            first = model(*positional, words[:, :2])
            name = list(first)[1]
            cache = {"past_key_values" if use_old_name else name: first[name]}
            found.append(model(*positional, words[:, 2:3], **cache).logits)
        return found

    with fastattn.explain() as choices:
        assert_close(logits(converted(stock, unpad=True)), logits(stock))
    assert choices and not called(choices)
