"""What a layer may ask of the norm kernels: `1 + weight`, a scaled branch, and the sum alone."""

from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from fastattn.functional.layer_norm import seeded_add_norm
from fastattn.kernels import layer_norm as launchers
from fastattn.kernels.common.device import Gpu
from fastattn.plans.plan import Plan, forget
from fastattn.reference.layer_norm import Sequences, formula
from fastattn.testing import count_work
from fastattn.testing.accuracy import assert_accurate
from fastattn.testing.launches import recorded_launches
from fastattn.testing.revealed_masks import add_layer_norm_keep, drop_path_keep
from tests.helpers import DEVICE, LAYOUTS, laid_out, randn

every_norm = pytest.mark.parametrize("norm", ["layer", "rms", None])
SCALED = {"scale": 0.7, "dropout_p": 0.2, "drop_path_p": 0.4}


def operands(*shape, norm="layer", dtype=torch.float32):
    vectors = ("weight", "bias", "layer_scale") if norm else ("layer_scale",)
    inputs = {name: randn(*shape, dtype=dtype) for name in ("x", "residual")}
    return inputs | {name: randn(shape[-1], dtype=dtype) for name in vectors} | {"norm": norm}


def masked_formula(inputs):
    """With the masks that the kernels draw first after `manual_seed(0)`."""
    x, masks = inputs["x"], {}
    if p := inputs.get("dropout_p"):
        masks["keep"] = add_layer_norm_keep(x, p)
    if p := inputs.get("drop_path_p"):
        batch = (inputs.get("sequences") or Sequences.of(x)).batch
        masks["keep_path"] = drop_path_keep(batch, p, x.device)
    return partial(formula, **masks)


def check(inputs, function=seeded_add_norm, **options):
    assert_accurate(function, masked_formula(inputs | options), inputs | options)


@pytest.mark.portable
@every_norm
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_every_option_at_once(kernels, norm, dtype):
    of_norm = {"offset": True, "return_sum": True} if norm else {}
    check(operands(6, 3, 72, norm=norm, dtype=dtype), **SCALED, **of_norm)
    assert kernels[-3:] == ["layer_norm_forward", "layer_norm_backward", "column_sums"]
    assert seeded_add_norm.programs[0].obstacle is None


@pytest.mark.parametrize("option", ["offset", "scale", "layer_scale", "drop_path_p"])
def test_each_option_alone(backend, option):
    inputs = operands(8, 2, 24, norm="rms") | {"residual": None, "bias": None}
    values = SCALED | {"offset": True, "layer_scale": inputs.pop("layer_scale")}
    check(inputs, return_sum=True, **{option: values[option]})


def test_rows_wider_than_a_tile(kernels):
    inputs = operands(2, 8193)
    for name in ("x", "residual"):
        inputs[name].requires_grad_(False)
    check(inputs, offset=True, scale=2.0)
    assert "layer_norm_row_terms" in kernels


def test_programs_that_each_sum_many_tiles(kernels, monkeypatch):
    monkeypatch.setattr(launchers, "gpu", lambda device: Gpu(90, 1))
    forget()
    check(operands(7, 3, 520), **SCALED)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides(kernels, layout):
    inputs = operands(4, 3, 16)
    check({n: t if n == "norm" else laid_out(t, layout) for n, t in inputs.items()}, **SCALED)


def test_the_offset_is_added_in_float32(backend):
    """In bfloat16, 1 + weight would be 1."""
    x, weight = randn(3, 16), torch.full((16,), 2.0**-10, dtype=torch.bfloat16, device=DEVICE)
    normed = seeded_add_norm(x, None, weight, norm="rms", offset=True)
    torch.testing.assert_close(normed, seeded_add_norm(x, None, norm="rms") * (1 + 2.0**-10))


@every_norm
def test_a_float32_layer_scale_widens_the_sum(kernels, norm):
    inputs = operands(5, 24, norm=norm, dtype=torch.bfloat16) | {"layer_scale": randn(24)}
    check(inputs)
    assert seeded_add_norm(**inputs).dtype == torch.float32


@pytest.mark.parametrize("wanted", ["x", "residual", "weight", "layer_scale"])
def test_only_one_gradient(kernels, wanted):
    inputs = operands(4, 3, 16)
    for name in inputs.keys() - {wanted, "norm"}:
        inputs[name].requires_grad_(False)
    check(inputs, **SCALED)


def test_the_sum_alone_carries_layer_scales_gradient(kernels):
    def total(function, **inputs):
        return function(**inputs, return_sum=True)[1]

    assert_accurate(partial(total, seeded_add_norm), partial(total, formula), operands(5, 16))


def test_a_sequence_is_dropped_whole_however_its_rows_lie(backend):
    batch, length = 40, 3

    def factors(shape, sequences):
        torch.manual_seed(0)
        ones = torch.ones(*shape, 2, device=DEVICE)
        return seeded_add_norm(ones, None, norm=None, drop_path_p=0.5, sequences=sequences)

    first = factors((batch, length), None)
    assert torch.equal(first, first[:, :1, :1].expand_as(first))
    assert first.unique().tolist() == [0, 2]
    assert torch.equal(factors((length, batch), Sequences(batch, 1)), first.transpose(0, 1))
    places = torch.randperm(batch * length, device=DEVICE)[:50]
    packed = factors((50,), Sequences(batch, length, places))
    assert torch.equal(packed, first.flatten(0, 1)[places])


def test_gradients_of_packed_tokens(kernels):
    places = torch.tensor([0, 1, 2, 4, 8, 9, 12, 16, 17, 20], device=DEVICE)
    check(operands(10, 16), **SCALED, sequences=Sequences(6, 4, places))


