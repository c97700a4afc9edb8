"""The masks of a transformers model, described to the kernels instead of written out."""

import inspect
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor

from fastattn.reference.attention import Window

REFUSAL = (
    "this model reads the attention mask in its own code, so it can't use "
    "attn_implementation='fastattn': load it with attn_implementation='eager'"
)


class Packing(NamedTuple):
    """Where sequences start once the batch's rows are laid end to end, and the longest."""

    query_offsets: Tensor
    key_offsets: Tensor
    longest_query: int
    longest_key: int


@dataclass(frozen=True)
class Pattern:
    """A description of the mask, which the model passes around in the mask's place.

    It is deliberately not a tensor. Some models accept any implementation's name, never call it,
    and add the mask to their own scores: with a Pattern they raise instead of giving wrong results.
    """

    causal: bool = False
    window: Window | None = None
    padding: Tensor | None = None  # (batch, keys), True for padding
    cache_lengths: Tensor | None = None  # (batch,), where a static cache's keys end
    packing: Packing | None = None

    ndim = 4  # how transformers tells a finished mask from a tokenizer's

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"{REFUSAL} (it asked for .{name})")

    def __getitem__(self, index: Any) -> "Pattern":
        """Gemma 4 keeps only the last queries. A pattern counts from the last, so it holds."""
        if isinstance(index, tuple) and len(index) == 4 and all(type(i) is slice for i in index):
            bounds = [(part.start, part.stop, part.step) for part in index]
            whole = (None, None, None)
            if bounds == [whole, whole, (index[2].start, None, None), whole]:
                return self
        raise ValueError(REFUSAL)

    @classmethod
    def __torch_function__(cls, *arguments: Any, **keywords: Any) -> NoReturn:
        raise ValueError(REFUSAL)


def make_mask(*, attention_mask: Any = None, **request: Any) -> Pattern | Tensor:
    """transformers' mask interface: a `Pattern` if one describes the mask, or else a dense one."""
    if isinstance(attention_mask, Pattern):  # generate() makes it early, and the model asks again
        return attention_mask
    pattern = pattern_of(attention_mask, **request)
    return _dense(attention_mask, **request) if pattern is None else pattern


def pattern_of(
    attention_mask: Tensor | None,
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    mask_function: Any,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    local_size: int | None = None,
    allow_is_causal_skip: bool = True,
    allow_is_bidirectional_skip: bool | None = None,
    use_vmap: bool = False,
    config: Any = None,
    device: torch.device | str = "cpu",
    **_: Any,
) -> Pattern | None:
    # Not by way of the package itself, a lazy module that torch 2.11 can't trace.
    from transformers.masking_utils import (
        bidirectional_mask_function,
        causal_mask_function,
        prepare_padding_mask,
    )

    causal = allow_is_bidirectional_skip is None  # only bidirectional masks come with that flag
    if local_size is not None and (
        local_size != getattr(config, "sliding_window", None)
        or local_size == getattr(config, "attention_chunk_size", None)
    ):
        return None
    window = None
    if local_size is not None:
        window = (local_size - 1, 0) if causal else (local_size, local_size)

    # transformers allows skipping the mask only if nothing is laid over the pattern, and the model
    # needs no tensor.
    if not (allow_is_causal_skip or allow_is_bidirectional_skip):
        if use_vmap or attention_mask is not None:
            return None
        packing = _packing(mask_function, windowed=window is not None)
        return None if packing is None else Pattern(causal, window, packing=packing)
    plain = causal_mask_function if causal else bidirectional_mask_function
    if window is None and mask_function is not plain:
        return None

    cache_lengths = None
    end = q_offset + q_length - kv_offset  # of the queries, counted in keys
    if isinstance(end, Tensor):
        if causal:
            cache_lengths = end.expand(batch_size)
        elif window is not None:
            return None
    elif causal and end < kv_length:
        cache_lengths = torch.full((batch_size,), end, device=device)
    elif (causal or window is not None) and end != kv_length:
        return None

    padding = None
    if attention_mask is not None:
        real = prepare_padding_mask(attention_mask, kv_length, kv_offset)
        padding = real[:, kv_offset : kv_offset + kv_length].logical_not().expand(batch_size, -1)
    return Pattern(causal, window, padding, cache_lengths)


def _packing(mask_function: Any, windowed: bool) -> Packing | None:
    """The sequences that transformers found in `position_ids`, if they are the only overlay.

    It hands them over only inside the function, so anything unfamiliar there means a dense mask.
    Finding them has cost transformers a host sync, and this function adds two more.
    """
    if torch.compiler.is_compiling():
        return None
    parts = _closure(mask_function).get("mask_functions", ())
    makers = [getattr(f, "__qualname__", "").partition(".")[0] for f in (mask_function, *parts)]
    # transformers 5.27 wraps the causal or windowed pattern, and 5.17 leaves it bare.
    bare = "and_masks" if windowed else "causal_mask_function"
    if makers not in (
        ["and_masks", pattern, "packed_sequence_mask_function"]
        for pattern in ("remap_positions_for_packed_sequence", bare)
    ):
        return None
    sequences = _closure(parts[1]).get("packed_sequence_mask")  # (batch, length) of numbers
    if sequences is None:
        return None
    starts = F.pad(sequences.diff() != 0, (1, 0), value=True).flatten().nonzero().flatten()
    offsets = F.pad(starts, (0, 1), value=sequences.numel())
    longest = int(offsets.diff().max())
    return Packing(offsets, offsets, longest, longest)


def _closure(function: Any) -> Any:
    return inspect.getclosurevars(function).nonlocals if inspect.isfunction(function) else {}


def _dense(
    attention_mask: Tensor | None, *, dtype: torch.dtype = torch.float32, **request: Any
) -> Tensor:
    """A float mask, which every model's own code can read, as it can eager attention's.

    The kernels skip tiles of -inf, but a whole row of it would be NaN in such code.
    """
    from transformers.masking_utils import sdpa_mask

    request.update(allow_is_causal_skip=False, allow_is_bidirectional_skip=False)
    visible = sdpa_mask(attention_mask=attention_mask, **request)
    lowest = visible.new_full((), torch.finfo(dtype).min, dtype=dtype)
    return torch.where(visible, 0.0, torch.where(visible.any(-1, keepdim=True), -torch.inf, lowest))
