"""The residual stream. Each sum waits for the norm that follows, and runs in its kernel."""

from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from fastattn.backend import note, reaches_kernels, takes_kernels
from fastattn.blocks.block import Given, Norm, Opaque, Weights, weight_of
from fastattn.functional.layer_norm import seeded_add_norm
from fastattn.reference import layer_norm as reference


class Scaling(NamedTuple):
    """These arguments of `seeded_add_norm`."""

    scale: float
    layer_scale: Tensor | None
    drop_path_p: float
    sequences: reference.Sequences | None


class Stream(NamedTuple):
    """Stands for `residual + scaling(dropout(branch))`, or for `residual` without a branch."""

    residual: Tensor
    branch: Tensor | None = None
    dropout_p: float = 0.0
    seed: Tensor | None = None  # for that dropout and `drop_path_p`, if the layer has drawn one
    scaling: Scaling | None = None
    rounded: Tensor | None = None  # the total as autocast would round it, if a norm has written it
    memory: Tensor | None = None  # the memory likewise, if a layer has cast it. It has no gradient.


def total(stream: Stream) -> Tensor:
    residual, branch, dropout_p, _, scaling = stream[:5]
    if branch is None:
        return residual
    if (dropout_p or scaling) and reaches_kernels(residual):
        return _in_one_launch(stream, norm=None)
    # At a rate that rounds away, torch's dropout would still zero one element in 2^25 on a GPU.
    if 1 - dropout_p < 1:
        branch = F.dropout(branch, dropout_p)
    if scaling is None:
        return residual + branch
    return reference.add_norm(branch, residual, norm=None, **_keywords(scaling))


def normalize(
    norm: Norm | Opaque | Given, weights: Weights, layer: nn.Module | None, stream: Stream,
    return_sum: bool = False,
) -> Any:  # fmt: skip
    """`norm(total(stream))`. With `return_sum` also the total, which flows past a pre-norm."""
    if not isinstance(norm, Norm):
        summed = total(stream)
        normed = (
            norm.result(weights, summed) if isinstance(norm, Given) else call(norm, layer, summed)
        )
        return (normed, summed) if return_sum else normed
    if norm.offset not in (0, 1):
        raise ValueError(f"a norm's offset must be 0 or 1, got {norm.offset}")
    weight, bias = weight_of(norm.weight, weights), weight_of(norm.bias, weights)
    options = {"norm": "layer" if norm.centered else "rms", "eps": norm.eps}
    if norm.offset:
        options["offset"] = True
    if fuses("add_layer_norm" if norm.centered else "add_rms_norm", stream.residual):
        return _in_one_launch(stream, weight, bias, return_sum=return_sum, **options)
    summed = total(stream)
    if norm.centered and not norm.offset:
        normed = F.layer_norm(summed, (norm.width,), weight, bias, norm.eps)
    elif norm.offset or bias is not None or (weight is not None and weight.dtype != summed.dtype):
        normed = reference.formula(summed, None, weight, bias, **options)
    else:
        normed = F.rms_norm(summed, (norm.width,), weight, norm.eps)
    return (normed, summed) if return_sum else normed


def _in_one_launch(stream: Stream, *affine: Tensor | None, **options: Any) -> Any:
    residual, branch, dropout_p, seed, scaling = stream[:5]
    if branch is None:
        return seeded_add_norm(residual, None, *affine, **options)
    if scaling is not None:
        options |= _keywords(scaling)
    return seeded_add_norm(branch, residual, *affine, dropout_p=dropout_p, seed=seed, **options)


def _keywords(scaling: Scaling) -> dict[str, Any]:
    return dict(zip(Scaling._fields, scaling, strict=True))


def fuses(op: str, x: Tensor) -> bool:
    """Away from the kernels there is nothing to gain over torch's own operators, one by one.

    `explain()` still gets the reason, and a demand for the kernels still raises.
    """
    return reaches_kernels(x) or takes_kernels(op, x)


def call(part: Opaque, layer: nn.Module | None, x: Tensor, *rest: Any) -> Tensor:
    """Run a part that isn't fused, and tell `explain()` which module is the cause."""
    if fuses(part.op, x):
        note(part.op, "reference", f"{part.module} has to be called: {part.reason}")
    return part.call(layer, x, *rest)
