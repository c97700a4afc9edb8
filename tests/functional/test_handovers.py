"""What `auto` hands to PyTorch on a GPU."""

from contextlib import nullcontext

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import fastattn
from fastattn import backend, tuning
from fastattn.functional import handovers
from fastattn.ops import torch_attention
from fastattn.testing.accuracy import tf32
from tests.functional import test_gated_feed_forward as gated
from tests.functional.attention.oracle import qkv, right_padding
from tests.functional.test_feed_forward import check, operands
from tests.helpers import DEVICE, laid_out, randn
from tests.plans.helpers import assert_plans_agree

HALF = {"dtype": torch.float16, "grad": False}


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(backend, "_why_not_on", lambda device: None)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    monkeypatch.setattr(backend, "may_launch", lambda _: True)


def reasons(function, *args, **options):
    with fastattn.explain() as choices:
        function(*args, **options)
    return [choice.reason for choice in choices if choice.backend == "reference"]


@pytest.mark.parametrize(
    ("sizes", "options", "handed_over"),
    [
        ((9, 9), {}, True),
        ((9, 9), {"causal": True}, True),
        ((5, 9), {"causal": True}, False),
        ((9, 9, 12), {}, False),
        ((9, 9), {"dropout_p": 0.1}, False),
        ((9, 9), {"key_padding_mask": right_padding([4], 9)}, False),
        ((9, 9), {"window": (2, 2)}, False),
        ((9, 9), {"need_weights": True}, False),
    ],
)
def test_dense_attention(sizes, options, handed_over):
    expected = [handovers.DENSE_ATTENTION] * handed_over
    assert reasons(fastattn.attention, **qkv(*sizes, **HALF), **options) == expected


@pytest.mark.parametrize(("length", "handed_over"), [(20, False), (512, True)])
def test_a_layer_keeps_short_sequences(length, handed_over):
    x = randn(length, 1, 8, **HALF)
    layer = fastattn.nn.MultiheadAttention(8, 1).to(x)
    assert bool(reasons(layer, x, x, x, need_weights=False)) == handed_over


@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize("kind", ["autocast", "float32", "float32 padded"])
@pytest.mark.parametrize(
    "torchs", [None, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
)
def test_a_handover_is_a_step_of_the_layers_plan(torchs, kind, batch_first):
    if torchs and (kind != "autocast" or DEVICE.type == "cpu"):
        pytest.skip("PyTorch has only one fused backend for it")
    layer = fastattn.nn.TransformerDecoderLayer(16, 2, 16, 0.0, batch_first=batch_first).to(DEVICE)
    x, memory = (randn(*(2, n)[:: 1 if batch_first else -1], 16) for n in (18, 21))
    masks = {"memory_key_padding_mask": right_padding([21, 5], 21)} if "padded" in kind else {}

    def call():
        return layer(x, memory, tgt_is_causal=True, **masks)

    with tuning.trying({"handover attention d64": 18}), fastattn.explain() as choices:
        with sdpa_kernel(torchs) if torchs else nullcontext():
            output = assert_plans_agree(call, [x, memory, *layer.parameters()], kind == "autocast")[
                0
            ]
    assert {choice.backend for choice in choices if choice.op == "attention"} == {"reference"}
    leaves = {id(getattr(node, "variable", None)) for node, _ in output.grad_fn.next_functions}
    assert leaves >= {*map(id, layer.parameters())}  # so the layer is one autograd node


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3), (2, 0, 1, 3)])
def test_pytorchs_backward_gets_the_very_output_that_its_forward_made(order, monkeypatch):
    """Its CUDA kernels assume that layout. Here it is one that no plan would choose."""
    forward, backward, seen = torch_attention._forward, torch_attention._backward, []

    def heads_first(*arguments):
        output, *rest = forward(*arguments)
        seen.append(output.transpose(0, 1).contiguous().transpose(0, 1))
        return seen[0], *rest

    def noting(grad, q, k, v, kept, *rest):
        seen.append(kept.output)
        return backward(grad, q, k, v, kept._replace(output=kept.output.contiguous()), *rest)

    monkeypatch.setattr(torch_attention, "_forward", heads_first)
    monkeypatch.setattr(torch_attention, "_backward", noting)
    shape = 2, 3, 20, 16
    x = torch.empty_permuted(shape, order, device=DEVICE).normal_().requires_grad_()
    fastattn.attention(x, x, x).sum().backward()
    made, given = seen
    assert (given.data_ptr(), given.stride()) == (made.data_ptr(), made.stride())


def test_a_broadcast_query_gets_an_output_whose_rows_are_contiguous():
    query, key = randn(1, 2, 20, 16).expand(3, -1, -1, -1), randn(3, 2, 20, 16)
    assert reasons(fastattn.attention, query, key, key) == [handovers.STRICT_FLOAT32]
    assert fastattn.attention(query, key, key).stride(3) == 1


def test_a_plan_follows_torchs_choice_of_backend():
    inputs = qkv(**HALF)
    assert reasons(fastattn.attention, **inputs)
    with sdpa_kernel(SDPBackend.MATH):
        assert not reasons(fastattn.attention, **inputs)


