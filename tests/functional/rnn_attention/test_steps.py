"""A decoder's steps leave factors, from which the memory's gradient is made once.

Each test takes the same actions on the kernels and on the reference, which leaves no factors.
"""

import copy
import gc
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch.autograd import grad
from torch.func import functional_call
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import fastattn
from fastattn.nn import AttentionMemory
from fastattn.ops import slots
from fastattn.testing.accuracy import assert_accurate
from fastattn.testing.launches import recorded_launches
from tests.functional.rnn_attention.formulas import padding_of, spoiled
from tests.functional.rnn_attention.test_layers import (
    ONE_OF_EACH_PATH,
    VARIANTS,
    attention_parameters,
    batch_for,
    build,
    formula_of,
)
from tests.helpers import DEVICE, LAYOUTS, laid_out, randn
from tests.ops.test_training_stack import OperatorCalls


class Decoder:
    """A layer and one padded sentence, with what the tests do to them."""

    def __init__(self, variant):
        torch.manual_seed(0)
        self.layer = build(variant)
        self.queries, self.keys = randn(3, 1, 6), randn(1, 4, self.layer.key_dim)
        self.padding = padding_of([3], 4)
        self.leaves = [self.queries, self.keys, *attention_parameters(self.layer).values()]

    def prepare(self):
        return self.layer.prepare(self.keys, key_padding_mask=self.padding)

    def loss(self, memory, t):
        return self.layer(self.queries[t % 3], memory, step=t)[0].sin().sum()

    def losses(self, memory, count=2):
        return [self.loss(memory, t) for t in range(count)]


def agree(actions, variant="bahdanau", gathers=1):
    """`actions(decoder)` gives the reference's results, with so many launches of the gather."""
    with fastattn.use_backend("reference"):
        expected = actions(Decoder(variant))
    with fastattn.use_backend("triton"), recorded_launches() as names:
        results = actions(Decoder(variant))
    assert_close(results, expected, rtol=1e-4, atol=1e-5)
    assert names and names.count("factors_gather") == gathers


@pytest.mark.parametrize(
    ("variant", "autocast"),
    [(v, None) for v in VARIANTS if "general" not in v]
    + [(v, torch.bfloat16) for v in ONE_OF_EACH_PATH],
)
def test_against_the_formulas(kernels, variant, autocast):
    layer = build(variant)
    query, keys, padding = batch_for(layer, lengths=(2, 5), queries=2)

    def stepwise(query, keys, **_):
        with torch.autocast(DEVICE.type, autocast, enabled=autocast is not None):
            memory = layer.prepare(keys, key_padding_mask=padding)
            steps = [layer(query[:, t], memory, step=t, need_weights=True) for t in range(2)]
        return tuple(torch.stack(parts, 1) for parts in zip(*steps, strict=True))

    def formula(**tensors):
        if autocast and tensors["query"].dtype == torch.float32:
            tensors = {name: tensor.to(autocast) for name, tensor in tensors.items()}
        return formula_of(variant, padding)(**tensors)

    assert_accurate(stepwise, formula, {"query": query, "keys": keys} | attention_parameters(layer))
    assert kernels.count("factors_gather") == 1 and "window_gather" not in kernels


@pytest.mark.parametrize("variant", ["dot global", "concat local-m"])
def test_steps_one_by_one_and_then_twice_together(variant):
    def actions(d):
        losses = d.losses(d.prepare())
        return [grad(loss, d.leaves, retain_graph=True) for loss in (*losses, *[sum(losses)] * 2)]

    agree(actions, variant, gathers=4)


@pytest.mark.parametrize("variant", ["dot global", "bahdanau"])
def test_each_step_gives_the_memory_its_gradient_with_no_graph_retained(variant):
    def actions(d):
        memory = d.prepare()
        return [grad(d.loss(memory, t), memory.keys) for t in range(2)]

    agree(actions, variant, gathers=2)


def test_factors_that_nobody_collects_reach_no_later_pass():
    def actions(d):
        first, second = d.losses(d.prepare())
        return grad(first + second, d.queries, retain_graph=True), grad(second, d.leaves)

    agree(actions)


