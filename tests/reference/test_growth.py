"""The reference on large inputs: the formula's results, at a cost that grows as the job does."""

from functools import partial

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import CheckpointPolicy, checkpoint
from torch.utils.checkpoint import create_selective_checkpoint_contexts as selective

import fastattn
from fastattn.functional.attention import stacked_attention
from fastattn.functional.local_attention import local_attention
from fastattn.reference import (
    additive_attention,
    chunked_cross_entropy,
    cross_entropy,
    long_attention,
    packed_attention,
)
from fastattn.reference.attention import unfused_attention
from fastattn.testing import count_work
from fastattn.testing.accuracy import assert_accurate
from tests.functional.attention.oracle import (
    as_float,
    check,
    check_packed,
    one_by_one,
    packed,
    qkv,
    results,
    right_padding,
    tensor,
)
from tests.functional.test_cross_entropy import TERMS, problem
from tests.helpers import DEVICE, DTYPES, randn


@pytest.fixture(autouse=True)
def on_the_reference():
    with fastattn.use_backend("reference"):
        yield


@pytest.fixture
def small_chunks(monkeypatch):
    """Small inputs take the paths of large ones."""
    for name in ("MIN_KEYS", "MASKED_SCORES", "UNMASKED_SCORES"):
        monkeypatch.setattr(long_attention, name, 1)
    monkeypatch.setattr(long_attention, "CHUNK_QUERIES", 32)
    monkeypatch.setattr(packed_attention, "MIN_SCORES", 1)
    monkeypatch.setattr(chunked_cross_entropy, "_chunk_rows", lambda _: 8)
    monkeypatch.setattr(chunked_cross_entropy, "WHOLE_LOGITS", 1)
    monkeypatch.setattr(additive_attention, "CHUNK_ENTRIES", 1)


@pytest.fixture(params=["read", "unread"])
def offsets_are(request, monkeypatch):
    if request.param == "unread":  # as on a GPU
        monkeypatch.setattr(packed_attention, "has_values", lambda _: False)
    return request.param


def cost_of(function, inputs, **options):
    """Of forward and backward."""
    with count_work.count() as cost:
        output = function(**inputs, **options)
        (output[0] if isinstance(output, tuple) else output).sum().backward()
    return cost


@pytest.mark.interpreter
@pytest.mark.parametrize("dropout_p", [0.0, 0.1])
def test_a_window_costs_in_proportion_to_the_length(dropout_p):
    small, large = (
        cost_of(fastattn.attention, qkv(n, n, 8), window=(64, 0), dropout_p=dropout_p)
        for n in (1000, 10_000)
    )
    assert large.peak_bytes < 11 * small.peak_bytes
    assert large.other_bytes < 11 * small.other_bytes
    assert large.matmul_flops <= 11 * small.matmul_flops


@pytest.mark.interpreter
@pytest.mark.parametrize(
    "options",
    [
        {"causal": True},
        {"causal": True, "dropout_p": 0.1},
        {"dropout_p": 0.1},
        {"softcap": 5.0},
        {"need_lse": True},
    ],
)
def test_memory_grows_with_the_length(small_chunks, options):
    small, large = (
        cost_of(
            fastattn.attention, qkv(n, n, 4), key_padding_mask=right_padding([n - 9], n), **options
        )
        for n in (64, 640)
    )
    assert large.peak_bytes < 11 * small.peak_bytes


@pytest.mark.interpreter
def test_short_sequences_are_not_padded_to_a_long_one(offsets_are):
    def flops(lengths):
        inputs = packed(lengths, lengths, dim=4)
        inputs["cu_seqlens_k"] = inputs["cu_seqlens_q"]
        return cost_of(fastattn.varlen_attention, inputs, softcap=5.0).matmul_flops

    # Padded alike they cost 65 times the long one.
    assert flops([256] + [4] * 64) < {"read": 1.1, "unread": 8}[offsets_are] * flops([256])


@pytest.mark.interpreter
@pytest.mark.parametrize(("reduction", "matmuls"), [("mean", 3), ("none", 4)])
def test_the_loss_never_holds_all_the_logits(reduction, matmuls):
    inputs = problem(9000, vocabulary=2048, width=4)
    cost = cost_of(fastattn.linear_cross_entropy, inputs, reduction=reduction)
    assert cost.peak_bytes < 9000 * 2048 * 4 / 2
    assert cost.matmul_flops == matmuls * 2 * 9000 * 2048 * 4


