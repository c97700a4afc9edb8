"""A layer as data. It holds no tensor: a weight is its name in the layer, such as "norm1.bias"."""

from collections.abc import Callable, Iterable, Iterator
from operator import length_hint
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


class Given(NamedTuple):
    """In a stage, a part whose result is among the weights. With no name, it returns its input."""

    name: str | None = None

    def result(self, weights: Weights, x: Tensor) -> Any:
        return x if self.name is None else weights[self.name]


class LowRank(NamedTuple):
    """LoRA's term, `scale * linear(linear(dropout(x), a), b)`. Its dtype may be float32."""

    a: str
    b: str
    scale: float = 1.0
    dropout_p: float = 0.0
    start: int = 0  # among the outputs of a weight that is stacked from several
    transposed: bool = False  # whether they are (in, rank) and (rank, out)


class Linear(NamedTuple):
    weight: str
    bias: str | None = None
    # The start and stop among the outputs of a packed weight and bias. Either is taken whole if it
    # has just so many.
    rows: tuple[int, int] | None = None
    transposed: bool = False  # whether the weight is (in, out)
    low_rank: tuple[LowRank, ...] = ()  # added to the result. `rows` applies to each B too.


class Norm(NamedTuple):
    weight: str | None
    bias: str | None
    width: int
    eps: Any  # a float, or in an RMSNorm None for the dtype's
    centered: bool = True  # False is an RMSNorm
    offset: float = 0.0  # 1 scales by `1 + weight`, added in at least float32


class Rotary(NamedTuple):
    """`x * cos + rotate_half(x) * sin`, on as much of each head as `Batch.rotary` is wide.

    `rotate_half` gives (-second half, first half), or if `interleaved`, (-x1, x0, -x3, x2, ...).
    """

    interleaved: bool = False


class Attention(NamedTuple):
    projections: tuple[Linear | Opaque, ...]  # packed as (QKV,) or (Q, KV), or else (Q, K, V)
    out: Linear | Opaque
    heads: int
    head_dim: int
    batch_first: bool = True
    dropout_p: float = 0.0
    cross: bool = False  # whether the keys and values come from the memory
    scale: float | None = None
    window: Window | None = None
    learned_key: tuple[str, ...] = ()  # one more key, and its value
    zero_key: bool = False
    key_heads: int | None = None  # if groups of query heads share them
    rotary: Rotary | None = None  # in a self-attention
    query_norm: Norm | None = None  # before the rotation: over each head, or over them all
    key_norm: Norm | None = None
    softcap: float | None = None

    @property
    def extra_keys(self) -> int:
        return bool(self.learned_key) + self.zero_key

    @property
    def widths(self) -> tuple[int, int, int]:
        """Of Q, K and V."""
        of_keys = (self.key_heads or self.heads) * self.head_dim
        return self.heads * self.head_dim, of_keys, of_keys


class FeedForward(NamedTuple):
    """`down(dropout(activation(up(x))))`, or with a gate `activation(gate(x)) * up(x)` inside."""

    up: Linear | Opaque
    down: Linear | Opaque
    activation: str | Opaque
    dropout_p: float | Opaque = 0.0
    gate: Linear | Opaque | None = None


class Sublayer(NamedTuple):
    """`norm(x + branch(x))`, or with `norm_first`, `x + branch(norm(x))`.

    `branch(x)` is `drop_path(scale * layer_scale * dropout(branch_norm(body(x))))`.
    """

    norm: Norm | Opaque | Given | None
    body: Attention | FeedForward | Opaque | Given
    dropout: float | Opaque = 0.0
    norm_first: bool = False
    branch_norm: Norm | Opaque | None = None
    scale: float = 1.0
    layer_scale: str | None = None  # a (width,) weight
    drop_path: float = 0.0  # stochastic depth: the share of sequences that skip the branch


class Block(NamedTuple):
    sublayers: tuple[Sublayer, ...]

    @property
    def attentions(self) -> list[Attention]:
        return [each.body for each in self.sublayers if isinstance(each.body, Attention)]

    @property
    def drops(self) -> bool:
        """Whether a fused part has dropout or stochastic depth."""
        return any(map(any, map(_rates, self.sublayers)))

    def named(self, name: str) -> "Block":
        """With the layer's own name in front of each opaque module's."""

        prefix = f"{name}." if name else ""
        return _replaced(self, Opaque, lambda part: part._replace(module=prefix + part.module))


