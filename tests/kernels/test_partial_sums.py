"""A parameter's gradient is summed in float32, however many programs or chunks share the rows.

One rounding of each part would pass the accuracy rule on random inputs. It shows where the parts
cancel, as they do near a minimum. So each row comes three times, with gradients that sum to zero.
"""

import torch

import fastattn
from tests.helpers import DEVICE, randn


def half(*shape, grad=False):
    return randn(*shape, dtype=torch.bfloat16, grad=grad)


def assert_cancels(function, rows, parameters, factors=(1, 1, -2)):
    """Scaling by a power of 2 changes no rounding, so a row's terms cancel exactly."""
    count = len(rows[0])
    order = torch.randperm(3 * count, device=DEVICE)
    output = function(*(tensor[order % count] for tensor in rows))
    signs = torch.randn(count, *output.shape[1:], device=DEVICE).sign().to(output)
    incoming = torch.cat([factor * signs for factor in factors])[order]
    gradients = torch.autograd.grad(output, parameters, incoming, retain_graph=True)
    uncancelled = torch.autograd.grad(output, parameters, signs[order % count])
    for gradient, size in zip(gradients, uncancelled, strict=True):
        assert gradient.float().norm() < 1e-5 * size.float().norm()


def test_add_layer_norm(kernels):
    weight, bias = half(64, grad=True), half(64, grad=True)
    assert_cancels(
        lambda x: fastattn.add_layer_norm(x, None, weight, bias), [half(30, 64)], [weight, bias]
    )


def test_add_rms_norm(kernels):
    weight = half(64, grad=True)
    assert_cancels(lambda x: fastattn.add_rms_norm(x, None, weight), [half(30, 64)], [weight])


def test_apply_rotary(kernels):
    weight = half(64, grad=True)

    def query(heads, table):
        return fastattn.apply_rotary(heads, heads, table, table, query_norm=weight)[0]

    assert_cancels(query, [half(30, 3, 64), half(30, 64)], [weight])


def test_feed_forward(kernels):
    w1, b1, w2 = half(32, 16), half(32, grad=True), half(16, 32)
    assert_cancels(lambda x: fastattn.feed_forward(x, w1, b1, w2, None), [half(50, 16)], [b1])


def test_linear_cross_entropy(kernels, monkeypatch):
    monkeypatch.setattr("fastattn.kernels.cross_entropy.chunk_rows", lambda *_: 8)
    weight, bias = half(20, 16, grad=True), half(20, grad=True)
    assert_cancels(
        lambda x, target: fastattn.linear_cross_entropy(x, weight, target, bias, reduction="none"),
        [half(8, 16), torch.randint(20, (8,), device=DEVICE)],
        [weight, bias],
    )


def test_attention(kernels):
    bias, sinks = half(4, 4, grad=True), half(1, grad=True)
    assert_cancels(
        lambda x: fastattn.attention(x, x, x, bias=bias, sinks=sinks),
        [half(4, 1, 4, 4)],  # three programs: two opposite parts would round alike
        [bias, sinks],
    )


def test_additive_attention(kernels):
    """Here a part is one row, so the factors must make the copies round differently."""
    score_weight, keys = half(16, grad=True), half(1, 5, 16)

    def weights(query):
        key = keys.expand(len(query), -1, -1)
        return fastattn.additive_attention(query, key, key, score_weight, need_weights=True)[1]

    for queries in (1, 2):
        assert_cancels(weights, [half(1, queries, 16)], [score_weight], factors=(1, 2, -3))
