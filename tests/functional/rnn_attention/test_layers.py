"""Luong's nine variants and Bahdanau's attention, as a decoder uses them."""

import pytest
import torch
from torch.func import functional_call

from fastattn.nn import BahdanauAttention, LuongAttention
from fastattn.testing.accuracy import assert_accurate
from tests.functional.rnn_attention import formulas
from tests.functional.rnn_attention.formulas import padding_of, spoiled
from tests.helpers import DEVICE, randn

ALIGNMENTS = ["global", "local-m", "local-p"]
VARIANTS = [f"{s} {a}" for s in ("dot", "general", "concat") for a in ALIGNMENTS] + ["bahdanau"]
ONE_OF_EACH_PATH = ["general global", "dot local-m", "concat local-p", "bahdanau"]


def build(variant, dtype=torch.float32):
    key_dim = 6 if variant.startswith("dot") else 10
    if variant == "bahdanau":
        return BahdanauAttention(6, key_dim, attn_dim=24, device=DEVICE, dtype=dtype)
    score, alignment = variant.split()
    return LuongAttention(
        6, key_dim, score=score, alignment=alignment, half_window=1, attn_dim=24, device=DEVICE,
        dtype=dtype,
    )  # fmt: skip


def batch_for(layer, lengths=(2, 5), queries=4, dtype=torch.float32):
    padding = padding_of(lengths, max(lengths))
    keys = spoiled(randn(*padding.shape, layer.key_dim, dtype=dtype), padding)
    return randn(len(lengths), queries, 6, dtype=dtype), keys, padding


def formula_of(variant, padding):
    score, alignment = ("concat global" if variant == "bahdanau" else variant).split()
    return lambda query, keys, **parameters: formulas.layer(
        query, keys, padding, parameters, score, alignment, half_window=1
    )


def attention_parameters(layer):
    return {name: p for name, p in layer.named_parameters() if not name.startswith("combine")}


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("autocast", [None, torch.bfloat16], ids=["float32", "autocast"])
def test_against_the_formulas(backend, variant, autocast):
    layer = build(variant)
    query, keys, padding = batch_for(layer, lengths=(2, 7), queries=3)

    def fused(query, keys, **parameters):
        options = {"key_padding_mask": padding, "need_weights": True}
        with torch.autocast(DEVICE.type, autocast, enabled=autocast is not None):
            return functional_call(layer, parameters, (query, keys), options)

    def formula(**tensors):
        if autocast and tensors["query"].dtype == torch.float32:
            tensors = {name: tensor.to(autocast) for name, tensor in tensors.items()}
        return formula_of(variant, padding)(**tensors)

    assert_accurate(fused, formula, {"query": query, "keys": keys} | attention_parameters(layer))


@pytest.mark.parametrize("variant", VARIANTS)
def test_in_float64_the_reference_is_the_formula(variant):
    layer = build(variant, torch.float64)
    query, keys, padding = batch_for(layer, dtype=torch.float64)
    expected = formula_of(variant, padding)(query, keys, **attention_parameters(layer))
    results = layer(query, keys, key_padding_mask=padding, need_weights=True)
    torch.testing.assert_close(results, expected, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("variant", ONE_OF_EACH_PATH)
def test_each_sentence_alone_and_each_step_alone(backend, variant):
    layer = build(variant)
    query, keys, padding = batch_for(layer, queries=3)
    memory = layer.prepare(keys, key_padding_mask=padding)
    context, weights = layer(query, memory, need_weights=True)
    alone = layer(query[:1], keys[:1, :2], need_weights=True)
    torch.testing.assert_close((context[:1], weights[:1, :, :2]), alone)
    assert not weights[0, :, 2:].any()
    for step in (1, torch.tensor(2, device=DEVICE)):
        single = layer(query[:, step], memory, step=step, need_weights=True)
        torch.testing.assert_close(single, (context[:, step], weights[:, step]))


@pytest.mark.parametrize("variant", ONE_OF_EACH_PATH)
def test_beam_search_reorders_the_memory(backend, variant):
    layer = build(variant)
    query, keys, padding = batch_for(layer, queries=1)
    memory = layer.prepare(keys, spoiled(randn(2, 5, 3), padding), padding)
    beams = torch.tensor([1, 1, 0], device=DEVICE)
    context, weights = layer(query[beams, 0], memory.reorder(beams), step=3)
    torch.testing.assert_close(context, layer(query[:, 0], memory, step=3)[0][beams])
    assert context.shape == (3, 3) and weights is None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "variant", "single"),
    [
        ("triton", "bahdanau", False),
        ("triton", "dot local-m", True),
        ("reference", "dot local-p", False),
    ],
    indirect=["backend"],
)
def test_compiles_whole_for_every_length(backend, variant, single):
    layer = build(variant)

    def decode(query, keys, padding, step):
        memory = layer.prepare(keys, key_padding_mask=padding)
        return layer(query[:, 0] if single else query, memory, step=step, need_weights=True)

    torch.compiler.reset()
    compiled = torch.compile(decode, fullgraph=True, dynamic=True, backend="aot_eager")
    for stance, lengths, queries in (("default", (2, 8), 3), ("fail_on_recompile", (9, 4), 4)):
        arguments = (*batch_for(layer, lengths, queries), torch.tensor(2, device=DEVICE))
        wanted = [*arguments[:2], *attention_parameters(layer).values()]

        def run(function, arguments=arguments, wanted=wanted):
            results = function(*arguments)
            return results, torch.autograd.grad(sum(r.square().sum() for r in results), wanted)

        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(run(compiled), run(decode))


