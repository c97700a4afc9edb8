"""The values and gradients of `gated_feed_forward`, and the work that it does for them."""

from functools import partial

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import fastattn
from fastattn import gated_feed_forward
from fastattn.blocks.batch import Batch
from fastattn.blocks.block import Block, FeedForward, Linear, Norm, Sublayer
from fastattn.blocks.layer import described, run_layer
from fastattn.blocks.stream import Stream, total
from fastattn.functional.feed_forward import _gated, seeded_feed_forward
from fastattn.kernels.common import matmul
from fastattn.kernels.common.device import Gpu
from fastattn.plans.plan import Plan
from fastattn.reference.feed_forward import ACTIVATIONS
from fastattn.reference.feed_forward import gated_feed_forward as formula
from fastattn.testing import count_work
from fastattn.testing.accuracy import assert_accurate
from fastattn.testing.launches import recorded_launches
from fastattn.testing.operations.feed_forward import PACKED, packed_feed_forward
from fastattn.testing.revealed_masks import feed_forward_keep
from tests.functional.test_feed_forward import Matmuls
from tests.helpers import DEVICE, DTYPES, LAYOUTS, far_apart, laid_out, randn

NAMES = ["x", "w_gate", "w_up", "w_down"]
fused_or_not = pytest.mark.parametrize("width", [16, 18], ids=["fused", "cublas"])


def operands(rows=(5,), width=32, hidden=48, out=16, dtype=torch.float32):
    return {
        "x": randn(*rows, width, dtype=dtype),
        "w_gate": randn(hidden, width, dtype=dtype, scale=max(width, 1) ** -0.5),
        "w_up": randn(hidden, width, dtype=dtype, scale=max(width, 1) ** -0.5),
        "w_down": randn(out, hidden, dtype=dtype, scale=max(hidden, 1) ** -0.5),
    }


def with_biases(inputs):
    weights = {name: inputs[f"w_{name}"] for name in ("gate", "up", "down")}
    return inputs | {f"b_{name}": randn(len(w), dtype=w.dtype) for name, w in weights.items()}


def packed_operands(rows=(5,), width=32, hidden=48, out=16, dtype=torch.float32):
    return {
        "x": randn(*rows, width, dtype=dtype),
        "w1": randn(2 * hidden, width, dtype=dtype, scale=max(width, 1) ** -0.5),
        "b1": randn(2 * hidden, dtype=dtype),
        "w2": randn(out, hidden, dtype=dtype, scale=max(hidden, 1) ** -0.5),
        "b2": randn(out, dtype=dtype),
    }


def check_packed(inputs, function=packed_feed_forward, **options):
    p = options.get("dropout_p")
    keep = (
        feed_forward_keep(inputs["x"], inputs["w2"].shape[1], "silu", p, gated=True) if p else None
    )
    assert_accurate(function, partial(PACKED.formula, keep=keep), inputs | options)


def check(inputs, function=gated_feed_forward, **options):
    p = options.get("dropout_p")
    keep = (
        feed_forward_keep(inputs["x"], len(inputs["w_gate"]), "silu", p, gated=True) if p else None
    )
    assert_accurate(function, partial(formula, keep=keep), inputs | options)


@pytest.fixture
def large_tiles(monkeypatch):
    """With one SM to fill, any shape takes the tiles of a large batch."""
    real = matmul.gpu
    monkeypatch.setattr(matmul, "gpu", lambda device: Gpu(real(device).family, 1))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_and_dtypes(kernels, dtype, activation):
    check(operands((2, 9), 48, 48, 48, dtype), activation=activation, dropout_p=0.3)
    assert _gated.programs[0].obstacle is None


@pytest.mark.portable
@pytest.mark.parametrize("transposed", ["", "w_gate w_up w_down", "w_up"])
def test_programs_take_several_large_tiles(kernels, large_tiles, transposed):
    inputs = operands((129,), 80, 80, 48, torch.float16)
    inputs |= {name: laid_out(inputs[name], "transposed") for name in transposed.split()}
    check(inputs, dropout_p=0.1)


@pytest.mark.parametrize("sizes", [((), 16, 16, 16), ((1,), 1, 1, 1), ((3, 1, 11), 80, 65, 131)])
def test_sizes(kernels, sizes):
    check(operands(*sizes, torch.float16), dropout_p=0.2)


@pytest.mark.parametrize(
    "empty", [{"rows": (0,)}, {"rows": (2, 0)}, {"width": 0}, {"hidden": 0}, {"out": 0}]
)
def test_empty_inputs(backend, empty):
    check(operands(**empty))
    check(with_biases(operands(**empty)))
    check_packed(packed_operands(**empty))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides(kernels, layout):
    check({name: laid_out(tensor, layout) for name, tensor in operands((2, 3)).items()})


def test_weights_that_are_halves_of_one(kernels):
    def split(function, x, w_gate, w_up, w_down):
        return function(x, *torch.cat([w_gate, w_up], 1).chunk(2, 1), w_down)

    assert_accurate(partial(split, gated_feed_forward), partial(split, formula), operands())


