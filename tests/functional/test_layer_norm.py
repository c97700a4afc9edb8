"""The values and gradients of `add_layer_norm`, and the work that it does for them."""

from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fastattn
from fastattn.functional.layer_norm import add_layer_norm
from fastattn.kernels import layer_norm as launchers
from fastattn.kernels.common.device import Gpu
from fastattn.reference.layer_norm import formula
from fastattn.testing import count_work, strict_interpreter
from fastattn.testing.accuracy import assert_accurate
from fastattn.testing.launches import recorded_launches
from fastattn.testing.revealed_masks import add_layer_norm_keep
from tests.helpers import DEVICE, DTYPES, LAYOUTS, far_apart, laid_out, randn

NAMES = ["x", "residual", "weight", "bias"]


def operands(*shape, dtype=torch.float32):
    shapes = (shape, shape, shape[-1:], shape[-1:])
    return {name: randn(*size, dtype=dtype) for name, size in zip(NAMES, shapes, strict=True)}


def check(inputs, function=add_layer_norm, **options):
    p = options.get("dropout_p", 0.0)
    keep = add_layer_norm_keep(inputs["x"], p) if p else None
    assert_accurate(function, partial(formula, keep=keep), inputs | options)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("dropout_p", [0.0, 0.3])
@pytest.mark.parametrize("return_sum", [False, True])
def test_base_width(kernels, dtype, dropout_p, return_sum):
    check(operands(2, 5, 512, dtype=dtype), dropout_p=dropout_p, return_sum=return_sum)


@pytest.mark.portable
@pytest.mark.parametrize("shape", [(7,), (1, 1), (33, 63), (2, 1, 3, 513), (3, 8192), (2, 8193)])
def test_sizes(kernels, shape):
    check(operands(*shape, dtype=torch.bfloat16), dropout_p=0.2, return_sum=True, eps=0.1)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_widest_rows(kernels, dtype):
    check(operands(2, 32768, dtype=dtype), dropout_p=0.1)


def test_wider_rows_take_the_reference():
    x = randn(1, 32769)
    with fastattn.use_backend("triton"), pytest.raises(ValueError, match="widths up to 32768"):
        add_layer_norm(x, None)
    assert_accurate(add_layer_norm, formula, {"x": x, "residual": None})


def test_programs_that_each_sum_many_tiles(kernels, monkeypatch):
    monkeypatch.setattr(launchers, "gpu", lambda device: Gpu(90, 1))
    check(operands(45, 300, dtype=torch.bfloat16), dropout_p=0.1)


def test_more_partial_sums_than_one_tile_holds(kernels):
    check(operands(66, 4096, dtype=torch.bfloat16))


def test_a_large_mean_does_not_swamp_the_variance(kernels):
    inputs = operands(4, 100)
    inputs["residual"] = (inputs["residual"].detach() + 1000).requires_grad_()
    check(inputs)


def test_float16_rows_whose_squares_overflow(kernels):
    check(operands(4, 100, dtype=torch.float16) | {"x": randn(4, 100, dtype=torch.half, scale=1e3)})


@pytest.mark.parametrize("absent", [["residual"], ["weight"], ["bias"], NAMES[1:]])
@pytest.mark.parametrize("dropout_p", [0.0, 0.3])
def test_absent_operands(backend, absent, dropout_p):
    inputs = operands(5, 40, dtype=torch.float16) | dict.fromkeys(absent)
    check(inputs, dropout_p=dropout_p, return_sum=True)


