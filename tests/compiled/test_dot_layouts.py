"""No kernel has the layout that Triton miscompiles: a dot with `4 * kWidth` above its depth.

Half of such a dot's terms count twice (triton#10645). It shows in the TTGIR, so this also covers
sm_100 and the Tritons whose PTX the runner can't execute. Compiling stops at the pass that
chooses `kWidth`.
"""

import re
from contextlib import contextmanager, suppress
from itertools import product
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl
from triton._C.libtriton import passes
from triton.backends.nvidia.compiler import CUDABackend

import fastattn
from fastattn.kernels.attention import tiles
from fastattn.kernels.common import device, launching
from fastattn.kernels.common.dropout import dropout_argument, keep_for_matmul, load_seed
from fastattn.plans import plan
from fastattn.testing import dry_launch
from fastattn.testing.accuracy import tf32
from tests.helpers import ARCHITECTURES

LEFT_OPERAND = re.compile(r"tensor<\d+x(\d+)x\w+, #ttg\.dot_op<\{opIdx = 0, [^>]*kWidth = (\d+)")
DTYPES = torch.bfloat16, torch.float32
KERNELS = {
    "forward": ["forward"],
    "grad_query": ["grad_query"],
    "grad_key_value": ["grad_key_value"],
    "grad_short": ["grad_short"],
    "scores": ["weights", "grad_bias"],
}


class Lowered(Exception):
    """Leaves the compiler."""


@contextmanager
def scanned(arch, names):
    """Yields a list that gains the TTGIR of each launch of these kernels. Nothing runs."""
    modules, run = [], launching.launch_now
    make_ttgir, lay_out_dots = CUDABackend.make_ttgir, passes.ttgpuir.add_accelerate_matmul

    def up_to_the_dots(module, *rest):
        def stop(pipeline):
            lay_out_dots(pipeline)
            pipeline.run(module, "scan")
            modules.append(str(module))
            raise Lowered

        with mock.patch.object(passes.ttgpuir, "add_accelerate_matmul", stop):
            make_ttgir(module, *rest)

    def lower(kernel, *rest):
        if kernel.fn.__name__ in names:
            with suppress(Lowered):
                run(kernel, *rest)

    with (
        mock.patch.object(triton.runtime.driver, "_active", dry_launch.DryDriver(arch)),
        mock.patch.object(CUDABackend, "make_ttgir", staticmethod(up_to_the_dots)),
        mock.patch.object(launching, "launch_now", lower),
        mock.patch.object(plan, "_may_replay", lambda _: False),
        triton.knobs.compilation.scope(),
        fastattn.use_backend("triton"),
        tf32(),  # strict float32 takes no tensor cores
    ):
        triton.knobs.compilation.always_compile = True
        yield modules


def miscompiled(modules):
    assert modules and all(re.search(r"tt\.dot|ttng\.\w+_(dot|mma)", each) for each in modules)
    operands = {tuple(map(int, found)) for each in modules for found in LEFT_OPERAND.findall(each)}
    return [(depth, width) for depth, width in operands if 4 * width > depth]


def blank(*shape, dtype):
    return torch.zeros(shape, dtype=dtype, requires_grad=dtype.is_floating_point)


def attention_settings():
    """A call for each tile that each kernel can take. Head dim 16 makes the scores' dots 16 deep.

    The core ones are those with a dot that shallow: Triton picks no `kWidth` above 8.
    """
    settings = {}
    lengths = [*product((648, 55, 25), repeat=2), (13, 25)]
    for arch, kernel, dtype, dim in product(ARCHITECTURES, KERNELS, DTYPES, (16, 64, 128, 256)):
        width = min(dim, 128) if dtype == torch.float32 else dim
        for dense, (queries, keys) in product((True, False), lengths):
            shape = tiles.Shape(arch, width, dtype.itemsize, queries, keys, dense, drops=True)
            sizes, short = tiles.choose(kernel, shape), tiles.choose("grad_short", shape)
            is_short = queries <= short.queries and keys <= short.keys and width == dim
            if kernel.startswith("grad_") and is_short != (kernel == "grad_short"):
                continue
            setting = arch, kernel, dtype, dim, sizes.queries, sizes.keys, sizes.warps
            if dim == 16 and any(seen[:4] == setting[:4] for seen in settings):
                continue  # it shares the tiles of head dim 64
            shallow = sizes.queries == 16 or (dim == 16 and kernel == "grad_short")
            settings.setdefault(
                setting,
                pytest.param(
                    arch, kernel, dtype, dim, queries, keys, dense,
                    id="-".join(map(str, setting)).replace("torch.", ""),
                    marks=[pytest.mark.core] * shallow,
                ),
            )  # fmt: skip
    return settings.values()


