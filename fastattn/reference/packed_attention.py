"""Packed sequences in groups of similar length, so that no short one is padded to the longest.

Eager code on the CPU reads the lengths. Elsewhere the groups go by rank, since the nth longest has
at most 1/n of the tokens. That needs no host sync, and time grows as the tokens times `max_seqlen`.
In a graph with dynamic sizes, all sequences are padded to `max_seqlen`.
"""

from collections import defaultdict
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastattn.reference import long_attention
from fastattn.reference.attention import repacked
from fastattn.reference.attention import varlen_attention as padded_attention
from fastattn.reference.tracing import has_values, is_static

MIN_SCORES = 2**16  # of one head, with all sequences padded alike. Fewer aren't worth grouping.
SHORT = 16  # sequences up to this length share a group


class Group(NamedTuple):
    """Sequences that are padded to the same numbers of queries and keys."""

    members: Tensor
    queries: int
    keys: int
    is_full: bool = False  # none of them needs padding
    shift: int | None = None  # each one's keys less its queries, if that is known to be the same


def varlen_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *,
    diagonal: int | None = None,
    bias: Tensor | None = None,
    **options: Any,
) -> Any:
    """The reference's `varlen_attention`, at a cost that follows the sequences' own lengths."""
    count, tokens_q, tokens_k = cu_seqlens_q.shape[0] - 1, query.shape[0], key.shape[0]
    is_self = cu_seqlens_q is cu_seqlens_k
    static = is_static(count, tokens_q, tokens_k, max_seqlen_q, max_seqlen_k)
    if not static or count * min(max_seqlen_q, tokens_q) * min(max_seqlen_k, tokens_k) < MIN_SCORES:
        return padded_attention(
            query, key, value, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k,
            diagonal=diagonal, bias=bias, attend=long_attention.attention, **options,
        )  # fmt: skip

    starts_q, lengths_q = _extents(cu_seqlens_q, max_seqlen_q, tokens_q)
    starts_k, lengths_k = _extents(cu_seqlens_k, max_seqlen_k, tokens_k)
    if query.is_cpu and has_values(lengths_q) and has_values(lengths_k):
        groups = _by_length(lengths_q, lengths_k)
    else:
        longest = min(max_seqlen_q, tokens_q), min(max_seqlen_k, tokens_k)
        tokens = max(tokens_q, tokens_k) if is_self else tokens_q + tokens_k
        shift = 0 if is_self and (tokens_q, max_seqlen_q) == (tokens_k, max_seqlen_k) else None
        groups = _by_rank(lengths_q.maximum(lengths_k), tokens, *longest, shift)

    rows_q = [_rows(starts_q, lengths_q, g.members, g.queries, tokens_q) for g in groups]
    rows_k = [_rows(starts_k, lengths_k, g.members, g.keys, tokens_k) for g in groups]
    results = []
    for group, q, k, v in zip(
        groups, _padded(query, rows_q), _padded(key, rows_k), _padded(value, rows_k), strict=True
    ):
        shifts: int | Tensor | None = group.shift if diagonal is None else diagonal
        if shifts is None:
            shifts = (lengths_k - lengths_q)[group.members].view(-1, 1, 1, 1)
        lengths = None if group.is_full else lengths_k[group.members]
        corner = None if bias is None else bias[..., : group.queries, : group.keys]
        result = long_attention.attention(
            q, k, v, cache_lengths=lengths, diagonal=shifts, bias=corner, **options
        )
        results.append(result)
    return repacked(results, rows_q, tokens_q)


def wrong_rows(queries: tuple[Tensor, int, int], keys: tuple[Tensor, int, int]) -> Tensor:
    """The queries that wrong offsets affect. A side is its offsets, its longest and its tokens."""
    offsets, _, tokens = queries
    invalid, too_long = [], []
    for side, longest, rows in (queries, keys):
        lengths = side[1:] - side[:-1]
        invalid += [lengths < 0, side < 0, side > rows]
        too_long.append(lengths > longest)
    places, counts = offsets.long().clamp(0, tokens), (too_long[0] | too_long[1]).long()
    steps = places.new_zeros(tokens + 1).scatter_add(0, places[:-1], counts)
    return (steps.scatter_add(0, places[1:], -counts).cumsum(0)[:-1] > 0) | torch.cat(invalid).any()


def with_nan(result: Any, rows: Tensor) -> Any:
    """An attention's result, with NaN in these rows of its output, and so in their gradients."""
    output = result if isinstance(result, Tensor) else result[0]
    factors = torch.where(rows, torch.nan, 1.0).to(output.dtype)
    output = output * factors.view(-1, *(1,) * (output.dim() - 1))
    return output if isinstance(result, Tensor) else (output, *result[1:])


def _extents(offsets: Tensor, longest: int, tokens: int) -> tuple[Tensor, Tensor]:
    """Each sequence's start and length, clamped as the kernels clamp them."""
    offsets = offsets.long().clamp(0, tokens)
    return offsets[:-1], offsets.diff().clamp(0, longest)


def _by_length(lengths_q: Tensor, lengths_k: Tensor) -> list[Group]:
    """Sequences whose lengths round up to the same powers of two."""
    pairs = list(zip(lengths_q.tolist(), lengths_k.tolist(), strict=True))
    classes = defaultdict(list)
    for index, (q, k) in enumerate(pairs):
        classes[(max(q, SHORT) - 1).bit_length(), (max(k, SHORT) - 1).bit_length()].append(index)
    groups = []
    for members in classes.values():
        shapes = {pairs[index] for index in members}
        shifts = {k - q for q, k in shapes}
        queries, keys = map(max, zip(*shapes, strict=True))
        shift = shifts.pop() if len(shifts) == 1 else None
        indices = torch.tensor(members, device=lengths_q.device)
        groups.append(Group(indices, queries, keys, len(shapes) == 1, shift))
    return groups


def _by_rank(
    lengths: Tensor, tokens: int, queries: int, keys: int, shift: int | None
) -> list[Group]:
    """Groups that need no host sync: the nth longest has at most 1/n of the tokens."""
    order, count = lengths.argsort(descending=True), lengths.shape[0]
    groups, start, bound = [], 0, max(queries, keys)
    while start < count:
        # Past this rank the bound is less than half of this group's.
        end = count if bound <= SHORT else min(count, max(2 * tokens // bound, start + 1))
        groups.append(Group(order[start:end], min(queries, bound), min(keys, bound), shift=shift))
        start, bound = end, tokens // (end + 1)
    return groups


def _rows(starts: Tensor, lengths: Tensor, members: Tensor, longest: int, tokens: int) -> Tensor:
    """(members, longest) rows. Padding points at row `tokens`, one past the last."""
    steps = torch.arange(longest, device=starts.device)
    return torch.where(steps < lengths[members, None], starts[members, None] + steps, tokens)


def _padded(packed: Tensor, rows: list[Tensor]) -> list[Tensor]:
    """Each group as (members, heads, longest, dim). One gather serves all, and so one gradient."""
    picks = torch.cat([each.flatten() for each in rows])
    picked = F.pad(packed, (0, 0, 0, 0, 0, 1)).index_select(0, picks)
    parts = picked.split([each.numel() for each in rows])
    return [
        part.unflatten(0, each.shape).transpose(1, 2)
        for part, each in zip(parts, rows, strict=True)
    ]
