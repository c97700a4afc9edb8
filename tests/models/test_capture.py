"""A capture, good or failed, leaves torch's generator and allocator as usable as they were."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close

import fastattn
from fastattn.models.search import Search
from tests.models.tiny import lively, sentences

pytestmark = pytest.mark.gpu


def draw():
    return torch.randn(4, device="cuda")


def generate_while(intrusion, monkeypatch):
    """Call `intrusion` inside `generate`'s capture. Returns whether it then ran without a graph."""
    model, source = lively("post-norm", layers=1, dtype=torch.float32), sentences(4, 2)
    expected, step = model.generate(source, max_length=4, cuda_graph=False), Search.step

    def intruded_step(search):
        step(search)
        if torch.cuda.is_current_stream_capturing():
            intrusion(search)

    monkeypatch.setattr(Search, "step", intruded_step)
    with fastattn.explain() as log:
        assert_close(model.generate(source, max_length=4), expected)
    return any(choice.op == "generate" for choice in log)


def test_a_failed_capture_spoils_neither_random_draws_nor_the_allocator(monkeypatch):
    torch.cuda.manual_seed(1)
    expected = draw()
    torch.cuda.manual_seed(1)
    assert generate_while(lambda search: search.position.item(), monkeypatch)
    assert torch.equal(draw(), expected)
    torch.empty(1 << 26, dtype=torch.uint8, device="cuda")
    reserved = torch.cuda.memory_reserved()
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= reserved - (1 << 26)


def test_another_thread_draws_during_a_capture(monkeypatch):
    torch.cuda.manual_seed(1)
    _, second, drawn = draw(), draw(), []
    torch.cuda.manual_seed(1)
    with ThreadPoolExecutor(1) as thread:
        assert not generate_while(lambda _: drawn.append(thread.submit(draw).result()), monkeypatch)
    assert drawn[0].isfinite().all()
    assert torch.equal(draw(), second), "the other thread's draw advanced the generator"


def test_a_draw_just_before_a_capture_begins_is_not_repeated(monkeypatch):
    begin, drawn = torch.cuda.CUDAGraph.capture_begin, []

    def late_begin(*arguments, **keywords):
        drawn.append(draw())
        begin(*arguments, **keywords)

    monkeypatch.setattr(torch.cuda.CUDAGraph, "capture_begin", late_begin)
    assert not generate_while(lambda _: None, monkeypatch)
    assert not torch.equal(drawn[0], draw())


def test_an_interrupted_capture_ends(monkeypatch):
    captures = itertools.count()

    def interrupt_the_first(_):
        if next(captures) == 0:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        generate_while(interrupt_the_first, monkeypatch)
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    assert draw().isfinite().all()
    assert not generate_while(lambda _: None, monkeypatch)