@pytest.mark.parametrize(
    ("arch", "kernel", "dtype", "dim", "queries", "keys", "dense"), attention_settings()
)
def test_attention(arch, kernel, dtype, dim, queries, keys, dense):
    """With dropout and every byte load that the setting can meet."""
    query, key = (blank(1, 1, length, dim, dtype=dtype) for length in (queries, keys))
    options = {"dropout_p": 0.1, "key_padding_mask": blank(1, keys, dtype=torch.bool)}
    if dense:
        options["attend_mask"] = blank(queries, keys, dtype=torch.bool)
    if kernel == "scores":
        options |= {"bias": blank(queries, keys, dtype=dtype), "need_weights": True}
    with scanned(arch, [f"attention_{name}" for name in KERNELS[kernel]]) as modules:
        results = fastattn.attention(query, key, key, **options)
        output = results[0] if kernel == "scores" else results
        output.backward(torch.empty_like(output))
    assert not miscompiled(modules)


@pytest.mark.parametrize("dim", [pytest.param(64, marks=pytest.mark.core), 16, 128, 256])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_packed_sentences(arch, dtype, dim):
    x, offsets = blank(40, 1, dim, dtype=dtype), torch.tensor([0, 10, 40])
    with scanned(arch, ["attention_forward", "attention_grad_packed"]) as modules:
        output = fastattn.varlen_attention(x, x, x, offsets, offsets, 30, 30, dropout_p=0.1)
        output.backward(torch.empty_like(output))
    assert not miscompiled(modules)


@pytest.mark.parametrize(("dim", "queries"), [(16, 1), (64, 1), (64, 5), (128, 5), (256, 1)])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_decoding(arch, dtype, dim, queries):
    query, key = blank(1, 4, queries, dim, dtype=dtype), blank(1, 1, 600, dim, dtype=dtype)
    mask = blank(queries, 600, dtype=torch.bool)
    with scanned(arch, ["attention_forward"]) as modules:
        fastattn.attention(query, key, key, attend_mask=mask)
    assert not miscompiled(modules)


@pytest.mark.parametrize("activation", ["relu", "gelu"])
@pytest.mark.parametrize("rows", [16, 4200])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_feed_forward(arch, dtype, rows, activation):
    x, w1, w2 = (blank(*shape, dtype=dtype) for shape in ((rows, 16), (512, 16), (16, 512)))
    with scanned(arch, ["feed_forward_forward", "feed_forward_backward"]) as modules:
        output = fastattn.feed_forward(x, w1, None, w2, None, activation=activation, dropout_p=0.1)
        output.backward(torch.empty_like(output))
    assert not miscompiled(modules)


@pytest.mark.parametrize("rows", [16, 4200])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_gated_feed_forward(arch, dtype, rows):
    x, up, down = (blank(*shape, dtype=dtype) for shape in ((rows, 16), (512, 16), (16, 512)))
    with scanned(arch, ["feed_forward_forward", "feed_forward_backward"]) as modules:
        output = fastattn.gated_feed_forward(x, up, up, down, dropout_p=0.1)
        output.backward(torch.empty_like(output))
    assert len(modules) == 2 and not miscompiled(modules)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_additive_attention(arch, dtype):
    query, key, weight = (blank(*shape, dtype=dtype) for shape in ((1, 9, 64), (1, 9, 64), (64,)))
    with scanned(arch, ["additive_mix"]) as modules:
        padding = blank(1, 9, dtype=torch.bool)
        fastattn.additive_attention(query, key, key, weight, key_padding_mask=padding)
    assert not miscompiled(modules)


@triton.jit
def joined_mask_and_byte_load(a, b, mask, dropout, out):
    rows, steps, columns = tl.arange(0, 16), tl.arange(0, 32), tl.arange(0, 64)
    keep = keep_for_matmul(load_seed(dropout), 0, rows, 0, 64)
    left = tl.where(keep & (tl.load(mask + columns) != 0), tl.load(a + rows)[:, None], 0.0)
    right = tl.load(b + rows[:, None] * 32 + steps)
    tl.store(out + columns[:, None] * 32 + steps, tl.dot(tl.trans(left), right))


@pytest.mark.core
@pytest.mark.skipif(triton.__version__ >= "3.8", reason="the fault is known in Triton 3.6 and 3.7")
def test_the_scan_finds_the_pattern():
    values, mask = torch.zeros(2048, dtype=torch.bfloat16), torch.zeros(64, dtype=torch.bool)
    dropout = dropout_argument(0.1, torch.zeros(1, dtype=torch.int64))
    with scanned(80, ["joined_mask_and_byte_load"]) as modules:
        arguments = values, values, mask, dropout, values
        device.launch(joined_mask_and_byte_load, (1,), values.device, *arguments)
    assert miscompiled(modules) == [(16, 8)]
