"""A layer as data. It holds no tensor: a weight is its name in the layer, such as "norm1.bias"."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from fastattn.reference.attention import Window

Weights = dict[str, Tensor | None]  # by name. A bias that the layer lacks is None.


class Opaque(NamedTuple):
    """A part that has to be called."""

    op: str  # what isn't fused, as `explain()` calls it
    module: str  # the name of the very module that is in the way
    reason: str
    call: Callable[..., Tensor]  # of the layer and the input. A body's also gets the `Batch`.
    tokenwise: bool = False  # whether it is known to treat packed tokens as it does a batch


class Linear(NamedTuple):
    weight: str
    bias: str


class Norm(NamedTuple):
    weight: str
    bias: str | None  # None makes it an RMSNorm
    width: int
    eps: Any  # a float, or in an RMSNorm None for the dtype's


class Attention(NamedTuple):
    weights: tuple[str, ...]  # of Q, K and V: one stacked matrix, Q's and the others', or three
    biases: tuple[str, ...]  # likewise
    out: Linear | Opaque
    heads: int
    head_dim: int
    batch_first: bool = True
    dropout_p: float = 0.0
    cross: bool = False  # whether the keys and values come from the memory
    scale: float | None = None
    window: Window | None = None
    position_bias: bool = False  # whether `Batch.bias` is added to the scores
    learned_key: tuple[str, ...] = ()  # one more key, and its value
    zero_key: bool = False
    # Where Q, K and V are modules of their own, these stand in for `weights` and `biases`.
    projections: tuple[Linear | Opaque, ...] = ()

    @property
    def extra_keys(self) -> int:
        return bool(self.learned_key) + self.zero_key


class FeedForward(NamedTuple):
    """`down(dropout(activation(up(x))))`, or with a gate `activation(gate(x)) * up(x)` inside."""

    up: Linear
    down: Linear
    activation: str
    dropout_p: float = 0.0
    gate: Linear | None = None


class Sublayer(NamedTuple):
    """`norm(x + dropout(body(x)))`, or with `norm_first`, `x + dropout(body(norm(x)))`."""

    norm: Norm | Opaque
    body: Attention | FeedForward | Opaque
    dropout: float | Opaque = 0.0
    norm_first: bool = False


class Block(NamedTuple):
    sublayers: tuple[Sublayer, ...]

    @property
    def attentions(self) -> list[Attention]:
        return [each.body for each in self.sublayers if isinstance(each.body, Attention)]

    def named(self, name: str) -> "Block":
        """With the layer's own name in front of each opaque module's."""

        def renamed(part: Any) -> Any:
            if isinstance(part, Opaque):
                return part._replace(module=f"{name}.{part.module}")
            if isinstance(part, Attention):
                projections = tuple(map(renamed, part.projections))
                return part._replace(out=renamed(part.out), projections=projections)
            return part

        return Block(tuple(Sublayer(*map(renamed, each)) for each in self.sublayers))

    @property
    def drops(self) -> bool:
        """Whether a fused part has dropout."""
        return any(
            (not isinstance(each.dropout, Opaque) and each.dropout)
            or (not isinstance(each.body, Opaque) and each.body.dropout_p)
            for each in self.sublayers
        )


def rates_of(part: Any) -> tuple[float, ...]:
    """The dropout rates of a block or an attention that has no opaque part."""
    if isinstance(part, Attention):
        rates = [part.dropout_p]
    else:
        rates = [rate for each in part.sublayers for rate in (each.body.dropout_p, each.dropout)]
    # A plan takes no NumPy number. What is no number at all gets its error from the operation.
    return tuple(float(rate) if isinstance(rate, np.floating) else rate for rate in rates)


def with_rates(part: Any, rates: Iterable[Any]) -> Any:
    """The same part with other `rates_of`."""
    rest = iter(rates)
    if isinstance(part, Attention):
        return part._replace(dropout_p=next(rest))
    return Block(
        tuple(
            each._replace(body=each.body._replace(dropout_p=next(rest)), dropout=next(rest))
            for each in part.sublayers
        )
    )


def opaque_parts(part: object) -> list[Opaque]:
    """Of a block, or of any of its parts."""
    if isinstance(part, Block):
        return [
            found
            for sublayer in part.sublayers
            for each in sublayer
            for found in opaque_parts(each)
        ]
    if isinstance(part, Attention):
        return [each for each in (*part.projections, part.out) if isinstance(each, Opaque)]
    return [part] if isinstance(part, Opaque) else []


def weight_names(part: object) -> list[str]:
    """Of a block, or of any of its parts."""
    if isinstance(part, Block):
        parts = [each for sublayer in part.sublayers for each in (sublayer.norm, sublayer.body)]
        return [name for each in parts for name in weight_names(each)]
    if isinstance(part, Attention):
        of_modules = [name for each in (*part.projections, part.out) for name in weight_names(each)]
        return [*part.weights, *part.biases, *part.learned_key, *of_modules]
    if isinstance(part, FeedForward):
        return [*weight_names(part.up), *weight_names(part.down), *weight_names(part.gate)]
    if isinstance(part, (Linear, Norm)):
        return [part.weight] if part.bias is None else [part.weight, part.bias]
    return []
