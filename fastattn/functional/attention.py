"""Attention over padded batches and over packed sequences."""

from typing import Any, Literal, overload

from torch import Tensor

from fastattn.backend import may_hand_over, note, takes_kernels
from fastattn.casting import autocast, without_autocast
from fastattn.checks import attention as checks
from fastattn.checks.arguments import check_flag, check_shape, check_tensors
from fastattn.checks.values import check_packed, check_range, host_values
from fastattn.functional import handovers
from fastattn.functional.seeds import dropout_seed
from fastattn.ops import attention as ops
from fastattn.ops import torch_attention
from fastattn.plans.plan import planned
from fastattn.plans.tensors import is_traced
from fastattn.reference import long_attention
from fastattn.reference.attention import Window
from fastattn.reference.packed_attention import varlen_attention as grouped_attention
from fastattn.reference.packed_attention import with_nan, wrong_rows
from fastattn.reference.padding import without_padding


@overload
def attention(
    query: Tensor, key: Tensor, value: Tensor, *, causal: bool = ..., window: Window | None = ...,
    key_padding_mask: Tensor | None = ..., cache_lengths: Tensor | None = ...,
    attend_mask: Tensor | None = ..., bias: Tensor | None = ..., scale: float | None = ...,
    dropout_p: float = ..., softcap: float | None = ..., sinks: Tensor | None = ...,
    need_weights: Literal[False] = ..., need_lse: Literal[False] = ...,
) -> Tensor: ...  # fmt: skip


@overload
def attention(
    query: Tensor, key: Tensor, value: Tensor, *, causal: bool = ..., window: Window | None = ...,
    key_padding_mask: Tensor | None = ..., cache_lengths: Tensor | None = ...,
    attend_mask: Tensor | None = ..., bias: Tensor | None = ..., scale: float | None = ...,
    dropout_p: float = ..., softcap: float | None = ..., sinks: Tensor | None = ...,
    need_weights: Literal[True], need_lse: Literal[False] = ...,
) -> tuple[Tensor, Tensor]: ...  # fmt: skip


@overload
def attention(
    query: Tensor, key: Tensor, value: Tensor, *, causal: bool = ..., window: Window | None = ...,
    key_padding_mask: Tensor | None = ..., cache_lengths: Tensor | None = ...,
    attend_mask: Tensor | None = ..., bias: Tensor | None = ..., scale: float | None = ...,
    dropout_p: float = ..., softcap: float | None = ..., sinks: Tensor | None = ...,
    need_weights: Literal[False] = ..., need_lse: Literal[True],
) -> tuple[Tensor, Tensor]: ...  # fmt: skip


@overload
def attention(
    query: Tensor, key: Tensor, value: Tensor, *, causal: bool = ..., window: Window | None = ...,
    key_padding_mask: Tensor | None = ..., cache_lengths: Tensor | None = ...,
    attend_mask: Tensor | None = ..., bias: Tensor | None = ..., scale: float | None = ...,
    dropout_p: float = ..., softcap: float | None = ..., sinks: Tensor | None = ...,
    need_weights: Literal[True], need_lse: Literal[True],
) -> tuple[Tensor, Tensor, Tensor]: ...  # fmt: skip


@overload
def attention(
    query: Tensor, key: Tensor, value: Tensor, *, causal: bool = ..., window: Window | None = ...,
    key_padding_mask: Tensor | None = ..., cache_lengths: Tensor | None = ...,
    attend_mask: Tensor | None = ..., bias: Tensor | None = ..., scale: float | None = ...,
    dropout_p: float = ..., softcap: float | None = ..., sinks: Tensor | None = ...,
    need_weights: bool, need_lse: Literal[False] = ...,
) -> Tensor | tuple[Tensor, Tensor]: ...  # fmt: skip


