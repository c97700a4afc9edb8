"""`add_rms_norm`, where it differs from `add_layer_norm`, whose kernels it shares."""

from functools import partial

import pytest
import torch
from torch import nn

import fastattn
from fastattn import add_rms_norm
from fastattn.reference.layer_norm import rms_formula
from fastattn.testing import count_work
from fastattn.testing.accuracy import assert_accurate
from fastattn.testing.revealed_masks import add_layer_norm_keep
from tests.helpers import DEVICE, DTYPES, far_apart, randn
from tests.nn.helpers import WIDTH, assert_matches, twins

NAMES = ["x", "residual", "weight"]
pytestmark = pytest.mark.filterwarnings("ignore:Mismatch dtype")  # torch's own RMSNorm warns


def operands(*shape, dtype=torch.float32):
    """The rows have a mean, which LayerNorm would subtract."""
    residual = (randn(*shape, dtype=dtype, grad=False) + 1).requires_grad_()
    weight = randn(shape[-1], dtype=dtype)
    return {"x": randn(*shape, dtype=dtype), "residual": residual, "weight": weight}


def check(inputs, function=add_rms_norm, **options):
    p = options.get("dropout_p", 0.0)
    keep = add_layer_norm_keep(inputs["x"], p) if p else None
    assert_accurate(function, partial(rms_formula, keep=keep), inputs | options)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("return_sum", [False, True])
def test_base_width(kernels, dtype, return_sum):
    check(operands(2, 3, 512, dtype=dtype), dropout_p=0.3, return_sum=return_sum)


@pytest.mark.portable
@pytest.mark.parametrize("shape", [(7,), (1, 1), (33, 63), (2, 8193)])
def test_sizes(kernels, shape):
    check(operands(*shape, dtype=torch.bfloat16), dropout_p=0.2, return_sum=True, eps=0.1)
    assert ("layer_norm_row_terms" in kernels) == (shape[-1] > 8192)


@pytest.mark.parametrize("shape", [(0, 8), (3, 0)])
def test_empty_inputs(backend, shape):
    check(operands(*shape), return_sum=True)


@pytest.mark.parametrize("absent", [["residual"], ["weight"], NAMES[1:]])
def test_absent_operands(backend, absent):
    check(operands(5, 40, dtype=torch.float16) | dict.fromkeys(absent), return_sum=True)


@pytest.mark.parametrize("wanted", [*NAMES, ""])
def test_only_some_gradients(kernels, wanted):
    inputs = {name: t.requires_grad_(name == wanted) for name, t in operands(3, 40).items()}
    check(inputs, dropout_p=0.2, return_sum=True)


def test_float16_rows_whose_squares_overflow(kernels):
    check(operands(4, 100, dtype=torch.float16) | {"x": randn(4, 100, dtype=torch.half, scale=1e3)})


def test_offsets_past_32_bits(kernels):
    inputs = operands(3, 3, dtype=torch.float16) | {"residual": None}
    check(inputs | {"x": far_apart(inputs["x"], 0)})


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(
    ("x", "residual", "weight"),
    [
        (torch.bfloat16, torch.bfloat16, torch.bfloat16),
        (torch.bfloat16, torch.bfloat16, torch.float32),
        (torch.bfloat16, torch.float32, torch.float32),
        (torch.float32, torch.float32, torch.float16),
    ],
)
def test_mixed_dtypes_give_what_torch_gives(backend, x, residual, weight, autocast):
    def stock(x, residual, weight):
        return nn.functional.rms_norm(residual + x, (40,), weight, 1e-6)

    def run(function, **inputs):
        with torch.autocast(DEVICE.type, torch.bfloat16, autocast):
            return function(**inputs)

    inputs = {"x": randn(5, 40, dtype=x), "residual": randn(5, 40, dtype=residual)}
    inputs["weight"] = randn(40, dtype=weight)
    assert_accurate(partial(run, add_rms_norm), partial(run, stock), inputs)


def test_a_float32_result_where_autocast_gives_torch_one(backend, monkeypatch):
    monkeypatch.setattr("fastattn.reference.layer_norm._RMS_AUTOCAST_DEVICES", (DEVICE.type,))

    def ours(**inputs):
        with torch.autocast(DEVICE.type, torch.bfloat16):
            return add_rms_norm(**inputs)

    def widened(x, residual, weight):
        return rms_formula((residual + x).to(weight.dtype), None, weight)

    assert_accurate(ours, widened, operands(5, 40, dtype=torch.bfloat16) | {"weight": randn(40)})


@pytest.mark.parametrize("dtype", DTYPES)
def test_no_eps_means_what_it_does_to_torch(backend, dtype):
    x = randn(3, 40, dtype=dtype, scale=3e-4)  # so that the mean square is about float32's eps
    torch.testing.assert_close(add_rms_norm(x, None, eps=None), nn.functional.rms_norm(x, (40,)))


def test_a_float64_weight_takes_the_reference():
    inputs = operands(3, 8) | {"weight": randn(8, dtype=torch.float64)}
    with fastattn.use_backend("triton"), pytest.raises(ValueError, match="float64 weight"):
        add_rms_norm(**inputs)
    assert add_rms_norm(**inputs).dtype == torch.float32


def test_opcheck(kernels):
    seed = torch.tensor([7], device=DEVICE)
    arguments = (*operands(2, 3, 8).values(), None, seed, 0.2, 1e-6, False, True, True)
    torch.library.opcheck(torch.ops.fastattn.add_rms_norm, arguments)


@pytest.mark.interpreter
def test_the_work_of_a_training_pass(kernels):
    x, residual, weight = operands(16, 512, dtype=torch.float16).values()
    weight, incoming = nn.Parameter(weight), torch.randn_like(x)
    with count_work.count() as cost:
        add_rms_norm(x, residual, weight, dropout_p=0.1).backward(incoming)
    assert cost.launches.total() == 4
    assert cost.saved_bytes == x.nbytes + 16 * 8 + 8  # the sum, the statistics and the seed


@pytest.mark.parametrize("norm_first", [False, True])
def test_a_layer_with_rms_norms_runs_as_one_plan(kernels, norm_first):
    ours, stock = twins("TransformerEncoderLayer", heads=1, norm_first=norm_first)
    for layer in (ours, stock):
        layer.norm1 = nn.RMSNorm(WIDTH, 1e-5, device=DEVICE)
        layer.norm2 = nn.RMSNorm(WIDTH, elementwise_affine=False)
    nn.init.normal_(stock.norm1.weight)
    x = randn(1, 4, WIDTH)
    assert_matches(ours, stock, {"src": x})
    with fastattn.explain() as log:
        output = ours(x)
    node = output.grad_fn
    assert [choice.backend for choice in log if choice.op == "add_rms_norm"] == ["triton"] * 2
    if norm_first:  # the last sum has no norm to wait for
        node = node.next_functions[0][0]
    assert node.name() == "_NodeBackward" and node.passes.name == "layer"
