"""The residual stream. Each sum waits for the LayerNorm that follows, and runs in its kernel."""

from typing import Any, NamedTuple

from torch import Tensor, nn

from fastattn.backend import note, reaches_kernels
from fastattn.checks.layers import check_loaded
from fastattn.functional.layer_norm import seeded_add_layer_norm
from fastattn.fusion.guards import dropout_rate, is_plain_norm, worth_fusing
from fastattn.fusion.sharded import check_not_split, is_sharded


class Stream(NamedTuple):
    """Stands for `residual + dropout(branch)`, or for `residual` while there is no branch."""

    residual: Tensor
    branch: Tensor | None = None
    dropout: Any = None  # a module, or None if the branch has had its dropout
    seed: Tensor | None = None  # for that dropout, if it is fused and the layer has drawn one


def total(stream: Stream) -> Tensor:
    residual, branch, dropout, _ = stream
    if branch is None:
        return residual
    return residual + (branch if dropout is None else dropout(branch))


def normalize(owner: nn.Module, stream: Stream, norm: Any, return_sum: Any = False) -> Any:
    """`norm(total(stream))`. With `return_sum` also the total, which flows past a pre-norm."""
    residual, branch, dropout, seed = stream
    if not (worth_fusing("add_layer_norm", residual) and is_plain_norm(norm)):
        if reaches_kernels(residual):
            note("add_layer_norm", "reference", "the norm has to be called")
        if isinstance(norm, nn.Module) and not is_sharded(norm):
            # SequenceParallel would sum its gradient over the ranks, or hide keys from attention.
            check_not_split("a norm's weight", norm._parameters.get("weight"))
        summed = total(stream)
        return (norm(summed), summed) if return_sum else norm(summed)
    check_loaded(owner, norm, residual)
    rate = 0.0 if dropout is None else dropout_rate(dropout)
    if rate is None:
        branch, rate = dropout(branch), 0.0
    x, skip = (residual, None) if branch is None else (branch, residual)
    return seeded_add_layer_norm(x, skip, norm.weight, norm.bias, norm.eps, rate, return_sum, seed)
