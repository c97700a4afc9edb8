"""The seeds of the kernels' dropout masks."""

import torch
from torch import Tensor

from fastattn.plans.operators import step_result


def dropout_seed(dropout_p: float, like: Tensor, drawn: Tensor | None = None) -> Tensor | None:
    """A fresh seed for one call's dropout mask, or None without dropout.

    It is drawn on the device from torch's generator, and outside the operator, which keeps
    `manual_seed`, checkpointing and CUDA graphs right. `drawn` is one of `dropout_seeds`, if the
    caller has one to spend.
    """
    if not dropout_p > 0:
        return None
    return _draw((1,), like) if drawn is None else drawn


def dropout_seeds(count: int, like: Tensor, drawn: Tensor | None = None) -> tuple[Tensor, ...]:
    """So many independent seeds from one launch, each for one call.

    They lie 16 bytes apart, since Triton compiles a kernel again for a pointer of other alignment.
    `drawn` is a (count, 2) tensor that `draw_seeds` fills.
    """
    return (_draw((count, 2), like) if drawn is None else drawn)[:, :1].unbind()


def draw_seeds(out: Tensor) -> None:
    """The numbers that `dropout_seeds` would draw now."""
    torch.randint(2**62, out.shape, out=out)


def _draw(shape: tuple[int, ...], like: Tensor) -> Tensor:
    return step_result(like, shape, torch.int64, torch.randint, 2**62, shape, device=like.device)
