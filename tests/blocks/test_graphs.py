"""`convert(cuda_graph=True)`, against the same model without graphs.

Without a GPU a replay runs the captured Python again, on the same buffers. That shows the buckets,
the copies and the bookkeeping. Only the tests marked `gpu` show a capture.
"""

import copy
import gc
import pickle
import random
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fastattn
from benchmarks import families
from benchmarks.families import ENGLISH, GERMAN
from fastattn.blocks.batch import Batch, Sequences
from fastattn.blocks.graphs import cache, capture
from fastattn.blocks.graphs.buckets import Bucket
from fastattn.blocks.graphs.cache import graphs_of
from fastattn.blocks.graphs.graph import Graph
from fastattn.plans import plan
from fastattn.testing import count_work
from fastattn.testing.launches import recorded_launches
from tests.helpers import DEVICE
from tests.integrations import tiny

REPLAYS = "the stack replays a graph"
# They all round up to 16 tokens, in one bucket.
NEAR = (7, 3, 2), (4, 5, 6, 1), (2, 8, 3), (5, 1, 2)
FAR = (21, 9, 17), (13, 20, 12)


@pytest.fixture(autouse=True)
def replays(monkeypatch, request):
    def record(passes, device, drops):
        for work in passes:
            work()
        return passes, 2**20

    if DEVICE.type != "cuda" and "refuses" not in request.node.name:
        monkeypatch.setattr(capture, "record", record)
        monkeypatch.setattr(capture, "why_not_on", lambda x: None)
        monkeypatch.setattr(capture, "memory_of", lambda device: 2**40)


