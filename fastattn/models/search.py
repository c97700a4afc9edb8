"""Choosing tokens: the likeliest, a sample, or beam search.

A search's `step` has fixed shapes, updates its state in place and needs no host sync, so a CUDA
graph can replay it. Steps after `done` change no result. The buffers hold `capacity` tokens and
`grow` between steps, so cost follows the steps taken, and not `max_length`.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from fastattn.checks.arguments import check_number
from fastattn.checks.layers import check_positive
from fastattn.models.config import Seq2SeqConfig


class Generation(NamedTuple):
    """What `generate` returns."""

    tokens: Tensor  # (batch, length): up to and with eos_id, and then pad_id
    scores: Tensor  # (batch,): the log-probability, over the length penalty in beam search
    alignments: Tensor | None  # (batch, length, source), zero over either side's padding


class Decoding(Protocol):
    """A model between two target tokens. Beam `j` of sentence `i` is row `i * beams + j`."""

    def step(self, tokens: Tensor, need_weights: bool) -> tuple[Tensor, Tensor | None]:
        """From each row's last token, its (rows, vocabulary) logits and (rows, source) weights."""

    def reorder(self, parents: Tensor) -> None:
        """Make beam `j` of sentence `i` continue that sentence's beam `parents[i, j]`."""

    def grow(self, capacity: int) -> None:
        """Make room for `capacity` tokens in all."""


@dataclass(frozen=True)
class Sampler:
    """Divides by the temperature, keeps the top k, keeps the top p of those, and draws."""

    temperature: float
    top_k: int | None
    top_p: float | None
    generator: torch.Generator | None

    def __post_init__(self) -> None:
        check_number("temperature", self.temperature)
        if not 0 <= self.temperature < math.inf:
            raise ValueError(f"temperature must be 0 or more, and finite, got {self.temperature}")
        if self.top_k is not None:
            check_positive(top_k=self.top_k)
        if self.top_p is not None:
            check_number("top_p", self.top_p)
            if not 0 < self.top_p <= 1:
                raise ValueError(f"top_p must be above 0 and at most 1, got {self.top_p}")
        if not isinstance(self.generator, (torch.Generator, type(None))):
            raise TypeError(
                f"generator must be a torch.Generator, got {type(self.generator).__name__}"
            )

    def __call__(self, log_probs: Tensor) -> Tensor:
        limits = torch.finfo(log_probs.dtype)
        if self.temperature < limits.tiny:
            return log_probs.argmax(1)
        tokens, vocabulary = None, log_probs.shape[1]
        if self.top_k is not None or self.top_p is not None:
            log_probs, tokens = log_probs.topk(min(self.top_k or vocabulary, vocabulary))
        below_best = log_probs - log_probs.amax(1, keepdim=True)
        odds = (below_best / min(self.temperature, 1 / limits.tiny)).softmax(1)
        if self.top_p is not None and self.top_p < 1:
            odds = odds.masked_fill(odds.cumsum(1) - odds > self.top_p, 0.0)
        # Gumbel-max sampling, which needs no host sync.
        noise = torch.empty_like(odds).exponential_(generator=self.generator)
        drawn = (odds / noise.clamp_(min=limits.tiny)).argmax(1)
        return drawn if tokens is None else tokens.gather(1, drawn[:, None])[:, 0]


class Search:
    """The state that both searches have. `best` holds each sentence's result so far.

    An entry of a path is `beam * vocabulary + token`: the token, and the beam that proposed it,
    which indexes that step's attention weights.
    """

    def __init__(
        self,
        decoding: Decoding,
        config: Seq2SeqConfig,
        source: Tensor,
        *,
        max_length: int,
        capacity: int,
        beams: int,
        need_alignments: bool,
        dtype: torch.dtype,
    ) -> None:
        self.decoding, self.config = decoding, config
        self.max_length, self.capacity, self.beams = max_length, capacity, beams
        batch, device = source.shape[0], source.device
        self.position = torch.zeros(1, dtype=torch.long, device=device)
        self.tokens = torch.full((batch * beams,), config.bos_id, device=device)
        self.done = torch.zeros(batch, dtype=torch.bool, device=device)
        self.best = torch.full((batch, capacity), config.pad_id, device=device)
        self.best_scores = torch.zeros(batch, dtype=dtype, device=device)
        # The sum of one log-probability from each step. A NaN in any step stays in it.
        self.probe = self.best_scores.new_zeros(batch, beams)
        self.banned = self.best_scores.new_zeros(config.vocab_size)
        for token in {config.pad_id, config.bos_id} - {config.eos_id}:
            self.banned[token].fill_(-math.inf)
        shape = batch, capacity, beams, source.shape[1]
        self.weights = self.best_scores.new_zeros(shape) if need_alignments else None

    def step(self) -> None:
        logits, weights = self.decoding.step(self.tokens, self.weights is not None)
        if self.weights is not None and weights is not None:
            weights = weights.to(self.weights.dtype).unflatten(0, (-1, 1, self.beams))
            self.weights.index_copy_(1, self.position, weights)
        log_probs = logits.log_softmax(1, dtype=self.banned.dtype) + self.banned
        # One logit of NaN or +inf makes its whole row NaN, so any column shows it.
        self.probe.add_(torch.where(self.done[:, None], 0.0, log_probs[:, 0].view_as(self.probe)))
        self._choose(log_probs)
        self.position.add_(1)

    def grow(self) -> None:
        """Double the capacity, up to `max_length`. A CUDA graph has to be captured again."""
        more = min(self.capacity, self.max_length - self.capacity)
        self.capacity += more
        self.decoding.grow(self.capacity)
        self.best = F.pad(self.best, (0, more), value=self.config.pad_id)
        if self.weights is not None:
            self.weights = F.pad(self.weights, (0, 0, 0, 0, 0, more))

    def is_over(self) -> bool:
        """Whether every sentence has ended, or any has met non-finite logits: one host sync."""
        return bool(self.done.all() | self.probe.isnan().any())

    def result(self) -> Generation | None:
        """None after non-finite logits. One host sync reads that, and the longest length."""
        tokens = self.best % self.config.vocab_size
        real = tokens != self.config.pad_id
        length, failed = torch.stack((real.sum(1).max(), self.probe.isnan().sum())).tolist()
        if failed:
            return None
        alignments = None
        if self.weights is not None:
            beams = self.best[:, :length, None, None] // self.config.vocab_size
            alignments = self.weights[:, :length].take_along_dim(beams, 2)[:, :, 0]
            alignments = alignments.masked_fill(~real[:, :length, None], 0.0)
        return Generation(tokens[:, :length].contiguous(), self.best_scores.clone(), alignments)

    def _choose(self, log_probs: Tensor) -> None:
        raise NotImplementedError


