"""An encoder with `unpad=True` leaves no results over its padding, so none may be attended to."""

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from fastattn.checks.layers import Masks, Names

_outputs = WeakTensorKeyDictionary()


def mark_skipped(output: Tensor) -> Tensor:
    if not torch.compiler.is_compiling():
        _outputs[output] = True
    return output


def check_masked(keys: Tensor, masks: Masks, names: Names) -> None:
    """It knows only the encoder's very output, and only in eager code."""
    if masks.padding is None and (masks.dense is None or masks.causal):
        if not torch.compiler.is_compiling() and keys in _outputs:
            raise ValueError(
                f"{names.key} comes from an encoder that skipped its padding, so those positions "
                f"hold no result: pass that encoder's padding mask as {names.padding}, or convert "
                "without unpad=True and token_budget"
            )
