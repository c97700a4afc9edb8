"""The residual stream. Each sum waits for the LayerNorm that follows, and runs in its kernel."""

from typing import Any, NamedTuple

from torch import Tensor, nn

from fastattn.functional.layer_norm import add_layer_norm
from fastattn.nn.plain import dropout_rate, is_plain


class Stream(NamedTuple):
    """Stands for `residual + dropout(branch)`, or for `residual` while there is no branch."""

    residual: Tensor
    branch: Tensor | None = None
    dropout: nn.Module | None = None


def total(stream: Stream) -> Tensor:
    residual, branch, dropout = stream
    if branch is None:
        return residual
    return residual + (branch if dropout is None else dropout(branch))


def normalize(stream: Stream, norm: Any) -> Tensor:
    """`norm(total(stream))`"""
    if not _fuses(norm):
        return norm(total(stream))
    if stream.branch is None:
        return add_layer_norm(stream.residual, None, norm.weight, norm.bias, eps=norm.eps)
    return _fused(stream.residual, stream.branch, stream.dropout, norm, return_sum=False)


def normalize_and_total(stream: Stream, norm: nn.Module) -> tuple[Tensor, Tensor]:
    """Both, for a pre-norm layer, whose stream flows past the norm."""
    if stream.branch is not None and _fuses(norm):
        return _fused(stream.residual, stream.branch, stream.dropout, norm, return_sum=True)
    summed = total(stream)
    return normalize(Stream(summed), norm), summed


def _fuses(norm: Any) -> bool:
    return is_plain(norm, nn.LayerNorm) and len(norm.normalized_shape) == 1


def _fused(residual: Tensor, branch: Tensor, dropout: Any, norm: Any, return_sum: Any) -> Any:
    rate = 0.0 if dropout is None else dropout_rate(dropout)
    if rate is None:
        branch, rate = dropout(branch), 0.0
    return add_layer_norm(
        branch,
        residual,
        norm.weight,
        norm.bias,
        eps=norm.eps,
        dropout_p=rate,
        return_sum=return_sum,
    )
