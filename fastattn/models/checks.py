"""Checks on the models' settings and on the token ids that they are given."""

from collections.abc import Collection

import torch
from torch import Tensor

from fastattn.functional.arguments import check_tensors


def check_choice(name: str, given: object, choices: Collection[object]) -> None:
    if given not in tuple(choices):
        raise ValueError(f"{name} must be one of {tuple(choices)}, got {given!r}")


def check_tokens(name: str, tokens: Tensor, embedding: Tensor) -> None:
    """`tokens` are (batch, length) ids, beside the model. Their range costs a GPU a host read."""
    check_tensors({"the model": embedding, name: tokens}, {})
    if tokens.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} must hold int64 or int32 token ids, got {tokens.dtype}")
    if tokens.dim() != 2 or tokens.shape[0] == 0 or tokens.shape[1] == 0:
        raise ValueError(
            f"{name} must have shape (batch, length), with both 1 or more, "
            f"got {tuple(tokens.shape)}"
        )


def check_config(config: object, kind: type) -> None:
    if not isinstance(config, kind):
        raise TypeError(f"config must be a {kind.__name__}, got {type(config).__name__}")
