"""What the compiler makes of the kernels for each GPU. A kernel that doesn't fit raises."""

from collections import Counter

import pytest
import torch
import triton

import fastattn
from fastattn.testing import dry_launch
from fastattn.testing.accuracy import tf32
from tests.helpers import ARCHITECTURES, PORTABLE_ON_SM_90

pytestmark = [pytest.mark.dry, pytest.mark.slow]


def blank(*shape, dtype=torch.bfloat16, grad=True):
    return torch.zeros(shape, dtype=dtype, requires_grad=grad)


def step(
    length, dim, *, queries=None, batch=2, group=1, dtype=torch.bfloat16, grad=True, **options
):
    query = blank(batch, 2 * group, queries or length, dim, dtype=dtype, grad=grad)
    key = blank(batch, 2, length, dim, dtype=dtype, grad=grad)
    outputs = fastattn.attention(query, key, key, **options)
    if grad:
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        torch.autograd.backward(outputs, [torch.empty_like(t) for t in outputs])


def every_option(length, queries):
    return {
        "window": (100, 10),
        "key_padding_mask": blank(2, length, grad=False),
        "cache_lengths": blank(2, dtype=torch.int64, grad=False),
        "attend_mask": blank(queries, length, dtype=torch.bool, grad=False),
        "bias": blank(4, queries, length, dtype=torch.float32),
        "sinks": blank(4),
        "softcap": 30.0,
        "dropout_p": 0.1,
        "need_weights": True,
    }


def packed_step():
    tokens, offsets = blank(100, 2, 64), blank(5, dtype=torch.int32, grad=False)
    output = fastattn.varlen_attention(
        tokens, tokens, tokens, offsets, offsets, 30, 30, causal=True
    )
    output.backward(torch.empty_like(output))


def every_length():
    with torch.no_grad():
        for length in range(1, 201):
            padding = blank(2, length, dtype=torch.bool, grad=False)
            step(length, 24, grad=False, key_padding_mask=padding)
            step(length, 24, grad=False, key_padding_mask=padding, queries=1)


def names(kernels):
    return {kernel.name.removeprefix("attention_") for kernel in kernels}


def causal_and_padded(length):
    return {"causal": True, "key_padding_mask": blank(2, length, dtype=torch.bool, grad=False)}


def long_step(arch, dim, dropout_p):
    return dry_launch.compiled(arch, step, 512, dim, dropout_p=dropout_p, **causal_and_padded(512))


@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_matmul_loops_do_not_spill_and_can_overlap(arch, dim):
    plain, dropping = (long_step(arch, dim, dropout_p) for dropout_p in (0.0, 0.1))
    assert names(plain) == names(dropping) == {"forward", "grad_query", "grad_key_value"}
    for kernel in plain + dropping:
        loops = kernel.matrix_loops()
        assert loops and not any(map(dry_launch.spills, loops)), dry_launch.report([kernel])
        assert arch != 90 or all(loop["HGMMA"] and not loop["HMMA"] for loop in loops)
        assert arch == 100 or kernel.programs_per_sm(arch) >= 2, dry_launch.report([kernel])
    for without, with_dropout in zip(plain, dropping, strict=True):
        for before, after in zip(without.matrix_loops(), with_dropout.matrix_loops(), strict=True):
            assert after["BAR"] <= before["BAR"] + 2, dry_launch.report([without, with_dropout])


@pytest.mark.portable
@pytest.mark.parametrize("dropout_p", [0.0, 0.1])
@pytest.mark.parametrize("beside", ["nothing", "causal", "bias"])
def test_padding_does_not_serialise_hoppers_matmuls(request, beside, dropout_p):
    """If ptxas can't prove that it is safe to run them together, it waits after each one."""
    if triton.__version__.startswith("3.8.") and (beside, dropout_p) == ("bias", 0.0):
        request.applymarker(pytest.mark.xfail(reason="dK and dV are serialised", strict=True))

    def waits(**masks):
        kernels = dry_launch.compiled(90, step, 512, 64, dropout_p=dropout_p, **masks)
        loops = (
            min(each.matrix_loops(), key=Counter.total) for each in kernels if each.count("HG")
        )
        return sum(loop["WARPGROUP"] for loop in loops)

    padding = blank(2, 512, dtype=torch.bool, grad=False)
    others = {"causal": {"causal": True}, "bias": {"bias": blank(2, 512, 512, grad=False)}}
    assert waits(key_padding_mask=padding, **others.get(beside, {})) <= waits() + 3


