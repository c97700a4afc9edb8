"""Inference on the CPU takes torch's native operators, but only where they are right."""

from unittest import mock

import pytest
import torch

import fastattn
from fastattn import internals
from tests.helpers import DEVICE, randn
from tests.nn.helpers import WIDTH, assert_infers, causal_mask, floats, padding, slow_path, twins

pytestmark = [
    pytest.mark.skipif(DEVICE.type != "cpu", reason="the tests' tensors are on the GPU"),
    pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors"),
]


def spy_on(operator):
    return mock.patch.object(internals, operator, wraps=getattr(internals, operator))


def evaluating(kind, **options):
    return (module.eval() for module in twins(kind, dropout=0.1, **options))


@pytest.mark.parametrize(
    "masks, native",
    [
        ({}, True),
        ({"src_key_padding_mask": padding([4, 2], 4)}, True),
        ({"src_key_padding_mask": floats(padding([4, 2], 4)), "src_mask": causal_mask(4)}, True),
        ({"is_causal": True}, True),
        ({"src_key_padding_mask": padding([4, 0], 4)}, False),
        ({"src_key_padding_mask": ~padding([0, 1], 4), "is_causal": True}, False),
        ({"src_key_padding_mask": floats(padding([4, 2], 4)).clamp(min=-1)}, False),
        ({"src_mask": causal_mask(4).float()}, False),
    ],
)
def test_a_layer_is_native_under_masks_that_only_mask_and_leave_a_key(masks, native):
    spelled_out = {"src_mask": causal_mask(4)} if "is_causal" in masks else {}
    inputs = {"src": randn(2, 4, WIDTH), **masks}
    with spy_on("native_encoder_layer") as operator:
        assert_infers(*evaluating("TransformerEncoderLayer"), inputs, spelled_out)
    assert operator.called == native


def test_self_attention_is_native():
    x = randn(2, 4, WIDTH)
    with spy_on("native_multi_head_attention") as operator:
        assert_infers(*evaluating("MultiheadAttention"), {"query": x, "key": x, "value": x})
    assert operator.called


@pytest.mark.parametrize("spell", [lambda mask: mask, floats], ids=["bool", "float"])
def test_an_encoder_skips_trailing_padding_as_torchs_does(spell):
    ours, stock = evaluating("TransformerEncoder", norm=False)
    pad = padding([4, 2], 5)
    inputs = {"src": randn(2, 5, WIDTH), "src_key_padding_mask": spell(pad)}
    assert_infers(ours, stock, inputs, where=~pad)
    with torch.no_grad():
        assert not ours(**inputs)[pad].any()
        assert torch.equal(ours(**inputs), stock(**inputs))


@pytest.mark.parametrize(
    "masks",
    [
        {"src_key_padding_mask": ~padding([0, 2], 4)},
        {"src_key_padding_mask": padding([4, 2], 4).float()},
        {"src_key_padding_mask": padding([4, 2], 4), "mask": causal_mask(4)},
    ],
    ids=["left padding", "a bias", "causal too"],
)
def test_an_encoder_computes_every_position_under_other_masks(masks):
    ours, stock = evaluating("TransformerEncoder")
    ours.mask_check = False
    assert_infers(ours, stock, {"src": randn(2, 4, WIDTH), **masks})


def test_a_nested_input_stays_nested():
    ours, stock = evaluating("TransformerEncoder")
    x = torch.nested.nested_tensor([randn(n, WIDTH, grad=False) for n in (3, 1)])
    with torch.no_grad(), spy_on("native_encoder_layer") as operator:
        output = ours(x)
        assert operator.call_count == 2
        torch.testing.assert_close(output.unbind(), stock(x).unbind())


def test_torchs_switch_gradients_and_the_kernels_each_turn_it_off():
    ours, x = next(evaluating("TransformerEncoder", layers=1)), randn(1, 4, WIDTH, grad=False)
    with spy_on("native_encoder_layer") as operator:
        with torch.no_grad(), slow_path():
            ours(x)
        with torch.no_grad(), fastattn.use_backend("triton"), fastattn.explain() as log:
            ours(x)
        ours.requires_grad_(False).layers[0].linear2.bias.requires_grad_()
        assert ours(x).requires_grad
    assert not operator.called
    assert {choice.backend for choice in log} == {"triton"}


def test_demanding_the_kernels_where_they_cannot_run_raises():
    ours = next(evaluating("TransformerEncoderLayer", dtype=torch.float64))
    with (
        torch.no_grad(),
        fastattn.use_backend("triton"),
        pytest.raises(ValueError, match="float64"),
    ):
        ours(randn(1, 4, WIDTH, dtype=torch.float64))