def test_the_share_of_sequences_that_is_dropped_owes_nothing_to_dropout(kernels):
    count = 2048
    kept = drop_path_keep(count, 0.25, DEVICE)
    assert abs(kept.float().mean() - 0.75) < 4 * (0.75 * 0.25 / count) ** 0.5
    elements = add_layer_norm_keep(torch.ones(count, 8, device=DEVICE), 0.25)
    correlations = torch.corrcoef(torch.cat([kept[None], elements.t()]).float())[0, 1:]
    assert correlations.abs().max() < 4 / count**0.5
    assert not drop_path_keep(8, 1.0, DEVICE).any()


@pytest.mark.parametrize("reentrant", [False, True])
def test_stochastic_depth_repeats_under_checkpointing(backend, reentrant):
    def call(x, residual, layer_scale):
        return seeded_add_norm(x, residual, norm=None, layer_scale=layer_scale, **SCALED)

    gradients = []
    for function in (call, partial(checkpoint, call, use_reentrant=reentrant)):
        torch.manual_seed(1)
        leaves = randn(16, 2, 8), randn(16, 2, 8), randn(8)
        function(*leaves).square().sum().backward()
        gradients.append([leaf.grad for leaf in leaves])
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


def test_rates_and_sizes_share_one_program(kernels):
    forget()
    for batch, length, p in ((4, 3, 0.1), (6, 5, 0.3)):
        seeded_add_norm(**operands(batch, length, 16), drop_path_p=p, scale=p)
    assert len(seeded_add_norm.programs) == 1


@pytest.mark.interpreter
@every_norm
@pytest.mark.parametrize("learns", [False, True])
def test_the_options_cost_no_launch_and_only_layer_scale_saves_more(kernels, norm, learns):
    inputs = operands(4, 2, 16, norm=norm)
    inputs |= {n: torch.nn.Parameter(t) for n, t in inputs.items() if n != "norm" and t.dim() == 1}
    inputs["layer_scale"].requires_grad_(learns)
    x, incoming = inputs["x"], torch.ones(4, 2, 16)
    with count_work.count() as cost:
        seeded_add_norm(**inputs, **SCALED, offset=bool(norm)).backward(incoming)
    assert cost.launches.total() == 3 + (learns or bool(norm))  # with the seed, and column sums
    assert cost.saved_bytes == 8 + learns * x.nbytes + bool(norm) * (x.nbytes + 8 * 8)


def test_a_plan_repeats_an_offset_norm_for_the_next_sum(kernels):
    """Under autocast, the first norm's result is written only in half precision."""

    def layers(function, x, weight, matrix, layer_scale):
        normed = function(x, x, weight, norm="layer", offset=True)
        branch = torch.nn.functional.linear(normed, matrix)
        return function(branch, normed, norm=None, layer_scale=layer_scale, scale=0.5)

    def autocast(function, **inputs):
        with torch.autocast(DEVICE.type, torch.bfloat16):
            return function(**inputs)

    plan = Plan(partial(layers, seeded_add_norm), "layers")
    inputs = {"x": randn(9, 16), "weight": randn(16), "layer_scale": randn(16)}
    inputs["matrix"] = randn(16, 16, scale=0.25)
    assert_accurate(partial(autocast, plan), partial(autocast, partial(layers, formula)), inputs)
    assert plan.programs[0].obstacle is None


@pytest.mark.slow
@pytest.mark.parametrize("norm", ["layer", None])
def test_compiled(backend, norm):
    def layer(x, sequences=None, **inputs):
        return seeded_add_norm(x, sequences=Sequences(x.shape[1], 1), **inputs)

    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    options = {"scale": 0.5, "drop_path_p": 0.4}
    check(operands(2, 5, 24, norm=norm), compiled, sequences=Sequences(5, 1), **options)
    with torch.compiler.set_stance("fail_on_recompile"):
        check(operands(4, 7, 24, norm=norm), compiled, sequences=Sequences(7, 1), **options)


@pytest.mark.parametrize("norm", ["rms", None])
def test_opcheck(kernels, norm):
    x, residual, layer_scale = randn(6, 8), randn(6, 8), randn(8)
    seed, places = torch.tensor([7], device=DEVICE), torch.arange(6, device=DEVICE)
    tensors = x, residual, randn(8) if norm else None, None, layer_scale, seed
    options = 0.2, 1e-5, False, bool(norm), True, norm, bool(norm), 0.5, 0.3, 3, 2, places
    torch.library.opcheck(torch.ops.fastattn.add_norm, (*tensors, *options))


@pytest.mark.parametrize(
    ("wrong", "error", "message"),
    [
        ({"norm": None}, ValueError, "weight needs a norm"),
        ({"weight": None, "offset": True}, ValueError, "offset needs a weight"),
        ({"sequences": (2, 3)}, TypeError, "sequences must be a Sequences"),
        ({"sequences": Sequences(0, 3)}, ValueError, "sequences needs a batch"),
        ({"sequences": Sequences(2, 3, torch.arange(5))}, ValueError, r"places .*\(6,\)"),
        ({"sequences": Sequences(2, 3, torch.ones(6))}, TypeError, "places must be int32"),
    ],
)
def test_bad_input(backend, wrong, error, message):
    inputs = {n: t if n == "norm" else t.cpu() for n, t in operands(2, 3, 8).items()}
    with recorded_launches() as launched, pytest.raises(error, match=message):
        seeded_add_norm(**inputs | wrong, drop_path_p=0.1)
    assert not launched
