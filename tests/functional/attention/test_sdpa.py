"""scaled_dot_product_attention against torch's own."""

import pytest
import torch
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

import fastattn
from fastattn.testing.accuracy import assert_accurate
from tests.functional.attention.oracle import qkv, results, right_padding, tensor, torchs
from tests.helpers import DEVICE, randn

ours = fastattn.scaled_dot_product_attention


@pytest.mark.parametrize("kind", ["bool", "float"])
@pytest.mark.parametrize(
    ("query", "key", "value", "mask", "grouped"),
    [
        ((), (), (), (5, 7), False),
        ((2,), (2,), (2,), (2, 1, 7), False),
        ((2, 1), (2, 1), (2, 1), (2, 1, 1, 7), False),
        ((2, 2, 1), (2, 2, 1), (2, 2, 1), (2, 1, 1, 5, 7), False),
        ((2, 1), (1, 2), (), (7,), False),
        ((2,), (2, 1), (2, 2), (2, 5, 1), False),
        ((1, 4), (1, 2), (1, 2), (4, 5, 7), True),
        ((6,), (2,), (3,), (5, 7), True),
    ],
)
def test_ranks_and_broadcasts(backend, query, key, value, mask, grouped, kind):
    attn_mask = randn(*mask) if kind == "float" else torch.rand(mask, device=DEVICE) > 0.3
    if mask[-1] == 1:
        attn_mask = attn_mask.detach()  # its gradient is rounding noise around zero
    inputs = {"query": randn(*query, 5, 8), "key": randn(*key, 7, 8), "value": randn(*value, 7, 4)}
    assert_accurate(ours, torchs, inputs | {"attn_mask": attn_mask, "enable_gqa": grouped})


@pytest.mark.parametrize("leading", [(0,), (0, 2), (2, 0)])
def test_empty_batches(backend, leading):
    x = randn(*leading, 5, 8)
    assert ours(x, x, x, torch.ones(5, 5, device=DEVICE)).shape == x.shape


def test_a_float32_mask_on_bfloat16_inputs(backend):
    inputs = qkv(dtype=torch.bfloat16) | {"attn_mask": randn(20, 40, grad=False)}
    assert_accurate(ours, torchs, inputs)


def test_an_expanded_padding_mask_is_read_as_one(kernels):
    attend = (~right_padding([9, 70], 80))[:, None, None].expand(2, 1, 20, 80)
    assert_accurate(ours, torchs, qkv(20, 80, batch=2) | {"attn_mask": attend})
    assert "attention_cells" not in kernels


def test_a_mask_and_is_causal_both_apply(backend):
    inputs, attend = qkv(5, 7), torch.rand(5, 7, device=DEVICE) > 0.3
    expected = results(inputs, torchs, attn_mask=attend.tril())
    torch.testing.assert_close(results(inputs, ours, attn_mask=attend, is_causal=True), expected)


@pytest.mark.parametrize(("make", "diagonal"), [(causal_upper_left, 0), (causal_lower_right, 3)])
def test_causal_bias(backend, make, diagonal):
    inputs, dense = qkv(2, 5), torch.ones(2, 5, dtype=torch.bool, device=DEVICE).tril(diagonal)
    expected = results(inputs, torchs, attn_mask=dense)
    torch.testing.assert_close(results(inputs, ours, attn_mask=make(2, 5)), expected)


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("heads", [(), (2,)])
def test_jagged(backend, heads, is_causal):
    query, key = randn(9, *heads, 8), randn(12, *heads, 8)
    query_offsets, key_offsets = tensor([0, 2, 9]), tensor([0, 7, 12])

    def nested(values, offsets):
        jagged = torch.nested.nested_tensor_from_jagged(values, offsets)
        return jagged.transpose(1, 2) if heads else jagged

    def jagged(query, key):
        queries, keys = nested(query, query_offsets), nested(key, key_offsets)
        output = ours(queries, keys, keys, is_causal=is_causal)
        assert output.shape == queries.shape
        return (output.transpose(1, 2) if heads else output).values()

    def one_by_one(query, key):
        pairs = zip(query.split([2, 7]), key.split([7, 5]), strict=True)
        outputs = [
            torchs(q.movedim(0, -2), k.movedim(0, -2), k.movedim(0, -2), is_causal=is_causal)
            for q, k in pairs
        ]
        return torch.cat(outputs, -2).movedim(-2, 0)

    assert_accurate(jagged, one_by_one, {"query": query, "key": key})


def test_standing_in_for_torchs_function(backend, monkeypatch):
    layer, x = torch.nn.MultiheadAttention(16, 2).to(DEVICE), randn(5, 2, 16)

    def stock_layer(x):
        return layer(x, x, x, need_weights=False)[0]

    expected = results({"x": x}, stock_layer)
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", ours)
    with fastattn.explain() as choices:
        torch.testing.assert_close(results({"x": x}, stock_layer), expected)
    assert [choice.op for choice in choices] == ["attention"]


def test_standing_in_on_nested_tensors_that_torch_serves(monkeypatch):
    x = torch.nested.nested_tensor([randn(2, n, 8, grad=False) for n in (3, 5)])
    expected = torch.nn.functional.scaled_dot_product_attention(x, x, x)
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", ours)
    torch.testing.assert_close(ours(x, x, x).unbind(), expected.unbind())


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"query": randn(16)}, ValueError, r"must be \(..., length, dim\)"),
        ({"query": randn(1, 4, 5, 16)}, ValueError, "enable_gqa=True"),
        ({"attn_mask": tensor([1] * 7)}, TypeError, "attn_mask must be bool or float"),
        ({"attn_mask": randn(7, 5)}, ValueError, "attn_mask must broadcast to the scores"),
        ({"attn_mask": causal_upper_left(5, 7), "is_causal": True}, ValueError, "not both"),
        ({"dropout_p": -0.1}, ValueError, "dropout_p must be between 0 and 1"),
    ],
)
def test_bad_input(change, error, message):
    with pytest.raises(error, match=message):
        ours(**(qkv(5, 7, heads=2) | change))
