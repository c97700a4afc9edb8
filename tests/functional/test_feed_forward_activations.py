"""Activations and their derivatives element by element, as a norm over a matmul can hide faults."""

import pytest
import torch
import triton
import triton.language as tl

from fastattn.kernels.common.activations import activate, tanh
from fastattn.reference.feed_forward import ACTIVATIONS
from tests.helpers import DEVICE, DTYPES

SIZE = 1024


@triton.jit
def apply_tanh(x, result, SIZE: tl.constexpr):
    tl.store(result + tl.arange(0, SIZE), tanh(tl.load(x + tl.arange(0, SIZE))))


@triton.jit
def apply_activation(x, values, derivatives, ACTIVATION: tl.constexpr, SIZE: tl.constexpr):
    value, derivative = activate(tl.load(x + tl.arange(0, SIZE)), ACTIVATION)
    tl.store(values + tl.arange(0, SIZE), value)
    tl.store(derivatives + tl.arange(0, SIZE), derivative)


def both_signs(*magnitudes):
    half = torch.cat(magnitudes).to(DEVICE)
    return torch.cat([half, -half])


@pytest.mark.portable
def test_tanh_is_relatively_accurate_from_zero_to_infinity():
    special = torch.tensor([torch.inf, torch.nan])
    x = both_signs(torch.linspace(0, 3, 400), torch.logspace(-30, 38, 110), special)
    result = torch.empty_like(x)
    apply_tanh[(1,)](x, result, SIZE)
    torch.testing.assert_close(result, x.double().tanh().float(), rtol=1e-6, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_values_and_derivatives_before_rounding(activation, dtype):
    x = both_signs(torch.linspace(0, 8, 448), torch.logspace(-4, 4.8, 64)).to(dtype)
    values, derivatives = torch.empty(2, SIZE, device=DEVICE)
    apply_activation[(1,)](x, values, derivatives, activation, SIZE)
    wide = x.double().requires_grad_()
    exact = ACTIVATIONS[activation](wide)
    (exact_derivatives,) = torch.autograd.grad(exact.sum(), wide)
    torch.testing.assert_close(values, exact.float(), rtol=1e-6, atol=1e-6)
    torch.testing.assert_close(derivatives, exact_derivatives.float(), rtol=0, atol=3e-5)
