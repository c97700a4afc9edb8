"""What a forward pass leaves to chance or to rounding: its dropout masks and its ReLUs' signs.

The pass itself is the one that users run. A kernel saves its dropout seed for backward, so a
saved-tensor hook sees it. Where PyTorch drops, on the reference backend or after a handover, a
function mode reveals the mask just before it is drawn.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fastattn.testing.revealed_masks import next_dropout_keep, next_sdpa_keep


class Recording(TorchFunctionMode):
    def __init__(self, tokens: int, hidden: int) -> None:
        super().__init__()
        self.tokens, self.hidden = tokens, hidden
        self.draws: list[Tensor] = []  # for each dropout: a kernel's seed, or PyTorch's bool mask
        self.active_units: list[Tensor] = []  # for each ReLU: where its derivative is 1
        self._seen: set[int] = set()  # addresses that hold no new ReLU output

    @contextmanager
    def watching(self) -> Iterator[None]:
        with self, torch.autograd.graph.saved_tensors_hooks(self._note_saved, _unchanged):
            yield

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.dropout and kwargs["training"] and kwargs["p"] > 0:
            reveal: Callable[..., Tensor] = next_dropout_keep
        elif func is F.scaled_dot_product_attention and _sdpa_rate(*args, **kwargs) > 0:
            reveal = next_sdpa_keep
        else:
            return func(*args, **kwargs)
        # What these save, a seed or a mask of PyTorch's own, must not be taken for ours.
        with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, _unchanged):
            self.draws.append(reveal(func, *args, **kwargs))
            result = func(*args, **kwargs)
        if self._is_hidden(result):
            self._seen.add(result.data_ptr())
        return result

    def _note_saved(self, saved: Tensor) -> Tensor:
        saved = saved.detach()
        if saved.dtype == torch.int64 and saved.shape == (1,):
            self.draws.append(saved)
        elif self._is_hidden(saved) and saved.data_ptr() not in self._seen:
            self._seen.add(saved.data_ptr())
            self.active_units.append(saved > 0)
        return saved

    def _is_hidden(self, tensor: Tensor) -> bool:
        """Whether `tensor` could be the output of a feed-forward block's ReLU."""
        return (
            tensor.is_floating_point()
            and tensor.dim() in (2, 3)
            and (tensor.numel(), tensor.shape[-1]) == (self.tokens * self.hidden, self.hidden)
            and not (tensor < 0).any()
        )


def _sdpa_rate(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, dropout_p: float = 0.0,
    *_: Any, **__: Any,
) -> float:  # fmt: skip
    return dropout_p


def _unchanged(saved: Tensor) -> Tensor:
    return saved
