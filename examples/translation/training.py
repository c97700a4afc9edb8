"""The training loop. A step depends on the checkpoint and the text alone, so a run resumes."""

import math
import random
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fastattn.models import WarmupLR
from translation import checkpoint as checkpoints
from translation.checkpoint import Checkpoint
from translation.corpus import Pair, batches_by_tokens, padded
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
    """Takes up `state` at its step: a new model at 0, or a checkpoint where it stopped."""

    def __init__(
        self, state: Checkpoint, recipe: Recipe, pairs: list[Pair], device: torch.device
    ) -> None:
        self.state, self.recipe, self.pairs, self.device = state, recipe, pairs, device
        self.model = state.model.to(device)
        self.step: int = state.training["step"]
        self.steps_an_epoch = len(self._batches(pairs))
        self.total_steps = recipe.epochs * self.steps_an_epoch

        self.optimizer = torch.optim.Adam(
            self.model.parameters(), recipe.lr, betas=(0.9, 0.98), eps=1e-9, fused=True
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
        if "cpu" in state.random:
            torch.set_rng_state(state.random["cpu"])
        if "cuda" in state.random and device.type == "cuda":
            torch.cuda.set_rng_state(state.random["cuda"], device)

    def run(self, path: Path, valid: list[Pair], save_every: int, stop_at: int | None) -> None:
        """Train to the end or to step `stop_at`, and save at the end of each epoch too."""
        last = self.total_steps if stop_at is None else min(stop_at, self.total_steps)
        losses: list[Tensor] = []
        with progress_bar() as bar:
            task = bar.add_task("training", total=last, completed=self.step)
            for loss in self.steps(last):
                losses.append(loss)
                bar.advance(task)
                if self.step % 50 == 0:  # reading a loss makes the host wait for the GPU
                    bar.update(task, description=f"loss {float(loss):.2f}")
                ends = self.step == last or self.step % self.steps_an_epoch == 0
                if ends or self.step % save_every == 0:
                    self._report(float(torch.stack(losses).mean()), valid if ends else [])
                    self.save(path)
                    losses.clear()

    def steps(self, last: int) -> Iterator[Tensor]:
        """Take each step up to `last`, and yield its loss."""
        while self.step < last:
            epoch, done = divmod(self.step, self.steps_an_epoch)
            batches = self._batches(self.pairs, random.Random(f"{self.recipe.seed} {epoch}"))
            for batch in batches[done : done + last - self.step]:
                self.model.train()
                with mixed_precision(self.device):
                    loss = self.model(*self._tensors(batch))
                loss.backward()
                torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
                self.optimizer.step()
                self.optimizer.zero_grad()
                self.schedule.step()
                self.step += 1
                yield loss.detach()

    @torch.no_grad()
    def cross_entropy(self, pairs: list[Pair]) -> float:
        """The loss of a target token, without dropout or label smoothing."""
        self.model.eval()
        with mixed_precision(self.device):
            total = sum(
                self.model(*self._tensors(batch), label_smoothing=0.0, reduction="sum")
                for batch in self._batches(pairs)
            )
        return float(total) / sum(len(target) for _, target in pairs)

    def save(self, path: Path) -> None:
        state = self.state
        state.training["step"] = self.step
        state.optimizer = {
            f"{name}.{slot}": tensor
            for name, parameter in self.model.named_parameters()
            for slot, tensor in self.optimizer.state[parameter].items()
        }
        state.random = {"cpu": torch.get_rng_state()}
        if self.device.type == "cuda":
            state.random["cuda"] = torch.cuda.get_rng_state(self.device)
        checkpoints.save(state, path)

    def _report(self, loss: float, valid: list[Pair]) -> None:
        if not math.isfinite(loss):
            raise ValueError(
                f"the loss is {loss} by step {self.step:,}, so nothing more is saved: "
                "train again with a lower --lr or a longer --warmup"
            )
        line = f"epoch {self.step / self.steps_an_epoch:.2f}  step {self.step:,}  loss {loss:.3f}"
        console.print(f"{line}  validation {self.cross_entropy(valid):.3f}" if valid else line)

    def _batches(self, pairs: list[Pair], shuffle: random.Random | None = None) -> list[list[Pair]]:
        lengths = [max(map(len, pair)) for pair in pairs]
        batches = batches_by_tokens(lengths, self.recipe.batch_tokens, shuffle)
        return [[pairs[index] for index in batch] for batch in batches]

    def _tensors(self, batch: list[Pair]) -> list[Any]:
        return [padded(side, self.device) for side in zip(*batch, strict=True)]
