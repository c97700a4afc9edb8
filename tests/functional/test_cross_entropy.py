import math
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import fastattn
from fastattn.kernels import cross_entropy
from fastattn.plans.plan import forget
from fastattn.testing import count_work, dry_launch, strict_interpreter
from fastattn.testing.accuracy import assert_accurate, measure
from tests.helpers import ARCHITECTURES, DEVICE, DTYPES, LAYOUTS, far_apart, laid_out, randn
from tests.plans.helpers import assert_plans_agree, op_by_op, traces

fused = fastattn.linear_cross_entropy


def formula(x, weight, target, bias=None, class_weight=None, z_loss=0.0, softcap=None, **options):
    logits = F.linear(x, weight, bias)
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    if softcap is not None:
        logits = softcap * torch.tanh(logits / softcap)
    logits, labels = logits.flatten(0, -2), target.flatten().long()
    weights = None if class_weight is None else class_weight.to(logits.dtype)
    loss = F.cross_entropy(logits, labels, weights, **options)
    if z_loss:  # reduced as an unweighted loss is
        squares = logits.logsumexp(1, keepdim=True).square().expand_as(logits)
        options.pop("label_smoothing", None)
        loss = loss + z_loss * F.nll_loss(-squares, labels, **options)
    return loss.view(target.shape) if loss.dim() else loss


def problem(*tokens, vocabulary=37, width=16, **like):
    target = torch.randint(vocabulary, tokens, device=DEVICE)
    target.view(-1)[1::5] = -100
    return {
        "x": randn(*tokens, width, **like),
        "weight": randn(vocabulary, width, scale=0.3, **like),
        "bias": randn(vocabulary, **like),
        "target": target,
    }


def results(inputs, function=fused, **options):
    loss = function(**inputs, **options)
    leaves = [t for t in inputs.values() if getattr(t, "requires_grad", False)]
    return loss, *torch.autograd.grad(loss.sum(), leaves)


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(cross_entropy, "chunk_rows", lambda *_: 8)


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize(
    "reduction", [pytest.param("mean", marks=pytest.mark.portable), "sum", "none"]
)
@pytest.mark.parametrize("dtype", DTYPES)
def test_accuracy(kernels, small_chunks, dtype, reduction, smoothing):
    options = {"reduction": reduction, "label_smoothing": smoothing}
    assert_accurate(fused, formula, problem(3, 7, dtype=dtype) | options)


def class_weights(vocabulary=37):
    """With some zeros, and a mean far from 1."""
    return (5 * randn(vocabulary, grad=False)).relu()


TERMS = {
    "weights": lambda: {"class_weight": class_weights()},
    "smoothed weights": lambda: {"class_weight": class_weights(), "label_smoothing": 0.3},
    "z_loss": lambda: {"z_loss": 0.2},
    "all": lambda: {"class_weight": class_weights().half(), "label_smoothing": 0.3, "z_loss": 0.2},
    "softcap": lambda: {"softcap": 2},
    "all, capped": lambda: TERMS["all"]() | {"softcap": 1.5},
}


@pytest.mark.parametrize("terms", TERMS)
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_class_weights_and_z_loss(backend, small_chunks, reduction, terms):
    assert_accurate(fused, formula, problem(11) | TERMS[terms]() | {"reduction": reduction})


@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_class_weights_across_tiles_with_a_real_word_ignored(kernels, dtype):
    inputs = problem(3, vocabulary=4099, dtype=dtype) | {"target": torch.tensor([4098, 7, 1])}
    inputs["target"], weights = inputs["target"].to(DEVICE), class_weights(2 * 4099)[::2].add_(1)
    terms = {"class_weight": weights, "label_smoothing": 0.5, "z_loss": 0.01, "ignore_index": 7}
    assert_accurate(fused, formula, inputs | terms)


