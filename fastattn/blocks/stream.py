"""The residual stream. Each sum waits for the norm that follows, and runs in its kernel."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastattn.backend import fall_back, note, reaches_kernels, takes_kernels
from fastattn.blocks.block import Norm, Opaque, Weights
from fastattn.functional.layer_norm import seeded_add_layer_norm, seeded_add_rms_norm


class Stream(NamedTuple):
    """Stands for `residual + dropout(branch)`, or for `residual` while there is no branch."""

    residual: Tensor
    branch: Tensor | None = None
    dropout_p: float = 0.0
    seed: Tensor | None = None  # for that dropout, if the layer has drawn one
    rounded: Tensor | None = None  # the total as autocast would round it, if a norm has written it
    memory: Tensor | None = None  # the memory likewise, if a layer has cast it. It has no gradient.


def total(stream: Stream) -> Tensor:
    residual, branch, dropout_p = stream[:3]
    if branch is None:
        return residual
    # At a rate that rounds away, torch's dropout would still zero one element in 2^25 on a GPU.
    return residual + (F.dropout(branch, dropout_p) if 1 - dropout_p < 1 else branch)


def normalize(
    norm: Norm | Opaque, weights: Weights, layer: nn.Module | None, stream: Stream,
    return_sum: bool = False,
) -> Any:  # fmt: skip
    """`norm(total(stream))`. With `return_sum` also the total, which flows past a pre-norm."""
    residual, branch, dropout_p, seed = stream[:4]
    if isinstance(norm, Opaque):
        summed = total(stream)
        normed = call(norm, layer, summed)
        return (normed, summed) if return_sum else normed
    weight, bias = (None if name is None else weights[name] for name in norm[:2])
    op = "add_layer_norm" if norm.centered else "add_rms_norm"
    is_plain = not norm.offset and (norm.centered or bias is None)
    if fuses(op, residual):
        x, skip = (residual, None) if branch is None else (branch, residual)
        options = norm.eps, dropout_p, return_sum, seed
        if not is_plain:
            fall_back(op, "its kernels take neither an offset nor an RMSNorm's bias")
        elif norm.centered:
            return seeded_add_layer_norm(x, skip, weight, bias, *options)
        else:
            return seeded_add_rms_norm(x, skip, weight, *options)
    summed = total(stream)
    if not is_plain:
        normed = _in_float32(norm, summed, weight, bias)
    elif norm.centered:
        normed = F.layer_norm(summed, (norm.width,), weight, bias, norm.eps)
    else:
        normed = F.rms_norm(summed, (norm.width,), weight, norm.eps)
    return (normed, summed) if return_sum else normed


def _in_float32(norm: Norm, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    normed = (F.layer_norm if norm.centered else F.rms_norm)(wide, (norm.width,), eps=norm.eps)
    if weight is not None:
        normed = normed * (norm.offset + weight.to(wide.dtype))
    return (normed if bias is None else normed + bias).to(x.dtype)


def fuses(op: str, x: Tensor) -> bool:
    """Away from the kernels there is nothing to gain over torch's own operators, one by one.

    `explain()` still hears why, and a demand for the kernels still raises.
    """
    return reaches_kernels(x) or takes_kernels(op, x)


def call(part: Opaque, layer: nn.Module | None, x: Tensor, *rest: Any) -> Tensor:
    """Run a part that isn't fused, and tell `explain()` which module is the cause."""
    if fuses(part.op, x):
        note(part.op, "reference", f"{part.module} has to be called: {part.reason}")
    return part.call(layer, x, *rest)
