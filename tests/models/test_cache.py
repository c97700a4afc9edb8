"""The public cache and the layers' window, against attention over the whole past."""

from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import fastattn
from fastattn.nn import CachedDecoder, KeyValueCache
from fastattn.nn.decoding import cached_decoder
from fastattn.reference.attention import unfused_attention
from fastattn.testing.accuracy import judge
from tests.helpers import DEVICE, randn
from tests.models.tiny import lively, sentences
from tests.nn.helpers import causal_mask, padding


@pytest.mark.parametrize(("beams", "window"), [(1, None), (1, 2), (3, None), (3, 2)])
def test_the_cache_follows_each_beams_own_past(beams, window, backend):
    cache = KeyValueCache(2, 2, 1, 9, 8, beams=beams, device=DEVICE)
    past = randn(2, 2 * beams, 1, 0, 8, grad=False)
    for tokens in (3, 1, 2, 1):
        start = past.shape[3]
        assert cache.extend(tokens).tolist() == list(range(start, start + tokens))
        query = randn(2 * beams, 2, tokens, 8, grad=False)  # two heads share each key
        new = randn(2, 2 * beams, 1, tokens, 8, grad=False)
        past = torch.cat([past, new], 3)
        expected = (
            unfused_attention(query.to(dtype), *past.to(dtype), window=(window, 0))
            for dtype in (torch.float32, torch.float64)
        )
        verdict = judge("output", cache.attend(1, query, *new, window=window), *expected)
        assert verdict.ok, verdict
        parents = torch.randint(beams, (2, beams), device=DEVICE)
        cache.reorder(parents)
        past = past[:, torch.cat([parents[0], parents[1] + beams])]


def test_a_full_cache_says_so_and_reset_empties_it():
    cache = KeyValueCache(1, 1, 1, 2, 4, beams=2)  # on the CPU, since a GPU's assertion is fatal
    cache.extend(2)
    cache.attend(0, *torch.full((3, 2, 1, 2, 4), torch.nan))
    with pytest.raises(ValueError, match="larger capacity"):
        cache.extend()
    assert cache.length == 2
    cache.reset()
    cache.extend()
    query, key, value = torch.randn(3, 2, 1, 1, 4)
    assert_close(cache.attend(0, query, key, value), value)


def decoder_of(library, **options):
    layer = library.TransformerDecoderLayer(16, 2, 32, device=DEVICE, **options)
    decoder = library.TransformerDecoder(layer, 2, nn.LayerNorm(16, device=DEVICE))
    for parameter in decoder.parameters():
        nn.init.normal_(parameter, std=0.4)
    return decoder.eval()


@pytest.mark.parametrize(
    ("library", "options", "beams"),
    [
        (nn, {"batch_first": False, "bias": False}, 2),
        (fastattn.nn, {"batch_first": True, "norm_first": True, "window": (1, None)}, 1),
    ],
)
def test_a_cached_decoder_equals_its_decoder(library, options, beams, backend):
    decoder, mask = decoder_of(library, **options), padding([4, 2], 4)
    memory, target = randn(2, 4, 16), randn(2 * beams, 4, 16)

    def laid(x):
        return x if options["batch_first"] else x.transpose(0, 1)

    cached = CachedDecoder(decoder, laid(memory), 4, memory_key_padding_mask=mask, beams=beams)
    pieces = [laid(cached(laid(piece))[0]) for piece in target.split([3, 1], 1)]
    with fastattn.use_backend("reference"):
        expected = decoder(
            laid(target), laid(memory.repeat_interleave(beams, 0)), causal_mask(4),
            memory_key_padding_mask=mask.repeat_interleave(beams, 0),
        )  # fmt: skip
    assert_close(torch.cat(pieces, 1), laid(expected))


@pytest.mark.parametrize(
    ("part", "change"),
    [
        ("", "hook"),
        ("layers.1", "hook"),
        ("layers.1.self_attn", "hook"),
        ("layers.1.multihead_attn", "hook"),
        ("layers.1", "training"),
    ],
)
def test_a_change_between_steps_that_rules_the_cache_out_is_refused(part, change):
    decoder, memory, target = decoder_of(nn), randn(4, 2, 16), randn(2, 2, 16)
    cached, module = CachedDecoder(decoder, memory, 4), decoder.get_submodule(part)
    cached(target[:1])
    with module.register_forward_hook(lambda *_: None) if change == "hook" else nullcontext():
        module.train(change == "training")
        with pytest.raises(ValueError, match=change):
            cached(target[1:])
    decoder.eval()
    assert_close(cached(target[1:])[0], decoder(target, memory, causal_mask(2))[1:])


