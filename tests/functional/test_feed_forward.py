"""The values and gradients of `feed_forward`, and the work that it does for them."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import fastattn
from fastattn.functional.feed_forward import feed_forward
from fastattn.kernels import feed_forward as launchers
from fastattn.kernels.common import matmul
from fastattn.kernels.common.device import Gpu
from fastattn.reference.feed_forward import ACTIVATIONS
from fastattn.reference.feed_forward import feed_forward as formula
from fastattn.testing import count_work
from fastattn.testing.accuracy import assert_accurate
from fastattn.testing.launches import recorded_launches
from fastattn.testing.revealed_masks import feed_forward_keep
from tests.helpers import DEVICE, DTYPES, LAYOUTS, far_apart, laid_out, randn

NAMES = ["x", "w1", "b1", "w2", "b2"]
BOTH_KINDS = ["relu", "gelu"]  # one keeps the hidden tensor, and one the pre-activation


def operands(rows=(5,), width=32, hidden=48, out=16, dtype=torch.float32):
    return {
        "x": randn(*rows, width, dtype=dtype),
        "w1": randn(hidden, width, dtype=dtype, scale=max(width, 1) ** -0.5),
        "b1": randn(hidden, dtype=dtype),
        "w2": randn(out, hidden, dtype=dtype, scale=max(hidden, 1) ** -0.5),
        "b2": randn(out, dtype=dtype),
    }


def check(inputs, function=feed_forward, **options):
    keep = None
    if p := options.get("dropout_p"):
        activation = options.get("activation", "relu")
        keep = feed_forward_keep(inputs["x"], len(inputs["w1"]), activation, p)
    assert_accurate(function, partial(formula, keep=keep), inputs | options)


@pytest.fixture
def large_tiles(monkeypatch):
    """With one SM to fill, any shape takes the tiles of a large batch."""
    real = matmul.gpu
    monkeypatch.setattr(matmul, "gpu", lambda device: Gpu(real(device).family, 1))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("dropout_p", [0.0, 0.3])
def test_activations_and_dtypes(kernels, dtype, activation, dropout_p):
    check(operands((2, 9), 48, 80, 48, dtype), activation=activation, dropout_p=dropout_p)


@pytest.mark.gpu
def test_tma_as_a_new_threads_first_cuda_work(kernels, large_tiles):
    inputs = operands((8,), 64, 64, 64, torch.float16)
    expected = feed_forward(**inputs)
    incoming = torch.randn_like(expected)

    def backward(output):  # on the calling thread, which stands for a new one of autograd's
        with torch.autograd.set_multithreading_enabled(False):
            return torch.autograd.grad(output, inputs["x"], incoming, retain_graph=True)

    def on_a_new_thread(function):
        function()  # so that the thread finds the kernel loaded, and its memory in torch's cache
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(function).result()

    assert torch.equal(on_a_new_thread(partial(feed_forward, **inputs)), expected)
    assert torch.equal(*on_a_new_thread(partial(backward, expected)), *backward(expected))


@pytest.mark.portable
@pytest.mark.parametrize("activation", BOTH_KINDS)
def test_just_past_a_large_tile(kernels, large_tiles, activation):
    check(operands((129,), 80, 144, 112, torch.bfloat16), activation=activation, dropout_p=0.1)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_whole_large_tiles(kernels, large_tiles, dtype):
    check(operands((128,), 128, 256, 128, dtype), dropout_p=0.1)


@pytest.mark.parametrize(
    "sizes", [((), 16, 16, 16), ((1,), 1, 1, 1), ((5, 1, 13), 144, 65, 131), ((65,), 129, 80, 144)]
)
@pytest.mark.parametrize("activation", BOTH_KINDS)
def test_sizes(kernels, sizes, activation):
    check(operands(*sizes, torch.float16), activation=activation, dropout_p=0.2)


@pytest.mark.parametrize("activation", BOTH_KINDS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_unaligned_matmuls_go_to_cublas(kernels, activation, dtype):
    check(operands((33,), 300, 40, 300, dtype), activation=activation, dropout_p=0.2)


@pytest.mark.parametrize("transposed", [False, True])
def test_persistent_programs_take_several_tiles(kernels, large_tiles, transposed):
    inputs = operands((300,), 80, 144, 48, torch.float16)
    if transposed:
        inputs |= {name: laid_out(inputs[name], "transposed") for name in ("w1", "w2")}
    check(inputs, activation="silu", dropout_p=0.1)


def test_only_aligned_matmuls_are_fused():
    x, weight = randn(5, 32), randn(32, 48)
    assert launchers.fuses(x, weight) and launchers.fuses(x, laid_out(weight, "transposed"))
    assert not any(launchers.fuses(laid_out(x, layout), weight) for layout in LAYOUTS[1:4])
    assert not launchers.fuses(randn(5, 300), randn(300, 48))


def test_float32_follows_torchs_tf32_setting(kernels):
    inputs = operands(width=64)
    strict = feed_forward(**inputs, activation="silu")
    matmul = torch.backends.cuda.matmul
    previous, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        check(inputs, activation="silu")
        assert (feed_forward(**inputs, activation="silu") - strict).abs().max() > 1e-5
    finally:
        matmul.fp32_precision = previous


@pytest.mark.parametrize("absent", [["b1"], ["b2"], ["b1", "b2"]])
def test_absent_biases(backend, absent):
    check(operands() | dict.fromkeys(absent), dropout_p=0.2)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_nan_is_not_hidden(kernels, activation):
    inputs = operands(dtype=torch.float16)
    inputs["x"].data[2, 3] = torch.nan
    spoiled = feed_forward(**inputs, activation=activation).isnan().any(1)
    assert spoiled.tolist() == [False, False, True, False, False]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast(backend, dtype):
    def autocast(function, **inputs):
        with torch.autocast(DEVICE.type, dtype):
            return function(**inputs, activation="gelu")

    inputs = operands()
    assert autocast(feed_forward, **inputs).dtype == dtype
    assert_accurate(partial(autocast, feed_forward), partial(autocast, formula), inputs)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("rows", [(5,), (2, 3)])
def test_any_strides(backend, layout, rows):
    check({name: laid_out(tensor, layout) for name, tensor in operands(rows).items()})


@pytest.mark.parametrize("layout", [*LAYOUTS[1:], "sum"])
def test_any_strides_of_the_incoming_gradient(kernels, layout):
    inputs = operands()
    output = feed_forward(**inputs)
    incoming = laid_out(torch.randn_like(output), layout)
    if layout == "sum":
        incoming = torch.ones((), device=DEVICE).expand_as(output)
    gradients = partial(torch.autograd.grad, output, list(inputs.values()), retain_graph=True)
    torch.testing.assert_close(gradients(incoming), gradients(incoming.contiguous()))


@pytest.mark.parametrize(
    ("name", "axis", "width"), [("x", 0, 16), ("w1", 0, 16), ("w2", 1, 16), ("x", 1, 3)]
)
def test_offsets_past_32_bits(kernels, name, axis, width):
    inputs = operands((3,), width, 3, 16, torch.float16)
    check(inputs | {name: far_apart(inputs[name], axis)})


@pytest.mark.parametrize(
    "empty", [{"rows": (0,)}, {"rows": (2, 0)}, {"width": 0}, {"hidden": 0}, {"out": 0}]
)
@pytest.mark.parametrize("activation", BOTH_KINDS)
def test_empty_inputs(backend, empty, activation):
    check(operands(**empty), activation=activation)


@pytest.mark.parametrize("wanted", [*NAMES, "w2 b2", "x w2 b2", ""])
@pytest.mark.parametrize("activation", BOTH_KINDS)
def test_only_some_gradients(kernels, wanted, activation):
    inputs = {name: t.requires_grad_(name in wanted.split()) for name, t in operands().items()}
    check(inputs, activation=activation, dropout_p=0.2)


@pytest.mark.interpreter
@pytest.mark.parametrize(
    ("wanted", "launches"),
    [
        ("x", {"triton:feed_forward_backward": 1, "mm": 1}),
        ("w1", {"triton:feed_forward_backward": 1, "mm": 1}),
        ("b1", {"triton:feed_forward_backward": 1, "triton:column_sums": 1}),
        ("w2", {"mm": 1}),
        ("b2", {"sum": 1}),
    ],
)
def test_no_work_is_spent_on_other_gradients(kernels, wanted, launches):
    inputs = {name: t.requires_grad_(name == wanted) for name, t in operands().items()}
    output = feed_forward(**inputs)
    incoming = torch.randn_like(output)
    with count_work.count() as cost:
        output.backward(incoming)
    assert cost.launches == launches


@pytest.mark.interpreter
@pytest.mark.parametrize("activation", BOTH_KINDS)
def test_the_work_of_a_training_pass(kernels, activation):
    x, *parameters = operands((2, 8), 64, 128, 64, torch.float16).values()
    parameters = list(map(torch.nn.Parameter, parameters))
    incoming = torch.randn_like(x)
    with count_work.count() as cost:
        feed_forward(x, *parameters, activation=activation, dropout_p=0.1).backward(incoming)
    assert cost.launches.total() == 8
    assert cost.saved_bytes == x.nbytes + 16 * 128 * 2 + 8  # x, one hidden tensor and the seed
    assert cost.host_reads == 0


class Matmuls(TorchDispatchMode):
    """Keeps each result that torch allocates for a matmul inside our operators, with a copy."""

    def __init__(self):
        super().__init__()
        self.results, self.copies = [], []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "fastattn":
            with self:
                return op.redispatch(count_work.CPU_KERNEL, *args)
        result = op(*args, **kwargs or {})
        if op.name() in ("aten::mm", "aten::addmm", "aten::linear"):
            self.results.append(result)
            self.copies.append(result.clone())
        return result


def test_the_epilogue_overwrites_no_result_of_torchs(kernels):
    with Matmuls() as mode:
        feed_forward(**operands(width=18, out=18)).sum().backward()
    assert mode.results and all(map(torch.equal, mode.results, mode.copies))


@pytest.mark.parametrize("activation", BOTH_KINDS)
def test_backward_twice_gives_the_same_bits_and_writes_to_nothing(backend, activation):
    inputs = operands()
    output = feed_forward(**inputs, activation=activation, dropout_p=0.2)
    incoming = torch.randn_like(output)
    watched = [*inputs.values(), output, incoming]
    before = [tensor.clone() for tensor in watched]
    gradients = partial(torch.autograd.grad, output, list(inputs.values()), retain_graph=True)
    torch.testing.assert_close(gradients(incoming), gradients(incoming), rtol=0, atol=0)
    torch.testing.assert_close(watched, before, rtol=0, atol=0)


def test_the_result_may_be_edited_in_place(backend):
    def edited(**inputs):
        return feed_forward(**inputs).mul_(2)

    assert_accurate(edited, lambda **inputs: 2 * formula(**inputs), operands((2, 3)))


def test_double_backward_is_refused_by_the_kernels_and_right_on_the_reference(kernels):
    smooth = partial(feed_forward, activation="silu")
    inputs = operands()
    (gradient,) = torch.autograd.grad(smooth(**inputs).sum(), inputs["x"], create_graph=True)
    with pytest.raises(RuntimeError, match="no double backward"):
        gradient.square().sum().backward()
    with fastattn.use_backend("reference"):
        wide = operands((2,), 3, 4, 3, torch.float64)
        assert torch.autograd.gradgradcheck(smooth, list(wide.values()))


@pytest.mark.parametrize("activation", BOTH_KINDS)
def test_dropout_keeps_its_share_independently(backend, activation):
    x = torch.ones(128, 1, device=DEVICE)
    first, second = (feed_forward_keep(x, 256, activation, 0.25, seed).float() for seed in (0, 1))
    assert first.mean().item() == pytest.approx(0.75, abs=0.012)
    shifted = [first.roll(step, axis) for axis in (0, 1) for step in (1, 2, 8, 32, 64)]
    for other in (second, *shifted):
        assert (first * other).mean().item() == pytest.approx(0.75**2, abs=0.02)


def test_each_call_draws_a_new_mask(backend):
    step = partial(feed_forward, **operands(), dropout_p=0.5)
    assert not torch.equal(step(), step())


@pytest.mark.parametrize("activation", BOTH_KINDS)
def test_dropping_everything_leaves_the_second_bias(backend, activation):
    inputs = operands()
    output = feed_forward(**inputs, activation=activation, dropout_p=1)
    assert torch.equal(output, inputs["b2"].expand_as(output))
    output.sum().backward()
    assert [name for name, tensor in inputs.items() if tensor.grad.any()] == ["b2"]


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("activation", BOTH_KINDS)
def test_checkpointing_draws_the_same_mask(backend, reentrant, activation):
    block = partial(feed_forward, activation=activation, dropout_p=0.5)
    gradients = []
    for function in (block, partial(checkpoint, block, use_reentrant=reentrant)):
        torch.manual_seed(1)
        inputs = operands().values()
        function(*inputs).square().sum().backward()
        gradients.append([tensor.grad for tensor in inputs])
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


@pytest.mark.gpu
def test_a_replayed_graph_draws_a_fresh_mask(kernels):
    inputs = {name: tensor.detach() for name, tensor in operands().items()}
    step = partial(feed_forward, **inputs, dropout_p=0.5)
    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        output = step()
    graph.replay()
    first = output.clone()
    graph.replay()
    assert not torch.equal(first, output)


@pytest.mark.parametrize("activation", BOTH_KINDS)
def test_opcheck(kernels, activation):
    inputs = operands((2, 3)) | ({"b1": None} if activation == "gelu" else {})
    seed = torch.tensor([7], device=DEVICE)
    arguments = (*inputs.values(), seed, 0.2, activation, True, True)
    torch.library.opcheck(torch.ops.fastattn.feed_forward, arguments)


@pytest.mark.parametrize("activation", BOTH_KINDS)
def test_compiled(backend, activation):
    torch.compiler.reset()
    compiled = torch.compile(feed_forward, fullgraph=True, dynamic=True, backend="aot_eager")
    check(operands((2, 3)), compiled, activation=activation, dropout_p=0.2)
    with torch.compiler.set_stance("fail_on_recompile"):
        check(operands((4, 7)), compiled, activation=activation, dropout_p=0.2)


@pytest.mark.parametrize(
    ("wrong", "error", "message"),
    [
        ({"w1": None}, TypeError, "w1 must be a tensor, got NoneType"),
        ({"x": torch.ones(())}, ValueError, "x must have shape"),
        ({"x": torch.ones(5, 32).int()}, TypeError, "x must have a floating-point dtype"),
        ({"w1": torch.ones(32, 48)}, ValueError, r"w1 must have shape \(hidden, width\)"),
        ({"w2": torch.ones(40)}, ValueError, r"w2 must have shape \(out, hidden\), got \(40,\)"),
        ({"w2": torch.ones(16, 41)}, ValueError, r"w2 must have shape .* = \(16, 48\)"),
        ({"b1": torch.ones(1)}, ValueError, "b1 must have shape"),
        ({"b2": torch.ones(40)}, ValueError, "b2 must have shape"),
        ({"b2": torch.ones(16).half()}, TypeError, "b2 is torch.float16 but x is torch.float32"),
        ({"b1": torch.ones(40, device="meta")}, ValueError, "b1 is on meta"),
        ({"activation": "tanh"}, ValueError, "activation must be one of 'relu', .*got 'tanh'"),
        ({"activation": torch.relu}, TypeError, "activation must be one of 'relu'"),
        ({"dropout_p": -0.1}, ValueError, "dropout_p must be between 0 and 1"),
    ],
)
def test_bad_input(backend, wrong, error, message):
    inputs = {name: tensor.cpu() for name, tensor in operands().items()}
    with recorded_launches() as launched, pytest.raises(error, match=message):
        feed_forward(**inputs | wrong)
    assert not launched
