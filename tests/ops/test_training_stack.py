"""Every public operation and layer, on the kernels, under each tool that training goes through.

Accuracy is for each operation's own tests. Here a tool must leave the eager results as they are.
"""

from contextlib import nullcontext
from functools import cache, partial

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import fastattn
from fastattn.testing.operations import OPERATIONS
from fastattn.testing.operations.entry import Sample
from tests.helpers import DEVICE, randn
from tests.nn.helpers import WIDTH, build, tensors
from tests.plans.helpers import op_by_op

LENGTH = 5


class Subject(nn.Module):
    """`call(x, padding, p, *parts)`: a part is a module, or the shape of a parameter."""

    def __init__(self, call, parts, dropout_p):
        super().__init__()
        self.call, self.dropout_p = call, dropout_p
        self.layers = nn.ModuleList(part(dropout_p) for part in parts if callable(part))
        self.weights = nn.ParameterList(randn(*s, scale=0.3) for s in parts if not callable(s))

    def forward(self, x, padding):
        parts = list(self.layers.children()) + list(self.weights.parameters())
        return tensors(self.call(x, padding, self.dropout_p, *parts))


def example(operation, x, padding, p, parameter):
    return operation.example(Sample(x, x.flip(1), padding, parameter, p))


def from_entry(operation):
    """The call of an entry's example, and the shapes of the parameters that it asks for."""
    shapes = []

    def noted(*shape):
        shapes.append(shape)
        return torch.ones(shape)

    def call(x, padding, p, *parameters):
        waiting = list(parameters)
        return operation.function(**example(operation, x, padding, p, lambda *_: waiting.pop(0)))

    example(operation, torch.ones(2, LENGTH, WIDTH), torch.ones(2, LENGTH).bool(), 0.0, noted)
    return call, *shapes


def multihead(x, padding, p, layer):
    return layer(x, x, x, padding)


def encode(x, padding, p, layer):
    return layer(x, src_key_padding_mask=padding)


def decode(x, padding, p, layer):
    return layer(x, x.flip(1), memory_key_padding_mask=padding, tgt_is_causal=True)


def translate(x, padding, p, model):
    return model(x, x.flip(1), src_key_padding_mask=padding, tgt_is_causal=True)


def align(x, padding, p, layer):
    return layer(x, x, key_padding_mask=padding, need_weights=True)


def drop_in(kind, **options):
    return lambda p: build(fastattn.nn, kind, layers=1, heads=1, dropout=p, **options)


def recurrent(kind, **options):
    return lambda p: getattr(fastattn.nn, kind)(WIDTH, device=DEVICE, **options)


FUNCTIONS = {name: from_entry(operation) for name, operation in OPERATIONS.items()}
DROP_INS = {
    kind: (call, drop_in(kind, **options))
    for kind, call, options in [
        ("MultiheadAttention", multihead, {}),
        ("TransformerEncoderLayer", encode, {}),
        ("TransformerDecoderLayer", decode, {}),
        ("TransformerEncoder", encode, {"norm_first": True}),
        ("TransformerDecoder", decode, {"norm_first": True}),
        ("Transformer", translate, {}),
    ]
}
RECURRENT = {
    "LuongAttention": (align, recurrent("LuongAttention", alignment="local-p", half_window=1)),
    "BahdanauAttention": (align, recurrent("BahdanauAttention")),
}
SUBJECTS = FUNCTIONS | DROP_INS | RECURRENT
every_subject = pytest.mark.parametrize("name", SUBJECTS)


def subject(name, dropout_p=0.25):
    torch.manual_seed(0)
    call, *parts = SUBJECTS[name]
    return Subject(call, parts, dropout_p)


def batch(length=LENGTH):
    torch.manual_seed(length)
    lengths = torch.tensor([[length], [2]], device=DEVICE)
    return randn(2, length, WIDTH), torch.arange(length, device=DEVICE) >= lengths


def loss_of(outputs):
    """Not a sum, whose gradient through a LayerNorm or a softmax is zero."""
    ramps = (torch.arange(output.numel(), device=DEVICE).cos() for output in outputs)
    return sum(out.flatten().float() @ ramp for out, ramp in zip(outputs, ramps, strict=True))


def step(model, run=None):
    """The outputs of `run`, which is `model` under some tool, and every gradient."""
    x, padding = batch()
    model.zero_grad()
    outputs = (model if run is None else run)(x, padding)
    loss_of(outputs).backward()
    return {"outputs": outputs, "x": x.grad} | {n: p.grad for n, p in model.named_parameters()}


@cache
def eager(name, backend="triton", planned=True):
    """A plan's gradients are rounded less often than those of a call that a tool watches."""
    with fastattn.use_backend(backend), nullcontext() if planned else op_by_op():
        return step(subject(name))


assert_identical = partial(torch.testing.assert_close, rtol=0, atol=0)


def test_every_public_function_has_an_entry():
    functions = {name: getattr(fastattn.functional, name) for name in fastattn.functional.__all__}
    assert {name: operation.function for name, operation in OPERATIONS.items()} == functions


