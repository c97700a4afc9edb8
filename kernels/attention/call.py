"""One attention call, as the host describes it and as the kernels receive it."""

from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastattn.kernels.attention import tiles
from fastattn.kernels.attention.cells import live_cells, unread_cells
from fastattn.kernels.attention.tiles import Tiles
from fastattn.kernels.common.device import cdiv, dot_precision, gpu, launch, next_power_of_2
from fastattn.kernels.common.dropout import dropout_argument
from fastattn.kernels.common.matrices import vector_argument
from fastattn.kernels.common.views import View, constant, encode_size, view, with_row_padding
from fastattn.plans.floats import as_float

WIDEST_BLOCK = 256  # a wider head is shared among programs, this many columns each
WIDEST_WINDOW = 2**29
DECODE_QUERIES = 16
# Packed sequences take small tiles if they are this short on average, and none is long enough to
# keep its programs running after the others'.
SENTENCE, LONGEST_SENTENCE = 32, 128


class Problem(NamedTuple):
    """The first argument of every kernel. Capitals are constants; None turns an option off."""

    query: Any
    key: Any
    value: Any
    padding: Any
    attend: Any
    bias: Any
    cells: Any  # for each of `attend` and `bias`, which of its cells let anything through
    sinks: Any
    cache_lengths: Any
    query_offsets: Any
    key_offsets: Any
    heads: Any
    queries: Any  # encoded: the longest sequence
    keys: Any
    query_rows: Any  # encoded: the tensors' rows, which packed sequences share
    key_rows: Any
    left: Any
    right: Any
    diagonal: Any  # query i lines up with key i + diagonal; None lines up the last of each
    scale: Any
    softcap: Any
    QUERIES: Any  # a tile's size
    KEYS: Any
    DIM: Any
    VALUE_DIM: Any
    BLOCK: Any  # the columns of DIM that one program holds
    VALUE_BLOCK: Any
    WIDE: Any  # whether the programs along grid axis 1 share each head's columns
    GROUP: Any  # query heads to a key head
    SCAN_MASKS: Any  # whether to look through the masks for tiles to skip
    UNCHECKED: Any  # whether `cache_lengths` may be out of range
    EXACT: Any  # see softmax.py
    PRECISION: Any