_COMPOUNDS = Block, Sublayer, Attention, FeedForward, Linear


def _replaced(part: Any, kind: type, function: Callable[[Any], Any]) -> Any:
    """With `function` applied to each part of this kind, in the order of `parts_of`."""
    if isinstance(part, kind):
        return function(part)
    if type(part) is not tuple and not isinstance(part, _COMPOUNDS):
        return part
    fields = [_replaced(field, kind, function) for field in part]
    return tuple(fields) if type(part) is tuple else type(part)(*fields)


def parts_of(part: Any) -> list[Any]:
    """A block or one of its parts, and then all the parts inside it, in the order of the fields."""
    found = [part]
    if type(part) is tuple or isinstance(part, _COMPOUNDS):
        for field in part:
            if isinstance(field, tuple):
                found += parts_of(field)
    return found


def opaque_parts(part: object) -> list[Opaque]:
    return [each for each in parts_of(part) if isinstance(each, Opaque)]


def low_rank_terms(part: object) -> list[LowRank]:
    return [each for each in parts_of(part) if isinstance(each, LowRank)]


def weight_names(part: object) -> list[str]:
    """Each name comes once."""
    names: list[str | None] = []
    for each in parts_of(part):
        if isinstance(each, (Linear, Norm)):
            names += each.weight, each.bias
        elif isinstance(each, Given):
            names.append(each.name)
        elif isinstance(each, LowRank):
            names += each.a, each.b
        elif isinstance(each, Attention):
            names += each.learned_key
        elif isinstance(each, Sublayer):
            names.append(each.layer_scale)
    return [name for name in dict.fromkeys(names) if name is not None]


def weight_of(name: str | None, weights: Weights) -> Tensor | None:
    return None if name is None else weights[name]


def rates_of(part: Any) -> tuple[float, ...]:
    """An attention's dropout rate, or each sublayer's `body.dropout_p`, `dropout` and `drop_path`.

    An opaque part's is 0. Those of the low-rank terms follow.
    """
    if isinstance(part, Attention):
        rates = [part.dropout_p]
    else:
        rates = [rate for each in part.sublayers for rate in _rates(each)]
    rates += [term.dropout_p for term in low_rank_terms(part)]
    # A plan takes no NumPy number. What is no number at all gets its error from the operation.
    return tuple(float(rate) if isinstance(rate, np.floating) else rate for rate in rates)


def with_rates(part: Any, rates: Iterable[Any]) -> Any:
    """The same part with other `rates_of`. An opaque part stays as it is."""
    rest = iter(rates)
    part = _with_own_rates(part, rest)
    if length_hint(rest, 1) == 0:  # no low-rank term: the search would slow each call with no plan
        return part
    return _replaced(part, LowRank, lambda term: term._replace(dropout_p=next(rest)))


def _with_own_rates(part: Any, rest: Iterator[Any]) -> Any:
    if isinstance(part, Attention):
        return part._replace(dropout_p=next(rest))
    sublayers = []
    for each in part.sublayers:
        body, (inner, dropout, drop_path) = each.body, (next(rest), next(rest), next(rest))
        if not isinstance(body, (Opaque, Given)) and not isinstance(body.dropout_p, Opaque):
            body = body._replace(dropout_p=inner)
        dropout = each.dropout if isinstance(each.dropout, Opaque) else dropout
        sublayers.append(each._replace(body=body, dropout=dropout, drop_path=drop_path))
    return Block(tuple(sublayers))


def _rates(sublayer: Sublayer) -> tuple[float, float, float]:
    body, dropout = sublayer.body, sublayer.dropout
    inner = 0.0 if isinstance(body, (Opaque, Given)) else body.dropout_p
    return (
        0.0 if isinstance(inner, Opaque) else inner,
        0.0 if isinstance(dropout, Opaque) else dropout,
        sublayer.drop_path,
    )