def additive_inputs(length, dim=8, **like):
    names = ("query", "key", "value")
    return {name: randn(2, length, dim, **like) for name in names} | {"score_weight": randn(dim)}


@pytest.mark.interpreter
def test_additive_attention_never_holds_every_pair():
    cost = cost_of(fastattn.additive_attention, additive_inputs(256, 128))
    assert cost.peak_bytes < 2 * 256 * 256 * 128 * 4 / 2


@pytest.mark.interpreter
@pytest.mark.parametrize("change", [{}, {"score_weight": None}])
def test_local_attention_costs_in_proportion_to_the_length(change):
    small, large = (
        cost_of(local_attention, additive_inputs(n) | change, half_window=2) for n in (200, 2000)
    )
    assert large.peak_bytes < 11 * small.peak_bytes
    assert large.matmul_flops < 11 * small.matmul_flops


KEY_MASKS = {
    "none": dict,
    "padding": lambda: {"key_padding_mask": right_padding([30, 90], 100).flip(1)},
    "cache": lambda: {"cache_lengths": tensor([100, 45]), "bias": randn(4, 1, 100)},
    "the rest": lambda: {
        "key_padding_mask": as_float(right_padding([0, 90], 100)),
        "attend_mask": randn(100) > -1,
        "softcap": 3.0,
        "sinks": randn(4),
    },
}


@pytest.mark.parametrize("masks", KEY_MASKS)
@pytest.mark.parametrize("window", [(5, 2), (40, 30), (9, None), (None, 0), None])
@pytest.mark.parametrize("queries", [1, 70, 150])
def test_attention_matches_the_formula(small_chunks, queries, window, masks):
    inputs = qkv(queries, 100, 8, batch=2, heads=4, key_heads=2, dtype=torch.float64)
    inputs |= {"window": window, **KEY_MASKS[masks]()}
    torch.testing.assert_close(results(inputs), results(inputs, unfused_attention))


@pytest.mark.parametrize("window", [(5, 2), (None, 0)])
@pytest.mark.parametrize("dtype", DTYPES)
def test_attention_is_accurate(small_chunks, dtype, window):
    inputs = qkv(300, 300, dtype=dtype) | {"key_padding_mask": right_padding([280], 300)}
    check(inputs, stacked_attention, window=window, diagonal=3)


@pytest.mark.parametrize("masks", ["padding", "the rest"])
@pytest.mark.parametrize("window", [(5, 2), (None, 0), None])
def test_the_logsumexp_is_accurate(small_chunks, window, masks):
    inputs = qkv(70, 100, 8, batch=2, heads=4, key_heads=2, dtype=torch.bfloat16)
    check(inputs | KEY_MASKS[masks](), window=window, need_lse=True)


def test_the_logsumexp_of_packed_sequences_is_accurate(small_chunks, offsets_are):
    inputs = packed([90, 3, 0, 17], [2, 100, 7, 0], heads=2, key_heads=1, margin=2)
    check_packed(inputs, causal=True, need_lse=True)


@pytest.mark.parametrize("window", [(5, 2), (None, 0)])
def test_backward_has_the_dropout_mask_of_forward(small_chunks, window):
    """With V the identity, the output shows the mask."""
    identity = torch.eye(100, device=DEVICE)[None, None].requires_grad_()
    inputs = qkv(100, 100) | {"value": identity, "window": window, "dropout_p": 0.25}
    ours = results(inputs)
    keep, visible = ours[0] > 0, fastattn.attention(**(inputs | {"dropout_p": 0.0})) > 0
    torch.testing.assert_close(ours, results(inputs, unfused_attention, keep=keep))
    assert abs(keep.sum() / visible.sum() - 0.75) < 0.06
    assert not torch.equal(keep, results(inputs)[0] > 0)


@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window": (3, 1), "softcap": 2.0}])
@pytest.mark.parametrize("key_lengths", [[90, 3, 0, 17, 3, 30, 0, 5], [2, 100, 7, 0, 3, 33, 0, 1]])
def test_packed_sequences_are_accurate(small_chunks, offsets_are, key_lengths, options):
    inputs = packed([90, 3, 0, 17, 3, 30, 0, 5], key_lengths, heads=2, key_heads=1, margin=2)
    check_packed(inputs, **options)


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_loss_is_accurate(small_chunks, dtype, reduction, smoothing):
    inputs = problem(50, dtype=dtype) | {"reduction": reduction, "label_smoothing": smoothing}
    assert_accurate(fastattn.linear_cross_entropy, cross_entropy.linear_cross_entropy, inputs)


