"""Which positions an unpadded stack computes: all that its model, or usual code round it, reads.

An encoder computes what its mask keeps, any other token but the pad token (ColBERT's queries), any
position with a label, and the first (poolers). Those that the mask hides are queries, but no keys.

A decoder computes what its mask keeps. Given labels, it skips the pad tokens that end a row, from
the second position after the last label. With no encoder beside it, it also computes the last of a
row's left padding, which predicts the first token.

With `inputs_embeds`, or with no `pad_token_id`, no token is looked at. A token budget counts all
that is computed, except one position in each row: an encoder's first, or one beside a decoder's
tokens.

A stack runs padded for a batch like these, and under a token budget the call is an error:

- A decoder's masked position has a label other than -100 or, without labels, precedes a real token.
  Left padding in a decoder-only model under "sdpa" is no obstacle.
- A position bias or a window would span a masked position before a real token. As an encoder
  computes its first position, that rules out left padding in T5's, and in ModernBERT in rows longer
  than its window.
- A row is all padding, in T5 or under "eager". Under a budget that is an error only if the row has
  labels, or if a decoder without labels has tokens in it.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastattn.blocks.batch import Sequences
from fastattn.blocks.packing import Packing, Padded, between, find_packing, keeps_distances, whole
from fastattn.checks.values import require
from fastattn.integrations.transformers.fully_masked import has_fully_masked

COUNTED = "a label other than -100 lies on a position that the decoder's mask calls padding"
PREDICTS = "a decoder's position that the attention mask calls padding predicts a real token"
FULLY_MASKED = "a row's attention mask hides every key, so that its queries average the padding"
POOLED = "the model pools by pad_token_id, and a masked position has another token"
SPANS = "a position bias or a window spans padding that lies between real tokens"
PRECEDES = (
    "a position bias or a window spans a position that is masked, yet read, before a real token"
)
ALL_READ = "every masked position is read: it is the first, has a label, or isn't pad_token_id"
OVER_BUDGET = (
    "a batch has more real tokens than token_budget, counting masked ones that have a label or "
    "aren't pad_token_id: raise it, or make the batch smaller"
)


class Positions(NamedTuple):
    """What is known of a batch. Each tensor is (batch, length), and bool."""

    like: Tensor  # the tokens or their vectors, for the shape and the device
    padding: Tensor | None  # by the attention mask
    blank: Tensor | None = None  # the token is the pad token
    ignored: Tensor | None = None  # its label is -100


class Rules(NamedTuple):
    """Of a stack."""

    budget: int | None
    averages: bool  # see `fully_masked`
    has_bias: bool  # which goes by the distances between packed tokens
    has_window: bool  # likewise
    is_memory: bool  # a decoder reads the output, and no pooler does
    reads_last: bool  # a pooler reads the last position
    is_alone: bool  # it has no cross-attention
    reads_tokens: bool  # a pooler reads the last token that isn't the pad token, masked or not


class Tokens(NamedTuple):
    packing: Packing
    sequences: Sequences  # for self-attention
    all_keys: bool = True


def of_encoder(positions: Positions, rules: Rules) -> Tokens | Padded:
    like, padding, blank, ignored = positions
    if padding is None:
        return _all_keys(_whole(like), causal=False)
    unread = padding
    for flags in (blank, ignored):
        unread = unread if flags is None else unread & flags
    skipped = unread if rules.is_memory else F.pad(unread[:, 1:], (1, 0))
    skipped = F.pad(skipped[:, :-1], (0, 1)) if rules.reads_last else skipped
    hidden = padding ^ skipped

    obstacles = {}
    if rules.averages and rules.budget is None:
        obstacles[FULLY_MASKED] = has_fully_masked(padding, causal=False)
    elif rules.averages and ignored is not None:  # without labels, such a row only fills a batch
        obstacles[FULLY_MASKED] = has_fully_masked(padding, causal=False) & ~ignored.all(1)
    if rules.has_bias or rules.has_window:
        obstacles[PRECEDES] = hidden[:, :-1] > padding[:, 1:]
    packing = _find(skipped, unread, rules.budget, obstacles, hidden, extra=1 + rules.reads_last)
    if isinstance(packing, Padded):
        return packing
    if (rules.has_bias or rules.has_window) and not keeps_distances(packing):
        return Padded(SPANS)
    if packing.is_empty(hidden) or skipped is padding:
        return _all_keys(packing, causal=False)
    return Padded(ALL_READ) if packing.rows is None else _with_hidden(packing, hidden)


def of_decoder(positions: Positions, rules: Rules) -> Tokens | Padded:
    like, padding, blank, ignored = positions
    obstacles, masked, keyless = {}, padding, None
    if padding is not None and rules.is_alone and not rules.averages and not rules.has_bias:
        keyless = F.pad(padding.cummin(1).values[:, :-1] > padding[:, 1:], (0, 1))
        padding = padding ^ keyless
    if padding is not None and ignored is not None:
        obstacles[COUNTED] = padding > ignored
    if padding is not None and (ignored is None or rules.is_alone):
        # As when T5's start token, which is its pad token, is masked.
        obstacles[PREDICTS] = padding[:, :-1] > masked[:, 1:]  # type: ignore[index]
    if masked is not None and rules.reads_tokens:
        obstacles[POOLED] = masked if blank is None else masked > blank

    skipped, free = padding, masked
    if ignored is not None and blank is not None and not rules.is_alone:
        # A label is the next position's input, even one that equals the pad token, as in Whisper.
        unread = blank & ignored & F.pad(ignored[:, :-1], (1, 0))
        skipped, free = unread.flip(1).cummin(1).values.flip(1), ignored
        skipped = skipped if padding is None else skipped | padding
    if skipped is None or free is None:
        return _all_keys(_whole(like), causal=True)
    asked = [] if keyless is None else [keyless]
    packing = _find(skipped, free, rules.budget, obstacles, *asked, extra=1 + len(asked))
    if isinstance(packing, Padded):
        return packing
    if (rules.has_bias or rules.has_window) and not keeps_distances(packing):
        return Padded(SPANS)
    if keyless is None or packing.is_empty(keyless):
        return _all_keys(packing, causal=True)
    return _with_fully_masked(packing, keyless)


def of_memory(memory: Positions, readers: Positions, rules: Rules) -> Packing | Padded:
    """The keys of cross-attention."""
    if memory.padding is None:
        return _whole(memory.like)
    obstacles = {}
    if rules.averages:
        obstacles[FULLY_MASKED] = has_fully_masked(memory.padding, causal=False)
        unread = readers.padding if readers.ignored is None else readers.ignored
        if rules.budget is not None and unread is not None:
            obstacles[FULLY_MASKED] = obstacles[FULLY_MASKED] & ~unread.all(1)
    return _find(memory.padding, memory.padding, rules.budget, obstacles)


def _find(
    skipped: Tensor, free: Tensor, budget: int | None, obstacles: dict[str, Tensor], *asked: Tensor,
    extra: int = 1,
) -> Packing | Padded:  # fmt: skip
    """The packing of all but `skipped`, unless an obstacle holds a True. The one host sync also
    learns whether each of `asked` does.

    A budget is for what isn't `free`. Where that isn't `skipped`, each row gets `extra` more.
    """
    if budget is None:
        packing = find_packing(skipped, None, True, dense=[*obstacles.values(), *asked])
        for reason, found in obstacles.items():
            if isinstance(packing, Packing) and not packing.is_empty(found):
                return Padded(reason)
        return packing
    for reason, found in obstacles.items():
        require(~found, f"with token_budget, {reason}")
    require((~free).sum() <= budget, OVER_BUDGET)
    rows = budget if free is skipped else min(budget, 2**62) + extra * skipped.shape[0]
    return find_packing(skipped, None, True, budget=rows)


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


def _with_fully_masked(packing: Packing, keyless: Tensor) -> Tokens:
    """A row's `keyless` token comes first. As a query it is a sequence with no keys, and as a key
    one with no queries."""
    starts, end = packing.offsets[:-1], packing.offsets[-1:]
    after = starts + F.pad(keyless.sum(1, dtype=starts.dtype), (0, len(starts) - len(keyless)))
    queries, keys = (
        torch.cat((torch.stack((starts, middle, after), 1).flatten(), end))
        for middle in (after, starts)
    )
    return Tokens(packing, Sequences(queries, keys, packing.longest, packing.longest, True), False)


def _all_keys(packing: Packing, causal: bool) -> Tokens:
    return Tokens(packing, between(packing, packing, causal))


def _whole(like: Tensor) -> Packing:
    return whole(like.shape[0], like.shape[1], True, like.device)
