"""What each mask means, and the rows where masks leave little or nothing."""

import pytest
import torch

import fastattn
from fastattn.kernels.attention import tiles
from fastattn.reference.attention import unfused_attention
from fastattn.testing.accuracy import assert_accurate
from tests.functional.attention.oracle import (
    as_float,
    assert_identical,
    check,
    qkv,
    results,
    right_padding,
    tensor,
)
from tests.helpers import DEVICE, DTYPES, laid_out, randn

pytestmark = pytest.mark.usefixtures("small_tiles")


def visible(queries, keys, function=fastattn.attention, batch=1, **options):
    """Which keys each query sees, as lists of 0 and 1."""
    inputs = qkv(queries, keys, batch=batch, grad=False)
    inputs["value"] = torch.eye(keys, device=DEVICE).expand(batch, 1, keys, keys)
    return (function(**inputs, **options) > 0).int().flatten(0, 2).tolist()


def test_causal_is_bottom_right(backend):
    assert visible(2, 5, causal=True) == [[1, 1, 1, 1, 0], [1, 1, 1, 1, 1]]
    assert visible(5, 2, causal=True) == [[0, 0], [0, 0], [0, 0], [1, 0], [1, 1]]


def test_causal_is_top_left_in_the_drop_in(backend):
    options = {"function": fastattn.scaled_dot_product_attention, "is_causal": True}
    assert visible(2, 5, **options) == [[1, 0, 0, 0, 0], [1, 1, 0, 0, 0]]
    assert visible(5, 2, **options) == [[1, 0], [1, 1], [1, 1], [1, 1], [1, 1]]


def test_windows(backend):
    assert visible(2, 5, window=(2, 0)) == [[0, 1, 1, 1, 0], [0, 0, 1, 1, 1]]
    assert visible(3, 3, window=(0, 1)) == [[1, 1, 0], [0, 1, 1], [0, 0, 1]]
    assert visible(3, 3, window=(0, None)) == [[1, 1, 1], [0, 1, 1], [0, 0, 1]]
    assert visible(2, 2, window=(2**40, 2**40), causal=True) == [[1, 0], [1, 1]]


@pytest.mark.parametrize("window", [(17, 30), (30, 17)])
def test_windows_that_end_one_place_from_the_edge_of_a_tile(kernels, window):
    """Between them, each end leaves a tile with one visible score, and one with one masked."""
    check(qkv(64, 64), window=window)


@pytest.mark.parametrize("keys", [16 * 64, 16 * 65 - 3, 16 * 131 - 3])
def test_past_64_tiles_neighbours_are_skipped_together(kernels, monkeypatch, keys):
    monkeypatch.setattr(tiles, "choose", lambda *_: tiles.Tiles(32, 16, warps=2, stages=2))
    padding = torch.ones(1, keys, dtype=torch.bool, device=DEVICE)
    padding[:, 20:100] = padding[:, 500] = padding[:, -40:] = False
    check(qkv(17, keys), key_padding_mask=padding)


def test_a_bias_with_padded_rows_is_read_no_further_than_its_keys(kernels):
    room = torch.full((1, 1, 20, 48), torch.nan, device=DEVICE)
    room[..., :43] = randn(20, 43, grad=False)
    check(qkv(20, 43), bias=room[..., :43].requires_grad_())


def test_cache_lengths_end_the_keys_and_the_diagonal(backend):
    seen = visible(2, 4, batch=3, causal=True, cache_lengths=tensor([3, 4, 0]))
    assert seen == [[1, 1, 0, 0], [1, 1, 1, 0], [1, 1, 1, 0], [1] * 4, [0] * 4, [0] * 4]


