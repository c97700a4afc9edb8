"""Weights that a layer reads without calling their module: offloaded, on meta, or in a replica."""

import copy
import re

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fastattn
from tests.helpers import DEVICE, randn
from tests.nn.helpers import KINDS, arguments, build, padding, twins

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")

MASK = padding([3, 2], 3)


def offloaded(model, how, folder):
    accelerate = pytest.importorskip("accelerate")
    if how == "cpu":
        return accelerate.cpu_offload(model, DEVICE)
    if how == "disk":
        return accelerate.disk_offload(model, folder, DEVICE)
    if how == "whole layers":
        layers = ["TransformerEncoderLayer", "TransformerDecoderLayer"]
        return accelerate.cpu_offload(model, DEVICE, preload_module_classes=layers)
    places = {"encoder": "disk", "decoder": "cpu" if DEVICE.type == "cpu" else 0}
    return accelerate.dispatch_model(model, places, offload_dir=folder)


@pytest.mark.parametrize(
    ("kind", "how"),
    [(kind, "cpu") for kind in ("MultiheadAttention", "TransformerEncoder")]
    + [("Transformer", how) for how in ("disk", "whole layers", "dispatched")],
)
@torch.no_grad()
def test_an_offloaded_model_gives_what_it_gave_before(backend, kind, how, tmp_path):
    ours, stock = (module.eval() for module in twins(kind, layers=1))
    inputs = arguments(kind, MASK[1:])
    expected = stock(*inputs)
    assert_close(offloaded(ours, how, tmp_path)(*inputs), expected)


def test_an_offloaded_attention_of_a_recurrent_decoder_does_too(backend):
    layer = fastattn.nn.LuongAttention(4, score="concat", alignment="local-p", device=DEVICE)
    query, keys = randn(2, 4), randn(2, 3, 4)

    def step():
        context, _ = layer(query, layer.prepare(keys, key_padding_mask=MASK))
        return layer.combine(context, query)

    expected = step()
    offloaded(layer, "cpu", None)
    assert_close(step(), expected)


def test_a_model_that_was_offloaded_first_is_converted_too(caplog):
    model = build(nn, "TransformerEncoder", layers=1).eval()
    inputs = arguments("TransformerEncoder", MASK)[:1]
    with torch.no_grad():
        expected = model(*inputs)
        fastattn.convert(offloaded(model, "whole layers", None))
        assert_close(model(*inputs), expected)
    assert type(model.layers[0]) is fastattn.nn.TransformerEncoderLayer and not caplog.text


def test_a_wrapped_encoder_that_unpads_takes_two_copies_of_one_mask():
    model = build(fastattn.nn, "Transformer", layers=1, unpad=True)
    *inputs, memory_mask = arguments("Transformer", MASK)
    with fastattn.use_backend("reference"):
        expected = model(*inputs, memory_mask)
        assert_close(offloaded(model, "cpu", None)(*inputs, memory_mask.clone()), expected)


def with_one_on_meta(model, name):
    model = copy.deepcopy(model)
    owner, _, key = name.rpartition(".")
    setattr(model.get_submodule(owner), key, nn.Parameter(model.get_parameter(name).to("meta")))
    return model


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("MultiheadAttention", {}),
        ("MultiheadAttention", {"add_bias_kv": True}),
        ("TransformerEncoder", {"norm_first": True}),
        ("TransformerDecoderLayer", {"bias": False, "norm_first": True}),
    ],
)
@torch.no_grad()
def test_a_parameter_that_is_left_on_meta_is_named(backend, kind, options):
    model = build(fastattn.nn, kind, layers=1, **options).eval()
    inputs = arguments(kind, MASK[:1])
    for name, _ in model.named_parameters():
        local = re.sub(r"^(layers\.0\.)?(\w+_attn\.)?", "", name)
        if backend == "triton" or not name.startswith("norm."):  # a stack's, which is called
            with pytest.raises(ValueError, match=rf"^(\w+_attn\.)?{local} of a \w+ is on meta"):
                with_one_on_meta(model, name)(*inputs)


@pytest.mark.parametrize("name", ["linear2.bias", "norm2.weight"])
@torch.no_grad()
def test_the_cpus_fast_path_reads_no_parameter_on_meta(name, monkeypatch):
    model = build(fastattn.nn, "TransformerEncoderLayer", device="cpu").eval()
    monkeypatch.delattr(fastattn.internals, "native_encoder_layer")
    with pytest.raises(ValueError, match=f"^{name} of a TransformerEncoderLayer is on meta"):
        with_one_on_meta(model, name)(torch.randn(1, 3, model.linear1.in_features))


@pytest.mark.parametrize("name", ["query_proj.weight", "key_proj.weight", "score_weight"])
def test_a_recurrent_attention_names_it_too(backend, name):
    layer = with_one_on_meta(fastattn.nn.BahdanauAttention(4, device=DEVICE), name)
    with pytest.raises(ValueError, match=rf"^{name} .*is on meta"):
        layer(randn(2, 4), randn(2, 3, 4))


@pytest.mark.parametrize("kind", KINDS)
def test_a_model_that_is_all_on_meta_gives_shapes(kind):
    inputs = [t if t is None else t.to("meta") for t in arguments(kind, MASK)]
    output = build(fastattn.nn, kind, layers=1, device="meta")(*inputs)
    assert (output[0] if kind == "MultiheadAttention" else output).shape == inputs[0].shape


def replica(module):
    """As `DataParallel` makes one: its weights are attributes, and no longer parameters."""
    twin = module._replicate_for_data_parallel()
    for name, child in module.named_children():
        setattr(twin, name, replica(child))
    for name, weight in module._parameters.items():
        setattr(twin, name, None if weight is None else weight.clone())
    return twin


def test_a_replica_in_eval_computes_its_padding_while_it_has_gradients(backend):
    kind, results = "Transformer", []
    inputs = arguments(kind, MASK[1:])[:6]  # the decoder reads the source's padding
    for model in twins(kind, layers=1):
        output = replica(model.eval())(*inputs)
        results.append((output, torch.autograd.grad(output.sin().sum(), [*model.parameters()])))
    assert_close(*results)
