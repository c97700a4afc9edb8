"""`add_low_rank`, and the activation that runs between adapted linear maps."""

import pytest
import torch
import torch.nn.functional as F

from fastattn.functional.feed_forward import seeded_activation
from fastattn.functional.low_rank import Term, add_low_rank
from fastattn.reference.feed_forward import ACTIVATIONS
from fastattn.reference.low_rank import low_rank
from fastattn.testing import count_work
from fastattn.testing.accuracy import assert_accurate
from tests.helpers import DEVICE, laid_out, randn, tf32_everywhere
from tests.plans.helpers import assert_plans_agree

HALF, BRAIN, SINGLE = torch.float16, torch.bfloat16, torch.float32
SCALE = 1.5


def masks(x, count, dropout_p):
    """Those of so many alike terms after `manual_seed(0)`, which identity matrices let through."""
    width = x.shape[-1]
    eye = torch.eye(width, dtype=HALF, device=DEVICE)
    terms = [Term(eye, eye, 1.0, dropout_p, index * width) for index in range(count)]
    torch.manual_seed(0)
    base = eye.new_zeros(*x.shape[:-1], count * width)
    return (add_low_rank(base, eye.new_ones(x.shape), terms) != 0).chunk(count, -1)


def problem(shape, outputs, windows, rank, dtype, factors=None):
    """`windows` has each term's start and width."""
    inputs = {"base": randn(*shape[:-1], outputs, dtype=dtype), "x": randn(*shape, dtype=dtype)}
    for index, (_, width) in enumerate(windows):
        inputs[f"a{index}"] = randn(rank, shape[-1], dtype=factors or dtype, scale=0.2)
        inputs[f"b{index}"] = randn(width, rank, dtype=factors or dtype, scale=0.3)
    return inputs


def fused_and_formula(inputs, windows, dropout_p):
    keeps = masks(inputs["x"], len(windows), dropout_p) if dropout_p else [None] * len(windows)

    def terms(factors):
        pairs = ((factors[f"a{i}"], factors[f"b{i}"]) for i in range(len(windows)))
        return [Term(*ab, SCALE, dropout_p, at) for ab, (at, _) in zip(pairs, windows, strict=True)]

    def formula(base, x, **factors):
        total = base
        for (a, b, *_, start), keep in zip(terms(factors), keeps, strict=True):
            added = low_rank(x, a, b, SCALE, dropout_p, keep)
            total = total + F.pad(added, (start, base.shape[-1] - start - len(b)))
        return total.to(base.dtype)

    return lambda base, x, **factors: add_low_rank(base, x, terms(factors)), formula


CASES = {
    "q, k and v": ((2, 19, 80), 160, [(0, 80), (80, 40), (120, 40)], 8, BRAIN, None, 0.25),
    "q and v": ((70, 144), 192, [(0, 64), (128, 64)], 16, HALF, None, 0.1),
    "two at once": ((33, 24), 21, [(0, 21), (0, 21)], 3, SINGLE, None, 0.5),
    "float32 on bfloat16": ((300, 32), 48, [(0, 48)], 16, BRAIN, SINGLE, 0.1),
    "a high rank": ((17, 48), 72, [(0, 72)], 80, HALF, None, 0.0),
    "a high rank with dropout": ((17, 48), 72, [(0, 72)], 80, HALF, None, 0.1),
    "rank 1": ((40, 32), 32, [(0, 32)], 1, SINGLE, None, 0.0),
}


@pytest.mark.parametrize("case", CASES)
def test_accuracy(kernels, case):
    shape, outputs, windows, rank, dtype, factors, dropout_p = CASES[case]
    inputs = problem(shape, outputs, windows, rank, dtype, factors)
    assert_accurate(*fused_and_formula(inputs, windows, dropout_p), inputs)
    assert {"low_rank_shrink", "low_rank_expand", "low_rank_gradient"} <= set(kernels)


def test_tf32(kernels):
    inputs = problem((40, 64), 64, windows := [(0, 64)], 16, SINGLE)
    with tf32_everywhere():
        assert_accurate(*fused_and_formula(inputs, windows, 0.1), inputs)


@pytest.mark.parametrize("layout", ["transposed", "sliced", "misaligned"])
def test_any_strides(kernels, layout):
    inputs = problem((2, 5, 24), 24, windows := [(0, 24)], 4, SINGLE)
    inputs = {name: laid_out(each, layout) for name, each in inputs.items()}
    assert_accurate(*fused_and_formula(inputs, windows, 0.2), inputs)


