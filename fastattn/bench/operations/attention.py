"""`attention`, `varlen_attention` and `scaled_dot_product_attention`."""

from functools import partial
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastattn.bench.contenders import FLEX, Contender, eager_and_compiled
from fastattn.bench.operations import attention_rivals as rivals
from fastattn.bench.problem import Bench, Draw, Problem, padding_mask, ragged
from fastattn.checks.attention import check_window
from fastattn.reference.attention import Window

MOST_DOCUMENTS = 4096


def build(
    draw: Draw, batch: int = 8, heads: int = 12, length: int = 512, dim: int = 64, *,
    keys: int | None = None, key_heads: int | None = None, value_dim: int | None = None,
    padding: float = 0.0, cache: bool = False, documents: int | None = None, bias: bool = False,
    sinks: bool = False, dropout_p: float = 0.0, **options: Any,
) -> Problem:  # fmt: skip
    """
    Args:
        keys: The length of the keys and values.
        key_heads: Fewer than the heads means grouped heads.
        value_dim: The width of a value.
        padding: The share of the last row that is padding. The first has none.
        cache: Give the rows' lengths as cache_lengths, not as a key_padding_mask.
        documents: An attend_mask that splits each row into this many unequal documents.
        bias: Add a (1, heads, length, keys) bias, with its gradient.
        sinks: Add a sink to each head.
    """
    keys, key_heads, value_dim = keys or length, key_heads or heads, value_dim or dim
    inputs = {
        "query": draw.random(batch, heads, length, dim),
        "key": draw.random(batch, key_heads, keys, dim),
        "value": draw.random(batch, key_heads, keys, value_dim),
        **options,
    }
    ends = ragged(batch, keys, padding)
    if cache:
        inputs["cache_lengths"] = ends.to(draw.device)
    elif padding:
        inputs["key_padding_mask"] = padding_mask(ends, keys, draw.device)
    rows, columns = _edges(length, documents or 1), _edges(keys, documents or 1)
    if documents:
        row, column = (_document_of(edges, draw.device) for edges in (rows, columns))
        inputs["attend_mask"] = (row[:, None] == column).repeat(batch, 1, 1, 1)
    if bias:
        inputs["bias"] = draw.random(1, heads, length, keys)
    if sinks:
        inputs["sinks"] = draw.random(heads)

    ends, repeats = ends.double().unique_consecutive(return_counts=True)
    # A query lines up with the key that is this much later.
    shift = options.get("diagonal", keys - length)
    diagonal = ends - length if cache else torch.full_like(ends, shift)
    left, right = _sides(options)
    pairs = 0.0
    for (top, bottom), (first, last) in zip(pairwise(rows), pairwise(columns), strict=True):
        width = (ends - first).clamp(0, last - first)
        band = _pairs(bottom - top, width, diagonal + top - first, (left, right))
        pairs += float((band * repeats).sum())
    unseen = 0 if left is None else (diagonal - left).clamp(min=0)
    keys_read = float(((ends - unseen).clamp(min=0) * repeats).sum())

    read = batch * length * heads * dim + keys_read * key_heads * (dim + value_dim)
    read += bias * heads * pairs / batch
    written = batch * heads * length * (value_dim + keys * options.get("need_weights", False))
    moved = draw.moved(read, written) * draw.dtype.itemsize
    return Problem(inputs, _flops(draw, heads * pairs, dim, value_dim), moved, dropout_p)


def build_packed(
    draw: Draw, batch: int = 64, heads: int = 12, length: int = 512, dim: int = 64, *,
    key_heads: int | None = None, padding: float = 0.75, sinks: bool = False,
    dropout_p: float = 0.0, **options: Any,
) -> Problem:  # fmt: skip
    """
    Args:
        key_heads: Fewer than the heads means grouped heads.
        padding: The share by which the shortest sequence is shorter than the length.
        sinks: Add a sink to each head.
    """
    order = torch.randperm(batch, generator=torch.Generator().manual_seed(0))
    lengths = ragged(batch, length, padding)[order]  # longest first would balance the SMs
    tokens, longest, key_heads = int(lengths.sum()), int(lengths.max()), key_heads or heads
    offsets = F.pad(lengths.cumsum(0), (1, 0)).to(draw.device, torch.int32)
    inputs = {"query": draw.random(tokens, heads, dim)}
    inputs |= {name: draw.random(tokens, key_heads, dim) for name in ("key", "value")}
    inputs |= {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets}
    options |= {"max_seqlen_q": longest, "max_seqlen_k": longest}
    if sinks:
        inputs["sinks"] = draw.random(heads)
    sizes = lengths.double()
    pairs = float(_pairs(sizes, sizes, 0 * sizes, _sides(options)).sum())
    moved = draw.moved(heads + 2 * key_heads, heads) * tokens * dim * draw.dtype.itemsize
    return Problem(inputs | options, _flops(draw, heads * pairs, dim, dim), moved, dropout_p)