@dataclass
class Call:
    """Tensors are (batch, heads, length, dim). Packed sequences are a batch of 1 with offsets."""

    query: Tensor
    key: Tensor
    value: Tensor
    _: KW_ONLY
    bias: Tensor | None
    padding: Tensor | None
    sinks: Tensor | None
    attend: Tensor | None
    cache_lengths: Tensor | None
    query_offsets: Tensor | None
    key_offsets: Tensor | None
    seed: Tensor | None
    queries: int  # the longest sequence
    keys: int
    left: int | None
    right: int | None
    diagonal: int | None
    scale: float | None
    dropout_p: float
    softcap: float | None
    has_gaps: bool  # whether the offsets or the cache's lengths are a caller's: see gaps.py

    def __post_init__(self) -> None:
        batch, heads, rows, dim = self.query.shape
        # A plan fixes the widths, and leaves the lengths open.
        self.heads, self.dim, self.value_dim = int(heads), int(dim), int(self.value.shape[3])
        self.group = self.heads // int(self.key.shape[1])
        self.packed = self.query_offsets is not None
        self.sequences = batch if self.query_offsets is None else self.query_offsets.shape[0] - 1
        self.queries, self.keys = min(self.queries, rows), min(self.keys, self.key.shape[2])
        self.dense = self.attend is not None or self.bias is not None
        self.attend, self.bias = (
            None if mask is None else with_row_padding(mask) for mask in (self.attend, self.bias)
        )
        dims, widest = (self.dim, self.value_dim), WIDEST_BLOCK
        if self.query.itemsize == 4 and max(dims) <= widest:
            widest //= 2  # whole float32 heads of 256 would overflow the shared memory of sm_86
        self.block, self.value_block = (min(max(next_power_of_2(d), 16), widest) for d in dims)
        self.width = max(self.block, self.value_block)
        self.chunks = cdiv(self.dim, self.block)
        self.value_chunks = cdiv(self.value_dim, self.value_block)
        self.wide = self.chunks > 1 or self.value_chunks > 1
        self.gpu = gpu(self.query.device)
        self.decoding = self.seed is None and self.queries <= DECODE_QUERIES and self.keys > 64
        self.has_sentences = (
            self.packed
            and not (self.wide or self.decoding)
            and self.queries <= LONGEST_SENTENCE
            and self.keys <= LONGEST_SENTENCE
            and rows + self.key.shape[2] <= 2 * SENTENCE * self.sequences
        )
        self._shape = tiles.Shape(
            self.gpu.family, self.width, self.query.itemsize, self.queries, self.keys,
            dense=self.dense, drops=self.seed is not None, device=self.query.device,
        )  # fmt: skip

    def tiles(self, kernel: tiles.Kernel) -> Tiles:
        return tiles.choose("packed" if self.has_sentences else kernel, self._shape)

    def fits(self, tiles: Tiles) -> bool:
        """Whether one tile holds all of a head."""
        return self.queries <= tiles.queries and self.keys <= tiles.keys and not self.wide

    def launch(
        self, kernel: Any, grid: tuple[int, ...], tiles: Tiles, *args: Any, skips: bool = True,
        **constants: Any,
    ) -> None:  # fmt: skip
        """Launch `kernel(problem, dropout, *args)`. `skips` says if it looks for masked tiles."""
        dropout = dropout_argument(self.dropout_p, self.seed)
        launch(
            kernel, grid, self.query.device, self._problem(tiles, skips), dropout, *args,
            **constants, num_warps=tiles.warps, num_stages=tiles.stages,
        )  # fmt: skip

    def _problem(self, tiles: Tiles, skips: bool) -> Problem:
        # The bias of packed sequences is for positions, and masks nothing.
        scan = skips and ((self.dense and not self.packed) or self.padding is not None)
        cells: tuple[View, ...] = ()
        if scan and self.dense:
            cells = self._unread_cells if self.fits(tiles) else self._cells
        return Problem(
            **self._shared_fields,
            cells=cells,
            QUERIES=constant(tiles.queries),
            KEYS=constant(tiles.keys),
            SCAN_MASKS=constant(scan),
        )

    @cached_property
    def _cells(self) -> tuple[View, ...]:
        return tuple(live_cells(mask) for mask in (self.attend, self.bias) if mask is not None)

    @cached_property
    def _unread_cells(self) -> tuple[View, ...]:
        return tuple(unread_cells(mask) for mask in (self.attend, self.bias) if mask is not None)

    @cached_property
    def _shared_fields(self) -> dict[str, Any]:
        scale = self.dim**-0.5 if self.scale is None else as_float(self.scale)
        padding = self.padding
        exact = (
            self.bias is not None
            or (padding is not None and padding.is_floating_point())
            or self.softcap is not None
            or scale < 1e-30
            or self.query.dtype == torch.float32
            or self.decoding
        )
        return {
            "query": view(self.query),
            "key": view(self.key),
            "value": view(self.value),
            "padding": None if padding is None else view(padding, vectors=False),
            "attend": None if self.attend is None else view(self.attend),
            "bias": None if self.bias is None else view(self.bias),
            "sinks": vector_argument(self.sinks),
            "cache_lengths": vector_argument(self.cache_lengths),
            "query_offsets": vector_argument(self.query_offsets),
            "key_offsets": vector_argument(self.key_offsets),
            "heads": self.heads,
            "queries": encode_size(self.queries),
            "keys": encode_size(self.keys),
            "query_rows": encode_size(self.query.shape[2]) if self.packed else None,
            "key_rows": encode_size(self.key.shape[2]) if self.packed else None,
            "left": None if self.left is None else min(self.left, WIDEST_WINDOW),
            "right": None if self.right is None else min(self.right, WIDEST_WINDOW),
            "diagonal": self.diagonal,
            "scale": scale,
            "softcap": None if self.softcap is None else as_float(self.softcap),
            "DIM": constant(self.dim),
            "VALUE_DIM": constant(self.value_dim),
            "BLOCK": constant(self.block),
            "VALUE_BLOCK": constant(self.value_block),
            "WIDE": constant(self.wide),
            "GROUP": constant(self.group),
            "UNCHECKED": constant(self.has_gaps and self.cache_lengths is not None),
            "EXACT": constant(exact),
            "PRECISION": constant(dot_precision(self.query.dtype)),
        }
