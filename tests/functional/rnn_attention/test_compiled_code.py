"""What the compiler makes of the kernels for each GPU. A kernel that doesn't fit raises."""

import pytest
import torch

from fastattn import additive_attention
from fastattn.functional.local_attention import local_attention
from fastattn.testing import dry_launch
from tests.helpers import PORTABLE_ON_SM_90

pytestmark = [pytest.mark.dry, pytest.mark.slow]


def operands(batch, queries, keys, dim, dtype):
    shapes = (batch, queries, dim), (batch, keys, dim), (batch, keys, dim), (dim,)
    return [torch.empty(shape, dtype=dtype, requires_grad=True) for shape in shapes]


def additive(queries, keys=128, dim=512, batch=2, dtype=torch.bfloat16):
    padding = torch.empty(batch, keys, dtype=torch.bool)
    tensors = operands(batch, queries, keys, dim, dtype)
    output = additive_attention(*tensors, key_padding_mask=padding)
    if output.requires_grad:
        output.backward(torch.empty_like(output))


def local_p(batch=2, keys=32):
    centres = torch.empty(batch, 2, requires_grad=True)
    results = local_attention(
        *operands(batch, 2, keys, 512, torch.bfloat16), half_window=10, need_weights=True,
        lengths=torch.empty(batch, dtype=torch.long), centres=centres,
    )  # fmt: skip
    torch.autograd.backward(results, [torch.empty_like(result) for result in results])


def local_m():
    tensors = operands(2, 2, 32, 512, torch.bfloat16)[:3]
    output, _ = local_attention(*tensors, half_window=10, step=torch.tensor(1))
    output.backward(torch.empty_like(output))


def both(local):
    additive(queries=128)
    local()


def every_length():
    with torch.no_grad():
        for length in range(1, 201):
            additive(length, length)
            additive(1, length)


def large_batch():
    """Nothing runs, and pages that are never touched cost nothing."""
    with torch.no_grad():
        additive(queries=2, keys=2, batch=2**16)
    local_p(batch=2**16, keys=2)


def costs(kernel, elements):
    """Special-function instructions, and all instructions, for each tanh of each loop."""
    loops = sorted(kernel.loops(("MUFU",)), key=lambda loop: loop.total())
    return [(loop["MUFU"] / n, loop.total() / n) for loop, n in zip(loops, elements, strict=True)]


@pytest.mark.parametrize("arch", PORTABLE_ON_SM_90)
def test_the_kernels_fit_and_the_factored_tanh_is_cheap(arch):
    local = local_p if arch == 90 else local_m
    kernels = {kernel.name: kernel for kernel in dry_launch.compiled(arch, both, local)}
    assert {"window_forward", "window_backward", "window_gather"} < set(kernels)
    for kernel in kernels.values():
        assert not any(map(dry_launch.spills, kernel.loops(("MUFU", "FFMA")))), kernel.name

    factored, direct = costs(kernels["additive_scores"], elements=(128, 64))
    assert (factored[0], direct[0]) == (0.75, 2) and factored[1] < 8
    factored, direct = costs(kernels["additive_gradients"], elements=(32, 32))
    assert factored[0] < 1.05 and direct[0] == 2 and factored[1] < 14


def test_the_widest_float32_step_fits_the_smallest_gpu():
    kernels = dry_launch.compiled(86, additive, queries=1, dim=1024, dtype=torch.float32)
    assert [kernel.stack for kernel in kernels] == [0, 0, 0]


def test_lengths_do_not_recompile():
    assert len(dry_launch.compiled(90, every_length)) <= 8


def test_a_batch_of_65536():
    assert len(dry_launch.compiled(90, large_batch)) == 7
