"""A converted transformers model that is wrapped, hooked or patched acts as stock does."""

import copy
import functools
import inspect

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fastattn
from benchmarks.families import SEQ2SEQ, batch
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

pytestmark = pytest.mark.slow
transformers = tiny.transformers

ALL_OPTIONS = {"unpad": True, "fused_loss": True}


def layers_of(model):
    base = transformers.modeling_layers.GradientCheckpointingLayer
    return [module for module in model.modules() if isinstance(module, base)]


# accelerate


@pytest.fixture
def accelerator():
    accelerate = pytest.importorskip("accelerate")
    reset = functools.partial(accelerate.state.AcceleratorState._reset_state, True)
    reset()
    yield accelerate.Accelerator(mixed_precision="bf16")
    reset()


def assert_keeps_its_gain(model, inputs, packed):
    with fastattn.explain() as choices:
        outputs = model(**inputs)
    assert packed_stacks(choices) == packed and not called(choices)
    assert "labels" not in inputs or outputs.logits is None
    return outputs


@pytest.mark.parametrize("first", ["convert", "prepare"])
@pytest.mark.parametrize("family", ["bert", "bart", "t5"])
def test_prepare_convert_and_revert_go_in_any_order(accelerator, family, first):
    stock, inputs = build(family), batch(build(family))
    with torch.autocast(tiny.DEVICE.type, torch.bfloat16):
        fused, expected = (m(**inputs).loss for m in (converted(stock, **ALL_OPTIONS), stock))
    model = accelerator.prepare(converted(stock, **ALL_OPTIONS) if first == "convert" else stock)
    for _ in range(2):
        fastattn.convert(model, **ALL_OPTIONS)
        outputs = assert_keeps_its_gain(model, inputs, stacks_with_padding(family))
        assert inspect.signature(model.forward) == inspect.signature(build(family).forward)
        assert outputs.loss == fused and outputs.loss.dtype == torch.float32
        with fastattn.explain() as choices:
            assert fastattn.revert(copy.deepcopy(model))(**inputs).loss == expected
        assert not choices and model(**inputs).loss == fused
        assert fastattn.revert(model)(**inputs).loss == expected


def test_a_prepared_stack_unpads_also_once_it_is_unwrapped(accelerator):
    model = build("bert").bert
    inputs = {name: each for name, each in batch(model).items() if name != "labels"}
    fastattn.convert(accelerator.prepare(model), unpad=True)
    assert_keeps_its_gain(model, inputs, packed=1)
    assert_keeps_its_gain(accelerator.unwrap_model(model, keep_fp32_wrapper=False), inputs, 1)
    fastattn.revert(model)
    accelerator.unwrap_model(accelerator.prepare_model(model), keep_fp32_wrapper=False)
    assert_keeps_its_gain(fastattn.convert(model, unpad=True), inputs, packed=1)


def test_revert_and_convert_after_a_trainer_in_bfloat16(accelerator, tmp_path):
    model = converted(build("bert"), **ALL_OPTIONS)
    inputs = batch(model)
    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=1, bf16=True, use_cpu=tiny.DEVICE.type == "cpu", save_strategy="no",
        report_to=[], disable_tqdm=True, dataloader_pin_memory=False,
    )  # fmt: skip
    transformers.Trainer(model, arguments, lambda rows: dict(rows[0]), [inputs]).train()
    expected = fastattn.revert(model)(**inputs).loss
    loss = assert_keeps_its_gain(fastattn.convert(model, **ALL_OPTIONS), inputs, packed=1).loss
    assert loss.item() == pytest.approx(expected.item(), rel=0.02)


@pytest.mark.parametrize("first", ["convert", "dispatch"])
@pytest.mark.parametrize("family", ["bert", "t5"])
def test_a_device_map_of_one_device(family, first):
    accelerate = pytest.importorskip("accelerate")
    stock, inputs = build(family), batch(build(family))
    model = converted(stock) if first == "convert" else copy.deepcopy(stock)
    hook = accelerate.hooks.AlignDevicesHook(tiny.DEVICE, io_same_device=True)
    fastattn.convert(accelerate.hooks.add_hook_to_module(model, hook), **ALL_OPTIONS)
    assert_keeps_its_gain(model, inputs, stacks_with_padding(family))
    assert fastattn.revert(model)(**inputs).loss == stock(**inputs).loss
    accelerate.hooks.remove_hook_from_module(model)
    fastattn.convert(model, **ALL_OPTIONS)
    assert_keeps_its_gain(model, inputs, stacks_with_padding(family))


@pytest.mark.parametrize("family", ["bert", "bart", "t5"])
def test_a_device_map_that_hooks_every_module(caplog, backend, family):
    """As one over several GPUs does. Inside a layer, the hooks then move nothing."""
    accelerate = pytest.importorskip("accelerate")
    stock, inputs = build(family, layers=2), batch(build(family))
    places = {"": 0 if tiny.DEVICE.type == "cuda" else "cpu"}
    model = accelerate.dispatch_model(copy.deepcopy(stock), places, places[""], force_hooks=True)
    assert all("forward" in vars(layer) for layer in layers_of(model))
    fastattn.convert(model, **ALL_OPTIONS)
    assert not [record for record in caplog.records if record.name == "fastattn"]
    assert_keeps_its_gain(model, inputs, stacks_with_padding(family))
    assert_close(tiny.results(model, inputs), tiny.results(stock, inputs))


