"""`need_lse`: the logsumexp, its gradient, and the merge of split keys that it is for."""

import math
from functools import partial

import pytest
import torch
from torch.testing import assert_close

import fastattn
from fastattn.functional.attention import packed_attention, stacked_attention
from fastattn.reference.attention import unfused_attention
from fastattn.testing.accuracy import judge
from tests.functional.attention import oracle
from tests.functional.attention.oracle import (
    check,
    check_packed,
    packed,
    qkv,
    right_padding,
    tensor,
)
from tests.helpers import DEVICE, DTYPES, randn


def finite_total(output, lse):
    """A loss on both results, in which each entry has a weight of its own."""
    parts = output.flatten().float(), lse.nan_to_num(neginf=0.0).flatten()
    return sum(part @ torch.arange(len(part), device=DEVICE).cos() for part in parts)


def results(function, inputs):
    leaves = [value for value in inputs.values() if getattr(value, "requires_grad", False)]
    output, lse = function(**inputs, need_lse=True)
    return output, lse, *torch.autograd.grad(finite_total(output, lse), leaves)


def test_it_is_the_natural_log_of_the_denominator_before_dropout(backend):
    inputs, bias, sinks = qkv(3, 5, heads=2), randn(3, 5), randn(2)
    _, weights, lse = fastattn.attention(
        **inputs, bias=bias, sinks=sinks, scale=0.7, softcap=2.0, dropout_p=0.5, need_weights=True,
        need_lse=True,
    )  # fmt: skip
    scores = 2 * (0.7 * inputs["query"] @ inputs["key"].mT / 2).tanh() + bias
    assert_close(lse, (scores.exp().sum(3) + sinks.exp()[:, None]).log())
    assert weights.shape == scores.shape


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("keys", [9, 40], ids=["one tile", "several"])
def test_accuracy(backend, small_tiles, keys, dtype):
    """The first three queries see no key."""
    check(qkv(keys + 3, keys, dtype=dtype), causal=True, need_lse=True)


@pytest.mark.parametrize("keys", [20, 520], ids=["whole", "split"])
def test_every_option_at_once(kernels, keys):
    half = {"dtype": torch.bfloat16}
    check(
        qkv(2, keys, heads=2, key_heads=1, **half), cache_lengths=tensor([keys - 5]), causal=True,
        key_padding_mask=right_padding([keys - 9], keys), bias=randn(2, 1, keys, **half),
        softcap=4.0, sinks=randn(2, **half), dropout_p=0.2 * (keys == 20), need_weights=True,
        need_lse=True,
    )  # fmt: skip
    assert ("attention_merge" in kernels) == (keys == 520)


def test_a_wide_head_and_a_split_row_that_sees_nothing(kernels):
    inputs = qkv(1, 512, 144, batch=2, grad=False)
    check(inputs, cache_lengths=tensor([70, 0]), need_lse=True)
    assert "attention_merge" in kernels


@pytest.mark.parametrize("keys", [0, 4])
def test_a_query_that_sees_no_key_has_only_its_sink(backend, keys):
    inputs = qkv(2, keys, heads=2) | {"key_padding_mask": right_padding([0], keys)}
    sinks = tensor([-math.inf, 1.5], requires_grad=True)
    _, lse = fastattn.attention(**inputs, sinks=sinks, need_lse=True)
    assert_close(lse, sinks.view(1, 2, 1).expand(1, 2, 2))
    # `logaddexp` gives such a gradient to two infinities.
    incoming = tensor([[[math.nan] * 2, [1.0, 2.0]]])
    *others, of_sinks = torch.autograd.grad(lse, [inputs["query"], inputs["key"], sinks], incoming)
    assert_close(of_sinks, tensor([0.0, 3.0]))
    assert not any(gradient.any() for gradient in others)


