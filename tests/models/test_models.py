"""The models are their papers' formulas, and train alike on both backends."""

import copy
import dataclasses
import json
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import fastattn
from fastattn.models import (
    Seq2SeqRNN,
    Seq2SeqRNNConfig,
    Seq2SeqTransformer,
    Seq2SeqTransformerConfig,
    WarmupLR,
)
from fastattn.testing.launches import recorded_launches
from tests.helpers import DEVICE
from tests.models.tiny import BOS, KINDS, PAD, TRANSFORMERS, build, lively, sentences


def shifted(target):
    return torch.cat([torch.full_like(target[:, :1], BOS), target[:, :-1]], 1)


@pytest.mark.parametrize("kind", TRANSFORMERS)
def test_the_transformer_is_the_papers_on_torchs_layers(kind):
    model, source, target = lively(kind).train(), sentences(6, 6, 5), sentences(4, 5, 2)
    config, weight = model.config, model.embedding.weight
    stock = nn.Transformer(
        16, 2, 2, 2, 32, 0.0, config.activation, batch_first=True, device=DEVICE, dtype=weight.dtype
    )
    for layer in (*stock.encoder.layers, *stock.decoder.layers):
        layer.norm_first = config.norm_first
    if not config.norm_first:
        stock.encoder.norm = stock.decoder.norm = None
    stock.load_state_dict({k: v for k, v in model.state_dict().items() if "embedding" not in k})

    def embed(tokens):
        table = [
            [(math.cos if i % 2 else math.sin)(t / 10000 ** ((i - i % 2) / 16)) for i in range(16)]
            for t in range(tokens.shape[1])
        ]
        return weight[tokens] * 4 + weight.new_tensor(table)

    def band_mask(length, causal):
        behind = torch.arange(length)[:, None] - torch.arange(length)
        return ((behind.abs() > (config.window or length)) | (causal & (behind < 0))).to(DEVICE)

    states = stock(
        embed(source), embed(shifted(target)), band_mask(6, False), band_mask(5, True),
        src_key_padding_mask=source == PAD, memory_key_padding_mask=source == PAD,
    )  # fmt: skip
    logits = states @ weight.T
    loss = F.cross_entropy(logits.mT, target, ignore_index=PAD, label_smoothing=0.1)
    assert_close(model.logits(source, target), logits)
    assert_close(ours := model.loss(source, target), loss)
    assert_close(torch.autograd.grad(ours, weight), torch.autograd.grad(loss, weight))


@pytest.mark.parametrize("kind", ["bahdanau", "luong"])
def test_the_rnn_is_its_papers_one_sentence_at_a_time(kind):
    model, source, target = lively(kind), sentences(3, 6), sentences(4, 4)
    encoder, decoder, attention = model.encoder, model.decoder, model.decoder.attention
    words = model.embedding(source[0, :3]) * 4
    keys = encoder.forward_rnn(words)[0]
    summary = keys[-1]
    if kind == "bahdanau":
        backward = encoder.backward_rnn(words.flip(0))[0]
        keys, summary = torch.cat([keys, backward.flip(0)], 1), torch.cat([summary, backward[-1]])
    hidden = model.bridge(summary).tanh().view(2, 16)
    cell, output, outputs = torch.zeros_like(hidden), hidden.new_zeros(16), []
    for word in model.embedding(shifted(target)[0]) * 4:
        if kind == "bahdanau":
            energies = (attention.query_proj(hidden[-1]) + attention.key_proj(keys)).tanh()
            context = (energies @ attention.score_weight).softmax(0) @ keys
            _, hidden = decoder.rnn(torch.cat([word, context])[None], hidden)
            output = decoder.readout(torch.cat([hidden[-1], word, context])).view(2, 16).amax(0)
        else:
            _, (hidden, cell) = decoder.rnn(torch.cat([word, output])[None], (hidden, cell))
            context = (attention.key_proj(keys) @ hidden[-1]).softmax(0) @ keys
            output = attention.combine_proj(torch.cat([context, hidden[-1]])).tanh()
        outputs.append(model.embedding.weight @ output)
    assert_close(model.logits(source, target)[0], torch.stack(outputs))


@pytest.mark.parametrize("kind", KINDS)
def test_padding_changes_no_loss_and_no_gradient(kind):
    model, source, target = lively(kind).train(), sentences(3, 7), sentences(6, 2)
    together = model.loss(source, target, reduction="none")
    apart = [
        model.loss(source[:1, :3], target[:1], reduction="sum"),
        model.loss(source[1:], target[1:, :2], reduction="sum"),
    ]
    assert_close(together.sum(1), torch.stack(apart))
    assert not together[target == PAD].any()
    parameters = list(model.parameters())  # each gets a gradient, which DDP insists on
    assert_close(*(torch.autograd.grad(loss, parameters) for loss in (together.sum(), sum(apart))))


@pytest.mark.parametrize("kind", ["post-norm", "bahdanau", "local-p"])
def test_a_source_of_padding_alone_stays_finite(kind):
    model, source = build(kind), sentences(3, 3)
    source[0] = PAD
    model.loss(source.int(), sentences(2, 3).int()).backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "kernel"),
    [("pre-norm", "attention"), ("bahdanau", "backward"), ("luong", "window_backward")],
)
def test_twenty_steps_on_the_kernels_follow_the_reference(kind, kernel):
    start = build(kind, layers=1, **({"nhead": 1} if kind == "pre-norm" else {}))
    source, target = sentences(3, 2), sentences(2, 1)

    def losses(backend):
        model = copy.deepcopy(start)
        optimizer = torch.optim.Adam(model.parameters(), 3e-3, eps=1e-5)
        for _ in range(20):
            with fastattn.use_backend(backend):
                (loss := model.loss(source, target)).backward()
            optimizer.step()
            optimizer.zero_grad()
            yield loss.item()

    with recorded_launches() as names, torch.backends.cudnn.flags(enabled=False):
        ours, expected = list(losses("triton")), list(losses("reference"))
    assert all(any(part in name for name in names) for part in (kernel, "cross_entropy"))
    assert ours == pytest.approx(expected, rel=1e-4)
    assert ours[-1] < 0.7 * ours[0]