@pytest.mark.parametrize(
    ("x", "residual", "parameters"),
    [
        (torch.float16, torch.float32, torch.float32),
        (torch.bfloat16, torch.float32, torch.float32),
        (torch.bfloat16, torch.bfloat16, torch.float32),
        (torch.bfloat16, torch.float32, torch.bfloat16),
        (torch.float32, torch.float16, torch.float32),
        (torch.float16, torch.bfloat16, torch.float32),
    ],
)
def test_mixed_dtypes(backend, x, residual, parameters):
    inputs = operands(5, 40, dtype=parameters)
    inputs |= {"x": randn(5, 40, dtype=x), "residual": randn(5, 40, dtype=residual)}
    check(inputs, return_sum=True)
    check(inputs, dropout_p=0.5, return_sum=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("float32_residual", [False, True])
def test_autocast_gives_torchs_dtypes(backend, dtype, float32_residual):
    x, residual, weight, bias = operands(5, 40).values()
    x, residual = x.to(dtype), residual if float32_residual else residual.to(dtype)
    with torch.autocast(DEVICE.type, dtype):
        normed, total = add_layer_norm(x, residual, weight, bias, return_sum=True)
        expected = torch.nn.functional.layer_norm(residual + x, (40,), weight, bias)
    torch.testing.assert_close((normed, total), (expected, residual + x))
    normed.sum().backward()
    assert weight.grad.dtype == bias.grad.dtype == torch.float32


def test_a_float32_result_of_a_half_sum_as_under_cuda_autocast(kernels, monkeypatch):
    monkeypatch.setattr("fastattn.reference.layer_norm.autocast_widens", lambda x: True)

    def widened(x, residual, weight, bias):
        return formula((residual + x).to(weight.dtype), None, weight, bias)

    inputs = operands(5, 40, dtype=torch.bfloat16) | {"weight": randn(40), "bias": randn(40)}
    assert_accurate(add_layer_norm, widened, inputs)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(5, 24), (2, 3, 24)])
def test_any_strides(backend, layout, shape):
    inputs = {name: laid_out(tensor, layout) for name, tensor in operands(*shape).items()}
    check(inputs, dropout_p=0.2 if backend == "triton" else 0.0, return_sum=True)


@pytest.mark.parametrize("layout", [*LAYOUTS, "sum"])
def test_any_strides_of_the_incoming_gradients(kernels, layout):
    inputs = operands(5, 24)
    outputs = add_layer_norm(**inputs, dropout_p=0.2, return_sum=True)
    incoming = [laid_out(randn(5, 24, grad=False), layout) for _ in outputs]
    if layout == "sum":
        incoming = [torch.ones((), device=DEVICE).expand(5, 24)] * 2
    gradients = partial(torch.autograd.grad, outputs, list(inputs.values()), retain_graph=True)
    torch.testing.assert_close(gradients(incoming), gradients([t.contiguous() for t in incoming]))


@pytest.mark.parametrize("axis", [0, 1])
def test_offsets_past_32_bits(kernels, axis):
    inputs = operands(3, 3, dtype=torch.float16) | {"residual": None}
    check(inputs | {"x": far_apart(inputs["x"], axis)})


@pytest.mark.parametrize("shape", [(0, 8), (2, 0, 8), (3, 0)])
def test_empty_inputs(backend, shape):
    inputs = operands(*shape)
    normed, total = add_layer_norm(**inputs, dropout_p=0.1, return_sum=True)
    assert normed.shape == total.shape == shape
    normed.sum().backward()
    for tensor in inputs.values():
        assert torch.equal(tensor.grad, torch.zeros_like(tensor))


@pytest.mark.parametrize("wanted", [*NAMES, "x weight", "residual bias", ""])
@pytest.mark.parametrize("width", [40, 8200])
def test_only_some_gradients(kernels, wanted, width):
    inputs = operands(3, width)
    for name, tensor in inputs.items():
        tensor.requires_grad_(name in wanted.split())
    check(inputs, dropout_p=0.2, return_sum=True)
    assert ("column_sums" in kernels) == ("weight" in wanted or "bias" in wanted)
    to_inputs = "x" in wanted or "residual" in wanted
    assert ("layer_norm_row_terms" in kernels) == (to_inputs and width > 8192)