def test_the_tuner_moves_each_handover():
    half, strict = qkv(**HALF), qkv(grad=False)
    with tuning.trying({"handover attention d64": None, "handover float32 attention": False}):
        assert not reasons(fastattn.attention, **half) + reasons(fastattn.attention, **strict)
    with tuning.trying({"handover feed_forward": 8, "handover float32 feed_forward": False}):
        assert reasons(fastattn.feed_forward, **operands()) == [handovers.WIDE_FEED_FORWARD]


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("sizes", [(1, 1), (1, 40), (5, 40)])
def test_decoding_is_never_handed_over(sizes, dtype):
    assert not reasons(fastattn.attention, **qkv(*sizes, dtype=dtype, grad=False))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_a_call_is_kept_when_pytorchs_fused_backends_are_off(dtype):
    inputs = qkv(dtype=dtype, grad=False)
    with sdpa_kernel(SDPBackend.MATH):
        assert not reasons(fastattn.attention, **inputs)
        assert "fastattn.attention" in compiled_code(inputs)


def compiled_code(inputs, dynamic=False, **options):
    graphs = []
    torch.compiler.reset()
    torch.compile(
        fastattn.scaled_dot_product_attention,
        backend=lambda graph, _: graphs.append(graph) or graph,
        fullgraph=True,
        dynamic=dynamic,
    )(**inputs, **options)
    return graphs[0].code


def pytorchs_operators(inputs, **options):
    """Those of its attention backends that a call runs."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        fastattn.scaled_dot_product_attention(**inputs, **options)
    names = {event.name for event in profile.events()}
    return " ".join(name for name in names if name.startswith("aten::_scaled_dot_product"))


@pytest.mark.gpu
def test_cudnn_gets_only_shapes_that_repeat(monkeypatch):
    inputs = qkv(128, 128, 64, heads=2, **HALF)
    is_cudnn = torch._fused_sdp_choice(*inputs.values()) == SDPBackend.CUDNN_ATTENTION.value
    assert ("cudnn" if is_cudnn else "flash") in pytorchs_operators(inputs)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    assert "cudnn" not in pytorchs_operators(inputs)
    assert "fastattn.attention" not in compiled_code(inputs)
    assert not is_cudnn or "fastattn.attention" in compiled_code(inputs, dynamic=True)


@pytest.mark.gpu
@pytest.mark.parametrize(("sizes", "is_causal"), [((32, 64, 64), True), ((32, 32, 224), False)])
def test_grouped_heads_never_reach_the_unfused_backend(sizes, is_causal):
    inputs = qkv(*sizes, heads=4, key_heads=2, dtype=torch.float16)
    options = {"is_causal": is_causal, "enable_gqa": True}
    assert "math" not in pytorchs_operators(inputs, **options)
    assert "fastattn.attention" in compiled_code(inputs, **options)


def test_strict_float32():
    call = qkv(grad=False) | {"key_padding_mask": right_padding([4], 40)}
    assert reasons(fastattn.attention, **call) == [handovers.STRICT_FLOAT32]
    assert reasons(check, operands()) == [handovers.STRICT_FLOAT32]
    with tf32():
        assert not reasons(fastattn.attention, **call)
        assert not reasons(fastattn.feed_forward, **operands())


@pytest.mark.parametrize(
    "change",
    [
        {"key_padding_mask": randn(1, 40, grad=False)},
        {"bias": randn(20, 40)},
        {"attend_mask": randn(20, 1) > 0},
        {"dropout_p": 1.0},
        {"query": laid_out(randn(1, 1, 20, 16), "misaligned")},
        {"key": randn(1, 1, 40, 17)[..., :16]},
    ],
)
def test_what_pytorch_mishandles_stays_on_the_kernels(change):
    assert not reasons(fastattn.attention, **(qkv(grad=False) | change))


def test_a_batch_past_pytorchs_grid_is_kept():
    x = randn(1, 1, 1, 8, **HALF).expand(65_536, 1, 1, 8)
    options = {"causal": False, "diagonal": 0, "scale": None, "dropout_p": 0.0, "stacked": False}
    assert handovers.attention(x, x, x, None, **options, extras=()) is None


def test_a_wide_feed_forward_keeps_its_epilogue_kernel(kernels):
    inputs = operands(width=2048, dtype=torch.float16)
    assert not reasons(fastattn.feed_forward, **inputs)  # "triton" hands nothing over
    with fastattn.use_backend("auto"):
        assert reasons(check, inputs, activation="silu") == [handovers.WIDE_FEED_FORWARD]
    assert kernels.count("feed_forward_forward") == 2


def test_so_does_a_wide_gated_one(kernels):
    inputs = gated.operands(width=2048, dtype=torch.float16)
    with fastattn.use_backend("auto"):
        assert reasons(gated.check, inputs) == [handovers.WIDE_FEED_FORWARD]
    assert kernels == ["feed_forward_forward", "feed_forward_backward"]


def test_the_choice_compiles():
    torch.compiler.reset()
    inputs = qkv(grad=False)
    compiled = torch.compile(fastattn.attention, backend="eager", fullgraph=True, dynamic=True)
    assert torch.equal(compiled(**inputs), fastattn.attention(**inputs))
    with tf32():
        assert torch.equal(compiled(**inputs), fastattn.attention(**inputs))
