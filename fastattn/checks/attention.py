"""The checks of attention's arguments."""

import math

import torch
from torch import Tensor

from fastattn.checks.arguments import (
    FLOATS,
    check_flag,
    check_int,
    check_integers,
    check_number,
    check_probability,
    check_same_float_dtype,
    check_shape,
    check_softcap,
)
from fastattn.reference.attention import Window
from fastattn.reference.tracing import surely

MAX_HEAD_DIM = 1024
MAX_LENGTH = 2**29  # a position plus a window stays within 32 bits


def check_heads(query: Tensor, key: Tensor, value: Tensor, axes: tuple[str, ...]) -> None:
    """Query, key and value fit each other. `axes` names their axes; heads are axis 1."""
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        if tensor.dim() != len(axes):
            raise ValueError(
                f"{name} must be a dense ({', '.join(axes)}) tensor, "
                f"got shape {tuple(tensor.shape)}"
            )
    check_same_float_dtype(query=query, key=key, value=value)
    if key.shape[:-1] != value.shape[:-1]:
        raise ValueError(
            f"key and value must agree in ({', '.join(axes[:-1])}), "
            f"got shapes {tuple(key.shape)} and {tuple(value.shape)}"
        )
    for axis in (0, -1) if axes[0] == "batch" else (-1,):
        if query.shape[axis] != key.shape[axis]:
            raise ValueError(
                f"query and key must agree in {axes[axis]}, "
                f"got shapes {tuple(query.shape)} and {tuple(key.shape)}"
            )
    if key.shape[1] == 0 or query.shape[1] == 0 or query.shape[1] % key.shape[1] != 0:
        raise ValueError(
            "query's heads must be a positive multiple of key's, "
            f"got {query.shape[1]} and {key.shape[1]}"
        )


def check_options(
    heads: int,
    causal: bool,
    window: Window | None,
    scale: float | None,
    dropout_p: float,
    softcap: float | None,
    sinks: Tensor | None,
) -> None:
    """The options that padded and packed attention share."""
    check_flag("causal", causal)
    check_probability("dropout_p", dropout_p)
    check_scale(scale)
    check_softcap(softcap)
    if sinks is not None:
        check_same_float_dtype(sinks=sinks)
        check_shape("sinks", sinks, (heads,), "(query heads,)")
    check_window(window)


def check_scale(scale: float | None) -> None:
    if scale is not None:
        check_number("scale", scale)
        if not -math.inf < scale < math.inf:
            raise ValueError(f"scale must be finite, got {scale}")


def check_window(window: Window | None) -> None:
    if window is not None:
        if not isinstance(window, (tuple, list)) or len(window) != 2:
            raise TypeError(f"window must be a pair (left, right), got {window!r}")
        for side in window:
            if side is not None:
                check_count("each side of window (None is unbounded)", side)


def check_masks(
    scores: tuple[int, int, int, int],
    key_padding_mask: Tensor | None,
    cache_lengths: Tensor | None,
    attend_mask: Tensor | None,
    bias: Tensor | None,
) -> None:
    """The masks fit scores of this shape."""
    batch, _, _, keys = scores
    if key_padding_mask is not None:
        if key_padding_mask.dtype != torch.bool and key_padding_mask.dtype not in FLOATS:
            raise TypeError(
                "key_padding_mask must be bool (True = padding) or float (added to the scores), "
                f"got {key_padding_mask.dtype}"
            )
        check_shape("key_padding_mask", key_padding_mask, (batch, keys), "(batch, keys)")
    if cache_lengths is not None:
        check_integers("cache_lengths", cache_lengths)
        check_shape("cache_lengths", cache_lengths, (batch,), "(batch,)")
    if attend_mask is not None:
        if attend_mask.dtype != torch.bool:
            raise TypeError(
                f"attend_mask must be bool (True = attend), got {attend_mask.dtype}: "
                "pass a float mask as bias"
            )
        check_broadcasts("attend_mask", attend_mask, scores)
    if bias is not None:
        if bias.dtype not in FLOATS:
            raise TypeError(
                f"bias must have a floating-point dtype, got {bias.dtype}: "
                "pass a bool mask as attend_mask"
            )
        check_broadcasts("bias", bias, scores)


def check_broadcasts(name: str, mask: Tensor, scores: tuple[int, ...]) -> None:
    pairs = zip(reversed(mask.shape), reversed(scores), strict=False)
    if mask.dim() > len(scores) or any(
        not surely(size == full) and size != 1 and size != full for size, full in pairs
    ):
        raise ValueError(
            f"{name} must broadcast to the scores, of shape {tuple(scores)}, "
            f"got {tuple(mask.shape)}"
        )


def check_offsets(cu_seqlens_q: Tensor, cu_seqlens_k: Tensor) -> None:
    check_integers("cu_seqlens_q", cu_seqlens_q)
    check_integers("cu_seqlens_k", cu_seqlens_k)
    if cu_seqlens_q.dim() != 1 or cu_seqlens_q.shape[0] == 0:
        raise ValueError(
            f"cu_seqlens_q must have shape (sequences + 1,), got {tuple(cu_seqlens_q.shape)}"
        )
    check_shape("cu_seqlens_k", cu_seqlens_k, cu_seqlens_q.shape, "(sequences + 1,)")


def check_count(name: str, count: int) -> None:
    check_int(name, count)
    if count < 0:
        raise ValueError(f"{name} must be 0 or more, got {count}")


def kernel_limit(head_dim: int, value_dim: int, queries: int, keys: int) -> str | None:
    """What puts a call past the kernels' reach, if anything does."""
    if not (0 < head_dim <= MAX_HEAD_DIM and 0 < value_dim <= MAX_HEAD_DIM):
        return f"the kernels take head dims from 1 to {MAX_HEAD_DIM}, got {head_dim}, {value_dim}"
    if surely(queries >= MAX_LENGTH) or surely(keys >= MAX_LENGTH):
        return f"the kernels take lengths below 2**29, got {queries} and {keys}"
    return None
