"""The smallest calls in which attention's rounding errors don't average out."""

import pytest
import torch

import fastattn
from fastattn.reference.attention import unfused_attention
from fastattn.testing.accuracy import tf32
from tests.functional.attention.oracle import check, qkv, results
from tests.helpers import randn


@pytest.mark.parametrize("queries", [1, 65], ids=["one launch", "two launches"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_lone_key_gets_no_gradient_under_dropout(kernels, dtype, queries):
    """Its weight is 1 whatever the score. The rounded output would leave about an eps."""
    inputs = qkv(queries, 1, heads=4, dtype=dtype)
    _, grad_query, grad_key, _ = results(inputs, dropout_p=0.25)
    assert grad_query.abs().max() < 1e-5 and grad_key.abs().max() < 1e-4


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_two_keys_that_nearly_cancel(kernels, dtype, seed):
    """Values with a large part in common: only their difference affects the gradients."""
    torch.manual_seed(seed)
    inputs = qkv(1, 2, dtype=dtype)
    inputs["value"] = (inputs["value"].detach() + 30).requires_grad_()
    wide = {name: t.detach().double().requires_grad_() for name, t in inputs.items()}
    incoming = randn(1, 1, 1, 16, dtype=dtype, grad=False)
    (ours,) = torch.autograd.grad(fastattn.attention(**inputs), inputs["key"], incoming)
    (exact,) = torch.autograd.grad(unfused_attention(**wide), wide["key"], incoming.double())
    assert (ours - exact).norm() <= 2 * torch.finfo(dtype).eps * exact.norm()


def test_sinks_count_in_the_weights_total(kernels):
    check(qkv(20, 2, heads=4), sinks=randn(4), need_weights=True)


@pytest.mark.portable
def test_tf32_does_not_shrink_results(kernels):
    """Uncorrected, the tensor cores' truncation makes every result at least 0.1% too small."""
    inputs = qkv(40, 60, 64)
    with tf32():
        ours = results(inputs)
    wide = {name: t.detach().double().requires_grad_() for name, t in inputs.items()}
    for result, exact in zip(ours, results(wide, unfused_attention), strict=True):
        assert abs((result * exact).sum() / exact.square().sum() - 1) < 2e-4


@pytest.mark.parametrize("size", [100, 10_000])
@pytest.mark.parametrize("dim", [40, 64])
def test_large_float32_scores(kernels, dim, size):
    """Each row is one-hot, so a weight that backward recomputes must be exactly 1."""
    inputs = qkv(70, 70, dim)
    inputs |= {name: size * inputs[name].detach() for name in ("query", "key")}
    check(inputs, causal=True)
    inputs = {name: tensor.requires_grad_() for name, tensor in inputs.items()}
    _, grad_query, grad_key, _ = results(inputs, causal=True)
    wide = {name: t.detach().double().requires_grad_() for name, t in inputs.items()}
    exact = results(wide, unfused_attention, causal=True)
    # These two nearly vanish. What rounding leaves of them grows with the inputs.
    for gradient, expected in zip((grad_query, grad_key), exact[1:3], strict=True):
        assert (gradient - expected).abs().max() <= 1e-5 * size + 1e-2 * expected.abs().max()
