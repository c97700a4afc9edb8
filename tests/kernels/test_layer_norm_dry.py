"""What the compiler makes of the LayerNorm kernels, on GPUs that need not be there."""

import pytest
import torch
import torch.nn.functional as F

from fastattn.functional.layer_norm import add_layer_norm, add_rms_norm, seeded_add_norm
from fastattn.plans.plan import Plan
from fastattn.testing import dry_launch
from tests.helpers import ARCHITECTURES

pytestmark = [pytest.mark.dry, pytest.mark.slow]


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, requires_grad=True)


def training_pass(rows, width, dropout_p, dtype=torch.bfloat16):
    x, residual = (empty(rows, width, dtype=dtype) for _ in range(2))
    weight, bias = (empty(width, dtype=dtype) for _ in range(2))
    normed = add_layer_norm(x, residual, weight, bias, dropout_p=dropout_p)
    torch.autograd.grad(normed, [x, residual, weight, bias], torch.empty_like(normed))


def rms_at_many_lengths():
    for rows in (1, 2, 15, 16, 17, 4096):
        inputs = empty(rows, 512), empty(rows, 512), empty(512)
        normed = add_rms_norm(*inputs, dropout_p=0.1)
        torch.autograd.grad(normed, inputs, torch.empty_like(normed))


def scaled_at_many_sizes(norm, width):
    for batch, length in ((1, 1), (2, 16), (16, 1), (17, 197)):
        x, residual = empty(batch, length, width), empty(batch, length, width, dtype=torch.float32)
        *parameters, layer_scale = (empty(width, dtype=torch.float32) for _ in range(3))
        leaves = x, residual, *(parameters if norm else ())
        options = {"offset": bool(norm), "scale": 0.5, "dropout_p": 0.1, "drop_path_p": 0.1}
        result = seeded_add_norm(*leaves, norm=norm, layer_scale=layer_scale, **options)
        torch.autograd.grad(result, [*leaves, layer_scale], torch.empty_like(result))


def tuples_that_hold_none():
    """A norm without a bias, which the next launch repeats, and scales without stochastic depth."""

    def layers(x, weight, matrix):
        normed = seeded_add_norm(x, x, weight, norm="rms")
        return seeded_add_norm(F.linear(normed, matrix), normed, norm=None, scale=0.5)

    leaves = [empty(*shape, dtype=torch.float32) for shape in ((4, 64), (64,), (64, 64))]
    with torch.autocast("cpu", torch.bfloat16):
        total = Plan(layers, "layers")(*leaves)
    torch.autograd.grad(total, leaves, torch.empty_like(total))


def every_length():
    for rows in range(1, 201):
        training_pass(rows, 512, 0.1)


@pytest.mark.parametrize("arch", ARCHITECTURES)
@pytest.mark.parametrize(("dropout_p", "dtype"), [(0.0, torch.float16), (0.1, torch.bfloat16)])
def test_the_base_width_fits_without_spills(arch, dropout_p, dtype):
    kernels = dry_launch.compiled(arch, training_pass, 4096, 512, dropout_p, dtype)
    assert len(kernels) == 3
    for kernel in kernels:
        assert kernel.stack == 0, kernel.name
        assert kernel.count("LDG.E.128") and not kernel.count("LDG.E.U16"), kernel.name
        assert not kernel.count("ATOM") and not kernel.count("RED."), kernel.name


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_rms_norm_fits_without_spills_and_compiles_once(arch):
    kernels = dry_launch.compiled(arch, rms_at_many_lengths)
    assert [(kernel.stack, kernel.launches) for kernel in kernels] == [(0, 6)] * 3


@pytest.mark.parametrize("arch", [80, 90])
@pytest.mark.parametrize("norm", ["layer", None])
def test_a_scaled_branch_fits_without_spills_and_compiles_once(arch, norm):
    kernels = dry_launch.compiled(arch, scaled_at_many_sizes, norm, 768)
    found = [(kernel.stack, kernel.launches) for kernel in kernels]
    assert found == [(0, 4)] * 3, dry_launch.report(kernels)


def test_the_widest_rows_fit_without_spills():
    kernels = dry_launch.compiled(86, training_pass, 4, 32768, 0.1)
    assert [kernel.stack for kernel in kernels] == [0] * 4


@pytest.mark.portable
def test_every_length_shares_its_kernels():
    assert [kernel.launches for kernel in dry_launch.compiled(90, every_length)] == [200] * 3


@pytest.mark.portable
def test_arguments_that_hold_none_compile():
    names = [kernel.name for kernel in dry_launch.compiled(90, tuples_that_hold_none)]
    assert names.count("layer_norm_forward") == names.count("layer_norm_backward") == 2


def test_more_programs_than_a_grids_second_axis_holds():
    assert len(dry_launch.compiled(90, training_pass, 4 * 65536 + 1, 512, 0.1)) == 3