def test_combine():
    layer = LuongAttention(6, 10, value_dim=3, device=DEVICE)
    context, query = randn(2, 4, 3), randn(2, 4, 6)
    matrix = layer.combine_proj.weight
    expected = torch.tanh(context @ matrix[:, :3].T + query @ matrix[:, 3:].T)
    torch.testing.assert_close(layer.combine(context, query), expected)
    torch.testing.assert_close(layer.combine(context[:, 0], query[:, 0]), expected[:, 0])
    with torch.autocast(DEVICE.type, torch.float16):
        assert layer.combine(context.half(), query).dtype == torch.float16


def test_local_p_finds_its_place_in_a_long_source_in_bfloat16(backend):
    layer = build("dot local-p", torch.bfloat16)
    torch.nn.init.zeros_(layer.position_predictor[2].weight)
    keys = torch.zeros(1, 1002, 6, device=DEVICE, dtype=torch.bfloat16)
    _, weights = layer(keys[:, 0], keys, need_weights=True)
    assert weights[0].nonzero().flatten().tolist() == [500, 501, 502]


@pytest.mark.skipif(DEVICE.type != "cpu", reason="a device-side assertion ends the CUDA context")
def test_local_alignment_refuses_left_padding():
    with pytest.raises(ValueError, match="pad on the right"):
        build("dot local-m").prepare(randn(1, 3, 6), key_padding_mask=~padding_of([1], 3))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"key_dim": 5, "score": "dot"}, ValueError, "key_dim equal to query_dim, got 5 and 4"),
        ({"score": "cosine"}, ValueError, "score must be one of"),
        ({"alignment": "local"}, ValueError, "alignment must be one of"),
        ({"half_window": -1}, ValueError, "half_window must be 0 or more"),
        ({"half_window": 0, "alignment": "local-p"}, ValueError, "half_window must be 1 or more"),
        ({"attn_dim": 0}, ValueError, "attn_dim must be 1 or more"),
        ({"value_dim": 2.0}, TypeError, "value_dim must be an int"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        LuongAttention(4, **options)


def test_the_entropy_of_local_weights_trains_the_predictor(backend):
    layer = build("general local-p")
    query, keys, padding = batch_for(layer)
    _, weights = layer(query, keys, key_padding_mask=padding, need_weights=True)
    gradients = [
        torch.autograd.grad(
            torch.special.entr(part).sum(), layer.position_predictor.parameters(), retain_graph=True
        )
        for part in (weights, weights[weights > 0])
    ]
    torch.testing.assert_close(*gradients)


def test_bad_calls():
    layer = build("general local-m")
    query, keys, padding = batch_for(layer)
    memory = layer.prepare(keys, key_padding_mask=padding)
    steps = torch.zeros(3, dtype=torch.long, device=DEVICE)
    unmeasured = build("general global").prepare(keys, key_padding_mask=padding)
    for call, error, message in [
        (lambda: layer(query[:, 0], memory), ValueError, "local-m needs step"),
        (lambda: layer(query[:, :1], memory), ValueError, "local-m needs step"),
        (lambda: layer(query, memory, step=-1), ValueError, "step must be 0 or more"),
        (lambda: layer(query, memory, step=1.0), TypeError, "step must be an int"),
        (lambda: layer(query, memory, step=steps), ValueError, "step must have shape"),
        (lambda: layer(query, memory, step=steps.float()), TypeError, "step must be int32"),
        (lambda: layer(query[:1], memory), ValueError, "query must have shape"),
        (lambda: layer(query[..., :5], memory), ValueError, "query must have shape"),
        (lambda: layer(query, keys[..., :5]), ValueError, "memory must have shape"),
        (lambda: layer(query, (keys,)), TypeError, "memory must be a tensor or"),
        (lambda: layer(query, memory, key_padding_mask=padding), ValueError, "goes to prepare"),
        (lambda: layer(query, unmeasured), ValueError, "this layer's prepare"),
        (lambda: layer(query, build("bahdanau").prepare(keys)), ValueError, "this layer's prepare"),
        (lambda: layer.prepare(keys, keys[:, :2]), ValueError, "values must have shape"),
        (lambda: layer.prepare(keys, None, padding.float()), TypeError, "must be bool"),
        (lambda: layer.combine(query, query), ValueError, "context must have shape"),
        (lambda: memory.reorder(steps[None]), ValueError, "indices must have shape"),
    ]:
        with pytest.raises(error, match=message):
            call()
