"""A graph has fixed shapes, so packed tokens are rounded up to a bucket.

The rows that this adds are spare, as under a token budget: see `packing`. A padded batch keeps its
shape.

Rows go up to a multiple of 16, with four buckets to each doubling. The number of sentences goes up
to a power of two, and so does the longest one's length, from 64.
"""

from bisect import bisect_left
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from fastattn.blocks.batch import Batch, Sequences
from fastattn.plans.trees import mapped

# Four to each doubling, so that a call gains 9% on average.
ROWS = sorted({0, *(16 * round(2 ** (step / 4)) for step in range(4 * 28))})
SHORTEST = 64  # shorter sentences all share a graph


@dataclass(frozen=True)
class Slot:
    """A graph's buffer for one input, which takes its leading corner."""

    index: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool
    rest: Literal["first row", "zeros", "sequences"]  # what the rest of the buffer gets
    rows: int = 0  # where the spare sequences end
    longest: int = 0

    def fill(self, buffer: Tensor, tensor: Tensor, tokens: int) -> None:
        """All of it: a NaN that an earlier call left in a spare row would reach the gradients."""
        if tensor.shape == buffer.shape:
            buffer.copy_(tensor)
            return
        rest = buffer[len(tensor) :]
        if self.rest == "zeros":
            buffer.zero_()
        elif self.rest == "first row":
            rest.copy_(tensor[:1])
        else:
            first, step = tokens + self.longest, self.longest
            torch.arange(first, first + step * len(rest), step, out=rest).clamp_(max=self.rows)
        corner(buffer, tensor.shape).copy_(tensor)


class Bucket:
    """A call's `form`, in which slots stand for the `tensors`. Calls of one form share a graph."""

    def __init__(self, x: Tensor, batches: list[Batch]) -> None:
        self.tensors: list[Tensor] = []
        self.slots: list[Slot] = []
        self.tokens: list[int] = []  # where each tensor's sequences end, if it holds offsets
        self._known: dict[tuple, Slot] = {}
        distinct = {id(batch): batch for batch in batches}
        if isinstance(batches[0].own, Sequences):
            first = self._rows(x)
            forms = {key: self._packed(batch, len(x)) for key, batch in distinct.items()}
        else:
            first = self._whole(x)
            forms = {key: mapped(self._whole, batch) for key, batch in distinct.items()}
        places = {key: place for place, key in enumerate(forms)}
        self.form = first, tuple(forms.values()), tuple(places[id(each)] for each in batches)

    def _packed(self, batch: Any, tokens: int) -> Batch:
        own, cross, bias = self._sequences(batch.own, tokens, tokens), None, batch.bias
        if batch.cross is not None:
            cross = self._sequences(batch.cross, tokens, len(batch.memory))
        if bias is not None:
            bias = self._slot(bias, (*bias.shape[:-2], *own[2:4]), "zeros")
        memory, rotary = mapped(self._rows, (batch.memory, batch.rotary))
        return batch._replace(own=own, cross=cross, memory=memory, bias=bias, rotary=rotary)

    def _sequences(self, given: Sequences, *tokens: int) -> Sequences:
        rows = [rows_for(each) for each in tokens]
        longest = [
            min(max(_power_of_two(length), SHORTEST), most)
            for length, most in zip(given[2:4], rows, strict=True)
        ]
        spare = max(-(-_most_spare(r) // length) for r, length in zip(rows, longest, strict=True))
        shape = (_power_of_two(len(given.query_offsets) - 1) + spare + 1,)
        sides: Any = [
            self._slot(offsets, shape, "sequences", *side)
            for offsets, *side in zip(given[:2], rows, longest, tokens, strict=True)
        ]
        return Sequences(sides[0], sides[1], longest[0], longest[1], given.causal)

    def _rows(self, tensor: Tensor | None) -> Any:
        if tensor is None:
            return None
        return self._slot(tensor, (rows_for(len(tensor)), *tensor.shape[1:]), "first row")

    def _whole(self, leaf: Any) -> Any:
        return self._slot(leaf, tuple(leaf.shape), "zeros") if isinstance(leaf, Tensor) else leaf

    def _slot(
        self, tensor: Tensor, shape: tuple, rest: Any, rows: int = 0, longest: int = 0,
        tokens: int = 0,
    ) -> Slot:  # fmt: skip
        key = id(tensor), shape, rest, rows, longest
        if key not in self._known:
            wants = tensor.requires_grad and torch.is_grad_enabled()
            slot = Slot(len(self.slots), shape, tensor.dtype, wants, rest, rows, longest)
            self._known[key] = slot
            self.slots.append(slot)
            self.tensors.append(tensor)
            self.tokens.append(tokens)
        return self._known[key]


def rows_for(tokens: int) -> int:
    return ROWS[bisect_left(ROWS, tokens)]


def corner(buffer: Tensor, shape: tuple[int, ...]) -> Tensor:
    return buffer[tuple(map(slice, shape))]


def _most_spare(rows: int) -> int:
    return rows - ROWS[bisect_left(ROWS, rows) - 1] - 1


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
