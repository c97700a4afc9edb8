"""Shapes, strides, dtypes and autograd's demands."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fastattn
from fastattn.functional.attention import stacked_attention
from fastattn.testing.accuracy import tf32
from tests.functional.attention.oracle import (
    assert_identical,
    check,
    qkv,
    results,
    right_padding,
    tensor,
)
from tests.helpers import DEVICE, DTYPES, LAYOUTS, far_apart, laid_out, randn


@pytest.mark.parametrize("dim", [64, 128, 256])
def test_the_shipped_tiles(kernels, dim):
    inputs = qkv(129, 131, dim, dtype=torch.bfloat16)
    check(inputs, causal=True, key_padding_mask=right_padding([130], 131))


@pytest.mark.parametrize(("dim", "value_dim"), [(1, 1), (24, 96), (96, 8)])
def test_head_dims(kernels, dim, value_dim):
    check(qkv(33, 33, dim, value_dim=value_dim))


@pytest.mark.parametrize(("dim", "value_dim"), [(1000, 40), (24, 512), (1024, 300)])
def test_wide_heads(kernels, dim, value_dim):
    inputs = qkv(5, 36, dim, value_dim=value_dim, dtype=torch.bfloat16)
    check(inputs, causal=True, key_padding_mask=right_padding([35], 36), need_weights=True)


@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (1, 33), (33, 1), (17, 65)])
def test_sizes(backend, queries, keys):
    check(qkv(queries, keys, dtype=torch.float16))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("scale", [0, -0.3])
def test_scales(backend, scale, dtype):
    check(qkv(dtype=dtype), scale=scale, causal=True)


@pytest.mark.parametrize("layout", LAYOUTS[1:])
def test_layouts(kernels, layout):
    inputs = qkv(18, 35, batch=2, dtype=torch.float16) | {
        "bias": randn(2, 1, 18, 35, dtype=torch.float16),
        "attend_mask": torch.rand(18, 35, device=DEVICE) > 0.2,
        "key_padding_mask": right_padding([30, 35], 35),
        "cache_lengths": tensor([33, 20]),
        "sinks": randn(1, grad=False),
    }
    check({name: laid_out(value, layout) for name, value in inputs.items()})


def test_the_gradient_of_a_sum(kernels):
    inputs = qkv()
    output = fastattn.attention(**inputs)
    expanded = torch.autograd.grad(output.sum(), inputs.values(), retain_graph=True)
    compact = torch.autograd.grad(output, inputs.values(), torch.ones_like(output))
    torch.testing.assert_close(expanded, compact)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_offsets_past_32_bits(kernels, axis):
    sizes = [3 if axis == each else 1 for each in range(2)]
    inputs = qkv(3, 3, 5, batch=sizes[0], heads=sizes[1], dtype=torch.float16)
    inputs["bias"] = randn(*sizes, 3, 3, dtype=torch.float16)
    far = far_apart(torch.cat(list(inputs.values()), 3), axis).detach().split([5, 5, 5, 3], 3)
    spread = {name: part.requires_grad_() for name, part in zip(inputs, far, strict=True)}
    torch.testing.assert_close(results(spread), results(inputs))


@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 3, 4), (2, 0, 4), (2, 3, 0)])
def test_empty_inputs(backend, batch, queries, keys):
    inputs = qkv(queries, keys, batch=batch, heads=2, value_dim=8)
    inputs |= {"bias": randn(queries, keys), "sinks": randn(2)}
    output, weights = fastattn.attention(**inputs, need_weights=True, dropout_p=0.1, causal=True)
    assert (output.shape, weights.shape) == ((batch, 2, queries, 8), (batch, 2, queries, keys))
    gradients = torch.autograd.grad(output.sum() + weights.sum(), inputs.values())
    assert [t.shape for t in gradients] == [t.shape for t in inputs.values()]
    assert not any(t.any() for t in (output, *gradients))


@pytest.mark.parametrize(
    ("wanted", "launched"),
    [
        ("query", ["grad_query"]),
        ("key", ["grad_query", "grad_key_value"]),  # the first only sums each row's delta
        ("value", ["grad_key_value"]),
    ],
)
def test_only_some_inputs_need_gradients(kernels, wanted, launched):
    inputs = qkv(grad=False)
    inputs[wanted].requires_grad_()
    check(inputs)
    assert kernels == [f"attention_{name}" for name in ("forward", *launched)]


@pytest.mark.parametrize("stacked", [2, 3])
def test_a_stack_gets_one_gradient_buffer_with_its_own_strides(kernels, stacked):
    stack = randn(2, 20, stacked, 2, 16).detach().permute(2, 0, 3, 1, 4).requires_grad_()
    inputs = (stack, None, None) if stacked == 3 else (randn(2, 2, 5, 16), stack, None)
    output = stacked_attention(*inputs)
    (gradient,) = torch.autograd.grad(output.square().sum(), stack)
    assert gradient.stride() == stack.stride()
    apart = fastattn.attention(*inputs[: 3 - stacked], *stack.unbind())
    assert_identical([output, gradient], [apart, *torch.autograd.grad(apart.square().sum(), stack)])


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3), (2, 0, 1, 3)])
def test_the_output_follows_the_querys_order_in_memory(kernels, order):
    query = torch.empty_permuted((2, 2, 3, 16), order, device=DEVICE).normal_()
    assert fastattn.attention(query, query, query).stride() == query.stride()


@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_autocast(backend, dtype):
    inputs = qkv() | {"bias": randn(20, 40)}
    with torch.autocast(DEVICE.type, dtype):
        output, *gradients = results(inputs)
    assert output.dtype == dtype and {t.dtype for t in gradients} == {torch.float32}
    cast = {name: inputs[name].to(dtype) for name in ("query", "key", "value")}
    assert_identical([output], [fastattn.attention(**(inputs | cast))])


def test_backward_twice_changes_nothing(kernels):
    inputs = qkv() | {"bias": randn(20, 40)}
    outputs = fastattn.attention(**inputs, dropout_p=0.3, need_weights=True)
    incoming = [torch.randn_like(t) for t in outputs]
    watched = [*inputs.values(), *outputs, *incoming]
    before = [t.detach().clone() for t in watched]
    first = torch.autograd.grad(outputs, inputs.values(), incoming, retain_graph=True)
    assert_identical(torch.autograd.grad(outputs, inputs.values(), incoming), first)
    assert_identical(watched, before)


def test_double_backward_is_refused(kernels):
    inputs = qkv()
    loss = fastattn.attention(**inputs).sum()
    (gradient,) = torch.autograd.grad(loss, inputs["query"], create_graph=True)
    with pytest.raises(RuntimeError, match="no double backward"):
        (loss + gradient.square().sum()).backward()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_makes_the_same_dropout_mask(backend, reentrant):
    def attend(x):
        return fastattn.attention(x, x, x, dropout_p=0.5)

    x, gradients = randn(1, 1, 9, 16), []
    for function in (attend, lambda x: checkpoint(attend, x, use_reentrant=reentrant)):
        torch.manual_seed(1)
        x.grad = None
        function(x).square().sum().backward()
        gradients.append(x.grad)
    assert_identical(gradients[:1], gradients[1:])


def test_float32_is_not_rounded_to_tf32(kernels):
    inputs = qkv(40, 40, 64)
    wide = {name: value.detach().double().requires_grad_() for name, value in inputs.items()}
    exact = results(wide, torch.nn.functional.scaled_dot_product_attention)
    for ours, expected in zip(results(inputs), exact, strict=True):
        assert (ours - expected).abs().max() < 1e-5


def test_tf32_follows_torchs_setting(kernels):
    inputs = qkv(grad=False)
    strict = fastattn.attention(**inputs)
    with tf32():
        assert 1e-5 < (fastattn.attention(**inputs) - strict).abs().max() < 1e-2


def test_a_call_past_the_limits_takes_the_reference_or_raises():
    inputs = qkv(2, 2, 1025)
    with fastattn.explain() as choices:
        output = fastattn.attention(**inputs)
    assert_identical([output], [torch.nn.functional.scaled_dot_product_attention(**inputs)])
    assert [choice.backend for choice in choices] == ["reference"]
    with (
        fastattn.use_backend("triton"),
        pytest.raises(ValueError, match="head dims from 1 to 1024"),
    ):
        fastattn.attention(**inputs)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"query": [1.0]}, TypeError, "query must be a tensor, got list"),
        ({"key": None}, TypeError, "key must be a tensor"),
        ({"query": torch.ones(2, 3, 8)}, ValueError, r"query must be a dense \(batch, heads"),
        ({"key": torch.ones(1, 2, 4, 8, device="meta")}, ValueError, "key is on meta"),
        ({"value": torch.ones(1, 2, 4, 8).half()}, TypeError, "value is torch.float16 but query"),
        ({"query": torch.ones(1, 2, 3, 8).long()}, TypeError, "query must have a floating-point"),
        ({"value": torch.ones(1, 2, 5, 8)}, ValueError, "key and value must agree"),
        ({"query": torch.ones(2, 2, 3, 8)}, ValueError, "must agree in batch"),
        ({"query": torch.ones(1, 2, 3, 9)}, ValueError, "must agree in dim"),
        ({"query": torch.ones(1, 3, 3, 8)}, ValueError, "multiple of key's, got 3 and 2"),
        ({"causal": "no"}, TypeError, "causal must be True or False, got str"),
        ({"bias": torch.ones(3, 4).to_sparse()}, TypeError, "bias must be dense"),
        ({"dropout_p": 1.5}, ValueError, "dropout_p must be between 0 and 1, got 1.5"),
        ({"dropout_p": float("nan")}, ValueError, "dropout_p must be between"),
        ({"scale": float("inf")}, ValueError, "scale must be finite"),
        ({"scale": torch.ones(())}, TypeError, "scale must be a number"),
        ({"softcap": 0}, ValueError, "softcap must be positive"),
        ({"window": 3}, TypeError, r"window must be a pair \(left, right\)"),
        ({"window": (-1, -1)}, ValueError, "None is unbounded"),
        ({"sinks": torch.ones(3)}, ValueError, r"sinks must have shape \(query heads,\)"),
        ({"key_padding_mask": torch.ones(1, 4).long()}, TypeError, "True = padding"),
        ({"key_padding_mask": torch.ones(4, 1)}, ValueError, r"\(batch, keys\) = \(1, 4\)"),
        ({"cache_lengths": torch.ones(1)}, TypeError, "cache_lengths must be int32 or int64"),
        ({"attend_mask": torch.ones(3, 4)}, TypeError, "pass a float mask as bias"),
        ({"bias": torch.ones(3, 4).bool()}, TypeError, "pass a bool mask as attend_mask"),
        ({"bias": torch.ones(2, 1, 3, 4)}, ValueError, "bias must broadcast to the scores"),
    ],
)
def test_bad_input(backend, change, error, message):
    good = {name: value.cpu() for name, value in qkv(3, 4, 8, heads=2).items()}
    with pytest.raises(error, match=message):
        fastattn.attention(**(good | change))
