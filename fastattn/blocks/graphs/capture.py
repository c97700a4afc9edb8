"""Capturing a CUDA graph, with torch's generator and allocator left usable whatever happens.

`torch.cuda.graph` promises neither, as it expects a program to end if its capture fails.
"""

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

capturing = threading.Lock()  # a capture would take in another thread's work on the side stream


def why_not_on(x: Tensor) -> str | None:
    if not (x.is_cuda and reaches_kernels(x)):
        return "its layers don't run on a GPU's kernels"
    if torch.cuda.current_stream(x.device) != torch.cuda.default_stream(x.device):
        return "the call is not on the default stream"  # graphs share cuBLAS's workspace
    return None


def memory_of(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).total_memory


def record(
    passes: Sequence[Callable[[], None]], device: torch.device
) -> tuple[list[Callable[[], None]], int]:
    """A replay of each pass, and the bytes of the memory pool that they share.

    A warm-up first compiles the kernels, and makes cuBLAS's workspace for the side stream.
    """
    with capturing, torch.cuda.device(device), without_autocast_cache():
        side, main = side_stream(device), torch.cuda.current_stream()
        side.wait_stream(main)
        try:
            with torch.random.fork_rng([device]), torch.cuda.stream(side):
                for work in passes:
                    work()
            pool = torch.cuda.graph_pool_handle()
            graphs = [capture(work, side, pool) for work in passes]
        finally:
            main.wait_stream(side)
        segments = (s for s in torch.cuda.memory_snapshot() if s["segment_pool_id"] == pool)
        return [graph.replay for graph in graphs], sum(s["total_size"] for s in segments)


def capture(
    work: Callable[[], None], stream: torch.cuda.Stream, pool: Any = None
) -> torch.cuda.CUDAGraph:
    """The graph of `work`, which draws no random numbers, on the current device."""
    graph, pool = torch.cuda.CUDAGraph(), pool or torch.cuda.graph_pool_handle()
    torch.cuda.empty_cache()  # nothing else frees the memory pools of earlier graphs
    with torch.cuda.stream(stream):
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


@cache
def side_stream(device: torch.device) -> torch.cuda.Stream:
    """One for each device, since cuBLAS keeps a workspace for every stream that it has seen."""
    return torch.cuda.Stream(device)
