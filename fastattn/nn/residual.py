"""The residual stream. Each sum waits for the LayerNorm that follows, and runs in its kernel."""

from typing import Any, NamedTuple

from torch import Tensor, nn

from fastattn.functional.layer_norm import add_layer_norm
from fastattn.nn.plain import dropout_rate, is_plain, worth_fusing


class Stream(NamedTuple):
    """Stands for `residual + dropout(branch)`, or for `residual` while there is no branch."""

    residual: Tensor
    branch: Tensor | None = None
    dropout: Any = None  # a module, or None if the branch has had its dropout


def total(stream: Stream) -> Tensor:
    residual, branch, dropout = stream
    if branch is None:
        return residual
    return residual + (branch if dropout is None else dropout(branch))


def normalize(stream: Stream, norm: Any, return_sum: Any = False) -> Any:
    """`norm(total(stream))`. With `return_sum` also the total, which flows past a pre-norm."""
    residual, branch, dropout = stream
    if not (
        worth_fusing("add_layer_norm", residual)
        and is_plain(norm, nn.LayerNorm)
        and len(norm.normalized_shape) == 1
    ):
        summed = total(stream)
        return (norm(summed), summed) if return_sum else norm(summed)
    rate = 0.0 if dropout is None else dropout_rate(dropout)
    if rate is None:
        branch, rate = dropout(branch), 0.0
    x, skip = (residual, None) if branch is None else (branch, residual)
    return add_layer_norm(
        x, skip, norm.weight, norm.bias, eps=norm.eps, dropout_p=rate, return_sum=return_sum
    )
