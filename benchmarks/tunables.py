"""The entries of the tile tables that `tune` searches: their candidates, a step and a check."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import astuple, dataclass
from functools import partial
from itertools import product
from typing import Any
from unittest import mock

import torch

import fastattn
from fastattn.plans.plan import forget
from fastattn.reference.attention import unfused_attention
from fastattn.testing.accuracy import Verdict, measure
from fastattn.testing.revealed_masks import attention_keep

# The kernels are imported late, once a process has chosen between compiling and interpreting.

Row = tuple[Any, ...]  # the fields of a `Tiles`
Step = Callable[[], Any]

KERNELS = "forward", "grad_query", "grad_key_value", "grad_short", "scores"
WIDTHS = 64, 128, 256
DROPOUT = 0.1
# The rows of 0.1.0 that the table has dropped. They are tried right after its own, even if they
# spill. Most are larger, so that one program fills an SM, but each key is read less often.
RIVALS: dict[tuple[str, int], list[Row]] = {
    ("forward", 64): [(128, 64, 8, 3)],
    ("forward", 128): [(128, 64, 8, 3), (128, 32, 8, 3)],
    ("forward", 256): [(64, 32, 4, 2), (64, 32, 4, 1)],
    ("grad_query", 64): [(128, 64, 8, 3)],
    ("grad_query", 128): [(128, 64, 8, 2), (128, 32, 8, 2), (32, 64, 8, 2)],
    ("grad_query", 256): [(64, 32, 8, 2)],
    ("grad_key_value", 64): [(32, 128, 8, 3), (16, 64, 4, 2)],
    ("grad_key_value", 128): [(32, 128, 8, 2), (32, 64, 8, 2)],
    ("grad_key_value", 256): [(32, 64, 8, 2)],
    ("grad_short", 128): [(32, 32, 8, 1)],
    ("scores", 128): [(64, 64, 8, 1)],
}


def _random(device: str, *shape: int, grad: bool = True) -> torch.Tensor:
    return torch.randn(shape, device=device, dtype=torch.bfloat16, requires_grad=grad)


@contextmanager
def _retracing(patch: AbstractContextManager) -> Iterator[None]:
    """A plan keeps the tiles that it was traced with, so none may cross the patch's edges."""
    forget()
    try:
        with patch:
            yield
    finally:
        forget()


