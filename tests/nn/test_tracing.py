"""Under a tracer or a transform the layers read no values, so one trace serves every mask."""

import io
from functools import partial

import pytest
import torch
from torch import nn
from torch.func import functional_call, grad, jacrev, vmap
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import fastattn
from tests.helpers import DEVICE, randn
from tests.models import tiny
from tests.nn.helpers import (
    KINDS,
    STACKS,
    WIDTH,
    arguments,
    causal_mask,
    floats,
    padding,
    tensors,
    twins,
    unpadding,
)

pytestmark = pytest.mark.filterwarnings(
    "ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning", "ignore:There is a performance"
)

TRACED, OTHER = padding([4, 4], 4), padding([1, 3], 4)


class Called(nn.Module):
    """A model with tensors for its only arguments, and with fixed ones in the gaps between them."""

    def __init__(self, model, like):
        super().__init__()
        self.model, self.gaps = model, [given is None for given in like]

    def forward(self, *given):
        given = iter(given)
        return tensors(self.model(*(None if gap else next(given) for gap in self.gaps)))[0]


def distinct(inputs):
    return tuple(given.clone() for given in inputs if given is not None)


def run_onnx(model, inputs):
    evaluator = pytest.importorskip("onnx.reference").ReferenceEvaluator(model)
    feeds = {name: t.cpu().numpy() for name, t in zip(evaluator.input_names, inputs, strict=True)}
    return torch.from_numpy(evaluator.run(None, feeds)[0]).to(DEVICE)


@pytest.mark.parametrize(
    ("kind", "first"), [(kind, TRACED) for kind in KINDS] + [("Transformer", padding([4, 2], 4))]
)
@torch.no_grad()
def test_a_trace_is_right_on_another_padding_mask(kind, first):
    ours, stock = unpadding(kind)
    ours.eval().requires_grad_(False)
    inputs = arguments(kind, first)
    traced = torch.jit.trace(Called(ours, inputs), distinct(inputs), check_trace=False)
    inputs = arguments(kind, OTHER)
    assert_close(traced(*distinct(inputs)), tensors(stock(*inputs))[0])


def test_make_fx_keeps_no_count_of_tokens():
    ours, stock = unpadding("TransformerEncoder")
    x = randn(2, 4, WIDTH, grad=False)
    traced = make_fx(lambda x, mask: ours(x, None, mask))(x, padding([4, 2], 4))
    assert_close(traced(x, OTHER), stock(x, None, OTHER))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["post-norm", "luong"])
def test_the_torchscript_exporter_takes_a_whole_model(kind):
    model, file = tiny.lively(kind), io.BytesIO()
    inputs = tiny.sentences(5, 3), tiny.sentences(4, 2)
    torch.onnx.export(model, (*inputs, {"return_logits": True}), file, dynamo=False)
    assert_close(run_onnx(file.getvalue(), inputs), model.logits(*inputs), atol=1e-4, rtol=1e-4)


def test_a_trace_keeps_neither_the_causal_mask_nor_the_lengths():
    ours, stock = unpadding("TransformerEncoder")
    ours.requires_grad_(False)
    x, lengths = randn(2, 4, WIDTH, grad=False), torch.tensor([4, 4])
    traced = torch.jit.trace(
        lambda x, mask, pad: ours(x, mask, pad, src_lengths=lengths), (x, causal_mask(4), TRACED)
    )
    mask = causal_mask(4) & ~causal_mask(4).triu(2)
    assert_close(traced(x, mask, OTHER), stock(x, mask, OTHER))


@pytest.mark.parametrize("kind", STACKS)
def test_the_torchscript_onnx_exporter(kind):
    pytest.importorskip("onnx")
    ours, stock = unpadding(kind)
    file, first = io.BytesIO(), arguments(kind, floats(TRACED))
    first = tuple(given if given is None else given.clone() for given in first)
    torch.onnx.export(ours, first, file, dynamo=False)
    inputs = arguments(kind, floats(OTHER))
    assert_close(run_onnx(file.getvalue(), distinct(inputs)), stock(*inputs))


def test_the_onnx_exporter_on_torch_export():
    pytest.importorskip("onnxscript")
    kind = "TransformerEncoder"
    ours, stock = unpadding(kind)
    program = torch.onnx.export(
        ours.eval(), arguments(kind, TRACED), dynamo=True, optimize=False, verbose=False
    )
    inputs = arguments(kind, OTHER)
    assert_close(run_onnx(program.model_proto, distinct(inputs)), stock(*inputs))


