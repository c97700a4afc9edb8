"""Luong's local attention in plain PyTorch."""

import torch
from torch import Tensor

from fastattn.reference.additive_attention import additive_scores, masked_softmax
from fastattn.reference.tracing import surely


def local_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_weight: Tensor | None,
    *,
    half_window: int,
    lengths: Tensor | None = None,
    centres: Tensor | None = None,
    step: int | Tensor = 0,
    need_weights: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """The output, and the weights over the whole source if wanted. Padding must be finite."""
    batch, queries, _ = query.shape
    keys, span = key.shape[1], 2 * half_window + 1
    if lengths is None:
        lengths = torch.full((batch,), keys, device=key.device)
    ends = lengths.clamp(0, keys)[:, None, None]
    if centres is None:
        first = step.clamp(0, keys).reshape(-1, 1, 1) if isinstance(step, Tensor) else step
        middles = (torch.arange(queries, device=key.device)[:, None] + first).minimum(ends - 1)
    else:
        # A NaN centre gets an arbitrary window, so that the NaN reaches the output.
        middles = centres.detach().nan_to_num(0.0).floor().clamp(-(2**30), 2**30).long()[:, :, None]

    # Copying out the windows pays when they are a small part of the source: a far smaller one if
    # the scores of many queries would be one matmul.
    one_matmul = score_weight is None and not surely(queries == 1)
    gathers = surely((32 if one_matmul else 2) * span <= keys)
    if gathers:
        starts = (middles - half_window).clamp(0, keys - span)
        positions = starts + torch.arange(span, device=key.device)
        query, key, value = query.flatten(0, 1)[:, None], *_windows(positions, key, value)
    else:
        positions = torch.arange(keys, device=key.device).expand(batch, queries, keys)

    if score_weight is None:
        scores = query @ key.transpose(-2, -1)
    else:
        scores = additive_scores(query, key, score_weight)
    masked = ((positions - middles).abs() > half_window) | (positions >= ends)
    weights = masked_softmax(scores.view(positions.shape), masked)
    if centres is not None:
        bell = torch.exp((positions - centres[:, :, None]).square() * (-2 / half_window**2))
        # An entropy's gradient is infinite at a weight of zero, and mustn't reach the centres.
        weights = (weights * bell.masked_fill(masked, 0.0)).to(value.dtype)

    output = (weights.view(scores.shape) @ value).view(batch, queries, value.shape[2])
    if need_weights and gathers:
        weights = weights.new_zeros(batch, queries, keys).scatter(2, positions, weights)
    return output, weights if need_weights else None


def _windows(positions: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """Each query's keys and values, as a batch of (batch * queries) short sources."""
    batch, queries, span = positions.shape
    offsets = torch.arange(batch, device=key.device)[:, None, None] * key.shape[1]
    rows = (positions + offsets).flatten()

    def pick(source: Tensor) -> Tensor:
        picked = source.flatten(0, 1).index_select(0, rows)
        return picked.view(batch * queries, span, source.shape[2])

    windows = pick(key)
    return windows, windows if value is key else pick(value)
