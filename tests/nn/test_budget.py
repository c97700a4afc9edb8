"""With a token budget a stack packs into static shapes, and its spare rows change nothing."""

import copy
import pickle
from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fastattn
from fastattn.blocks.packing import between, find_packing, pack, unpack, whole
from fastattn.reference import packed_attention
from fastattn.testing import count_work
from tests.helpers import DEVICE, randn
from tests.nn.helpers import WIDTH, build, causal_mask, floats, padding
from tests.nn.test_unpad import MASKS, assert_unpads, packed, sequences, small, translation

on_reference = partial(fastattn.use_backend, "reference")


def with_padding(inputs, source, target):
    masks = dict.fromkeys(("src_key_padding_mask", "memory_key_padding_mask"), padding(source, 5))
    return inputs | masks | {"tgt_key_padding_mask": padding(target, 4)}


def results(model, inputs):
    output = model(**inputs)
    leaves = [inputs["src"], inputs["tgt"], *model.parameters()]
    return output, torch.autograd.grad(output.sin().sum(), leaves)


@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize(
    ("budget", "offsets"),
    [(6, [0, 2, 2, 6, 6, 6]), (12, [0, 2, 2, 6, 11, 12, 12]), (99, [0, 2, 2, 6, 11, 15, 15])],
)
def test_spare_rows_form_sequences_of_their_own(budget, offsets, batch_first):
    mask = padding([2, 0, 4], 5)
    packing = find_packing(mask, None, batch_first, budget=budget)
    real = randn(3, 5, 2, grad=False).masked_fill(mask[..., None], torch.nan)
    x = real if batch_first else real.transpose(0, 1)
    rows = pack(x, packing)
    assert packing.offsets.tolist() == offsets and len(rows) == offsets[-1]
    assert torch.equal(rows[:6], real[~mask]) and rows.isfinite().all()
    assert (pack(x, packing, fill=-100)[6:] == -100).all()
    assert torch.equal(unpack(rows, packing), x.nan_to_num(0.0))
    keys = between(packing, whole(3, 2, batch_first, DEVICE), False).key_offsets
    assert keys.tolist() == [0, 2, 4] + [6] * (len(offsets) - 3)


@pytest.mark.parametrize(
    ("mask", "budget", "causal", "window", "options"),
    [
        ("trailing", 6, False, None, {"norm_first": True}),
        ("holes", 8, True, None, {"batch_first": False}),
        ("left", 99, False, (1, 1), {"norm": False}),
        ("empty row", 9, False, None, {"bias": False}),
    ],
)
def test_an_encoder(backend, mask, budget, causal, window, options):
    ours = small("TransformerEncoder", heads=1, **options)
    ours.layers[0].self_attn.window = window
    src = sequences(5, options.get("batch_first", True))
    inputs = {"src": src, "src_key_padding_mask": floats(MASKS[mask]), "is_causal": causal}
    assert_unpads(ours, inputs, MASKS[mask], [True], token_budget=budget)


@pytest.mark.parametrize(
    ("own", "cross", "aligned"),
    [("empty row", "left", False), ("none", "empty row", True), ("holes", "none", False)],
)
def test_a_decoder(backend, own, cross, aligned):
    """Spare queries meet no spare keys in the first case, and the reverse in the second."""
    inputs = {
        "tgt": sequences(5),
        "memory": sequences(5),
        "tgt_key_padding_mask": MASKS[own],
        "memory_key_padding_mask": MASKS[cross],
        "tgt_is_causal": True,
        "memory_is_causal": aligned,
    }
    assert_unpads(small("TransformerDecoder", heads=1), inputs, MASKS[own], [True], token_budget=8)


