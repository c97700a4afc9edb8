"""Models whose weights are not finite, offloaded, on the meta device, or a replica's."""

import copy

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

from fastattn.models import seq2seq
from fastattn.models.transformer import _CachedDecoding
from fastattn.nn import CachedDecoder
from fastattn.testing import count_work
from tests.helpers import DEVICE, randn
from tests.models.tiny import lively, sentences

SEARCHES = [{}, {"top_p": 0.9}, {"beams": 3}]
DECODER_WEIGHTS = {
    "post-norm": "decoder.layers.0.self_attn.out_proj.weight",
    "bahdanau": "decoder.readout.weight",
    "local-p": "decoder.rnn.weight_hh_l0",
}


@pytest.mark.parametrize("options", SEARCHES)
@pytest.mark.parametrize("kind", DECODER_WEIGHTS)
def test_generate_names_non_finite_logits_and_their_weight(kind, options):
    model, name = lively(kind, layers=1), DECODER_WEIGHTS[kind]
    model.get_parameter(name).data[0, 0] = torch.nan
    for max_length in (1, 10**9):
        with pytest.raises(ValueError, match=f"non-finite logits .* {name} holds NaN"):
            model.generate(sentences(4, 2), max_length=max_length, **options)


@pytest.mark.parametrize("options", SEARCHES)
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_one_non_finite_logit_in_one_step_is_enough(value, options, backend, monkeypatch):
    model, steps = lively("post-norm", layers=1, dtype=torch.float32), []

    def spoiled(*arguments, step=_CachedDecoding.step):
        logits, weights = step(*arguments)
        logits[-1, 7] = 0.0 if steps else value
        steps.append(logits)
        return logits, weights

    monkeypatch.setattr(_CachedDecoding, "step", spoiled)
    with pytest.raises(ValueError, match=r"non-finite logits .* overflowed"):
        model.generate(sentences(4, 2), max_length=3, cuda_graph=False, **options)


@pytest.mark.parametrize("beams", [1, 3])
@torch.no_grad()
def test_a_step_checks_its_logits_without_a_host_sync(beams):
    sampler = seq2seq.Sampler(0.0, None, None, None)
    search = lively("luong")._search(
        sentences(4, 2),
        max_length=5,
        capacity=5,
        beams=beams,
        length_penalty=0.6,
        sampler=sampler,
        need_alignments=False,
    )
    with count_work.count() as cost:
        search.step()
    assert cost.host_reads == 0
    with count_work.count() as cost:
        search.is_over()
    assert cost.host_reads == 1


def results(model, source, target):
    with torch.no_grad():
        generated = model.generate(source, max_length=4, beams=2)
        return model.loss(source, target), model.logits(source, target), generated


@pytest.mark.parametrize("kind", ["post-norm", "luong"])
def test_an_offloaded_embedding_is_named(kind):
    model, source = lively(kind), sentences(4, 2)
    pytest.importorskip("accelerate").cpu_offload(model, DEVICE)
    for call in (lambda: model.loss(source, source), lambda: model.generate(source)):
        with pytest.raises(ValueError, match=r"embedding\.weight is on the meta device"):
            call()


@pytest.mark.parametrize("kind", ["post-norm", "bahdanau", "local-p"])
def test_an_offloaded_encoder_and_decoder_give_the_same(kind):
    model, batch = lively(kind), (sentences(4, 2), sentences(2, 3))
    expected = results(model, *batch)
    for part in (model.encoder, model.decoder):
        pytest.importorskip("accelerate").cpu_offload(
            part, DEVICE, preload_module_classes=["MultiheadAttention"]
        )
    assert_close(results(model, *batch), expected)


def test_a_cached_decoder_loads_an_offloaded_weight_or_names_it():
    offload = pytest.importorskip("accelerate").cpu_offload
    decoder = lively("post-norm", dtype=torch.float32).decoder
    memory, tgt = randn(2, 3, 16), randn(2, 1, 16)
    expected = CachedDecoder(decoder, memory, 4)(tgt)
    offload(decoder.layers[0].multihead_attn.out_proj, DEVICE)
    assert_close(CachedDecoder(decoder, memory, 4)(tgt), expected)
    offload(decoder.layers[1].self_attn, DEVICE)
    with pytest.raises(ValueError, match=r"layers\.1\.self_attn\.in_proj_weight .* on meta"):
        CachedDecoder(decoder, memory, 4)


def replica_of(module):
    """As `DataParallel` makes one: its weights are plain attributes, and it has no parameters."""
    replica = module._replicate_for_data_parallel()
    for name, child in module._modules.items():
        replica._modules[name] = None if child is None else replica_of(child)
    for name, weight in module._parameters.items():
        setattr(replica, name, None if weight is None else weight.clone())
    return replica


@pytest.mark.parametrize("kind", ["post-norm", "local-p"])
def test_a_data_parallel_replica_gives_the_same(kind):
    model, batch = lively(kind), (sentences(4, 2), sentences(2, 3))
    assert_close(results(replica_of(model), *batch), results(model, *batch))
    gradients = [
        torch.autograd.grad(run.loss(*batch), list(model.parameters()))
        for run in (replica_of(model), model)
    ]
    assert_close(*gradients)


@pytest.mark.parametrize("kind", ["post-norm", "bahdanau", "local-p"])
def test_torchs_default_device_changes_nothing(kind):
    model, batch = lively(kind), (sentences(4, 2), sentences(2, 3))
    expected = results(model, *batch)
    with torch.device("meta"):
        found = results(model, *batch)
    assert_close(found, expected)


def test_host_lengths_stay_on_the_host_under_a_default_device():
    model, batch = lively("post-norm", unpad=True), (sentences(4, 2), sentences(2, 3))
    with torch.device("meta"):
        loss = model.loss(*batch, source_lengths=[4, 2], target_lengths=[2, 3])
    assert_close(loss, model.loss(*batch))


@pytest.mark.parametrize("unpad", [False, True])
def test_a_loss_overwrites_nothing_that_a_checkpointing_policy_saved(unpad):
    model = lively("post-norm", layers=1, unpad=unpad).train()
    batch = sentences(4, 2), sentences(2, 3)
    kept = copy.deepcopy(batch)

    def saving_everything():
        return create_selective_checkpoint_contexts(lambda *_, **__: CheckpointPolicy.MUST_SAVE)

    losses = [
        checkpoint(model.loss, *batch, use_reentrant=False, context_fn=saving_everything),
        model.loss(*batch),
    ]
    assert_close(*(torch.autograd.grad(loss, list(model.parameters())) for loss in losses))
    assert_close(batch, kept)
