"""An encoder's output, made ready for a decoder to attend to at every step."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastattn.checks.arguments import check_integers, check_tensors
from fastattn.checks.values import check_range
from fastattn.functional.decoder_step import Steps


class _Fields(NamedTuple):
    keys: Tensor  # (batch, source, dim), projected
    values: Tensor  # (batch, source, value dim)
    key_padding_mask: Tensor | None  # (batch, source)
    lengths: Tensor | None  # (batch,), for local alignment with padding


class AttentionMemory(_Fields):
    """What `prepare` returns, for that layer alone. Padding holds finite numbers."""

    # A memory that is built or copied by hand has none, as it may serve only one step.
    _steps: Steps | None = None

    def __getstate__(self) -> None:
        """A copy or a pickle has the fields alone."""

    def reorder(self, indices: Tensor) -> "AttentionMemory":
        """The memory of sentences `indices`, which may repeat some and drop others."""
        check_tensors({"memory": self.keys, "indices": indices}, {})
        check_integers("indices", indices)
        if indices.dim() != 1:
            raise ValueError(f"indices must have shape (new batch,), got {tuple(indices.shape)}")
        check_range("indices", indices, self.keys.shape[0], "the memory's sentences")
        keys = self.keys.index_select(0, indices)
        values = keys if self.values is self.keys else self.values.index_select(0, indices)
        mask, lengths = (None if t is None else t.index_select(0, indices) for t in self[2:])
        return for_many_steps(keys, values, mask, lengths)


def for_many_steps(
    keys: Tensor, values: Tensor, key_padding_mask: Tensor | None, lengths: Tensor | None
) -> AttentionMemory:
    """A memory whose gradient is made once for all the steps that attend to it."""
    memory = AttentionMemory(keys, values, key_padding_mask, lengths)
    if not torch.compiler.is_compiling():
        memory._steps = Steps(*memory)
    return memory