def test_no_public_layer_is_left_out():
    layers = {
        name for name in fastattn.nn.__all__ if hasattr(getattr(fastattn.nn, name), "forward")
    }
    assert {*DROP_INS, *RECURRENT} == layers


# The Transformer calls both stacks. The others have this test beside their own.
COMPILED_ELSEWHERE = {
    "TransformerEncoder", "TransformerDecoder", *RECURRENT, "attention", "varlen_attention",
    "scaled_dot_product_attention", "add_layer_norm", "feed_forward", "linear_cross_entropy",
}  # fmt: skip


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in SUBJECTS if name not in COMPILED_ELSEWHERE])
def test_one_compiled_graph_serves_every_length(kernels, name):
    model = subject(name)
    torch.compiler.reset()
    backend = "eager" if name == "Transformer" else "aot_eager"  # its layers' backward is traced
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=backend)
    compiled(*batch(7))
    with torch.compiler.set_stance("fail_on_recompile"):
        torch.testing.assert_close(step(model, compiled), eager(name))


@pytest.mark.slow
def test_inductor_compiles_a_layer(kernels):
    model = subject("TransformerEncoderLayer")
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, options={"fallback_random": True})
    torch.testing.assert_close(step(model, compiled), eager("TransformerEncoderLayer"))


def exported(name):
    length = {1: torch.export.Dim.DYNAMIC}
    return torch.export.export(subject(name), batch(7), dynamic_shapes=(length, length)).module()


@every_subject
def test_an_exported_program_trains_at_another_length(kernels, name):
    torch.testing.assert_close(step(exported(name)), eager(name))


class OperatorCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        if operator.namespace == "fastattn":
            self.calls[operator] = arguments
        return operator(*arguments, **(keywords or {}))


# Each forward operator has its opcheck beside its own tests.
@pytest.mark.parametrize("name", [*FUNCTIONS, "LuongAttention"])
def test_opcheck_of_the_backward_operator(kernels, name):
    loss = loss_of(subject(name)(*batch()))
    with OperatorCalls() as mode:
        loss.backward()
    ((operator, arguments),) = mode.calls.items()
    arguments = tree_map_only(torch.Tensor, torch.Tensor.detach, arguments)
    torch.library.opcheck(operator, arguments, test_utils=("test_schema", "test_faketensor"))


@every_subject
def test_autocast_with_a_grad_scaler(kernels, name):
    model, expected = subject(name), eager(name)
    optimizer = torch.optim.SGD(model.parameters())
    scaler = torch.amp.GradScaler(DEVICE.type, init_scale=256.0)
    with torch.autocast(DEVICE.type, torch.float16):
        outputs = model(*batch())
    scaler.scale(loss_of(outputs)).backward()
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 256.0
    trained = {n: p.grad for n, p in model.named_parameters() if expected[n] is not None}
    assert {gradient.dtype for gradient in trained.values()} == {torch.float32}
    ours, wide = (torch.cat([each[n].flatten() for n in trained]) for each in (trained, expected))
    assert (ours - wide).norm() < 0.02 * wide.norm()


@pytest.mark.parametrize("name", [*FUNCTIONS, "LuongAttention"])
def test_an_overflow_reaches_the_grad_scaler(kernels, name):
    model = subject(name)
    scaler = torch.amp.GradScaler(DEVICE.type, init_scale=2.0**40)
    x, padding = batch()
    with torch.autocast(DEVICE.type, torch.float16):
        outputs = model(x.half(), padding)
    scaler.scale(loss_of([output.half() for output in outputs])).backward()
    scaler.step(torch.optim.SGD(model.parameters()))
    scaler.update()
    assert scaler.get_scale() == 2.0**39
    assert_identical(model.state_dict(), subject(name).state_dict())


@every_subject
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(kernels, name, reentrant):
    model = subject(name)
    expected = eager(name, planned=reentrant or name not in RECURRENT)  # see `may_bind`
    assert_identical(step(model, partial(checkpoint, model, use_reentrant=reentrant)), expected)


def selectively(model, policy, **options):
    contexts = partial(create_selective_checkpoint_contexts, policy, **options)
    return partial(checkpoint, model, use_reentrant=False, context_fn=contexts)


def has_matmul(name):
    if name not in OPERATIONS:
        return True
    with FlopCounterMode(display=False) as counter:
        OPERATIONS[name].formula(**example(OPERATIONS[name], *batch(), 0.0, randn))
    return counter.get_total_flops() > 0