@pytest.mark.parametrize("kind", KINDS)
def test_gradients_for_each_sample(kind):
    ours, stock = unpadding(kind)
    inputs = arguments(kind, OTHER)
    ours, stock, samples = Called(ours, inputs), Called(stock, inputs), distinct(inputs)

    def loss(weights, *sample):
        return functional_call(ours, weights, tuple(t[None] for t in sample)).sin().sum()

    each = vmap(grad(loss), (None, *[0] * len(samples)))(dict(ours.named_parameters()), *samples)
    for row in range(2):
        output = stock(*(t[row, None] for t in samples))
        expected = torch.autograd.grad(output.sin().sum(), [*stock.parameters()])
        assert_close([gradient[row] for gradient in each.values()], expected)


@pytest.mark.parametrize("kind", ["MultiheadAttention", "TransformerEncoder"])
@torch.no_grad()
def test_vmap_in_inference(kind):
    ours, stock = unpadding(kind)

    def run(model, x, mask):
        inputs = (x, x, x, mask) if kind == "MultiheadAttention" else (x, None, mask)
        return tensors(model(*inputs))[0]

    xs, masks = randn(2, 2, 4, WIDTH, grad=False), torch.stack((TRACED, OTHER))
    mapped = vmap(partial(run, ours.eval()))(xs, masks)
    assert_close(list(mapped), list(map(partial(run, stock), xs, masks)))


def test_a_jacobian_with_a_mask_that_the_transform_does_not_wrap():
    x, mask = randn(1, 2, WIDTH), padding([1], 2)
    with fastattn.explain() as log:
        ours, stock = (jacrev(model)(x, None, mask) for model in unpadding("TransformerEncoder"))
    assert_close(ours, stock)
    assert log[0].reason == "the stack runs padded: a call under torch.func can't read a mask"


class Decoding(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.attention = fastattn.nn.LuongAttention(4, half_window=1, device=DEVICE, **options)

    def forward(self, queries, keys, mask):
        return self.attention(queries, keys, key_padding_mask=mask)[0]


@pytest.mark.parametrize(
    ("score", "alignment"), [("dot", "global"), ("general", "local-m"), ("concat", "local-p")]
)
def test_a_recurrent_attention_is_traced_and_mapped(score, alignment):
    layer = Decoding(score=score, alignment=alignment)
    queries, keys = randn(2, 3, 4, grad=False), randn(2, 4, 4, grad=False)
    expected = layer(queries, keys, OTHER)
    assert_close(torch.jit.trace(layer, (queries, keys, TRACED))(queries, keys, OTHER), expected)
    assert_close(vmap(layer)(queries[:, None], keys[:, None], OTHER[:, None])[:, 0], expected)


def test_the_torchscript_onnx_exporter_passes_a_recurrent_attention_its_keywords():
    pytest.importorskip("onnx")
    layer, file = fastattn.nn.BahdanauAttention(4, device=DEVICE), io.BytesIO()
    inputs = randn(2, 4, grad=False), randn(2, 4, 4, grad=False)
    torch.onnx.export(layer, inputs, file, kwargs={"key_padding_mask": TRACED}, dynamo=False)
    expected = layer(*inputs, key_padding_mask=OTHER)[0]
    assert_close(run_onnx(file.getvalue(), (*inputs, OTHER)), expected)


class Selecting(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, keep, *inputs):
        return self.model(*(given[keep] for given in inputs))


@pytest.mark.parametrize("kind", ["MultiheadAttention", "Transformer", "LuongAttention"])
def test_a_batch_that_depends_on_data_is_exported(backend, kind):
    mask = padding([4, 2, 3], 4)
    if kind == "LuongAttention":
        model = Decoding(score="concat", alignment="local-p")
        inputs = randn(3, 2, 4, grad=False), randn(3, 4, 4, grad=False), mask
    else:
        inputs = arguments(kind, mask)
        model = Called(fastattn.convert(twins(kind, layers=1, heads=1)[0], unpad=True), inputs)
    model, inputs = Selecting(model), distinct(inputs)
    first, other = torch.tensor([[True, True, False], [False, False, True]], device=DEVICE)
    exported = torch.export.export(model, (first, *inputs)).module()
    for keep in (other, torch.ones_like(first)):
        assert_close(exported(keep, *inputs), model(keep, *inputs))
