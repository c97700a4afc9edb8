"""Additive attention, as in Bahdanau's model and Luong's concat score."""

from typing import Literal, overload

import torch
from torch import Tensor

from fastattn.backend import takes_kernels
from fastattn.casting import autocast, without_autocast
from fastattn.checks.arguments import check_flag, check_same_float_dtype, check_shape, check_tensors
from fastattn.checks.attention import kernel_limit
from fastattn.ops import additive_attention as ops
from fastattn.plans.plan import planned
from fastattn.reference import additive_attention as reference
from fastattn.reference.padding import without_padding


@overload
def additive_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_weight: Tensor,
    *,
    key_padding_mask: Tensor | None = ...,
    need_weights: Literal[False] = ...,
) -> Tensor: ...


@overload
def additive_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_weight: Tensor,
    *,
    key_padding_mask: Tensor | None = ...,
    need_weights: Literal[True],
) -> tuple[Tensor, Tensor]: ...


@overload
def additive_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_weight: Tensor,
    *,
    key_padding_mask: Tensor | None = ...,
    need_weights: bool,
) -> Tensor | tuple[Tensor, Tensor]: ...


def additive_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_weight: Tensor,
    *,
    key_padding_mask: Tensor | None = None,
    need_weights: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`softmax(score_weight . tanh(query + key)) @ value`, over every pair of a query and a key.

    The kernels never build the (batch, queries, keys, dim) tensor. The reference builds a large one
    a few queries at a time, and recomputes it in backward. A query that sees no key gives zeros,
    and what lies under padding has no effect, even if it is NaN.

    Args:
        query: (batch, queries, dim), with any strides.
        key: (batch, keys, dim).
        value: (batch, keys, value dim).
        score_weight: (dim,), in the dtype of the others or in float32.
        key_padding_mask: (batch, keys) bool, with True for padding.
        need_weights: Also return the (batch, queries, keys) weights, which are differentiable.

    Returns:
        The (batch, queries, value dim) output, or `(output, weights)`.
    """
    check_flag("need_weights", need_weights)
    output, weights = attend_additively(
        query, key, value, score_weight, key_padding_mask, bool(need_weights), dirty_padding=True
    )
    return output if weights is None else (output, weights)


@planned("additive_attention")
def attend_additively(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_weight: Tensor,
    key_padding_mask: Tensor | None,
    need_weights: bool,
    dirty_padding: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """`additive_attention` for the layers, which clear their padding once a sequence. Internal."""
    check_tensors(
        {"query": query, "key": key, "value": value, "score_weight": score_weight},
        {"key_padding_mask": key_padding_mask},
    )
    query, key, value = checked_inputs(query, key, value)
    score_weight = checked_score_weight(score_weight, query)
    check_padding(key_padding_mask, key)

    limit = kernel_limit(query.shape[2], value.shape[2], query.shape[1], key.shape[1])
    if takes_kernels("additive_attention", query, limit):
        output, weights, _, _ = ops.additive_attention(
            query, key, value, score_weight, key_padding_mask, need_weights
        )
        return output, weights

    if dirty_padding:
        key, value = (without_padding(t, key_padding_mask) for t in (key, value))
    with without_autocast(query):
        output, weights = reference.additive_attention(
            query, key, value, score_weight, key_padding_mask
        )
    return output, weights if need_weights else None


def checked_inputs(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Query, key and value without heads, as autocast has them."""
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        if tensor.dim() != 3:
            raise ValueError(
                f"{name} must be a dense (batch, length, dim) tensor, "
                f"got shape {tuple(tensor.shape)}"
            )
    batch, keys = query.shape[0], key.shape[1]
    check_shape("key", key, (batch, keys, query.shape[2]), "(query's batch, keys, query's dim)")
    check_shape("value", value, (batch, keys, value.shape[2]), "(batch, keys, value dim)")
    query, key, value = autocast(query), autocast(key), autocast(value)
    check_same_float_dtype(query=query, key=key, value=value)
    return query, key, value


def checked_score_weight(score_weight: Tensor, query: Tensor) -> Tensor:
    """The kernels read float32 as it is, which spares every step under autocast a cast."""
    check_shape("score_weight", score_weight, (query.shape[2],), "(dim,)")
    if score_weight.dtype != torch.float32:
        score_weight = autocast(score_weight)
        check_same_float_dtype(query=query, score_weight=score_weight)
    return score_weight


def check_padding(key_padding_mask: Tensor | None, key: Tensor) -> None:
    if key_padding_mask is not None and key_padding_mask.dtype != torch.bool:
        raise TypeError(
            f"key_padding_mask must be bool (True = padding), got {key_padding_mask.dtype}"
        )
    check_shape("key_padding_mask", key_padding_mask, key.shape[:2], "(batch, keys)")