def test_a_device_map_and_then_prepare(accelerator):
    from accelerate.hooks import AlignDevicesHook, add_hook_to_module

    model, inputs = build("bart"), batch(build("bart"))
    add_hook_to_module(model, AlignDevicesHook(tiny.DEVICE, io_same_device=True))
    expected = accelerator.prepare(model)(**inputs).loss
    loss = assert_keeps_its_gain(fastattn.convert(model, **ALL_OPTIONS), inputs, packed=2).loss
    assert loss.item() == pytest.approx(expected.item(), rel=0.02)
    assert fastattn.revert(model)(**inputs).loss == expected


def test_a_device_map_that_offloads_is_named(caplog):
    accelerate = pytest.importorskip("accelerate")
    stock = build("bert").bert.eval()
    inputs = {name: each for name, each in batch(stock).items() if name != "labels"}
    model = fastattn.convert(accelerate.cpu_offload(copy.deepcopy(stock), tiny.DEVICE), unpad=True)
    assert "wholly fused 0 of 1" in caplog.text and "forward is set on the instance" in caplog.text
    with fastattn.explain() as choices:
        assert_close(model(**inputs)[0], stock(**inputs)[0])
    assert any("the stack runs padded" in choice.reason for choice in choices)


@pytest.mark.parametrize(
    ("path", "told"),
    [("", "left the loss of BertForMaskedLM unfused"), ("bert", "left bert padded")],
)
def test_another_forward_on_an_instance_stays_and_is_named(caplog, path, told):
    stock = build("bert")
    model = converted(stock, **ALL_OPTIONS)
    module, calls = model.get_submodule(path), []
    inner = module.forward
    module.forward = lambda *args, **kwargs: calls.append(1) or inner(*args, **kwargs)
    fastattn.convert(model, **ALL_OPTIONS)
    assert f"{told}: its forward is set on the instance" in caplog.text
    inputs = batch(stock)
    assert_close(model(**inputs).loss, stock(**inputs).loss)
    assert fastattn.revert(model)(**inputs).loss == stock(**inputs).loss and len(calls) == 2


# The user's own parts


def with_labelled_padding(model):
    inputs = batch(model)
    if model.config.is_encoder_decoder:
        inputs["decoder_attention_mask"] = inputs["labels"] != -100
    return inputs | {"labels": inputs["labels"].clamp(min=0)}


class Wrapper(nn.Module):
    """It runs its module again in backward, outside the head's call."""

    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, *args, **kwargs):
        return checkpoint(self.module, *args, **kwargs, use_reentrant=False)


def set_forward(module):
    inner = module.forward
    module.forward = lambda *a, **k: inner(*a, **{n: k[n] for n in k if "fastattn" not in n})
    return module


@pytest.mark.parametrize("first", ["convert", "wrap"])
@pytest.mark.parametrize("wrap", [Wrapper, torch.compile, set_forward])
@pytest.mark.parametrize(
    ("family", "task", "path"),
    [("bert", "TokenClassification", "bert"), ("bert", None, "bert"), ("bart", None, "model"),
     ("bart", None, "model.decoder"), ("t5", None, "decoder"),
     ("t5", "TokenClassification", "transformer")],
)  # fmt: skip
def test_labels_on_padding_count_under_a_wrapped_body(caplog, family, task, path, wrap, first):
    stock = build(family, task=task, **({"classifier_dropout": 0.0} if task else {}))
    inputs = with_labelled_padding(stock) | (
        {} if family == "bert" or task else {"use_cache": False}
    )
    if task:
        inputs = {name: inputs[name] for name in ("input_ids", "attention_mask")}
        inputs["labels"] = torch.zeros_like(inputs["input_ids"])
    ours = converted(stock, unpad=True) if first == "convert" else copy.deepcopy(stock)
    ours.set_submodule(path, wrap(ours.get_submodule(path)))
    if first == "wrap":
        fastattn.convert(ours, unpad=True)

    with torch.compiler.set_stance("force_eager"):
        with fastattn.explain() as choices:
            loss = ours(**inputs).loss
        found = torch.autograd.grad(loss, list(ours.parameters()), materialize_grads=True)
    expected = stock(**inputs).loss
    assert_close(loss, expected)
    assert_close(
        found, torch.autograd.grad(expected, list(stock.parameters()), materialize_grads=True)
    )
    assert packed_stacks(choices) == (family != "bert" and not task) and "padded" in caplog.text