@pytest.mark.parametrize(("name", "axis"), [("x", 0), ("w_gate", 0), ("w_up", 0), ("w_down", 1)])
def test_offsets_past_32_bits(kernels, name, axis):
    inputs = operands((3,), 16, 3, 16, torch.float16)
    check(inputs | {name: far_apart(inputs[name], axis)})


@fused_or_not
@pytest.mark.parametrize("wanted", [*NAMES, "w_up w_down", ""])
def test_only_some_gradients(kernels, wanted, width):
    inputs = operands(width=width, out=width)
    inputs = {name: t.requires_grad_(name in wanted.split()) for name, t in inputs.items()}
    check(inputs, dropout_p=0.2)


@fused_or_not
@pytest.mark.parametrize("wanted", ["b_gate", "b_up", "b_down", "b_gate b_up b_down x"])
def test_biases(kernels, wanted, width):
    inputs = with_biases(operands(width=width, out=width))
    inputs = {name: t.requires_grad_(name in wanted.split()) for name, t in inputs.items()}
    check(inputs, dropout_p=0.2)


@pytest.mark.portable
@pytest.mark.parametrize("packed", ["gate_up", "up_gate"])
@pytest.mark.parametrize("width", [80, 18], ids=["fused", "cublas"])
def test_a_packed_weight(kernels, large_tiles, packed, width):
    inputs = packed_operands((129,), width, 80, width, torch.float16)
    check_packed(inputs, packed=packed, dropout_p=0.1)
    assert seeded_feed_forward.programs[0].obstacle is None


@pytest.mark.parametrize("packed", ["gate_up", "up_gate"])
def test_the_order_of_the_halves(backend, packed):
    x, w_gate, w_up, w_down = operands().values()
    both = torch.cat([w_gate, w_up] if packed == "gate_up" else [w_up, w_gate])
    found = packed_feed_forward(x, both, None, w_down, None, packed=packed)
    torch.testing.assert_close(found, gated_feed_forward(x, w_gate, w_up, w_down))


@pytest.mark.parametrize("wanted", ["x", "w1", "b1", "w2"])
def test_one_gradient_of_a_packed_call(kernels, wanted):
    check_packed({name: t.requires_grad_(name == wanted) for name, t in packed_operands().items()})


@pytest.mark.interpreter
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("packed", [None, "up_gate"])
def test_packed_and_transposed_weights_are_not_copied(kernels, packed, autocast):
    """As a layer calls it: in a plan, on parameters that lie as (in, out)."""
    x, w1, b1, w2, b2 = packed_operands((2, 8), 32, 48, 32).values()
    if packed is None:
        w1, b1 = w1[:48], b1[:48]
    stored = [torch.nn.Parameter(t.detach().t().contiguous()) for t in (w1, b1, w2, b2)]

    def layer(x, w1, b1, w2, b2):
        return seeded_feed_forward(x, w1.t(), b1, w2.t(), b2, "silu", 0.0, None, packed=packed)

    incoming = torch.ones_like(x, dtype=torch.bfloat16 if autocast else None)
    with count_work.count() as cost:
        with torch.autocast(DEVICE.type, torch.bfloat16, autocast):
            output = Plan(layer, "layer")(x, *stored)
        output.backward(incoming)
    ours = {f"triton:{name}": 1 for name in ("feed_forward_forward", "feed_forward_backward")}
    casts = {"triton:copies": 2} if autocast else {}
    assert cost.launches == ours | casts | {"triton:column_sums": 1, "addmm": 1, "mm": 3}
    with fastattn.use_backend("reference"):
        expected = torch.autograd.grad(layer(x, *stored).sum(), stored)
    for parameter, gradient in zip(stored, expected, strict=True):
        assert parameter.grad.is_contiguous()
        assert (parameter.grad - gradient).norm() < (0.02 if autocast else 1e-5) * gradient.norm()


@pytest.mark.parametrize("wanted", [*NAMES, "b_up"])
def test_flops_are_those_of_the_formula(kernels, wanted):
    inputs = {name: t.requires_grad_(name == wanted) for name, t in with_biases(operands()).items()}
    counts = []
    for function in (gated_feed_forward, formula):
        with FlopCounterMode(display=False) as counter:
            function(**inputs).sum().backward()
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1]


@pytest.mark.interpreter
def test_the_work_of_a_training_pass(kernels):
    x, *weights = operands((2, 8), 64, 128, 64, torch.float16).values()
    weights, incoming = list(map(torch.nn.Parameter, weights)), torch.randn_like(x)
    with count_work.count() as cost:
        gated_feed_forward(x, *weights, dropout_p=0.1).backward(incoming)
    assert cost.launches.total() == 9
    assert cost.saved_bytes == x.nbytes + 2 * 16 * 128 * 2 + 8  # x, gate, up and the seed
    assert cost.host_reads == 0


@pytest.mark.parametrize("activation", ["relu", "silu"])
def test_nan_is_not_hidden(kernels, activation):
    inputs = operands(dtype=torch.float16)
    inputs["x"].data[2, 3] = torch.nan
    spoiled = gated_feed_forward(**inputs, activation=activation).isnan().any(1)
    assert spoiled.tolist() == [False, False, True, False, False]


