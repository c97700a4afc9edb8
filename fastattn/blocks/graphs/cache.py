"""A stack's graphs. A bucket is captured when it is met again, as long as there is room.

A capture takes two more passes and a wait for the GPU. Each forward pass that waits for its
backward holds a graph of its own, until that has run or its outputs are dropped. If a parameter is
moved or replaced, the stack's next call drops its graphs.
"""

import logging
import threading
import weakref
from collections import deque
from collections.abc import Iterator
from operator import attrgetter

import torch
from torch import Tensor, nn

from fastattn import backend, internals
from fastattn.blocks.graphs import capture
from fastattn.blocks.graphs.buckets import Bucket
from fastattn.blocks.graphs.graph import Graph, LayerCall
from fastattn.blocks.sharded import is_sharded
from fastattn.plans import plan

MOST_GRAPHS = 16  # of a stack, and the most that it captures in any `IDLE_CALLS` calls
MEMORY_SHARE = 0.25  # of a device's memory, for the graphs of all stacks
IDLE_CALLS = 1000  # a graph that so many calls of its stack haven't used gives way to a new one
MOST_REMEMBERED = 1024  # buckets that have no graph

logger = logging.getLogger("fastattn")

_caches: "weakref.WeakKeyDictionary[nn.Module, Cache]" = weakref.WeakKeyDictionary()
_lock = threading.RLock()  # a call's copies and its replay go into the stream together
_LAYOUT, _WANTS_GRADIENT = attrgetter("shape", "dtype"), attrgetter("requires_grad")


def replayed(stack: nn.Module, x: Tensor, calls: list[LayerCall]) -> Tensor | None:
    """The layers' output, or None if the caller has to run them. `explain()` hears either way."""
    if any(graph.device != x.device for graph in _caches.get(stack, ())):  # the model has moved
        drop_graphs(stack)
    result: Tensor | str | None = _why_not_now(x) or _why_not_these(calls)
    if result is None:
        with _lock:
            result = cache_of(stack).run(x, calls)
    if isinstance(result, str):
        note_uncaptured(result)
        return None
    backend.note("cuda_graph", "triton", "the stack replays a graph")
    return result


def note_uncaptured(reason: str) -> None:
    backend.note("cuda_graph", "reference", f"the stack runs without a graph: {reason}")


def cache_of(stack: nn.Module) -> "Cache":
    """It lies outside the module, so that a copy or a pickle starts with none."""
    return _caches.get(stack) or _caches.setdefault(stack, Cache())


def graphs_of(model: nn.Module) -> list[Graph]:
    return [graph for module in model.modules() for graph in _caches.get(module, ())]


def drop_graphs(stack: nn.Module) -> None:
    with _lock:
        _caches.pop(stack, None)


