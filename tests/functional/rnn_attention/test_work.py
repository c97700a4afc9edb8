"""Counts of memory, bytes, launches and host syncs. None of them is a time."""

from unittest import mock

import pytest
import torch

from fastattn import additive_attention
from fastattn.nn import BahdanauAttention, LuongAttention
from fastattn.testing import count_work, strict_interpreter
from tests.functional.rnn_attention.formulas import inputs, padding_of
from tests.helpers import randn

pytestmark = pytest.mark.interpreter


def test_the_peak_is_below_a_tenth_of_the_broadcast_tensor(kernels):
    from triton.runtime.interpreter import GridExecutor

    arguments = inputs(1, 128, 128, 256, 256, torch.bfloat16)
    gradient = randn(1, 128, 256, dtype=torch.bfloat16, grad=False)
    # Only the host allocates, so the launches need not be interpreted.
    with mock.patch.object(GridExecutor, "__call__"), count_work.count() as cost:
        additive_attention(**arguments).backward(gradient)
    assert "additive_gradients" in kernels
    assert cost.peak_bytes < 128 * 128 * 256 * 2 / 10


def test_a_step_is_one_launch_that_reads_the_memory_once(kernels):
    arguments, padding = inputs(2, 1, 50, 256, 128, torch.bfloat16), padding_of([50, 20], 50)
    with count_work.count() as cost:
        additive_attention(**arguments, key_padding_mask=padding)
    assert cost.launches == {"triton:window_forward": 1}
    memory = (50 + 20) * (256 + 128) * 2
    assert memory <= strict_interpreter.total("bytes_loaded") <= 1.05 * memory


def test_padded_tiles_are_skipped(kernels):
    def loaded(keys):
        strict_interpreter.work.clear()
        arguments = inputs(1, 8, keys, 64, 4, torch.bfloat16)
        additive_attention(**arguments, key_padding_mask=padding_of([8], keys))
        return strict_interpreter.work["additive_scores"]["bytes_loaded"]

    assert loaded(32) == loaded(8) + 24  # the mask


@pytest.mark.parametrize("score", ["general", "concat"])
@pytest.mark.parametrize("alignment", ["local-m", "local-p"])
def test_a_local_step_costs_the_same_on_a_longer_source(kernels, score, alignment):
    layer = LuongAttention(64, score=score, alignment=alignment)

    def moved(length):
        memory = layer.prepare(randn(2, length, 64), None, padding_of([length, length - 3], length))
        with count_work.count() as cost:
            layer(torch.ones(2, 64), memory, step=20)
        return strict_interpreter.total("bytes_loaded"), cost.other_bytes

    assert moved(500) == moved(50)


@pytest.mark.parametrize("alignment", [None, "global", "local-m", "local-p"])
def test_a_beam_step_needs_no_host_sync(backend, alignment):
    layer = BahdanauAttention(4) if alignment is None else LuongAttention(4, alignment=alignment)
    keys, padding, beams = randn(2, 5, 4), padding_of([2, 5], 5), torch.tensor([1, 1])
    with count_work.count() as cost:
        memory = layer.prepare(keys, key_padding_mask=padding).reorder(beams)
        layer(randn(2, 4), memory, step=beams[0])[0].sum().backward()
    assert cost.host_reads == 0 < cost.launches.total()
