"""torch.nn models keep their fusion under accelerate and `DataParallel`, or are told why not."""

import copy
import pickle
from unittest import mock

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fastattn
from tests.helpers import DEVICE, randn
from tests.nn.helpers import KINDS, WIDTH, arguments, build, padding, tensors
from tests.nn.test_weights import replica

PAD = padding([3, 2], 3)


@pytest.fixture
def accelerator():
    accelerate = pytest.importorskip("accelerate")
    yield accelerate.Accelerator(mixed_precision="bf16")
    accelerate.state.AcceleratorState._reset_state(True)


def run(model, inputs):
    """The real tokens' outputs, and what `explain()` heard."""
    with fastattn.explain() as choices:
        output = tensors(model(*inputs))[0]
    return output[~PAD], [reason for _, _, reason in choices]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("converted_first", [False, True])
def test_convert_and_revert_after_prepare(backend, accelerator, kind, converted_first, caplog):
    stock, inputs = build(nn, kind, layers=1), arguments(kind, PAD)
    model = fastattn.convert(copy.deepcopy(stock)) if converted_first else copy.deepcopy(stock)
    model, expected = accelerator.prepare(model), run(accelerator.prepare(stock), inputs)[0]

    output, heard = run(fastattn.convert(model, unpad=True), inputs)
    assert type(model) is getattr(fastattn.nn, kind) and heard
    assert heard.count("the stack runs packed") == {"Transformer": 2}.get(
        kind, kind.endswith("coder")
    )
    assert_close(output, expected, rtol=0.05, atol=0.05)

    output, heard = run(fastattn.revert(model), inputs)
    assert type(model) is type(stock) and not heard and not caplog.text
    assert torch.equal(output, expected)


def test_converting_a_prepared_models_copy_leaves_the_original(accelerator):
    kind = "TransformerEncoder"
    model, inputs = accelerator.prepare(build(nn, kind, layers=1)), arguments(kind, PAD)
    assert run(fastattn.convert(copy.deepcopy(model)), inputs)[1]
    assert not run(model, inputs)[1]


def test_a_model_that_is_unwrapped_again_pickles_and_reverts(accelerator):
    kind = "TransformerEncoder"
    model, inputs = accelerator.prepare(build(nn, kind, layers=1)), arguments(kind, PAD)
    model = accelerator.unwrap_model(fastattn.convert(model), keep_fp32_wrapper=False)
    for each in (pickle.loads(pickle.dumps(model)), model):
        assert run(each, inputs)[1]
        assert not run(fastattn.revert(each), inputs)[1]


@pytest.mark.parametrize("converted_first", [False, True])
def test_a_device_map_keeps_fusion_and_unpadding(backend, converted_first, caplog):
    accelerate = pytest.importorskip("accelerate")
    model, inputs = build(nn, "Transformer", layers=1), arguments("Transformer", PAD)
    expected = run(fastattn.convert(copy.deepcopy(model), unpad=True), inputs)
    if converted_first:
        fastattn.convert(model, unpad=True)
    places = dict.fromkeys(("encoder", "decoder"), 0 if DEVICE.type == "cuda" else "cpu")
    accelerate.dispatch_model(model, places, force_hooks=True)
    assert "forward" in vars(model.encoder.layers[0].linear1)
    if not converted_first:
        fastattn.convert(model, unpad=True)
    output, heard = run(model, inputs)
    assert heard == expected[1] and "convert" not in caplog.text
    assert_close(output, expected[0])
    output, heard = run(fastattn.revert(model), inputs)
    assert not heard
    assert_close(output, expected[0], rtol=1e-4, atol=1e-4)


def test_any_other_forward_on_an_instance_runs_and_is_reported(caplog):
    layer = build(nn, "TransformerEncoderLayer")
    layer.forward = lambda x: 2 * x
    assert fastattn.convert(layer)(1) == 2
    assert "its forward is set on the instance" in caplog.text


def test_an_adapter_that_is_also_called_linear_is_named_in_full(caplog):
    peft = pytest.importorskip("peft")
    model = nn.Sequential(build(nn, "TransformerEncoderLayer"))
    fastattn.convert(
        peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["linear1"]), model)
    )
    assert "peft.tuners.lora.layer.Linear, not a torch.nn.modules.linear.Linear" in caplog.text


def test_replicas_share_one_description_and_still_see_every_change(backend):
    layer, x = build(fastattn.nn, "TransformerEncoderLayer"), randn(2, 3, WIDTH)
    layer.activation, reads = nn.GELU(), mock.PropertyMock(return_value="none")
    with mock.patch.object(nn.GELU, "approximate", reads, create=True):
        replica(layer)(x)
        assert reads.call_count == 1
        replica(layer)(x)
        assert reads.call_count == 1
    for change in (
        lambda: setattr(layer.norm1, "eps", 0.5),
        lambda: setattr(layer, "activation", nn.ReLU()),
        lambda: layer.linear2.register_forward_hook(lambda *call: 2 * call[2]),
        lambda: setattr(layer.norm2, "bias", None),
    ):
        change()
        assert_close(replica(layer)(x), copy.deepcopy(layer)(x))
