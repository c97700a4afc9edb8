"""The backward pass of a trace, as a function of the tensors that its forward pass kept."""

import re
from typing import Any

import torch

from fastattn.plans import layouts
from fastattn.plans.floats import Float
from fastattn.plans.shortcuts import shortcuts_of
from fastattn.plans.sizes import Size
from fastattn.plans.tensors import Storage, TracedTensor
from fastattn.plans.trace import Trace
from fastattn.plans.trees import mapped


class Tape:
    """`backward` runs on real tensors and on traced ones alike, so it gets a plan of its own."""

    def __init__(
        self, trace: Trace, inputs: list[TracedTensor], outputs: list[TracedTensor]
    ) -> None:
        self._inputs, self._outputs = inputs, outputs
        self._recomputable = trace.recomputable
        self._nodes, reached = [], set(outputs)
        for node in reversed(trace.nodes):
            if not reached.isdisjoint(node.outputs):
                self._nodes.append(node)
                reached.update(tensor for tensor in node.inputs if tensor is not None)

        kept: dict[Storage, TracedTensor] = {}
        sources = []

        def note(leaf: Any) -> None:
            if isinstance(leaf, TracedTensor):
                if leaf.storage in self._recomputable:
                    mapped(note, self._recomputable[leaf.storage][1])
                else:
                    kept[leaf.storage] = TracedTensor(trace, leaf.storage, leaf.dtype)
                layout = leaf.shape, leaf.strides, leaf.offset, leaf.storage.shape
                sources.append(repr((layout, leaf.storage.strides)))
            elif isinstance(leaf, (Size, Float)):
                sources.append(repr(leaf))

        mapped(note, [node.saved for node in self._nodes])
        self.kept = list(kept.values())
        # The caller holds these too, and could give them new data.
        known = {tensor.storage for tensor in inputs + outputs}
        self.exposed = [index for index, storage in enumerate(kept) if storage in known]
        self.symbols = sorted(set(re.findall(r"\bn\d+", " ".join(sources))))

    def backward(self, sizes: tuple, private: Any, exposed: list, incoming: tuple) -> tuple:
        """The inputs' gradients, given the `symbols`, the `kept` tensors and the outputs'.

        The `exposed` ones come a second time, with guards, unless their layouts are sure.
        """
        symbols = dict(zip(self.symbols, sizes, strict=True))
        guarded = dict(zip(self.exposed, exposed, strict=False))
        kept = [guarded.get(index, tensor) for index, tensor in enumerate(private)]
        tensors = {ours.storage: real for ours, real in zip(self.kept, kept, strict=True)}

        def restored(leaf: Any) -> Any:
            if isinstance(leaf, (Size, Float)):
                return eval(repr(leaf), {}, symbols)
            if not isinstance(leaf, TracedTensor):
                return leaf
            if (real := tensors.get(leaf.storage)) is None:
                function, arguments = self._recomputable[leaf.storage]
                real = tensors[leaf.storage] = function(*mapped(restored, arguments))
            if leaf.is_whole() and isinstance(real, torch.Tensor):
                return real
            shape, strides, offset = mapped(restored, (leaf.shape, leaf.strides, leaf.offset))
            return real.as_strided(shape, strides, real.storage_offset() + offset)

        for index, (ours, real) in enumerate(zip(self.kept, kept, strict=True)):
            shape, strides = mapped(restored, (ours.shape, ours.strides))
            if index not in guarded:
                if isinstance(real, TracedTensor):
                    real.storage.shape, real.storage.strides = shape, strides
            elif (real.shape, real.dtype, real.device) != (shape, ours.dtype, ours.device) or (
                not layouts.same_strides(shape, real.stride(), strides)
            ):
                raise RuntimeError(
                    "a tensor that backward needs has changed its type or its layout"
                )

        gradients: dict[TracedTensor, Any] = {}

        def add(tensors: Any, parts: Any, arrived: Any) -> None:
            for tensor, part in zip(tensors, parts, strict=True):
                if part is None or tensor is None or not tensor.requires_grad:
                    continue
                if (total := gradients.pop(tensor, None)) is None:
                    gradients[tensor] = part.to(tensor.dtype)
                else:
                    gradients[tensor] = _sum(total, part, (*gradients.values(), *parts, *arrived))

        add(self._outputs, incoming, ())
        for node in self._nodes:
            arrived = [gradients.pop(output, None) for output in node.outputs]
            if any(gradient is not None for gradient in arrived):
                add(node.inputs, node.rule(arrived, *mapped(restored, node.saved)), arrived)
        return tuple(gradients.get(tensor) for tensor in self._inputs)


def _sum(total: Any, part: Any, alive: tuple) -> Any:
    """`total + part`, in the dtype of `total`, which may be overwritten unless it is `alive`."""
    if isinstance(total, TracedTensor) and shortcuts_of(total).add_in_matmul(total, part, alive):
        return total
    fits = torch.promote_types(total.dtype, part.dtype) == total.dtype
    return total + (part if fits else part.to(total.dtype))
