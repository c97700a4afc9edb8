"""Calls that once gave a wrong result in silence, or lost their gain. Public names only."""

from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import torch
from torch.distributed._composable import checkpoint as composable_checkpoint
from torch.utils.checkpoint import checkpoint

import fastattn
from fastattn.testing.operations import OPERATIONS
from fastattn.testing.operations.entry import Sample
from tests.helpers import DEVICE, randn
from tests.plans.helpers import op_by_op, traces


def negated(tensor):
    """The same values, which memory holds with the other sign."""
    flagged = torch._neg_view(-tensor.detach())
    return flagged.requires_grad_(tensor.requires_grad)


def unchanged(tensor):
    return tensor


def layer(dropout=0.0, **options):
    return fastattn.nn.TransformerEncoderLayer(
        16, 1, 32, dropout, batch_first=True, device=DEVICE, **options
    )


@pytest.mark.parametrize("name", OPERATIONS)
def test_every_function_reads_negated_tensors(backend, name):
    source, target = randn(2, 4, 16, grad=False), randn(2, 3, 16, grad=False)
    padding = torch.arange(4, device=DEVICE) >= torch.tensor([[4], [3]], device=DEVICE)
    example = OPERATIONS[name].example(Sample(source, target, padding, randn, 0.0))
    floats = [key for key, each in example.items() if getattr(each, "requires_grad", False)]

    def run(flag_input, flag_gradient):
        leaves = {key: flag_input(example[key].detach().requires_grad_()) for key in floats}
        output = getattr(fastattn, name)(**example | leaves)
        output = output[0] if isinstance(output, tuple) else output
        incoming = flag_gradient(output.detach().cos())
        return output, torch.autograd.grad(output, [*leaves.values()], incoming, allow_unused=True)

    expected = run(unchanged, unchanged)  # which also warms the plan
    torch.testing.assert_close(run(negated, unchanged), expected)
    torch.testing.assert_close(run(unchanged, negated), expected)


@pytest.mark.parametrize("norm_first", [False, True])
def test_a_loss_through_a_conjugate_keeps_the_gradients_signs(backend, norm_first):
    model, x, other = layer(norm_first=norm_first), randn(1, 3, 16), randn(1, 3, 16, grad=False)
    leaves = [x, *model.parameters()]
    expected = torch.autograd.grad((model(x) * -other).sum(), leaves)  # which also warms the plan
    loss = (torch.complex(other, model(x)).conj() * torch.complex(0 * other, -other)).real.sum()
    torch.testing.assert_close(torch.autograd.grad(loss, leaves), expected, atol=1e-5, rtol=1e-4)
    flagged = torch.autograd.grad(model(x), leaves, negated(-other))
    torch.testing.assert_close(flagged, expected, atol=1e-5, rtol=1e-4)
    torch.testing.assert_close(model(negated(x)), model(x))


@pytest.mark.parametrize("kind", ["LuongAttention", "BahdanauAttention"])
def test_a_recurrent_step_on_negated_tensors(backend, kind):
    model = getattr(fastattn.nn, kind)(16).to(DEVICE)
    source, query, incoming = randn(2, 5, 16), randn(2, 1, 16), randn(2, 1, 16, grad=False)

    def run(flag):
        leaves = flag(source), flag(query)
        memory = model.prepare(leaves[0])
        model(query, memory)[0].backward(incoming, retain_graph=True, inputs=[query])
        output = model(leaves[1], memory)[0]
        return output, *torch.autograd.grad(output, leaves, flag(incoming))

    torch.testing.assert_close(run(negated), run(unchanged))


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize(
    ("forward", "backward", "inner"),
    [
        ("triton", None, None),
        ("reference", "triton", None),
        (None, "triton", None),
        ("triton", None, "reference"),
        ("reference", None, "triton"),
    ],
)
def test_a_checkpoint_recomputes_on_its_first_passes_backend(reentrant, forward, backward, inner):
    first, second, x = layer(0.3), layer(0.3), randn(1, 3, 16)

    def block(name):
        return fastattn.use_backend(name) if name else nullcontext()

    def both(x):
        with block(inner):
            x = first(x)
        return second(x)

    def gradient(run):
        torch.manual_seed(1)
        x.grad = None
        with block(forward):
            output = run(x)
        with block(backward):
            (output * x.detach()).sum().backward()
        return x.grad

    once = partial(checkpoint, both, use_reentrant=reentrant)
    expected = gradient(both)
    for run in (once, partial(checkpoint, once, use_reentrant=False)):
        torch.testing.assert_close(gradient(run), expected, atol=1e-5, rtol=1e-4)


