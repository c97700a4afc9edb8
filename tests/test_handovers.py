"""What `auto` hands to PyTorch on a GPU."""

import pytest
import torch

import fastattn
from fastattn import backend
from fastattn.functional import handovers
from fastattn.testing.accuracy import tf32
from tests.attention.oracle import qkv, right_padding
from tests.helpers import laid_out, randn
from tests.test_feed_forward import check, operands

HALF = {"dtype": torch.float16, "grad": False}


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(backend, "_why_not", lambda tensor, limit: limit)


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
    assert handovers.attention(x, x, x, None, False, 0, None, 0.0, stacked=False, extras=()) is None


def test_a_wide_feed_forward_keeps_its_epilogue_kernel(kernels):
    inputs = operands(width=2048, dtype=torch.float16)
    assert not reasons(fastattn.feed_forward, **inputs)  # "triton" hands nothing over
    with fastattn.use_backend("auto"):
        assert reasons(check, inputs, activation="silu") == [handovers.WIDE_FEED_FORWARD]
    assert kernels.count("feed_forward_forward") == 2


def test_the_choice_compiles():
    torch.compiler.reset()
    inputs = qkv(grad=False)
    compiled = torch.compile(fastattn.attention, backend="eager", fullgraph=True, dynamic=True)
    assert torch.equal(compiled(**inputs), fastattn.attention(**inputs))
    with tf32():
        assert torch.equal(compiled(**inputs), fastattn.attention(**inputs))
