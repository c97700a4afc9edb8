"""The training loop. A step depends on the checkpoint and the text alone, so a run resumes.

Under torchrun the ranks divide each batch among them, so a step is the same step at any number.
"""

import math
import random
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import fastattn
from fastattn.models import Seq2SeqTransformer, WarmupLR
from translation import checkpoint as checkpoints
from translation.checkpoint import Checkpoint
from translation.corpus import Pair, batches_by_tokens, padded
from translation.graphs import CapturedStep
from translation.ranks import Ranks
from translation.runtime import console, mixed_precision, progress_bar


@dataclass(frozen=True)
class Recipe:
    """Everything outside the model's config that decides what a step does."""

    epochs: int
    batch_tokens: int
    max_length: int
    lr: float
    warmup: int
    decay: str
    seed: int


class Trainer:
    """Takes up `state` at its step: a new model at 0, or a checkpoint where it stopped.

    `token_budget` and `graph` change how a step runs, and no result but dropout's masks.
    """

    def __init__(
        self,
        state: Checkpoint,
        recipe: Recipe,
        pairs: list[Pair],
        device: torch.device,
        ranks: Ranks,
        token_budget: int | None = None,
        graph: bool = False,
    ) -> None:
        self.state, self.recipe, self.pairs, self.device = state, recipe, pairs, device
        self.ranks, self.model = ranks, state.model.to(device)
        self.replica = ranks.replicate(self.model)
        self.step: int = state.training["step"]
        batches = self._batches(pairs)
        self.steps_an_epoch = len(batches)
        self.total_steps = recipe.epochs * self.steps_an_epoch
        if graph and token_budget is None and isinstance(self.model, Seq2SeqTransformer):
            # No batch of any epoch has more, and a bucket's further padding then costs little.
            token_budget = max(len(batch) * max(map(_longest, batch)) for batch in batches)
        self.token_budget = token_budget
        self._set_budget(token_budget)
        self.captured = CapturedStep(self._update, batches, device) if graph else None

        # A graph reads the rate from the GPU, where the schedule changes it in place.
        lr = torch.tensor(recipe.lr, device=device) if graph else recipe.lr
        self.optimizer = torch.optim.Adam(
            self.model.parameters(), lr, betas=(0.9, 0.98), eps=1e-9, fused=True, capturable=graph
        )
        self.optimizer.param_groups[0]["initial_lr"] = recipe.lr
        self.schedule = WarmupLR(
            self.optimizer,
            recipe.warmup,
            total_steps=max(self.total_steps, recipe.warmup) if recipe.decay == "linear" else None,
            last_epoch=self.step - 1,
        )
        parameters = dict(self.model.named_parameters())
        for key, tensor in state.optimizer.items():
            name, _, slot = key.rpartition(".")
            self.optimizer.state[parameters[name]][slot] = tensor.to(device)
        self._take_up_random_streams()

    def run(self, path: Path, valid: list[Pair], save_every: int, stop_at: int | None) -> None:
        """Train to the end or to step `stop_at`, and save at the end of each epoch too."""
        last = self.total_steps if stop_at is None else min(stop_at, self.total_steps)
        losses: list[Tensor] = []
        with progress_bar(self.ranks.rank == 0) as bar:
            task = bar.add_task("training", total=last, completed=self.step)
            for loss in self.steps(last):
                losses.append(loss)
                bar.advance(task)
                if self.step % 50 == 0:  # reading a loss is a host sync
                    bar.update(task, description=f"loss {float(loss):.2f}")
                ends = self.step == last or self.step % self.steps_an_epoch == 0
                if ends or self.step % save_every == 0:
                    mean = self.ranks.sum(torch.stack(losses).mean()) / self.ranks.count
                    self._report(mean, valid if ends else [])
                    self.save(path)
                    losses.clear()

    def steps(self, last: int) -> Iterator[Tensor]:
        """Take each step up to `last`, and yield this rank's part in its loss."""
        while self.step < last:
            epoch, done = divmod(self.step, self.steps_an_epoch)
            batches = self._batches(self.pairs, random.Random(f"{self.recipe.seed} {epoch}"))
            if self.token_budget is not None:
                self.ranks.first(partial(self._check_budget, batches[done:], epoch))
            for batch in batches[done : done + last - self.step]:
                loss = self.captured(batch) if self.captured else self._eager(batch)
                self.schedule.step()
                self.step += 1
                yield loss

    @torch.no_grad()
    def cross_entropy(self, pairs: list[Pair]) -> float:
        """The loss of a target token, without dropout or label smoothing."""
        self.model.eval()
        self._set_budget(None)  # which was checked against the training batches alone
        with mixed_precision(self.device):
            total = sum(
                self.model(*self._tensors(batch), label_smoothing=0.0, reduction="sum")
                for batch in map(self._own, self._batches(pairs))
                if batch
            )
        self._set_budget(self.token_budget)
        return self.ranks.sum(total) / _target_tokens(pairs)

    def save(self, path: Path) -> None:
        state = self.state
        state.training["step"] = self.step
        state.optimizer = {
            f"{name}.{slot}": tensor
            for name, parameter in self.model.named_parameters()
            for slot, tensor in self.optimizer.state[parameter].items()
        }
        streams = {self._stream("cpu"): torch.get_rng_state()}
        if self.device.type == "cuda":
            streams[self._stream("cuda")] = torch.cuda.get_rng_state(self.device)
        state.random = dict(item for own in self.ranks.gather(streams) for item in own.items())
        self.ranks.first(lambda: checkpoints.save(state, path))

    def _eager(self, batch: list[Pair]) -> Tensor:
        own = self._own(batch)
        # DDP takes the plain mean of the ranks, and the loss is the mean of all tokens.
        weight = self.ranks.count * _target_tokens(own) / _target_tokens(batch)
        # A rank that has no sentence still has to meet the others, and adds zeros.
        return self._update(*self._tensors(own or batch[:1]), weight=weight)

    def _update(self, source: Tensor, target: Tensor, weight: float = 1.0) -> Tensor:
        """The whole step. It needs no host sync, so it can be captured."""
        self.model.train()
        with mixed_precision(self.device):
            loss = self.replica(source, target) * weight
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()

    def _set_budget(self, token_budget: int | None) -> None:
        if self.token_budget is not None:
            fastattn.convert(self.model, token_budget=token_budget)

    def _check_budget(self, batches: list[list[Pair]], epoch: int) -> None:
        """Ahead of the epoch, and on the host: the model's own assertion would end the process."""
        count = self.ranks.count
        shares = (batch[rank::count] for batch in batches for rank in range(count))
        most = max(sum(map(len, side)) for share in shares for side in zip(*share, strict=True))
        if most > self.token_budget:
            raise ValueError(
                f"a batch of epoch {epoch + 1} has {most:,} tokens on one side, over "
                f"--token-budget {self.token_budget:,}: run again with a larger one"
            )

    def _stream(self, device: str) -> str:
        return f"{device}.{self.ranks.rank}" if self.ranks.rank else device

    def _take_up_random_streams(self) -> None:
        """Each rank's dropout has its own. A rank that the checkpoint doesn't know starts one."""
        if self.ranks.rank:
            start = random.Random(f"{self.recipe.seed} rank {self.ranks.rank} step {self.step}")
            torch.manual_seed(start.getrandbits(64))
        saved = self.state.random
        if self._stream("cpu") in saved:
            torch.set_rng_state(saved[self._stream("cpu")])
        if self._stream("cuda") in saved and self.device.type == "cuda":
            torch.cuda.set_rng_state(saved[self._stream("cuda")], self.device)

    def _report(self, loss: float, valid: list[Pair]) -> None:
        self.ranks.first(lambda: self._check_finite(loss))
        line = f"epoch {self.step / self.steps_an_epoch:.2f}  step {self.step:,}  loss {loss:.3f}"
        line += f"  validation {self.cross_entropy(valid):.3f}" if valid else ""
        if self.ranks.rank == 0:
            console.print(line)

    def _check_finite(self, loss: float) -> None:
        """The weights too, since no loss has seen the last step's."""
        name = checkpoints.first_not_finite(self.model.state_dict())
        if name or not math.isfinite(loss):
            fault = f"{name} isn't finite" if math.isfinite(loss) else f"the loss is {loss}"
            raise ValueError(
                f"{fault} by step {self.step:,}, so nothing more is saved: "
                "train again with a lower --lr or a longer --warmup"
            )

    def _own(self, batch: list[Pair]) -> list[Pair]:
        return batch[self.ranks.rank :: self.ranks.count]

    def _batches(self, pairs: list[Pair], shuffle: random.Random | None = None) -> list[list[Pair]]:
        lengths = [_longest(pair) for pair in pairs]
        batches = batches_by_tokens(lengths, self.recipe.batch_tokens, shuffle)
        return [[pairs[index] for index in batch] for batch in batches]

    def _tensors(self, batch: list[Pair]) -> list[Any]:
        return [padded(side, self.device) for side in zip(*batch, strict=True)]


def _longest(pair: Pair) -> int:
    return max(map(len, pair))


def _target_tokens(pairs: list[Pair]) -> int:
    return sum(len(target) for _, target in pairs)
