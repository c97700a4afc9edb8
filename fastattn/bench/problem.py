"""An operation's inputs at given sizes, and the work that they ask for."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor

from fastattn.bench.contenders import Contender

Pass = Literal["forward", "backward", "training"]  # training is both of the others
PASSES: tuple[Pass, ...] = "forward", "backward", "training"
Arguments = dict[str, Any]


@dataclass(frozen=True)
class Problem:
    inputs: Arguments
    flops: int = 0  # of the matmuls, on what the masks leave
    bytes: int = 0  # the fewest that any implementation must move
    dropout_p: float = 0.0
    period: int = 1  # the batches, each of its own shape, that calls cycle over. `flops` is a mean


@dataclass(frozen=True)
class Draw:
    """Makes the tensors for one pass, and adds up its work."""

    device: str
    dtype: torch.dtype
    which: Pass
    for_check: bool = False  # the values will be judged, and not timed

    def random(self, *shape: int, scale: float = 1.0) -> Tensor:
        values = torch.randn(shape, device=self.device, dtype=self.dtype).mul_(scale)
        return values.requires_grad_(self.which != "forward")

    def work(self, forward: float, backward: float) -> int:
        return round(forward * (self.which != "backward") + backward * (self.which != "forward"))

    def moved(self, inputs: float, outputs: float) -> int:
        """Bytes. Backward reads the inputs and the outputs' gradients, and writes the inputs'."""
        return self.work(inputs + outputs, 2 * inputs + outputs)


@dataclass(frozen=True, kw_only=True)
class Bench:
    """An entry's part in the benchmarks.

    Attributes:
        build: Takes a `Draw`, the axes of `--shape`, and keywords, and returns the `Problem`. Its
            keywords become flags, with their help from its docstring. So do the function's own
            options, which it passes on. It also runs on the meta device, so it reads no tensor.
        rivals: By name. The first is eager PyTorch.
        tiles: For each size that may be cut, about how much of it a kernel takes in one step.
        follows: For each size that may be None, the size that it then equals.
        passes: Those that can be timed by themselves.
    """

    build: Callable[..., Problem]
    rivals: dict[str, Contender]
    tiles: dict[str, int]
    follows: dict[str, str] = field(default_factory=dict)
    passes: tuple[Pass, ...] = PASSES

    @property
    def axes(self) -> dict[str, int]:
        """Those of a shape, with their usual sizes."""
        _, *parameters = inspect.signature(self.build).parameters.values()
        return {p.name: p.default for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD}

    def steps(self, arguments: Arguments) -> dict[str, int]:
        """Along each size. The interpreter's time grows with their product."""
        sizes = {name: arguments.get(name) or arguments[self.follows[name]] for name in self.tiles}
        return {name: max(round(size / self.tiles[name]), 1) for name, size in sizes.items()}

    def halved(self, arguments: Arguments) -> Arguments | None:
        """The same call at about half the work, or None if it can be no smaller.

        The first size and the heads go first, since no choice of a tile depends on them. Equal
        sizes stay equal, and a size keeps its alignment.
        """
        steps = self.steps(arguments)
        outer = [n for i, n in enumerate(steps) if (i == 0 or self.tiles[n] == 1) and steps[n] > 2]
        most = max(steps.values())
        if most == 1:
            return None
        result = dict(arguments)
        for name in outer[:1] or [name for name in steps if steps[name] == most]:
            if size := arguments.get(name):
                tile, half = self.tiles[name], max(steps[name] // 2, 2 if outer else 1)
                result[name] = half * tile + size % max(tile // 4, 1)
        for name, leader in self.follows.items():
            if name not in self.tiles and arguments.get(name):  # as key heads divide the heads
                scaled = max(arguments[name] * result[leader] // arguments[leader], 1)
                result[name] = math.gcd(scaled, result[leader])
        return result


def nbytes(inputs: Arguments) -> int:
    return sum(value.nbytes for value in inputs.values() if isinstance(value, Tensor))


def spread(batch: int, longest: int, shortest: float) -> Tensor:
    """Lengths on the CPU, that fall evenly. A batch of one has the shortest."""
    return torch.linspace(shortest, longest, batch, dtype=torch.float64).round_().long().flip(0)


def ragged(batch: int, longest: int, padding: float) -> Tensor:
    """Lengths whose shortest leaves this share of its row as padding."""
    if not 0 <= padding < 1:
        raise ValueError(f"padding must be at least 0 and below 1, got {padding}")
    return spread(batch, longest, max(longest * (1 - padding), 1))


def padding_mask(lengths: Tensor, longest: int, device: str) -> Tensor:
    return torch.arange(longest, device=device) >= lengths.to(device)[:, None]
