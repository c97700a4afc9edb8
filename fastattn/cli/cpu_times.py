"""The built-in model's two times that need no GPU. Each is stock's, then ours, in seconds."""

import copy
import itertools
from typing import Any

import torch

from fastattn.backend import use_backend
from fastattn.bench import cpu_time
from fastattn.cli import sentences
from fastattn.cli.sentences import Batch
from fastattn.cli.translator import Translator, convert, ours_and_stock

STEP_ROUNDS, HOST_ROUNDS = 3, 9
HOST_ARCH = 90
HOST_WIDTH = 16  # which leaves PyTorch's operators next to no arithmetic
HOST_SHAPES = list(itertools.product((2, 3), (4, 5, 6, 7)))  # each call has another than the last


def of_operators(stock: Translator, batch: Batch, options: dict[str, Any]) -> list[float]:
    """A step on PyTorch's operators. It is in float32, as most CPUs emulate half precision."""
    stock = copy.deepcopy(stock).float()
    # Both share their weights, so neither is luckier in where they lie in memory.
    ours = copy.deepcopy(stock, {id(weight): weight for weight in stock.parameters()})
    convert(ours, **options)
    with use_backend("reference"):
        return cpu_time.seconds([stock.step, ours.step], [batch], STEP_ROUNDS)


def of_host(
    layers: int, dropout: float, dtype: torch.dtype, autocast: bool, options: dict[str, Any]
) -> list[float]:
    """The Python and the dispatching that a GPU would wait for. The kernels are compiled and then
    dropped, in a process of their own, since one that interprets can't compile."""
    from fastattn.testing import dry_launch  # late: it imports Triton

    return dry_launch.result_of(HOST_ARCH, _host, layers, dropout, dtype, autocast, options)


def _host(
    layers: int, dropout: float, dtype: torch.dtype, autocast: bool, options: dict[str, Any]
) -> list[float]:
    batches = [_ragged(*shape) for shape in HOST_SHAPES]
    _, stock = ours_and_stock(
        batches[-1], layers=layers, width=HOST_WIDTH, heads=1, feed_forward=HOST_WIDTH,
        dtype=dtype, autocast=autocast,
    )  # fmt: skip
    ours = copy.deepcopy(stock)
    convert(ours, **options)
    ours.set_dropout(dropout)
    stock.set_dropout(dropout, in_attention=False)  # or the CPU takes a path that a GPU doesn't
    return cpu_time.seconds([stock.step, ours.step], batches, HOST_ROUNDS)


def _ragged(size: int, length: int) -> Batch:
    text = ["word " * (length - 1 - row) for row in range(size)]
    return sentences.make_batch(text, size, length, "cpu")