def test_the_gradient_of_a_row_of_finfo_min_sums_to_one(backend):
    bias = torch.full((2, 6), torch.finfo(torch.float32).min, device=DEVICE).requires_grad_()
    _, lse = fastattn.attention(**qkv(2, 6), bias=bias, need_lse=True)
    assert_close(torch.autograd.grad(lse.sum(), bias)[0], torch.full_like(bias, 1 / 6))


@pytest.mark.parametrize("sinks", [False, True])
def test_packed_sequences_with_gaps(backend, sinks):
    inputs = packed([5, 0, 3, 2], [7, 2, 0, 1], heads=2, key_heads=1, margin=2)
    check_packed(inputs, causal=True, sinks=randn(2) if sinks else None, need_lse=True)


def merge(*parts):
    """As in the manual."""
    outputs, lses = map(torch.stack, zip(*parts, strict=True))
    shares = lses.clamp(min=torch.finfo(lses.dtype).min).softmax(0)
    return (shares[..., None] * outputs).sum(0).to(outputs.dtype)


@pytest.mark.parametrize("sinks", [False, True])
def test_split_keys_merge_into_the_whole(backend, sinks):
    """One row has no key in the second part, and one has none at all."""

    def in_parts(query, key, value, key_padding_mask, sinks):
        return merge(*(
            fastattn.attention(
                query, key[:, :, part], value[:, :, part],
                key_padding_mask=key_padding_mask[:, part], sinks=own, need_lse=True,
            )
            for part, own in ((slice(7), None), (slice(7, None), sinks))
        ))  # fmt: skip

    inputs = qkv(4, 16, batch=3) | {"key_padding_mask": right_padding([16, 5, 0], 16)}
    inputs["sinks"] = randn(1) if sinks else None
    assert_close(oracle.results(inputs, in_parts), oracle.results(inputs, unfused_attention))


CALLS = {
    "padded": lambda n: (fastattn.attention, qkv(n, n + 2, batch=2) | {"causal": True}),
    "packed": lambda n: (fastattn.varlen_attention, packed([n, 3], [4, n + 2], margin=1)),
}


@pytest.mark.parametrize("name", CALLS)
def test_it_runs_as_a_plan(kernels, name):
    plan, inputs = stacked_attention if name == "padded" else packed_attention, CALLS[name](5)[1]
    planned = results(plan, inputs)
    (program,) = plan.programs
    assert program.obstacle is None
    assert [each.obstacle for each in program.run.passes.backward.programs] == [None]
    with torch.autograd.set_detect_anomaly(True):  # which runs op by op
        assert_close(results(plan, inputs), planned, rtol=0, atol=0)


@pytest.mark.parametrize("name", CALLS)
def test_one_compiled_graph_serves_every_length(backend, name):
    torch.compiler.reset()
    compiler = "aot_eager" if backend == "triton" else "eager"  # only ours has a backward to trace
    compiled = torch.compile(CALLS[name](5)[0], backend=compiler, fullgraph=True, dynamic=True)
    for length, stance in ((7, "default"), (11, "fail_on_recompile")):
        function, inputs = CALLS[name](length)
        with torch.compiler.set_stance(stance):
            assert_close(results(compiled, inputs), results(function, inputs))


def test_opcheck(kernels):
    options = (5, 5, None, None, None, None, 0.0, None, False, "none")
    arguments = (*qkv(5, 5).values(), *[None] * 8, *options)
    torch.library.opcheck(torch.ops.fastattn.attention_with_lse.default, arguments)


def test_it_costs_no_launch(kernels):
    inputs = qkv()
    fastattn.attention(**inputs).sum().backward()
    without = list(kernels)
    results(fastattn.attention, inputs)
    assert kernels == 2 * without


def test_the_accuracy_rule_wants_each_infinity_matched():
    verdict = partial(
        judge, "lse", unfused=(right := tensor([-math.inf, 1.0])), exact=right.double()
    )
    assert verdict(right).ok
    for wrong in ([-1e38, 1.0], [math.inf, 1.0], [-math.inf, 1.1], [-math.inf, -math.inf]):
        assert not verdict(tensor(wrong)).ok
