"""Results and scratch buffers past 2**31 elements, whose offsets must have 64 bits.

Only the last program of each launch runs, which has the largest offsets. The inputs are one row
expanded, and pages that are never touched cost nothing.
"""

from unittest import mock

import numpy as np
import pytest
import torch

import fastattn
from fastattn.functional.local_attention import local_attention
from fastattn.kernels.common.device import Gpu, targeting

pytestmark = pytest.mark.interpreter

BATCH = 2**29 + 1  # of sentences that hold 2 x 2 numbers


@pytest.fixture(autouse=True)
def last_programs(kernels, monkeypatch):
    """Runs each launch's last program, and fails any int32 product that wraps."""
    from triton.runtime import interpreter

    builder, run = interpreter.interpreter_builder, interpreter.GridExecutor.__call__
    multiply = builder.create_mul

    def last_program(self, *args, **kwargs):
        grid, self.grid = (*self.grid, 1, 1)[:3], (1,)

        def choose(*_):
            builder.grid_dim, builder.grid_idx = grid, tuple(size - 1 for size in grid)

        with mock.patch.object(builder, "set_grid_idx", choose):
            run(self, *args, **kwargs)

    def checked_multiply(a, b):
        product = multiply(a, b)
        if product.data.dtype == np.int32:
            assert (product.data == a.data.astype(np.int64) * b.data).all(), "an offset wrapped"
        return product

    def unmultiplied(*operands, out=None):
        left, right = operands[-2:]
        return left.new_empty((*left.shape[:-1], right.shape[-1])) if out is None else out

    monkeypatch.setattr(interpreter.GridExecutor, "__call__", last_program)
    with (
        mock.patch.object(builder, "create_mul", checked_multiply),
        mock.patch.multiple(torch, mm=unmultiplied, addmm=unmultiplied, bmm=unmultiplied),
    ):
        yield


def repeated(rows, *shape, dtype=torch.float16, grad=True):
    return torch.randn(shape, dtype=dtype).expand(rows, *shape).requires_grad_(grad)


def differentiate(outputs, inputs):
    incoming = [repeated(*t.shape, dtype=t.dtype, grad=False) for t in outputs]
    torch.autograd.grad(outputs, inputs, incoming)


@pytest.mark.parametrize("norm", [fastattn.add_layer_norm, fastattn.add_rms_norm])
def test_norms(kernels, norm):
    x = repeated(2 * BATCH, 2)
    with targeting(Gpu(90, sms=2**14)):  # so that backward's last program has few tiles
        differentiate(norm(x, None, dropout_p=0.1, return_sum=True), [x])
    assert kernels == ["layer_norm_forward", "layer_norm_backward"]


def test_feed_forward(kernels):
    """In float32 a program takes one tile, so the last has few to go through."""
    shapes = (2**17 + 1, 16), (2**14, 16), (2**14,), (16, 2**14)
    inputs = [torch.zeros(shape, requires_grad=True) for shape in shapes]
    differentiate([fastattn.feed_forward(*inputs, None, activation="silu")], inputs)
    assert kernels == ["feed_forward_forward", "feed_forward_backward", "column_sums"]


def test_gated_feed_forward(kernels):
    shapes = (2**17 + 1, 16), (2**14, 16), (2**14, 16), (16, 2**14)
    inputs = [torch.zeros(shape, requires_grad=True) for shape in shapes]
    differentiate([fastattn.gated_feed_forward(*inputs)], inputs)
    assert kernels == ["feed_forward_forward", "feed_forward_backward"]


def test_linear_cross_entropy(kernels, monkeypatch):
    monkeypatch.setattr("fastattn.kernels.cross_entropy.chunk_rows", lambda *_: 2**17)
    x, weight = repeated(2**17, 1), repeated(2**14 + 1, 1, grad=False)
    fastattn.linear_cross_entropy(x, weight, torch.zeros(2**17, dtype=torch.int64))
    assert kernels == ["copies", "cross_entropy_rows", "cross_entropy_total"]


@pytest.mark.parametrize(("wanted", "last"), [(slice(3), "short"), (slice(1, 3), "key_value")])
def test_attention(kernels, wanted, last):
    inputs = [repeated(BATCH, 1, 2, 2, grad=False) for _ in range(3)]
    leaves = [tensor.requires_grad_() for tensor in inputs[wanted]]
    differentiate(fastattn.attention(*inputs, need_weights=True), leaves)
    assert kernels[-1] == f"attention_grad_{last}"


@pytest.mark.parametrize("local", [False, True], ids=["additive", "local"])
def test_rnn_attention(kernels, local):
    inputs, score_weight = [repeated(BATCH, 2, 2) for _ in range(3)], torch.ones(2).half()
    if local:
        outputs = local_attention(*inputs, score_weight, half_window=1, need_weights=True)
    else:
        outputs = fastattn.additive_attention(*inputs, score_weight, need_weights=True)
    differentiate(outputs, inputs)
    assert kernels[-1] == ("window_gather" if local else "additive_gradients")