class Cache:
    def __init__(self) -> None:
        self.graphs: dict[tuple, list[Graph]] = {}  # several, if forward passes wait for backward
        self._met: dict[tuple, str | None] = {}  # with the reason, if its capture was given up
        self._places: list[list] = []  # of the last call's weights
        self._weights: frozenset = frozenset()  # the same, as a key's first part
        self._calls = 0
        self._captures: deque[int] = deque(maxlen=MOST_GRAPHS)  # the calls that tried one

    def __iter__(self) -> Iterator[Graph]:
        return (graph for graphs in list(self.graphs.values()) for graph in graphs)

    def run(self, x: Tensor, calls: list[LayerCall]) -> Tensor | str:
        found = (each for call in calls for each in call.described.weights(call.layer).values())
        named = [each for each in found if each is not None]
        if any(type(each) is not nn.Parameter for each in named):
            return "a weight is no plain parameter"
        if (places := _places_of(named)) != self._places:
            self._places, self._weights = places, frozenset(enumerate(zip(*places, strict=True)))
            self._drop_moved(calls)
        weights: list[Tensor] = list({id(each): each for each in named}.values())
        bucket = Bucket(x, [call.batch for call in calls])
        if any(
            type(t) not in (Tensor, nn.Parameter) or t.device != x.device for t in bucket.tensors
        ):
            return "an input is of a subclass, or on another device"
        layers = tuple((call.described.key, call.described.rates, call.limit) for call in calls)
        trained = tuple(map(_WANTS_GRADIENT, weights))
        key = self._weights, bucket.form, layers, trained, x.device, _settings()

        self._calls += 1
        idle = (graph for graph in self.graphs.get(key, ()) if not graph.is_busy())
        graph = next(idle, None) or self._captured(key, calls, bucket, weights)
        if isinstance(graph, str):
            return graph
        graph.last_used = self._calls
        return graph.run(bucket, weights)

    def _captured(
        self, key: tuple, calls: list[LayerCall], bucket: Bucket, weights: list[Tensor]
    ) -> Graph | str:
        if key not in self._met:
            if len(self._met) >= MOST_REMEMBERED:
                del self._met[next(iter(self._met))]
            self._met[key] = None
            return "its bucket is new, and is captured when it is met again"
        self._drop_idle()
        if reason := self._met[key]:
            return reason
        if internals.dispatch_mode_count():  # one that counts a replay would count a capture too
            return "a dispatch mode is active"
        if len(list(self)) >= MOST_GRAPHS:
            return f"it has {MOST_GRAPHS} graphs already"
        # A capture costs many calls' time, and is in vain if the weights keep moving.
        if len(self._captures) == MOST_GRAPHS and self._calls - self._captures[0] < IDLE_CALLS:
            return f"it has captured {MOST_GRAPHS} times in its last {IDLE_CALLS} calls"
        self._captures.append(self._calls)
        device = bucket.tensors[0].device
        try:
            graph = Graph(calls, bucket, weights)
        except RuntimeError as error:
            logger.warning("A stack couldn't be captured, and runs without a graph: %s", error)
            reason = f"its capture failed: {error}"
        else:
            others = (each for cache in list(_caches.values()) for each in cache)
            held = sum(each.bytes for each in others if each.device == device)
            if held + graph.bytes <= MEMORY_SHARE * capture.memory_of(device):
                self.graphs.setdefault(key, []).append(graph)
                return graph
            reason = f"graphs would hold more than {MEMORY_SHARE:.0%} of the GPU's memory"
        self._met[key] = reason
        return reason

    def _drop_idle(self) -> None:
        """A backward pass that is still to come keeps its own graph alive."""
        since = self._calls - IDLE_CALLS
        if any(graph.last_used <= since for graph in self):
            kept = ((k, [g for g in old if g.last_used > since]) for k, old in self.graphs.items())
            self.graphs = {key: graphs for key, graphs in kept if graphs}
            self._met = dict.fromkeys(self._met)  # there may be room now

    def _drop_moved(self, calls: list[LayerCall]) -> None:
        """Those of an adapter stay while it is switched off."""
        known = {key[0] for key in (*self._met, *self.graphs)}
        if self._weights not in known:
            parameters = (each for call in calls for each in call.layer.parameters())
            plain = [each for each in parameters if type(each) is nn.Parameter]
            now = set(zip(*_places_of(plain), strict=True))
            kept = {weights for weights in known if all(place in now for _, place in weights)}
            self.graphs = {key: each for key, each in self.graphs.items() if key[0] in kept}
            self._met = {key: each for key, each in self._met.items() if key[0] in kept}


def _places_of(weights: list) -> list[list]:
    return [list(map(read, weights)) for read in (id, Tensor.data_ptr, Tensor.stride, _LAYOUT)]


def _why_not_now(x: Tensor) -> str | None:
    if internals.saved_tensors_hooks(False) or internals.graph_task_id() != -1:
        return "a checkpoint or a saved-tensor hook is active"
    if x.numel() == 0:
        return "its input holds no values"
    return plan.active_mode() or capture.why_not_on(x)


def _why_not_these(calls: list[LayerCall]) -> str | None:
    for index, (layer, described, _, _) in enumerate(calls):
        for part in described.opaque:
            return f"layer {index}'s {part.module} has to be called: {part.reason}"
        if is_sharded(layer) or "_is_fsdp_managed_module" in vars(layer):  # its weights move
            return f"layer {index} is sharded"
    return None


def _settings() -> tuple:
    """The global state that chooses kernels."""
    matmul = torch.backends.cuda.matmul
    return (
        backend.current(), torch.is_grad_enabled(), torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
        internals.fp32_precision("cuda", "matmul"), internals.is_deterministic(),
        matmul.allow_fp16_reduced_precision_reduction, matmul.allow_fp16_accumulation,
        matmul.allow_bf16_reduced_precision_reduction,
    )  # fmt: skip
