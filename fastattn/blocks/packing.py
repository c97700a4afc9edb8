"""A padded batch's real tokens, end to end: finding them, gathering them and putting them back.

Without a budget the host learns how many there are, and they fill the packed rows exactly. With
one, the number of rows follows from shapes alone, and those left over are *spare*. Spare rows form
sequences of their own after the real ones, so a layer treats them like any others, and no real
token attends to them. `pack` gives them finite values and `unpack` discards them. So their
gradients are exactly zero, and they add nothing to any sum over rows.

Code that writes a filler over skipped positions passes its result through `watched`, which is how
`compare` learns of them.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastattn import internals
from fastattn.backend import active_transform, note
from fastattn.blocks.batch import Sequences
from fastattn.blocks.masks import differs_from_causal, why_unreadable
from fastattn.checks.arguments import FLOATS, check_shape
from fastattn.checks.attention import check_count
from fastattn.checks.layers import check_positive
from fastattn.checks.values import require
from fastattn.reference.tracing import is_static


class Packing(NamedTuple):
    """Where the real tokens of one batch are."""

    mask: Tensor | None  # the padding mask that this describes
    shape: tuple[int, int]  # (batch, length)
    batch_first: bool
    rows: Tensor | None  # (tokens,): places in the flattened batch, or None without padding
    offsets: Tensor  # (sequences + 1,): where each starts among the tokens, the spare ones last
    longest: int
    trailing: bool = True  # every token is known to keep its position: see `keeps_positions`
    unbroken: bool = True  # likewise for a sequence's distances: see `keeps_distances`
    # The attention masks that shared its host sync, each with whether it is all False or all zero.
    empty_masks: tuple[tuple[Tensor, bool], ...] = ()
    spare: Tensor | None = None  # (tokens,), with a budget: True for a row that is no real token
    # Likewise the masks that came with the causal hint, each with whether it is just that.
    causal_masks: tuple[tuple[Tensor, bool], ...] = ()

    def is_empty(self, mask: Tensor) -> bool | None:
        """Whether an attention mask changes no score, or None if it wasn't read."""
        return next((empty for read, empty in self.empty_masks if read is mask), None)

    def is_causal(self, mask: Tensor) -> bool | None:
        """Whether a hinted mask is just the causal one, or None if it wasn't read."""
        return next((causal for read, causal in self.causal_masks if read is mask), None)


class Padded(NamedTuple):
    """Why a batch isn't packed."""

    reason: str
    zeroes_padding: bool = True  # its padded outputs are zeroed all the same


HostLengths = Sequence[int] | Tensor
# A model hands its stacks what it has found out, so that no mask is read twice.
Lengths = HostLengths | Packing | Padded | None

SEEN_BY_DECODER = Padded("the memory's padding mask may not be the source's", zeroes_padding=False)

Watcher = Callable[[Tensor, Tensor], Tensor]
_watchers: list[Watcher] = []


@contextmanager
def watching_skips(watcher: Watcher) -> Iterator[None]:
    """In the block, an output with skipped positions becomes `watcher(output, skipped)`."""
    _watchers.append(watcher)
    try:
        yield
    finally:
        _watchers.remove(watcher)


def watched(output: Tensor, padding: Tensor, batch_first: bool) -> Tensor:
    """Every output passes through here that holds a filler at the positions of a padding mask."""
    for watcher in _watchers:
        output = watcher(output, is_padding(padding if batch_first else padding.t()))
    return output


def check_budget(token_budget: int | None) -> None:
    if token_budget is not None:
        check_positive(token_budget=token_budget)


