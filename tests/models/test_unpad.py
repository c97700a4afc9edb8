"""`unpad=True` changes none of a model's results."""

import pytest
import torch
from torch.testing import assert_close

import fastattn
from fastattn.testing import count_work
from tests.models.tiny import PAD, TRANSFORMERS, build, sentences


def pair(kind, **options):
    padded, unpadded = build(kind, **options), build(kind, unpad=True, **options)
    unpadded.load_state_dict(padded.state_dict())
    return padded, unpadded


def loss_and_gradients(model, *batch, **options):
    loss = model.loss(*batch, **options)
    return loss, torch.autograd.grad(loss.sin().sum(), list(model.parameters()))


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("kind", TRANSFORMERS)
def test_the_loss_and_its_gradients(kind, reduction):
    batch = sentences(6, 2, 4), sentences(3, 5, 1)
    batch[1][1, 2] = PAD  # not scored, but attended to
    models = pair(kind, dtype=torch.float64)
    assert_close(*(loss_and_gradients(model, *batch, reduction=reduction) for model in models))


def test_the_loss_on_the_kernels_given_the_lengths(kernels):
    padded, unpadded = pair("pre-norm", layers=1, nhead=1)
    batch = sentences(5, 2), sentences(2, 4)
    with fastattn.explain() as log:
        results = loss_and_gradients(unpadded, *batch, source_lengths=[5, 2], target_lengths=[2, 4])
    assert [choice.reason for choice in log if choice.op == "unpad"] == [
        "the stack runs packed"
    ] * 2
    with fastattn.use_backend("reference"):
        assert_close(results, loss_and_gradients(padded, *batch))


@pytest.mark.interpreter
def test_no_matmul_sees_padding_and_lengths_avoid_both_host_syncs():
    model = pair("post-norm")[1]
    source, target, costs = sentences(6, 2), sentences(3, 5), []
    wider = [torch.nn.functional.pad(side, (0, 7), value=PAD) for side in (source, target)]
    lengths = {"source_lengths": [6, 2], "target_lengths": [3, 5]}
    for batch, options in (((source, target), lengths), (wider, {})):
        with count_work.count() as cost:
            model.loss(*batch, **options)
        costs.append(cost)
    assert costs[0].matmul_flops == costs[1].matmul_flops
    assert [cost.host_reads for cost in costs] == [0, 2]


@pytest.mark.parametrize("hooked", [False, True])
def test_logits_and_generation(hooked):
    models, source, target = pair("window", dtype=torch.float64), sentences(6, 2), sentences(2, 4)
    if hooked:
        models[1].decoder.register_forward_hook(lambda *_: None)
    assert_close(*(model.logits(source, target) for model in models))
    assert_close(*(model.generate(source, beams=2, max_length=4) for model in models))


def test_it_compiles_whole():
    torch.compiler.reset()
    model, batch = pair("post-norm", layers=1)[1], (sentences(6, 2), sentences(2, 4))
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    assert_close(compiled(*batch, target_lengths=[2, 4]), model(*batch))


def test_bad_options_are_named():
    with pytest.raises(TypeError, match="unpad must be None, True or False"):
        build("window", unpad="yes")
    with pytest.raises(ValueError, match="target_lengths must have the batch's 1 entries"):
        build("luong").loss(sentences(3), sentences(3), target_lengths=[3, 3])
