"""Work done a chunk at a time, so that a large intermediate tensor never exists whole."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from fastattn.internals import is_exporting
from fastattn.reference.tracing import is_static, is_transformed

COMPILED_CHUNKS = 8  # a compiler unrolls the loop, so their number is small and fixed


def spans(length: int, most: int) -> list[tuple[int, int]]:
    """The starts and ends of chunks of even size, each at most `most` long in eager code."""
    if not is_static(length, most):  # few distinct symbolic sizes keep compilation short
        starts = [length // COMPILED_CHUNKS * i for i in range(COMPILED_CHUNKS)]
        return list(pairwise([*starts, length]))
    count = -(-length // most)
    if torch.compiler.is_compiling():
        count = min(count, COMPILED_CHUNKS)
    return list(pairwise([length * i // count for i in range(count + 1)]))


def recomputed(function: Callable[..., Tensor], *arguments: Any, draws: bool = False) -> Tensor:
    """`function(*arguments)`, which keeps only its arguments for backward where torch allows that.

    `draws` says that it draws from torch's default generator.
    """
    wanted = any(isinstance(each, Tensor) and each.requires_grad for each in arguments)
    if not (wanted and torch.is_grad_enabled()) or is_exporting() or is_transformed():
        return function(*arguments)
    return checkpoint(function, *arguments, use_reentrant=False, preserve_rng_state=draws)


def widened(shared: Tensor) -> Tensor:
    """A tensor that every chunk reads, in float32 at least if their gradients add up in it."""
    if not (shared.requires_grad and torch.is_grad_enabled()):
        return shared
    return shared.to(torch.promote_types(shared.dtype, torch.float32))
