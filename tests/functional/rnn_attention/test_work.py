"""Counts of memory, bytes, launches and host syncs. None of them is a time."""

import pytest
import torch

from fastattn import additive_attention
from fastattn.nn import BahdanauAttention, LuongAttention
from fastattn.testing import count_work, strict_interpreter
from tests.functional.rnn_attention.formulas import inputs, padding_of
from tests.helpers import randn

pytestmark = pytest.mark.interpreter


def test_the_peak_is_below_a_tenth_of_the_broadcast_tensor(kernels):
    arguments = inputs(1, 128, 128, 256, 256, torch.bfloat16)
    gradient = randn(1, 128, 256, dtype=torch.bfloat16, grad=False)
    # Only the host allocates, so the launches need not be interpreted.
    with strict_interpreter.skipping(), count_work.count() as cost:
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


@pytest.mark.parametrize("alignment", [None, "global", "local-m", "local-p"])
def test_fifty_steps_write_the_memorys_gradient_once(kernels, alignment):
    """The count has all that their backward pass writes, and what torch's operators read, too."""
    layer = (
        BahdanauAttention(128) if alignment is None else LuongAttention(128, alignment=alignment)
    )
    layer.to(torch.bfloat16).requires_grad_(False)
    keys, values = (randn(1, 50, 128, dtype=torch.bfloat16) for _ in range(2))
    query = torch.ones(1, 128, dtype=torch.bfloat16)

    def backward(steps):
        memory = layer.prepare(keys, values)
        with count_work.count():
            contexts = [layer(query, memory, step=t)[0] for t in range(steps)]
        kernels.clear()
        with count_work.count() as cost:
            torch.autograd.grad(contexts, memory[:2], [query] * steps)
        return cost

    # A launch stores as much whatever the step, so only one step is interpreted.
    backward(1)
    stored = {name: work["bytes_stored"] for name, work in strict_interpreter.work.items()}
    assert stored["factors_gather"] == 2 * keys.nbytes
    with strict_interpreter.skipping():
        by_torch = backward(50).other_bytes
    assert kernels == 50 * ["window_backward"] + ["factors_gather"]
    # Step by step, each of 50 would write both gradients, and autograd 49 sums of them.
    assert by_torch + sum(stored[name] for name in kernels) < (50 + 49) * 2 * keys.nbytes / 5
