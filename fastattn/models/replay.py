"""A decoding step as a CUDA graph: one launch in place of the hundreds that Python would make."""

import logging
from collections.abc import Callable

import torch
from torch import nn

from fastattn.backend import note
from fastattn.blocks.graphs.capture import capture, on_side_stream, without_autocast_cache
from fastattn.blocks.guards import is_plain

logger = logging.getLogger("fastattn")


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


class ReplayedStep:
    """Takes one step at each call. `step` keeps all its state in place.

    Unless it is given its `graph`, the first is the warm-up, which compiles the kernels. The
    capture that follows runs nothing, so if it fails the state is as it was, and the steps go on
    without a graph.
    """

    def __init__(
        self, step: Callable[[], None], device: torch.device, graph: torch.cuda.CUDAGraph | None
    ) -> None:
        self.step, self.device, self.graph, self._taken = step, device, graph, 0

    def __call__(self) -> None:
        self._taken += 1
        with torch.cuda.device(self.device):
            if self.graph is None and self._taken == 1:
                with on_side_stream(self.device):
                    return self.step()
            if self.graph is None and self._taken == 2:
                self._capture()
            return self.step() if self.graph is None else self.graph.replay()

    def _capture(self) -> None:
        try:
            with on_side_stream(self.device), without_autocast_cache():
                self.graph = capture(self.step)
        except RuntimeError as error:
            logger.warning("generate couldn't capture a step, so pass cuda_graph=False: %s", error)
            note("generate", "reference", f"the steps run without a CUDA graph: {error}")
