"""Capturing a CUDA graph, with torch's generator and allocator left usable whatever happens.

`torch.cuda.graph` promises neither, as it expects a program to end if its capture fails.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress

import torch

from fastattn import internals

# From 2.13, each capture has its own generator state, separate from the one that other code uses.
CAPTURE_LOCKS_GENERATOR = torch.__version__ < "2.13"  # compared as versions


def capture(work: Callable[[], None], stream: torch.cuda.Stream) -> torch.cuda.CUDAGraph:
    """The graph of `work`, which draws no random numbers, on the current device."""
    graph, pool = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()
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
