"""A model with a token budget gives the padded one's results: eager, compiled and captured."""

import pytest
import torch
from torch.testing import assert_close

import fastattn
from tests.models.replays import assert_fresh_masks_with_their_own_gradients
from tests.models.test_unpad import loss_and_gradients
from tests.models.tiny import PAD, TRANSFORMERS, build, sentences


def pair(kind, **options):
    padded, budgeted = build(kind, **options), build(kind, token_budget=13, **options)
    budgeted.load_state_dict(padded.state_dict())
    return padded, budgeted


def batches():
    """Of one shape. The second's source fills the budget, and the third has a row of padding."""
    lengths = [((6, 2, 4), (3, 5, 1)), ((1, 6, 6), (5, 2, 2)), ((2, 6, 1), (1, 5, 1))]
    found = [[sentences(*side) for side in batch] for batch in lengths]
    found[2][0][2] = found[2][1][2] = PAD
    return found


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("kind", TRANSFORMERS)
def test_the_loss_and_its_gradients(kind, reduction):
    models = pair(kind, dtype=torch.float64)
    for batch in batches():
        batch[1][1, 1] = PAD  # not scored, but attended to
        assert_close(*(loss_and_gradients(model, *batch, reduction=reduction) for model in models))


def test_logits_and_generation():
    models, (source, target) = pair("window", dtype=torch.float64), batches()[0]
    assert_close(*(model.logits(source, target) for model in models))
    assert_close(*(model.generate(source, beams=2, max_length=4) for model in models))


@pytest.mark.slow
def test_the_loss_compiles_whole_to_one_graph_that_sees_no_padding(kernels):
    torch.compiler.reset()
    (padded, budgeted), graphs = pair("window", layers=1, nhead=1), []

    def recording(graph, _):
        graphs.append(graph)
        return graph.forward

    budgeted.compile(fullgraph=True, backend=recording)
    for batch in batches()[1:]:
        with fastattn.use_backend("reference"):
            expected = loss_and_gradients(padded, *batch)
        assert_close(loss_and_gradients(budgeted, *batch), expected)
    (graph,) = graphs
    linears = graph.graph.find_nodes(op="call_function", target=torch.nn.functional.linear)
    assert {node.meta["example_value"].shape[:-1] for node in linears} == {(13,)}


def test_a_batch_over_the_budget_is_refused():
    model = pair("post-norm", layers=1)[1]
    with pytest.raises(ValueError, match="14 real tokens, over token_budget=13"):
        model.loss(sentences(2, 2), sentences(7, 7), source_lengths=[2, 2], target_lengths=[7, 7])
    with pytest.raises(ValueError, match="token_budget must be 1 or more"):
        build("window", token_budget=0)


def step(model, source, target, autocast=True):
    with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
        loss = model(source, target)
    return loss.detach(), torch.autograd.grad(loss, list(model.parameters()))


def captured(model, batch, autocast=True):
    """A function that replays one graph of the step on any batch of this one's shape."""
    static, stream, graph = [t.clone() for t in batch], torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(model, *static, autocast)
    with torch.cuda.graph(graph, stream=stream), fastattn.explain() as log:
        loss, gradients = step(model, *static, autocast)
    assert [c.reason for c in log if c.op == "unpad"] == ["the stack runs packed"] * 2

    def replay(*batch):
        for buffer, side in zip(static, batch, strict=True):
            buffer.copy_(side)
        graph.replay()
        return loss.clone(), tuple(gradient.clone() for gradient in gradients)

    return replay


@pytest.mark.gpu
def test_a_captured_step_gives_eager_gradients_on_batches_of_other_lengths(backend):
    (padded, budgeted), (first, *others) = pair("pre-norm", layers=1, nhead=1), batches()
    replay = captured(budgeted, first)
    for batch in (*others, first):
        results = replay(*batch)
        assert_close(results, step(budgeted, *batch))
        assert_close(results, step(padded, *batch), rtol=0.02, atol=0.01)  # in bfloat16


@pytest.mark.gpu
@pytest.mark.parametrize("dropout", ["dropout", "attention_dropout", "activation_dropout"])
def test_each_replay_draws_fresh_dropout_masks(kernels, dropout):
    model, batch = pair("pre-norm", layers=1, nhead=1, **{dropout: 0.3})[1], batches()[0]
    model.dropout.p = 0.0  # the embeddings', which is torch's own
    replay = captured(model, batch)
    assert len({float(replay(*batch)[0]) for _ in range(3)}) == 3


@pytest.mark.gpu
def test_a_replays_gradients_are_those_of_its_own_masks(kernels):
    rates = dict.fromkeys(("dropout", "attention_dropout", "activation_dropout"), 0.3)
    model, (first, other, _) = pair("pre-norm", layers=1, nhead=1, **rates)[1], batches()
    model.dropout.p = 0.0
    replay = captured(model, first, autocast=False)
    assert_fresh_masks_with_their_own_gradients(model, lambda: replay(*other))


@pytest.mark.gpu
def test_reduce_overhead_records_one_graph_for_all_lengths(backend):
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    padded, budgeted = pair("pre-norm", layers=1, nhead=1)
    compiled = torch.compile(budgeted, fullgraph=True, mode="reduce-overhead")
    for batch in batches() * 2:
        torch.compiler.cudagraph_mark_step_begin()
        loss = compiled(*batch)
        gradients = torch.autograd.grad(loss.sin(), list(budgeted.parameters()))
        assert_close((loss, gradients), loss_and_gradients(padded, *batch), rtol=1e-4, atol=1e-4)
    counters = torch._dynamo.utils.counters
    assert counters["stats"]["unique_graphs"] == 1 and not counters["inductor"]["cudagraph_skips"]
