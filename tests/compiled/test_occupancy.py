"""Registers and shared memory, for the variants that `make test` has no time to compile."""

import pytest
import torch

from fastattn.testing import dry_launch
from tests.conftest import PTX_ARCH
from tests.functional.attention.test_compiled_code import blank, causal_and_padded, names, step


def assert_two_fit(kernels):
    assert all(each.programs_per_sm(PTX_ARCH) >= 2 for each in kernels), dry_launch.report(kernels)


@pytest.mark.parametrize("dim", [64, pytest.param(128, marks=pytest.mark.core), 256])
def test_no_matmul_loop_spills_in_float16(dim):
    options = {"dtype": torch.float16, "dropout_p": 0.1, **causal_and_padded(512)}
    kernels = dry_launch.compiled(PTX_ARCH, step, 512, dim, **options)
    loops = [loop for kernel in kernels for loop in kernel.matrix_loops()]
    assert len(loops) >= 6 and not any(map(dry_launch.spills, loops)), dry_launch.report(kernels)
    if dim <= 128:
        assert_two_fit(kernels)


def test_no_matmul_loop_spills_with_a_mask_and_padding():
    options = {
        "attend_mask": blank(512, 512, dtype=torch.bool, grad=False),
        "key_padding_mask": blank(2, 512, dtype=torch.bool, grad=False),
        "dropout_p": 0.1,
    }
    kernels = dry_launch.compiled(PTX_ARCH, step, 512, 64, dtype=torch.float16, **options)
    loops = [loop for kernel in kernels for loop in kernel.matrix_loops()]
    assert len(loops) >= 6 and not any(map(dry_launch.spills, loops)), dry_launch.report(kernels)
    assert_two_fit(kernels)


@pytest.mark.parametrize("dropout_p", [0.0, 0.1])
@pytest.mark.parametrize(("dim", "length"), [(64, 64), (128, 32)])
def test_two_programs_of_the_short_backward_fit(dim, length, dropout_p):
    options = {"dropout_p": dropout_p, **causal_and_padded(length)}
    kernels = dry_launch.compiled(PTX_ARCH, step, length, dim, **options)
    assert "grad_short" in names(kernels)
    assert_two_fit(kernels)


@pytest.mark.parametrize("dropout_p", [0.0, 0.1])
@pytest.mark.parametrize("dim", [64, 128])
def test_two_programs_fit_with_a_bias_and_weights(dim, dropout_p):
    options = {"dropout_p": dropout_p, "bias": blank(2, 512, 512), "need_weights": True}
    kernels = dry_launch.compiled(PTX_ARCH, step, 512, dim, **options)
    assert {"weights", "grad_bias"} <= names(kernels)
    assert_two_fit(kernels)


@pytest.mark.parametrize("dim", [64, 128])
def test_two_programs_of_decoding_fit(dim):
    kernels = dry_launch.compiled(PTX_ARCH, step, 8192, dim, queries=1, group=4, grad=False)
    assert_two_fit(kernels)
