"""A decoding step as a CUDA graph: one launch in place of the hundreds that Python would make."""

import logging
import threading
from collections.abc import Callable, Iterator
from functools import cache

import torch
from torch import nn

from fastattn.backend import note
from fastattn.fusion.guards import is_plain
from fastattn.models.capture import capture

logger = logging.getLogger("fastattn")

_capturing = threading.Lock()  # a capture would take in another thread's work on the side stream


def why_not_replayed(model: nn.Module, samples: bool) -> str | None:
    """A replay runs no Python, so nothing in a step may hang on that."""
    if samples:
        return "sampling draws from a generator"
    if torch.compiler.is_compiling():
        return "torch.compile is tracing it"
    for name, module in model.named_modules():
        kind = type(module)
        known = module is model or kind.__module__.startswith(("torch.nn.modules.", "fastattn."))
        if not (known and is_plain(module, kind)):
            return f"{name or 'the model'} is replaced, or has hooks (global ones count)"
    return None


def can_capture(device: torch.device) -> bool:
    return device.type == "cuda"


def replayed_steps(step: Callable[[], None], device: torch.device) -> Iterator[None]:
    """Takes one step each time that it is advanced. `step` keeps all its state in place.

    The first is the warm-up, which compiles the kernels and makes cuBLAS's workspace for the side
    stream. The capture that follows runs nothing, so if it fails the state is as it was.
    """
    with torch.cuda.device(device), _capturing:
        side, main = _side_stream(device), torch.cuda.current_stream()
        side.wait_stream(main)
        try:
            with torch.cuda.stream(side):
                step()
        finally:
            main.wait_stream(side)
    yield
    with torch.cuda.device(device), _capturing:
        graph = _captured(step, side)
    while True:
        if graph is None:
            step()
        else:
            with torch.cuda.device(device):
                graph.replay()
        yield


def eager_steps(step: Callable[[], None]) -> Iterator[None]:
    while True:
        step()
        yield


def _captured(step: Callable[[], None], side: torch.cuda.Stream) -> torch.cuda.CUDAGraph | None:
    try:
        return capture(step, side)
    except RuntimeError as error:
        logger.warning("generate couldn't capture a step, so pass cuda_graph=False: %s", error)
        note("generate", "reference", f"the steps run without a CUDA graph: {error}")
        return None


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """One for each device, since cuBLAS keeps a workspace for every stream that it has seen."""
    return torch.cuda.Stream(device)
