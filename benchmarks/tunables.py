"""The entries of the tile tables that `tune` searches: their candidates, a step and a check."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import astuple, dataclass
from functools import partial
from itertools import product
from typing import Any
from unittest import mock

import torch

import fastattn
from fastattn.reference.attention import unfused_attention
from fastattn.testing.accuracy import Verdict, measure
from fastattn.testing.revealed_masks import attention_keep

# The kernels are imported late, once a process has chosen between compiling and interpreting.

Row = tuple[Any, ...]  # the fields of a `Tiles`
Step = Callable[[], Any]

KERNELS, WIDTHS = ("forward", "grad_query", "grad_key_value"), (64, 128, 256)
DROPOUT = 0.1
# Rivals to the table's rows, tried right after them even if they spill. Most are larger, so that
# one program fills an SM, but each key is read less often.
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
}


def _random(device: str, *shape: int) -> torch.Tensor:
    return torch.randn(shape, device=device, dtype=torch.bfloat16, requires_grad=True)


@dataclass(frozen=True)
class Attention:
    """One entry of attention's half-precision table. It serves two calls, so both are timed."""

    kernel: str
    width: int
    SHAPE = 12, 8, 1024

    def __str__(self) -> str:
        return f"attention {self.kernel} d{self.width}"

    def current(self, family: int) -> Row:
        from fastattn.kernels.attention import tiles

        return astuple(tiles.choose(self.kernel, family, self.width, 2, 1024, 1024, False))

    def rivals(self) -> list[Row]:
        return RIVALS[self.kernel, self.width]

    def space(self, family: int) -> Iterator[Row]:
        return product((16, 32, 64, 128), (32, 64, 128), (4, 8), (1, 2, 3, 4))

    def using(self, row: Row) -> AbstractContextManager:
        from fastattn.kernels.attention import tiles

        def choose(kernel: str, *rest: Any) -> tiles.Tiles:
            return tiles.Tiles(*row) if kernel == self.kernel else table(kernel, *rest)

        table = tiles.choose
        return mock.patch.object(tiles, "choose", choose)

    def owns(self, name: str) -> bool:
        return name == f"attention_{self.kernel}"

    def step(self, device: str) -> Step:
        batch, heads, length = self.SHAPE
        calls = self._calls(device, batch if device == "cuda" else 2, heads, length)

        def forward() -> list[torch.Tensor]:
            return [fastattn.attention(**call) for call in calls]

        if self.kernel == "forward":
            return forward
        outputs, leaves = forward(), [calls[0][name] for name in ("query", "key", "value")]
        passes = [(output, leaves, torch.randn_like(output)) for output in outputs]
        return lambda: [torch.autograd.grad(*each, retain_graph=True) for each in passes]

    def check(self, device: str) -> list[Verdict]:
        batch, heads, length = self.SHAPE if device == "cuda" else (1, 1, 136)
        causal, padded = self._calls(device, batch, heads, length)
        keep = attention_keep((batch, heads, length, length), DROPOUT, device)
        verdicts = measure(fastattn.attention, unfused_attention, causal)
        return verdicts + measure(fastattn.attention, partial(unfused_attention, keep=keep), padded)

    def _calls(self, device: str, batch: int, heads: int, length: int) -> list[dict[str, Any]]:
        shape = batch, heads, length, self.width
        inputs = {name: _random(device, *shape) for name in ("query", "key", "value")}
        lengths = torch.linspace(length - 3, length // 2, batch, device=device)
        padding = torch.arange(length, device=device) >= lengths[:, None]
        options = {"causal": True}, {"key_padding_mask": padding, "dropout_p": DROPOUT}
        return [inputs | each for each in options]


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
        return mock.patch.object(feed_forward, "choose_tiles", lambda *_, **__: tiles)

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
