"""What the compiler makes of the rotary kernels, on GPUs that need not be there."""

import pytest
import torch
import torch.nn.functional as F

from fastattn.functional.rotary import Norms, Rotation, apply_rotary, rotated_heads
from fastattn.plans.plan import Plan
from fastattn.testing import dry_launch
from tests.helpers import ARCHITECTURES

pytestmark = [pytest.mark.dry, pytest.mark.slow]


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, requires_grad=True)


def layer_pass(heads, key_heads, dim, r, interleaved=False, norms=None):
    """In a plan, with a bias, so that backward also sums the stack's columns."""

    def project(x, weight, bias, table, *weights):
        own = norms and Norms(*weights, 1e-6, 1.0, norms == "across heads")
        rotation = Rotation(table, table, interleaved)
        return rotated_heads([F.linear(x, weight, bias)], heads, key_heads, rotation, own)

    width = (heads + 2 * key_heads) * dim
    weights = [empty(dim * (n if norms == "across heads" else 1)) for n in (heads, key_heads)]
    inputs = empty(2, 20, 8), empty(width, 8), empty(width), torch.empty(20, r), *weights
    results = Plan(project)(*inputs)
    torch.autograd.backward(results, [torch.empty_like(each) for each in results])


def at_many_lengths():
    for batch, length in ((1, 1), (1, 2), (3, 15), (2, 16), (16, 17), (1, 4096), (2, 2**18)):
        inputs = empty(batch, 4, length, 64), empty(batch, 2, length, 64), empty(64)
        table = torch.empty(length, 64)
        results = apply_rotary(*inputs[:2], table, table, query_norm=inputs[2])
        torch.autograd.grad(results, inputs, [torch.empty_like(each) for each in results])


def assert_lean(kernels):
    ours = [kernel for kernel in kernels if kernel.name.startswith("rotary")]
    assert len(ours) == 2
    for kernel in ours:
        assert kernel.stack == 0, kernel.name
        assert kernel.count("LDG.E.128") and not kernel.count("LDG.E.U16"), kernel.name
        assert not kernel.count("STG.E.U16") and not kernel.count("ATOM"), kernel.name
    return ours


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_grouped_heads_with_norms_move_as_vectors_without_spills(arch):
    forward, _ = assert_lean(dry_launch.compiled(arch, layer_pass, 16, 8, 128, 128, False, "heads"))
    assert forward.shared == 0


@pytest.mark.parametrize("layer", [(12, 12, 64, 64), (32, 32, 80, 32), (16, 16, 256, 64, True)])
def test_a_rotation_trades_nothing_between_threads(layer):
    forward, backward = assert_lean(dry_launch.compiled(90, layer_pass, *layer))
    assert (forward.shared, forward.count("SHFL"), backward.count("SHFL")) == (0, 0, 0)


@pytest.mark.portable
def test_a_norm_across_heads_fits():
    assert_lean(dry_launch.compiled(80, layer_pass, 40, 8, 128, 128, False, "across heads"))


@pytest.mark.portable
def test_every_length_shares_its_kernels():
    assert [kernel.launches for kernel in dry_launch.compiled(90, at_many_lengths)] == [7] * 3
