"""`generate` finds what teacher forcing, which has no cache, says that it should."""

import copy
import itertools

import pytest
import torch
from torch.testing import assert_close

import fastattn
from fastattn.models import seq2seq
from fastattn.models.search import Sampler
from tests.helpers import DEVICE
from tests.models.tapes import Tape
from tests.models.tiny import BOS, EOS, KINDS, PAD, build, lively, log_probabilities, sentences

GREEDY = Sampler(0.0, None, None, None)


def penalty(tokens, power):
    return ((5 + (tokens != PAD).sum(1).double()) / 6) ** power


@pytest.mark.parametrize("kind", KINDS)
def test_cached_greedy_decoding_equals_uncached(kind):
    model, source = lively(kind), sentences(7, 2, 5, 4, 6, 3)
    tokens, scores, alignments = model.generate(source, max_length=8)
    logits = model.logits(source, tokens)
    logits[..., [PAD, BOS]] = -torch.inf
    ended = (tokens == EOS).cumsum(1) > (tokens == EOS).long()
    assert torch.equal(tokens, logits.argmax(2).masked_fill(ended, PAD))
    assert_close(scores, log_probabilities(model, source, tokens))
    assert alignments is None


@pytest.mark.parametrize("kind", KINDS)
@torch.no_grad()
def test_reordered_beams_have_the_logits_of_their_own_pasts(kind):
    model, source = lively(kind), sentences(5, 3)
    decoding = model._decoding(source, 6, 3)
    paths = torch.full((6, 1), BOS, device=DEVICE)
    for _ in range(6):
        logits, _ = decoding.step(paths[:, -1], False)
        expected = model.logits(source.repeat_interleave(3, 0), paths.roll(-1, 1))[:, -1]
        assert_close(logits, expected)
        decoding.reorder(parents := torch.randint(3, (2, 3), device=DEVICE))
        paths = paths[torch.cat([parents[0], parents[1] + 3])]
        paths = torch.cat([paths, torch.randint(3, 11, (6, 1), device=DEVICE)], 1)


@pytest.mark.parametrize("power", [0.0, 3.0])
@pytest.mark.parametrize("kind", ["post-norm", "pre-norm", "bahdanau", "local-m"])
def test_beam_search_equals_exhaustive_search(kind, power):
    model, source = lively(kind, vocab_size=6), sentences(*range(2, 7), *range(2, 7), vocab_size=6)
    words = [list(w) for length in range(5) for w in itertools.product((3, 4, 5), repeat=length)]
    everything = torch.tensor([[*w, EOS, PAD, PAD, PAD][:4] for w in words], device=DEVICE)
    found = model.generate(source, max_length=4, beams=36, length_penalty=power)
    for sentence, tokens, score in zip(source, found.tokens, found.scores, strict=True):
        scores = log_probabilities(model, sentence.expand(len(everything), -1), everything)
        best, index = (scores / penalty(everything, power)).max(0)
        assert torch.equal(tokens, everything[index, : len(tokens)])
        assert_close(score, best)
    greedy = model.generate(source, max_length=4)
    assert (found.scores > greedy.scores / penalty(greedy.tokens, power) + 1e-6).any()


@pytest.mark.parametrize("kind", KINDS)
def test_a_narrow_beam_is_the_textbooks(kind):
    model, source, beams, length = lively(kind), sentences(6, 3, 5), 3, 7
    found = model.generate(source, max_length=length, beams=beams, length_penalty=2.0)
    for sentence, tokens, score in zip(source, found.tokens, found.scores, strict=True):
        alive, finished = [[]], []
        for step in range(1, length + 1):
            grown = [[*prefix, token] for prefix in alive for token in range(EOS, 11)]
            targets = torch.tensor(grown, device=DEVICE)
            scores = log_probabilities(model, sentence.expand(len(grown), -1), targets).tolist()
            ranked = sorted(zip(scores, grown, strict=True), reverse=True)
            ending = [(s, path) for s, path in ranked[:beams] if path[-1] == EOS or step == length]
            finished += [(s / ((5 + step) / 6) ** 2, path) for s, path in ending]
            alive = [path for _, path in ranked if path[-1] != EOS][:beams]
        assert tokens[tokens != PAD].tolist() == max(finished)[1]
        assert score.item() == pytest.approx(max(finished)[0])


