"""The seeds of the kernels' dropout masks."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from fastattn.plans.operators import step_result

# By thread: the buffers of an open `drawn_ahead`, and those that it has yet to hand out.
_ahead: dict[int, tuple[list[Tensor], Iterator[Tensor]]] = {}


def dropout_seed(dropout_p: float, like: Tensor, drawn: Tensor | None = None) -> Tensor | None:
    """A fresh seed for one call's dropout mask, or None without dropout.

    It is drawn on the device from torch's generator, and outside the operator, which keeps
    `manual_seed`, checkpointing and CUDA graphs right. `drawn` is one of `dropout_seeds`, if the
    caller has one to spend.
    """
    if not dropout_p > 0:
        return None
    return _draw((1,), like) if drawn is None else drawn


def dropout_seeds(count: int, like: Tensor) -> tuple[Tensor, ...]:
    """So many independent seeds from one launch, each for one call.

    They lie 16 bytes apart, since Triton compiles a kernel again for a pointer of other alignment.
    """
    return _draw((count, 2), like)[:, :1].unbind()


@contextmanager
def drawn_ahead(buffers: list[Tensor]) -> Iterator[None]:
    """In the block, each draw of this thread's gives the next of `buffers`, which grow if need be.

    A CUDA graph then needs no generator, which a failed capture could leave locked.
    """
    _ahead[threading.get_ident()] = buffers, iter(buffers.copy())
    try:
        yield
    finally:
        del _ahead[threading.get_ident()]


def draw_into(buffers: list[Tensor]) -> None:
    """The numbers that those draws would give now."""
    for each in buffers:
        torch.randint(2**62, each.shape, out=each)


def _draw(shape: tuple[int, ...], like: Tensor) -> Tensor:
    return step_result(like, shape, torch.int64, _random, shape, like.device)


def _random(shape: tuple[int, ...], device: torch.device) -> Tensor:
    if torch.compiler.is_compiling() or not _ahead or threading.get_ident() not in _ahead:
        return torch.randint(2**62, shape, device=device)
    buffers, unused = _ahead[threading.get_ident()]
    if (buffer := next(unused, None)) is None:
        buffers.append(buffer := torch.zeros(shape, dtype=torch.int64, device=device))
    return buffer.detach()