def test_autocast(backend):
    def autocast(function, **inputs):
        with torch.autocast(DEVICE.type, torch.bfloat16):
            return function(**inputs)

    assert_accurate(partial(autocast, gated_feed_forward), partial(autocast, formula), operands())


def test_nothing_overwrites_a_result_of_torchs(kernels):
    with Matmuls() as mode:
        gated_feed_forward(**operands(width=18, out=18)).sum().backward()
    assert mode.results and all(map(torch.equal, mode.results, mode.copies))


@fused_or_not
def test_backward_twice_gives_the_same_bits(kernels, width):
    inputs = operands(width=width, out=width)
    output = gated_feed_forward(**inputs, dropout_p=0.2).mul_(2)  # it may be edited in place
    gradients = partial(torch.autograd.grad, output, list(inputs.values()), retain_graph=True)
    incoming = torch.randn_like(output)
    torch.testing.assert_close(gradients(incoming), gradients(incoming), rtol=0, atol=0)


def test_dropping_everything_leaves_zeros(backend):
    inputs = operands()
    output = gated_feed_forward(**inputs, dropout_p=1)
    output.sum().backward()
    assert not output.any() and not any(tensor.grad.any() for tensor in inputs.values())


def test_opcheck(kernels):
    seed = torch.tensor([7], device=DEVICE)
    arguments = (*operands((2, 3)).values(), seed, 0.2, "silu", True, True)
    torch.library.opcheck(torch.ops.fastattn.gated_feed_forward, arguments)


def test_opcheck_on_packed_and_transposed_weights(kernels):
    x, w1, b1, w2, b2 = packed_operands((2, 3)).values()
    tensors = x, laid_out(w1, "transposed"), b1, laid_out(w2, "transposed"), b2, None, None
    options = torch.tensor([7], device=DEVICE), 0.2, "silu", True, "up_gate", True
    torch.library.opcheck(torch.ops.fastattn.general_feed_forward, (*tensors, *options))


@pytest.mark.slow
def test_compiled_on_a_packed_and_transposed_weight(kernels):
    torch.compiler.reset()
    compiled = torch.compile(packed_feed_forward, fullgraph=True, dynamic=True, backend="aot_eager")
    inputs = packed_operands((2, 3))
    check_packed(inputs | {"w1": laid_out(inputs["w1"], "transposed")}, compiled, dropout_p=0.2)


class GatedLayer(torch.nn.Module):
    """Half of a T5 layer."""

    def __init__(self, bias):
        super().__init__()
        self.norm = torch.nn.RMSNorm(16, 1e-6)
        self.gate, self.up = torch.nn.Linear(16, 32, False), torch.nn.Linear(16, 32, bias)
        self.down = torch.nn.Linear(32, 16, False)

    def describe(self):
        up, down, gate = (Linear(f"{n}.weight", f"{n}.bias") for n in ("up", "down", "gate"))
        body = FeedForward(up, down, "silu", gate=gate)
        norm = Norm("norm.weight", None, 16, 1e-6, centered=False)
        return Block((Sublayer(norm, body, norm_first=True),))

    def forward(self, x, fused):
        if fused:
            block = described(self, GatedLayer.describe)
            return total(run_layer(self, block, Stream(x), Batch(own=None)))
        normed = self.norm(x)
        return x + self.down(ACTIVATIONS["silu"](self.gate(normed)) * self.up(normed))


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("bias", [False, True])
def test_a_gated_block_is_fused(kernels, bias, autocast):
    layer = GatedLayer(bias).to(DEVICE)

    def run(fused, x, **weights):
        with torch.autocast(DEVICE.type, torch.bfloat16, autocast):
            output = torch.func.functional_call(layer, weights, (x, fused))
        assert not fused or output.grad_fn.next_functions[1][0].name() == "_NodeBackward"
        return output

    with fastattn.explain() as log:
        inputs = {"x": randn(2, 5, 16), **dict(layer.named_parameters())}
        assert_accurate(partial(run, True), partial(run, False), inputs)
    assert [choice.op for choice in log] == ["add_rms_norm", "gated_feed_forward"]
    assert "feed_forward_backward" in kernels


@pytest.mark.parametrize(
    ("wrong", "error", "message"),
    [
        ({"w_gate": torch.ones(32, 48)}, ValueError, r"w_gate must have shape \(hidden, width\)"),
        ({"w_up": torch.ones(47, 32)}, ValueError, r"w_up must have shape w_gate.shape = \(48, 32"),
        ({"w_down": torch.ones(16, 41)}, ValueError, r"w_down must have shape .* = \(16, 48\)"),
        ({"w_down": torch.ones(16, 48).half()}, TypeError, "w_down is torch.float16 but x is"),
        ({"activation": "swiglu"}, ValueError, "activation must be one of 'relu', .*got 'swiglu'"),
    ],
)
def test_bad_input(backend, wrong, error, message):
    inputs = {name: tensor.cpu() for name, tensor in operands().items()}
    with recorded_launches() as launched, pytest.raises(error, match=message):
        gated_feed_forward(**inputs | wrong)
    assert not launched
