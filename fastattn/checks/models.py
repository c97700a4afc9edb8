"""Checks on the models' settings and on the token ids that they are given."""

import torch
from torch import Tensor, nn

from fastattn.checks.arguments import check_is_tensor, check_tensors
from fastattn.checks.values import check_range, require


def check_tokens(name: str, tokens: Tensor, embedding: Tensor) -> None:
    """`tokens` are (batch, length) ids, beside the model."""
    check_is_tensor(name, tokens)
    if embedding.is_meta and not tokens.is_meta:
        raise ValueError(
            "embedding.weight is on the meta device, so it has no values: load it, and keep it out "
            "of any offloading, as it also projects the output"
        )
    check_tensors({"the model": embedding, name: tokens}, {})
    if tokens.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} must hold int64 or int32 token ids, got {tokens.dtype}")
    if tokens.dim() != 2 or tokens.shape[0] == 0 or tokens.shape[1] == 0:
        raise ValueError(
            f"{name} must have shape (batch, length), with both 1 or more, "
            f"got {tuple(tokens.shape)}"
        )


def check_vocabulary(name: str, tokens: Tensor, vocab_size: int) -> None:
    """The embedding's own assertion would name neither the argument nor the cause."""
    check_range(name, tokens, vocab_size, "as token ids (pad with pad_id, not -100)")
    require(
        tokens.clamp(0, vocab_size - 1) == tokens,
        f"{name} must hold token ids from 0 to vocab_size - 1: pad with pad_id, not -100",
    )


def non_finite_logits(model: nn.Module) -> ValueError:
    """The error for a search that has met them. Looking for the cause syncs for each weight."""
    cause = "its weights are finite, so an activation may have overflowed: try a wider dtype"
    for name, weight in model.named_parameters():
        if not (weight.is_meta or weight.isfinite().all()):
            cause = f"{name} holds NaN or infinity"
            break
    return ValueError(f"generate met non-finite logits from the model: {cause}")


def check_config(config: object, kind: type) -> None:
    if not isinstance(config, kind):
        raise TypeError(f"config must be a {kind.__name__}, got {type(config).__name__}")
