"""Luong's local attention, as `LuongAttention` calls it. Internal."""

import torch
from torch import Tensor

from fastattn.backend import takes_kernels
from fastattn.casting import without_autocast
from fastattn.checks.arguments import check_shape, check_tensors
from fastattn.checks.attention import (
    MAX_LENGTH,
    check_count,
    check_integers,
    kernel_limit,
)
from fastattn.functional.additive_attention import checked_inputs, checked_score_weight
from fastattn.ops import local_attention as ops
from fastattn.plans.plan import planned
from fastattn.plans.tensors import TracedTensor
from fastattn.reference import local_attention as reference
from fastattn.reference.padding import without_padding
from fastattn.reference.tracing import surely


@planned("local_attention")
def local_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_weight: Tensor | None = None,
    *,
    half_window: int,
    lengths: Tensor | None = None,
    centres: Tensor | None = None,
    step: int | Tensor = 0,
    need_weights: bool = False,
    dirty_padding: bool = True,
) -> tuple[Tensor, Tensor | None]:
    """Attention over the keys within `half_window` of each query's centre.

    Args:
        query: (batch, queries, dim).
        key: (batch, keys, dim).
        value: (batch, keys, value dim).
        score_weight: (dim,) for the additive score, or None for the unscaled dot product.
        half_window: The window is `floor(centre) - half_window` to `floor(centre) + half_window`.
        lengths: (batch,) integers. Each sentence, and so each window, ends there.
        centres: (batch, queries) in float32, or float64 for such inputs. The softmax is multiplied
            by a Gaussian around each, of deviation `half_window / 2`, which carries their gradient.
        step: Without `centres`, query `t` centres on `step + t`, clamped to its sentence. An int,
            or an integer tensor with one element or one for each sentence.
        need_weights: Also return the (batch, queries, keys) weights.
        dirty_padding: Padding may hold NaN, which costs the reference a copy.

    Returns:
        The (batch, queries, value dim) output, and the weights or None.
    """
    steps, first = (step, 0) if isinstance(step, (Tensor, TracedTensor)) else (None, step)
    check_tensors(
        {"query": query, "key": key, "value": value},
        {"score_weight": score_weight, "lengths": lengths, "centres": centres},
    )
    query, key, value = checked_inputs(query, key, value)
    if score_weight is not None:
        score_weight = checked_score_weight(score_weight, query)
    check_half_window(half_window, gaussian=centres is not None)
    check_step(step, query)
    _check_positions(query, lengths, centres)

    limit = kernel_limit(query.shape[2], value.shape[2], query.shape[1], key.shape[1])
    if takes_kernels("local_attention", query, limit):
        output, weights, _, _ = ops.local_attention(
            query, key, value, score_weight, centres, lengths, steps, first, half_window,
            need_weights,
        )  # fmt: skip
        return output, weights

    if dirty_padding:
        key, value = (without_padding(t, None, lengths) for t in (key, value))
    with without_autocast(query):
        return reference.local_attention(
            query, key, value, score_weight, half_window=half_window, lengths=lengths,
            centres=centres, step=step, need_weights=need_weights,
        )  # fmt: skip


def check_half_window(half_window: int, gaussian: bool) -> None:
    check_count("half_window", half_window)
    if half_window >= MAX_LENGTH:
        raise ValueError(f"half_window must be below 2**29, got {half_window}")
    if gaussian and half_window == 0:
        raise ValueError("half_window must be 1 or more for local-p's Gaussian, got 0")


def check_step(step: int | Tensor, query: Tensor) -> None:
    if not isinstance(step, (Tensor, TracedTensor)):
        check_count("step", step)
        return
    check_tensors({"query": query, "step": step}, {})
    check_integers("step", step)
    batch, count = query.shape[0], step.numel()
    if step.dim() > 1 or (not surely(count == batch) and count != 1 and count != batch):
        raise ValueError(
            f"step must have shape (), (1,) or (batch,) = ({batch},), got {tuple(step.shape)}"
        )


def _check_positions(query: Tensor, lengths: Tensor | None, centres: Tensor | None) -> None:
    batch = query.shape[0]
    if lengths is not None:
        check_integers("lengths", lengths)
        check_shape("lengths", lengths, (batch,), "(batch,)")
    if centres is not None:
        wide = torch.promote_types(query.dtype, torch.float32)
        if centres.dtype != wide:
            raise TypeError(f"centres must be {wide}, got {centres.dtype}")
        check_shape("centres", centres, query.shape[:2], "(batch, queries)")
