"""A search costs what its steps do, however far away `max_length` is."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile
from torch.testing import assert_close

import fastattn
from fastattn.models import seq2seq
from fastattn.models.search import Search
from fastattn.nn import CachedDecoder
from fastattn.testing import count_work
from tests.models.tiny import lively, sentences

SEARCHES = {"greedy": {}, "sampling": {"top_k": 4}, "beam": {"beams": 3, "length_penalty": 5.0}}


def model_of(kind):
    model = lively("post-norm" if kind == "uncached" else kind, layers=1)
    if kind == "uncached":
        model.decoder.register_forward_hook(lambda *_: None)
    return model


@pytest.mark.parametrize("search", SEARCHES)
@pytest.mark.parametrize("kind", ["post-norm", "uncached", "luong"])
def test_max_length_adds_no_work_to_the_steps_taken(kind, search, monkeypatch):
    model, source, costs = model_of(kind), sentences(5, 3), []
    options = SEARCHES[search] | {"need_alignments": kind != "uncached", "cuda_graph": False}
    monkeypatch.setattr(Search, "is_over", lambda search: bool(search.position == 4))
    for max_length in (50, 5000):
        torch.manual_seed(0)
        with fastattn.use_backend("reference"), count_work.count() as cost:
            model.generate(source, max_length=max_length, **options)
        costs.append((cost.matmul_flops, cost.other_bytes, cost.peak_bytes))
    assert costs[0] == costs[1] and all(costs[0])


@pytest.mark.parametrize("search", SEARCHES)
@pytest.mark.parametrize("kind", ["window", "post-norm", "uncached", "local-m"])
def test_growing_changes_no_result(kind, search, monkeypatch):
    model, source, results = model_of(kind), sentences(6, 3, 5, 4), []
    options = SEARCHES[search] | {"need_alignments": kind != "uncached", "cuda_graph": False}
    for capacity in (7, 1):
        monkeypatch.setattr(seq2seq, "FIRST_CAPACITY", capacity)
        torch.manual_seed(0)
        results.append(model.generate(source, max_length=7, **options))
    assert_close(*results)
    assert results[0].tokens.shape[1] > 4


@pytest.mark.parametrize("beams", [1, 3])
def test_a_cached_step_on_the_cpu_reads_only_the_filled_part(beams):
    decoder = nn.TransformerDecoder(nn.TransformerDecoderLayer(16, 2, 32), 1).eval()
    cached, allocated = partial(CachedDecoder, decoder, torch.randn(4, 1, 16), beams=beams), []
    for step in (cached(50), cached(5000)):
        # The profiler, as the cache reads no length under a dispatch mode such as count_work.
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
            step(torch.randn(2, beams, 16))
            step.cache.reorder(torch.zeros(1, beams, dtype=torch.long))
        allocated.append(sum(max(event.self_cpu_memory_usage, 0) for event in profiler.events()))
    assert allocated[0] == allocated[1] > 0
