"""The seeds of the kernels' dropout masks."""

import torch
from torch import Tensor


def dropout_seed(
    dropout_p: float, device: torch.device, drawn: Tensor | None = None
) -> Tensor | None:
    """A fresh seed for one call's dropout mask, or None without dropout.

    It is drawn on the device from torch's generator, and outside the operator, which keeps
    `manual_seed`, checkpointing and CUDA graphs right. `drawn` is one of `dropout_seeds`, if the
    caller has one to spend.
    """
    if not dropout_p > 0:
        return None
    return torch.randint(2**62, (1,), device=device) if drawn is None else drawn


def dropout_seeds(count: int, device: torch.device) -> tuple[Tensor, ...]:
    """So many independent seeds from one launch, each for one call.

    They lie 16 bytes apart, since Triton compiles a kernel again for a pointer of other alignment.
    """
    return torch.randint(2**62, (count, 2), device=device)[:, :1].unbind()
