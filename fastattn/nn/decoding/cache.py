"""The keys and values of the tokens decoded so far, in buffers that no step moves.

Beam search would usually copy them all at each step, to follow the surviving beams. Here a
sentence's beams share one cache, in which every key stays where it was written. Each beam attends
to it as a query, under a mask of its own ancestors, so reordering the beams only reorders that
mask. A step reads each key once, as it would anyway, and copies none. The price is `beams` times
the arithmetic in self-attention.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastattn.backend import reaches_kernels
from fastattn.casting import autocast
from fastattn.checks.arguments import check_integers, check_shape, check_tensors
from fastattn.checks.attention import check_count, check_scale
from fastattn.checks.layers import check_factory, check_positive
from fastattn.checks.sizes import check_depth, check_fits
from fastattn.checks.values import check_range, host_values, require
from fastattn.functional.attention import stacked_attention
from fastattn.plans.operators import one_step


class KeyValueCache:
    """Causal self-attention for a decoder that is given a few tokens at a time.

    A step is one `extend`, then one `attend` in each layer, and in beam search a `reorder`. It has
    fixed shapes, updates its state in place and needs no host sync, so a CUDA graph can replay it.
    There are no gradients. `attend` may be repeated, so a step that was interrupted starts again
    after its `extend`.

    A step reads only the filled part of the cache, on the kernels and on the CPU. The reference on
    any other device reads the whole `capacity`, as finding the length would take a host sync.

    Args:
        layers: The attentions that share this cache.
        batch: Sentences. They all advance together.
        heads: Heads of the keys and values. Queries may have a multiple of that.
        capacity: The most tokens that a sentence can reach.
        head_dim: The width of a head.
        beams: Hypotheses of each sentence. Hypothesis `j` of sentence `i` is row `i * beams + j`.
        dtype: That of the keys, which under autocast is autocast's.

    Attributes:
        length: The tokens so far, as a scalar on the device.
        dtype: That of the keys and values.
    """

    def __init__(
        self,
        layers: int,
        batch: int,
        heads: int,
        capacity: int,
        head_dim: int,
        *,
        beams: int = 1,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        check_positive(
            layers=layers, batch=batch, heads=heads, capacity=capacity, head_dim=head_dim,
            beams=beams,
        )  # fmt: skip
        check_factory(device, dtype)
        check_depth(layers=layers)
        of_a_key = 2 * layers * heads * head_dim * (dtype or torch.get_default_dtype()).itemsize
        check_fits(
            "the cache", batch * capacity * beams * (of_a_key + beams), device, layers=layers,
            batch=batch, heads=heads, capacity=capacity, head_dim=head_dim, beams=beams,
        )  # fmt: skip
        self.batch, self.capacity, self.beams = batch, capacity, beams
        # A position's beams lie together, so the filled part is a prefix, where the kernel stops.
        shape = batch, heads, capacity, beams, head_dim
        self._keys = [torch.zeros(shape, device=device, dtype=dtype) for _ in range(layers)]
        self._values = [torch.zeros_like(keys) for keys in self._keys]
        self.dtype = self._keys[0].dtype
        self.length = torch.zeros((), dtype=torch.long, device=device)
        self._filled = self.length.new_zeros(batch)
        self._positions = self.length.new_zeros(0)
        # [sentence, beam, position, writer]: whether that key is in this beam's past.
        self._lineage = self.length.new_zeros((batch, beams, capacity, beams), dtype=torch.bool)
        self._own = torch.eye(beams, dtype=torch.bool, device=device)[:, None]

    def extend(self, tokens: int = 1) -> Tensor:
        """Begin a step that adds `tokens` to each row, and return their (tokens,) positions."""
        self._begin(tokens)
        self._commit()
        return self._positions

    def attend(
        self,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        *,
        window: int | None = None,
        scale: float | None = None,
    ) -> Tensor:
        """Store this step's keys and values, and attend to everything up to each query.

        Args:
            layer: Which attention this is, from 0.
            query, key, value: (batch * beams, heads, tokens, head_dim), with any strides.
            window: How many earlier tokens a query sees. None is all of them.
            scale: Defaults to `head_dim ** -0.5`.
        """
        check_tensors({"the cache": self.length, "query": query, "key": key, "value": value}, {})
        query, key, value = autocast(query), autocast(key), autocast(value)
        self._check(layer, query, key, value, window)
        check_scale(scale)
        return self._slot(layer, window, {}).attend(query, key, value, scale)

    def reorder(self, parents: Tensor) -> None:
        """Make beam `j` of sentence `i` continue that sentence's beam `parents[i, j]`."""
        check_tensors({"the cache": self.length, "parents": parents}, {})
        check_integers("parents", parents)
        check_shape("parents", parents, (self.batch, self.beams), "(batch, beams)")
        check_range("parents", parents, self.beams, "a sentence's own beams")
        lineage = self._lineage[:, :, : self._extent()]
        lineage.copy_(lineage.gather(1, parents.long()[:, :, None, None].expand_as(lineage)))

    def reset(self) -> None:
        """Forget every token, and keep the buffers."""
        for state in (self.length, self._filled, self._lineage, *self._keys, *self._values):
            state.zero_()
        self._positions = self._positions[:0]

    def _slot(self, layer: int, window: int | None, masks: dict[int | None, Tensor]) -> "Slot":
        """`masks` keeps each window's, for the other layers of this step."""
        keys, values, extent = self._keys[layer], self._values[layer], self._extent()
        if extent < self.capacity:
            keys, values = keys[:, :, :extent], values[:, :, :extent]
        if self.beams == 1:
            return Slot(keys, values, self._positions, self._filled, window, None)
        if window not in masks:
            masks[window] = self._visible(window, extent)
        return Slot(keys, values, self._positions, self._filled, None, masks[window])

    def _begin(self, tokens: int) -> None:
        """Get ready to attend. A step that never reaches `_commit` is overwritten by the next."""
        check_positive(tokens=tokens)
        if tokens > self.capacity:
            raise ValueError(f"tokens must be at most the capacity, {self.capacity}, got {tokens}")
        end = self.length + tokens
        require(end <= self.capacity, "the cache is full: give it a larger capacity")
        self._positions = self.length + torch.arange(tokens, device=self.length.device)
        self._filled = end.expand(self.batch) * self.beams
        if self.beams > 1:
            own = self._own.expand(self.batch, -1, tokens, -1)
            self._lineage.index_copy_(2, self._positions, own)

    def _commit(self) -> None:
        self.length.add_(self._positions.shape[0])

    def _grow(self, capacity: int) -> None:
        """Move to larger buffers between two steps. A CUDA graph has to be captured again."""
        more = capacity - self.capacity
        for buffers in (self._keys, self._values):
            for layer, buffer in enumerate(buffers):  # one at a time, to keep the peak low
                buffers[layer] = F.pad(buffer, (0, 0, 0, 0, 0, more))
        self._lineage = F.pad(self._lineage, (0, 0, 0, more))
        self.capacity = capacity

    def _extent(self) -> int:
        """The positions that a step has to look at.

        The kernels stop at the filled part's end by themselves. The reference can be stopped there
        only on the CPU, where reading the length costs no host sync.
        """
        if not self._filled.is_cpu or reaches_kernels(self._keys[0]):
            return self.capacity
        filled = host_values(self._filled)
        return self.capacity if filled is None else int(filled[0]) // self.beams

    def _visible(self, window: int | None, extent: int) -> Tensor:
        """(batch, 1, beams * tokens, extent * beams), with True to attend."""
        visible = self._lineage[:, :, None, :extent]
        if window is not None or self._positions.shape[0] > 1:
            behind = self._positions[:, None] - torch.arange(extent, device=visible.device)
            band = behind >= 0 if window is None else (behind >= 0) & (behind <= window)
            visible = visible & band[:, :, None]
        return visible.reshape(self.batch, 1, -1, extent * self.beams)

    def _check(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, window: int | None
    ) -> None:
        check_count("layer", layer)
        if layer >= len(self._keys):
            raise ValueError(f"layer must be below the cache's {len(self._keys)}, got {layer}")
        if window is not None:
            check_count("window", window)
        if (tokens := self._positions.shape[0]) == 0:
            raise ValueError("a step begins with extend(tokens): call it before attend()")
        buffer = self._keys[layer]
        rows, heads, head_dim = self.batch * self.beams, buffer.shape[1], buffer.shape[4]
        groups = max(query.shape[1] // heads, 1) if query.dim() == 4 else 1
        for name, new, group in (("query", query, groups), ("key", key, 1), ("value", value, 1)):
            shape = rows, heads * group, tokens, head_dim
            check_shape(name, new, shape, "(batch * beams, heads, tokens, head_dim)")
            if new.dtype != buffer.dtype:
                raise TypeError(
                    f"{name} is {new.dtype} but the cache is {buffer.dtype}: "
                    f"make the cache with dtype={new.dtype}"
                )
            if new.requires_grad and torch.is_grad_enabled():
                raise ValueError(
                    f"{name} requires a gradient, and none passes through the cache: "
                    "decode under torch.no_grad()"
                )


class Slot(NamedTuple):
    """One layer's part of a `KeyValueCache` in one step. A plan can take it as an argument."""

    keys: Tensor  # (batch, heads, positions, beams, dim)
    values: Tensor
    positions: Tensor  # of the new tokens
    filled: Tensor
    window: int | None  # without beams
    visible: Tensor | None  # with them

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        batch, _, _, beams, _ = self.keys.shape
        for buffer, new in ((self.keys, key), (self.values, value)):
            by_beam = new.unflatten(0, (batch, beams)).permute(0, 2, 3, 1, 4)
            _store(buffer, self.positions, by_beam)
        output = stacked_attention(
            beams_as_queries(query, batch),
            self.keys.flatten(2, 3),
            self.values.flatten(2, 3),
            causal=self.visible is None,
            window=None if self.window is None else (self.window, 0),
            cache_lengths=self.filled,
            attend_mask=self.visible,
            scale=scale,
        )
        return beams_as_rows(output, beams)


@one_step
def _store(buffer: Tensor, positions: Tensor, new: Tensor) -> None:
    buffer.index_copy_(2, positions, new)


def beams_as_queries(heads: Tensor, batch: int) -> Tensor:
    """(batch * beams, heads, tokens, dim) as (batch, heads, beams * tokens, dim)."""
    return heads.transpose(1, 2).reshape(batch, -1, heads.shape[1], heads.shape[3]).transpose(1, 2)


def beams_as_rows(heads: Tensor, beams: int) -> Tensor:
    """The inverse of `beams_as_queries`."""
    batch, count, _, dim = heads.shape
    return heads.transpose(1, 2).reshape(batch * beams, -1, count, dim).transpose(1, 2)
