"""A `Linear`'s matmul. Its rows of a packed weight, and a transposed weight, are views."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from fastattn.blocks.block import Given, Linear, LowRank, Opaque, Weights, weight_of
from fastattn.blocks.stream import call
from fastattn.casting import autocast
from fastattn.functional.low_rank import Term, add_low_rank


def project(
    part: Linear | Opaque | Given, weights: Weights, layer: nn.Module | None, x: Tensor
) -> Tensor:
    if isinstance(part, Given):
        return part.result(weights, x)
    if isinstance(part, Opaque):
        return call(part, layer, x)
    if not part.low_rank:
        return F.linear(x, *operands(part, weights))
    x, terms = autocast(x), [_term(each, part.rows, weights) for each in part.low_rank]
    return add_low_rank(F.linear(x, *operands(part, weights)), x, terms)


def project_each(
    parts: Sequence[Any], weights: Weights, layer: nn.Module | None, inputs: Sequence[Tensor]
) -> list[Tensor]:
    """Parts that divide a weight between them share a matmul, if they share their input too.

    Otherwise they split the weight once, so that its gradient is one `cat`.
    """
    if len(parts) == 1 or (span := _span(parts)) is None:
        return [project(part, weights, layer, x) for part, x in zip(parts, inputs, strict=False)]
    spans, inputs = sorted(part.rows for part in parts), inputs[: len(parts)]

    def split(packed: Tensor, axis: int) -> list[Tensor]:
        pieces = packed.split_with_sizes([stop - start for start, stop in spans], axis)
        return [pieces[spans.index(part.rows)] for part in parts]

    def each(fetch: Callable[..., Any], names: set) -> list[Any]:
        if len(names) == 1 and (packed := _rows(fetch(parts[0], weights), span)) is not None:
            return split(packed, 0)
        return [_rows(fetch(part, weights), part.rows) for part in parts]

    if all(x is inputs[0] for x in inputs) and (whole := joined(parts)):
        return split(project(whole, weights, layer, inputs[0]), inputs[0].dim() - 1)
    if any(part.low_rank for part in parts):
        return [project(part, weights, layer, x) for part, x in zip(parts, inputs, strict=True)]
    matrices = each(_weight, {part.weight for part in parts})
    biases = each(_bias, {part.bias for part in parts})
    return [F.linear(*three) for three in zip(inputs, matrices, biases, strict=True)]


def operands(part: Linear, weights: Weights) -> tuple[Any, Any]:
    """The weight and the bias, as `F.linear` takes them."""
    weight, bias, rows = _weight(part, weights), weight_of(part.bias, weights), part.rows
    return (weight, bias) if rows is None else (_rows(weight, rows), _rows(bias, rows))


def joined(parts: Sequence[Any]) -> Linear | None:
    """The one part that has all their outputs, if they are adjacent rows of a weight."""
    if (span := _span(parts)) is None:
        return None
    whole = parts[0]._replace(rows=span)
    return whole if all(part._replace(rows=span) == whole for part in parts) else None


def narrowed(part: Linear | Opaque, start: int, stop: int) -> Linear | Opaque:
    """The part that gives only these of its outputs."""
    if isinstance(part, Opaque):
        return part._replace(call=partial(_call_narrowed, part.call, start, stop))
    first = 0 if part.rows is None else part.rows[0]
    return part._replace(rows=(first + start, first + stop))


def _span(parts: Sequence[Any]) -> tuple[int, int] | None:
    """The rows of them all, if in some order each one's start where the last one's stop."""
    for part in parts:
        if not isinstance(part, Linear) or part.rows is None:
            return None
    spans = sorted(part.rows for part in parts)
    if any(one[1] != other[0] for one, other in pairwise(spans)):
        return None
    return spans[0][0], spans[-1][1]


def _term(term: LowRank, rows: tuple[int, int] | None, weights: Weights) -> Term:
    a: Any = weights[term.a]
    b: Any = weights[term.b]
    if term.transposed:
        a, b = a.t(), b.t()
    return Term(a, _rows(b, rows), term.scale, term.dropout_p, term.start)


def _weight(part: Linear, weights: Weights) -> Any:
    weight: Any = weights[part.weight]
    return weight.t() if part.transposed else weight


def _bias(part: Linear, weights: Weights) -> Any:
    return weight_of(part.bias, weights)


def _rows(tensor: Any, rows: tuple[int, int] | None) -> Any:
    if tensor is None or rows is None or tensor.shape[0] == rows[1] - rows[0]:
        return tensor
    return tensor[rows[0] : rows[1]]


def _call_narrowed(
    function: Callable[..., Tensor], start: int, stop: int, layer: nn.Module, x: Tensor
) -> Tensor:
    return function(layer, x)[..., start:stop]
