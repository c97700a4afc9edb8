"""Reading a layer's masks, and spelling them out for code that isn't ours."""

import torch
from torch import Tensor

from fastattn.backend import active_transform
from fastattn.checks.arguments import FLOATS
from fastattn.checks.layers import Masks
from fastattn.reference.tracing import has_values

HIDING = -1e4  # a mask this low leaves a key no weight, as -1e9 and `finfo.min` are meant to


def with_hint(
    dense: Tensor | None, padding: Tensor | None, hint: bool, is_applied: bool = False
) -> Masks:
    """As in torch, the hint stands for the mask unless there is a padding mask.

    Beside one, or if it `is_applied` for another cause, the mask counts. It may hold a bias too.
    """
    if hint and dense is not None and (padding is not None or is_applied):
        return Masks(dense, padding, False, overruled=True)
    return Masks(dense, padding, hint)


def dense_masks(*all_masks: Masks) -> list[Tensor]:
    """The attention masks that came with no causal hint."""
    return [masks.dense for masks in all_masks if masks.dense is not None and not masks.hint]


def hinted_masks(*all_masks: Masks) -> list[Tensor]:
    """Those that came with the hint, and have to be applied unless they hold nothing else."""
    return [masks.dense for masks in all_masks if masks.dense is not None and masks.overruled]


def hidden(mask: Tensor) -> Tensor:
    return mask if mask.dtype == torch.bool else mask <= HIDING


def differs_from_causal(mask: Tensor) -> Tensor:
    """A scalar on the mask's device."""
    return (mask != causal_mask((mask.shape[-2], mask.shape[-1]), mask.dtype, mask.device)).any()


def unread_dropped(masks: Masks) -> Masks:
    """Without the mask that a causal hint stands for, so that no plan has to check it."""
    return Masks(None, masks.padding, True) if masks.causal else masks


def additive(mask: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    """A bool mask as 0 and -inf. Any other is returned as it is."""
    if mask is None or mask.dtype != torch.bool:
        return mask
    return torch.where(mask, -torch.inf, mask.new_zeros((), dtype=dtype))


def spelled_out(masks: Masks, query: Tensor, key: Tensor, batch_first: bool) -> Masks:
    """The masks for code that isn't ours, where a causal hint needs its mask beside it."""
    if not masks.causal or masks.dense is not None:
        return masks
    dtype = query.dtype if masks.padding is None else masks.padding.dtype
    shape = length(query, batch_first), length(key, batch_first)
    return Masks(causal_mask(shape, dtype, query.device), masks.padding, True)


def as_floats(masks: Masks, dtype: torch.dtype) -> Masks:
    """The masks as torch's encoder and its layer hand them down."""
    return Masks(additive(masks.dense, dtype), additive(masks.padding, dtype), *masks[2:])


def length(sequences: Tensor, batch_first: bool) -> int:
    return sequences.shape[-2 if batch_first else 0]


def is_causal_mask(mask: Tensor, size: int) -> bool:
    """Whether `mask` is known to be the square causal mask. This is one host sync.

    Where the host can't read, or the mask is being learned, the answer is False: it is then applied
    like any other mask, with the same result.
    """
    if why_unreadable(mask) or mask.shape != (size, size):
        return False
    return torch.equal(mask, causal_mask((size, size), mask.dtype, mask.device))


def why_unreadable(mask: Tensor) -> str | None:
    """Why the host may not choose a path by the values of `mask`."""
    if torch.compiler.is_compiling():
        return "a traced call can't read a mask"
    if transform := active_transform():
        return f"a call under {transform} can't read a mask"
    if type(mask) not in (Tensor, torch.nn.Parameter) or mask.is_meta or not _is_dense(mask):
        return "the mask is not an ordinary tensor"
    if not has_values(mask):
        return "a traced call can't read a mask"
    if not (mask.dtype == torch.bool or mask.dtype in FLOATS):
        return "the mask is neither bool nor floating-point"
    if mask.requires_grad:
        return "the mask requires a gradient"
    if mask.is_cuda and torch.cuda.is_current_stream_capturing():
        return "a CUDA graph capture can't read a mask"
    return None


def _is_dense(mask: Tensor) -> bool:
    return mask.layout is torch.strided and not mask.is_nested


def causal_mask(shape: tuple[int, int], dtype: torch.dtype, device: torch.device) -> Tensor:
    masked = True if dtype == torch.bool else -torch.inf
    return torch.full(shape, masked, dtype=dtype, device=device).triu(1)
