"""What every layer of a stack attends under. The stack makes it, and validates it, once."""

from typing import NamedTuple, Protocol

from torch import Tensor, nn

from fastattn.blocks.block import Attention, Weights
from fastattn.checks.layers import Masks

# Cos and sin, in float32 or the stream's dtype: (batch or 1, length, width), or (tokens, width).
Tables = tuple[Tensor, Tensor]


class Sequences(NamedTuple):
    """What stands for the `Masks` of an attention between packed tokens."""

    query_offsets: Tensor
    key_offsets: Tensor
    longest_queries: int
    longest_keys: int
    causal: bool


class Cache(Protocol):
    """One layer's keys and values from earlier calls. A plan can take one that is a named tuple."""

    def attend(
        self, attention: Attention, weights: Weights, layer: nn.Module | None, x: Tensor,
        batch: "Batch",
    ) -> Tensor:  # fmt: skip
        """The (batch, heads, length, dim) result for the new tokens."""


class Batch(NamedTuple):
    own: Masks | Sequences  # for self-attention
    cross: Masks | Sequences | None = None
    memory: Tensor | None = None
    bias: Tensor | None = None  # a position bias, which broadcasts to self-attention's scores
    cache: Cache | None = None
    is_fixed: bool = False  # whether the model takes only this length, as one of images does
    cross_bias: Tensor | None = None  # likewise to cross-attention's
    rotary: Tables | None = None