def test_the_z_loss_of_known_logits(backend):
    """Four logits of 1 for each token. Class weights leave the z-loss and its divisor alone."""
    x, weight = (torch.ones(rows, 1, device=DEVICE) for rows in (3, 4))
    target = torch.tensor([0, -100, 3], device=DEVICE)
    loss = fused(x, weight, target, class_weight=class_weights(4) + 2, z_loss=0.5)
    assert float(loss) == pytest.approx(math.log(4) + 0.5 * (1 + math.log(4)) ** 2)


def test_the_softcap_of_known_logits(backend):
    """It comes after the bias, so a word that the bias rules out keeps a logit of -softcap."""
    x, weight = (torch.ones(rows, 1, device=DEVICE) for rows in (1, 2))
    bias = torch.tensor([1.0, -math.inf], device=DEVICE, requires_grad=True)
    loss = fused(x, weight, torch.tensor([1], device=DEVICE), bias, softcap=2.0)
    assert loss.item() == pytest.approx(math.log1p(math.exp(2 * math.tanh(1) + 2)))
    slope = -math.expm1(-loss.item()) / math.cosh(1) ** 2
    assert torch.autograd.grad(loss, bias)[0].tolist() == pytest.approx([slope, 0], rel=1e-5)


def test_a_mean_over_targets_of_weight_zero_is_nan_as_in_torch(backend):
    inputs = problem(4) | {"class_weight": torch.zeros(37, device=DEVICE)}
    assert fused(**inputs).isnan() and formula(**inputs).isnan()


@pytest.mark.skipif(not hasattr(F, "linear_cross_entropy"), reason="torch has it from 2.13")
def test_the_manuals_translation_of_torchs_call():
    x, weight, bias, target = problem(6).values()
    ours = fused(x, weight, target, bias, class_weight=(weights := class_weights()))
    torchs = F.linear_cross_entropy(x, weight, target, linear_bias=bias, weight=weights)
    torch.testing.assert_close(ours, torchs)


@pytest.mark.parametrize(("tokens", "vocabulary"), [(1, 1), (3, 4096), (3, 4097), (130, 17)])
def test_sizes(backend, tokens, vocabulary):
    assert_accurate(fused, formula, problem(tokens, vocabulary=vocabulary) | {"bias": None})


@pytest.mark.parametrize("layout", LAYOUTS[1:])
def test_layouts(kernels, small_chunks, layout):
    assert_accurate(fused, formula, {name: laid_out(t, layout) for name, t in problem(11).items()})


def test_ignored_tokens_when_a_tile_holds_one_row(kernels):
    assert_accurate(fused, formula, problem(3, vocabulary=4097) | {"reduction": "none"})


def test_the_matmuls_find_zeros_in_the_logits_padding(kernels, monkeypatch):
    """On a CPU with AMX, junk there made the gradient of `x` NaN at just these sizes."""
    paddings, linear_into = [], cross_entropy.linear_into

    def over_junk(logits, *operands):
        paddings.append(logits._base.fill_(torch.nan)[:, 50:])
        linear_into(logits, *operands)

    monkeypatch.setattr(cross_entropy, "linear_into", over_junk)
    with op_by_op():
        assert_accurate(fused, formula, problem(18, vocabulary=50, width=32, dtype=torch.bfloat16))
    assert paddings[0].numel() and not paddings[0].any()


def test_offsets_past_32_bits(kernels):
    inputs = problem(3, dtype=torch.float16)
    torch.testing.assert_close(results(inputs | {"x": far_apart(inputs["x"], 0)}), results(inputs))


def test_ignoring_a_real_word_and_int32_targets(backend):
    inputs = problem(20, vocabulary=4)
    inputs["target"] = inputs["target"].clamp(min=0).int()
    assert_accurate(fused, formula, inputs | {"ignore_index": 0, "label_smoothing": 1})


def test_tied_weights(kernels):
    inputs = problem(9)
    words = inputs["target"].clamp(min=0).roll(1)

    def tied(loss):
        return lambda weight: loss(F.embedding(words, weight), weight, inputs["target"])

    assert_accurate(tied(fused), tied(formula), {"weight": inputs["weight"]})


