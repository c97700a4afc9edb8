"""Torch's norms and dropouts as parts of a `Block`. Every model family has these."""

from functools import partial
from typing import Any

from torch import Tensor, nn

from fastattn.blocks.block import Norm, Opaque
from fastattn.blocks.guards import is_plain, why_called
from fastattn.blocks.sharded import check_not_split, is_sharded
from fastattn.blocks.weights import attribute
from fastattn.blocks.wrapped import placement


def describe_norm(owner: nn.Module, name: str, ungathered: bool = False) -> Norm | Opaque:
    norm = attribute(owner, name)
    reason = why_called(norm, nn.LayerNorm, nn.RMSNorm, ungathered=ungathered, on=placement(owner))
    if reason is None and len(norm.normalized_shape) != 1:
        reason = "it normalises over several axes"
    if reason is not None:
        return Opaque("add_layer_norm", name, reason, partial(_call_norm, name))
    centered = isinstance(norm, nn.LayerNorm)
    bias = f"{name}.bias" if centered else None
    return Norm(f"{name}.weight", bias, norm.normalized_shape[0], norm.eps, centered)


def describe_dropout(owner: nn.Module, name: str) -> float | Opaque:
    dropout = attribute(owner, name)
    if (rate := dropout_rate(dropout)) is not None:
        return rate
    return Opaque(
        "dropout", name, why_called(dropout, nn.Dropout) or "", partial(call_module, name)
    )


def dropout_rate(dropout: Any) -> float | None:
    """What a plain dropout drops right now, or None if it has to be called."""
    if is_plain(dropout, nn.Dropout):
        return dropout.p if dropout.training else 0.0
    return 0.0 if is_plain(dropout, nn.Identity) else None


def call_module(name: str, owner: nn.Module, x: Tensor) -> Tensor:
    return attribute(owner, name)(x)


def _call_norm(name: str, owner: nn.Module, x: Tensor) -> Tensor:
    norm = attribute(owner, name)
    if isinstance(norm, nn.Module) and not is_sharded(norm):
        # SequenceParallel would sum its gradient over the ranks, or hide keys from attention.
        check_not_split(f"{name}.weight", norm._parameters.get("weight"))
    return norm(x)
