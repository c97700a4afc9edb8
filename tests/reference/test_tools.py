"""Every function's reference beside torch's tracers, transforms and checkpoints."""

from functools import partial

import pytest
import torch

import fastattn
from fastattn.functional.local_attention import local_attention
from tests.functional.attention.oracle import as_float, right_padding, tensor
from tests.helpers import DEVICE, randn
from tests.reference.test_growth import on_the_reference, saving_everything  # noqa: F401

pytestmark = [
    pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning"),
    pytest.mark.filterwarnings("ignore:.*(torch.jit.trace|performance drop)"),
]


def heads(x):
    return x.unflatten(2, (2, 4)).transpose(1, 2)


def attention(x, **options):
    return fastattn.attention(*[heads(x)] * 3, **options)


def sdpa(x, mask):
    return fastattn.scaled_dot_product_attention(*[heads(x)] * 3, mask[:, None, None])


def rotary(x, mask):
    heads, angles = x[:, None], (mask[..., None] + WEIGHT[0, :4]).detach()
    query, key = fastattn.apply_rotary(heads, heads, angles.cos(), angles.sin(), key_norm=WEIGHT[0])
    return query + key


def varlen(x, offsets):
    tokens = x.flatten(0, 1).unflatten(1, (2, 4))
    return fastattn.varlen_attention(tokens, tokens, tokens, offsets, offsets, 18, 18, causal=True)


def local(x, lengths, **options):
    return local_attention(x, x, x, half_window=1, lengths=lengths, **options)[0]


def loss(x, target):
    return fastattn.linear_cross_entropy(x, WEIGHT, target, reduction="none", label_smoothing=0.1)


def lengths(sizes):
    return tensor(sizes)


def padding(sizes):
    return right_padding(sizes, 6)


WEIGHT = torch.linspace(-1, 1, 64, device=DEVICE).view(8, 8).sin()

# A function of a (3, 6, 8) input and one other tensor, which is made from three lengths.
CALLS = {
    "padding": (
        lambda x, m: attention(x, key_padding_mask=m, bias=x[:, None, None, :, 0]),
        padding,
    ),
    "float padding": (
        lambda x, m: attention(x, key_padding_mask=m),
        lambda n: as_float(padding(n)),
    ),
    "swallowed row": (
        lambda x, m: attention(x, key_padding_mask=m),
        lambda n: padding([0, *n[1:]]) * -1e9,
    ),
    "attend_mask": (
        lambda x, m: attention(x, attend_mask=m[:, None, None], need_weights=True)[1],
        padding,
    ),
    "cache": (lambda x, n: attention(x, cache_lengths=n, causal=True, softcap=2.0), lengths),
    "window": (lambda x, m: attention(x, key_padding_mask=m, window=(1, 1)), padding),
    "sdpa": (sdpa, padding),
    "varlen": (varlen, lambda n: tensor(n).cumsum(0)),
    "additive": (
        lambda x, m: fastattn.additive_attention(x, x, x, WEIGHT[0], key_padding_mask=m),
        padding,
    ),
    "local-m": (lambda x, n: local(x, n, step=n.sum() % 4), lengths),
    "local-p": (lambda x, n: local(x, n, score_weight=WEIGHT[0], centres=x[..., 0] + 2), lengths),
    "loss": (loss, lambda n: padding(n).long()),
    "layer norm": (lambda x, m: fastattn.add_layer_norm(x, x * ~m[..., None], WEIGHT[0]), padding),
    "RMS norm": (lambda x, m: fastattn.add_rms_norm(x, x * ~m[..., None], WEIGHT[0]), padding),
    "rotary": (rotary, padding),
    "gated": (lambda x, m: fastattn.gated_feed_forward(x * ~m[..., None], *[WEIGHT] * 3), padding),
    "feed-forward": (
        lambda x, m: fastattn.feed_forward(x * ~m[..., None], WEIGHT, None, WEIGHT, WEIGHT[0]),
        padding,
    ),
}
FIRST, SECOND = [6, 6, 6], [2, 5, 3]
each_call = pytest.mark.parametrize(("call", "make"), CALLS.values(), ids=CALLS)


def gradient(output, x):
    return torch.autograd.grad(output.sin().sum(), x)[0]


@pytest.mark.parametrize("name", [name for name in CALLS if name != "loss"])  # torch saves targets
def test_masks_and_lengths_stay_the_callers(name):
    (call, make), x = CALLS[name], randn(3, 6, 8)
    expected = gradient(call(x, make(SECOND)), x)
    output = call(x, edited := make(SECOND))
    edited.copy_(make(FIRST))
    torch.testing.assert_close(gradient(output, x), expected)
    with torch.inference_mode():
        frozen = make(SECOND)
    torch.testing.assert_close(gradient(call(x, frozen), x), expected)


@each_call
def test_no_result_that_a_checkpoint_cached_is_overwritten(call, make):
    x, other = randn(3, 6, 8), make(SECOND)
    cached = saving_everything(call)(x, other)
    torch.testing.assert_close(gradient(cached, x), gradient(call(x, other), x))


@each_call
def test_a_trace_serves_other_values_and_batches(call, make):
    traced = torch.jit.trace(call, (randn(3, 6, 8), make(FIRST)), check_trace=False)
    x, other = randn(4, 6, 8), make([*SECOND, 4])
    torch.testing.assert_close(traced(x, other), call(x, other))


@each_call
def test_torch_func(call, make):
    xs, others = randn(2, 3, 6, 8), torch.stack([make(FIRST), make(SECOND)])
    expected = torch.stack([gradient(call(x, m), x) for x, m in zip(xs, others, strict=True)])
    per_sample = torch.func.vmap(torch.func.grad(lambda x, m: call(x, m).sin().sum()))
    torch.testing.assert_close(per_sample(xs, others), expected)
    jacobian = torch.func.jacrev(lambda x: call(x, others[1]).sin().flatten()[:3])(xs[1])
    first = partial(torch.autograd.grad, call(xs[1], others[1]).sin().flatten()[:3].sum())
    torch.testing.assert_close(jacobian.sum(0), first(xs)[0][1])


@pytest.mark.parametrize("name", CALLS)
def test_export_with_a_batch_that_depends_on_data(name):
    call, make = CALLS[name]

    class Kept(torch.nn.Module):
        def forward(self, x, other, keep):
            rows = keep.nonzero()[:, 0]
            return call(x[rows], other if name == "varlen" else other[rows])

    x = randn(3, 6, 8, grad=False)
    program = torch.export.export(Kept(), (x, make(FIRST), tensor([True] * 3))).module()
    inputs = x, make(SECOND), tensor([True, False, True])
    torch.testing.assert_close(program(*inputs), Kept()(*inputs))
