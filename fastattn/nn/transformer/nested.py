"""Nested tensors, strided or jagged, go through the layers as a padded batch and its mask."""

import torch
from torch import Tensor, nn

from fastattn import internals
from fastattn.checks.layers import Masks
from fastattn.nn.transformer.describe import is_batch_first


def unnest(name: str, sequences: Tensor, module: nn.Module) -> tuple[Tensor, Tensor | None]:
    """A batch padded with zeros, and where they are. A dense tensor comes back as it is."""
    if not sequences.is_nested:
        return sequences, None
    if not is_batch_first(module):
        raise ValueError(f"{name} is nested, which needs a module with batch_first=True")
    if sequences.dim() != 3:
        raise ValueError(
            f"a nested {name} must have axes (batch, length, width), got {sequences.dim()} axes"
        )
    if sequences.layout == torch.jagged:
        sequences = sequences.contiguous()
        lengths = sequences.offsets().diff()  # type: ignore[attr-defined]
    else:
        lengths = internals.nested_sizes(sequences)[:, 0].to(sequences.device, non_blocking=True)
    if sequences.numel() == 0:  # which torch won't pad
        padded = sequences.values().view(sequences.size(0), 0, sequences.size(-1))
    else:
        padded = sequences.to_padded_tensor(0.0)
    return padded, torch.arange(padded.shape[1], device=padded.device) >= lengths[:, None]


def unnest_keys(name: str, keys: Tensor, masks: Masks, module: nn.Module) -> tuple[Tensor, Masks]:
    """`unnest`, for the tensor that `masks` are about."""
    if not keys.is_nested:
        return keys, masks
    check_unmasked(name, keys, masks)
    padded, padding = unnest(name, keys, module)
    return padded, Masks(None, padding, masks.hint)


def check_unmasked(name: str, keys: Tensor, masks: Masks) -> None:
    if keys.is_nested and (
        masks.padding is not None or (masks.dense is not None and not masks.hint)
    ):
        raise ValueError(
            f"{name} is nested, so it takes no masks but the causal hint: pad it to use them"
        )


def nest_like(padded: Tensor, like: Tensor) -> Tensor:
    """The inverse of `unnest(like)`, for a result of the same width."""
    if not like.is_nested:
        return padded
    if like.layout != torch.jagged:
        if padded.numel() == 0:  # or the backward pass would have to pad
            return torch.nested.as_nested_tensor(list(padded))
        return internals.nested_from_padded(padded.contiguous(), internals.nested_sizes(like))
    like = like.contiguous()
    offsets = like.offsets()  # type: ignore[attr-defined]
    tokens = torch.arange(like.values().shape[0], device=offsets.device)
    rows = torch.searchsorted(offsets, tokens, right=True) - 1
    values = padded[rows, tokens - offsets[rows]]
    return torch.nested.nested_tensor_from_jagged(values, offsets, max_seqlen=padded.shape[1])
