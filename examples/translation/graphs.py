"""A training step as CUDA graphs: one for each of a few shapes, to which batches are padded."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from translation.corpus import Pair, padded

SHORTEST_BUCKET = 16


def bucket(batch: list[Pair]) -> int:
    """The length to pad both sides to: 16, 24, 32, 48, 64 and so on."""
    longest = max(SHORTEST_BUCKET, *(len(side) for pair in batch for side in pair))
    power = 1 << (longest - 1).bit_length()
    return power * 3 // 4 if longest <= power * 3 // 4 else power


class Captured(NamedTuple):
    graph: torch.cuda.CUDAGraph
    sides: list[Tensor]  # where it reads the source and the target
    loss: Tensor


class CapturedStep:
    """Takes `step(source, target)` on a batch, by replaying the graph of its bucket.

    `batches` are any one epoch's, as every epoch has the same numbers of sentences and lengths.
    """

    def __init__(
        self, step: Callable[..., Tensor], batches: Iterable[list[Pair]], device: torch.device
    ) -> None:
        self.step, self.device = step, device
        self.rows: dict[int, int] = {}
        for batch in batches:
            length = bucket(batch)
            self.rows[length] = max(self.rows.get(length, 0), len(batch))
        self.graphs: dict[int, Captured] = {}
        # A step leaves only its loss in the pool, so the graphs can share one in any order.
        self.stream, self.pool = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()

    def __call__(self, batch: list[Pair]) -> Tensor:
        length = bucket(batch)
        shape = self.rows[length], length
        sides = [padded(side, self.device, shape) for side in zip(*batch, strict=True)]
        with torch.cuda.device(self.device):
            if length not in self.graphs:
                return self._first(length, sides)
            captured = self.graphs[length]
            for static, side in zip(captured.sides, sides, strict=True):
                static.copy_(side)
            captured.graph.replay()
            return captured.loss.clone()

    def _first(self, length: int, sides: list[Tensor]) -> Tensor:
        """A bucket's first step is the warm-up. The capture that follows it runs nothing."""
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            loss = self.step(*sides)
        torch.cuda.current_stream().wait_stream(self.stream)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self.pool, self.stream):
            self.graphs[length] = Captured(graph, sides, self.step(*sides))
        return loss
