"""Additive attention in plain PyTorch."""

import math

import torch
from torch import Tensor

from fastattn.reference.chunks import recomputed, spans, widened
from fastattn.reference.tracing import surely

CHUNK_ENTRIES = 2**21  # of the (batch, queries, keys, dim) tensor


def additive_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_weight: Tensor,
    key_padding_mask: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The output and the weights. Padding must be finite: see `without_padding`."""
    masked = None if key_padding_mask is None else key_padding_mask[:, None]
    weights = masked_softmax(additive_scores(query, key, score_weight), masked)
    return weights @ value, weights


def additive_scores(query: Tensor, key: Tensor, score_weight: Tensor) -> Tensor:
    """(batch, queries, keys), a chunk of queries at a time if there are many."""
    queries, entries = query.shape[1], key.numel()
    if not (surely(queries >= 8) and surely(queries * entries > 2 * CHUNK_ENTRIES)):
        return _scores(query, key, score_weight)
    # Save copies: the unchunked formula saves neither input, so the caller may edit them.
    query, shared = query.clone(), (widened(key.clone()), widened(score_weight))
    chunks = spans(queries, max(CHUNK_ENTRIES // entries, 4))
    return torch.cat([recomputed(_scores, query[:, a:b], *shared) for a, b in chunks], 1)


def _scores(query: Tensor, key: Tensor, score_weight: Tensor) -> Tensor:
    pairs = query[:, :, None] + key.to(query.dtype)[:, None]
    return pairs.tanh() @ score_weight.to(query.dtype)


def masked_softmax(scores: Tensor, masked: Tensor | None) -> Tensor:
    """The softmax over the entries that are not masked. A fully masked row gives zeros."""
    if masked is None:
        return scores.softmax(-1)
    visible = ~masked  # for backward, since the caller may edit its own mask before then
    sees = visible.any(-1, keepdim=True)
    return torch.where(visible, scores.masked_fill(masked & sees, -math.inf).softmax(-1), 0.0)
