"""A fully masked query sees no key. The kernels give it zeros, as `"sdpa"` does in most models.

`"eager"`, and T5 under any name, hide a key by the lowest float instead. That absorbs all of
such a query's scores, so it averages every value, later ones too. T5's start token is one
under `decoder_input_ids != pad`, and a loss reads it. Nothing here makes a host sync.

On a GPU the mask isn't read. So those models' decoders apply a given mask densely unless they
unpad, and T5's position bias gets "eager"'s gradient from a row that is all padding.
"""

import torch
from torch import Tensor

from fastattn.blocks.batch import Batch
from fastattn.checks.layers import Masks
from fastattn.checks.values import host_values

LOWEST = torch.finfo(torch.bfloat16).min  # float32 holds it too


def has_fully_masked(padding: Tensor, causal: bool) -> Tensor:
    """(batch,): whether a row has a fully masked query."""
    return padding[:, 0] if causal else padding.all(1)


def averaging(masks: Masks, queries: int, cache_lengths: Tensor | None = None) -> Masks:
    """Masks that hide the same keys, under which a fully masked query averages the values."""
    dense, padding, causal = masks.dense, masks.padding, masks.causal
    if dense is not None and dense.dtype == torch.bool:
        return Masks(_as_scores(dense), None, False)
    if padding is None or padding.dtype != torch.bool:
        return masks
    seen = host_values(has_fully_masked(padding, causal))
    if seen is not None and not seen.any():
        return masks
    if seen is None and not causal:  # on a GPU that is every batch, so nothing grows for it
        return Masks(None, _as_scores(padding), False)
    hidden = padding[:, None, None]
    if causal:
        keys = torch.arange(padding.shape[1], device=padding.device)
        ends = padding.shape[1] if cache_lengths is None else cache_lengths.view(-1, 1, 1, 1)
        last_seen = torch.arange(queries, device=padding.device)[:, None] + (ends - queries)
        hidden = hidden | (keys > last_seen)
    return Masks(_as_scores(hidden), None, False)


def with_position_bias(batch: Batch, bias: Tensor | None, replaces: bool) -> Batch:
    """T5's bias takes a dense mask in, so that its layers have one term to add.

    `"sdpa"` doesn't add a bool mask. It `replaces` a hidden key's bias, which then has no gradient.
    """
    masks = batch.own
    if bias is None or not isinstance(masks, Masks) or masks.dense is None:
        return batch._replace(bias=bias)
    if masks.dense.dtype == torch.bool:
        return batch._replace(bias=bias)
    if replaces:
        bias = torch.where(masks.dense > LOWEST, bias, 0.0)
    return batch._replace(own=masks._replace(dense=None), bias=bias + masks.dense)


def with_cross_bias(batch: Batch, bias: Tensor | None) -> Batch:
    """Likewise for cross-attention."""
    masks = batch.cross
    if bias is None or not isinstance(masks, Masks) or masks.dense is None:
        return batch._replace(cross_bias=bias)
    joined = with_position_bias(Batch(masks), bias, replaces=False)
    return batch._replace(cross=joined.own, cross_bias=joined.bias)


def _as_scores(hidden: Tensor) -> Tensor:
    """The kernels skip tiles of -inf, so only fully masked queries get the lowest float."""
    term = torch.full_like(hidden[..., :1], -torch.inf, dtype=torch.float32)
    return torch.where(hidden, term.masked_fill(hidden.all(-1, keepdim=True), LOWEST), 0.0)
