"""What a plan fuses across the operations that it traced. None of it changes a launcher's meaning.

deferred  Casts, concatenations and column sums wait until one is needed, and share a launch.
offered   A kernel that holds a result in registers can also write a half-precision copy, or
          partial column sums. The plan passes None for a buffer that nothing came to read.
terms     A kernel can read both terms of a sum, a matmul can add to a gradient in place, and a
          norm can make its residual from what the norm before it saved. The step or the buffer
          that this replaces is then never written.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from math import prod
from typing import Any, NamedTuple, cast

import torch

from fastattn.backend import KERNEL_DTYPES
from fastattn.casting import cast_dtype
from fastattn.plans.tensors import Storage, TracedTensor
from fastattn.plans.trees import leaves


class Piece(NamedTuple):
    """A run of a deferred tensor's elements."""

    source: TracedTensor | None  # None is zeros
    size: Any
    summed: bool = False  # whether `source` is a matrix of partial sums


class Recipe(NamedTuple):
    function: Any  # torch.add or torch.mm
    left: TracedTensor
    right: TracedTensor


class Norm(NamedTuple):
    """All that a norm's result was made from."""

    total: TracedTensor
    weight: TracedTensor | None
    bias: TracedTensor | None
    eps: Any
    rms: bool
    offset: bool


class Offer(NamedTuple):
    """Partial sums over the leading axes of a gradient, whose other axes lie together."""

    partials: TracedTensor
    first_column: Any
    axes: list[tuple[Any, Any]]  # the size and the stride of each leading axis