def build_drop_in(
    draw: Draw, batch: int = 8, heads: int = 12, length: int = 512, dim: int = 64, *,
    keys: int | None = None, key_heads: int | None = None, padding: float = 0.0,
    bias: bool = False, **options: Any,
) -> Problem:  # fmt: skip
    """
    Args:
        keys: The length of the keys and values.
        key_heads: Fewer than the heads means grouped heads.
        padding: The share of the last row that a bool attn_mask hides. The first has none.
        bias: A float (1, heads, length, keys) attn_mask, with its gradient.
    """
    if padding and bias:
        raise ValueError("there is one attn_mask, so choose either padding or a bias")
    same = build(
        draw, batch, heads, length, dim, keys=keys, key_heads=key_heads, padding=padding, bias=bias,
        dropout_p=options.pop("dropout_p", 0.0), causal=options.get("is_causal"), diagonal=0,
    )  # fmt: skip
    inputs = {name: same.inputs[name] for name in ("query", "key", "value")} | options
    if bias or padding:
        padded = same.inputs.get("key_padding_mask")
        inputs["attn_mask"] = same.inputs["bias"] if padded is None else ~padded[:, None, None]
    if key_heads not in (None, heads):
        inputs["enable_gqa"] = True
    return Problem(inputs, same.flops, same.bytes, same.dropout_p)


def _flops(draw: Draw, pairs: float, dim: int, value_dim: int) -> int:
    """Two matmuls forward, and five backward with the scores recomputed."""
    return draw.work(2 * pairs * (dim + value_dim), 2 * pairs * (3 * dim + 2 * value_dim))


def _sides(options: dict[str, Any]) -> Window:
    check_window(options.get("window"))
    left, right = options.get("window") or (None, None)
    return left, 0 if options.get("causal") else right


def _pairs(queries: Tensor | int, keys: Tensor, diagonal: Tensor, window: Window) -> Tensor:
    """How many pairs of a query and a key lie within a window around `diagonal`."""

    def ramp(count: Tensor) -> Tensor:
        """The sum of min(n, keys), for n from 1 to `count`."""
        rising = count.clamp(min=0).minimum(keys)
        return rising * (rising + 1) / 2 + (count - keys).clamp(min=0) * keys

    def up_to(edge: Tensor) -> Tensor:
        return ramp(edge + queries) - ramp(edge)

    left, right = window
    pairs = queries * keys if right is None else up_to(diagonal + right)
    return pairs if left is None else pairs - up_to(diagonal - left - 1)


def _edges(length: int, documents: int) -> list[int]:
    """Uneven, so that no document ends where a tile does."""
    if documents > MOST_DOCUMENTS:
        raise ValueError(f"documents must be at most {MOST_DOCUMENTS}, got {documents}")
    return [round(length * (n / documents) ** 0.8) for n in range(documents + 1)]


def _document_of(edges: list[int], device: str) -> Tensor:
    positions = torch.arange(edges[-1], device=device)
    return torch.bucketize(positions, torch.tensor(edges, device=device), right=True)


def _torchs(**inputs: Any) -> rivals.Forward:
    return partial(F.scaled_dot_product_attention, **inputs)


def _with_backends(stock: Contender, fused: Contender) -> dict[str, Contender]:
    return eager_and_compiled(stock) | rivals.on_each_backend(fused)


TILES = {"batch": 1, "heads": 1, "length": 64, "dim": 128}
ATTENTION = Bench(
    build=build,
    rivals=_with_backends(rivals.stock, rivals.sdpa)
    | {FLEX: rivals.flex}
    | {name: partial(rivals.flash_attn, module) for name, module in rivals.FLASH_MODULES.items()},
    tiles=TILES | {"keys": 64, "value_dim": 512},
    follows={"keys": "length", "key_heads": "heads", "value_dim": "dim"},
)
VARLEN = Bench(
    build=build_packed,
    rivals=_with_backends(rivals.packed_stock, rivals.jagged)
    | {"varlen": rivals.varlen, FLEX: rivals.packed_flex}
    | {name: rivals.packed_flash_attn(module) for name, module in rivals.FLASH_MODULES.items()},
    tiles=TILES | {"keys": 64},
    follows={"keys": "length", "key_heads": "heads"},
)
DROP_IN = Bench(
    build=build_drop_in,
    rivals=_with_backends(_torchs, _torchs),
    tiles=VARLEN.tiles,
    follows=VARLEN.follows,
)