@overload
def attention(
    query: Tensor, key: Tensor, value: Tensor, *, causal: bool = ..., window: Window | None = ...,
    key_padding_mask: Tensor | None = ..., cache_lengths: Tensor | None = ...,
    attend_mask: Tensor | None = ..., bias: Tensor | None = ..., scale: float | None = ...,
    dropout_p: float = ..., softcap: float | None = ..., sinks: Tensor | None = ...,
    need_weights: bool = ..., need_lse: bool,
) -> Tensor | tuple[Tensor, ...]: ...  # fmt: skip


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    causal: bool = False,
    window: Window | None = None,
    key_padding_mask: Tensor | None = None,
    cache_lengths: Tensor | None = None,
    attend_mask: Tensor | None = None,
    bias: Tensor | None = None,
    scale: float | None = None,
    dropout_p: float = 0.0,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    need_weights: bool = False,
    need_lse: bool = False,
) -> Tensor | tuple[Tensor, ...]:
    """`dropout(softmax(scale * query @ key.mT + bias, over the keys left visible)) @ value`.

    A query that sees no key gives zeros, and zero gradients. Masks and `bias` are read in place.
    Float ones may have any float dtype, and are added in float32. So a whole row of `finfo.min`
    gives the mean of the values, except in float16, whose -65504 doesn't swallow a score.

    To decode, keep the cache at a fixed size and pass `cache_lengths`. Only the filled part is
    read, and a CUDA graph can replay the step as it grows.

    Args:
        query: (batch, heads, queries, dim), with any strides.
        key: (batch, key heads, keys, dim). Fewer heads than `query` means grouped heads.
        value: (batch, key heads, keys, value dim).
        causal: Hide later keys. The last query lines up with the last key.
        window: (left, right) keys visible beside that diagonal. None on a side is unbounded.
        key_padding_mask: (batch, keys): bool with True for padding, or float and added.
        cache_lengths: (batch,) integers. Each row's keys, and its diagonal, end there. One that is
            out of range raises on the CPU, and on a GPU gives NaN in its row of the output.
        attend_mask: Bool with True to attend, broadcastable to (batch, heads, queries, keys).
        bias: Float, broadcastable likewise, and added to the scores. It has a gradient.
        scale: Defaults to `dim ** -0.5`.
        dropout_p: The probability of dropping a weight.
        softcap: Replaces the scaled scores by `softcap * tanh(scores / softcap)`, before `bias`.
        sinks: (heads,): one more softmax logit each, with no value. It has a gradient.
        need_weights: Also return the (batch, heads, queries, keys) weights, after dropout.
        need_lse: Also return the (batch, heads, queries) natural log of the softmax's denominator,
            by which attention over split keys merges. It is at least float32, has a gradient,
            counts the sink and ignores dropout. It is -inf for a query that sees nothing.

    Returns:
        The (batch, heads, queries, value dim) output, or a tuple of it and those of `weights` and
        `lse` that were asked for, in that order.

    The output has the query's order in memory, so folding its heads back is a view. `lse` takes no
    extra launch, and comes after the scale, the soft cap, the bias and the masks. To merge split
    keys, give `sinks` to one part only, and mask with bools or -inf: a row that is all `finfo.min`
    loses its number of keys to rounding. `causal` and `window` align each part's own last key.
    """
    _check_given(key, value)
    check_flag("need_weights", need_weights)
    return stacked_attention(
        query, key, value, causal=causal, window=window, key_padding_mask=key_padding_mask,
        cache_lengths=cache_lengths, attend_mask=attend_mask, bias=bias, scale=scale,
        dropout_p=dropout_p, softcap=softcap, sinks=sinks, need_weights=need_weights,
        need_lse=need_lse, dirty_padding=True, trusted=False,
    )  # fmt: skip


