"""A whole training step of `Seq2SeqRNN` in a CUDA graph."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from fastattn.testing.launches import recorded_launches
from tests.models.replays import assert_fresh_masks_with_their_own_gradients
from tests.models.tiny import PAD, build, sentences

pytestmark = pytest.mark.gpu


def batch(sources, targets):
    """Padded to the one shape that the graph has."""
    pair = sentences(*sources), sentences(*targets)
    return [F.pad(side, (0, 4 - side.shape[1]), value=PAD) for side in pair]


def step(model, source, target, autocast):
    with torch.autocast("cuda", torch.bfloat16, enabled=autocast, cache_enabled=False):
        loss = model(source, target)
    return loss.detach(), torch.autograd.grad(loss, list(model.parameters()))


def captured(model, autocast=False):
    """A function that replays the step on a batch."""
    inputs, graph, stream = batch((4, 2), (3, 4)), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(model, *inputs, autocast)
    torch.cuda.current_stream().wait_stream(stream)
    with recorded_launches() as names, torch.cuda.graph(graph):
        loss, gradients = step(model, *inputs, autocast)
    assert names.count("factors_gather") == 1

    def replay(*sides):
        for static, side in zip(inputs, sides, strict=True):
            static.copy_(side)
        graph.replay()
        return loss.clone(), tuple(gradient.clone() for gradient in gradients)

    return replay


@pytest.mark.parametrize(
    ("kind", "autocast"),
    [("luong", False), ("bahdanau", True), ("local-m", False), ("local-p", False)],
)
def test_a_replay_on_other_lengths_gives_eagers_gradients(kind, autocast):
    model = build(kind, layers=1)
    replay = captured(model, autocast)
    for lengths in (((1, 3), (4, 2)), ((2, 4), (1, 1))):
        sides = batch(*lengths)
        assert_close(replay(*sides), step(model, *sides, autocast))


def test_each_replay_has_fresh_dropout_masks_and_their_gradients():
    model, sides = build("luong", layers=1, dropout=0.5), batch((3, 4), (4, 2))
    replay = captured(model)
    assert_fresh_masks_with_their_own_gradients(model, lambda: replay(*sides))