@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize("tokens", [0, 6])
@pytest.mark.parametrize("terms", [dict, TERMS["all"]], ids=["plain", "general"])
def test_every_target_ignored(backend, tokens, dtype, terms):
    inputs = problem(tokens, dtype=dtype) | terms()
    inputs["target"].fill_(-100)
    (mean, *of_mean), (total, *of_total) = (results(inputs, reduction=r) for r in ("mean", "sum"))
    assert mean.isnan() and total == 0
    assert not any(gradient.any() for gradient in of_mean + of_total)


def test_logits_of_minus_infinity_through_the_first_tiles(backend):
    inputs = problem(3, vocabulary=8200)
    inputs["bias"].data[:8192] = -torch.inf
    inputs["target"].fill_(8195)
    assert all(result.isfinite().all() for result in results(inputs))
    assert_accurate(fused, formula, inputs)


def test_the_weight_gradients_error_does_not_grow_with_the_chunks(kernels, monkeypatch):
    inputs, errors = problem(400, dtype=torch.bfloat16), []
    for rows in (400, 2):
        monkeypatch.setattr(cross_entropy, "chunk_rows", lambda *_, rows=rows: rows)
        forget()
        errors.append({v.name: v.error for v in measure(fused, formula, inputs)})
    assert kernels.count("cross_entropy_rows") == 1 + 200
    for name in ("weight gradient", "bias gradient"):
        assert errors[1][name] <= 1.1 * errors[0][name]


def test_float16_gradients_are_scaled_before_they_can_underflow(kernels):
    inputs = problem(64, dtype=torch.float16)
    inputs["bias"].data[0] = -18  # a probability near 1e-10, where float16 ends at 6e-8
    inputs["target"].clamp_(min=1)
    (gradient,) = torch.autograd.grad(fused(**inputs) * 65536, inputs["bias"])
    wide = {name: t.double() if t.requires_grad else t for name, t in inputs.items()}
    (exact,) = torch.autograd.grad(formula(**wide) * 65536, wide["bias"])
    assert abs(gradient[0] / exact[0] - 1) < 0.1


@pytest.mark.interpreter  # on a GPU the assertion would end the process
@pytest.mark.parametrize("word", [37, -1, 2**32])
def test_a_target_out_of_range_fails_loudly(backend, word, monkeypatch):
    inputs = problem(4)
    inputs["target"][2] = word
    with pytest.raises(ValueError, match=f"target must be from 0 to 36, .* got {word}"):
        fused(**inputs)
    monkeypatch.setattr("fastattn.checks.values.host_values", lambda _: None)  # as on a GPU
    with pytest.raises((RuntimeError, IndexError), match=r"from 0 to 36|out of bounds"):
        fused(**inputs)


@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_autocast(backend, dtype):
    with torch.autocast(DEVICE.type, dtype):
        assert {result.dtype for result in results(problem(5))} == {torch.float32}


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_backward_twice_changes_nothing(kernels, reduction):
    inputs = problem(9)
    loss = fused(**inputs, reduction=reduction)
    leaves, incoming = list(inputs.values())[:3], torch.full_like(loss, 3.0)
    before = [t.detach().clone() for t in (*leaves, incoming)]
    first = torch.autograd.grad(loss, leaves, incoming, retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(loss, leaves, incoming), first, rtol=0, atol=0)
    torch.testing.assert_close([*leaves, incoming], before, rtol=0, atol=0)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("terms", [dict, TERMS["all"]], ids=["plain", "general"])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_a_plan_serves_other_lengths_and_targets(kernels, small_chunks, reduction, terms, autocast):
    """One for each number of chunks, whether or not the last is full or a single token."""
    for tokens in (11, 13, 16, 9, 8, 3, 1, 17, 12):
        inputs = problem(tokens) | terms() | {"reduction": reduction}
        inputs.get("class_weight", torch.zeros(1)).add_(1)  # or a mean may be 0 over 0
        assert_plans_agree(partial(fused, **inputs), list(inputs.values())[:3], autocast)


