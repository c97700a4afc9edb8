"""The norms of queries and keys, and rotary positions, in plain PyTorch."""

from typing import NamedTuple

import torch
from torch import Tensor


class HeadNorm(NamedTuple):
    """An RMSNorm, which scales by `offset + weight` if it has a weight."""

    weight: Tensor | None
    eps: float
    offset: float = 0.0
    across_heads: bool = False


def apply_rotary(
    query: Tensor,
    key: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: bool = False,
    query_norm: Tensor | None = None,
    key_norm: Tensor | None = None,
    eps: float = 1e-6,
) -> tuple[Tensor, Tensor]:
    def rotated(x: Tensor, weight: Tensor | None) -> Tensor:
        norm = None if weight is None else HeadNorm(weight, eps)
        return rotate(x.transpose(1, -2), cos, sin, interleaved, norm, x.dtype).transpose(1, -2)

    return rotated(query, query_norm), rotated(key, key_norm)


def rotate(
    x: Tensor, cos: Tensor | None, sin: Tensor | None, interleaved: bool, norm: HeadNorm | None,
    dtype: torch.dtype,
) -> Tensor:  # fmt: skip
    """`x` is (..., heads, dim), and the tables are (..., r). `dtype` is the result's."""
    if norm is not None:
        x = _normalised(x, norm)
    if cos is None or sin is None:
        return x.to(dtype)
    if cos.shape[-1] < x.shape[-1]:
        start, rest = x.split_with_sizes((cos.shape[-1], x.shape[-1] - cos.shape[-1]), -1)
        return torch.cat([rotate(start, cos, sin, interleaved, None, dtype), rest.to(dtype)], -1)
    return (x * cos.unsqueeze(-2) + _rotate_half(x, interleaved) * sin.unsqueeze(-2)).to(dtype)


def _rotate_half(x: Tensor, interleaved: bool) -> Tensor:
    if interleaved:
        return torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
    half = x.shape[-1] // 2
    return torch.cat([-x[..., half:], x[..., :half]], -1)


def _normalised(x: Tensor, norm: HeadNorm) -> Tensor:
    """In float32 at least."""
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    axes = (-2, -1) if norm.across_heads else (-1,)
    x = x * (x.square().mean(axes, keepdim=True) + norm.eps).rsqrt()
    if norm.weight is None:
        return x
    weight = norm.weight.to(x.dtype).reshape(x.shape[axes[0] :])
    return x * (weight + norm.offset if norm.offset else weight)
