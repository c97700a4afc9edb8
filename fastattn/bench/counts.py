"""What a step asks of a GPU, counted on the meta device: no size takes any memory or arithmetic."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fastattn import internals
from fastattn.bench.contenders import Unavailable
from fastattn.testing import count_work
from fastattn.testing.launches import observed_launches
from fastattn.testing.strict_interpreter import skipping

MOST_KERNELS = 500  # only the loss launches more for more tokens


def counts(prepare: Callable[[], Callable[[], Any]]) -> dict[str, float]:
    """`prepare` returns the step, and may itself launch what isn't counted."""
    kernels: list[str] = []

    def note(name: str, grid: tuple) -> None:
        kernels.append(name)
        if len(kernels) > MOST_KERNELS:
            raise Unavailable(f"it launches more than {MOST_KERNELS} kernels")

    with observed_launches(note), skipping(), _AsOnGpu():
        with count_work.observe():
            step = prepare()
        kernels.clear()
        with count_work.observe() as cost:
            step()
    launches = cost.launches.total() + len(kernels)
    return {
        "launches": launches,
        "saved_mb": cost.saved_bytes / 1e6,
        "peak_mb": cost.peak_bytes / 1e6,
    }


class _AsOnGpu(TorchFunctionMode):
    """A GPU has fused kernels for these two, which the meta device would spell out."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        stand_ins: dict[Any, Any] = {
            F.scaled_dot_product_attention: _fused_attention,
            torch.rms_norm: _fused_rms_norm,
        }
        return stand_ins.get(func, func)(*args, **(kwargs or {}))


def _fused_attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None,
    dropout_p: float = 0.0, is_causal: bool = False, **_: Any,
) -> Tensor:  # fmt: skip
    """The memory-efficient kernel takes every dtype and mask, and the flash one grouped heads."""
    if (group := query.shape[1] // key.shape[1]) > 1:
        if attn_mask is None and value.shape == key.shape:
            flash = internals.flash_attention
            return flash(query, key, value, dropout_p, is_causal)[0]
        key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
    if attn_mask is not None:
        if attn_mask.dtype == torch.bool:
            attn_mask = torch.where(attn_mask, query.new_empty(()), -torch.inf)
        attn_mask = attn_mask.expand(*query.shape[:3], key.shape[2])
    return internals.efficient_attention(
        query, key, value, attn_mask, query.requires_grad, dropout_p, is_causal
    )[0]


def _fused_rms_norm(x: Tensor, shape: list[int], weight: Tensor | None, eps: float) -> Tensor:
    """It launches and saves what LayerNorm's kernel does, but for each row's mean."""
    return torch.layer_norm(x, shape, weight, None, eps)
