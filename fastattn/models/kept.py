"""The CUDA graph of a model's last search, kept for the next call of the same shape.

A graph reads addresses. Weights that change in place show in it, and the key holds all else that it
depends on. A later call builds its search as usual, and then moves into the graph's buffers. What
is kept refers to neither the model nor its weights, and is no part of a copy or a pickle.

The step is captured again if a weight or a module is replaced or moved, or if a setting changes:
one such as `eps`, or autocast, TF32, the backend, inference mode or the current stream. The graph
is freed by `train()`, `to(...)` and the like, by a call without a graph, and with the model. None
is kept for a user's subclass or activation function, since that code may read anything.
"""

from collections.abc import Callable, Iterator
from dataclasses import is_dataclass
from types import BuiltinFunctionType
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from fastattn import backend, internals
from fastattn.casting import autocast_dtype
from fastattn.internals import pytree
from fastattn.models.search import Search
from fastattn.nn.decoding.cache import KeyValueCache

Model = TypeVar("Model", bound="KeepsGraph")

_kept: WeakKeyDictionary[nn.Module, "Kept"] = WeakKeyDictionary()


class Kept(NamedTuple):
    key: tuple
    graph: torch.cuda.CUDAGraph
    capacity: int
    buffers: dict[str, Tensor]  # the search's tensors, by their paths in it
    cache: KeyValueCache | None  # lent whole, as a second one could double the peak memory

    def move_in(self, search: Search) -> bool:
        """Put a new search's tensors in the graph's memory. False if they don't fit it."""
        fresh = _state(search)[0]
        if _layouts(fresh) != _layouts(self.buffers):
            return False
        for path, tensor in fresh.items():
            tensor.set_(self.buffers[path].copy_(tensor))  # type: ignore[call-overload]
        return True


class KeepsGraph(nn.Module):
    """A model that frees its graph when it goes back to training, or is moved or cast."""

    def train(self: Model, mode: bool = True) -> Model:
        if mode is True and not torch.compiler.is_compiling():
            _kept.pop(self, None)
        return super().train(mode)

    def _apply(self: Model, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Model:
        _kept.pop(self, None)
        return super()._apply(fn, recurse)


def take(owner: nn.Module, key: tuple | None) -> Kept | None:
    """What was kept under `key`, for this thread alone. Whatever has another key is freed."""
    kept = _kept.pop(owner, None)
    return kept if kept is not None and kept.key == key else None


def keep(owner: nn.Module, key: tuple, graph: torch.cuda.CUDAGraph, search: Search) -> None:
    _kept[owner] = Kept(key, graph, search.capacity, *_state(search))


def key_of(model: nn.Module, source: Tensor, options: tuple) -> tuple | None:
    """All that a step's graph depends on, or None if the step may run a user's code."""
    modules = []
    for name, module in model.named_modules(remove_duplicate=False):
        kind = type(module)
        if not kind.__module__.startswith(("torch.nn.modules.", "fastattn.")):
            return None
        attributes = []
        for attribute, value in vars(module).items():
            if callable(value) and not _is_torchs(value):
                if not attribute.startswith("_") or callable(getattr(kind, attribute, None)):
                    return None  # a custom activation, or a method set on the instance
            elif not attribute.startswith("_") or attribute in ("_parameters", "_buffers"):
                attributes.append((attribute, _comparable(value)))
        modules.append((name, kind, attributes))
    return source.shape, source.device, options, _settings(source), modules


def _is_torchs(function: Any) -> bool:
    defined_in = getattr(function, "__module__", None)
    return isinstance(function, BuiltinFunctionType) or defined_in == "torch.nn.functional"


def _comparable(value: Any) -> Any:
    if isinstance(value, Tensor):
        address = value.data_ptr() if value.layout is torch.strided else None
        return address, address and value.stride(), value.shape, value.dtype
    if isinstance(value, dict):
        return [(name, _comparable(item)) for name, item in value.items()]
    if isinstance(value, (list, tuple)):
        return [_comparable(item) for item in value]
    is_setting = isinstance(value, (int, float, str)) or _is_torchs(value)
    is_config = is_dataclass(value) and type(value).__module__.startswith("fastattn.")
    return value if is_setting or is_config else type(value)


def _settings(source: Tensor) -> tuple:
    """The global state by which a step chooses its kernels, and its buffers their kind."""
    cuda, cudnn, precision = (
        torch.backends.cuda,
        torch.backends.cudnn,
        internals.fp32_precision,
    )
    return (
        backend.current(),
        autocast_dtype(source),
        torch.is_inference_mode_enabled(),
        torch.are_deterministic_algorithms_enabled(),
        source.is_cuda and torch.cuda.current_stream(source.device).cuda_stream,
        precision("cuda", "matmul"),
        precision("cuda", "rnn"),
        cuda.matmul.allow_fp16_accumulation,
        cuda.matmul.allow_fp16_reduced_precision_reduction,
        cuda.matmul.allow_bf16_reduced_precision_reduction,
        cuda.flash_sdp_enabled(),
        cuda.mem_efficient_sdp_enabled(),
        cuda.cudnn_sdp_enabled(),
        cuda.math_sdp_enabled(),
        cudnn.enabled,
    )


def _state(search: Search) -> tuple[dict[str, Tensor], KeyValueCache | None]:
    found = dict(_walk(search, "search"))
    caches = (part for part in found.values() if isinstance(part, KeyValueCache))
    return {path: t for path, t in found.items() if isinstance(t, Tensor)}, next(caches, None)


def _walk(value: Any, path: str) -> Iterator[tuple[str, Tensor | KeyValueCache]]:
    """Whatever a search holds apart from the model, so that no list of it can fall out of date."""
    for keys, leaf in pytree.tree_leaves_with_path(value):
        if isinstance(leaf, (nn.Module, nn.Parameter)):
            continue
        if isinstance(leaf, (Tensor, KeyValueCache)):
            yield path + pytree.keystr(keys), leaf
        elif type(leaf).__module__.startswith("fastattn."):
            yield from _walk(getattr(leaf, "__dict__", {}), path + pytree.keystr(keys))


def _layouts(tensors: dict[str, Tensor]) -> dict[str, tuple]:
    return {path: (tensor.shape, tensor.dtype) for path, tensor in tensors.items()}
