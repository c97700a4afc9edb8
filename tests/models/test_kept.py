"""`generate` keeps its graph between calls of one shape, and never replays one that is stale."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import fastattn
from fastattn.models import kept, replay, seq2seq
from fastattn.testing.accuracy import tf32
from tests.helpers import DEVICE
from tests.models import tapes
from tests.models.tiny import lively, sentences

OPTIONS = {"max_length": 4, "beams": 2, "length_penalty": 3.0, "need_alignments": True}


@pytest.fixture(autouse=True)
def captures(monkeypatch):
    """Lists a weak reference to each graph that is captured: on a GPU, or else on a tape."""
    if DEVICE.type != "cuda":
        tapes.install(monkeypatch)
    capture, graphs = replay.capture, []

    def listed(*arguments):
        graphs.append(weakref.ref(graph := capture(*arguments)))
        return graph

    monkeypatch.setattr(replay, "capture", listed)
    return graphs


def small(kind="pre-norm"):
    return lively(kind, layers=1, dtype=torch.float32)


def generates(model, source, **changes):
    """The same as a copy does without a graph."""
    options = OPTIONS | changes
    found = model.generate(source, **options)
    assert_close(found, copy.deepcopy(model).generate(source, cuda_graph=False, **options))
    return found


@pytest.fixture(autouse=True)
def whole_cache(monkeypatch):
    """On the CPU the reference stops at the cache's filled part, which a graph can't."""
    monkeypatch.setattr(fastattn.nn.KeyValueCache, "_extent", lambda cache: cache.capacity)


@pytest.mark.parametrize(
    ("kind", "beams"), [("window", 1), ("post-norm", 3), ("bahdanau", 2), ("local-p", 1)]
)
def test_one_graph_serves_other_sentences_and_updated_weights(kind, beams, captures):
    model = small(kind).train()
    first = generates(model, sentences(5, 3), beams=beams)
    before = copy.deepcopy(first)
    generates(model, sentences(2, 5), beams=beams)
    model.load_state_dict(small(kind).state_dict())
    generates(model, sentences(5, 4), beams=beams)
    assert len(captures) == 1
    assert_close(first, before, rtol=0, atol=0)


def test_a_search_that_grew_starts_at_that_capacity_next_time(captures, monkeypatch):
    monkeypatch.setattr(seq2seq, "FIRST_REPLAYED_CAPACITY", 3)
    monkeypatch.setattr(seq2seq.Search, "is_over", lambda _: False)
    model = small()
    for lengths in ((5, 3), (2, 5)):
        generates(model, sentences(*lengths), max_length=6)
    assert len(captures) == 2


def layer(model):
    return model.decoder.layers[0]


CHANGES = {
    "weights": lambda m: m.load_state_dict(small().state_dict(), assign=True),
    "data": lambda m: setattr(m.embedding.weight, "data", m.embedding.weight.flip(0)),
    "layout": lambda m: setattr(w := layer(m).self_attn.out_proj.weight, "data", w.data.t()),
    "dtype": lambda m: [part.double() for part in m.children()],
    "module": lambda m: setattr(m.decoder, "norm", None),
    "eps": lambda m: setattr(layer(m).norm2, "eps", 1.0),
    "activation": lambda m: setattr(layer(m), "activation", F.relu),
    "window": lambda m: setattr(layer(m).self_attn, "window", (1, 0)),
    "config": lambda m: setattr(m, "config", replace(m.config, eos_id=5)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_model_is_captured_again(change, captures):
    model, source = small(), sentences(5, 3)
    model.generate(source, **OPTIONS)
    CHANGES[change](model)
    generates(model, source)
    assert len(captures) == 2 and captures[0]() is None


@pytest.mark.parametrize(
    ("lengths", "options", "setting"),
    [
        ((4, 3), {}, nullcontext),
        ((5, 3), {"length_penalty": 0.0}, nullcontext),
        ((5, 3), {"max_length": 3}, nullcontext),
        ((5, 3), {}, partial(torch.autocast, DEVICE.type, torch.bfloat16)),
        ((5, 3), {}, partial(fastattn.use_backend, "reference")),
        ((5, 3), {}, torch.inference_mode),
        ((5, 3), {}, tf32),
    ],
)
def test_another_shape_option_or_setting_is_captured_again(lengths, options, setting, captures):
    model = small()
    model.generate(sentences(5, 3), **OPTIONS)
    with setting():
        for _ in range(2):
            generates(model, sentences(*lengths), **options)
    assert len(captures) == 2


def test_weights_that_change_between_two_blocks_of_autocast_show(captures):
    model, source = small(), sentences(5, 3)
    for _ in range(2):
        model.load_state_dict(small().state_dict())
        with torch.autocast(DEVICE.type, torch.bfloat16):
            generates(model, source)
    assert len(captures) == 1


def test_a_step_that_runs_a_users_function_is_not_kept():
    model, source, scale = small(), sentences(5, 3), [1.0]
    layer(model).activation = lambda x: x * scale[0]
    generates(model, source)
    scale[0] = -1.0
    generates(model, source)


@pytest.mark.parametrize("how", ["train", "to", "eager", "del"])
def test_the_graph_is_freed_without_the_garbage_collector(how, captures):
    model, source = small(), sentences(5, 3)
    size = len(pickle.dumps(model))
    model.generate(source, **OPTIONS)
    assert len(pickle.dumps(model)) < size + 500 and copy.deepcopy(model) not in kept._kept
    gc.collect()
    gc.disable()
    try:
        assert captures[0]() is not None
        if how == "train":
            model.train()
        elif how == "to":
            model.cpu()
        elif how == "eager":
            model.generate(source, max_length=1, cuda_graph=False)
        else:
            del model
        assert captures[0]() is None
    finally:
        gc.enable()


def test_a_thread_that_finds_the_graph_in_use_captures_its_own(captures, monkeypatch):
    model, is_over, others = small(), seq2seq.Search.is_over, [sentences(2, 5)]
    generates(model, sentences(5, 3))

    def meanwhile(search):
        if others:
            with ThreadPoolExecutor(1) as thread:
                thread.submit(generates, model, others.pop(), max_length=4).result()
        return is_over(search)

    monkeypatch.setattr(seq2seq, "STEPS_BETWEEN_SYNCS", 1)
    monkeypatch.setattr(seq2seq.Search, "is_over", meanwhile)
    generates(model, sentences(5, 4))
    generates(model, sentences(3, 5))
    assert not others and len(captures) == 2
