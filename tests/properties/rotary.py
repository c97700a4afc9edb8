"""Rotary positions and the norms of queries and keys, held to the accuracy rule."""

from contextlib import nullcontext
from functools import partial

import fastattn
from fastattn.kernels.common.device import Gpu, gpu, targeting
from fastattn.testing.accuracy import assert_accurate
from tests.functional import test_rotary
from tests.helpers import DEVICE


def apply_rotary(c):
    backend, (heads, key_heads, dim, r) = c.backend(), _sizes(c)
    batch = c.one_of("batch", None, 1, 2, 3)
    tables = c.one_of("tables' batch", (), (1,), (batch,)) if batch else ()
    length = c.size("length", 20, 0)
    inputs = test_rotary.operands(batch, heads, key_heads, length, dim, r, c.dtype(), tables=tables)
    if c.flag("another dtype of tables"):
        dtype = c.dtype()
        inputs |= {name: inputs[name].to(dtype) for name in ("cos", "sin")}
    inputs |= {name: None for name in ("query_norm", "key_norm") if c.flag(f"no {name}")}
    function = c.with_strided_gradients(fastattn.apply_rotary)
    with c.settings(backend), _gpu(c):
        test_rotary.check(
            c.varied(inputs), function, interleaved=c.flag("interleaved"),
            eps=c.one_of("eps", 1e-6, 0.1),
        )  # fmt: skip


def rotated_heads(c):
    backend, (heads, key_heads, dim, r) = c.backend(), _sizes(c)
    inputs = test_rotary.layer_operands(
        (*c.one_of("batch", (), (1,), (2,)), c.size("length", 20)),
        dim,
        c.one_of("r", r, r, None),
        normalises=c.one_of("normalises", True, True, False),
        weights=not c.rarely("no weights"),
        across_heads=c.flag("across heads"),
        dtype=c.dtype(),
        heads=(heads, key_heads, key_heads),
        interleaved=c.flag("interleaved"),
        offset=c.one_of("offset", 0.0, 1.0),
    )
    function = partial(test_rotary.layer_heads, stacked=not c.rarely("three projections"))
    with c.settings(backend), _gpu(c):
        function = c.with_strided_gradients(function)
        assert_accurate(function, test_rotary.layer_formula, c.varied(inputs))


def _sizes(c):
    """The heads, the key heads, their dim, and how much of it turns. A head has at least a pair."""
    dim = max(c.one_of("unit", 1, 2, 8) * c.size("dim", 12, 64), 2)
    r = 2 * c.number("pairs", 0, dim // 2) if c.flag("partial") else dim // 2 * 2
    return c.size("heads", 7), c.size("key heads", 3), dim, r


def _gpu(c):
    """With one SM, a program of backward takes several tiles."""
    return targeting(Gpu(gpu(DEVICE).family, 1)) if c.flag("one SM") else nullcontext()