def test_nor_do_those_of_a_pass_that_raised():
    def actions(d):
        first = d.loss(memory := d.prepare(), 0)
        second = d.layer(query := d.queries[1].clone(), memory)[0].sum()
        query.register_hook(lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            grad(first + second, d.leaves, retain_graph=True)
        return grad(first, d.leaves)

    agree(actions)


def test_a_pass_inside_another():
    def actions(d):
        memory, inner = d.prepare(), []
        first, second, third = d.losses(memory, 3)
        first.register_hook(lambda _: inner.append(grad(third, d.leaves, retain_graph=True)))
        return grad(first + second, d.leaves), inner

    agree(actions, gathers=2)


def test_the_memorys_own_tensors_get_whole_gradients():
    def actions(d):
        memory, seen = d.prepare(), []
        memory.keys.register_hook(seen.append)
        memory.values.retain_grad()
        loss = sum(d.losses(memory)) + memory.keys.square().sum()
        loss.backward(retain_graph=True)
        return seen[0], memory.values.grad.clone(), grad(loss, memory[:2])

    agree(actions, gathers=2)


@pytest.mark.parametrize("trained", ["keys", "values", "queries"])
def test_with_the_rest_frozen(trained):
    def actions(d):
        d.layer.requires_grad_(False)
        tensors = {"keys": d.keys, "values": randn(1, 4, 3), "queries": d.queries}
        for name, tensor in tensors.items():
            tensor.requires_grad_(name == trained)
        memory = d.layer.prepare(d.keys, tensors["values"], d.padding)
        return grad(sum(d.losses(memory)), tensors[trained])

    agree(actions, gathers=trained != "queries")


@pytest.mark.parametrize("variant", ["general global", "concat local-p"])
def test_only_the_weights_or_only_the_context_of_a_step(variant):
    def actions(d):
        memory = d.prepare()
        results = [d.layer(query, memory, need_weights=True) for query in d.queries]
        first, second, third = results[0][0], results[1][1], torch.cat(results[2], 1)
        return grad(sum(part.sin().sum() for part in (first, second, third)), d.leaves)

    agree(actions, variant)


def test_pages_of_slots_and_what_follows_them(monkeypatch):
    monkeypatch.setattr(slots, "FIRST_SLOTS", 1)
    monkeypatch.setattr(slots, "PAGES", (1, 3))

    def actions(d):
        losses = d.losses(d.prepare(), 6)
        return grad(losses[0] + losses[2] + losses[4] + losses[5], d.leaves)

    agree(actions, "concat local-m", gathers=2)


def test_windows_far_apart_in_any_turns_of_the_scan(monkeypatch):
    monkeypatch.setattr("fastattn.kernels.local_attention.factors.SCANNED_STEPS", 2)

    def actions(d):
        keys = randn(1, 35, 6)
        memory = d.layer.prepare(keys)
        return grad(sum(d.loss(memory, t) for t in (99, 0, 16)), keys)

    agree(actions, "dot local-m")


@pytest.mark.parametrize("change", ["in place", "unfrozen", "new data"])
def test_a_memory_that_changes_between_steps(change):
    def actions(d):
        d.keys.requires_grad_(change != "unfrozen")
        values = randn(1, 4, 3)
        memory = d.layer.prepare(d.keys.clone() if change == "in place" else d.keys, values)
        first = grad(d.loss(memory, 0), values, retain_graph=True)
        if change == "in place":
            memory.keys.mul_(2)
        elif change == "unfrozen":
            d.keys.requires_grad_()
        else:
            d.keys.data, values.data = randn(1, 7, 6), randn(1, 7, 3)
            return first, d.loss(memory, 1)
        return first, grad(d.loss(memory, 1), (d.keys, values))

    agree(actions, "dot global", gathers=1 if change == "new data" else 2)


def test_an_edit_after_a_step_is_noticed(kernels):
    d = Decoder("bahdanau")
    loss = d.loss(memory := d.prepare(), 0)
    memory.keys.detach().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    loss = d.loss(d.prepare(), 0)
    d.layer.half()
    with pytest.raises(RuntimeError, match="changed its type or its layout"):
        loss.backward()


def test_a_layer_that_changes_between_steps():
    def actions(d):
        memory, other = d.prepare(), randn(24)
        loss = d.loss(memory, 0)
        context, _ = functional_call(d.layer, {"score_weight": other}, (d.queries[1], memory))
        d.layer.query_proj.register_forward_hook(lambda module, inputs, output: 2 * output)
        return grad(loss + context.sum() + d.loss(memory, 2), [*d.leaves, other])

    agree(actions)


def test_layers_of_two_kinds_share_a_memory():
    def actions(d):
        memory, other = d.prepare(), build("dot global")
        return grad(d.loss(memory, 0) + other(d.queries[1], memory)[0].sum(), d.leaves)

    agree(actions, "dot local-m", gathers=2)


def test_the_mask_and_the_position_may_be_edited_after_a_step():
    def masks(d):
        loss = d.loss(memory := d.prepare(), 0)
        d.padding[0, 0] = True
        return grad(loss + d.loss(memory, 1), d.leaves)

    def positions(d):
        memory, step, loss = d.prepare(), torch.zeros(1, dtype=torch.int32, device=DEVICE), 0
        for query in d.queries[:2]:
            loss = loss + d.layer(query, memory, step=step)[0].sin().sum()
            step += 2
        return grad(loss, d.leaves)

    agree(masks)
    agree(positions, "dot local-m")


def test_steps_with_and_without_a_graph_and_many_queries_at_once():
    def actions(d):
        memory = d.prepare()
        with torch.no_grad():
            first = d.loss(memory, 0)
        loss = d.loss(memory, 1) + d.layer(d.queries.transpose(0, 1), memory)[0].sum()
        with torch.inference_mode():
            last = d.loss(memory, 2)
        return first, last, grad(loss + d.loss(memory, 2), d.leaves)

    agree(actions, "concat local-m")


def test_queries_and_gradients_in_any_layout():
    def actions(d):
        keys = randn(2, 3, 6)
        memory, queries = d.layer.prepare(keys), [laid_out(randn(2, 6), way) for way in LAYOUTS]
        contexts = [d.layer(query, memory)[0] for query in queries]
        incoming = [laid_out(randn(2, 6, grad=False), way) for way in reversed(LAYOUTS)]
        return grad(contexts, [keys, *queries], incoming)

    agree(actions, "dot global")


def test_a_gradient_of_zeros_that_has_no_memory():
    def actions(d):
        memory = d.prepare()
        first, second = (d.layer(query, memory)[0] for query in d.queries[:2])
        return grad(first.sgn().sum() + second.sin().sum(), d.leaves)

    agree(actions)


def test_beams_are_reordered_before_and_between_steps():
    def actions(d):
        keys, padding = randn(2, 4, 10), padding_of([2, 4], 4)
        memory = d.layer.prepare(spoiled(keys, padding) + keys, key_padding_mask=padding)
        loss = 0
        for t, beams in enumerate(([1, 1, 0], [2, 0])):
            memory = memory.reorder(torch.tensor(beams, device=DEVICE))
            loss = loss + d.layer(d.queries[: len(beams), 0], memory, step=t)[0].sin().sum()
        return grad(loss, (keys, d.queries))

    agree(actions, "general local-m", gathers=2)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("whole", [False, True], ids=["a step", "the sequence"])
def test_checkpointing(reentrant, whole):
    def actions(d):
        checkpointed = partial(checkpoint, use_reentrant=reentrant)
        if whole:
            loss = checkpointed(lambda _: sum(d.losses(d.prepare())), d.keys)
        else:  # reentrant passes free the graph of `prepare`, so there it must have none
            memory = d.layer.prepare(d.keys)
            loss = d.loss(memory, 0) + checkpointed(lambda _: d.loss(memory, 1), d.queries)
        loss.backward()
        return [leaf.grad for leaf in d.leaves]

    agree(actions, "bahdanau" if whole else "dot global", gathers=reentrant + (not whole))


def test_autocast_begins_between_steps(kernels):
    d = Decoder("general global")
    memory = d.prepare()
    assert d.layer(d.queries[0], memory)[0].dtype == torch.float32
    with torch.autocast(DEVICE.type, torch.bfloat16):
        assert d.layer(d.queries[0], memory)[0].dtype == torch.bfloat16
        memory = d.prepare()
        assert d.layer(d.queries[0], memory)[0].dtype == torch.bfloat16
    with torch.autocast(DEVICE.type, torch.float16):
        assert d.layer(d.queries[0], memory)[0].dtype == torch.float16


def test_the_backend_and_explain_act_on_the_very_next_step(kernels):
    d = Decoder("bahdanau")
    d.loss(memory := d.prepare(), 0)
    with fastattn.explain() as log:
        d.loss(memory, 0)
        with fastattn.use_backend("reference"):
            d.loss(memory, 0)
    assert [choice[:2] for choice in log] == [
        ("additive_attention", "triton"),
        ("additive_attention", "reference"),
    ]


def test_torch_func_is_noticed_between_steps(kernels):
    d = Decoder("bahdanau")
    d.layer(query := d.queries[0], memory := d.prepare())
    with pytest.raises(ValueError, match=r"torch\.func can't"):
        torch.func.grad(lambda x: (x * d.layer(query, memory)[0]).sum())(d.keys[:, 0])


def test_a_compiled_step_between_eager_ones():
    def actions(d):
        torch.compiler.reset()
        memory = d.prepare()
        compiled = torch.compile(d.layer, fullgraph=True, backend="aot_eager")
        loss = d.loss(memory, 0) + compiled(d.queries[1], memory)[0].sum() + d.loss(memory, 2)
        return grad(loss, d.leaves)

    agree(actions)


def test_steps_and_their_passes_on_several_threads(monkeypatch):
    from fastattn.kernels.common import launching

    def in_turn(*arguments, launch=launching.launch_now, lock=threading.Lock()):  # noqa: B008
        with lock:  # the interpreter runs one kernel at a time
            launch(*arguments)

    monkeypatch.setattr(launching, "launch_now", in_turn)

    def actions(d):
        memory = d.prepare()

        def work(t):
            return grad(d.loss(memory, t) + d.loss(memory, t + 1), d.leaves, retain_graph=True)

        with ThreadPoolExecutor(2) as threads:
            return list(threads.map(work, range(2)))

    agree(actions, gathers=2)


def test_anomaly_detection_finds_nothing_in_a_short_window_or_an_odd_width(kernels):
    layer, keys = build("dot local-m", torch.bfloat16), randn(1, 4, 6, dtype=torch.bfloat16)
    values = randn(1, 4, 3, dtype=torch.bfloat16)
    context, weights = layer(keys[:, 0], layer.prepare(keys, values), step=0, need_weights=True)
    torch.use_deterministic_algorithms(True)  # which fills new memory with NaN
    try:
        with torch.autograd.set_detect_anomaly(True):
            (gradient,) = grad(context.sum(), values)
    finally:
        torch.use_deterministic_algorithms(False)
    assert_close(gradient, weights[:, :, None].expand(1, 4, 3))


def test_a_dispatch_mode_around_backward_sees_operators(kernels):
    d = Decoder("bahdanau")
    loss = sum(d.losses(d.prepare()))
    expected = grad(loss, d.leaves, retain_graph=True)
    with FlopCounterMode(display=False) as counter:
        assert_close(grad(loss, d.leaves, retain_graph=True), expected)
    attention, projections = 2 * 4 * (24 + 10), 2 * 24 * (2 * 6 + 4 * 10)
    assert counter.get_total_flops() == 2 * (2 * attention + projections)
    with OperatorCalls() as mode:
        loss.backward()
    assert len(mode.calls) == 2
    for operator, arguments in mode.calls.items():
        arguments = [a.detach() if isinstance(a, torch.Tensor) else a for a in arguments]
        torch.library.opcheck(operator, arguments, test_utils=("test_schema", "test_faketensor"))


def test_what_the_kernels_lack_is_refused(kernels):
    d = Decoder("bahdanau")
    context, _ = d.layer(d.queries[0], d.prepare())
    for gradient in grad(context.sum(), d.leaves, create_graph=True):
        with pytest.raises(RuntimeError, match="no double backward"):
            gradient.sum().backward(retain_graph=True)
    with pytest.raises(NotImplementedError, match="no batched backward"):
        grad(context, d.keys, torch.ones(2, 1, 10, device=DEVICE), is_grads_batched=True)


def test_a_bad_call_after_a_good_one(kernels):
    d = Decoder("general local-m")
    d.loss(memory := d.prepare(), 0)
    call = partial(d.layer, query=d.queries[0], memory=memory, step=1)
    for changes, error, message in [
        ({"query": None}, TypeError, "query must be a tensor"),
        ({"query": d.queries[0, :, :5]}, ValueError, "query must have shape"),
        ({"query": d.queries[0].half()}, TypeError, "cast them to one dtype"),
        ({"step": -1}, ValueError, "step must be 0 or more"),
        ({"step": None}, ValueError, "local-m needs step"),
        ({"need_weights": "no"}, TypeError, "need_weights must be True or False"),
        ({"key_padding_mask": d.padding}, ValueError, "goes to prepare"),
    ]:
        with pytest.raises(error, match=message):
            call(**changes)


def test_a_used_graph_keeps_no_memory_alive(kernels):
    d = Decoder("bahdanau")
    loss = sum(d.losses(memory := d.prepare()))
    storages = [weakref.ref(tensor.untyped_storage()) for tensor in memory[:2]]
    del memory
    loss.backward()
    gc.collect()  # the interpreter leaves cycles
    assert [storage() is None for storage in storages] == [True, True]


def test_a_memory_in_use_is_still_a_tuple_of_four(kernels):
    d = Decoder("dot global")
    d.loss(memory := d.layer.prepare(d.keys), 0)
    for twin in (pickle.loads(pickle.dumps(memory)), copy.deepcopy(memory), memory._replace()):
        assert type(twin) is AttentionMemory and not vars(twin)
        assert_close(tuple(twin), (d.keys, d.keys, None, None))
