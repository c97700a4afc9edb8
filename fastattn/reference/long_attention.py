"""Attention on long sequences, as calls of the reference that never span all queries and keys.

PyTorch's fused operator takes a window, or causality with padding, only as a dense mask. With
dropout on the CPU, a soft cap, sinks or a logsumexp, all the scores are stored as well.

A window that is narrow beside the keys runs as tiles of queries, each with the keys in its windows,
so time is linear too. The other calls run in chunks of queries, which backward recomputes. Under
`torch.func`, and in an exported program, backward keeps every chunk. `torch.jit.trace`, and an
export with dynamic lengths, record one dense call.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastattn.reference import attention as whole
from fastattn.reference.attention import Window
from fastattn.reference.chunks import recomputed, spans, widened
from fastattn.reference.tracing import has_values, surely

MIN_KEYS = 256  # with fewer, one call is the fastest
CHUNK_QUERIES = 256
# Chunks are recomputed in backward. Skipping masked keys pays for that, so without a mask chunking
# starts at a larger size. Both thresholds count one head's scores.
MASKED_SCORES = 1024**2
UNMASKED_SCORES = 2048**2


def attention(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Any:
    """The reference's `attention`, in memory that grows with the lengths and not their product."""
    queries, keys = query.shape[2], key.shape[2]
    if not surely(keys >= MIN_KEYS) or surely(query.numel() == 0) or _is_dense(**options):
        return whole.attention(query, key, value, **options)
    left, right = options.get("window") or (None, None)
    right = 0 if options.get("causal") else right
    if left is not None and right is not None:
        rows = max(32 if query.is_cpu else 128, (left + right) // 2)  # a GPU has larger tiles
        if surely(2 * (rows + left + right) <= keys):
            return _banded(query, key, value, rows, left, right, **_split(query, key, **options))

    masked = left is not None or right is not None
    large = surely(queries * keys > (MASKED_SCORES if masked else UNMASKED_SCORES))
    if large and surely(queries > CHUNK_QUERIES) and _is_quadratic(query, key, masked, **options):
        return _chunked(query, key, value, left, right, **_split(query, key, **options))
    return whole.attention(query, key, value, **options)


def _is_dense(
    need_weights: bool = False,
    attend_mask: Tensor | None = None,
    bias: Tensor | None = None,
    **_: Any,
) -> bool:
    """Whether an argument or a result has an entry for each query and key anyway."""
    masks = [mask for mask in (attend_mask, bias) if mask is not None and mask.dim() > 1]
    return need_weights or not all(surely(mask.shape[-2] == 1) for mask in masks)


def _is_quadratic(
    query: Tensor,
    key: Tensor,
    masked: bool,
    *,
    scale: float | None = None,
    dropout_p: float = 0.0,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    need_weights: bool = False,
    average_weights: bool = False,
    need_lse: bool = False,
    **masks: Any,
) -> bool:
    """Whether one call would store all the scores, or a mask of their size."""
    if (
        softcap is not None
        or sinks is not None
        or need_lse
        or (dropout_p > 0 and not query.is_cuda)
    ):
        return True
    return masked and not whole.is_top_left_causal(query, key, **masks)


def _split(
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
    **options: Any,
) -> dict[str, Any]:
    """The options, with the masks reduced to a `diagonal` and one `term` for each key."""
    term = whole.additive_mask(
        query, key, key_padding_mask=key_padding_mask, cache_lengths=cache_lengths,
        attend_mask=attend_mask, bias=bias,
    )  # fmt: skip
    keys = key.shape[2]
    if term is not None:
        term = term.expand(*term.shape[:3], keys).clone()  # the caller may edit its own
    if diagonal is None:
        end = keys if cache_lengths is None else cache_lengths.clamp(0, keys)[:, None, None, None]
        diagonal = end - query.shape[2]
    return {**options, "term": term, "diagonal": diagonal}


def _banded(
    query: Tensor, key: Tensor, value: Tensor, rows: int, left: int, right: int, *,
    term: Tensor | None, diagonal: int | Tensor, **options: Any,
) -> Any:  # fmt: skip
    """One call on a batch of tiles, each of `rows` queries with the keys in their windows."""
    batch, heads, queries, dim = query.shape
    keys, device = key.shape[2], query.device
    rows = queries if surely(queries < rows) else rows
    tiles, span = (queries + rows - 1) // rows, left + rows + right

    first = diagonal.view(-1, 1, 1) if isinstance(diagonal, Tensor) else diagonal
    starts = torch.arange(tiles, device=device)[:, None] * rows + first - left
    columns = (starts + torch.arange(span, device=device)).expand(batch, tiles, span)
    outside = ((columns < 0) | (columns >= keys)).flatten(0, 1)
    picks = columns.clamp(0, keys - 1) + torch.arange(batch, device=device)[:, None, None] * keys

    def windows(source: Tensor) -> Tensor:
        picked = source.transpose(1, 2).flatten(0, 1).index_select(0, picks.flatten())
        return picked.unflatten(0, (batch * tiles, span)).transpose(1, 2)

    padded = F.pad(query.transpose(1, 2), (0, 0, 0, 0, 0, tiles * rows - queries))
    result = whole.attention(
        padded.reshape(batch * tiles, rows, heads, dim).transpose(1, 2),
        windows(key),
        windows(value),
        window=(left, right),
        diagonal=left,
        key_padding_mask=outside,
        bias=None if term is None else windows(term.expand(batch, -1, 1, keys).mT).mT,
        **options,
    )

    def untiled(tiled: Tensor) -> Tensor:
        joined = tiled.transpose(1, 2).reshape(batch, tiles * rows, heads, *tiled.shape[3:])
        return joined.narrow(1, 0, queries).contiguous().transpose(1, 2)

    return untiled(result) if isinstance(result, Tensor) else tuple(map(untiled, result))


def _chunked(
    query: Tensor, key: Tensor, value: Tensor, left: int | None, right: int | None, *,
    term: Tensor | None, diagonal: int | Tensor, sinks: Tensor | None = None, **options: Any,
) -> Any:  # fmt: skip
    """A call for each chunk of queries, on the keys that it may see."""
    keys = key.shape[2]
    key, value = widened(key), widened(value)
    term, sinks = (None if shared is None else widened(shared) for shared in (term, sinks))
    drops = options.get("dropout_p", 0.0) > 0
    # A checkpoint replays the default generator, which on the CPU another thread may draw from,
    # and on a Mac it doesn't restore. So there each chunk has a generator of its own.
    own_generator = drops and (query.is_cpu or query.is_mps) and has_values(query)
    # Backward may run outside the caller's `sdpa_kernel` block, and must take the same path.
    unfused = not torch.compiler.is_compiling() and not torch.backends.cuda.flash_sdp_enabled()

    outputs = []
    # Causal chunks grow. With the largest first, the others fit in the memory that it frees.
    for start, end in reversed(spans(query.shape[2], CHUNK_QUERIES)):
        first, last = 0, keys
        if not isinstance(diagonal, Tensor):
            if left is not None and surely(0 < start + diagonal - left < keys):
                first = start + diagonal - left
            if right is not None and surely(end + diagonal + right < keys):
                last = max(end + diagonal + right, first + 1)
        attend = partial(
            _attend_chunk,
            seed=int(torch.randint(2**62, (), device="cpu")) if own_generator else None,
            unfused=unfused,
            window=(left, right),
            diagonal=start + diagonal - first,
            **options,
        )
        output = recomputed(
            attend, query[:, :, start:end], key[:, :, first:last], value[:, :, first:last],
            None if term is None else term[..., first:last], sinks,
            draws=drops and not own_generator,
        )  # fmt: skip
        outputs.append(output.transpose(1, 2))
    joined = torch.cat(outputs[::-1], 1)
    if not options.get("need_lse"):
        return joined.transpose(1, 2)
    output, lse = joined[..., :-1].to(query.dtype), joined[..., -1]
    return output.contiguous().transpose(1, 2), lse.contiguous().transpose(1, 2)


def _attend_chunk(
    query: Tensor, key: Tensor, value: Tensor, term: Tensor | None, sinks: Tensor | None, *,
    seed: int | None, unfused: bool, need_lse: bool = False, **options: Any,
) -> Tensor:  # fmt: skip
    """The logsumexp is one more column of the output. If it were a result of its own and backward
    reached only one of the two, a checkpoint would keep all that it recomputed for the other."""
    key, value = key.to(query.dtype), value.to(query.dtype)
    if seed is None and not unfused and not need_lse:
        return whole.attention(query, key, value, bias=term, sinks=sinks, **options)
    keep = None
    if seed is not None:
        shape, device = (*query.shape[:3], key.shape[2]), query.device
        generator = torch.Generator(device).manual_seed(seed)
        draws = torch.rand(shape, generator=generator, dtype=torch.float32, device=device)
        keep = draws >= options["dropout_p"]
    result = whole.formula_in_range(
        query, key, value, bias=term, sinks=sinks, keep=keep, need_lse=need_lse, **options
    )
    return torch.cat([result[0], result[1][..., None]], 3) if need_lse else result
