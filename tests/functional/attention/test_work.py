"""Counted work: what the masks rule out is really skipped. None of these figures is a time."""

import functools

import pytest
import torch

import fastattn
from fastattn.functional.attention import stacked_attention
from fastattn.testing import count_work, strict_interpreter
from tests.functional.attention.oracle import as_float, packed, qkv, right_padding, tensor
from tests.helpers import randn

pytestmark = pytest.mark.interpreter


def cost(length, function=fastattn.attention, heads=1, **options):
    """Of a forward and a backward pass at the shipped tile sizes."""
    inputs = qkv(length, length, 64, heads=heads, dtype=torch.float16)
    with fastattn.use_backend("triton"), count_work.count() as counted:
        outputs = function(**inputs, **options)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        torch.autograd.backward(outputs, [torch.ones_like(t) for t in outputs])
    assert counted.host_reads == 0
    return counted


@functools.cache
def dense_flops(length):
    flops = cost(length).matmul_flops
    assert flops == 9 * 2 * length * length * 64  # 2 matmuls forward, 3 and 4 backward
    return flops


@pytest.mark.slow
def test_causal_skips_the_upper_tiles():
    assert cost(1024, causal=True).matmul_flops <= 0.6 * dense_flops(1024)


@pytest.mark.slow
@pytest.mark.parametrize("form", [torch.Tensor.bool, as_float])
@pytest.mark.parametrize("shift", [0, 768, 896])  # on the right, on the left, in the middle
def test_padding_is_skipped_wherever_it_is(form, shift):
    padding = form(right_padding([256], 1024).roll(shift))
    assert cost(1024, key_padding_mask=padding).matmul_flops <= 0.3 * dense_flops(1024)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["attend_mask", "bias"])
def test_dead_tiles_of_dense_masks_are_skipped(name):
    blocks = torch.arange(512) // 128
    attend = (blocks[:, None] - blocks) % 2 == 0  # a chequerboard
    mask = attend if name == "attend_mask" else as_float(~attend)
    assert cost(512, **{name: mask}).matmul_flops == dense_flops(512) // 2


# The lengths of the first 32 English sentences of Multi30k's training set, by BERT's tokenizer.
SENTENCES = [
    13, 15, 11, 17, 11, 17, 10, 18, 14, 13, 12, 18, 11, 18, 10, 23, 15, 17, 12, 19,
    14, 19, 11, 14, 18, 24, 12, 14, 12, 18, 14, 15,
]  # fmt: skip


@pytest.mark.parametrize(("lengths", "least"), [(SENTENCES, 0.4), ([100, *SENTENCES[1:]], 0.3)])
def test_packed_sentences_fill_their_tiles(kernels, lengths, least):
    inputs = packed(lengths, lengths, dtype=torch.float16)
    with count_work.count() as counted:
        output = fastattn.varlen_attention(**inputs)
        output.backward(torch.ones_like(output))
    needed = 9 * 2 * output.shape[2] * sum(length**2 for length in lengths)
    assert needed >= least * counted.matmul_flops


@pytest.mark.slow
def test_a_window_makes_work_and_memory_linear():
    short, long = (cost(length, causal=True, window=(64, 0)) for length in (512, 5120))
    assert long.matmul_flops <= 13 * short.matmul_flops
    assert long.peak_bytes <= 11 * short.peak_bytes


@pytest.mark.slow
def test_nothing_the_size_of_each_heads_scores_is_made():
    bias = randn(256, 256, dtype=torch.float16, grad=False)
    options = {"need_weights": True, "average_weights": True, "bias": bias}
    plain, weighted = cost(256, heads=3), cost(256, stacked_attention, heads=3, **options)
    # The mean of the weights and its gradient, and the bias's map of cells. A bias of 256 keys is
    # copied for backward only because weights are returned.
    assert weighted.peak_bytes - plain.peak_bytes <= 3 * bias.nbytes + 1024


def test_a_decode_step_reads_little_but_the_filled_cache(kernels):
    inputs = qkv(1, 8192, 64, heads=4, key_heads=1, dtype=torch.float16, grad=False)
    with count_work.count() as counted:
        fastattn.attention(**inputs, cache_lengths=tensor([1000]))
    assert counted.host_reads == 0
    assert strict_interpreter.total("bytes_loaded") <= 1.5 * (2 * 1000 * 64 * 2)