@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize("kind", ["pre-norm", "bahdanau", "local-p"])
def test_alignments_are_those_of_the_result(kind, beams):
    model, source, seen = lively(kind), sentences(6, 3, 5, 4), []
    tokens, _, alignments = model.generate(
        source, max_length=6, beams=beams, length_penalty=2.0, need_alignments=True
    )
    decoder = model.decoder
    attention = decoder.layers[-1].multihead_attn if kind == "pre-norm" else decoder.attention
    attention.register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | {"need_weights": True}), with_kwargs=True
    )
    attention.register_forward_hook(lambda _, args, output: seen.append(output[1]))
    model.logits(source, tokens)
    assert_close(alignments, torch.cat(seen, 1) * (tokens != PAD)[:, :, None])


@pytest.mark.parametrize(("kind", "beams"), [("window", 1), ("window", 3), ("local-p", 2)])
def test_the_kernels_generate_what_the_reference_does(kind, beams, kernels):
    model, source = lively(kind, layers=1, dtype=torch.float32), sentences(4, 2)
    options = {"max_length": 4, "beams": beams, "length_penalty": 3.0, "need_alignments": True}
    found = model.generate(source, **options)
    with fastattn.use_backend("reference"):
        assert_close(found, model.generate(source, **options), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("beams", [1, 3])
def test_a_hooked_decoder_is_called_and_gives_the_same(beams):
    model, source, calls = lively("pre-norm"), sentences(6, 3), []
    expected = model.generate(source, max_length=6, beams=beams)
    model.decoder.layers[1].register_forward_hook(lambda *_: calls.append(1))
    with fastattn.explain() as log:
        assert_close(model.generate(source, max_length=6, beams=beams), expected)
    assert calls and any("without a cache" in choice.reason for choice in log)
    with pytest.raises(ValueError, match=r"need_alignments .* layer 1"):
        model.generate(source, need_alignments=True)


@pytest.mark.parametrize(
    ("options", "odds"),
    [
        ((1.0, None, None), [1, 4, 0, 2, 3]),
        ((0.5, None, None), [1, 16, 0, 4, 9]),
        ((1.0, 2, None), [0, 4, 0, 0, 3]),
        ((1.0, 99, 1.0), [1, 4, 0, 2, 3]),
        ((1.0, None, 0.75), [0, 4, 0, 2, 3]),
        ((1.0, 3, 0.75), [0, 4, 0, 0, 3]),
        ((1.0, None, 1e-9), [0, 1, 0, 0, 0]),
        ((1e-37, None, None), [0, 1, 0, 0, 0]),
        ((1e-60, None, None), [0, 1, 0, 0, 0]),
        ((1e60, None, None), [1, 1, 0, 1, 1]),
    ],
)
def test_samples_have_the_right_frequencies(options, odds):
    log_probs = torch.tensor([0.1, 0.4, 0.0, 0.2, 0.3], device=DEVICE).log().expand(20000, -1)
    shares = Sampler(*options, None)(log_probs).bincount(minlength=5).cpu() / 20000
    expected = torch.tensor(odds) / sum(odds)
    assert_close(shares, expected, rtol=0, atol=0.015)
    assert not shares[expected == 0].any()


@pytest.mark.parametrize("kind", ["post-norm", "luong"])
def test_sampling_follows_its_generator_and_scores_what_it_drew(kind):
    model, source = lively(kind), sentences(4).expand(16, -1)
    first, again = (
        model.generate(
            source, max_length=6, top_p=0.99, generator=torch.Generator(DEVICE).manual_seed(1)
        )
        for _ in range(2)
    )
    assert_close(first, again)
    assert len(first.tokens.unique(dim=0)) > 4 and not (first.tokens == BOS).any()
    assert_close(first.scores, log_probabilities(model, source, first.tokens))
    greedy = model.generate(source, max_length=6)
    assert_close(model.generate(source, max_length=6, top_k=1), greedy)


def test_generate_drops_nothing_out_and_keeps_each_modules_mode():
    model, source = build("post-norm", dropout=0.5), sentences(4, 3)
    model.encoder.eval()
    assert_close(*(model.generate(source, max_length=4) for _ in range(2)))
    assert model.training and model.decoder.training and not model.encoder.training


def test_one_token_may_begin_and_end_a_sentence():
    model, source = lively("luong", vocab_size=4, bos_id=EOS), sentences(3, vocab_size=4)
    tokens = model.generate(source.expand(32, -1), temperature=9.0).tokens
    assert (tokens == EOS).sum(1).tolist() == [1] * 32


@pytest.mark.parametrize(
    ("beams", "sampler"), [(1, GREEDY), (1, Sampler(1.0, 5, 0.9, None)), (3, GREEDY)]
)
@pytest.mark.parametrize("kind", ["window", "bahdanau", "local-m"])
@torch.no_grad()
def test_one_recorded_step_replays_as_all_the_others(kind, beams, sampler):
    stepped = lively(kind)._search(
        sentences(6, 3, 5),
        max_length=6,
        capacity=6,
        beams=beams,
        length_penalty=2.0,
        sampler=sampler,
        need_alignments=True,
    )
    replayed = copy.deepcopy(stepped)
    torch.manual_seed(1)
    for _ in range(6):
        stepped.step()
    torch.manual_seed(1)
    with Tape() as tape:
        replayed.step()
    for _ in range(5):
        tape.replay()
    assert_close(replayed.result(), stepped.result())


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize(("kind", "beams"), [("window", 1), ("window", 3), ("local-m", 2)])
def test_generate_warms_up_captures_and_replays(cuda, kind, beams, fails):
    model, source, cuda.fails = lively(kind), sentences(6, 3, 5), fails
    options = {"max_length": 6, "beams": beams, "need_alignments": True}
    with fastattn.use_backend("reference"):
        expected = model.generate(source, cuda_graph=False, **options)
        assert not cuda.events
        with fastattn.explain() as log:
            assert_close(model.generate(source, **options), expected)
    assert cuda.events[:3] == ["side", "side", "capture"]
    assert set(cuda.events[3:]) == (set() if fails else {"replay"})
    assert any("without a CUDA graph" in choice.reason for choice in log) == fails


@pytest.mark.parametrize(("kind", "beams"), [("window", 1), ("post-norm", 3), ("local-m", 2)])
def test_a_search_that_grows_is_captured_again(cuda, kind, beams, monkeypatch):
    model, source = lively(kind), sentences(6, 3, 5)
    options = {"max_length": 9, "beams": beams, "length_penalty": 5.0, "need_alignments": True}
    monkeypatch.setattr(seq2seq, "FIRST_REPLAYED_CAPACITY", 3)
    with fastattn.use_backend("reference"):
        expected = model.generate(source, cuda_graph=False, **options)
        assert_close(model.generate(source, **options), expected)
    assert cuda.events.count("capture") == 3


@pytest.mark.parametrize("why", ["hooks", "sampling"])
def test_steps_that_need_python_are_not_captured(cuda, why):
    model = lively("window")
    if why == "hooks":
        model.decoder.layers[0].linear1.register_forward_hook(lambda *_: None)
    with fastattn.explain() as log:
        model.generate(sentences(4), max_length=3, top_k=2 if why == "sampling" else None)
    assert not cuda.events
    assert [why in choice.reason for choice in log if choice.op == "generate"] == [True]


@pytest.mark.gpu
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(("kind", "beams"), [("window", 1), ("window", 3), ("luong", 3)])
def test_a_cuda_graph_replays_the_steps(kind, beams, autocast, kernels, monkeypatch):
    monkeypatch.setattr(seq2seq, "FIRST_REPLAYED_CAPACITY", 5)  # so it grows once
    model, source = lively(kind, dtype=torch.float32), sentences(6, 3, 5)
    options = {"max_length": 9, "beams": beams, "need_alignments": True}
    with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
        expected = model.generate(source, cuda_graph=False, **options)
        with fastattn.explain() as log:
            assert_close(model.generate(source, **options), expected)
    assert not [choice for choice in log if choice.op == "generate"]


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"beams": 0}, ValueError),
        ({"beams": 2, "top_k": 3}, ValueError),
        ({"max_length": 2.5}, TypeError),
        ({"length_penalty": float("nan")}, ValueError),
        ({"temperature": -1}, ValueError),
        ({"top_k": 0}, ValueError),
        ({"top_p": 0}, ValueError),
        ({"generator": 1}, TypeError),
    ],
)
def test_bad_options_are_named(options, error):
    with pytest.raises(error, match=next(iter(options))):
        build("luong").generate(sentences(3), **options)
