"""The forward and the backward pass of a stack's layers, captured for one bucket.

A graph reads the weights where they lie, and all else from buffers of its own. Its results are
copied out, so none changes at a later replay. It draws no random numbers: each layer's seeds are
drawn before a replay, just as the layer would draw them.
"""

import threading
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastattn import internals
from fastattn.blocks.batch import Batch
from fastattn.blocks.block import Block, Weights
from fastattn.blocks.graphs import capture
from fastattn.blocks.graphs.buckets import Bucket, Slot, corner
from fastattn.blocks.layer import Described, run_layer
from fastattn.blocks.stream import Stream, total
from fastattn.functional.seeds import draw_into, drawn_ahead
from fastattn.plans.plan import Final
from fastattn.plans.trees import mapped


class LayerCall(NamedTuple):
    layer: nn.Module
    described: Described[Block]
    batch: Batch
    limit: float | None = None  # at which its output is clamped


class Graph:
    """Its memory is its own, so what it saves for backward lasts until its next forward pass."""

    def __init__(self, calls: list[LayerCall], bucket: Bucket, weights: list[Tensor]) -> None:
        self.device = device = bucket.tensors[0].device
        self.buffers = [
            torch.empty(s.shape, dtype=s.dtype, device=device, requires_grad=s.requires_grad)
            for s in bucket.slots
        ]
        # Other leaves over the same memory, so that a capture calls no hook of the parameters'.
        self.weights = [nn.Parameter(each.detach(), each.requires_grad) for each in weights]
        self._addresses = list(map(Tensor.data_ptr, self.weights))
        self.seeds: list[Tensor] = []
        self.leaves = [*self.buffers, *self.weights]
        self.trains = torch.is_grad_enabled() and any(each.requires_grad for each in self.leaves)
        self.output: Any
        self.incoming: Any = None
        self.gradients: dict[int, Tensor] = {}  # by the leaf's index
        self.lease: Callable[[], Tensor | None] = lambda: None
        self.last_used = 0
        self._lock = threading.Lock()

        self._fill(bucket)
        aliases = dict(zip(map(id, weights), self.weights, strict=True))
        passes: list = [partial(self._forward, calls, bucket.form, aliases), self._backward]
        drops = any(any(call.described.rates) for call in calls)
        self._replays, self.bytes = capture.record(passes[: 1 + self.trains], device, drops)
        self.output = self.output.detach()
        own: list = [*self.buffers, *[self.incoming] * self.trains]
        self.bytes += sum(each.nbytes for each in own)

    def is_busy(self) -> bool:
        """Whether a backward pass may still come for the last forward pass."""
        return self.lease() is not None

    def run(self, bucket: Bucket, weights: list[Tensor]) -> Tensor:
        if not self.trains:
            return self.replay_forward(bucket)
        return _Replayed.apply(self, bucket, *bucket.tensors, *weights)

    def replay_forward(self, bucket: Bucket) -> Tensor:
        self._fill(bucket)
        draw_into(self.seeds)
        self._replays[0]()
        return self.output.detach()[: len(bucket.tensors[0])].clone()

    def replay_backward(self, incoming: Tensor, shapes: list[torch.Size]) -> tuple:
        if list(map(Tensor.data_ptr, self.weights)) != self._addresses:
            raise RuntimeError(
                "a weight's storage was resized between a CUDA graph's forward pass and its "
                "backward pass: convert without cuda_graph"
            )
        with self._lock:
            self.incoming[: len(incoming)].copy_(incoming)
            if len(incoming) < len(self.incoming):
                self.incoming[len(incoming) :].zero_()
            self._replays[1]()
            results: list[Tensor | None] = [None] * len(self.leaves)
            alike: dict[torch.dtype, dict[int, Tensor]] = {}
            for index, gradient in self.gradients.items():
                if index < len(shapes):
                    results[index] = corner(gradient, shapes[index]).clone()
                else:
                    alike.setdefault(gradient.dtype, {})[index] = gradient
            for group in alike.values():  # a few launches copy them all
                copies = internals.foreach_mul(list(group.values()), 1)
                for index, copy in zip(group, copies, strict=True):
                    results[index] = copy
            return tuple(results)

    def _fill(self, bucket: Bucket) -> None:
        with torch.no_grad():
            inputs = zip(bucket.slots, self.buffers, bucket.tensors, bucket.tokens, strict=True)
            for slot, buffer, tensor, tokens in inputs:
                slot.fill(buffer, tensor, tokens)

    def _forward(self, calls: list[LayerCall], form: tuple, aliases: dict[int, Any]) -> None:
        x, batches, places = mapped(
            lambda leaf: self.buffers[leaf.index] if type(leaf) is Slot else leaf, form
        )
        stream = Stream(x)
        with torch.set_grad_enabled(self.trains), drawn_ahead(self.seeds):
            for call, place in zip(calls, places, strict=True):
                layer, described, _, limit = call
                weights: Weights = {
                    name: aliases.get(id(each)) for name, each in described.weights(layer).items()
                }
                batch, followed = batches[place], call is not calls[-1]
                stream = run_layer(layer, described, stream, batch, "", followed, weights)
                if limit is not None:
                    stream = Stream(total(stream).clamp(-limit, limit))
            self.output = total(stream)

    def _backward(self) -> None:
        if self.incoming is None:  # in the warm-up
            self.incoming = torch.zeros_like(self.output)
        wanted = {index: leaf for index, leaf in enumerate(self.leaves) if leaf.requires_grad}
        with internals.DisableAutocast(), torch.autograd.set_multithreading_enabled(False):
            # Were the saved tensors freed, this pass would overwrite them, and could run only once.
            found = torch.autograd.grad(
                self.output, list(wanted.values()), self.incoming, retain_graph=True,
                allow_unused=True,
            )  # fmt: skip
        pairs = zip(wanted, found, strict=True)
        self.gradients = {index: gradient for index, gradient in pairs if gradient is not None}


class _Replayed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graph: Graph, bucket: Bucket, *inputs: Tensor) -> Tensor:
        ctx.graph, ctx.shapes = graph, [each.shape for each in bucket.tensors]
        # Autograd lets go of the lease when no backward pass can follow. It checks that the
        # weights haven't changed by then.
        lease = torch.empty(0, device="cpu")
        graph.lease = weakref.ref(lease)
        ctx.save_for_backward(lease, *inputs[len(ctx.shapes) :])
        return graph.replay_forward(bucket)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> tuple:
        saved = ctx.saved_tensors
        run = partial(ctx.graph.replay_backward, incoming[0], ctx.shapes)
        if torch.is_grad_enabled():  # create_graph=True
            anchor = torch.empty(0, requires_grad=True)  # the weights may all be frozen
            return None, None, *Final.apply("layer", run, anchor, *saved, *incoming)
        return None, None, *run()
