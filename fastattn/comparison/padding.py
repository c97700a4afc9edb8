"""Which positions of an output a stack has skipped. Those are named, and the rest are judged.

The stacks say what they skip. Two of them may skip different positions of one shape, as a source's
and a target's, so noise written there shows which output is whose. No error has a say in it.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import reduce

import torch
from torch import Tensor

from fastattn.blocks.packing import watching_skips


@contextmanager
def recording() -> Iterator[list[Tensor]]:
    """Yield a list that gains a mask, True where a stack has skipped a position."""
    masks: list[Tensor] = []

    def record(output: Tensor, mask: Tensor) -> Tensor:
        if mask.any():
            masks.append(mask.clone())
        return output

    with watching_skips(record):
        yield masks


def scrambling() -> AbstractContextManager[None]:
    """In the block, the stacks leave noise at the positions that they skip."""
    generator = torch.Generator().manual_seed(0)

    def scramble(output: Tensor, mask: Tensor) -> Tensor:
        noise = torch.randn(output.shape, generator=generator, device="cpu").to(output)
        return torch.where(_over(mask, output), noise, output)

    return watching_skips(scramble)


def skipped(masks: list[Tensor], plain: Tensor, scrambled: Tensor) -> Tensor | None:
    """The positions of an output that are one of `masks`, given it with and without the noise."""
    fitting = _fitting(masks, plain)
    if not fitting or plain.shape != scrambled.shape:
        return None
    moved = plain.nan_to_num() != scrambled.nan_to_num()
    if plain.is_floating_point() and not moved.any():  # a predicted class may stay by chance
        return None
    if covering := [mask for mask in fitting if not (moved & ~mask).any()]:
        return min(covering, key=lambda mask: int(mask.sum()))
    return reduce(torch.logical_or, fitting) & moved


def any_of(masks: list[Tensor], output: Tensor) -> Tensor | None:
    """The positions that any stack has skipped, if `output` has their shape."""
    return reduce(torch.logical_or, fitting) if (fitting := _fitting(masks, output)) else None


def _fitting(masks: list[Tensor], output: Tensor) -> list[Tensor]:
    layouts = (each for mask in masks for each in (mask, mask.t()))
    return [_over(mask, output) for mask in layouts if mask.shape == output.shape[: mask.dim()]]


def _over(mask: Tensor, output: Tensor) -> Tensor:
    return mask[(..., *[None] * (output.dim() - mask.dim()))].to(output.device)