def check_lengths(name: str, lengths: Lengths, mask_name: str, mask: Tensor | None) -> None:
    """`lengths` fit `mask`'s shape. Traced code has no use for them, and doesn't look."""
    if torch.compiler.is_compiling() or lengths is None or isinstance(lengths, (Packing, Padded)):
        return
    if active_transform():
        return
    if not isinstance(mask, Tensor) or mask.is_nested or mask.dim() != 2:
        raise ValueError(f"{name} describes {mask_name}: pass that too, shaped (batch, length)")
    if isinstance(lengths, Tensor) and not lengths.is_cpu:
        if lengths.device != mask.device:
            raise ValueError(f"{name} must be on the host, got {lengths.device}")
        check_shape(name, lengths, mask.shape[:1], "(batch,)")
        return
    counts = _as_list(lengths)
    if not isinstance(counts, Sequence):
        raise TypeError(f"{name} must be a list or a 1-D tensor, got {type(counts).__name__}")
    batch, length = mask.shape
    if len(counts) != batch:
        raise ValueError(f"{name} must have the batch's {batch} entries, got {len(counts)}")
    for count in counts:
        if type(count) is not int or count < 0:
            check_count(f"each of {name}", count)
        if count > length:
            raise ValueError(f"each of {name} must be at most the length, {length}, got {count}")


def find_packing(
    mask: Tensor,
    lengths: Lengths,
    batch_first: bool,
    memory_padding: Tensor | None = None,
    dense: Sequence[Tensor] = (),
    budget: int | None = None,
    hinted: Sequence[Tensor] = (),
) -> Packing | Padded:
    """The packing of a (batch, length) padding mask: one host sync, or none with `lengths`.

    `memory_padding` is the mask under which a decoder reads this batch's output, and has to be the
    same. `dense` and `hinted` are attention masks, without the causal hint and with it. They are
    read along with `mask` if that is read.

    With a `budget` of real tokens nothing is read, so the call can be compiled or captured. What
    the host would have checked is then asserted on the device.
    """
    if isinstance(lengths, Padded):
        return lengths
    if isinstance(lengths, Packing):
        if lengths.mask is mask and lengths.batch_first == batch_first:
            return lengths
        lengths = None  # a hook has replaced the mask
    if isinstance(lengths, Tensor) and not lengths.is_cpu:
        note("lengths", "reference", "the mask is read: DDP and FSDP leave only a list on the host")
        lengths = None
    memory_padding = None if memory_padding is mask else memory_padding
    if reason := _why_unusable(mask, budget):
        return Padded(reason, zeroes_padding=memory_padding is None)
    if memory_padding is not None and (
        _why_unusable(memory_padding, budget)
        or memory_padding.shape != mask.shape
        or memory_padding.device != mask.device
    ):
        return SEEN_BY_DECODER

    if budget is not None:
        return _budgeted(mask, lengths, batch_first, memory_padding, budget)
    if lengths is not None:
        counts = _as_list(lengths)
        sizes = torch.tensor(counts, device="cpu").to(mask.device, non_blocking=True)
        real = torch.arange(mask.shape[1], device=mask.device) < sizes[:, None]
        for given in (mask,) if memory_padding is None else (mask, memory_padding):
            require(~_differs(given, real), "the padding must be all that follows the lengths")
        return _packing(mask, real, sizes, counts, batch_first)

    real = ~is_padding(mask)
    sizes, restarts = real.sum(1), (real[:, 1:] > real[:, :-1]).sum(1)
    differences = _differs(mask, real), _differs(memory_padding, real)
    facts = sizes, restarts, restarts + real[:, 0], *differences
    dense = [m for m in dense if not why_unreadable(m) and m.device == mask.device]
    hinted = [m for m in hinted if not why_unreadable(m) and m.device == mask.device]
    hinted = [m for m in hinted if m.dim() > 1]  # the stack names any other as bad input
    flags = (
        flag.expand_as(sizes)
        for flag in (*map(torch.any, dense), *map(differs_from_causal, hinted))
    )
    counts, late_runs, runs, biased, unlike, *differ = torch.stack((*facts, *flags)).tolist()
    if any(unlike):
        return SEEN_BY_DECODER
    if any(biased):
        return Padded("the padding mask holds numbers other than 0 and -inf")
    read = tuple((m, not row[0]) for m, row in zip((*dense, *hinted), differ, strict=True))
    found = not any(late_runs), max(runs) <= 1, read[: len(dense)], None, read[len(dense) :]
    return _packing(mask, real, sizes, counts, batch_first, *found)