class Translator(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.embedding = nn.Embedding(40, 16)
        self.body = nn.Transformer(16, 2, 2, 2, 64, dropout, "gelu", batch_first=True)

    def forward(self, source, target):
        output = self.body(
            self.embedding(source), self.embedding(target), src_key_padding_mask=source == 1,
            tgt_key_padding_mask=target == 1, memory_key_padding_mask=source == 1,
            tgt_is_causal=True,
        )  # fmt: skip
        return output[..., 0].square().mean()


def pair(family="bert", unpad=True, layers=2, **options):
    """With graphs, and without."""
    if family == "torch":
        model = Translator(**options).to(DEVICE)
    else:
        model = tiny.build(family, layers=layers, **options)
    twin = copy.deepcopy(model)
    return fastattn.convert(model, unpad=unpad, cuda_graph=True), fastattn.convert(
        twin, unpad=unpad
    )


def loss_of(model, lengths):
    if isinstance(model, Translator):
        generator = torch.Generator().manual_seed(sum(lengths))
        masks = families.real(lengths), families.real([each + 1 for each in lengths[::-1]])
        words = (torch.randint(3, 40, m.shape, generator=generator).where(m, 1) for m in masks)
        return model(*(each.to(DEVICE) for each in words))
    inner = getattr(model, "module", model)
    options = {"use_cache": False} if inner.config.is_encoder_decoder else {}
    return model(**families.batch(inner, lengths, lengths[::-1]), **options).loss


def gradients(model):
    return [each.grad for each in model.parameters()]


def step(model, lengths):
    model.zero_grad()
    (loss := loss_of(model, lengths)).backward()
    return loss.detach(), gradients(model)


def told(choices):
    return [choice.reason for choice in choices if choice.op == "cuda_graph"]


def same(models, run, seed=0):
    """Both give the same. Returns what `explain()` heard of graphs."""
    results = []
    with fastattn.explain() as choices:
        for model in models:
            torch.manual_seed(seed)
            results.append(run(model))
    tiny.assert_close(*results)
    return told(choices)


def steps(models, *batches):
    """What the last one told."""
    return [same(models, lambda model: step(model, each)) for each in batches][-1]  # noqa: B023


@pytest.mark.parametrize("family", ["bert", "t5", "qwen3", "torch"])
def test_changing_lengths_share_a_graph(family):
    models = pair(family)
    stacks = 2 if family in ("t5", "torch") else 1
    assert all("is new" in each for each in steps(models, (7, 3, 2)))
    for lengths in (2, 4, 5), (6, 1, 1, 2), (1, 9, 2):
        assert steps(models, lengths) == [REPLAYS] * stacks
    assert len(graphs_of(models[0])) == stacks


@pytest.mark.parametrize("family", ["bert", "torch"])
def test_a_padded_stack_has_a_graph_for_each_shape(family):
    models = pair(family, unpad=False)
    assert set(steps(models, (7, 3), (2, 7), (7, 5))) == {REPLAYS}
    assert REPLAYS not in steps(models, (6, 3))


def test_single_sentences_share_a_graph_and_outputs_outlive_later_calls():
    models = [model.eval().bert for model in pair()]

    def encode(model):
        inputs = (families.batch(model, [length]) for length in (5, 9, 3, 12))
        return [model(each["input_ids"], each["attention_mask"])[0] for each in inputs]

    for mode in torch.inference_mode, torch.no_grad:
        with mode():
            assert same(models, encode)[1:] == [REPLAYS] * 3


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("second", [NEAR[1], FAR[0]], ids=["one bucket", "distant buckets"])
def test_two_forward_passes_precede_their_backward_passes(second, order):
    def run(model):
        model.zero_grad()
        losses = [loss_of(model, lengths) for lengths in (NEAR[0], second)[::order]]
        for loss in losses[::order]:  # so the gradients accumulate too
            loss.backward()
        return losses, gradients(model)

    models = pair()
    assert [same(models, run) for _ in range(3)][-1] == [REPLAYS] * 2
    assert len(graphs_of(models[0])) == 2


def test_a_retained_graph_keeps_what_it_saved_and_a_dropped_one_lets_go():
    def run(model):
        weights, loss = list(model.bert.encoder.parameters()), loss_of(model, NEAR[0])
        first = torch.autograd.grad(loss, weights, retain_graph=True)
        loss_of(model, NEAR[1])
        return first, step(model, NEAR[2]), torch.autograd.grad(2 * loss, weights), loss

    models = pair()
    steps(models, NEAR[0])
    assert same(models, run) == [REPLAYS] * 3
    assert len(graphs_of(models[0])) == 2


def test_a_nan_stays_in_its_own_step():
    models = pair()
    steps(models, NEAR[0])
    with models[0].bert.embeddings.register_forward_hook(lambda _, __, x: x * torch.nan):
        assert step(models[0], NEAR[1])[0].isnan()
    assert steps(models, NEAR[3]) == [REPLAYS]


@pytest.mark.slow
def test_each_replay_draws_the_masks_of_the_model_without_graphs(kernels):
    models = pair("bart", layers=1, dropout=0.3)
    assert steps(models, *NEAR[:3]) == [REPLAYS] * 2
    with torch.no_grad():
        losses = [float(loss_of(models[0], NEAR[0])) for _ in range(4)]
    assert len(set(losses)) == 4


def test_every_change_shows_on_the_next_call():
    def updated(model):
        torch.optim.SGD(model.parameters(), lr=0.1).step()

    def loaded(model):
        model.load_state_dict({name: 0.9 * each for name, each in model.state_dict().items()})

    def dense(model):
        return model.bert.encoder.layer[1].attention.output.dense

    def moved(model):
        dense(model).weight.data = 2 * dense(model).weight.data

    def transposed(model):
        dense(model).weight.data = dense(model).weight.data.t()

    def replaced(model):
        dense(model).bias = nn.Parameter(1 + dense(model).bias)

    def frozen(model):
        dense(model).requires_grad_(False)

    def hooked_weight(model):
        model.bert.encoder.layer[0].output.dense.weight.register_hook(torch.neg)

    def hooked_module(model):
        dense(model).register_forward_hook(lambda _, __, output: -output)

    models = pair()
    steps(models, *NEAR[:2])
    for change in updated, loaded, hooked_weight, moved, transposed, replaced, frozen:
        for model in models:
            change(model)
        keeps_graph = change in (updated, loaded, hooked_weight)
        assert (steps(models, NEAR[2]) == [REPLAYS]) == keeps_graph
        assert steps(models, NEAR[3]) == [REPLAYS]
    for model in models:
        hooked_module(model)
    (reason,) = steps(models, NEAR[0])
    assert "without a graph" in reason and len(graphs_of(models[0])) == 2


def test_an_adapter_that_is_switched_off_and_on_keeps_its_graphs():
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(0)
        config = peft.LoraConfig(r=16, target_modules=["value"], init_lora_weights=False)
        return peft.get_peft_model(model, config)

    def without(model):
        with torch.no_grad(), model.disable_adapter():
            return loss_of(model, NEAR[0])

    models = [adapted(model) for model in pair(layers=1)]
    heard = [same(models, without) + steps(models, lengths) for lengths in NEAR[:3]]
    assert heard[1:] == [[REPLAYS] * 2] * 2 and len(graphs_of(models[0])) == 2
    for model in models:
        model.merge_adapter()
    with torch.no_grad():
        assert same(models, lambda model: loss_of(model, NEAR[1])) == [REPLAYS]


def test_weights_that_keep_moving_end_the_captures(monkeypatch):
    monkeypatch.setattr(cache, "MOST_GRAPHS", 2)
    models, heard = pair(layers=1), []
    weight = models[0].bert.encoder.layer[0].output.dense.weight
    for _ in range(3):
        weight.data = weight.data.clone()
        heard += steps(models, *NEAR[:2])
    assert heard[:2] == [REPLAYS] * 2 and "has captured 2 times" in heard[2]
    assert not graphs_of(models[0])


def test_a_weight_that_changes_before_backward_raises():
    model, _ = pair()
    step(model, NEAR[0])
    loss = loss_of(model, NEAR[0])
    with torch.no_grad():
        model.bert.encoder.layer[1].output.dense.weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_ddp_gets_its_gradients():
    def doubled(_, bucket):
        (future := torch.futures.Future()).set_result(2 * bucket.buffer())
        return future

    model, twin = pair()
    distributed = torch.distributed
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        wrapped = nn.parallel.DistributedDataParallel(model, init_sync=False)
        wrapped.register_comm_hook(None, doubled)
        for lengths in NEAR:
            found, expected = step(wrapped, lengths)[1], step(twin, lengths)[1]
            tiny.assert_close(found, [2 * each for each in expected])
    finally:
        distributed.destroy_process_group()
    assert len(graphs_of(model)) == 1


def test_the_graphs_are_bounded_and_an_idle_one_gives_way(monkeypatch):
    monkeypatch.setattr(cache, "MOST_GRAPHS", 1)
    monkeypatch.setattr(cache, "IDLE_CALLS", 3)
    models = pair()
    assert "has 1 graphs already" in steps(models, *NEAR[:2], *FAR)[0]
    assert steps(models, FAR[0]) == [REPLAYS] and len(graphs_of(models[0])) == 1


def test_their_memory_is_bounded(monkeypatch):
    monkeypatch.setattr(capture, "memory_of", lambda device: 2**21)
    models = pair()
    assert "more than 25% of the GPU's memory" in steps(models, *NEAR[:3])[0]
    assert not graphs_of(models[0])


def test_an_idle_graph_makes_room_for_one_that_had_none(monkeypatch):
    monkeypatch.setattr(cache, "IDLE_CALLS", 3)
    models = pair(layers=1)
    steps(models, *NEAR[:2])
    held = sum(graph.bytes for each in cache._caches.values() for graph in each)
    room = held + graphs_of(models[0])[0].bytes // 2
    monkeypatch.setattr(capture, "memory_of", lambda device: room / cache.MEMORY_SHARE)
    assert "of the GPU's memory" in steps(models, *FAR)[0]
    assert steps(models, FAR[0]) == [REPLAYS]


def test_a_failed_capture_loses_nothing(monkeypatch, caplog):
    from fastattn.blocks.graphs import graph

    def total(stream):
        if DEVICE.type != "cuda":
            raise RuntimeError("operation not permitted when stream is capturing")
        stream.residual.sum().item()
        return real(stream)

    real, models = graph.total, pair(dropout=0.2 * (DEVICE.type == "cuda"))
    with monkeypatch.context() as patched:
        patched.setattr(graph, "total", total)
        assert "its capture failed" in steps(models, *NEAR[:3])[0]
    assert caplog.text.count("couldn't be captured") == 1
    assert steps(models, *FAR) == [REPLAYS]


def test_a_checkpoint_runs_without_a_graph():
    def run(model):
        model.zero_grad()
        checkpoint(loss_of, model, NEAR[0], use_reentrant=False).backward()
        return gradients(model)

    models = pair()
    steps(models, *NEAR[:2])
    assert all("a checkpoint" in each for each in same(models, run))
    for model in models:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    assert "checkpointed" in steps(models, NEAR[0])[0]


@pytest.mark.parametrize("family", ["bert", "torch"])
def test_a_copy_starts_without_graphs_and_revert_drops_them(family):
    models = pair(family)
    steps(models, NEAR[0], NEAR[0])
    clone = pickle.loads(pickle.dumps(models[0]))
    assert not graphs_of(clone)
    assert set(steps((clone, models[1]), NEAR[0], NEAR[0])) == {REPLAYS}
    assert graphs_of(models[0]) and not graphs_of(fastattn.revert(models[0]))
    assert not steps([fastattn.convert(clone, unpad=True), models[1]], NEAR[0])


@pytest.mark.slow
def test_compiled_code_runs_without_a_graph():
    layer = nn.TransformerEncoderLayer(16, 2, 64, 0.0, "gelu", batch_first=True)
    stock, x = nn.TransformerEncoder(layer, 1).to(DEVICE), torch.randn(2, 7, 16, device=DEVICE)
    model = tiny.converted(stock, cuda_graph=True)
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    for _ in range(2):
        tiny.assert_close(compiled(x), stock(x))
    assert not graphs_of(model)


def test_it_refuses_the_reference_and_bad_input():
    with fastattn.use_backend("reference"):
        assert "don't run on a GPU's kernels" in steps(pair(), *NEAR[:2])[0]
    with pytest.raises(TypeError, match="cuda_graph"):
        fastattn.convert(nn.Linear(2, 2), cuda_graph="yes")


def bucket_of(target, source):
    """A decoder's form, and its rows."""
    x, memory = (torch.empty(sum(each), 1) for each in (target, source))
    queries, keys = (torch.empty(len(each) + 1, dtype=torch.int32) for each in (target, source))
    own = Sequences(queries, queries, max(target), max(target), True)
    cross = Sequences(queries, keys, max(target), max(source), False)
    form = Bucket(x, [Batch(own, cross, memory)]).form
    return form, form[0].shape[0], form[1][0].memory.shape[0]


def test_an_epoch_of_multi30k_needs_few_graphs_and_few_spare_rows():
    draw = random.Random(0)
    sides = [draw.choices(range(len(each)), each, k=29000) for each in (GERMAN, ENGLISH)]
    starts = range(0, 29000, 32)
    forms, *rows = zip(*(bucket_of(*(s[i : i + 32] for s in sides)) for i in starts), strict=True)
    assert len(set(forms)) <= cache.MOST_GRAPHS
    assert all(sum(side) < sum(r) <= 1.12 * sum(side) for r, side in zip(rows, sides, strict=True))


@pytest.mark.gpu
def test_masks_that_pytorch_draws_rule_out_a_graph():
    models = pair("torch", unpad=False, dropout=0.3)
    with fastattn.use_backend("auto"):
        assert all(capture.DRAWS in each for each in steps(models, (7, 3), (2, 7)))


@pytest.mark.gpu
def test_a_graph_keeps_its_workspace_when_torch_frees_those_of_cublas():
    def segments():
        torch.cuda.empty_cache()
        return {s["address"] for s in torch.cuda.memory_snapshot() if s["stream"] != 0}

    torch._C._cuda_clearCublasWorkspaces()
    models = pair(layers=1)
    steps(models, *NEAR[:2])
    before = segments()
    torch._C._cuda_clearCublasWorkspaces()
    assert before and segments() == before
    assert steps(models, NEAR[2]) == [REPLAYS]


@pytest.mark.gpu
def test_no_garbage_is_collected_during_a_capture():
    def work():
        cycle = nn.Module()
        cycle.itself = [cycle]
        weakref.finalize(cycle, lambda: seen.append(torch.cuda.is_current_stream_capturing()))
        del cycle
        return [[] for _ in range(10**5)], x.add_(1)

    seen, x = [], torch.zeros(1, device=DEVICE)
    capture.record([work], x.device, drops=False)
    gc.collect()
    assert seen == [False, False] and gc.isenabled()


@pytest.mark.gpu
def test_compare_judges_the_replays_and_counts_their_memory(monkeypatch):
    def compared():
        return fastattn.compare(model, x, cuda_graph=True)

    layer = nn.TransformerEncoderLayer(16, 2, 64, 0.0, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 1).to(DEVICE), torch.randn(2, 7, 16, device=DEVICE)
    result = compared()
    assert result.agrees and result.ours.peak_bytes > 2**21 > result.stock.peak_bytes
    assert not any("cuda_graph" in each for each in result.advice)
    real = Graph.replay_backward
    monkeypatch.setattr(Graph, "replay_backward", lambda g, dy, sizes: real(g, 1.01 * dy, sizes))
    assert not compared().agrees


@pytest.mark.gpu
def test_a_replayed_step_of_twelve_layers_makes_few_launches():
    def counted(model):
        def run():
            model.zero_grad()
            with torch.autocast("cuda", torch.bfloat16):
                loss = model(**batch).loss
            loss.backward()

        for _ in range(2):
            run()
        cost = count_work.Cost()  # `observe` hooks the saved tensors, which rules out a graph
        with recorded_launches() as kernels, count_work._Operators(cost), plan.counting():
            run()
        return cost.launches.total() + len(kernels)

    models = pair(layers=12, dropout=0.1, task="SequenceClassification")
    batch = families.batch(models[0], NEAR[0])
    assert counted(models[0]) + 2 <= 100 < counted(models[1])  # with the two replays


@pytest.mark.gpu
def test_under_autocast_a_replay_obeys_the_accuracy_rule_after_an_update():
    stock = tiny.build("bert", layers=2, width=32)
    ours = fastattn.convert(copy.deepcopy(stock), unpad=True, cuda_graph=True)
    with fastattn.use_backend("triton"):
        for lengths in FAR:
            tiny.results(ours, families.batch(ours, lengths), torch.bfloat16)
        with torch.no_grad():
            for weight in (*ours.parameters(), *stock.parameters()):
                weight *= 0.75
        choices = tiny.assert_as_stock(ours, stock, families.batch(ours, FAR[0]), torch.bfloat16)
    assert told(choices) == [REPLAYS]
