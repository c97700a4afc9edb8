"""Tracers and transforms that can't follow a kernel take the reference by themselves."""

import io
import itertools

import pytest
import torch
from torch.testing import assert_close

import fastattn
from fastattn import backend
from fastattn.testing.launches import recorded_launches
from tests.ops.test_training_stack import FUNCTIONS, RECURRENT, batch, loss_of, subject

pytestmark = [
    pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
    pytest.mark.filterwarnings("ignore::FutureWarning"),
    pytest.mark.filterwarnings("ignore:There is a performance drop"),
]


@pytest.fixture(autouse=True)
def auto_would_take_the_kernels(monkeypatch):
    monkeypatch.setattr(backend, "_device_obstacle", lambda device: None)


def other_batch():
    """Other values and other padding, which a trace that had read a mask would get wrong."""
    x, padding = batch()
    return x.detach().flip(1), padding.flip(0)


def jit_trace(model):
    return torch.jit.trace(model, batch(), check_trace=False)(*other_batch()), model


def onnx_export(model, dynamo):
    onnx = pytest.importorskip("onnx")
    from onnx.reference import ReferenceEvaluator

    if dynamo:
        pytest.importorskip("onnxscript")
        proto = torch.onnx.export(model, batch(), verbose=False, optimize=False).model_proto
    else:
        torch.onnx.export(model, batch(), file := io.BytesIO(), dynamo=False)
        proto = onnx.load_from_string(file.getvalue())
    inputs = zip(proto.graph.input, other_batch(), strict=False)
    outputs = ReferenceEvaluator(proto).run(None, {i.name: t.cpu().numpy() for i, t in inputs})
    return tuple(torch.tensor(output) for output in outputs), model


def vmap(model):
    stacked = (torch.stack(pair) for pair in zip(batch(), other_batch(), strict=True))
    return tuple(output[1] for output in torch.vmap(model)(*stacked)), model


def differentiate(transform, model):
    def loss(x, padding):
        return loss_of(model(x, padding))

    def gradient(x, padding):
        return torch.autograd.grad(loss(x.requires_grad_(), padding), x)[0]

    return transform(loss)(*other_batch()), gradient


# Each returns its result on the other batch, and the eager function that should give the same.
TOOLS = {
    "jit.trace": ("torch.jit.trace", jit_trace),
    "onnx": ("torch.onnx.export", lambda model: onnx_export(model, dynamo=False)),
    "onnx by dynamo": ("torch.onnx.export", lambda model: onnx_export(model, dynamo=True)),
    "vmap": ("torch.func", vmap),
    "grad": ("torch.func", lambda model: differentiate(torch.func.grad, model)),
    "jacrev": ("torch.func", lambda model: differentiate(torch.func.jacrev, model)),
}


# The Transformer calls the other drop-ins. The slowest tools take one subject each.
NAMES = [*FUNCTIONS, *RECURRENT, "MultiheadAttention", "Transformer"]
CASES = [
    *itertools.product(["jit.trace", "onnx", "vmap", "grad"], NAMES),
    ("jacrev", "Transformer"),
    ("onnx by dynamo", "TransformerEncoderLayer"),
]


@pytest.mark.parametrize(("tool", "name"), CASES)
def test_auto_takes_the_reference(tool, name):
    reason, run = TOOLS[tool]
    model = subject(name, dropout_p=0.0).eval()
    with fastattn.explain() as choices, recorded_launches() as launches:
        result, eager = run(model)
    assert not launches
    assert any(choice.reason.startswith(reason) for choice in choices)
    with fastattn.use_backend("reference"):
        assert_close(result, eager(*other_batch()), check_device=False, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("tool", ["jit.trace", "onnx", "vmap"])
def test_a_demand_for_the_kernels_is_refused(tool):
    reason, run = TOOLS[tool]
    message = f"feed_forward can't run on the triton backend: {reason} can't follow"
    with fastattn.use_backend("triton"), pytest.raises(ValueError, match=message):
        run(subject("feed_forward", dropout_p=0.0).eval())


def test_an_exported_query_that_sees_no_key_gives_zeros():
    class Window(torch.nn.Module):
        def forward(self, x, padding):
            return (fastattn.attention(*[x[:, None]] * 3, window=(1, 1), key_padding_mask=padding),)

    (output,), _ = onnx_export(Window(), dynamo=False)
    assert output.isfinite().all() and not output[0, 0, 3:].any()


def test_a_transform_inside_compiled_code():
    model, (x, padding) = subject("add_layer_norm", dropout_p=0.0), other_batch()

    def both(x):
        return torch.func.grad(lambda x: loss_of(model(x, padding)))(x), model(x, padding)

    def inspect(graph, _):  # a call that isn't an operator would keep a graph out of the cache
        assert "_are_functorch_transforms_active" not in graph.code
        return graph

    with recorded_launches() as launches, torch.no_grad():
        results = torch.compile(both, backend=inspect, fullgraph=True)(x)
    assert len(launches) == 1  # the call outside the transform
    assert_close(results, both(x))


def test_batched_gradients_of_an_eager_call_are_refused():
    x, _ = batch()
    output = fastattn.add_layer_norm(x, None)
    with pytest.raises(NotImplementedError, match=r"no batched backward: use torch\.func\.jacrev"):
        torch.autograd.grad(output, x, output[None], is_grads_batched=True)


def test_a_check_of_values_still_holds_under_vmap():
    model, (x, padding) = subject("LuongAttention"), batch()
    if x.is_cuda:
        pytest.skip("a failed assertion ends the process's use of CUDA")
    with pytest.raises(RuntimeError, match="must pad on the right"):
        torch.vmap(model, (None, 0))(x, torch.stack([padding, padding.flip(1)]))
