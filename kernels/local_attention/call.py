"""A call as the host describes it, and as the kernels take it."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastattn.kernels.common.device import launch, next_power_of_2
from fastattn.kernels.common.views import View, across, constant, encode_size, locate, view


class Saved(NamedTuple):
    """What forward saves for backward, in float32. Scores are cheaper to save than to recompute."""

    scores: Any  # (batch, queries, span), from each window's start; -inf for padding
    statistics: Any  # (batch, queries, 2): a row's maximum, and the reciprocal of its sum


class Gradients(NamedTuple):
    """Contiguous buffers to fill. A gradient that is None is not computed."""

    query: Any
    key: Any
    value: Any
    score_weight: Any
    centres: Any = None


class Problem(NamedTuple):
    """A `Call` as a kernel argument. Integers are encoded by `encode_size`."""

    query: Any
    key: Any
    value: Any
    score_weight: Any
    padding: Any
    lengths: Any
    centres: Any
    steps: Any
    step: Any
    half_window: Any
    sharpness: Any  # the Gaussian is exp(-sharpness * distance**2)
    queries: Any
    keys: Any
    span: Any
    DIM: Any
    VALUE_DIM: Any


@dataclass(frozen=True)
class Call:
    query: Tensor  # (batch, queries, dim)
    key: Tensor  # (batch, keys, dim)
    value: Tensor  # (batch, keys, value dim)
    score_weight: Tensor | None  # None is the dot score
    padding: Tensor | None = None  # (batch, keys)
    _: KW_ONLY
    lengths: Tensor | None = None  # (batch,)
    centres: Tensor | None = None  # (batch, queries); without them, query t is at step + steps + t
    steps: Tensor | None = None  # one for all, or (batch,)
    step: int = 0
    half_window: int | None = None  # None is the whole source

    def problem(self, span: int, vectors: bool = True) -> Problem:
        """`span` is the length of a row of saved scores."""
        _, queries, dim = self.query.shape
        _, keys, value_dim = self.value.shape
        half = self.half_window
        return Problem(
            query=view(self.query, vectors),
            key=view(self.key, vectors),
            value=view(self.value),
            score_weight=None if self.score_weight is None else view(self.score_weight, vectors),
            padding=scalars(self.padding),
            lengths=scalars(self.lengths),
            centres=scalars(self.centres),
            steps=scalars(self.steps),
            step=encode_size(min(self.step, keys)),
            half_window=None if half is None else encode_size(half),
            sharpness=2 / int(half) ** 2 if half and self.centres is not None else None,
            queries=encode_size(queries),
            keys=encode_size(keys),
            span=encode_size(span),
            DIM=constant(dim),
            VALUE_DIM=constant(value_dim),
        )

    def launch_by_query(self, kernel: Any, span: int, elements: int, *args: Any) -> None:
        """One program for each query, with whole rows in tiles of about `elements` a thread."""
        block, value_block = (next_power_of_2(t.shape[2]) for t in (self.key, self.value))
        widest = max(block, value_block)
        # One query for each sentence leaves SMs idle, so a long loop over the keys gets more warps.
        warps = 8 if self.half_window is None or widest > 512 else 4
        launch(
            kernel, (self.query.shape[0] * self.query.shape[1],), self.query.device,
            self.problem(span), *args, KEYS=min(32 * warps * elements // widest, 32), BLOCK=block,
            VALUE_BLOCK=value_block, num_warps=warps,
        )  # fmt: skip

    def scratch(self, *shape: int) -> Tensor:
        return self.query.new_empty(shape, dtype=torch.float32)


def scalars(tensor: Tensor | None) -> View | None:
    """A view with no alignment hint, so that a new sequence length compiles no new kernel."""
    return None if tensor is None else view(tensor, vectors=False)


@triton.jit
def load_rows(
    tensor: View, batch: tl.tensor, rows: tl.tensor, valid: tl.tensor, columns: tl.tensor,
    DIM: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Part of a (batch, rows, DIM) tensor in float32. `rows` and `columns` broadcast together."""
    pointers = locate(tensor, 0, batch, rows) + across(tensor, columns)
    return tl.load(pointers, valid & (columns < DIM), other=0.0).to(tl.float32)


@triton.jit
def load_score_weight(problem: Problem, columns: tl.tensor) -> tl.tensor:
    return load_rows(problem.score_weight, 0, 0, True, columns, problem.DIM)


@triton.jit
def store_rows(
    buffer: tl.tensor, rows: tl.tensor, valid: tl.tensor, columns: tl.tensor, DIM: tl.constexpr,
    values: tl.tensor,
) -> None:  # fmt: skip
    """Into a contiguous buffer, whose 64-bit `rows` count through the whole batch."""
    tl.store(buffer + rows * DIM + columns, values, valid & (columns < DIM))