def test_lengths_share_a_plan(kernels):
    inputs = problem(40)
    with traces() as programs:
        for tokens in (40, 7, 23):
            part = {name: inputs[name][:tokens] for name in ("x", "target")}
            torch.testing.assert_close(results(inputs | part), results(inputs | part, formula))
    assert len(programs) == 2 and all(program.run for program in programs)  # forward and backward


@pytest.mark.interpreter
def test_a_warm_call_checks_its_targets_before_any_launch(kernels):
    inputs = problem(4)
    fused(**inputs)
    inputs["target"][2], launched = 37, len(kernels)
    with pytest.raises(ValueError, match=r"target must be from 0 to 36, .* got 37"):
        fused(**inputs)
    assert len(kernels) == launched


def test_a_mean_over_more_tokens_than_a_tile(kernels):
    inputs = problem(cross_entropy.TILE + 9, vocabulary=5, width=2)
    wide = {name: t.double() if t.requires_grad else t for name, t in inputs.items()}
    torch.testing.assert_close(results(inputs), results(wide, formula), check_dtype=False)


def test_double_backward_is_refused(kernels):
    inputs = problem(3)
    (gradient,) = torch.autograd.grad(fused(**inputs), inputs["x"], create_graph=True)
    with pytest.raises(RuntimeError, match="no double backward"):
        gradient.sum().backward()


@pytest.mark.interpreter
@pytest.mark.parametrize(
    ("wanted", "reduction", "matmuls"),
    [
        (["x", "weight"], "mean", 3),
        (["x", "weight"], "none", 4),
        (["x"], "sum", 2),
        (["bias"], "sum", 1),
    ],
)
def test_matmuls_are_spent_only_on_wanted_gradients(kernels, wanted, reduction, matmuls):
    inputs = problem(8, grad=False)
    for name in wanted:
        inputs[name].requires_grad_()
    with count_work.count() as cost:
        results(inputs, reduction=reduction)
    # The 37 words are padded, since cuBLAS is slow at an odd extent.
    assert (cost.matmul_flops, cost.host_reads) == (matmuls * 2 * 8 * 64 * 16, 0)
    assert_accurate(fused, formula, inputs | {"reduction": reduction})


def peak_share(vocabulary, dtype):
    """Peak bytes of a training pass on 25,000 tokens, over those of one tensor of its logits."""
    x, weight = (
        torch.empty(rows, 512, dtype=dtype, requires_grad=True) for rows in (25_000, vocabulary)
    )
    target = torch.zeros(25_000, dtype=torch.int64)

    def skip(*_, **__):
        """The matmuls and the kernel write into buffers, so they allocate nothing anyway."""

    with (
        mock.patch.object(cross_entropy, "launch", skip),
        mock.patch.multiple(torch, mm=skip, addmm=skip),
        fastattn.use_backend("triton"),
        count_work.count() as cost,
    ):
        fused(x, weight, target).backward()
    return cost.peak_bytes / (25_000 * vocabulary * dtype.itemsize)


@pytest.mark.interpreter
@pytest.mark.parametrize(
    ("vocabulary", "dtype"), [*((8000, dtype) for dtype in DTYPES), (37_000, torch.float32)]
)
def test_peak_memory(vocabulary, dtype):
    assert peak_share(vocabulary, dtype) < 0.35


@pytest.mark.interpreter
def test_under_autocast_the_peak_is_two_weights(kernels):
    """The float32 sums, and the weight and its gradient in half precision."""
    x, weight, bias, target = problem(2, vocabulary=20_000, width=256).values()
    with strict_interpreter.skipping(), count_work.count() as cost:
        with torch.autocast("cpu", torch.bfloat16):
            loss = fused(x, weight, target, bias)
        loss.backward()
    assert cost.peak_bytes < 2.1 * weight.nbytes


