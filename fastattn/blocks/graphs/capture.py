"""Capturing a CUDA graph, with torch's generator and allocator left usable whatever happens.

`torch.cuda.graph` promises neither, as it expects a program to end if its capture fails.
"""

import gc
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import cache
from typing import Any

import torch
from torch import Tensor

from fastattn import internals
from fastattn.backend import reaches_kernels

# From 2.13, each capture has its own generator state, separate from the one that other code uses.
CAPTURE_LOCKS_GENERATOR = torch.__version__ < "2.13"  # compared as versions

DRAWS = (
    "PyTorch's attention draws its own dropout masks, as it does for a padded batch in float32: "
    "use autocast or TF32"
)

_capturing = threading.Lock()  # a capture would take in another thread's work on the side stream


def why_not_on(x: Tensor) -> str | None:
    if not (x.is_cuda and reaches_kernels(x)):
        return "its layers don't run on a GPU's kernels"
    if torch.cuda.current_stream(x.device) != torch.cuda.default_stream(x.device):
        return "the call is not on the default stream"  # graphs share cuBLAS's workspace
    return None


def memory_of(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).total_memory


def record(
    passes: Sequence[Callable[[], None]], device: torch.device, drops: bool
) -> tuple[list[Callable[[], None]], int]:
    """A replay of each pass, and the bytes of the memory pool that they share.

    A warm-up first compiles the kernels. `drops` says that the passes have dropout.
    """
    with on_side_stream(device), without_autocast_cache():
        with _refusing_draws() if drops else nullcontext():
            for work in passes:
                work()
        pool = torch.cuda.graph_pool_handle()
        graphs = [capture(work, pool) for work in passes]
    segments = (s for s in torch.cuda.memory_snapshot() if s["segment_pool_id"] == pool)
    return [graph.replay for graph in graphs], sum(s["total_size"] for s in segments)


@contextmanager
def on_side_stream(device: torch.device) -> Iterator[None]:
    """Where graphs warm up and are captured, in turn with the current stream's work."""
    with _capturing, torch.cuda.device(device), _without_collection():
        (side, pool), main = _side_of(device), torch.cuda.current_stream()
        side.wait_stream(main)
        try:
            with torch.cuda.stream(side):
                _make_workspaces(pool)
                yield
        finally:
            main.wait_stream(side)


def capture(work: Callable[[], None], pool: Any = None) -> torch.cuda.CUDAGraph:
    """The graph of `work`, which draws no random numbers. Call it `on_side_stream`."""
    graph, pool = torch.cuda.CUDAGraph(), pool or torch.cuda.graph_pool_handle()
    torch.cuda.empty_cache()  # nothing else frees the memory pools of earlier graphs
    try:
        with _spare_generator_state() if CAPTURE_LOCKS_GENERATOR else nullcontext():
            graph.capture_begin(pool, capture_error_mode="thread_local")
        work()
    finally:
        if torch.cuda.is_current_stream_capturing():
            _end_capture(graph, pool)
    return graph


def _end_capture(graph: torch.cuda.CUDAGraph, pool: tuple[int, int]) -> None:
    try:
        graph.capture_end()
    except RuntimeError:
        # An allocator that still waits for the capture's end would never free its cache again.
        with suppress(RuntimeError):  # some versions of torch have told it already
            internals.release_capture_pool(pool)
        raise


@contextmanager
def _spare_generator_state() -> Iterator[None]:
    """A capture that begins in this block locks a copy of the default generator's state.

    A locked state refuses every draw outside the capture: other threads' while it lasts, and
    everyone's for good if it fails.
    """
    generator = torch.cuda.default_generators[torch.cuda.current_device()]
    own, spare = generator.graphsafe_get_state(), generator.clone_state()
    try:
        generator.graphsafe_set_state(spare)
        yield
    finally:
        with torch.cuda.stream(torch.cuda.default_stream()):  # not allowed on a capturing stream
            # Another thread may have drawn from the copy before it was locked.
            own.set_offset(max(own.get_offset(), spare.get_offset()))
        generator.graphsafe_set_state(own)


@contextmanager
def without_autocast_cache() -> Iterator[None]:
    """A graph that read a cached cast of a weight would go on doing so after that was freed."""
    was_enabled = torch.is_autocast_cache_enabled()
    try:
        torch.set_autocast_cache_enabled(False)
        yield
    finally:
        torch.set_autocast_cache_enabled(was_enabled)


@contextmanager
def _without_collection() -> Iterator[None]:
    """To destroy an old graph, as the garbage collector might, would spoil a capture."""
    was_enabled = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def _refusing_draws() -> Iterator[None]:
    """A replay would draw in another order than a call without a graph does. One seed has to give
    both the same masks, or a reentrant checkpoint's gradient would be of another function."""
    generator = torch.cuda.default_generators[torch.cuda.current_device()]
    offset = generator.get_offset()
    try:
        yield
        if generator.get_offset() != offset:
            raise RuntimeError(DRAWS)
    finally:
        generator.set_offset(offset)


def _make_workspaces(pool: tuple[int, int]) -> None:
    """Those of cuBLAS and cuBLASLt for this stream, in a pool that nothing else allocates from.

    Graphs hold their addresses. Yet torch frees them when Inductor captures, and in some versions
    when any graph of the stream is destroyed (pytorch 193402). Here their memory stays ours.
    """
    x, product = torch.zeros(2, 16, 16, dtype=torch.float16, device="cuda")
    with internals.allocating_in(pool):
        torch.mm(x, x, out=product)
        torch.addmm(x[0], x, x, out=product)


@cache
def _side_of(device: torch.device) -> tuple[torch.cuda.Stream, tuple[int, int]]:
    """One stream, since cuBLAS keeps a workspace for each that it has seen, and a pool for that."""
    return torch.cuda.Stream(device), torch.cuda.graph_pool_handle()