def test_nan_in_the_padding_and_norms_without_eps_reach_no_gradient(backend):
    exact, inputs = (
        small("Transformer", heads=1, norm_first=True, layer_norm_eps=0.0),
        translation(),
    )
    budgeted = fastattn.convert(copy.deepcopy(exact), token_budget=8)
    with on_reference():
        expected = results(fastattn.convert(exact, unpad=True), inputs)
    with torch.no_grad():
        for side in ("src", "tgt"):
            inputs[side][inputs[f"{side}_key_padding_mask"]] = torch.nan
    assert_close(results(budgeted, inputs), expected)


@pytest.mark.parametrize("reads", [True, False])
def test_long_sequences_on_the_reference(reads, monkeypatch):
    """At this size it groups them by length, or by rank where it can't read their lengths."""
    monkeypatch.setattr(packed_attention, "has_values", lambda _: reads)
    exact = fastattn.convert(small("Transformer", heads=1, dtype=torch.float64), unpad=True)
    budgeted = fastattn.convert(copy.deepcopy(exact), token_budget=300)
    src, tgt = (randn(4, length, WIDTH, dtype=torch.float64) for length in (128, 120))
    source, target = padding([128, 3, 0, 40], 128), padding([1, 2, 9, 30], 120)
    inputs = translation() | {"src": src, "tgt": tgt, "tgt_key_padding_mask": target}
    inputs |= dict.fromkeys(("src_key_padding_mask", "memory_key_padding_mask"), source)
    with on_reference():
        assert_close(results(budgeted, inputs), results(exact, inputs))


@pytest.mark.slow
def test_one_dynamic_graph_serves_shapes_on_either_side_of_the_budget():
    torch.compiler.reset()
    ours = fastattn.convert(small("TransformerEncoder"), token_budget=11)
    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend="eager")

    def batch(*lengths):
        return randn(len(lengths), max(lengths), WIDTH), None, padding(lengths, max(lengths))

    with on_reference():
        assert_close(compiled(*(first := batch(5, 1, 4))), ours(*first))
        with torch.compiler.set_stance("fail_on_recompile"):
            for other in (batch(3, 2), batch(7, 0, 3, 1)):
                assert_close(compiled(*other), ours(*other))
            if DEVICE.type == "cpu":  # a GPU would be left unusable
                with pytest.raises(RuntimeError, match="more real tokens than token_budget"):
                    compiled(*batch(6, 6))


@pytest.mark.slow
def test_inductor_gives_the_eager_results(kernels):
    torch.compiler.reset()
    ours = fastattn.convert(small("TransformerEncoder"), token_budget=11)
    x, mask = randn(3, 5, WIDTH), padding([5, 1, 4], 5)

    def gradients(model):
        output = model(x, None, mask)
        return output, torch.autograd.grad(output.sin().sum(), [x, *ours.parameters()])

    assert_close(gradients(torch.compile(ours, fullgraph=True)), gradients(ours))


def test_compiled_code_without_its_assertions_gives_nan_and_not_fewer_tokens():
    def unchecked(graph, _):
        for node in graph.graph.find_nodes(op="call_function", target=torch._assert_async):
            graph.graph.erase_node(node)
        graph.recompile()
        return graph.forward

    @torch.compile(fullgraph=True, backend=unchecked)
    def rows(x, mask):
        return pack(x, find_packing(mask, None, True, budget=6))

    assert rows(sequences(5), padding([4, 2], 5)).isfinite().all()
    assert rows(sequences(5), padding([4, 3], 5)).isnan().all()


@pytest.mark.slow
@pytest.mark.interpreter
def test_spare_rows_cost_no_launch_and_no_host_sync(kernels):
    launches = []
    for options in ({"unpad": True}, {"token_budget": 8}):
        ours = build(fastattn.nn, "Transformer", layers=1, heads=1, **options)
        kernels.clear()
        with count_work.count() as cost:
            ours(**translation()).sum().backward()
        launches.append(list(kernels))
    assert cost.host_reads == 0
    assert launches[0] == launches[1]


