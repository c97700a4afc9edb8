"""The norms, the feed-forwards and the loss, held to the accuracy rule."""

from contextlib import nullcontext
from unittest import mock

import torch

import fastattn
from fastattn.functional.layer_norm import seeded_add_norm
from fastattn.kernels import cross_entropy as loss_kernels
from fastattn.kernels import layer_norm as layer_norm_kernels
from fastattn.kernels.common import matmul
from fastattn.kernels.common.device import Gpu
from fastattn.reference.feed_forward import ACTIVATIONS
from fastattn.testing.accuracy import assert_accurate
from tests.functional import (
    test_add_norm,
    test_cross_entropy,
    test_feed_forward,
    test_gated_feed_forward,
    test_layer_norm,
    test_rms_norm,
)
from tests.helpers import DEVICE, LAYOUTS, laid_out, randn


def add_layer_norm(c):
    backend, dtype = c.backend(), c.dtype()
    width = c.size("width", 600, 1, 2, 1024, 2049, 8193)
    shape = *_rows(c, 3 if width > 600 else 20), width
    inputs = test_layer_norm.operands(*shape, dtype=dtype)
    mixture = c.one_of("float32", "nothing", "nothing", "parameters", "residual too")
    if mixture != "nothing":
        inputs |= {"weight": randn(width), "bias": randn(width)}
    if mixture == "residual too":
        inputs["residual"] = randn(*shape, scale=c.one_of("size", 1.0, 100.0))
    inputs = c.varied(_without(c, inputs, "residual", "weight", "bias"))
    function = c.with_strided_gradients(fastattn.add_layer_norm)
    with c.settings(backend), _gpu(c, layer_norm_kernels):
        test_layer_norm.check(
            inputs, function, eps=c.one_of("eps", 1e-5, 1e-6, 0.1),
            dropout_p=_dropout(c, backend), return_sum=c.flag("return_sum"),
        )  # fmt: skip


def add_rms_norm(c):
    backend, dtype = c.backend(), c.dtype()
    width = c.size("width", 600, 1, 2, 1024, 2049, 8193)
    shape = *_rows(c, 3 if width > 600 else 20), width
    inputs = test_rms_norm.operands(*shape, dtype=dtype)
    if c.flag("another weight dtype"):
        inputs["weight"] = randn(width, dtype=c.dtype())
    if c.rarely("float32 residual"):
        inputs["residual"] = randn(*shape, scale=c.one_of("size", 1.0, 100.0))
    inputs = c.varied(_without(c, inputs, "residual", "weight"))
    function = c.with_strided_gradients(fastattn.add_rms_norm)
    with c.settings(backend), _gpu(c, layer_norm_kernels):
        test_rms_norm.check(
            inputs, function, eps=c.one_of("eps", 1e-5, 1e-6, 0.1),
            dropout_p=_dropout(c, backend), return_sum=c.flag("return_sum"),
        )  # fmt: skip


def add_norm(c):
    backend, dtype, norm = c.backend(), c.dtype(), c.one_of("norm", "layer", "rms", None)
    width = c.size("width", 600, 2, 1024, 2049, 8193)
    shape = *_rows(c, 3 if width > 600 else 20), width
    inputs = test_add_norm.operands(*shape, norm=norm, dtype=dtype)
    if c.flag("float32 stream"):
        inputs |= {n: randn(*t.shape) for n, t in inputs.items() if n not in ("x", "norm")}
    inputs = c.varied(_without(c, inputs, *(n for n in inputs if n not in ("x", "norm"))))
    options = {"scale": c.one_of("scale", 1.0, 0.22, -3.0), "dropout_p": _dropout(c, backend)}
    options["drop_path_p"] = c.one_of("drop_path_p", 0.0, 0.3)
    options["offset"] = inputs.get("weight") is not None and c.flag("offset")
    options["return_sum"] = norm is not None and c.flag("return_sum")
    with c.settings(backend), _gpu(c, layer_norm_kernels):
        test_add_norm.check(inputs, c.with_strided_gradients(seeded_add_norm), **options)


