"""What the compiler makes of the gated feed-forward's kernels, on GPUs that need not be there."""

from unittest import mock

import pytest
import torch

from fastattn import gated_feed_forward
from fastattn.functional.feed_forward import seeded_feed_forward
from fastattn.testing import dry_launch
from tests.helpers import ARCHITECTURES
from tests.kernels.test_feed_forward_dry import check_matmuls, unmultiplied

pytestmark = [pytest.mark.dry, pytest.mark.slow]


def training_pass(rows, activation="gelu_tanh", dropout_p=0.1, dtype=torch.bfloat16):
    shapes = [(rows, 512), (1024, 512), (1024, 512), (512, 1024)]
    inputs = [torch.empty(shape, dtype=dtype, requires_grad=True) for shape in shapes]
    # cuBLAS's share would really run, on the CPU, and take minutes in half precision.
    with mock.patch.multiple(torch, mm=unmultiplied, addmm=lambda *_, out: out):
        output = gated_feed_forward(*inputs, activation=activation, dropout_p=dropout_p)
        torch.autograd.grad(output, inputs, torch.empty_like(output))


def packed_pass():
    shapes = [(4096, 512), (2048, 512), (2048,), (512, 1024), (512,)]
    inputs = [torch.empty(shape, dtype=torch.bfloat16, requires_grad=True) for shape in shapes]
    with mock.patch.multiple(torch, mm=unmultiplied, addmm=lambda *_, out: out):
        output = seeded_feed_forward(*inputs, "silu", 0.0, None, packed="up_gate")
        torch.autograd.grad(output, inputs, torch.empty_like(output))


def every_length():
    for rows in range(1, 131):
        training_pass(rows, "silu", 0.0, torch.float16)


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_it_fits_without_spills(arch):
    kernels = dry_launch.compiled(arch, training_pass, 4096)
    check_matmuls(kernels, arch)
    assert not any(each.stack for each in kernels), dry_launch.report(kernels)
    if arch == 90:
        assert all(each.programs_per_sm(arch) == 2 for each in kernels), dry_launch.report(kernels)


@pytest.mark.parametrize("arch", [80, 90])
def test_a_packed_weight_with_biases_fits_the_register_allowance(arch):
    kernels = dry_launch.compiled(arch, packed_pass)
    check_matmuls(kernels, arch)
    assert all(each.stack <= 8 for each in kernels), dry_launch.report(kernels)


@pytest.mark.portable
def test_every_length_shares_its_kernels():
    kernels = dry_launch.compiled(90, every_length)
    assert [kernel.launches for kernel in kernels] == [130] * 2
    check_matmuls(kernels, 90, large=False)