@pytest.mark.parametrize("terms", TERMS)
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_class_weights_and_z_loss_are_accurate(small_chunks, reduction, terms):
    inputs = problem(50) | TERMS[terms]() | {"reduction": reduction}
    assert_accurate(fastattn.linear_cross_entropy, cross_entropy.linear_cross_entropy, inputs)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_loss_with_every_target_ignored(small_chunks, dtype):
    inputs = problem(20, dtype=dtype)
    inputs["target"].fill_(-100)
    mean, *gradients = results(inputs, fastattn.linear_cross_entropy)
    assert mean.isnan() and not any(gradient.any() for gradient in gradients)


def additive_formula(query, key, value, score_weight):
    return ((query[:, :, None] + key[:, None]).tanh() @ score_weight).softmax(-1) @ value


def large_call(name):
    """Our function, its formula and their inputs."""
    padding = {"key_padding_mask": right_padding([70], 80)}
    loss = fastattn.linear_cross_entropy, cross_entropy.linear_cross_entropy
    return {
        "window": (fastattn.attention, unfused_attention, qkv(80, 80) | {"window": (4, 0)}),
        "causal": (fastattn.attention, unfused_attention, qkv(80, 80) | padding | {"causal": True}),
        "packed": (fastattn.varlen_attention, one_by_one, packed([40, 3, 2], [50, 3, 4])),
        "loss": (*loss, problem(20)),
        "additive": (fastattn.additive_attention, additive_formula, additive_inputs(9)),
        "general loss": (*loss, problem(20) | TERMS["all"]()),
    }[name]


def saving_everything(function):
    policy = partial(selective, lambda *_, **__: CheckpointPolicy.MUST_SAVE)
    return partial(checkpoint, function, use_reentrant=False, context_fn=policy)


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager", fullgraph=True)


def exported(function):
    class Call(torch.nn.Module):
        def forward(self, inputs):
            return function(**inputs)

    return lambda **inputs: torch.export.export(Call(), (inputs,)).module()(inputs)


def through_vjp(function):
    def call(**inputs):
        leaves = {name: t for name, t in inputs.items() if getattr(t, "requires_grad", False)}
        return torch.func.vjp(lambda leaves: function(**(inputs | leaves)), leaves)[0]

    return call


CALLS = ["window", "causal", "packed", "loss", "additive", "general loss"]


@pytest.mark.parametrize("tool", [saving_everything, compiled, exported, through_vjp])
@pytest.mark.parametrize("name", CALLS)
def test_under_torchs_tools(small_chunks, name, tool):
    function, formula, inputs = large_call(name)
    torch.testing.assert_close(results(inputs, tool(function)), results(inputs, formula))


def test_one_graph_serves_every_number_of_tokens():
    graphs = []
    torch.compiler.reset()
    loss = torch.compile(
        fastattn.linear_cross_entropy,
        backend=lambda graph, _: graphs.append(graph) or graph,
        fullgraph=True,
    )
    for tokens in (2100, 2203):
        inputs = problem(tokens, vocabulary=4096, width=2, grad=False)
        torch._dynamo.maybe_mark_dynamic(inputs["x"], 0)
        torch._dynamo.maybe_mark_dynamic(inputs["target"], 0)
        torch.testing.assert_close(loss(**inputs), cross_entropy.linear_cross_entropy(**inputs))
    assert [graph.code.count(".log_softmax(") for graph in graphs] == [8]


def test_the_loss_under_vmap(small_chunks):
    x, weight, _, target = problem(2, 20).values()
    ours, formula = (
        torch.func.vmap(torch.func.grad(loss, argnums=1), (0, None, 0))(x, weight, target)
        for loss in (fastattn.linear_cross_entropy, cross_entropy.linear_cross_entropy)
    )
    torch.testing.assert_close(ours, formula)


@pytest.mark.parametrize("name", CALLS)
def test_double_backward(small_chunks, name):
    function, formula, inputs = large_call(name)
    leaves = [t for t in inputs.values() if getattr(t, "requires_grad", False)]

    def second(function):
        with sdpa_kernel(SDPBackend.MATH):
            output = function(**inputs)
        first = torch.autograd.grad(output.square().sum(), leaves, create_graph=True)
        return torch.autograd.grad(sum(each.square().sum() for each in first), leaves)

    torch.testing.assert_close(second(function), second(formula), rtol=1e-3, atol=1e-3)
