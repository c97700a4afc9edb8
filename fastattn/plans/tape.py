"""The backward pass of a trace, as a function of the tensors that its forward pass kept."""

import re
from typing import Any

from fastattn.plans import layouts
from fastattn.plans.sizes import Size
from fastattn.plans.tensors import Storage, TracedTensor
from fastattn.plans.trace import Trace, mapped


class Tape:
    """`backward` runs on real tensors and on traced ones alike, so it gets a plan of its own."""

    def __init__(self, trace: Trace, inputs: list[TracedTensor], outputs: list[TracedTensor]) -> None:
        self._inputs, self._outputs = inputs, outputs
        self._nodes, reached = [], set(outputs)
        for node in reversed(trace.nodes):
            if not reached.isdisjoint(node.outputs):
                self._nodes.append(node)
                reached.update(tensor for tensor in node.inputs if tensor is not None)

        kept: dict[Storage, TracedTensor] = {}
        sources = []

        def note(leaf: Any) -> None:
            if isinstance(leaf, TracedTensor):
                kept[leaf.storage] = TracedTensor(trace, leaf.storage, leaf.dtype)
                layout = leaf.shape, leaf.strides, leaf.offset, leaf.storage.shape
                sources.append(repr((layout, leaf.storage.strides)))
            elif isinstance(leaf, Size):
                sources.append(repr(leaf))

        mapped(note, [node.saved for node in self._nodes])
        self.kept = list(kept.values())
        self.symbols = sorted(set(re.findall(r"\bn\d+", " ".join(sources))))

    def backward(self, sizes: tuple, kept: tuple, incoming: tuple) -> tuple:
        """The inputs' gradients, given the `symbols`, the `kept` tensors and the outputs'."""
        symbols = dict(zip(self.symbols, sizes, strict=True))
        tensors = {ours.storage: real for ours, real in zip(self.kept, kept, strict=True)}

        def restored(leaf: Any) -> Any:
            if isinstance(leaf, Size):
                return eval(repr(leaf), {}, symbols)
            if not isinstance(leaf, TracedTensor):
                return leaf
            real = tensors[leaf.storage]
            shape, strides, offset = mapped(restored, (leaf.shape, leaf.strides, leaf.offset))
            return real.as_strided(shape, strides, real.storage_offset() + offset)

        for storage, real in tensors.items():
            shape, strides = mapped(restored, (storage.shape, storage.strides))
            if real.shape != shape or not layouts.same_strides(shape, real.stride(), strides):
                raise RuntimeError("a tensor that backward needs has changed its shape or strides")

        gradients: dict[TracedTensor, Any] = {}

        def add(tensors: Any, parts: Any) -> None:
            for tensor, part in zip(tensors, parts, strict=True):
                if part is not None and tensor is not None and tensor.requires_grad:
                    part = part.to(tensor.dtype)
                    gradients[tensor] = gradients[tensor] + part if tensor in gradients else part

        add(self._outputs, incoming)
        for node in self._nodes:
            arrived = [gradients.pop(output, None) for output in node.outputs]
            if any(gradient is not None for gradient in arrived):
                add(node.inputs, node.rule(arrived, *mapped(restored, node.saved)))
        return tuple(gradients.get(tensor) for tensor in self._inputs)