def test_a_gradient_through_the_sum_alone(kernels):
    inputs = operands(5, 40)
    keep = add_layer_norm_keep(inputs["x"], 0.5)
    torch.manual_seed(0)
    add_layer_norm(**inputs, dropout_p=0.5, return_sum=True)[1].sum().backward()
    assert torch.equal(inputs["x"].grad, 2.0 * keep)
    assert torch.equal(inputs["residual"].grad, torch.ones_like(inputs["x"]))
    assert inputs["weight"].grad is None and inputs["bias"].grad is None


def test_backward_twice_gives_the_same_bits_and_writes_to_nothing(backend):
    inputs = operands(9, 40)
    outputs = add_layer_norm(**inputs, dropout_p=0.2, return_sum=True)
    incoming = [torch.randn_like(output) for output in outputs]
    watched = [*inputs.values(), *outputs, *incoming]
    before = [tensor.clone() for tensor in watched]
    gradients = partial(torch.autograd.grad, outputs, list(inputs.values()), retain_graph=True)
    torch.testing.assert_close(gradients(incoming), gradients(incoming), rtol=0, atol=0)
    torch.testing.assert_close(watched, before, rtol=0, atol=0)


def test_the_result_may_be_edited_in_place(backend):
    def edited(**inputs):
        return add_layer_norm(**inputs).mul_(2)

    assert_accurate(edited, lambda **inputs: 2 * formula(**inputs), operands(2, 3, 8))


def test_double_backward_is_refused_by_the_kernels_and_right_on_the_reference(kernels):
    inputs = operands(3, 8)
    (gradient,) = torch.autograd.grad(
        add_layer_norm(**inputs).sum(), inputs["x"], create_graph=True
    )
    with pytest.raises(RuntimeError, match="no double backward"):
        gradient.square().sum().backward()
    with fastattn.use_backend("reference"):
        wide = operands(3, 8, dtype=torch.float64)
        assert torch.autograd.gradgradcheck(add_layer_norm, list(wide.values()))


def test_dropout_keeps_its_share_independently(backend):
    ones = torch.ones(64, 512, device=DEVICE)
    first, second = (add_layer_norm(ones, None, dropout_p=0.25, return_sum=True)[1] for _ in "12")
    torch.testing.assert_close(first.max().item(), 1 / 0.75)
    first, second = (first != 0).float(), (second != 0).float()
    assert first.mean().item() == pytest.approx(0.75, abs=0.012)
    shifted = [first.roll(step, axis) for axis in (0, 1) for step in (1, 2, 4, 8, 32)]
    for other in (second, *shifted):
        assert (first * other).mean().item() == pytest.approx(0.75**2, abs=0.02)


def test_dropping_everything_leaves_the_residual(backend):
    inputs = operands(5, 40)
    normed, total = add_layer_norm(**inputs, dropout_p=1, return_sum=True)
    assert torch.equal(total, inputs["residual"])
    normed.square().sum().backward()
    assert not inputs["x"].grad.any()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_draws_the_same_mask(backend, reentrant):
    def checkpointed(dropout_p, **tensors):
        function = partial(add_layer_norm, dropout_p=dropout_p)
        return checkpoint(function, *tensors.values(), use_reentrant=reentrant)

    gradients = []
    for function in (add_layer_norm, checkpointed):
        torch.manual_seed(1)
        inputs = operands(5, 40)
        function(**inputs, dropout_p=0.5).square().sum().backward()
        gradients.append([tensor.grad for tensor in inputs.values()])
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


@pytest.mark.gpu
def test_a_replayed_graph_draws_a_fresh_mask(kernels):
    ones = torch.ones(8, 512, device=DEVICE)
    step = partial(add_layer_norm, ones, None, dropout_p=0.5)
    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        normed = step()
    graph.replay()
    first = normed.clone()
    graph.replay()
    assert not torch.equal(first, normed)


@pytest.mark.parametrize("plain", [False, True])
def test_opcheck(kernels, plain):
    x, *others = operands(2, 3, 8).values()
    others = [None] * 4 if plain else [*others, torch.tensor([7], device=DEVICE)]
    options = (0.0 if plain else 0.2, 1e-5, False, True, True)
    torch.library.opcheck(torch.ops.fastattn.add_layer_norm, (x, *others, *options))