def why_unpackable(mask: Tensor, budget: int | None) -> str | None:
    """Why a padding mask can't be packed by, whatever it holds."""
    if budget is None:
        return why_unreadable(mask)
    if transform := active_transform():
        return f"a call under {transform} can't check token_budget"
    if mask.layout is not torch.strided or mask.is_nested:
        return "the mask is not an ordinary tensor"
    if not (mask.dtype == torch.bool or mask.dtype in FLOATS):
        return "the mask is neither bool nor floating-point"
    return "the mask requires a gradient" if mask.requires_grad else None


def keeps_positions(packing: Packing) -> bool:
    """Whether all padding follows the real tokens. With a budget that is asserted instead."""
    if packing.spare is None or packing.mask is None:
        return packing.trailing
    padding = is_padding(packing.mask)
    require(
        padding[:, :-1] <= padding[:, 1:],
        "with token_budget, an attention that goes by positions needs all padding on the right",
    )
    return True


def keeps_distances(packing: Packing) -> bool:
    """Whether no padding lies between real tokens. With a budget that is asserted instead."""
    if packing.spare is None or packing.mask is None:
        return packing.unbroken
    real = ~is_padding(packing.mask)
    require(
        (real[:, 1:] > real[:, :-1]).sum(1) + real[:, 0] <= 1,
        "with token_budget, an attention that goes by distances needs no padding between tokens",
    )
    return True


def unread_masks(dense: Sequence[Tensor], *found: Lengths) -> list[Tensor]:
    """The attention masks that were read with none of the packings among `found`."""
    packings = [packing for packing in found if isinstance(packing, Packing)]
    return [mask for mask in dense if all(packing.is_empty(mask) is None for packing in packings)]


def whole(batch: int, length: int, batch_first: bool, device: torch.device) -> Packing:
    """The packing of a batch that has no padding."""
    offsets = torch.arange(batch + 1, dtype=torch.int32, device=device) * length
    return Packing(None, (batch, length), batch_first, None, offsets, length)


def between(queries: Packing, keys: Packing, causal: bool) -> Sequences:
    offsets = queries.offsets, keys.offsets
    if queries is not keys and (queries.spare is not None or keys.spare is not None):
        # The sides differ in how many spare sequences they have, so one gets empty ones.
        counts = queries.offsets.shape[0], keys.offsets.shape[0]
        count = (max if is_static(*counts) else torch.sym_max)(*counts)
        offsets = _extended(queries.offsets, count), _extended(keys.offsets, count)
    return Sequences(*offsets, queries.longest, keys.longest, causal)


def is_padding(mask: Tensor) -> Tensor:
    return mask if mask.dtype == torch.bool else mask == -torch.inf


def pack(padded: Tensor, packing: Packing, fill: float | None = None) -> Tensor:
    """(batch, length, ...), or length first, as (tokens, ...).

    Spare rows hold `fill`: labels that go to a loss need its `ignore_index`. By default they repeat
    the first token, since padding may hold NaN, and a norm without an eps makes NaN of zeros.
    """
    if packing.rows is None:
        return (padded if packing.batch_first else padded.transpose(0, 1)).flatten(0, 1)
    packed = padded.flatten(0, 1).index_select(0, packing.rows)
    if packing.spare is None or packing.mask is None:
        return packed
    if torch.compiler.is_compiling() and packed.is_floating_point():
        # Inductor drops assertions on ROCm, and if told to. Tokens mustn't be lost silently then.
        fits = (~is_padding(packing.mask)).sum() <= packed.shape[0]
        packed = torch.where(fits, packed, torch.nan)
    return _overwritten(packed, packing.spare, packed[0].detach() if fill is None else fill)


def unpack(packed: Tensor, packing: Packing, fill: Tensor | None = None) -> Tensor:
    """The way back, with `fill` or else zeros for each padded token.

    The result is no view: FSDP hangs a hook on it, which a change in place would take off a view.
    """
    batch, length = packing.shape
    if packing.rows is None:
        padded = packed.unflatten(0, (batch, length))
        padded = padded if packing.batch_first else padded.transpose(0, 1)
        return padded.clone(memory_format=torch.contiguous_format)
    shape = batch * length, *packed.shape[1:]
    fill = packed.new_zeros(()) if fill is None else fill.to(packed.dtype)
    if packing.spare is not None:
        packed = _overwritten(packed, packing.spare, fill)
    filled = fill.expand(shape)
    if torch.compiler.is_compiling():  # Inductor would write every row to the one that `fill` has
        filled = filled.contiguous()
    padded = filled.index_copy(0, packing.rows, packed)
    leading = (batch, length) if packing.batch_first else (length, batch)
    padded = internals.unsafe_view(padded, leading + shape[1:])  # safe: nobody else holds it
    return padded if packing.mask is None else watched(padded, packing.mask, packing.batch_first)


