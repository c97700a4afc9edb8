"""Attention in plain PyTorch, on (batch, heads, length, dim)."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastattn import internals
from fastattn.internals import torch_attention
from fastattn.reference.tracing import depends_on_data, exports_onnx, has_values, is_static, surely

Window = tuple[int | None, int | None]

GUARDS_ON_MASKS = torch.__version__ < "2.13"  # it asks whether a mask's batch is 1


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    scale: float | None = None,
    dropout_p: float = 0.0,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    need_weights: bool = False,
    average_weights: bool = False,
    need_lse: bool = False,
    **masks: Any,
) -> Any:
    """PyTorch's fused operator where it expresses the call, and else the formula."""
    empty = surely(key.numel() == 0) or surely(query.numel() == 0)
    fused = not (
        need_weights or need_lse or softcap is not None or sinks is not None
        or empty or dropout_p == 1 or (scale is not None and scale <= 0)
    )  # fmt: skip
    is_causal = fused and is_top_left_causal(query, key, **masks)
    mask = None if is_causal or not fused else additive_mask(query, key, **masks)
    if mask is not None:  # in ONNX the fused operator gives NaN for a query that sees no key
        fused = not (exports_onnx() or (GUARDS_ON_MASKS and depends_on_data(mask.shape[0])))
    if not fused or _may_absorb_a_row(query, key, value, mask, **masks):
        return formula_in_range(
            query, key, value, scale=scale, dropout_p=dropout_p, softcap=softcap, sinks=sinks,
            need_weights=need_weights, average_weights=average_weights, need_lse=need_lse, **masks,
        )  # fmt: skip
    if mask is not None and not query.is_cpu:
        # Only the CPU's kernels take a mask wider than the inputs, or one broadcast over the keys.
        if mask.dtype != query.dtype:
            finite = mask.clamp(min=torch.finfo(query.dtype).min)
            mask = torch.where(mask == -math.inf, mask, finite).to(query.dtype)
        if mask.stride(3) != 1 or mask.shape[3] == 1:
            mask = mask.expand(*mask.shape[:3], key.shape[2]).contiguous()
    grouped = True if query.shape[1] != key.shape[1] else False  # a plain bool, also when traced
    return torch_attention(
        query, key, value, mask, dropout_p, is_causal, scale=scale, enable_gqa=grouped
    )


def formula_in_range(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Any:
    """`unfused_attention`, in float32 for float16, whose range is too small for scores, and for
    the logsumexp of bfloat16 scores, whose rounding would skew a merge."""
    dtype, need_lse = query.dtype, options.get("need_lse")
    if not (dtype == torch.float16 or (dtype == torch.bfloat16 and need_lse)):
        return unfused_attention(query, key, value, **options)
    result = unfused_attention(query.float(), key.float(), value.float(), **options)
    if need_lse:
        return *(t.to(dtype) for t in result[:-1]), result[-1]
    return tuple(t.to(dtype) for t in result) if isinstance(result, tuple) else result.to(dtype)


def unfused_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    scale: float | None = None,
    dropout_p: float = 0.0,
    keep: Tensor | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    need_weights: bool = False,
    average_weights: bool = False,
    need_lse: bool = False,
    **masks: Any,
) -> Any:
    """The definition. `keep` stands in for dropout's random mask; `masks` go to `additive_mask`."""
    if query.shape[1] != key.shape[1]:
        group = query.shape[1] // key.shape[1]
        key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
    scale = max(query.shape[-1], 1) ** -0.5 if scale is None else scale
    scores = (query * scale) @ key.transpose(-2, -1)  # the TorchScript ONNX exporter has no `mT`
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)

    mask = additive_mask(query, key, **masks)
    if mask is not None:
        empty_rows = (mask == -math.inf).all(-1, keepdim=True)  # softmax would make these rows NaN
        scores = scores + mask.masked_fill(empty_rows, 0.0)
    if sinks is None:
        weights = scores.softmax(-1)
    else:
        column = sinks[:, None, None].expand(*scores.shape[:-1], 1)
        weights = torch.cat([scores, column], -1).softmax(-1)[..., :-1]
    weights = weights.to(query.dtype)
    if mask is not None:
        weights = weights * ~empty_rows

    if keep is not None:
        weights = weights * keep * (1 / (1 - dropout_p) if dropout_p < 1 else 0.0)
    elif dropout_p > 0:
        weights = F.dropout(weights, dropout_p)
    output = weights @ value
    extras = [weights.mean(1) if average_weights else weights] if need_weights else []
    if need_lse:
        visible = scores if mask is None else scores.masked_fill(empty_rows, -math.inf)
        extras.append(_logsumexp(visible, sinks))
    return (output, *extras) if extras else output


def _logsumexp(scores: Tensor, sinks: Tensor | None) -> Tensor:
    """Over the keys and the sink. The gradient of torch's own is NaN for a row of -inf, and too
    large for a row of `finfo.min`."""
    wide = torch.promote_types(scores.dtype, torch.float32)
    sink = scores.new_full((1, 1), -math.inf) if sinks is None else sinks[:, None, None]
    logits = torch.cat([scores.to(wide), sink.to(wide).expand(*scores.shape[:-1], 1)], -1)
    row_max = logits.detach().amax(-1)
    empty = row_max == -math.inf
    row_sum = (logits - row_max.masked_fill(empty, 0.0)[..., None]).exp().sum(-1)
    return row_max + row_sum.masked_fill(empty, 1.0).log()


