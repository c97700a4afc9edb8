"""A huge size is refused at once and by name, or costs only what the work needs."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import fastattn
from fastattn import models
from tests.helpers import DEVICE, randn
from tests.nn.helpers import WIDTH, arguments, build, padding

SMALL = {"d_model": 8, "nhead": 2, "dim_feedforward": 8}
DEPTHS = {"num_encoder_layers": 1, "num_decoder_layers": 1}
CACHE = {"layers": 1, "batch": 1, "heads": 1, "capacity": 1, "head_dim": 8, "beams": 1}


def transformer(vocab_size=9, **sizes):
    config = models.Seq2SeqTransformerConfig(vocab_size, **SMALL | DEPTHS | sizes)
    return models.Seq2SeqTransformer(config)


def rnn(vocab_size=9, **sizes):
    return models.Seq2SeqRNN(models.Seq2SeqRNNConfig(vocab_size, **{"d_model": 8} | sizes))


def with_defaults(kind, **defaults):
    return lambda **sizes: kind(**defaults | sizes)


def stack(name):
    layer = getattr(nn, f"{name}Layer")
    return lambda **sizes: getattr(fastattn.nn, name)(layer(**SMALL), **sizes)


def cached(**sizes):
    decoder, memory = build(nn, "TransformerDecoder").eval(), randn(1, 2, WIDTH)
    return fastattn.nn.CachedDecoder(decoder, memory, **{"capacity": 4} | sizes)


def generating(model):
    return lambda **sizes: model().generate(torch.tensor([[5, 2]]), **sizes)


ours = fastattn.nn
SIZES = [
    (with_defaults(ours.MultiheadAttention, embed_dim=8, num_heads=2), "embed_dim kdim vdim"),
    (with_defaults(ours.TransformerEncoderLayer, **SMALL), "d_model dim_feedforward"),
    (with_defaults(ours.TransformerDecoderLayer, **SMALL), "d_model dim_feedforward"),
    (stack("TransformerEncoder"), "num_layers"),
    (stack("TransformerDecoder"), "num_layers"),
    (with_defaults(ours.Transformer, **SMALL), f"d_model dim_feedforward {' '.join(DEPTHS)}"),
    (with_defaults(ours.BahdanauAttention, query_dim=8), "query_dim key_dim attn_dim"),
    (
        with_defaults(ours.LuongAttention, query_dim=8, alignment="local-p"),
        "query_dim key_dim attn_dim value_dim half_window",
    ),
    (with_defaults(ours.KeyValueCache, **CACHE), " ".join(CACHE)),
    (cached, "capacity beams"),
    (transformer, f"vocab_size d_model dim_feedforward {' '.join(DEPTHS)}"),
    (rnn, "vocab_size d_model num_layers half_window"),
    (generating(transformer), "max_length beams"),
    (generating(rnn), "max_length beams"),
]


@pytest.mark.parametrize(
    ("make", "name"), [(make, name) for make, names in SIZES for name in names.split()]
)
def test_a_size_that_cannot_fit_is_named(make, name):
    for size in (10**13, 2**62, 10**30):
        with pytest.raises(ValueError, match=rf"{name}(={size}| must)"):
            make(**{name: size})


def test_a_billion_layers_or_beams():
    with pytest.raises(ValueError, match="num_encoder_layers must be at most"):
        ours.Transformer(num_encoder_layers=10**9, device="meta")
    for model in (transformer, rnn):
        with pytest.raises(ValueError, match="beams=1000000000"):
            model(1000).generate(torch.tensor([[5, 2]]), beams=10**9)


def test_a_model_on_meta_may_be_larger_than_the_memory():
    layer = ours.TransformerEncoderLayer(2**20, 2, 2**22, device="meta")
    assert layer.linear1.weight.numel() == 2**42


@pytest.mark.parametrize("budget", [2**31, 2**32 + 1, 2**63 - 1])
def test_a_budget_past_32_bits_holds_any_batch(backend, budget):
    kind, pad = "TransformerDecoder", padding([3, 2], 3)
    stock, inputs = build(nn, kind, layers=1), arguments(kind, pad)
    model = fastattn.convert(copy.deepcopy(stock), token_budget=budget)
    assert_close(model(*inputs)[~pad], stock(*inputs)[~pad], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("huge", [2**31, 2**63 - 1])
def test_a_window_or_a_top_k_past_32_bits_limits_nothing(backend, huge):
    source, results = torch.tensor([[5, 4, 2]], device=DEVICE), []
    for size in (None, huge):
        torch.manual_seed(0)
        model = transformer(window=size).to(DEVICE).eval()
        searched = model.generate(source, max_length=2, beams=2)
        sampled = model.generate(source, max_length=2, top_k=size or 9)
        results.append((model.loss(source, source), searched[:2], sampled[:2]))
    assert_close(*results)


def test_the_widest_half_window_costs_what_the_source_does(backend):
    query, keys, contexts = randn(2, 4), randn(2, 3, 4), []
    for half_window in (3, 2**29 - 1):
        layer = ours.LuongAttention(
            4, score="dot", alignment="local-m", half_window=half_window, device=DEVICE
        )
        contexts.append(layer(query, keys, step=1)[0])
    assert_close(*contexts)


@pytest.fixture
def fp16_accumulation():
    torch.backends.cuda.matmul.allow_fp16_accumulation = True
    yield
    torch.backends.cuda.matmul.allow_fp16_accumulation = False


@pytest.mark.gpu
def test_the_loss_in_float16_under_allow_fp16_accumulation(backend, fp16_accumulation):
    x, weight = randn(6, 16, dtype=torch.float16), randn(9, 16, dtype=torch.float16)
    target, results = torch.arange(6, device=DEVICE), []
    for loss in (
        fastattn.linear_cross_entropy(x, weight, target),
        F.cross_entropy(F.linear(x, weight).float(), target),
    ):
        results.append((loss, torch.autograd.grad(loss, (x, weight))))
    assert_close(*results, rtol=0.02, atol=0.01)