def _packing(
    mask: Tensor, real: Tensor, sizes: Tensor, counts: list[int], batch_first: bool, *found: Any
) -> Packing | Padded:
    (batch, length), tokens = mask.shape, sum(counts)
    if tokens == 0:
        return Padded("every position is padding")
    rows = None
    if tokens < batch * length:
        rows = torch.nonzero_static(real.flatten(), size=tokens)[:, 0]
        rows = rows if batch_first else rows % length * batch + rows // length
    offsets = F.pad(sizes.cumsum(0, dtype=torch.int32), (1, 0))
    return Packing(mask, (batch, length), batch_first, rows, offsets, max(counts), *found)


def _budgeted(
    mask: Tensor,
    lengths: HostLengths | None,
    batch_first: bool,
    memory_padding: Tensor | None,
    budget: int,
) -> Packing:
    """`lengths` only bring the error forward: a captured graph would keep the first batch's."""
    check_budget(budget)
    advice = "raise it, or make the batch smaller"
    if lengths is not None and not torch.compiler.is_compiling():
        if (tokens := sum(_as_list(lengths))) > budget:
            raise ValueError(
                f"a batch has {tokens} real tokens, over token_budget={budget}: {advice}"
            )
    padding = is_padding(mask)
    real = ~padding
    if mask.dtype != torch.bool:
        require(~_differs(mask, real), "with token_budget, a padding mask holds only 0 and -inf")
    if memory_padding is not None:
        require(
            ~_differs(memory_padding, real),
            "with token_budget, the memory's padding is the source's",
        )

    batch, length = mask.shape
    count = (min if is_static(budget, batch, length) else torch.sym_min)(budget, batch * length)
    sizes = real.sum(1, dtype=torch.int32)
    spare_sizes = sizes.new_full(((count + length - 1) // length,), length)
    offsets = F.pad(torch.cat((sizes, spare_sizes)).cumsum(0, dtype=torch.int32), (1, 0))
    # Against `count`, which fits in the offsets' 32 bits where the budget may not.
    require(offsets[batch] <= count, f"a batch has more real tokens than token_budget: {advice}")
    # The real tokens in order, and then padded places for the spare rows, so that none repeats.
    spare, rows = (part[:count] for part in padding.flatten().byte().sort(stable=True))
    rows = rows if batch_first else rows % length * batch + rows // length
    return Packing(
        mask, (batch, length), batch_first, rows, offsets.clamp(max=count), length,
        trailing=False, unbroken=False, spare=spare.bool(),
    )  # fmt: skip


def _extended(offsets: Tensor, count: int) -> Tensor:
    return offsets[torch.arange(count, device=offsets.device).clamp(max=offsets.shape[0] - 1)]


def _overwritten(packed: Tensor, spare: Tensor, fill: Tensor | float) -> Tensor:
    return torch.where(spare.view(-1, *(1,) * (packed.dim() - 1)), fill, packed)


def _differs(mask: Tensor | None, real: Tensor) -> Tensor:
    """(batch,): whether `mask` does anything but hide exactly what isn't `real`."""
    if mask is None:
        return real.new_zeros(len(real))
    expected = ~real if mask.dtype == torch.bool else real.to(mask.dtype).log()  # 0 and -inf
    return (mask != expected).any(1)


def _why_unusable(mask: Tensor, budget: int | None) -> str | None:
    if reason := why_unpackable(mask, budget):
        return reason
    return None if mask.dim() == 2 and mask.numel() > 0 else "there is no batch, or it is empty"


def _as_list(lengths: HostLengths) -> list[int]:
    return lengths.tolist() if isinstance(lengths, Tensor) else lengths  # type: ignore[return-value]