@every_subject
def test_tools_that_watch_operators(backend, name):
    expected, seen = eager(name, backend, planned=False), set()

    def save_everything(context, operator, *_, **__):
        seen.add(operator.namespace)
        return True

    # On the CPU, torch's own dropout fills its mask in place, which a policy has to allow.
    in_place = backend == "reference" and DEVICE.type == "cpu"
    model = subject(name)
    run = selectively(model, save_everything, allow_cache_entry_mutation=in_place)
    assert_identical(step(model, run), expected)
    assert ("fastattn" in seen) == (backend == "triton")

    model = subject(name)
    with FlopCounterMode(display=False) as counter:
        counted = step(model)
    torch.testing.assert_close(counted, expected)
    assert (counter.get_total_flops() > 0) == has_matmul(name)
    ours = {str(op) for op in counter.flop_counts["Global"] if "fastattn" in str(op)}
    forward = {op for op in ours if not op.endswith("_backward")}
    assert ours == forward | {f"{op}_backward" for op in forward}
    assert bool(ours) == (backend == "triton")


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_flop_counter_around_a_checkpoints_second_pass_alone(kernels, reentrant):
    layer = fastattn.convert(nn.TransformerEncoderLayer(WIDTH, 1, WIDTH, 0.3, device=DEVICE))
    x, gradients = randn(3, 1, WIDTH), []
    for watching in (nullcontext(), FlopCounterMode(display=False)):
        torch.manual_seed(0)
        x.grad, loss = None, checkpoint(layer, x, use_reentrant=reentrant).sin().sum()
        with watching:
            loss.backward()
        gradients.append(x.grad)
    torch.testing.assert_close(*gradients)


# 10 tokens of width 16, and 50 scores, or 30 in windows. A matmul takes 2 FLOPs for each product.
FLOPS = {
    "attention": (2 * 2 * 50 * WIDTH, 5 * 2 * 50 * WIDTH),
    "varlen_attention": (2 * 2 * 50 * WIDTH, 5 * 2 * 50 * WIDTH),
    "additive_attention": (2 * 2 * 50 * WIDTH, 4 * 2 * 50 * WIDTH),
    "LuongAttention": (2 * 2 * 30 * WIDTH, 4 * 2 * 30 * WIDTH),
    "feed_forward": (2 * 10 * (2 + 6) * WIDTH**2, 2 * 2 * 10 * (2 + 6) * WIDTH**2),
    "gated_feed_forward": (2 * 10 * (4 + 6) * WIDTH**2, 2 * 2 * 10 * (4 + 6) * WIDTH**2),
    "linear_cross_entropy": (3 * 2 * 10 * WIDTH * 11, 0),
}


@pytest.mark.parametrize("name", FLOPS)
def test_flops_reach_a_counter_that_was_made_before_our_first_call(name):
    model, (x, padding) = subject(name).to("meta"), (t.to("meta") for t in batch())
    counter = FlopCounterMode(display=False)
    counter.flop_registry = {
        op: formula for op, formula in counter.flop_registry.items() if "fastattn" not in str(op)
    }
    with fastattn.use_backend("triton"), counter:
        output = model(x.detach().requires_grad_(), padding)[0]
        output.backward(torch.empty_like(output))
    counts = counter.get_flop_counts()["Global"]
    assert tuple(n for op, n in counts.items() if "fastattn" in str(op)) == FLOPS[name]


def test_a_policy_that_saves_torchs_matmuls(kernels):
    """At this width cuBLAS multiplies, and the epilogue runs on its result."""
    layer = fastattn.convert(nn.TransformerEncoderLayer(18, 1, 20, 0.1, device=DEVICE))
    x, incoming = randn(3, 1, 18), randn(3, 1, 18)

    def gradients(run):
        torch.manual_seed(0)
        return torch.autograd.grad(run(x), [x, *layer.parameters()], incoming)

    matmuls = [torch.ops.aten.mm.default, torch.ops.aten.addmm.default]
    with op_by_op():
        expected = gradients(layer)
    assert_identical(gradients(selectively(layer, matmuls)), expected)


def is_given_the_mask(operation):
    x, padding = batch()
    return any(value is padding for value in example(operation, x, padding, 0.0, randn).values())


MASKED = [name for name, operation in OPERATIONS.items() if is_given_the_mask(operation)]


@pytest.mark.parametrize("name", [*MASKED, "MultiheadAttention", *RECURRENT])
def test_a_mask_made_in_inference_mode_and_edited_before_backward(kernels, name):
    model = subject(name)

    def run(x, padding):
        with torch.inference_mode():
            padding = padding.clone()
        outputs = model(x, padding)
        with torch.inference_mode():
            padding.logical_not_()
        return outputs

    assert_identical(step(model, run), eager(name))


@every_subject
def test_inference_mode(kernels, name):
    model = subject(name)
    with torch.inference_mode():
        outputs = model(*batch())
    torch.testing.assert_close(outputs, eager(name)["outputs"])


@every_subject
def test_deterministic_mode(kernels, name, monkeypatch):
    """The mode also fills `torch.empty` with NaN, which shows what a kernel leaves unwritten."""
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    expected = eager(name)
    torch.use_deterministic_algorithms(True)
    try:
        assert_identical(step(subject(name)), expected)
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.gpu
@every_subject
def test_a_captured_step_replays_on_new_inputs(kernels, name):
    model, (x, padding) = subject(name, dropout_p=0.0), batch()

    def run():
        outputs = model(x, padding)
        leaves = [x, *model.parameters()]
        gradients = torch.autograd.grad(loss_of(outputs), leaves, materialize_grads=True)
        return [tensor.detach() for tensor in (*outputs, *gradients)]

    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        captured = run()
    x.detach().normal_()
    padding.copy_(padding.flip(0))
    graph.replay()
    torch.testing.assert_close(captured, run())