class SingleSearch(Search):
    """One hypothesis a sentence, with each token picked by `sampler`."""

    def __init__(self, *shared: Any, sampler: Sampler, **options: Any) -> None:
        super().__init__(*shared, **options)
        self.sampler = sampler

    def _choose(self, log_probs: Tensor) -> None:
        picked = self.sampler(log_probs)
        self.best_scores.add_(log_probs.gather(1, picked[:, None])[:, 0].masked_fill(self.done, 0))
        self.tokens.copy_(picked.masked_fill(self.done, self.config.pad_id))
        self.best.index_copy_(1, self.position, self.tokens[:, None])
        self.done.logical_or_(picked == self.config.eos_id)


class BeamSearch(Search):
    """Keeps the likeliest unfinished hypotheses, and the best of those that have finished."""

    def __init__(self, *shared: Any, length_penalty: float, **options: Any) -> None:
        super().__init__(*shared, **options)
        batch = self.best.shape[0]
        self.paths = self.best[:, None].repeat(1, self.beams, 1)
        self.best_scores.fill_(-math.inf)
        self.scores = self.best_scores.new_full((batch, self.beams), -math.inf)
        self.scores[:, 0] = 0.0  # the beams begin alike, so only one of them counts
        self.length_penalty = length_penalty
        self.penalties = self._penalties()
        self.largest_penalty = max(1.0, ((5 + self.max_length) / 6) ** length_penalty)

    def grow(self) -> None:
        super().grow()
        more = self.capacity - self.paths.shape[2]
        self.paths = F.pad(self.paths, (0, more), value=self.config.pad_id)
        self.penalties = self._penalties()

    def _penalties(self) -> Tensor:
        lengths = torch.arange(1, self.capacity + 1, device=self.best.device)
        return ((5 + lengths.to(self.scores.dtype)) / 6) ** self.length_penalty

    def _choose(self, log_probs: Tensor) -> None:
        beams, vocabulary = self.beams, self.config.vocab_size
        totals = self.scores[:, :, None] + log_probs.unflatten(0, (-1, beams))
        # Each beam has only one eos_id candidate, so at least half of these continue.
        scores, entries = totals.flatten(1).topk(2 * beams)
        ends = entries % vocabulary == self.config.eos_id
        self._finish(scores[:, :beams], entries[:, :beams], ends[:, :beams])

        scores, ranks = scores.masked_fill(ends, -math.inf).topk(beams)
        entries = entries.gather(1, ranks)
        self.scores.copy_(scores)
        self.paths.copy_(self._extended(entries))
        self.tokens.copy_(entries.flatten() % vocabulary)
        self.decoding.reorder(entries // vocabulary)
        # A log-probability only falls, so this bounds the score of whatever finishes later.
        self.done.logical_or_(scores[:, 0] / self.largest_penalty <= self.best_scores)

    def _finish(self, scores: Tensor, entries: Tensor, ends: Tensor) -> None:
        """Of the candidates that made the beam, the best that ends here may be the best so far."""
        ends = ends | (self.position == self.max_length - 1)
        scores, rank = scores.masked_fill(~ends, -math.inf).max(1, keepdim=True)
        scores = scores[:, 0] / self.penalties.index_select(0, self.position)
        better = scores > self.best_scores
        path = self._extended(entries.gather(1, rank))[:, 0]
        self.best.copy_(torch.where(better[:, None], path, self.best))
        self.best_scores.copy_(torch.where(better, scores, self.best_scores))

    def _extended(self, entries: Tensor) -> Tensor:
        parents = (entries // self.config.vocab_size)[:, :, None].expand(-1, -1, self.capacity)
        return self.paths.gather(1, parents).index_copy_(2, self.position, entries[:, :, None])


def parent_rows(parents: Tensor) -> Tensor:
    """The argument of `Decoding.reorder` as (batch * beams,) rows."""
    batch, beams = parents.shape
    return (
        parents + torch.arange(0, batch * beams, beams, device=parents.device)[:, None]
    ).flatten()
