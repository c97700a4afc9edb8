"""Dropout, residual and LayerNorm or RMSNorm in plain PyTorch."""

from functools import partial
from math import prod
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastattn import internals
from fastattn.reference.tracing import exports_onnx

# Autocast runs torch's RMSNorm in float32 on these. In torch 2.11 it does so nowhere.
_RMS_AUTOCAST_DEVICES = tuple(
    device.lower()
    for device in ("CPU", "CUDA", "XPU", "MPS")
    if internals.has_kernel("aten::rms_norm", f"Autocast{device}")
)


class Sequences(NamedTuple):
    """Row `r` of a flattened batch belongs to sequence `r // stride % batch`."""

    batch: int
    stride: int  # the length where the batch comes first, and 1 where it comes second
    places: Tensor | None = None  # (tokens,): for packed tokens, each one's `r`

    @classmethod
    def of(cls, x: Tensor) -> "Sequences":
        """Along its first axis."""
        return cls(x.shape[0] if x.dim() > 1 else 1, prod(x.shape[1:-1]))


def add_norm(
    x: Tensor, *args: Any, dropout_p: float = 0.0, drop_path_p: float = 0.0,
    sequences: Sequences | None = None, **options: Any,
) -> Any:  # fmt: skip
    """`formula`, with masks of torch's own."""
    if dropout_p > 0:
        x = F.dropout(x, dropout_p)
    if drop_path_p > 0:
        sequences = sequences or Sequences.of(x)
        options["keep_path"] = torch.rand(sequences.batch, device=x.device) >= drop_path_p
    return formula(x, *args, drop_path_p=drop_path_p, sequences=sequences, **options)


def formula(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    norm: str | None = "layer",
    eps: Any = 1e-5,
    offset: bool = False,
    dropout_p: float = 0.0,
    keep: Tensor | None = None,
    scale: float = 1.0,
    layer_scale: Tensor | None = None,
    drop_path_p: float = 0.0,
    sequences: Sequences | None = None,
    keep_path: Tensor | None = None,
    return_sum: bool = False,
) -> Any:
    """norm(residual + drop_path(scale * layer_scale * dropout(x))), with given masks.

    They are bool, and True for what survives: `keep` is shaped as `x`, and `keep_path` is (batch,).
    """
    if keep is not None:
        x = _dropped(x, keep, dropout_p)
    if layer_scale is not None:
        x = x * layer_scale
    if scale != 1:
        x = x * scale
    if keep_path is not None:
        batch, stride, places = sequences or Sequences.of(x)
        rows = torch.arange(prod(x.shape[:-1]), device=x.device) if places is None else places
        x = _dropped(x, keep_path[rows // stride % batch].view(*x.shape[:-1], 1), drop_path_p)
    total = x if residual is None else residual + x
    if norm is None:
        return total
    if offset and weight is not None:
        weight = 1 + weight.to(torch.promote_types(weight.dtype, torch.float32))
        bias = None if bias is None else bias.to(weight.dtype)
    normed = (_rms_norm if norm == "rms" else _layer_norm)(total, weight, bias, eps)
    return (normed, total) if return_sum else normed


add_layer_norm = add_norm
add_rms_norm = partial(add_norm, norm="rms", eps=1e-6)
rms_formula = partial(formula, norm="rms", eps=1e-6)


def autocast_widens(x: Tensor) -> bool:
    """Whether autocast makes LayerNorm's result float32, as it does everywhere but on the CPU."""
    device = x.device.type
    return device not in ("cpu", "meta") and torch.is_autocast_enabled(device)


def autocast_widens_rms(x: Tensor) -> bool:
    """Whether autocast makes RMSNorm's result float32."""
    return x.device.type in _RMS_AUTOCAST_DEVICES and torch.is_autocast_enabled(x.device.type)


def autocast_widens_norm(x: Tensor, norm: str | None) -> bool:
    return norm is not None and (autocast_widens_rms if norm == "rms" else autocast_widens)(x)


def _dropped(x: Tensor, keep: Tensor, p: float) -> Tensor:
    return x * keep * (1 / (1 - p) if p < 1 else 0.0)


def _layer_norm(total: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    parameter = bias if weight is None else weight
    # Of the mixtures of dtypes, torch takes one on the CPU, and all under autocast elsewhere.
    cpu_mixture = total.is_cpu and weight is not None and weight.dtype == torch.float32
    if (
        parameter is None
        or parameter.dtype == total.dtype
        or (total.dtype != torch.float64 and (cpu_mixture or autocast_widens(total)))
    ):
        return torch.layer_norm(total, total.shape[-1:], weight, bias, eps)
    wide = torch.promote_types(total.dtype, torch.float32)
    weight, bias = (None if tensor is None else tensor.to(wide) for tensor in (weight, bias))
    return torch.layer_norm(total.to(wide), total.shape[-1:], weight, bias, eps).to(total.dtype)


def _rms_norm(
    total: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float | None
) -> Tensor:
    wide = torch.promote_types(total.dtype, torch.float32)
    # On a CPU torch's takes these steps, but one in place, which corrupts a checkpoint's cache.
    # The TorchScript exporter has no RMSNorm.
    if total.is_cpu or exports_onnx():
        x, eps = total.to(wide), torch.finfo(wide).eps if eps is None else eps
        normed = x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()
        normed = normed if weight is None else normed * weight.to(wide)
    elif bias is None and (weight is None or weight.dtype == total.dtype):
        return torch.rms_norm(total, total.shape[-1:], weight, eps)
    else:  # torch takes any mixture of dtypes, but warns that it can't fuse one
        weight = None if weight is None else weight.to(wide)
        normed = torch.rms_norm(total.to(wide), total.shape[-1:], weight, eps)
    normed = normed if bias is None else normed + bias.to(wide)
    return normed if autocast_widens_rms(total) else normed.to(total.dtype)