@planned("attention")
def stacked_attention(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    *,
    causal: bool = False,
    window: Window | None = None,
    diagonal: int | None = None,
    key_padding_mask: Tensor | None = None,
    cache_lengths: Tensor | None = None,
    attend_mask: Tensor | None = None,
    bias: Tensor | None = None,
    scale: float | None = None,
    dropout_p: float = 0.0,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    need_weights: bool = False,
    average_weights: bool = False,
    need_lse: bool = False,
    dirty_padding: bool = False,
    trusted: bool = True,
    is_fixed: bool = False,
    seed: Tensor | None = None,
) -> Any:
    """`attention`, with what the layers need besides. Internal.

    Without `key`, `query` stacks all three on a leading axis; without `value`, `key` stacks two.
    A stack's gradient is written as one buffer. With `diagonal`, query `i` lines up with key
    `i + diagonal`. `average_weights` takes the weights' mean over heads. `dirty_padding` says that
    padding may hold NaN, which costs the kernels nothing and the reference a copy. `trusted`
    lengths are our own, and aren't looked at. `is_fixed` says that the model has no other lengths.
    `seed` is one of `dropout_seeds`.
    """
    check_tensors(
        {"query": query},
        {"key_padding_mask": key_padding_mask, "cache_lengths": cache_lengths, "key": key,
         "value": value, "attend_mask": attend_mask, "bias": bias, "sinks": sinks},
    )  # fmt: skip
    query, key, value = autocast(query), autocast(key), autocast(value)
    q, k, v = ops.unstack(query, key, value)
    checks.check_heads(q, k, v, ("batch", "heads", "length", "dim"))
    batch, heads, queries, head_dim = q.shape
    keys = k.shape[2]
    checks.check_options(heads, causal, window, scale, dropout_p, softcap, sinks)
    check_flag("need_lse", need_lse)
    scores = (batch, heads, queries, keys)
    checks.check_masks(scores, key_padding_mask, cache_lengths, attend_mask, bias)
    unchecked = cache_lengths is not None and not trusted
    if cache_lengths is not None and unchecked:
        check_range("cache_lengths", cache_lengths, keys + 1, "the number of keys")

    limit = checks.kernel_limit(head_dim, v.shape[3], queries, keys)
    if limit is None and not need_lse and may_hand_over(q):
        limit = handovers.attention(
            q, k, v, key_padding_mask, causal=causal, scale=scale, dropout_p=dropout_p,
            diagonal=keys - queries if diagonal is None else diagonal,
            stacked=value is None, is_fixed=is_fixed,
            extras=(window, cache_lengths, attend_mask, bias, softcap, sinks, need_weights or None),
        )  # fmt: skip
        # In a plan, a handover is a step. The reference below would also clean dirty padding.
        is_dirty = dirty_padding and key_padding_mask is not None
        if limit and is_traced(q) and not is_dirty:
            note("attention", "reference", limit)
            backend = handovers.pytorchs_backend(q, k, v, causal, dropout_p)
            options = torch_attention.Options(backend, bool(causal), scale, dropout_p)
            return torch_attention.traced((query, key, value), key_padding_mask, options)
    if takes_kernels("attention", q, limit):
        weights_form = ("mean" if average_weights else "heads") if need_weights else "none"
        *lse, output, weights, _ = (ops.attention_with_lse if need_lse else ops.attention)(
            query, key, value, bias, key_padding_mask, sinks, attend_mask, cache_lengths, None,
            None, dropout_seed(dropout_p, q, seed), queries, keys, *_sides(causal, window),
            diagonal, scale, dropout_p, softcap, unchecked, weights_form,
        )  # fmt: skip
        extras = (weights, *lse) if need_weights else lse
        return (output, *extras) if extras else output

    if dirty_padding:
        k, v = (without_padding(t, key_padding_mask, cache_lengths) for t in (k, v))
    with without_autocast(q):
        result = long_attention.attention(
            q, k, v, causal=causal, window=window, diagonal=diagonal,
            key_padding_mask=key_padding_mask, cache_lengths=cache_lengths, attend_mask=attend_mask,
            bias=bias, scale=scale, dropout_p=dropout_p, softcap=softcap, sinks=sinks,
            need_weights=need_weights, average_weights=average_weights, need_lse=need_lse,
        )  # fmt: skip
    if cache_lengths is None or trusted or host_values(cache_lengths) is not None:
        return result
    return with_nan(result, (cache_lengths < 0) | (cache_lengths > keys))


@overload
def varlen_attention(
    query: Tensor, key: Tensor, value: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor,
    max_seqlen_q: int, max_seqlen_k: int, *, causal: bool = ..., window: Window | None = ...,
    scale: float | None = ..., dropout_p: float = ..., softcap: float | None = ...,
    sinks: Tensor | None = ..., need_lse: Literal[False] = ...,
) -> Tensor: ...  # fmt: skip


@overload
def varlen_attention(
    query: Tensor, key: Tensor, value: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor,
    max_seqlen_q: int, max_seqlen_k: int, *, causal: bool = ..., window: Window | None = ...,
    scale: float | None = ..., dropout_p: float = ..., softcap: float | None = ...,
    sinks: Tensor | None = ..., need_lse: Literal[True],
) -> tuple[Tensor, Tensor]: ...  # fmt: skip


@overload
def varlen_attention(
    query: Tensor, key: Tensor, value: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor,
    max_seqlen_q: int, max_seqlen_k: int, *, causal: bool = ..., window: Window | None = ...,
    scale: float | None = ..., dropout_p: float = ..., softcap: float | None = ...,
    sinks: Tensor | None = ..., need_lse: bool,
) -> Tensor | tuple[Tensor, Tensor]: ...  # fmt: skip