class HandWritten(torch.autograd.Function):
    @staticmethod
    def forward(state, function, x):
        state.function, state.x = function, x
        return function(x)

    @staticmethod
    @torch.enable_grad()
    def backward(state, grad):
        torch.manual_seed(1)
        x = state.x.detach().requires_grad_()
        return None, *torch.autograd.grad(state.function(x), x, grad)


CHECKPOINTS = {
    "compiled, reentrant": lambda f: partial(checkpoint, compiled(f), use_reentrant=True),
    "compiled": lambda f: partial(checkpoint, compiled(f), use_reentrant=False),
    "composable": composable_checkpoint,
    "hand-written": lambda f: partial(HandWritten.apply, f),
}


@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_so_does_any_other_kind_of_checkpoint(kind):
    model, x = layer(0.3), randn(1, 3, 16)

    def gradient(run):
        torch.manual_seed(1)
        x.grad = None
        with fastattn.use_backend("reference" if x.is_cuda else "triton"):
            output = run(x)
        (output * x.detach()).sum().backward()
        return x.grad

    expected = gradient(model)
    torch.testing.assert_close(gradient(CHECKPOINTS[kind](model)), expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("norm_first", [False, True])
def test_a_dropout_rate_follows_a_schedule_on_one_plan(kernels, norm_first):
    model = fastattn.nn.TransformerEncoder(layer(0.1, norm_first=norm_first), 2, None, False)
    x, attention = randn(1, 3, 16), fastattn.nn.MultiheadAttention(16, 1, device=DEVICE)
    weight, target = randn(4, 16), torch.arange(3, device=DEVICE)[None]

    def step(rate):
        for module in (*model.modules(), attention):
            for name in ("p", "dropout"):
                if isinstance(getattr(module, name, None), float):
                    setattr(module, name, np.float64(rate))
        torch.manual_seed(1)
        hidden = model(x)
        hidden = attention(hidden, hidden, hidden)[0]
        hidden = fastattn.add_rms_norm(hidden, x, dropout_p=rate)
        loss = fastattn.linear_cross_entropy(hidden, weight, target, label_smoothing=rate)
        return loss, torch.autograd.grad(loss, x)

    step(0.1)
    with traces() as programs:
        scheduled = [step(rate) for rate in (0.2, 0.45)]
    assert not programs
    with op_by_op():
        torch.testing.assert_close(scheduled, [step(rate) for rate in (0.2, 0.45)])


def compiled(function):
    """Compiled code reads no values, as on a GPU."""
    torch.compiler.reset()
    return torch.compile(function, backend="eager", fullgraph=True)


def test_a_sequence_past_max_seqlen_gets_nan(backend):
    x, offsets = randn(17, 1, 16), torch.tensor([0, 3, 9, 12, 17], device=DEVICE)
    output = compiled(fastattn.varlen_attention)(x, x, x, offsets, offsets, 4, 4)
    expected = fastattn.varlen_attention(x, x, x, offsets, offsets, 6, 6)
    assert output[3:9].isnan().all() and output[12:].isnan().all()
    torch.testing.assert_close((output[:3], output[9:12]), (expected[:3], expected[9:12]))


def test_lengths_in_the_place_of_offsets_give_nan(backend):
    x, lengths = randn(12, 1, 16), torch.tensor([3, 6, 3], device=DEVICE)
    assert compiled(fastattn.varlen_attention)(x, x, x, lengths, lengths, 6, 6).isnan().all()


@pytest.mark.parametrize("keys", [8, 600])
def test_cache_lengths_out_of_range_give_nan(backend, keys):
    query, key = randn(3, 1, 1, 16, grad=False), randn(3, 1, keys, 16, grad=False)
    lengths = torch.tensor([-1, keys, keys + 1], device=DEVICE)
    output = compiled(fastattn.attention)(query, key, key, cache_lengths=lengths)
    assert output[0].isnan().all() and output[2].isnan().all()
    torch.testing.assert_close(output[1], fastattn.attention(query, key, key)[1])