@pytest.mark.parametrize(
    ("changes", "window", "message"),
    [
        (with_padding({}, [5, 2], [1, 1]), None, "more real tokens than token_budget"),
        (with_padding({}, [1, 1], [4, 3]), None, "more real tokens than token_budget"),
        (
            with_padding({"src_lengths": [5, 2]}, [5, 2], [1, 1]),
            None,
            "7 real tokens, over token_budget=6",
        ),
        ({"memory_key_padding_mask": MASKS["holes"]}, None, "token_budget, the memory's padding"),
        ({"tgt_key_padding_mask": -padding([2, 3], 4).float()}, None, "only 0 and -inf"),
        ({"tgt_key_padding_mask": MASKS["holes"][:, :4]}, (1, 0), "no padding between tokens"),
        (
            {"tgt_key_padding_mask": MASKS["left"][:, :4], "memory_is_causal": True},
            None,
            "all padding on the right",
        ),
    ],
)
def test_a_batch_that_cannot_be_packed_fails_loudly(changes, window, message):
    ours = build(fastattn.nn, "Transformer", layers=1, token_budget=6)
    ours.decoder.layers[0].self_attn.window = window
    with pytest.raises(ValueError, match=message), torch.autograd.set_detect_anomaly(True):
        ours(**translation() | changes)  # anomaly mode makes a GPU's host look as well


def test_an_attention_mask_is_applied_to_the_padded_batch():
    inputs = translation() | {"memory_mask": causal_mask(4, 5)}
    hidden = inputs["tgt_key_padding_mask"]
    with on_reference():
        assert_unpads(small("Transformer"), inputs, hidden, [True, False], token_budget=8)


def test_the_budget_is_set_by_constructors_convert_and_assignment_and_undone_by_revert():
    def budgets(model):
        return [vars(stack).get("token_budget") for stack in (model.encoder, model.decoder)]

    def packs(model):
        with fastattn.explain() as log:
            model(**translation())
        return packed(log)

    built = build(fastattn.nn, "Transformer", layers=1, token_budget=8)
    stock = build(nn, "Transformer", layers=1)
    before = [set(vars(module)) for module in stock.modules()]
    assert budgets(built) == budgets(fastattn.convert(stock, token_budget=8)) == [8, 8]
    assert budgets(pickle.loads(pickle.dumps(stock))) == [8, 8]
    assert packs(built) == packs(stock) == [True, True]
    assert budgets(fastattn.convert(built, token_budget=9)) == [9, 9]
    assert packs(fastattn.convert(built, unpad=False)) == []
    assert budgets(fastattn.convert(built)) == [8, 8]
    assert packs(fastattn.convert(stock)) == []
    stock.decoder.token_budget = 8
    assert packs(stock) == [True]
    assert budgets(fastattn.revert(built)) == [None, None]
    assert [set(vars(module)) for module in fastattn.revert(stock).modules()] == before


def test_convert_gives_no_budget_to_the_encoder_of_a_subclassed_transformer():
    model = type("Own", (nn.Transformer,), {})(8, 2, 1, 1, 8, 0.0, batch_first=True)
    x, mask = torch.randn(2, 3, 8), padding([3, 1], 3).cpu()
    expected = model(x, x, src_key_padding_mask=mask)
    assert_close(fastattn.convert(model, token_budget=4)(x, x, src_key_padding_mask=mask), expected)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"token_budget": 0}, ValueError, "token_budget must be 1 or more"),
        ({"token_budget": 8.0}, TypeError, "token_budget must be an int"),
        ({"token_budget": True}, TypeError, "token_budget must be an int"),
        ({"token_budget": 8, "unpad": False}, ValueError, "token_budget .* unpad=False"),
    ],
)
def test_a_bad_budget_is_named(options, error, message):
    layer = build(nn, "TransformerEncoderLayer")
    for make in (
        partial(fastattn.convert, layer),
        partial(fastattn.nn.TransformerEncoder, layer, 1),
        partial(build, fastattn.nn, "Transformer"),
    ):
        with pytest.raises(error, match=message):
            make(**options)