def test_softcap_precedes_the_bias_and_sinks_are_raw_logits(backend):
    query, key = tensor([[[[2.0]]]]), tensor([[[[3.0], [-1.0]]]])
    bias, sinks = tensor([1.0, 5.0]), tensor([4.0])
    _, weights = fastattn.attention(
        query, key, key, scale=0.5, softcap=2.0, bias=bias, sinks=sinks, need_weights=True
    )
    logits = torch.cat([2 * torch.tanh(tensor([3.0, -1.0]) / 2) + bias, sinks])
    torch.testing.assert_close(weights.flatten(), logits.softmax(0)[:2])


@pytest.mark.portable
@pytest.mark.parametrize("dtype", DTYPES)
def test_causal_with_padding(kernels, dtype):
    check(
        qkv(40, 70, batch=2, dtype=dtype), causal=True, key_padding_mask=right_padding([70, 37], 70)
    )


@pytest.mark.parametrize("form", [torch.Tensor.bool, as_float])
def test_padding_on_the_left_and_in_holes(backend, form):
    padding = torch.zeros(2, 170, dtype=torch.bool, device=DEVICE)
    padding[0, :70] = padding[1, 32:96] = padding[1, 130] = True
    check(qkv(17, 170, batch=2, dtype=torch.float16), key_padding_mask=form(padding))


def test_padding_past_one_step_of_the_scan(kernels):
    padding = torch.ones(1, 1100, dtype=torch.bool, device=DEVICE)
    padding[0, 470:580] = padding[0, 1090] = False
    check(qkv(17, 1100, dtype=torch.float16), key_padding_mask=padding)


def test_a_float_padding_mask_is_added_and_has_a_gradient(backend):
    padding = randn(2, 100, grad=False)
    padding[:, 32:64], padding[0, 90:] = 0, -torch.inf
    check(qkv(20, 100, batch=2), key_padding_mask=padding.requires_grad_())


@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize("name", ["key_padding_mask", "attend_mask", "bias", "cache_lengths"])
def test_a_row_with_every_key_masked(backend, name, need_weights):
    padding = right_padding([0, 33], 40)
    mask = {
        "key_padding_mask": padding,
        "attend_mask": ~padding[:, None, None],
        "bias": as_float(padding)[:, None, None],
        "cache_lengths": tensor([0, 33]),
    }[name]
    inputs = qkv(3, 40, batch=2)
    outputs = fastattn.attention(**inputs, **{name: mask}, need_weights=need_weights)
    outputs = outputs if need_weights else (outputs,)
    gradients = torch.autograd.grad([t.square().sum() + t.sum() for t in outputs], inputs.values())
    for result in (*outputs, *gradients):
        assert not result[0].any() and result[1].any() and result.isfinite().all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("name", ["key_padding_mask", "bias"])
def test_a_row_of_finfo_min_gives_the_mean(backend, name, dtype):
    if backend == "reference" and DEVICE.type == "cuda":
        pytest.skip("there the reference is PyTorch's kernel, which overflows")
    inputs = qkv(3, 40, dtype=dtype)
    inputs[name] = torch.full((1, 40), torch.finfo(dtype).min, dtype=dtype, device=DEVICE)
    output, *gradients = results(inputs)
    torch.testing.assert_close(output, inputs["value"].mean(2, keepdim=True).expand_as(output))
    assert all(gradient.isfinite().all() for gradient in gradients)
    check(inputs)


def test_a_row_under_a_huge_mask_still_has_weights_that_sum_to_one(backend):
    inputs = qkv(3, 40) | {"bias": torch.full((3, 40), -1e9, device=DEVICE)}
    if backend == "reference":
        inputs = {name: t.cpu() for name, t in inputs.items()}
    (gradient,) = torch.autograd.grad(fastattn.attention(**inputs).sum(), inputs["value"])
    assert gradient.sum().item() == pytest.approx(3 * 16)


def test_float16_scores_past_its_range(backend):
    query = torch.full((1, 1, 2, 16), 200.0, dtype=torch.float16, device=DEVICE)
    padding = torch.full((1, 2), torch.finfo(torch.float16).min).to(query)
    _, weights = fastattn.attention(
        query, -query, query, key_padding_mask=padding, need_weights=True
    )
    assert weights.dtype == torch.float16 and (weights == 0.5).all()