@pytest.mark.parametrize("trained", ["base", "x", "a0", "b0"])
def test_one_gradient_alone(kernels, trained):
    inputs = problem((9, 16), 16, windows := [(0, 16)], 4, SINGLE)
    inputs = {name: each.detach().requires_grad_(name == trained) for name, each in inputs.items()}
    assert_accurate(*fused_and_formula(inputs, windows, 0.0), inputs)


def test_no_tokens(kernels):
    inputs = problem((0, 16), 16, windows := [(0, 16)], 4, SINGLE)
    fused_and_formula(inputs, windows, 0.0)[0](**inputs).sum().backward()
    assert not inputs["a0"].grad.any() and not inputs["b0"].grad.any()


def test_each_term_has_its_own_mask_at_its_rate(kernels):
    one, other = (each.float() for each in masks(torch.empty(64, 64), 2, 0.3))
    assert abs(one.mean() - 0.7) < 0.03 and abs((one * other).mean() - 0.49) < 0.03


def test_unlike_terms_and_autocast_agree_with_the_reference(backend):
    sizes = (2, 16, 0), (5, 8, 16), (2, 8, 24)
    x, base = randn(7, 16), randn(7, 32)
    terms = [Term(randn(r, 16), randn(w, r), 0.5, 0.0, start) for r, w, start in sizes]
    expected = base + torch.cat([x @ a.T @ b.T for a, b, *_ in terms], 1) / 2
    torch.testing.assert_close(add_low_rank(base, x, terms), expected)
    with torch.autocast(DEVICE.type, BRAIN):
        found = add_low_rank(base.to(BRAIN), x, terms)
    assert found.dtype == BRAIN and (found - expected).norm() < 0.01 * expected.norm()


def test_a_plan_agrees_with_the_operator(kernels):
    inputs = problem((9, 16), 32, windows := [(0, 16), (16, 16)], 4, SINGLE)
    fused = fused_and_formula(inputs, windows, 0.2)[0]
    assert_plans_agree(lambda: fused(**inputs), list(inputs.values()))


@pytest.mark.interpreter
def test_three_terms_share_their_launches_and_store_no_mask(kernels):
    inputs = problem((8, 16), 48, windows := [(0, 16), (16, 16), (32, 16)], 4, HALF)
    fused, gradient = fused_and_formula(inputs, windows, 0.2)[0], torch.ones_like(inputs["base"])
    with count_work.count() as cost:
        torch.autograd.grad(fused(**inputs), list(inputs.values()), gradient)
    assert cost.launches.total() == 9  # the seed, the factors' one `cat`, six, and their sums
    assert cost.saved_bytes == 2 * (8 * 16 + 8 * 12 + 2 * 12 * 16) + 8


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"a": torch.ones(4, 15)}, ValueError, "adapter's A"),
        ({"b": torch.ones(17, 4)}, ValueError, "doesn't fit"),
        ({"b": torch.ones(16, 4, dtype=HALF)}, TypeError, "can't be added"),
        ({"dropout_p": 1.5}, ValueError, "adapter's dropout"),
    ],
)
def test_bad_input(backend, change, error, message):
    change = {name: x.to(DEVICE) if name in "ab" else x for name, x in change.items()}
    term = Term(randn(4, 16), randn(16, 4), 1.0)._replace(**change)
    with pytest.raises(error, match=message):
        add_low_rank(randn(3, 16), randn(3, 16), [term])


@pytest.mark.parametrize(
    ("activation", "gated", "dtype"),
    [("relu", False, HALF), ("gelu", False, SINGLE), ("relu", True, SINGLE), ("silu", True, BRAIN)],
)
def test_the_activation_alone(kernels, activation, gated, dtype):
    pre, up = randn(2, 9, 2 * 40, dtype=dtype, grad=False).chunk(2, -1)
    inputs = {"pre": pre.requires_grad_(), "up": up.requires_grad_() if gated else None}
    ones = torch.ones_like(pre)
    torch.manual_seed(0)
    keep = seeded_activation(ones, ones if gated else None, activation, 0.25, None) != 0

    def formula(pre, up):
        return ACTIVATIONS[activation](pre) * (1 if up is None else up) * keep / 0.75

    assert_accurate(
        lambda pre, up: seeded_activation(pre, up, activation, 0.25, None), formula, inputs
    )
