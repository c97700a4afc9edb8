"""What a plan fuses across operations, and the cases in which it must not."""

import pytest
import torch
import torch.nn.functional as F

import fastattn
from fastattn.kernels.attention import grid
from fastattn.kernels.common.copies import copy_all
from fastattn.plans import shortcuts
from fastattn.plans.plan import Plan, forget
from fastattn.testing import count_work, strict_interpreter
from tests.helpers import DEVICE, randn
from tests.nn.helpers import WIDTH, build, padding
from tests.plans.helpers import assert_plans_agree, results


@pytest.mark.interpreter
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("norm_first", [False, True])
def test_torch_does_only_matmuls_in_a_stack(kernels, norm_first, autocast):
    stack = build(fastattn.nn, "TransformerEncoder", norm_first=norm_first, heads=1, dropout=0.1)
    x, incoming = randn(2, 5, WIDTH), randn(2, 5, WIDTH)
    with count_work.count() as cost:
        with torch.autocast("cpu", enabled=autocast):
            output = stack(x)
        output.backward(incoming)
    # A post-norm stack's input has a float32 gradient and a half-precision one.
    assert cost.launches.pop("add", 0) == (autocast and not norm_first)
    # And without a cast it is copied once, since backward may not keep the caller's own.
    assert cost.launches.pop("clone", 0) == (not autocast and not norm_first)
    of_torch = {name for name in cost.launches if not name.startswith("triton")}
    assert of_torch <= {"mm", "addmm", "addmm_", "randint"}
    assert cost.launches["triton:column_sums"] == 3  # each layer's, and the last norm's
    assert cost.launches["triton:copies"] == 4 * autocast


@pytest.mark.slow
@pytest.mark.parametrize(
    ("longest", "searched", "kernel"),
    [(130, False, "grad_key_value"), (130, True, "grad_key_value"), (40, False, "grad_packed")],
)
def test_bias_gradients_from_programs_with_nothing_to_do(
    kernels, monkeypatch, longest, searched, kernel
):
    monkeypatch.setattr(grid, "SEARCH_GAIN", 0 if searched else 1000)
    stack = build(fastattn.nn, "TransformerEncoder", layers=1, dropout=0.1, norm=False)
    stack.unpad, x, mask = True, randn(3, longest, WIDTH), padding([longest, 0, 3], longest)
    assert_plans_agree(lambda: stack(x, None, mask), [x, *stack.parameters()])
    assert f"attention_{kernel}" in kernels


@pytest.mark.parametrize("norm_first", [False, True])
def test_a_stack_casts_and_saves_its_memory_once(kernels, norm_first):
    stack = build(fastattn.nn, "TransformerDecoder", layers=3, heads=1, norm_first=norm_first)
    x, memory = randn(1, 2, WIDTH), randn(1, 7, WIDTH)
    assert_plans_agree(lambda: stack(x, memory), [memory, x], autocast=True)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        output = stack(x, memory)
    copies, waiting = [], {output.grad_fn}
    while waiting:
        node = waiting.pop()
        waiting |= {each for each, _ in node.next_functions if each}
        saved = getattr(node, "saved_tensors", ())
        copies += [(node, each.data_ptr()) for each in saved if each.numel() == memory.numel()]
    assert len({node for node, _ in copies}) == 3 and len({at for _, at in copies}) == 1


def two_post_norms(x, y, w):
    hidden = fastattn.add_layer_norm(F.linear(x, w), x, y[0], y[1])
    return fastattn.add_rms_norm(F.linear(hidden, w), hidden)


@pytest.mark.interpreter
def test_under_autocast_a_norm_remakes_its_residual(kernels, monkeypatch):
    """So the norm before it doesn't write that in float32."""
    leaves, planned = [randn(5, 24), randn(2, 24), randn(24, 24, scale=0.2)], Plan(two_post_norms)
    assert_plans_agree(lambda: planned(*leaves), leaves, autocast=True)

    def stored():
        forget()
        with count_work.count(), torch.autocast("cpu"):
            planned(*leaves)
        return strict_interpreter.total("bytes_stored")

    remaking = stored()
    monkeypatch.setattr(shortcuts, "norm_of", lambda _: None)
    assert stored() - remaking == 4 * leaves[0].numel()


def residual(x, y, w):
    return x + F.linear(x, w)


def shared_with_another_input(x, y, w):
    return F.linear(F.linear(x, w) + (x + y), w)


def two_readers_of_one_gradient(x, y, w):
    hidden = F.linear(y, w)
    return F.linear(F.linear(x, w) + hidden + x + F.linear(hidden, w), w)


def summed_then_overwritten(x, y, w):
    normed = fastattn.add_layer_norm(x, None)
    return F.linear(F.linear(y, w) + y + normed, w) + normed


def stacked(x, y, w):
    pieces = F.linear(x, torch.cat([w, w.new_zeros(w.shape), w])).split_with_sizes((8, 40), 1)
    return F.linear(torch.cat([y, y]), w)[:5] + pieces[1][:, 24:]


def rounded_on_the_way(x, y, w):
    return F.linear(x.to(torch.bfloat16).to(torch.float32) + y, w)


@pytest.mark.parametrize(
    "function",
    [
        residual,
        shared_with_another_input,
        two_readers_of_one_gradient,
        summed_then_overwritten,
        stacked,
        rounded_on_the_way,
    ],
)
def test_a_shortcut_changes_no_value(function):
    leaves, planned = [randn(5, 16), randn(5, 16), randn(16, 16, scale=0.25)], Plan(function)
    with fastattn.use_backend("triton"):
        ours = results(lambda: planned(*leaves), leaves)
    assert planned.programs[0].obstacle is None
    with fastattn.use_backend("reference"):
        torch.testing.assert_close(ours, results(lambda: function(*leaves), leaves))


@pytest.mark.portable
def test_copies_round_as_torch_does(kernels):
    special = torch.tensor([0.0, -0.0, torch.inf, torch.nan, 7e4, 1e-8, 1 + 2**-8], device=DEVICE)
    sources = [randn(9000, grad=False), special, special, randn(4097, grad=False).half()[1:], None]
    dtypes = torch.bfloat16, torch.float16, torch.bfloat16, torch.float32, torch.float16
    expected = [
        torch.zeros(5, dtype=dtype, device=DEVICE) if source is None else source.to(dtype)
        for source, dtype in zip(sources, dtypes, strict=True)
    ]
    targets = [torch.ones_like(each) for each in expected]
    copy_all(list(zip(sources, targets, strict=True)))
    torch.testing.assert_close(targets, expected, rtol=0, atol=0, equal_nan=True)
    assert kernels == ["copies"]