@pytest.mark.parametrize(("reduction", "early"), [("mean", True), ("none", False)])
def test_opcheck(kernels, reduction, early):
    arguments = (*problem(5).values(), 0.1, -100, reduction, [early] * 3)
    torch.library.opcheck(torch.ops.fastattn.linear_cross_entropy.default, arguments)


def test_opcheck_of_the_general_operator(kernels):
    arguments = (*problem(5).values(), class_weights(), 0.2, 0.1, -100, "mean", [True] * 3)
    torch.library.opcheck(torch.ops.fastattn.general_linear_cross_entropy.default, arguments)


def test_opcheck_of_the_capped_operator(kernels):
    arguments = (*problem(5).values(), None, 0.0, 2.0, 0.1, -100, "mean", [True] * 3)
    torch.library.opcheck(torch.ops.fastattn.capped_linear_cross_entropy.default, arguments)


@pytest.mark.parametrize(
    "terms", [dict, TERMS["all"], TERMS["softcap"]], ids=["plain", "general", "capped"]
)
def test_one_compiled_graph_serves_every_length(kernels, terms):
    torch.compiler.reset()
    compiled = torch.compile(fused, backend="aot_eager", fullgraph=True, dynamic=True)
    for length, stance in ((5, "default"), (9, "fail_on_recompile")):
        inputs = problem(2, length) | terms()
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(results(inputs, compiled), results(inputs), rtol=0, atol=0)


def dry_steps(lengths, vocabulary):
    weight = torch.empty(vocabulary, 1, dtype=torch.bfloat16, requires_grad=True)
    for tokens in lengths:
        x, target = weight.new_empty(tokens, 1), torch.zeros(tokens, dtype=torch.int64)
        fused(x, weight, target, label_smoothing=0.1)


@pytest.mark.dry
@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_the_kernel_fits_and_loads_vectors_at_an_odd_vocabulary(arch):
    kernels = {each.name: each for each in dry_launch.compiled(arch, dry_steps, [3], 50_257)}
    rows = kernels["cross_entropy_rows"]
    assert rows.count("LDG.E.128") and not rows.count("LDG.E.U16")
    assert not any(each.stack for each in kernels.values())


@pytest.mark.dry
def test_lengths_share_their_kernels():
    names = [k.name for k in dry_launch.compiled(90, dry_steps, [*range(1, 201), 70_000], 16)]
    assert names.count("cross_entropy_rows") == names.count("cross_entropy_total") == 1


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"target": [0] * 4}, TypeError, "target must be a tensor"),
        ({"target": randn(4)}, TypeError, "target must be int32 or int64"),
        ({"x": randn(5, 16)}, ValueError, r"target must have shape x.shape\[:-1\] = \(5,\)"),
        ({"weight": randn(16, 37)}, ValueError, r"weight must have shape \(vocabulary, width\)"),
        ({"weight": randn(0, 16)}, ValueError, "and a row"),
        ({"bias": randn(16)}, ValueError, r"bias must have shape \(vocabulary,\)"),
        ({"bias": randn(37).half()}, TypeError, "bias is torch.float16 but x is"),
        ({"bias": torch.empty(37, device="meta")}, ValueError, "bias is on meta"),
        ({"label_smoothing": 2}, ValueError, "label_smoothing must be between 0 and 1"),
        ({"ignore_index": None}, TypeError, "ignore_index must be an int"),
        ({"class_weight": randn(37)}, ValueError, "class_weight gets no gradient"),
        ({"class_weight": class_weights(16)}, ValueError, r"class_weight must have shape \(vocab"),
        ({"z_loss": -1e-4}, ValueError, "z_loss must be 0 or more"),
        ({"softcap": 0}, ValueError, "softcap must be positive"),
        ({"reduction": "max"}, ValueError, "reduction must be 'mean', 'sum' or 'none'"),
    ],
)
def test_bad_input(change, error, message):
    with pytest.raises(error, match=message):
        fused(**(problem(4) | change))