def test_the_memory_is_projected_once_for_all_beams_and_steps():
    decoder = decoder_of(nn)
    with fastattn.use_backend("reference"), mock.patch.object(F, "linear", wraps=F.linear) as spy:
        cached = CachedDecoder(decoder, randn(9, 2, 16), 3, beams=4)
        for _ in range(3):
            cached(randn(1, 8, 16))
    inputs = [tuple(call.args[0].shape[:2]) for call in spy.call_args_list]
    assert inputs[:2] == [(9, 2)] * 2 and set(inputs[2:]) == {(1, 8)}
    assert [projected.shape[1] for projected in cached._memories] == [2, 2]


@pytest.mark.slow
def test_a_cached_step_compiles_once():
    decoder, memory = decoder_of(nn), randn(4, 2, 16, grad=False)
    eager, traced = (CachedDecoder(decoder, memory, 4, beams=2) for _ in range(2))
    graphs = []
    step = torch.compile(traced, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    for token in randn(3, 1, 4, 16, grad=False):
        assert_close(step(token)[0], eager(token)[0])
    assert len(graphs) == 1


@pytest.mark.parametrize("training", [True, False])
def test_a_layers_window_is_a_banded_mask(training, backend):
    options = {"dropout": 0.0, "batch_first": True, "device": DEVICE}
    ours = fastattn.nn.TransformerEncoderLayer(16, 2, 32, window=(2, 1), **options).train(training)
    stock = nn.TransformerEncoderLayer(16, 2, 32, **options)
    stock.load_state_dict(ours.state_dict())
    x, ones = randn(2, 7, 16), torch.ones(7, 7, dtype=torch.bool, device=DEVICE)
    with torch.set_grad_enabled(training):  # or the CPU takes torch's one-call operators
        assert_close(ours(x), stock(x, ones.tril(-3) | ones.triu(2)))


def begun():
    cache = KeyValueCache(1, 2, 1, 4, 8)
    cache.extend()
    return cache


NEW = torch.zeros(3, 2, 1, 1, 8)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: KeyValueCache(1, 2, 1, 0, 8), ValueError, "capacity"),
        (lambda: KeyValueCache(1, 2, 1, 4, 8).attend(0, *NEW), ValueError, "extend"),
        (lambda: begun().extend(5), ValueError, "capacity"),
        (lambda: begun().attend(1, *NEW), ValueError, "layer"),
        (lambda: begun().attend(0, *NEW[:, :1]), ValueError, "query must have shape"),
        (lambda: begun().attend(0, *NEW.half()), TypeError, "dtype=torch.float16"),
        (lambda: begun().attend(0, *NEW.clone().requires_grad_()), ValueError, "no_grad"),
        (lambda: begun().reorder(torch.zeros(2, dtype=torch.long)), ValueError, "parents"),
        (lambda: CachedDecoder(nn.Linear(1, 1), NEW, 4), TypeError, "decoder"),
        (lambda: CachedDecoder(decoder_of(nn).train(), randn(3, 2, 16), 4), ValueError, "eval"),
        (lambda: CachedDecoder(decoder_of(nn), randn(3, 2, 8), 4), ValueError, "memory"),
        (
            lambda: CachedDecoder(decoder_of(nn), randn(3, 2, 16), 4)(randn(1, 3, 16)),
            ValueError,
            "tgt",
        ),
        (lambda: fastattn.nn.MultiheadAttention(8, 2, window=3), TypeError, "window"),
        (
            lambda: fastattn.nn.MultiheadAttention(8, 2, add_zero_attn=True, window=(1, 1)),
            ValueError,
            "window",
        ),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(("beams", "need_weights"), [(1, False), (2, True)])
def test_each_layer_of_a_step_is_one_plan(kernels, beams, need_weights):
    decoder, memory = decoder_of(nn, batch_first=True), randn(2, 4, 16)
    cached = CachedDecoder(decoder, memory, 4, beams=beams)
    cached(randn(2 * beams, 1, 16), need_weights=need_weights)
    with mock.patch("fastattn.blocks.layer.run_block") as op_by_op, fastattn.explain() as choices:
        cached(randn(2 * beams, 1, 16), need_weights=need_weights)
    assert not op_by_op.called
    assert [each.backend for each in choices if each.op == "attention"] == ["triton"] * 4


def test_generate_casts_each_weight_once(backend):
    model, source = lively("pre-norm", layers=1, dtype=torch.float32), sentences(2, 3)
    with torch.autocast(DEVICE.type, torch.float16):
        with mock.patch.object(CachedDecoder, "_cast_once"):
            expected = model.generate(source, max_length=3, cuda_graph=False)
        with mock.patch.object(cached_decoder, "run_layer", wraps=cached_decoder.run_layer) as run:
            assert_close(model.generate(source, max_length=3, cuda_graph=False), expected)
    first, *later = (call.args[-1]["linear1.weight"] for call in run.call_args_list)
    assert first.dtype == torch.float16 and later and all(each is first for each in later)
