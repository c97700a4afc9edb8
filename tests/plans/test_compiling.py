"""How many kernels a first epoch compiles, and how they come to be loaded."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

import fastattn
from benchmarks import families
from fastattn.plans import plan
from fastattn.testing import dry_launch

pytestmark = pytest.mark.dry


def an_epoch_of_t5(unpad):
    """Each side's longest sentence is anything from 5 to 200 tokens. Nothing is really compiled."""
    import triton

    model = fastattn.convert(families.build("t5", 3, 64, 1, dropout=0.1), unpad=unpad)
    draw, kernels = random.Random(0), set()
    longest = [5, 13, 16, 25, 32, 45, 64, 67, 128, 200]

    def note(kernel, *args, grid, warmup, **options):
        binder = kernel.device_caches[90][-1]
        kernels.add((kernel.fn, str(binder(*args, **options)[1:])))
        return mock.NonCallableMock(spec=["run", "function", "packed_metadata"])

    with mock.patch.object(triton.JITFunction, "run", note):
        for tops in ((a, b) for a in longest for b in longest):
            sides = [[top, *draw.choices([5, 5, top - 1], k=3)] for top in tops]
            with torch.autocast("cpu", torch.bfloat16):
                loss = model(**families.batch(model, *sides), use_cache=False).loss
            loss.backward()
    plan.forget()
    assert 20 < len(kernels) <= 36, sorted(function.__name__ for function, _ in kernels)


@pytest.mark.slow
@pytest.mark.parametrize("unpad", [False, True])
def test_an_epoch_of_t5_compiles_few_kernels(unpad):
    dry_launch.compiled(90, an_epoch_of_t5, unpad)


def two_kernels_that_wait_for_each_other():
    """Those of the norm's backward plan. One after the other, the first would break the barrier."""
    import triton.compiler

    barrier, compile = threading.Barrier(2, timeout=60), triton.compiler.compile

    met = []

    def meet(*args, **options):
        met.append(barrier.wait())
        return compile(*args, **options)

    from fastattn.kernels.common import launching
    from fastattn.kernels.common.column_sums import column_sums
    from fastattn.kernels.layer_norm import layer_norm_backward

    x, weight = (torch.ones(shape, requires_grad=True) for shape in ((3, 56), (56,)))
    output = fastattn.add_layer_norm(x, None, weight)
    kernels = layer_norm_backward, column_sums
    for kernel in kernels:
        kernel.device_caches[90][0].clear()  # an earlier test may have compiled it
    launching._requested.clear()
    with mock.patch.object(kernels[0], "compile", meet):
        with mock.patch.object(kernels[1], "compile", meet):
            output.backward(x)
    assert sorted(met) == [0, 1]


@pytest.mark.portable
def test_a_plans_kernels_compile_together():
    kernels = dry_launch.compiled(90, two_kernels_that_wait_for_each_other)
    assert {"layer_norm_backward", "column_sums"} <= {kernel.name for kernel in kernels}


def first_calls_on_four_threads():
    """Triton makes a kernel's launcher, and only then loads it. Here that takes a while."""
    load, x = dry_launch.DryDriver.load_binary, torch.ones(3, 88)

    def slowly(*args):
        time.sleep(0.3)
        return load(*args)

    def call(delay):
        time.sleep(delay)
        fastattn.add_layer_norm(x, None)

    call(0)  # compiles it, so that the threads only have to load it
    from fastattn.kernels.layer_norm import layer_norm_forward

    layer_norm_forward.device_caches[90][0].clear()
    plan.forget()
    with mock.patch.object(dry_launch.DryDriver, "load_binary", slowly):
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(call, (0, 0.1, 0.2, 0.25)))


def test_no_thread_launches_a_kernel_that_another_is_still_loading():
    kernels = dry_launch.compiled(90, first_calls_on_four_threads)
    assert sum(kernel.launches for kernel in kernels) == 5