def test_a_hook_on_a_dispatched_decoder_gets_its_mask_as_a_tensor():
    accelerate = pytest.importorskip("accelerate")
    stock, seen = build("bart"), []
    inputs = batch(stock)
    inputs["decoder_attention_mask"] = inputs["labels"] != -100
    place = 0 if tiny.DEVICE.type == "cuda" else "cpu"
    ours = converted(stock, unpad=True)
    accelerate.dispatch_model(ours, {"": place}, place, force_hooks=True)
    ours.model.decoder.register_forward_pre_hook(
        lambda _, __, keywords: seen.append(keywords["attention_mask"].sum()), with_kwargs=True
    )
    with fastattn.explain() as choices:
        assert_close(ours(**inputs).loss, stock(**inputs).loss)
    assert packed_stacks(choices) == 2
    assert seen == [inputs["decoder_attention_mask"].sum()]


def test_a_hook_that_drops_the_labels_is_an_error():
    ours = converted(build("bert"), unpad=True)
    ours.bert.register_forward_pre_hook(
        lambda _, args, keywords: (args, {"attention_mask": keywords["attention_mask"]}),
        with_kwargs=True,
    )
    with pytest.raises(RuntimeError, match="pass every keyword on"):
        ours(**with_labelled_padding(ours))


class OwnEncoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(tiny.VOCABULARY, 16)

    def forward(self, input_ids, attention_mask, inputs_embeds, return_dict=None):
        return transformers.modeling_outputs.BaseModelOutput(self.table(input_ids))


@pytest.mark.parametrize("options", [{}, ALL_OPTIONS], ids=str)
@pytest.mark.parametrize("family", [each for each in SEQ2SEQ if each != "whisper"])
def test_an_encoder_that_takes_no_other_keywords(family, options):
    stock = build(family)
    getattr(stock, "model", stock).encoder = OwnEncoder().to(tiny.DEVICE)
    ours, inputs = converted(stock, **options), batch(stock)
    for each in (inputs, with_labelled_padding(stock)):
        assert not packed_stacks(assert_as_stock(ours, stock, each))


def test_a_body_of_ones_own_keeps_the_decoder_padded(caplog):
    stock = build("bart")

    class Body(type(stock.model)):
        def forward(self, input_ids, **keywords):
            assert not [name for name in keywords if "fastattn" in name]
            return super().forward(input_ids, **keywords)

    stock.model.__class__ = Body
    inputs = with_labelled_padding(stock)
    assert packed_stacks(assert_as_stock(converted(stock, **ALL_OPTIONS), stock, inputs)) == 1
    assert "model has a forward of its own" in caplog.text


@pytest.mark.parametrize("setting", ["frozen", "autocast"])
@pytest.mark.parametrize("family", ["bert", "distilbert", "bart"])
def test_a_layers_input_and_output_change_in_place(backend, family, setting):
    """In float32, stock's own trainable layer keeps its input, and so raises."""
    stock = layers_of(build(family))[0].requires_grad_(setting != "frozen")
    x, weights = torch.randn(2, 2, 5, 16, device=tiny.DEVICE)

    def gradient(layer):
        leaf = x.clone().requires_grad_()
        h = leaf * 1
        with torch.autocast(tiny.DEVICE.type, torch.bfloat16, enabled=setting == "autocast"):
            h += layer(h, None)
            output = layer(h, None)
        output += h
        return torch.autograd.grad(output, leaf, weights)[0]

    expected = gradient(stock)
    error = (gradient(converted(stock)) - expected).norm() / expected.norm()
    assert error < (0.03 if setting == "autocast" else 1e-5)


# Patched code


@pytest.mark.parametrize("how", ["after a first call", "through functools.wraps"])
def test_a_forward_that_is_patched_on_its_class(backend, monkeypatch, how):
    stock = build("bert")
    ours, inputs = converted(stock), batch(stock)
    owner = type(stock.bert.encoder.layer[0].attention.output)
    original = owner.forward

    def patched(self, hidden_states, input_tensor):
        return original(self, 2 * hidden_states, input_tensor)

    if how == "after a first call":
        ours(**inputs)
    else:
        patched = functools.wraps(original)(patched)
    monkeypatch.setattr(owner, "forward", patched)
    assert_close(ours(**inputs).logits, stock(**inputs).logits)


def test_a_method_that_is_set_on_a_layer(backend):
    def with_skip(method):
        return lambda x: method(x) + x

    stock = build("bert")
    ours, inputs = converted(stock), batch(stock)
    for model in (ours, stock):
        layer = model.bert.encoder.layer[0]
        layer.feed_forward_chunk = with_skip(layer.feed_forward_chunk)
    assert_close(ours(**inputs).logits, stock(**inputs).logits)


def test_another_function_that_is_registered_as_sdpa(backend):
    stock = build("bert")
    ours, inputs = converted(stock), batch(stock)
    original = transformers.AttentionInterface()["sdpa"]

    def sharper(module, query, *rest, **keywords):
        return original(module, 4 * query, *rest, **keywords)

    transformers.AttentionInterface.register("sdpa", sharper)
    try:
        assert_close(ours(**inputs).logits, stock(**inputs).logits)
    finally:
        transformers.AttentionInterface.register("sdpa", original)
