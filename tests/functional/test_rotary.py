"""`apply_rotary`, and the layers' entry to it."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

import fastattn
from fastattn.functional.rotary import Norms, Rotation, rotated_heads
from fastattn.kernels.common.device import Gpu, targeting
from fastattn.plans.plan import Plan, counting
from fastattn.testing.accuracy import assert_accurate
from tests.helpers import DEVICE, DTYPES, LAYOUTS, far_apart, laid_out, randn
from tests.plans.helpers import assert_plans_agree


def turned(x, cos, sin, interleaved):
    """By a matrix, so that it shares nothing with the reference. The tables broadcast."""
    r = cos.shape[-1]
    pairs = torch.arange(r).view(-1, 2).t() if interleaved else torch.arange(r).view(2, -1)
    turn = torch.zeros(r, r)
    turn[pairs[1], pairs[0]], turn[pairs[0], pairs[1]] = -1.0, 1.0
    start = x[..., :r] * cos + (x[..., :r] @ turn.to(x)) * sin
    return torch.cat([start.to(x.dtype), x[..., r:]], -1)


def normed(x, weight, eps, offset=0.0):
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    unit = wide / (wide.square().mean(-1, keepdim=True) + eps).sqrt()
    return (unit if weight is None else unit * (offset + weight.to(wide))).to(x.dtype)


def formula(query, key, cos, sin, interleaved=False, query_norm=None, key_norm=None, eps=1e-6):
    cos, sin = (table.unsqueeze(-3 if query.dim() == 4 else -2) for table in (cos, sin))
    return tuple(
        turned(x if weight is None else normed(x, weight, eps), cos, sin, interleaved)
        for x, weight in ((query, query_norm), (key, key_norm))
    )


def operands(
    batch=2, heads=3, key_heads=1, length=5, dim=16, r=None, dtype=torch.float32, norms=True,
    tables=(),
):  # fmt: skip
    """Packed if `batch` is None. The tables are random, so their halves differ."""
    query, key = (
        randn(*((length, n) if batch is None else (batch, n, length)), dim, dtype=dtype)
        for n in (heads, key_heads)
    )
    cos, sin = (randn(*tables, length, dim if r is None else r, grad=False) for _ in range(2))
    weights = {"query_norm": randn(dim), "key_norm": randn(dim, dtype=dtype)} if norms else {}
    return {"query": query, "key": key, "cos": cos, "sin": sin} | weights


def check(inputs, function=fastattn.apply_rotary, **options):
    assert_accurate(function, formula, inputs | options)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("dim", "r"), [(16, 16), (40, 12), (7, 6), (2, 2), (16, 0)])
def test_whole_and_partial_heads(backend, dim, r, interleaved):
    check(operands(dim=dim, r=r), interleaved=interleaved)


@pytest.mark.parametrize("dtype", DTYPES)
def test_one_launch_each_way(kernels, dtype):
    check(operands(dtype=dtype, norms=False))
    assert kernels == ["rotary_forward", "rotary_backward"]
    check(operands(dtype=dtype))
    assert kernels[2:] == ["rotary_forward", "rotary_backward", "column_sums"]


@pytest.mark.parametrize(("batch", "tables"), [(2, (1,)), (2, (2,)), (None, ())])
def test_each_shape_of_tables(backend, batch, tables):
    check(operands(batch, tables=tables))


@pytest.mark.parametrize("missing", ["query_norm", "key_norm"])
def test_one_norm_alone(backend, missing):
    check(operands() | {missing: None})


def test_one_weight_for_both_norms(kernels):
    def tied(function):
        return lambda query_norm, **inputs: function(
            **inputs | {"query_norm": query_norm, "key_norm": query_norm}
        )

    assert_accurate(tied(fastattn.apply_rotary), tied(formula), operands())


@pytest.mark.parametrize("layout", LAYOUTS[1:])
def test_any_strides(kernels, layout):
    check({name: laid_out(tensor, layout) for name, tensor in operands(tables=(2,)).items()})


def test_a_table_that_is_only_flagged_as_negated(kernels):
    inputs = operands()
    check(inputs)  # which warms the plan
    check(inputs | {"sin": torch._neg_view(inputs["sin"])})


def test_offsets_past_32_bits(kernels):
    inputs = operands(length=3, dtype=torch.float16)
    check(inputs | {"query": far_apart(inputs["query"], 1), "key": far_apart(inputs["key"], 2)})


@pytest.mark.parametrize("trained", ["query", "key", "query_norm", "key_norm"])
def test_one_gradient_alone(kernels, trained):
    check({name: x.requires_grad_(name == trained) for name, x in operands().items()})


def test_an_unused_result_gives_no_gradient(kernels):
    inputs = operands()
    fastattn.apply_rotary(**inputs)[1].sum().backward()
    assert {name for name, x in inputs.items() if x.grad is not None} == {"key", "key_norm"}


def test_programs_that_take_several_tiles(kernels):
    """With an `eps` of zero, the rows past the last would be 0 / 0."""
    with targeting(Gpu(90, 1)):
        check(operands(length=37, dim=64), eps=0.0)


@pytest.mark.parametrize("size", ["batch", "heads", "key_heads", "length", "dim"])
def test_empty_tensors(backend, size):
    check(operands(**{size: 0}))


def test_nan_stays_in_its_pair(kernels):
    inputs = operands(r=8, norms=False)
    inputs["query"].detach()[0, 0, 0, [1, 9]] = torch.nan
    query, _ = fastattn.apply_rotary(**inputs)
    assert query.isnan().nonzero().tolist() == [[0, 0, 0, feature] for feature in (1, 5, 9)]


def test_autocast_rounds_once_and_launches_no_cast(kernels):
    inputs = operands()
    inputs["key"] = inputs["key"].detach().bfloat16().requires_grad_()
    with torch.autocast(DEVICE.type, torch.bfloat16):
        results = fastattn.apply_rotary(**inputs)
        with fastattn.use_backend("reference"):
            expected = fastattn.apply_rotary(**inputs)
    assert kernels == ["rotary_forward"] and {x.dtype for x in results} == {torch.bfloat16}
    torch.testing.assert_close(results, expected)
    leaves = inputs["query"], inputs["key"]
    ours, theirs = (torch.autograd.grad(each, leaves, expected) for each in (results, expected))
    torch.testing.assert_close(ours, theirs)


def test_tables_get_their_gradient_from_the_reference(monkeypatch):
    monkeypatch.setattr(fastattn.backend, "_why_not_on", lambda device: None)
    inputs = operands()
    inputs["sin"].requires_grad_()
    with fastattn.explain() as log:
        check(inputs)
    assert ("apply_rotary", "reference", "the kernels have no gradient for cos and sin") in log


def test_without_norms_the_heads_are_not_saved(kernels):
    inputs = operands(norms=False)
    query, key = inputs["query"].clone(), inputs["key"].clone()
    results = fastattn.apply_rotary(query, key, inputs["cos"], inputs["sin"])
    query.zero_(), key.zero_()
    ours, theirs = (
        torch.autograd.grad(each, inputs["query"], results) for each in (results, formula(**inputs))
    )
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("stacked", [False, True])
def test_opcheck(kernels, stacked):
    query, key = (randn(2, 3, 4, 8), None) if stacked else (randn(2, 3, 2, 8), randn(2, 3, 1, 8))
    tensors = query, key, randn(8), None, randn(3, 4, grad=False), randn(3, 4, grad=False)
    options = 1, False, True, True, 1e-6, 1.0, False, "float32", stacked
    torch.library.opcheck(torch.ops.fastattn.rotary.default, (*tensors, *options))


# The layers' entry

HEADS = 3, 1, 1
FORMS = {
    "rotation": {"normalises": False},
    "norms and rotation": {},
    "norms alone": {"r": None},
    "neither": {"r": None, "normalises": False},
    "no weights": {"weights": False, "interleaved": True},
    "one plus the weight": {"offset": 1.0, "r": 4},
    "across heads": {"across_heads": True, "r": 4},
    "across interleaved heads": {"across_heads": True, "interleaved": True},
}


def layer_operands(
    leading, dim=12, r=12, normalises=True, weights=True, across_heads=False, dtype=torch.float32,
    heads=HEADS, **options,
):  # fmt: skip
    inputs = {"x": randn(*leading, sum(heads) * dim, dtype=dtype), "heads": heads}
    if r is not None:
        inputs |= {name: randn(leading[-1], r, grad=False) for name in ("cos", "sin")}
    if normalises and weights:
        widths = [dim * (count if across_heads else 1) for count in heads]
        inputs |= {"query_norm": randn(widths[0]), "key_norm": randn(widths[1])}
    return inputs | options | {"normalises": normalises, "across_heads": across_heads}


def projections(x, heads):
    return x.split_with_sizes([n * x.shape[-1] // sum(heads) for n in heads], x.dim() - 1)


def layer_heads(
    x, heads, normalises, across_heads, cos=None, sin=None, interleaved=False, query_norm=None,
    key_norm=None, offset=0.0, stacked=True,
):  # fmt: skip
    return rotated_heads(
        [x] if stacked else projections(x, heads),
        *heads[:2],
        None if cos is None else Rotation(cos, sin, interleaved),
        Norms(query_norm, key_norm, 1e-6, offset, across_heads) if normalises else None,
    )


def layer_formula(
    x, heads, normalises, across_heads, cos=None, sin=None, interleaved=False, query_norm=None,
    key_norm=None, offset=0.0,
):  # fmt: skip
    def split(part, count, weight, is_value):
        if normalises and not is_value:
            rows = part.unflatten(-1, (1 if across_heads else count, -1))
            part = normed(rows, weight, 1e-6, offset).flatten(-2)
        part = part.unflatten(-1, (count, -1))
        if cos is not None and not is_value:
            part = turned(part, cos[:, None], sin[:, None], interleaved)
        return part.transpose(1, -2)

    weights = query_norm, key_norm, None
    return tuple(map(split, projections(x, heads), heads, weights, (False, False, True)))


@pytest.mark.parametrize(("leading", "stacked"), [((2, 3), True), ((5,), True), ((2, 3), False)])
@pytest.mark.parametrize("form", FORMS)
def test_the_layers_entry(backend, form, leading, stacked):
    inputs = layer_operands(leading, **FORMS[form])
    assert_accurate(partial(layer_heads, stacked=stacked), layer_formula, inputs)


@pytest.mark.parametrize("used", range(3))
def test_a_stack_of_which_one_part_is_used(kernels, used):
    def one_of(function):
        return lambda **inputs: function(**inputs)[used]

    assert_accurate(one_of(layer_heads), one_of(layer_formula), layer_operands((2, 3)))


def sublayer(form, tokens=11):
    """A projection with a bias, the entry and attention, as one plan."""
    inputs = layer_operands((2, tokens), dim=16, **{"r": 16} | FORMS[form])
    width = inputs.pop("x").shape[-1]
    leaves = [randn(2, tokens, 8), randn(width, 8, scale=0.3), randn(width)]

    def attend(x, weight, bias, **inputs):
        return fastattn.attention(*layer_heads(F.linear(x, weight, bias), **inputs))

    weights = [inputs[name] for name in ("query_norm", "key_norm") if name in inputs]
    return partial(Plan(attend, "sublayer"), *leaves, **inputs), leaves + weights


@pytest.mark.parametrize("form", ["rotation", "norms and rotation", "across heads"])
def test_a_plan_ends_with_one_stacked_gradient_and_its_column_sums(kernels, form):
    call, leaves = sublayer(form, tokens=40)
    with targeting(Gpu(90, 1)):
        assert_plans_agree(call, leaves)
        kernels.clear()
        with torch.profiler.profile() as profile:
            call().backward(randn(2, 3, 40, 16, grad=False))
    ours = [name for name in kernels if not name.startswith("attention")]
    assert ours == ["rotary_forward", "rotary_backward", "column_sums"]
    assert not {"aten::cat", "aten::sum"} & {event.name for event in profile.events()}


@pytest.mark.parametrize("heads", [(1, 1, 1), (7, 7, 7), (12, 3, 3)])
@pytest.mark.parametrize("stacked", [True, False])
def test_the_projections_biases_get_their_gradients_from_the_same_launch(kernels, heads, stacked):
    """A program takes several tiles, whose rows have to stay the same heads."""
    inputs = layer_operands((61,), dim=40, heads=heads)
    widths = [40 * count for count in heads]
    inputs |= {"x": randn(61, 8), "weight": randn(sum(widths), 8), "bias": randn(sum(widths))}

    def planned(x, weight, bias, cos, sin, query_norm, key_norm, **_):
        sizes = [sum(widths)] if stacked else widths
        parts = zip(weight.split_with_sizes(sizes), bias.split_with_sizes(sizes), strict=True)
        options = Rotation(cos, sin), Norms(query_norm, key_norm, 1e-6)
        return rotated_heads([F.linear(x, *part) for part in parts], *heads[:2], *options)

    def stock(x, weight, bias, **others):
        return layer_formula(F.linear(x, weight, bias), **others)

    with targeting(Gpu(90, 1)):
        assert_accurate(Plan(planned), stock, inputs)
    assert kernels.count("rotary_backward") == kernels.count("column_sums") == 1


@pytest.mark.slow
@pytest.mark.parametrize("form", ["rotation", "across heads"])
def test_one_compiled_graph_serves_a_stack_of_any_length(kernels, form):
    torch.compiler.reset()
    compiled = torch.compile(layer_heads, fullgraph=True, backend="aot_eager")
    for tokens, stance in ((7, "default"), (9, "default"), (11, "fail_on_recompile")):
        with torch.compiler.set_stance(stance):
            assert_accurate(compiled, layer_formula, layer_operands((tokens,), **FORMS[form]))


@pytest.mark.parametrize(("form", "heads"), [("rotation", 5), ("norms and rotation", 5 + 4)])
def test_a_plan_saves_the_value_once_and_the_projection_only_for_norms(kernels, form, heads):
    call, _ = sublayer(form)
    saved = {}

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor
        return tensor

    with counting(), torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        call()
    head = 2 * 11 * 16 * 4
    sizes = [tensor.untyped_storage().nbytes() for tensor in saved.values()]
    assert (
        sum(size for size in sizes if size % head == 0) == (heads + HEADS[0]) * head
    )  # and output


def test_without_gradients_the_value_is_a_view(kernels):
    inputs = layer_operands((2, 3))
    with torch.no_grad():
        value = layer_heads(**inputs)[2]
    assert value.untyped_storage().data_ptr() == inputs["x"].data_ptr()