def additive_mask(
    query: Tensor,
    key: Tensor,
    *,
    causal: bool = False,
    window: Window | None = None,
    diagonal: int | Tensor | None = None,
    key_padding_mask: Tensor | None = None,
    cache_lengths: Tensor | None = None,
    attend_mask: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor | None:
    """Every mask and bias as one 4-D term of the scores, or None if there is none."""
    queries, keys = query.shape[2], key.shape[2]
    left, right = window or (None, None)
    if causal:
        right = 0
    masked: list[Tensor] = []
    terms: list[Tensor] = []
    if left is not None or right is not None or cache_lengths is not None:
        columns = torch.arange(keys, device=query.device)
        end: int | Tensor = keys
        if cache_lengths is not None:
            end = cache_lengths.clamp(0, keys)[:, None, None, None]
            masked.append(columns >= end)
        rows = torch.arange(queries, device=query.device)[:, None]
        distance = columns - rows - (end - queries if diagonal is None else diagonal)
        if left is not None:
            masked.append(distance < -left)
        if right is not None:
            masked.append(distance > right)
    if key_padding_mask is not None:
        kind = masked if key_padding_mask.dtype == torch.bool else terms
        kind.append(key_padding_mask[:, None, None, :].clone())  # the caller may edit its own
    if attend_mask is not None:
        masked.append(~attend_mask)
    if bias is not None:
        terms.append(bias)
    if not masked and not terms:
        return None

    narrow = all(term.dtype == query.dtype for term in terms) and len(terms) < 2
    dtype = query.dtype if narrow else torch.promote_types(query.dtype, torch.float32)
    mask = terms[0].to(dtype) if terms else query.new_zeros(())
    for term in terms[1:]:
        mask = mask + term.to(dtype)
    for part in masked:
        mask = torch.where(part, -math.inf, mask)
    return mask[(None,) * (4 - mask.dim())]


def varlen_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *,
    diagonal: int | None = None,
    attend: Any = attention,
    **options: Any,
) -> Any:
    """Packed (tokens, heads, dim) sequences: pad them, call `attend`, and pack the result."""
    query_rows, query_lengths = _padded_rows(cu_seqlens_q, max_seqlen_q, query.shape[0])
    key_rows, key_lengths = _padded_rows(cu_seqlens_k, max_seqlen_k, key.shape[0])

    def pad(packed: Tensor, rows: Tensor) -> Tensor:
        return F.pad(packed, (0, 0, 0, 0, 0, 1))[rows].transpose(1, 2)

    result = attend(
        pad(query, query_rows),
        pad(key, key_rows),
        pad(value, key_rows),
        cache_lengths=key_lengths,
        diagonal=(key_lengths - query_lengths).view(-1, 1, 1, 1) if diagonal is None else diagonal,
        **options,
    )
    return repacked([result], [query_rows], query.shape[0])


def repacked(results: list[Any], rows: list[Tensor], tokens: int) -> Any:
    """The outputs of padded calls, or their `(output, lse)`, put back in their `rows`."""

    def joined(parts: Any) -> Tensor:
        flat = [part.flatten(0, 1) for part in parts]
        return flat[0] if len(flat) == 1 else torch.cat(flat)

    def pack(parts: Any, gap: float) -> Tensor:
        values = joined([part.transpose(1, 2) for part in parts])
        packed = values.new_full((tokens + 1, *values.shape[1:]), gap)
        return packed.index_put((joined(rows),), values)[:-1]

    if isinstance(results[0], Tensor):
        return pack(results, 0.0)
    outputs, lses = zip(*results, strict=True)
    return pack(outputs, 0.0), pack(lses, -math.inf)


def _padded_rows(offsets: Tensor, longest: int, tokens: int) -> tuple[Tensor, Tensor]:
    """Each sequence's rows and its length. Padding points at row `tokens`, one past the last."""
    offsets = offsets.long().clamp(0, tokens)
    if is_static(longest, tokens):
        most = min(longest, tokens)
    else:  # PyTorch's operator can't take a length that depends on data
        most = torch.sym_min(longest, tokens) if surely(tokens > 0) else longest
    steps = torch.arange(most, device=offsets.device)
    lengths = (offsets[1:] - offsets[:-1]).clamp(0, longest)
    return torch.where(steps < lengths[:, None], offsets[:-1, None] + steps, tokens), lengths


def is_top_left_causal(
    query: Tensor, key: Tensor, causal: bool = False, diagonal: Any = None, **others: Any
) -> bool:
    if not causal or isinstance(diagonal, Tensor) or any(m is not None for m in others.values()):
        return False
    return surely((key.shape[2] - query.shape[2] if diagonal is None else diagonal) == 0)


def _may_absorb_a_row(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **masks: Any
) -> bool:
    """Whether all of some row's scores get a huge finite term, such as -1e9 or `finfo.min`.

    PyTorch's fused backward then loses the row's sum to rounding, and its gradients come out as
    many times too large as there are keys. Only eager code on the CPU can check without a sync.
    """
    padding, bias = masks.get("key_padding_mask"), masks.get("bias")
    terms = [term for term in (padding, bias) if term is not None and term.is_floating_point()]
    if mask is None or not terms or not torch.is_grad_enabled() or torch.compiler.is_compiling():
        return False
    if internals.has_functorch_transform():
        return True  # which also hide whether a tensor wants a gradient
    wanted = any(tensor.requires_grad for tensor in (query, key, value, *terms))
    if not (wanted and mask.is_cpu and has_values(mask)):
        return False
    return bool(mask.detach().amax(-1).nan_to_num(0, 0, 0).abs().max() > 1e4)