def feed_forward(c):
    backend, dtype, unit = c.backend(), c.dtype(), c.one_of("widths' unit", 16, 16, 1)
    widths = [unit * c.size(name, 160 // unit) for name in ("width", "hidden", "out")]
    inputs = test_feed_forward.operands(_rows(c, 70), *widths, dtype)
    inputs = _without(c, inputs, "b1", "b2")
    if c.flag("strided"):  # few such calls are fused
        inputs = c.varied(inputs)
    function = c.with_strided_gradients(fastattn.feed_forward)
    with c.settings(backend), _gpu(c, matmul):
        test_feed_forward.check(
            inputs, function, activation=c.one_of("activation", *ACTIVATIONS),
            dropout_p=_dropout(c, backend),
        )  # fmt: skip


def gated_feed_forward(c):
    backend, dtype, unit = c.backend(), c.dtype(), c.one_of("widths' unit", 16, 16, 1)
    widths = [unit * c.size(name, 160 // unit) for name in ("width", "hidden", "out")]
    inputs = test_gated_feed_forward.operands(_rows(c, 70), *widths, dtype)
    if c.flag("biases"):
        inputs = test_gated_feed_forward.with_biases(inputs)
        inputs = _without(c, inputs, "b_gate", "b_up", "b_down")
    if c.flag("strided"):  # few such calls are fused
        inputs = c.varied(inputs)
    function = c.with_strided_gradients(fastattn.gated_feed_forward)
    with c.settings(backend), _gpu(c, matmul):
        test_gated_feed_forward.check(
            inputs, function, activation=c.one_of("activation", *ACTIVATIONS),
            dropout_p=_dropout(c, backend),
        )  # fmt: skip


def packed_feed_forward(c):
    backend, dtype, unit = c.backend(), c.dtype(), c.one_of("widths' unit", 16, 16, 1)
    widths = [unit * c.size(name, 160 // unit) for name in ("width", "hidden", "out")]
    inputs = test_gated_feed_forward.packed_operands(_rows(c, 70), *widths, dtype)
    if c.flag("transposed"):
        inputs |= {name: laid_out(inputs[name], "transposed") for name in ("w1", "w2")}
    inputs = _without(c, inputs, "b1", "b2")
    if c.rarely("strided"):
        inputs = c.varied(inputs)
    function = c.with_strided_gradients(test_gated_feed_forward.packed_feed_forward)
    with c.settings(backend), _gpu(c, matmul):
        test_gated_feed_forward.check_packed(
            inputs, function, activation=c.one_of("activation", *ACTIVATIONS),
            packed=c.one_of("packed", "gate_up", "up_gate"), dropout_p=_dropout(c, backend),
        )  # fmt: skip


def linear_cross_entropy(c):
    backend, dtype, tokens = c.backend(), c.dtype(), (c.size("batch", 2), c.size("length", 20))
    vocabulary, width = c.size("vocabulary", 300, 1, 2, 4096, 4097), c.size("width", 40)
    ignore_index = c.one_of("ignore_index", -100, 0, vocabulary)
    target = torch.randint(vocabulary, tokens, device=DEVICE)
    ignored = c.one_of("ignored", 0.0, 0.3, 1.0)
    target[torch.rand(tokens, device=DEVICE) < ignored] = ignore_index
    if counted := ignored < 1 and ignore_index != vocabulary - 1:  # the mean of nothing is NaN
        target[0, 0] = vocabulary - 1
    inputs = {
        "x": randn(*tokens, width, dtype=dtype, scale=c.one_of("size", 1.0, 1.0, 5.0)),
        "weight": randn(vocabulary, width, dtype=dtype, scale=0.3),
        "bias": randn(vocabulary, dtype=dtype),
        "target": target.to(c.one_of("target dtype", torch.int64, torch.int32)),
        "label_smoothing": c.one_of("label_smoothing", 0.0, 0.1, 1.0),
        "ignore_index": ignore_index,
        "reduction": c.one_of("reduction", "sum", "none", *["mean"] * 2 * counted),
    }
    inputs, rows = c.varied(_without(c, inputs, "bias"), LAYOUTS), c.one_of("chunk", 128, 8, 3)
    with c.settings(backend), mock.patch.object(loss_kernels, "chunk_rows", lambda *_: rows):
        inputs["z_loss"] = c.one_of("z_loss", 0.0, 0.0, 1e-4, 0.5)
        if c.flag("class_weight"):
            inputs |= c.varied({"class_weight": 3 * torch.rand(vocabulary, device=DEVICE)})
        inputs["softcap"] = c.one_of("softcap", None, None, 1.5, 30)
        assert_accurate(fastattn.linear_cross_entropy, test_cross_entropy.formula, inputs)


def _rows(c, most):
    return tuple(
        c.size("axis", limit, 0) for limit in (most, 2, 2)[: c.number("leading axes", 0, 3)]
    )


def _without(c, inputs, *optional):
    return inputs | {name: None for name in optional if c.one_of(f"no {name}", False, False, True)}


def _dropout(c, backend):
    return c.one_of("dropout_p", 0.0, 0.0, 0.1, 0.5, 1.0) if backend == "triton" else 0.0


def _gpu(c, kernels):
    """With one SM, a small call takes a large one's tiles, and several a program."""
    if not c.flag("one SM"):
        return nullcontext()
    real = kernels.gpu
    return mock.patch.object(kernels, "gpu", lambda device: Gpu(real(device).family, 1))
