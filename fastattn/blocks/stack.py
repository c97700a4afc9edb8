"""One call of a stack, of any model: it packs once, runs the layers, and unpacks once."""

from torch import Tensor, nn

from fastattn.blocks.batch import Batch
from fastattn.blocks.block import Block
from fastattn.blocks.graphs.cache import replayed
from fastattn.blocks.graphs.graph import LayerCall
from fastattn.blocks.layer import Described, run_layer
from fastattn.blocks.packing import Packing, pack, unpack
from fastattn.blocks.stream import Stream, total


class Driver:
    """With `queries` the layers see only those tokens, and with `keys` only those of the memory.

    One `stream` runs through them all, so a pre-norm layer's last sum joins the next one's norm.
    """

    stream: Stream

    def __init__(self, queries: Packing | None = None, keys: Packing | None = None) -> None:
        self.queries, self.keys = queries, keys

    def enter(self, x: Tensor) -> None:
        self.stream = Stream(x if self.queries is None else pack(x, self.queries))

    def pack_memory(self, memory: Tensor) -> Tensor:
        return memory if self.keys is None else pack(memory, self.keys)

    def run(
        self, layer: nn.Module, described: Described[Block], batch: Batch, name: str, followed: bool
    ) -> None:
        self.stream = run_layer(layer, described, self.stream, batch, name, followed)

    def replay(self, stack: nn.Module, calls: list[LayerCall]) -> bool:
        """Run all the layers as a CUDA graph, and say whether that could be."""
        if (output := replayed(stack, self.stream.residual, calls)) is not None:
            self.stream = Stream(output)
        return output is not None

    def leave(self, fill: Tensor | None = None) -> Tensor:
        """The stream's total, with `fill` or else zeros for each token that was skipped."""
        output = total(self.stream)
        return output if self.queries is None else unpack(output, self.queries, fill)