class Shortcuts:
    # Launches the column sums and the copies, as (source, target). `fastattn.ops` supplies it.
    fill: Callable[[list[tuple], list[tuple]], None]

    def __init__(self) -> None:
        self._deferred: dict[Storage, tuple[TracedTensor, list[Piece]]] = {}
        self._due: dict[Storage, None] = {}  # the others were folded into one of these
        self._recipes: dict[Storage, Recipe] = {}
        self._rounded: dict[Storage, TracedTensor] = {}
        self._norms: dict[Storage, Norm] = {}
        self._offers: dict[Storage, list[Offer]] = defaultdict(list)

    def use(self, tree: Any) -> None:
        """The next step takes these tensors, or the plan returns them."""
        for leaf in leaves(tree):
            if type(leaf) is TracedTensor:
                leaf.storage.uses += 1
                if leaf.storage in self._deferred:
                    self._flush(leaf.storage)

    def overwrite(self, storage: Storage) -> None:
        """The next step changes `storage`, so what is known of its values ends here."""
        for waiting, (_, pieces) in list(self._deferred.items()):
            sources = [piece.source.storage for piece in pieces if piece.source is not None]
            if waiting in self._deferred and storage in sources:
                self._flush(waiting)
        for result, (_, left, right) in list(self._recipes.items()):
            if storage in (result, left.storage, right.storage):
                del self._recipes[result]
        for result, copy in list(self._rounded.items()):
            if storage in (result, copy.storage):
                del self._rounded[result]
        for result, norm in list(self._norms.items()):
            if storage in (result, *(each.storage for each in norm[:3] if each is not None)):
                del self._norms[result]
        self._offers.pop(storage, None)

    # Deferred

    def defer(self, tensor: TracedTensor, pieces: list[Piece]) -> TracedTensor:
        """`tensor` is newly allocated, and is to hold these pieces end to end."""
        self._deferred[tensor.storage], self._due[tensor.storage] = (tensor, pieces), None
        return tensor

    def joined(self, parts: Sequence[TracedTensor], shape: tuple, dtype: torch.dtype) -> Any:
        """The parts end to end in `dtype`, or None if our copy kernel can't make that."""
        if dtype not in KERNEL_DTYPES or not all(
            part.dtype in KERNEL_DTYPES and part.is_contiguous() for part in parts
        ):
            return None
        pieces = [piece for part in parts for piece in self._pieces(part)]
        return self.defer(parts[0].new_empty(shape, dtype=dtype), pieces)

    def zeros(self, tensor: TracedTensor) -> TracedTensor:
        if tensor.dtype not in KERNEL_DTYPES:
            return tensor.zero_()
        return self.defer(tensor, [Piece(None, tensor.numel())])

    def _pieces(self, tensor: TracedTensor) -> list[Piece]:
        """A copy of a deferred tensor goes back to its sources, unless that skips a cast down."""
        if tensor.storage in self._deferred:
            pieces = self._deferred[tensor.storage][1]
            if _is_all(tensor) and all(
                piece.summed or piece.source is None or _fits(piece.source.dtype, tensor.dtype)
                for piece in pieces
            ):
                self._due.pop(tensor.storage, None)
                return pieces
            self._flush(tensor.storage)
        return [Piece(tensor, tensor.numel())]

    def _flush(self, needed: Storage) -> None:
        sums: list[tuple] = []
        copies: list[tuple] = []
        storages, self._due = self._due | {needed: None}, {}
        with torch.no_grad():
            for storage in storages:
                (tensor, pieces), start = self._deferred.pop(storage), 0
                for source, size, summed in pieces:
                    target = tensor.as_strided((size,), (1,), start)
                    (sums if summed else copies).append((source, target))
                    start += size
            Shortcuts.fill(sums, copies)

    # Offered

    def offer_rounded(self, result: TracedTensor) -> TracedTensor | None:
        if (dtype := cast_dtype(result)) in (None, result.dtype):  # type: ignore[arg-type]
            return None
        self._rounded[result.storage] = copy = result.new_empty(result.shape, dtype=dtype)
        result.storage.optional = copy.storage.optional = 1
        return copy

    def know_rounded(self, tensor: TracedTensor, copy: TracedTensor) -> None:
        """Two arguments of the plan, of which the second is a cast of the first."""
        if tensor.is_contiguous() and copy.is_contiguous() and tensor.shape == copy.shape:
            self._rounded[tensor.storage] = copy

    def cast(self, tensor: TracedTensor, dtype: torch.dtype) -> TracedTensor | None:
        """`tensor` in another dtype, or None if torch has to cast it."""
        copy = self._rounded.get(tensor.storage)
        if copy is not None and copy.dtype == dtype:
            return copy.as_strided(tensor.shape, tensor.strides, tensor.offset)
        return self.joined([tensor], tensor.shape, dtype)

    def offer_column_sums(self, gradient: TracedTensor, axes: int, rows: Any) -> Any:
        shape, strides = gradient.shape, gradient.strides
        if not gradient.as_strided(shape[axes:], strides[axes:], 0).is_contiguous():
            return None
        partials = gradient.new_empty((rows, prod(shape[axes:])), dtype=torch.float32)
        partials.storage.optional = 1
        leading = list(zip(shape[:axes], strides[:axes], strict=True))
        self._offers[gradient.storage].append(Offer(partials, gradient.offset, leading))
        return partials

    def column_sums(self, matrix: TracedTensor, dtype: torch.dtype) -> TracedTensor | None:
        """`matrix.sum(0)`, if kernels have offered every column of it."""
        offers = self._offers.get(matrix.storage)
        if not offers or not _is_all(matrix):
            return None
        (rows, width), pieces, covered = matrix.shape, [], 0
        for partials, first_column, axes in sorted(offers, key=lambda offer: offer.first_column):
            if first_column != covered or prod(size for size, _ in axes) != rows:
                return None
            if any(size != 1 and stride % width != 0 for size, stride in axes):
                return None
            pieces.append(Piece(partials, partials.shape[1], summed=True))
            covered += partials.shape[1]
        if covered != width:
            return None
        return self.defer(matrix.new_empty(width, dtype=dtype), pieces)

    # Terms

    def made_by(self, result: TracedTensor, *recipe: Any) -> TracedTensor:
        """The last step made `result` and nothing else."""
        result.storage.optional = 0
        self._recipes[result.storage] = Recipe(*recipe)
        return result

    def terms(self, tensor: TracedTensor) -> tuple[TracedTensor, TracedTensor | None]:
        storage = tensor.storage
        if (recipe := self._recipe(tensor, torch.add)) is not None:
            return recipe.left.reshape(tensor.shape), recipe.right.reshape(tensor.shape)
        if storage in self._deferred and _is_all(tensor):
            (source, _, summed), *others = self._deferred[storage][1]
            if not (others or summed or source is None) and _fits(source.dtype, tensor.dtype):
                self._due.pop(storage, None)
                return source.reshape(tensor.shape), None
        return tensor, None

    def normalised(self, result: TracedTensor, norm: Norm) -> None:
        """The last launch made `result` thus."""
        if result.storage in self._rounded and norm.total.dtype == result.dtype:
            self._norms[result.storage] = norm

    def norm_of(self, tensor: TracedTensor) -> Norm | None:
        """Unless some step has read `tensor`, so that it has to be written anyway."""
        norm = self._norms.get(tensor.storage)
        if norm is None or not tensor.storage.is_dropped:
            return None
        return norm if _is_all(tensor) and tensor.shape == norm.total.shape else None

    def add_in_matmul(self, total: TracedTensor, part: TracedTensor, alive: Iterable[Any]) -> bool:
        """Add `part` to `total` in place, if it is a matmul's and nothing `alive` would see it."""
        recipe, storage = self._recipe(part, torch.mm), total.storage
        if recipe is None or total.dtype != part.dtype or not _is_all(total):
            return False
        others = (each.storage for each in (*alive, *recipe[1:]) if each is not None)
        if storage.argument is not None or storage in others:
            return False
        matrix = total.reshape(part.storage.shape)
        matrix.written_by(torch.Tensor.addmm_, matrix, recipe.left, recipe.right)
        return True

    def _recipe(self, tensor: TracedTensor, function: Any) -> Recipe | None:
        recipe = self._recipes.get(tensor.storage)
        is_unused = recipe is not None and recipe.function is function and not tensor.storage.uses
        return recipe if is_unused and _is_all(tensor) else None


