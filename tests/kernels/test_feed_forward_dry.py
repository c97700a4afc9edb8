"""What the compiler makes of the feed-forward kernels, on GPUs that need not be there."""

from unittest import mock

import pytest
import torch

from fastattn.functional.feed_forward import feed_forward
from fastattn.testing import dry_launch
from tests.helpers import ARCHITECTURES

pytestmark = [pytest.mark.dry, pytest.mark.slow]


def unmultiplied(left, right, out=None):
    return left.new_empty((left.shape[0], right.shape[1]))


def training_pass(rows, activation, dropout_p, dtype=torch.bfloat16):
    shapes = [(rows, 512), (2048, 512), (2048,), (512, 2048), (512,)]
    inputs = [torch.empty(shape, dtype=dtype, requires_grad=True) for shape in shapes]
    # cuBLAS's share would really run, on the CPU, and take minutes in half precision.
    with mock.patch.multiple(torch, mm=unmultiplied, addmm=lambda *_, out: out):
        output = feed_forward(*inputs, activation=activation, dropout_p=dropout_p)
        torch.autograd.grad(output, inputs, torch.empty_like(output))


def every_length():
    for rows in range(1, 201):
        training_pass(rows, "relu", 0.1)


def check_matmuls(kernels, arch, large=True):
    matmuls = [kernel for kernel in kernels if "feed_forward" in kernel.name]
    assert len(matmuls) == 2
    for kernel in matmuls:
        (loop,) = kernel.matrix_loops()
        assert dry_launch.spills(loop) == 0, kernel.name
        assert loop["UTMALDG" if large and arch >= 90 else "LDGSTS"], (
            f"{kernel.name} is not pipelined"
        )
        assert loop["HGMMA"] or arch != 90, kernel.name
        assert kernel.count("STG.E.128") and not kernel.count("STG.E.U16"), kernel.name
        assert not kernel.count("ATOMG") and not kernel.count("RED."), kernel.name


@pytest.mark.parametrize("arch", ARCHITECTURES)
@pytest.mark.parametrize(("dropout_p", "dtype"), [(0.0, torch.float16), (0.1, torch.bfloat16)])
def test_relu_fits_and_its_loops_do_not_spill(arch, dropout_p, dtype):
    check_matmuls(dry_launch.compiled(arch, training_pass, 4096, "relu", dropout_p, dtype), arch)


def test_the_longest_epilogue_fits_the_register_allowance():
    kernels = dry_launch.compiled(90, training_pass, 4096, "gelu", 0.1)
    check_matmuls(kernels, 90)
    assert all(kernel.stack <= 64 and kernel.programs_per_sm(90) >= 2 for kernel in kernels)


@pytest.mark.portable
def test_every_length_shares_its_kernels():
    kernels = dry_launch.compiled(90, every_length)
    assert [kernel.launches for kernel in kernels] == [200] * 3
    check_matmuls(kernels, 90, large=False)


def test_more_programs_than_a_grids_second_axis_holds():
    assert len(dry_launch.compiled(90, training_pass, 4096 * 128 + 1, "relu", 0.1)) == 3