@pytest.mark.parametrize("return_sum", [False, True])
def test_compiled(backend, return_sum):
    torch.compiler.reset()
    compiled = torch.compile(add_layer_norm, fullgraph=True, dynamic=True, backend="aot_eager")
    check(operands(2, 3, 24), compiled, dropout_p=0.2, return_sum=return_sum)
    with torch.compiler.set_stance("fail_on_recompile"):
        check(operands(4, 7, 24), compiled, dropout_p=0.2, return_sum=return_sum)


@pytest.mark.interpreter
def test_the_work_of_a_training_pass(kernels):
    x, residual, *parameters = operands(16, 512, dtype=torch.float16).values()
    weight, bias = map(torch.nn.Parameter, parameters)
    incoming = torch.randn_like(x)
    with count_work.count() as cost:
        add_layer_norm(x, residual, weight, bias, dropout_p=0.1).backward(incoming)
    assert cost.launches.total() == 4
    assert cost.saved_bytes == x.nbytes + 16 * 8 + 8  # the sum, the statistics and the seed
    assert cost.host_reads == 0


@pytest.mark.interpreter
def test_nothing_is_stored_that_nobody_wants(kernels):
    inputs = operands(4, 512)
    strict_interpreter.work.clear()
    with torch.no_grad():
        add_layer_norm(**inputs)
    assert strict_interpreter.total("bytes_stored") == inputs["x"].nbytes

    inputs = {name: tensor.requires_grad_(name == "x") for name, tensor in inputs.items()}
    normed = add_layer_norm(**inputs)
    strict_interpreter.work.clear()
    normed.sum().backward()
    assert strict_interpreter.total("bytes_stored") == inputs["x"].nbytes


@pytest.mark.parametrize(
    ("wrong", "error", "message"),
    [
        ({"x": [1.0]}, TypeError, "x must be a tensor, got list"),
        ({"x": torch.ones(())}, ValueError, "x must have shape"),
        ({"x": torch.ones(3, 8).int()}, TypeError, "x must have a floating-point dtype"),
        ({"residual": torch.ones(3, 8).int()}, TypeError, "residual must have a floating-point"),
        ({"residual": torch.ones(1, 8)}, ValueError, r"residual must have shape .*\(3, 8\)"),
        ({"residual": torch.ones(3, 8, device="meta")}, ValueError, "residual is on meta"),
        ({"weight": torch.ones(7)}, ValueError, r"weight must have shape .*got \(7,\)"),
        ({"bias": torch.ones(1, 8)}, ValueError, "bias must have shape"),
        ({"bias": torch.ones(8).half()}, TypeError, "bias is torch.float16 but weight is"),
        ({"weight": torch.ones(8).double(), "bias": None}, TypeError, "weight is torch.float64"),
        ({"dropout_p": 1.5}, ValueError, "dropout_p must be between 0 and 1"),
        ({"dropout_p": float("nan")}, ValueError, "dropout_p must be between 0 and 1"),
        ({"eps": -1.0}, ValueError, "eps must be 0 or more"),
        ({"eps": None}, TypeError, "eps must be a number"),
    ],
)
def test_bad_input(backend, wrong, error, message):
    inputs = {name: tensor.cpu() for name, tensor in operands(3, 8).items()}
    with recorded_launches() as launched, pytest.raises(error, match=message):
        add_layer_norm(**inputs | wrong)
    assert not launched


@pytest.mark.portable
@pytest.mark.parametrize("width", [3, 768, 1024])
def test_a_constant_row_gives_the_bias_however_small_eps_is(kernels, width):
    """A mean that is one rounding off would be magnified a millionfold."""
    x = (randn(16, 1, grad=False, scale=100.0).expand(16, width)).contiguous()
    weight, bias = randn(width), randn(width)
    normed = add_layer_norm(x, None, weight, bias, eps=1e-12)
    torch.testing.assert_close(normed, bias.expand_as(x))
    assert not torch.autograd.grad(normed.sum(), weight)[0].any()
