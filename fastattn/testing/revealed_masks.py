"""The dropout masks that calls draw, revealed by inputs that let them through unchanged.

Each `*_keep` function returns a mask to pass as `keep` to the reference's `formula`. Given a number
as `seed`, it is that of the first call after `torch.manual_seed(seed)` on the current backend,
which is how `accuracy.measure` calls. Given a tensor, it is that of a kernel that got this seed.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastattn.functional.attention import stacked_attention
from fastattn.functional.feed_forward import seeded_feed_forward
from fastattn.functional.layer_norm import seeded_add_norm


def attention_keep(
    scores: tuple[int, int, int, int], dropout_p: float, device: str, seed: int | Tensor = 0
) -> Tensor:
    """Which of the (batch, heads, queries, keys) weights survive."""
    query, key = (
        torch.zeros(*scores[:2], length, 16, dtype=torch.float16, device=device)
        for length in scores[2:]
    )
    _, weights = stacked_attention(
        query, key, key, dropout_p=dropout_p, need_weights=True, seed=_kernel_seed(seed)
    )
    return weights != 0


def add_layer_norm_keep(x: Tensor, dropout_p: float, seed: int | Tensor = 0) -> Tensor:
    """Which elements of `x` survive, here and in `add_rms_norm`."""
    ones = torch.ones_like(x)
    return seeded_add_norm(ones, None, norm=None, dropout_p=dropout_p, seed=_kernel_seed(seed)) != 0


def drop_path_keep(batch: int, drop_path_p: float, device: Any, seed: int | Tensor = 0) -> Tensor:
    """Which sequences survive stochastic depth. On the reference, the call has no other dropout."""
    ones, given = torch.ones(batch, 1, device=device), _kernel_seed(seed)
    return seeded_add_norm(ones, None, norm=None, drop_path_p=drop_path_p, seed=given)[:, 0] != 0


def feed_forward_keep(
    x: Tensor, hidden: int, activation: str, dropout_p: float, seed: int | Tensor = 0,
    gated: bool = False,
) -> Tensor:  # fmt: skip
    """Which hidden units survive, shaped (..., hidden)."""
    ones, w1 = x.new_ones((*x.shape[:-1], 1)), x.new_ones((hidden, 1))
    identity, w_up = torch.eye(hidden, dtype=x.dtype, device=x.device), w1 if gated else None
    units = seeded_feed_forward(
        ones, w1, None, identity, None, activation, dropout_p, seed=_kernel_seed(seed), w_up=w_up
    )
    return units != 0


def next_dropout_keep(dropout: Callable[..., Tensor], x: Tensor, *args: Any, **kw: Any) -> Tensor:
    """The mask that this call of `F.dropout` is about to draw."""
    with generator_restored(x.device):
        return dropout(torch.ones_like(x), *args, **kw) != 0


def next_sdpa_keep(
    sdpa: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor, *args: Any, **kw: Any
) -> Tensor:
    """The mask that this call of `F.scaled_dot_product_attention` is about to draw.

    Its fused kernels return no weights, and other shapes could select another kernel. So the values
    are columns of the identity matrix, as many at a time as a head is wide.
    """
    keys, dim = value.shape[-2:]
    query, key = (torch.zeros_like(t, requires_grad=t.requires_grad) for t in (query, key))
    identity = torch.eye(keys, keys + -keys % dim, dtype=value.dtype, device=value.device)
    parts = []
    for columns in identity.split(dim, 1):
        with generator_restored(value.device):
            parts.append(sdpa(query, key, torch.empty_like(value).copy_(columns), *args, **kw) != 0)
    return torch.cat(parts, -1)[..., :keys]


def _kernel_seed(seed: int | Tensor) -> Tensor | None:
    if isinstance(seed, Tensor):
        return seed
    torch.manual_seed(seed)
    return None


def generator_restored(device: torch.device) -> Any:
    return torch.random.fork_rng([device] if device.type == "cuda" else [])
