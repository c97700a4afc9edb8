"""Dropout, residual and LayerNorm or RMSNorm in plain PyTorch."""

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


def add_layer_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-5,
    dropout_p: float = 0.0,
    return_sum: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """LayerNorm(residual + dropout(x)), with torch's own dropout."""
    if dropout_p > 0:
        x = F.dropout(x, dropout_p)
    return formula(x, residual, weight, bias, eps=eps, return_sum=return_sum)


def formula(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-5,
    dropout_p: float = 0.0,
    keep: Tensor | None = None,
    return_sum: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """The same with a given mask: `keep` is bool, shaped as `x`, and True where `x` survives."""
    total = _total(x, residual, dropout_p, keep)
    normed = _layer_norm(total, weight, bias, eps)
    return (normed, total) if return_sum else normed


def add_rms_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None = None,
    *,
    eps: float | None = 1e-6,
    dropout_p: float = 0.0,
    return_sum: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """RMSNorm(residual + dropout(x)), with torch's own dropout."""
    if dropout_p > 0:
        x = F.dropout(x, dropout_p)
    return rms_formula(x, residual, weight, eps=eps, return_sum=return_sum)


def rms_formula(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None = None,
    *,
    eps: float | None = 1e-6,
    dropout_p: float = 0.0,
    keep: Tensor | None = None,
    return_sum: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """The same with a given mask, as in `formula`."""
    total = _total(x, residual, dropout_p, keep)
    normed = _rms_norm(total, weight, eps)
    return (normed, total) if return_sum else normed


def autocast_widens(x: Tensor) -> bool:
    """Whether autocast makes LayerNorm's result float32, as it does everywhere but on the CPU."""
    device = x.device.type
    return device not in ("cpu", "meta") and torch.is_autocast_enabled(device)


def autocast_widens_rms(x: Tensor) -> bool:
    """Whether autocast makes RMSNorm's result float32."""
    return x.device.type in _RMS_AUTOCAST_DEVICES and torch.is_autocast_enabled(x.device.type)


def _total(x: Tensor, residual: Tensor | None, dropout_p: float, keep: Tensor | None) -> Tensor:
    if keep is not None:
        x = x * keep * (1 / (1 - dropout_p) if dropout_p < 1 else 0.0)
    return x if residual is None else residual + x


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


def _rms_norm(total: Tensor, weight: Tensor | None, eps: float | None) -> Tensor:
    wide = torch.promote_types(total.dtype, torch.float32)
    # On a CPU torch's takes these same steps, but one in place, which spoils a checkpoint's cache.
    # The TorchScript exporter has no RMSNorm.
    if total.is_cpu or exports_onnx():
        x, eps = total.to(wide), torch.finfo(wide).eps if eps is None else eps
        normed = x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()
        normed = normed if weight is None else normed * weight.to(wide)
    elif weight is None or weight.dtype == total.dtype:
        return torch.rms_norm(total, total.shape[-1:], weight, eps)
    else:  # torch takes any mixture of dtypes, but warns that it can't fuse one
        normed = torch.rms_norm(total.to(wide), total.shape[-1:], weight.to(wide), eps)
    return normed if autocast_widens_rms(total) else normed.to(total.dtype)
