"""Which positions an unpadded stack computes: all that its model, or usual code round it, reads.

An encoder computes what its mask keeps, any other token but the pad token (ColBERT's queries), any
position with a label, and the first (poolers). Those that the mask hides are queries, but no keys.

A decoder computes what its mask keeps. Given labels, it skips the pad tokens that end a row, from
the second position after the last label.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastattn.checks.values import require
from fastattn.fusion.batch import Sequences
from fastattn.fusion.packing import Packing, Padded, between, find_packing, keeps_distances, whole
from fastattn.integrations.transformers.blind import blind_rows

COUNTED = "a label other than -100 lies on a position that the decoder's mask calls padding"
PREDICTS = "a decoder's position that the attention mask calls padding predicts a real token"
BLIND = "a row's attention mask hides every key, so that its queries average the padding"
SPANS = "the position bias spans padding that lies between real tokens"
PRECEDES = "the position bias spans a position that is masked, yet read, before a real token"
ALL_READ = "every masked position is read: it is the first, has a label, or isn't pad_token_id"
OVER_BUDGET = (
    "a batch has more real tokens than token_budget, counting masked ones that have a label or "
    "aren't pad_token_id: raise it, or make the batch smaller"
)


class Positions(NamedTuple):
    """What is known of a batch. Each tensor is (batch, length), and bool."""

    like: Tensor  # the tokens or their vectors, for the shape and the device
    padding: Tensor | None  # by the attention mask
    worded: Tensor | None = None  # the token isn't the pad token
    counted: Tensor | None = None  # its label isn't -100


class Rules(NamedTuple):
    """Of a stack."""

    budget: int | None
    averages: bool  # see `blind`
    has_bias: bool  # which goes by the distances between packed tokens
    is_memory: bool  # a decoder reads the output, and no pooler does


class Tokens(NamedTuple):
    packing: Packing
    sequences: Sequences  # for self-attention
    all_keys: bool = True


def of_encoder(positions: Positions, rules: Rules) -> Tokens | Padded:
    like, padding, worded, counted = positions
    if padding is None:
        return _all_keys(_whole(like), causal=False)
    skipped = padding
    for read in (worded, counted):
        skipped = skipped if read is None else skipped & ~read
    spared = skipped if rules.is_memory else F.pad(skipped[:, 1:], (1, 0))
    hidden = padding & ~spared

    obstacles = {}
    if rules.averages and rules.budget is None:
        obstacles[BLIND] = blind_rows(padding, causal=False)
    elif rules.averages and counted is not None:  # without labels, such a row only fills a batch
        obstacles[BLIND] = blind_rows(padding, causal=False) & counted.any(1)
    if rules.has_bias:
        obstacles[PRECEDES] = hidden & _until_last(~padding)
    packing = _find(skipped, spared, rules.budget, obstacles, hidden)
    if isinstance(packing, Padded):
        return packing
    if rules.has_bias and not keeps_distances(packing):
        return Padded(SPANS)
    if packing.is_void(hidden) or spared is padding:
        return _all_keys(packing, causal=False)
    return Padded(ALL_READ) if packing.rows is None else _with_hidden(packing, hidden)


def of_decoder(positions: Positions, rules: Rules) -> Tokens | Padded:
    like, padding, worded, counted = positions
    obstacles = {}
    if padding is not None and counted is not None:
        obstacles[COUNTED] = counted & padding
    elif padding is not None:  # as when T5's start token, which is its pad token, is masked
        obstacles[PREDICTS] = padding[:, :-1] & ~padding[:, 1:]

    skipped = spared = padding
    if counted is not None and worded is not None:
        # A label is the next position's input, even one that equals the pad token, as in Whisper.
        follows = F.pad(_until_last(counted)[:, :-1], (1, 0), value=True)
        skipped = ~_until_last(counted | (worded & ~follows))
        spared = skipped & ~follows
        if padding is not None:
            skipped, spared = skipped | padding, spared | padding
    if skipped is None or spared is None:
        return _all_keys(_whole(like), causal=True)
    packing = _find(skipped, spared, rules.budget, obstacles)
    if isinstance(packing, Padded):
        return packing
    if rules.has_bias and not keeps_distances(packing):
        return Padded(SPANS)
    return _all_keys(packing, causal=True)


def of_memory(memory: Positions, readers: Positions, rules: Rules) -> Packing | Padded:
    """The keys of cross-attention."""
    if memory.padding is None:
        return _whole(memory.like)
    obstacles = {}
    if rules.averages:
        obstacles[BLIND] = blind_rows(memory.padding, causal=False)
        if rules.budget is not None and readers.counted is not None:
            obstacles[BLIND] = obstacles[BLIND] & readers.counted.any(1)
        elif rules.budget is not None and readers.padding is not None:
            obstacles[BLIND] = obstacles[BLIND] & ~readers.padding.all(1)
    return _find(memory.padding, memory.padding, rules.budget, obstacles)


def _find(
    skipped: Tensor, spared: Tensor, budget: int | None, obstacles: dict[str, Tensor],
    *asked: Tensor,
) -> Packing | Padded:  # fmt: skip
    """The packing of all but `spared`, unless an obstacle holds a True. The one host sync also
    learns whether each of `asked` does.

    `skipped` has at most one more position in a row, which is computed beside the budget.
    """
    if budget is None:
        packing = find_packing(spared, None, True, dense=[*obstacles.values(), *asked])
        for reason, found in obstacles.items():
            if isinstance(packing, Packing) and not packing.is_void(found):
                return Padded(reason)
        return packing
    for reason, found in obstacles.items():
        require(~found, f"with token_budget, {reason}")
    require((~skipped).sum() <= budget, OVER_BUDGET)
    rows = budget if spared is skipped else budget + spared.shape[0]
    return find_packing(spared, None, True, budget=rows)


def _with_hidden(packing: Packing, hidden: Tensor) -> Tokens:
    """A row's `hidden` tokens go after its others, and are queries of that sequence. As keys they
    form a sequence of their own, which has no queries."""
    rows, offsets, (batch, length) = packing.rows, packing.offsets, packing.shape
    assert rows is not None
    rank = rows // length * 2 + hidden.flatten()[rows]
    if packing.spare is not None:
        rank = rank.masked_fill(packing.spare, 2 * batch)
    counts = F.pad(hidden.sum(1, dtype=offsets.dtype), (1, offsets.shape[0] - 1 - batch))
    queries = torch.stack((offsets, offsets), 1).flatten()[1:].clone()
    keys = torch.stack((offsets - counts, offsets), 1).flatten()[1:].clamp(min=0)
    sequences = Sequences(queries, keys, packing.longest, packing.longest, False)
    return Tokens(packing._replace(rows=rows[rank.argsort(stable=True)]), sequences, False)


def _all_keys(packing: Packing, causal: bool) -> Tokens:
    return Tokens(packing, between(packing, packing, causal))


def _whole(like: Tensor) -> Packing:
    return whole(like.shape[0], like.shape[1], True, like.device)


def _until_last(flags: Tensor) -> Tensor:
    """Each row's positions up to its last True, and that one."""
    return flags.flip(1).cumsum(1).flip(1) > 0