@pytest.mark.parametrize("name", ["key_padding_mask", "cache_lengths"])
def test_nan_under_padding_has_no_effect(backend, name):
    padding = right_padding([45, 5], 80)
    inputs = qkv(20, 80, batch=2) | {name: tensor([45, 5]) if name == "cache_lengths" else padding}
    dirty = {
        name: inputs[name]
        .detach()
        .masked_fill(padding[:, None, :, None], torch.nan)
        .requires_grad_()
        for name in ("key", "value")
    }
    assert_identical(results(inputs | dirty), results(inputs))


@pytest.mark.slow
@pytest.mark.parametrize(
    "shape", [(2, 2, 20, 40), (2, 20, 40), (2, 1, 20, 40), (2, 2, 1, 40), (20, 1), (40,), ()]
)
def test_a_bias_gets_a_gradient_of_its_own_shape(kernels, shape):
    """Heavy sinks make a shift of a whole row count. One number's error is luck, so it takes 12."""

    def with_each_bias(function):
        return lambda bias, **rest: torch.stack([function(**rest, bias=each) for each in bias])

    inputs = qkv(20, 40, batch=2, heads=2, grad=False)
    inputs |= {"bias": randn(1 if shape else 12, *shape), "sinks": randn(2, grad=False) + 5}
    assert_accurate(*map(with_each_bias, (fastattn.attention, unfused_attention)), inputs)


def test_a_small_bias_shares_its_sum_among_programs(kernels):
    check(qkv(5, 8, batch=9, grad=False), bias=randn(5, 8))


@pytest.mark.parametrize(("batch", "heads"), [(2, 8), (8, 2)])
def test_a_shared_sum_keeps_the_rows_and_the_heads_of_a_bias_apart(kernels, batch, heads):
    bias = randn(2, 1, 2, 3) if batch == 2 else randn(1, 2, 2, 3)
    check(qkv(2, 3, batch=batch, heads=heads, grad=False), bias=bias)


def test_dense_masks_with_dead_tiles_between_live_ones(backend):
    attend = torch.rand(50, 130, device=DEVICE) > 0.3
    attend[:16, 32:64] = attend[16:32, :96] = False
    attend[20, 40] = True  # alone in its cell, and not in the cell's first row
    bias = randn(2, 50, 130, dtype=torch.float16, grad=False)
    bias[0, 32:, 64:96] = bias[1, :, 96:128] = -torch.inf
    check(
        qkv(50, 130, heads=2, dtype=torch.float16), attend_mask=attend, bias=bias.requires_grad_()
    )


@pytest.mark.parametrize("layout", ["transposed", "sliced"])
def test_a_strided_mask_whose_cells_live_below_their_first_row(kernels, layout):
    attend = torch.zeros(20, 70, dtype=torch.bool, device=DEVICE)
    attend[5, 40] = attend[18, 69] = True
    assert visible(20, 70, attend_mask=laid_out(attend, layout)) == attend.int().tolist()


def test_weights_averaged_over_heads(kernels):
    from fastattn.functional.attention import stacked_attention

    inputs = qkv(20, 40, heads=4, key_heads=2)
    options = {"need_weights": True, "average_weights": True, "dropout_p": 0.2, "causal": True}
    check(inputs, stacked_attention, **options)


def test_a_gradient_through_the_weights_alone(kernels):
    inputs = qkv()
    gradients = results(inputs, lambda **given: fastattn.attention(**given, need_weights=True)[1])
    expected = results(
        {"query": inputs["query"], "key": inputs["key"]},
        lambda query, key: (query @ key.mT / 4).softmax(-1),
    )
    torch.testing.assert_close(gradients[:3], expected)
    assert not gradients[3].any()
