"""`add_low_rank`: a linear map's low-rank terms (LoRA), added to its result. Internal."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastattn.backend import takes_kernels
from fastattn.casting import autocast, cast_dtype
from fastattn.checks.arguments import check_probability, check_shape
from fastattn.functional.seeds import dropout_seed
from fastattn.ops import low_rank as ops
from fastattn.plans.floats import as_float
from fastattn.plans.plan import planned
from fastattn.reference.low_rank import low_rank

HIGHEST_RANK = 256


class Term(NamedTuple):
    a: Tensor  # (rank, inputs)
    b: Tensor  # (outputs, rank)
    scale: float
    dropout_p: float = 0.0
    start: int = 0  # the first of the result's columns that it is added to


@planned("add_low_rank")
def add_low_rank(base: Tensor, x: Tensor, terms: Sequence[Term]) -> Tensor:
    """`base`, which is a linear map of `x`, plus each `scale * linear(linear(dropout(x), a), b)`.

    Each term has its own mask. Without autocast, its factors are in float32 or as `x` is.
    """
    for term in terms:
        _check(base, x, term)
    limit = None
    if any(term.a.shape[0] > HIGHEST_RANK for term in terms):
        limit = f"a rank is above {HIGHEST_RANK}"
    if not takes_kernels("add_low_rank", x, limit):
        total = base
        for a, b, scale, dropout_p, start in terms:
            added, after = low_rank(x, a, b, scale, dropout_p), base.shape[-1] - start - b.shape[0]
            total = total + (F.pad(added, (start, after)) if start or after else added)
        return total.to(base.dtype)
    rounds, x = cast_dtype(x) is not None, autocast(x)
    for group in _alike(terms):
        all_a, all_b, scales, rates, starts = zip(*group, strict=True)
        factors = [torch.cat(each) if len(each) > 1 else each[0] for each in (all_a, all_b)]
        options = dropout_seed(rates[0], x), as_float(rates[0]), as_float(scales[0])
        widths = [each.shape[0] for each in all_b]
        base = ops.add_low_rank(base, x, *factors, *options, list(starts), widths, rounds)[0]
    return base


def _alike(terms: Sequence[Term]) -> list[list[Term]]:
    """The groups that can share their launches."""
    kinds: list[tuple] = []
    groups: list[list[Term]] = []
    for term in terms:
        kind = term.a.shape[0], term.a.dtype, term.b.dtype, term.scale, term.dropout_p
        if kind not in kinds:
            kinds.append(kind)
            groups.append([])
        groups[kinds.index(kind)].append(term)
    return groups


def _check(base: Tensor, x: Tensor, term: Term) -> None:
    a, b, _, dropout_p, start = term
    check_probability("an adapter's dropout", dropout_p)
    if a.dim() != 2 or b.dim() != 2 or not 0 <= start <= base.shape[-1] - b.shape[0]:
        raise ValueError(
            f"an adapter of shapes {tuple(a.shape)} and {tuple(b.shape)} doesn't fit a linear map "
            f"from {x.shape[-1]} to {base.shape[-1]}"
        )
    check_shape("an adapter's A", a, (b.shape[1], x.shape[-1]), "(rank, inputs)")
    if a.device != x.device or b.device != x.device:
        raise ValueError(f"an adapter is on {a.device} and {b.device}, and its input on {x.device}")
    dtypes = {cast_dtype(each) or each.dtype for each in (a, b)}
    if dtypes not in ({base.dtype}, {torch.float32}):
        raise TypeError(f"an adapter in {a.dtype} and {b.dtype} can't be added to {base.dtype}")