@pytest.mark.parametrize("kind", ["post-norm", "bahdanau-lstm", "local-p"])
def test_bfloat16_by_autocast_or_by_weights(kind):
    model, source, target = build(kind), sentences(5, 3), sentences(3, 4)
    expected = model.loss(source, target).item()
    for autocast in (True, False):
        model = model if autocast else model.bfloat16()
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=autocast):
            loss = model.loss(source, target)
            found = model.generate(source, max_length=3, beams=2, need_alignments=True)
        loss.backward()
        assert loss.item() == pytest.approx(expected, rel=0.03)
        assert loss.dtype == found.scores.dtype == torch.float32
        assert found.scores.isfinite().all()


@pytest.mark.slow
def test_the_transformer_compiles_whole():
    model = build("window", layers=1)
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="eager")
    batch = sentences(5, 3), sentences(3, 4)
    assert_close(compiled(*batch), model.loss(*batch))


@pytest.mark.parametrize(("preset", "millions"), [("base", 63.08), ("big", 214.25)])
def test_presets_have_the_papers_sizes(preset, millions):
    with torch.device("meta"):
        model = Seq2SeqTransformer(getattr(Seq2SeqTransformerConfig, preset)(37000))
    assert sum(p.numel() for p in model.parameters()) / 1e6 == pytest.approx(millions, abs=0.01)


def test_each_dropout_has_its_own_rate():
    model = build("post-norm", dropout=0.3, attention_dropout=0.2, activation_dropout=0.1)
    last = model.decoder.layers[-1]
    assert (model.dropout.p, last.dropout3.p, last.dropout.p) == (0.3, 0.3, 0.1)
    assert last.self_attn.dropout == last.multihead_attn.dropout == 0.2
    assert not torch.equal(last.linear1.weight, model.decoder.layers[0].linear1.weight)


@pytest.mark.parametrize("kind", ["window", "local-p"])
def test_a_config_survives_json(kind):
    config = build(kind).config
    assert type(config)(**json.loads(json.dumps(dataclasses.asdict(config)))) == config


def rates(steps, peak, **options):
    optimizer = torch.optim.SGD([nn.Parameter(torch.zeros(1))], peak)
    schedule = WarmupLR(optimizer, **options)
    for _ in range(steps):
        yield optimizer.param_groups[0]["lr"]
        optimizer.step()
        schedule.step()


def test_the_schedule_is_the_papers():
    expected = [512**-0.5 * min(step**-0.5, step * 10**-1.5) for step in range(1, 31)]
    assert list(rates(30, (512 * 10) ** -0.5, warmup_steps=10)) == pytest.approx(expected)


def test_the_schedule_can_fall_to_zero():
    expected = [0.5, 1, 0.75, 0.5, 0.25, 0, 0]
    assert list(rates(7, 1.0, warmup_steps=2, total_steps=5)) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: Seq2SeqTransformerConfig(2), ValueError, "eos_id must be below"),
        (lambda: Seq2SeqTransformerConfig(9, pad_id=2), ValueError, "pad_id and eos_id"),
        (lambda: Seq2SeqTransformerConfig(9, nhead=7), ValueError, "multiple of nhead"),
        (lambda: Seq2SeqTransformerConfig(9, window=(1, 1)), TypeError, "window"),
        (lambda: Seq2SeqTransformerConfig(9, dropout=2), ValueError, "dropout"),
        (lambda: Seq2SeqRNNConfig(9, cell="rnn"), ValueError, "cell"),
        (lambda: Seq2SeqRNNConfig(9, num_layers=0), ValueError, "num_layers"),
        (lambda: Seq2SeqRNNConfig(9, attention="bahdanau", score="dot"), ValueError, "score"),
        (lambda: Seq2SeqRNN(Seq2SeqTransformerConfig(9)), TypeError, "Seq2SeqRNNConfig"),
        (lambda: list(rates(1, 1.0, warmup_steps=0)), ValueError, "warmup_steps"),
        (lambda: list(rates(1, 1.0, total_steps=9)), ValueError, "total_steps"),
        (lambda: build("luong").loss([[3]], sentences(2)), TypeError, "source"),
        (lambda: build("luong").loss(sentences(2)[0], sentences(2)), ValueError, "source"),
        (lambda: build("luong").loss(sentences(2), sentences(2).float()), TypeError, "target"),
        (lambda: build("luong").loss(sentences(2), sentences(2, 2)), ValueError, "batch of 1"),
    ],
)
def test_bad_input_is_named(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_a_target_that_is_padded_otherwise_is_refused():
    model, tokens = build("luong").cpu(), sentences(2, 4).cpu()
    with pytest.raises(ValueError, match="target must be padded on the right"):
        model.loss(tokens, tokens.flip(1))
    with pytest.raises(ValueError, match="not -100"):
        model.loss(tokens, tokens.masked_fill(tokens == model.config.pad_id, -100))


def test_a_length_penalty_that_would_overflow_is_refused():
    with pytest.raises(ValueError, match="length_penalty must be from -10 to 10"):
        build("luong").generate(sentences(2, 4), beams=2, length_penalty=1000)


def test_the_rnn_refuses_padding_on_the_left():
    source = sentences(2, 4).flip(1).cpu()  # a GPU's assertion would end the process
    with pytest.raises(ValueError, match="padded on the right"):
        build("luong").cpu().generate(source)