def shortcuts_of(tensor: TracedTensor) -> Shortcuts:
    return cast(Shortcuts, tensor.trace.shortcuts)


def _is_all(tensor: TracedTensor) -> bool:
    """Whether it is every element of its storage, in their order in memory."""
    whole = tensor.offset == 0 and tensor.numel() == prod(tensor.storage.shape)
    return whole and tensor.is_contiguous()


def _fits(narrow: torch.dtype, wide: torch.dtype) -> bool:
    return torch.promote_types(narrow, wide) == wide


# For launchers. Outside a trace these do nothing.


def offer_rounded(result: Any) -> Any:
    """Under autocast, a buffer for `result` as a matmul would take it.

    One launch fills both, and gets None for either if nothing reads it. `result` is new, and
    contiguous.
    """
    return shortcuts_of(result).offer_rounded(result) if type(result) is TracedTensor else None


def offer_column_sums(gradient: Any, axes: int, rows: int) -> Any:
    """A float32 buffer whose `rows` are to add up to `gradient`'s sum over its first `axes`.

    One launch fills it, and gets None in its place unless some bias needs that sum.
    """
    if type(gradient) is not TracedTensor:
        return None
    return shortcuts_of(gradient).offer_column_sums(gradient, axes, rows)


def defer_column_sums(target: Any, partials: Any) -> bool:
    """Whether the plan takes on `target = partials.sum(0)`, to share a launch with other sums."""
    if type(target) is not TracedTensor or not target.is_whole():
        return False
    shortcuts_of(target).defer(target, [Piece(partials, target.numel(), summed=True)])
    return True


def normalised(result: Any, *norm: Any) -> None:
    """The last launch made `result` from these fields of a `Norm`."""
    if type(result) is TracedTensor:
        shortcuts_of(result).normalised(result, Norm(*norm))


def norm_of(tensor: Any) -> Norm | None:
    """Under autocast, the norm to repeat in place of reading `tensor`, of which only a
    half-precision copy is then written."""
    return shortcuts_of(tensor).norm_of(tensor) if type(tensor) is TracedTensor else None


def terms(tensor: Any) -> tuple[Any, Any]:
    """Two tensors of its shape, in any dtypes, whose sum is `tensor`. The second may be None."""
    return shortcuts_of(tensor).terms(tensor) if type(tensor) is TracedTensor else (tensor, None)


def is_private(tensor: Any) -> bool:
    """Whether a plan made it, so that no caller holds it."""
    return type(tensor) is TracedTensor and tensor.storage.argument is None