def varlen_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *,
    causal: bool = False,
    window: Window | None = None,
    scale: float | None = None,
    dropout_p: float = 0.0,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    need_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`attention` within each of many sequences, packed end to end as (tokens, heads, dim).

    Sequence `i` has queries `cu_seqlens_q[i]:cu_seqlens_q[i + 1]`, and keys likewise; either may be
    empty. `max_seqlen_q` and `max_seqlen_k` must be at least the longest lengths. Rows that belong
    to no sequence get zero outputs and gradients. With `need_lse` it returns `(output, lse)`, where
    `lse` is (tokens, heads), and -inf in those rows.

    Wrong offsets on the CPU raise ValueError. On a GPU and in compiled code, looking would make
    the host wait, so the output gets NaN instead: in the rows of a sequence that is longer than its
    `max_seqlen`, and in every row if the offsets decrease or leave the tensor. Under
    `torch.autograd.detect_anomaly()` they raise there too.
    """
    _check_given(key, value)
    return packed_attention(
        query, key, value, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, causal=causal,
        window=window, scale=scale, dropout_p=dropout_p, softcap=softcap, sinks=sinks,
        need_lse=need_lse, trusted=False,
    )  # fmt: skip


@planned("attention")
def packed_attention(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *,
    causal: bool = False,
    window: Window | None = None,
    diagonal: int | None = None,
    bias: Tensor | None = None,
    scale: float | None = None,
    dropout_p: float = 0.0,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    need_lse: bool = False,
    has_gaps: bool = True,
    trusted: bool = True,
    seed: Tensor | None = None,
) -> Any:
    """`varlen_attention`, with the stacks and the last options of `stacked_attention`. Internal.

    `has_gaps=False` promises right offsets that cover every row, which spares a launch each way.
    `bias` is (1, heads, longest queries, longest keys), read by position within each sequence.
    """
    check_tensors(
        {"query": query, "cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k},
        {"key": key, "value": value, "bias": bias, "sinks": sinks},
    )
    query, key, value = autocast(query), autocast(key), autocast(value)
    q, k, v = ops.unstack(query, key, value)
    checks.check_heads(q, k, v, ("tokens", "heads", "dim"))
    checks.check_offsets(cu_seqlens_q, cu_seqlens_k)
    checks.check_count("max_seqlen_q", max_seqlen_q)
    checks.check_count("max_seqlen_k", max_seqlen_k)
    checks.check_options(q.shape[1], causal, window, scale, dropout_p, softcap, sinks)
    check_flag("need_lse", need_lse)
    if bias is not None:
        longest = min(max_seqlen_q, q.shape[0]), min(max_seqlen_k, k.shape[0])
        check_shape("bias", bias, (1, q.shape[1], *longest), "(1, heads, queries, keys)")
    if not trusted:
        check_packed("q", cu_seqlens_q, max_seqlen_q, q.shape[0])
        check_packed("k", cu_seqlens_k, max_seqlen_k, k.shape[0])

    limit = checks.kernel_limit(q.shape[2], v.shape[2], q.shape[0], k.shape[0])
    if takes_kernels("varlen_attention", query, limit):
        batch = [
            None if t is None else t.transpose(-3, -2).unsqueeze(-4) for t in (query, key, value)
        ]
        *lse, output, _, _ = (ops.attention_with_lse if need_lse else ops.attention)(
            *batch, bias, None, sinks, None, None, cu_seqlens_q, cu_seqlens_k,
            dropout_seed(dropout_p, q, seed), max_seqlen_q, max_seqlen_k,
            *_sides(causal, window), diagonal, scale, dropout_p, softcap, has_gaps, "none",
        )  # fmt: skip
        results = tuple(each.squeeze(0).transpose(0, 1) for each in (output, *lse))
        return results if need_lse else results[0]

    with without_autocast(query):
        result = grouped_attention(
            q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k,
            causal=causal, window=window, diagonal=diagonal, scale=scale, dropout_p=dropout_p,
            softcap=softcap, sinks=sinks, bias=bias, need_lse=need_lse,
        )  # fmt: skip
    if not has_gaps or (not trusted and host_values(cu_seqlens_q) is not None):
        return result
    sides = (cu_seqlens_q, max_seqlen_q, q.shape[0]), (cu_seqlens_k, max_seqlen_k, k.shape[0])
    return with_nan(result, wrong_rows(*sides))


def _check_given(key: Tensor | None, value: Tensor | None) -> None:
    """To the internal functions, None would mean a stack."""
    if key is None or value is None:
        raise TypeError(f"{'key' if key is None else 'value'} must be a tensor, got NoneType")


def _sides(causal: bool, window: Window | None) -> Window:
    """To the kernels, causality is a window that ends on the diagonal."""
    left, right = window or (None, None)
    return left, 0 if causal else right