@dataclass(frozen=True)
class Attention:
    """One entry of attention's half-precision table. It is timed on several calls together."""

    kernel: str
    width: int
    TOKENS, HEADS = 12_288, 8

    def __str__(self) -> str:
        return f"attention {self.kernel} d{self.width}"

    def current(self, family: int) -> Row:
        from fastattn.kernels.attention import tiles

        return astuple(tiles.choose(self.kernel, family, self.width, 2, 1024, 1024, False))

    def rivals(self) -> list[Row]:
        return RIVALS.get((self.kernel, self.width), [])

    def space(self, family: int) -> Iterator[Row]:
        if self.kernel in ("grad_short", "scores"):  # one tile a program: nothing to pipeline
            return product((16, 32, 64), (32, 64), (2, 4, 8), (1,))
        return product((16, 32, 64, 128), (32, 64, 128), (4, 8), (1, 2, 3, 4))

    def using(self, row: Row) -> AbstractContextManager:
        from fastattn.kernels.attention import tiles

        # In the table itself, so that short and masked calls derive their tiles as they would.
        table = tiles._HALF[self.kernel]
        column = WIDTHS.index(self.width)
        changed = {gpu: (*rows[:column], row, *rows[column + 1 :]) for gpu, rows in table.items()}
        return _retracing(mock.patch.dict(table, changed))

    def owns(self, name: str) -> bool:
        own = ("weights", "grad_bias") if self.kernel == "scores" else (self.kernel,)
        return name.removeprefix("attention_") in own

    def step(self, device: str) -> Step:
        passes = [self._pass(call) for call in self._calls(device, small=False)]
        return lambda: [run() for run in passes]

    def check(self, device: str) -> list[Verdict]:
        verdicts = []
        for call in self._calls(device, small=device != "cuda"):
            formula = unfused_attention
            if "dropout_p" in call:
                batch, heads, length, _ = call["query"].shape
                keep = attention_keep((batch, heads, length, length), DROPOUT, device)
                formula = partial(unfused_attention, keep=keep)
            verdicts += measure(fastattn.attention, formula, call)
        return verdicts

    def _pass(self, call: dict[str, Any]) -> Step:
        """The call's forward pass or its backward pass, whichever launches this entry's kernel."""
        if self.kernel == "forward" or "need_weights" in call:
            return partial(fastattn.attention, **call)
        output = fastattn.attention(**call)
        leaves = [each for each in call.values() if getattr(each, "requires_grad", False)]
        gradient = torch.randn_like(output)
        return partial(torch.autograd.grad, output, leaves, gradient, retain_graph=True)

    def _calls(self, device: str, small: bool) -> Iterator[dict[str, Any]]:
        """For each length a causal call, and a padded one with dropout.

        A length that a `grad_short` candidate doesn't hold takes two kernels, as it would in use.
        """
        scores = self.kernel == "scores"
        for length in (16, 32, 64) if self.kernel == "grad_short" else (136 if small else 1024,):
            batch = self.TOKENS // length if device == "cuda" else 2  # enough for a dry launch
            batch, heads = (1, 1) if small else (batch, self.HEADS)
            shape, names = (batch, heads, length, self.width), ("query", "key", "value")
            inputs = {name: _random(device, *shape, grad=not scores) for name in names}
            lengths = torch.linspace(length - 3, length // 2, batch, device=device)
            padding = torch.arange(length, device=device) >= lengths[:, None]
            causal = inputs | {"causal": True}
            padded = inputs | {"key_padding_mask": padding, "dropout_p": DROPOUT}
            if scores:
                causal["need_weights"] = True
                padded["bias"] = _random(device, 1, heads, length, length)
            yield from (causal, padded)


@dataclass(frozen=True)
class FeedForward:
    """The large half-precision tiles, for ReLU or for the smooth activations."""

    activation: str

    def __str__(self) -> str:
        return f"feed_forward {self.activation}"

    def current(self, family: int) -> Row:
        from fastattn.kernels.common.device import Gpu
        from fastattn.kernels.feed_forward import choose_tiles

        relu = self.activation == "relu"
        return astuple(choose_tiles(Gpu(family, 1), torch.bfloat16, relu, small=False))

    def rivals(self) -> list[Row]:
        return []

    def space(self, family: int) -> Iterator[Row]:
        sizes = product((64, 128, 256), (64, 128, 256), (32, 64, 128), (4, 8), (2, 3, 4))
        residence = [(None, 0), (None, 1), (128, 2)] if family >= 90 else [(None, 0)]
        return (size + each for size, each in product(sizes, residence))

    def using(self, row: Row) -> AbstractContextManager:
        from fastattn.kernels import feed_forward

        tiles = feed_forward.Tiles(*row)
        return _retracing(mock.patch.object(feed_forward, "choose_tiles", lambda *_, **__: tiles))

    def owns(self, name: str) -> bool:
        return name.startswith("feed_forward_")

    def step(self, device: str) -> Step:
        rows = 25_000 if device == "cuda" else 16  # a dry launch runs cuBLAS's part on the CPU
        shapes = (rows, 512), (2048, 512), (2048,), (512, 2048), (512,)
        inputs = [_random(device, *shape) for shape in shapes]
        block = partial(fastattn.feed_forward, activation=self.activation, dropout_p=DROPOUT)
        gradient = torch.randn_like(inputs[0])
        return lambda: torch.autograd.grad(block(*inputs), inputs, gradient)

    def check(self, device: str) -> list[Verdict]:
        from fastattn.cli.cases import all_cases

        return all_cases(device)[f"feed_forward bf16 {self.activation} large"](device, 0)


Entry = Attention | FeedForward
ENTRIES: list[Entry] = [FeedForward("relu"), FeedForward("gelu")]
ENTRIES += [Attention(kernel, width) for width in WIDTHS for kernel in KERNELS]
