"""Stands in for transformers' caches, as one layer uses them. This module imports transformers.

With no mask and several new tokens, a trace has no earlier keys. transformers' attention then
aligns its causal mask to the first key, and so does ours, so further keys would change nothing.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, EncoderDecoderCache

Mark = Callable[[str, Any, Callable[..., Any], tuple], Any]  # runs a function as one node


class _Each:
    """A table that has the same entry for any layer."""

    def __init__(self, value: Any = None) -> None:
        self.value = value

    def __getitem__(self, index: Any) -> Any:
        return self.value

    def __setitem__(self, index: Any, value: Any) -> None:
        self.value = value

    def __len__(self) -> int:
        return 1

    get = __getitem__


class OneCache(DynamicCache):
    def __init__(self, kind: str, mark: Mark, past: Any = 0, count: int = 0) -> None:
        """`past` is the number of earlier keys as the layer is told it, and `count` as an int."""
        self.kind, self.mark, self.past, self.count = kind, mark, past, count
        self.layers = _Each()

    def update(self, keys: Tensor, values: Tensor, index: Any, *_: Any, **__: Any) -> Any:
        keys, values = self.mark(self.kind, index, self._extended, (keys, values))
        self.layers.value = SimpleNamespace(keys=keys, values=values)
        return keys, values

    def _extended(self, *news: Tensor) -> tuple[Tensor, ...]:
        batch, heads, _, dim = news[0].shape
        earlier = torch.arange(batch * heads * self.count * dim).view(batch, heads, -1, dim).sin()
        return tuple(torch.cat((earlier.to(new.dtype), new), 2) for new in news)

    def get_seq_length(self, index: Any = 0) -> Any:
        return self.past

    def get_mask_sizes(self, length: int, index: Any) -> tuple[int, int]:
        return self.count + length, 0


class TwoCaches(EncoderDecoderCache):
    def __init__(self, own: OneCache) -> None:
        self.self_attention_cache = own
        self.cross_attention_cache = OneCache("cross cache", own.mark)
        self.is_updated = _Each(False)

    def keep(self, keys: Tensor, values: Tensor) -> None:
        """As the first step of decoding does."""
        self.cross_attention_cache.layers.value = SimpleNamespace(keys=keys, values=values)
        self.is_updated.value = True