def test_four_weights_share_a_philox_call():
    """The source asks for a call each, and only the compiler merges them. One takes 7 XORs."""
    for kernel in long_step(90, 64, 0.1):
        loop = min(kernel.matrix_loops(), key=lambda loop: loop.total())
        assert loop["LOP3"] <= 2.5 * loop["MUFU"], dry_launch.report([kernel])


@pytest.mark.portable
def test_options_that_are_off_cost_nothing():
    """A kernel written with no options at all takes 287 to 305, by Triton's version, besides the
    copies of K and V, whose number follows from the tiles."""
    (kernel,) = dry_launch.compiled(90, step, 512, 64, grad=False)
    plain = min(kernel.matrix_loops(), key=lambda loop: loop.total())
    assert plain.total() - plain["LDGSTS"] <= 306
    assert plain["MUFU"] == 34  # for a thread's 32 scores and 2 rows


@pytest.mark.parametrize("arch", PORTABLE_ON_SM_90)
def test_every_option_fits(arch):
    kernels = dry_launch.compiled(arch, step, 512, 128, group=2, **every_option(512, 512))
    assert names(kernels) == {
        "cells", "forward", "weights", "grad_query", "grad_key_value", "grad_bias",
    }  # fmt: skip


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_decoding_fits(arch):
    lengths = blank(2, dtype=torch.int32, grad=False)
    kernels = dry_launch.compiled(
        arch, step, 8192, 128, queries=1, group=4, grad=False, cache_lengths=lengths
    )
    assert names(kernels) == {"forward", "merge"}


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_wide_heads_fit(arch):
    assert len(dry_launch.compiled(arch, step, 32, 1000, need_weights=True)) == 4


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_packed_sentences_fit(arch):
    kernels = dry_launch.compiled(arch, packed_step)
    assert names(kernels) == {"forward", "grad_packed", "gaps"}
    assert not any(kernel.stack for kernel in kernels), dry_launch.report(kernels)


@pytest.mark.parametrize("length", [32, 64])
def test_short_sentences_take_one_backward_launch_that_fits_its_registers(length):
    padding = blank(2, length, dtype=torch.bool, grad=False)
    kernels = dry_launch.compiled(90, step, length, 64, key_padding_mask=padding, dropout_p=0.1)
    assert names(kernels) == {"forward", "grad_short"}
    assert not any(kernel.stack for kernel in kernels), dry_launch.report(kernels)


def in_tf32(*args, **options):
    with tf32():
        step(*args, **options)


@pytest.mark.parametrize("arch", [80, 90])
def test_tf32_matmul_loops_do_not_spill(arch):
    masks = {"causal": True, "key_padding_mask": blank(2, 256, dtype=torch.bool, grad=False)}
    options = {"dtype": torch.float32, "dropout_p": 0.1, **masks}
    kernels = dry_launch.compiled(arch, in_tf32, 256, 64, **options)
    loops = [loop for kernel in kernels for loop in kernel.matrix_loops()]
    assert loops and not any(map(dry_launch.spills, loops)), dry_launch.report(kernels)


def test_the_widest_float32_tiles_fit_the_smallest_gpu():
    options = {"dtype": torch.float32, "bias": blank(40, 40, dtype=torch.float32, grad=False)}
    assert "grad_key_value" in names(dry_launch.compiled(86, in_tf32, 40, 256, **options))


def test_a_batch_past_the_grid_limits():
    assert len(dry_launch.compiled(90, step, 2, 16, batch=70_000)) == 2


def test_lengths_share_a_few_kernels():
    assert len(dry_launch.compiled(90, every_length)) <= 8
