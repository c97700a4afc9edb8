"""Bad input is refused by the caller's own name for it, before any kernel is launched."""

import pytest
import torch

import fastattn
from fastattn.testing.launches import recorded_launches
from tests.helpers import DEVICE
from tests.nn.helpers import WIDTH, build

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")

INPUTS = {
    "MultiheadAttention": ("query", "key", "value"),
    "TransformerEncoderLayer": ("src",),
    "TransformerEncoder": ("src",),
    "TransformerDecoderLayer": ("tgt", "memory"),
    "TransformerDecoder": ("tgt", "memory"),
    "Transformer": ("src", "tgt"),
}


def zeros(*shape, dtype=torch.float32, device=DEVICE):
    return torch.zeros(shape, dtype=dtype, device=device)


def refusal(kind, changes, error, **options):
    module = build(fastattn.nn, kind, **{"norm_first": True} if "Trans" in kind else {}, **options)
    inputs = {name: zeros(2, 4, WIDTH) for name in INPUTS[kind]} | changes
    with fastattn.use_backend("triton"), recorded_launches() as launches:
        with pytest.raises(error) as raised:
            module(**inputs)
    assert not launches
    return str(raised.value)


@pytest.mark.parametrize("kind, name", [(k, name) for k, names in INPUTS.items() for name in names])
def test_bad_sequences(kind, name):
    for bad, error in [
        (None, TypeError),
        ([[0.0]], TypeError),
        (zeros(2, 4, WIDTH + 1), ValueError),
        (zeros(WIDTH), ValueError),
        (zeros(1, 2, 4, WIDTH), ValueError),
        (zeros(2, 4, WIDTH, dtype=torch.float16), TypeError),
        (zeros(2, 4, WIDTH, dtype=torch.int64), TypeError),
        (zeros(2, 4, WIDTH, device="meta"), ValueError),
    ]:
        assert name in refusal(kind, {name: bad}, error)
    if len(INPUTS[kind]) > 1:
        assert name in refusal(kind, {name: zeros(3, 4, WIDTH)}, ValueError)
        assert name in refusal(kind, {name: zeros(4, WIDTH)}, ValueError)


@pytest.mark.parametrize(
    "kind, name",
    [
        ("MultiheadAttention", "attn_mask"),
        ("MultiheadAttention", "key_padding_mask"),
        ("TransformerEncoderLayer", "src_mask"),
        ("TransformerEncoderLayer", "src_key_padding_mask"),
        ("TransformerEncoder", "mask"),
        ("TransformerDecoderLayer", "tgt_mask"),
        ("TransformerDecoder", "memory_mask"),
        ("TransformerDecoder", "memory_key_padding_mask"),
        ("Transformer", "src_mask"),
        ("Transformer", "tgt_mask"),
        ("Transformer", "memory_key_padding_mask"),
    ],
)
def test_bad_masks(kind, name):
    shape = (2, 4) if "padding" in name else (4, 4)
    for bad, error in [
        (True, TypeError),
        (zeros(*shape, dtype=torch.int64), TypeError),
        (zeros(*shape, device="meta"), ValueError),
        (zeros(1, 4), ValueError),
        (zeros(2, 4, 4), ValueError),
        (torch.ones(5, 5, dtype=torch.bool, device=DEVICE).triu(1), ValueError),
    ]:
        assert refusal(kind, {name: bad}, error).startswith(name)


def test_bad_nested_input():
    nested = torch.nested.nested_tensor([zeros(4, WIDTH), zeros(2, WIDTH)])
    layer, masked = "TransformerEncoderLayer", {"src": nested, "src_mask": zeros(4, 4)}
    assert "batch_first=True" in refusal(layer, {"src": nested}, ValueError, batch_first=False)
    assert "takes no masks" in refusal(layer, masked, ValueError)
    assert "both be nested" in refusal("MultiheadAttention", {"key": nested}, ValueError)
