"""The built-in model's two times that need no GPU. Each is stock's, then ours, in seconds."""

import copy
import itertools
from functools import partial
from typing import Any

import torch
from torch import nn

from fastattn.backend import use_backend
from fastattn.bench import timing
from fastattn.bench.contenders import holding
from fastattn.cli import sentences
from fastattn.cli.sentences import Batch
from fastattn.cli.translator import Shape, Translator, convert

STEP_ROUNDS, HOST_ROUNDS = 3, 9
HOST_ARCH = 90
HOST_WIDTH = 16  # which leaves PyTorch's operators next to no arithmetic
HOST_SHAPES = list(itertools.product((2, 3), (4, 5, 6, 7)))  # each call has another than the last


def of_operators(stock: nn.Module, batch: Batch, options: dict[str, Any]) -> list[float]:
    """A step on PyTorch's operators. It is in float32, as most CPUs emulate half precision."""
    stock = copy.deepcopy(stock).float()
    convert(ours := holding(stock), **options)
    with use_backend("reference"):
        steps = [partial(_step, model, None) for model in (stock, ours)]
        return timing.least_cpu_seconds(steps, [batch], STEP_ROUNDS)


def of_host(
    shape: Shape, dtype: torch.dtype, autocast: torch.dtype | None, options: dict[str, Any]
) -> list[float]:
    """The Python and the dispatching that a GPU would wait for. The kernels are compiled and then
    dropped, in a process of their own, as that replaces Triton's driver."""
    from fastattn.testing import dry_launch  # late: it imports Triton

    narrow = shape._replace(width=HOST_WIDTH, heads=1, feed_forward=HOST_WIDTH)
    return dry_launch.result_of(HOST_ARCH, _host, narrow, dtype, autocast, **options)


def _host(
    shape: Shape, dtype: torch.dtype, autocast: torch.dtype | None, **options: Any
) -> list[float]:
    batches = [_ragged(*sizes) for sizes in HOST_SHAPES]
    stock = Translator(shape, batches[-1].vocabulary).to(dtype)
    convert(ours := copy.deepcopy(stock), **options)
    for module in stock.modules():
        if isinstance(module, nn.MultiheadAttention):
            module.dropout = 0.0  # or the CPU takes a path that a GPU doesn't
    steps = [partial(_step, model, autocast) for model in (stock, ours)]
    return timing.least_cpu_seconds(steps, batches, HOST_ROUNDS)


def _step(model: nn.Module, autocast: torch.dtype | None, batch: Batch) -> None:
    with torch.autocast("cpu", autocast, enabled=autocast is not None):
        _, loss = model(batch)
    torch.autograd.grad(loss, list(model.parameters()))


def _ragged(size: int, length: int) -> Batch:
    text = ["word " * (length - 1 - row) for row in range(size)]
    return sentences.make_batch(text, size, length, "cpu")
