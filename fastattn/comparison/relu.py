"""Keeps ReLU's kink out of a judgement.

Rounding can put a pre-activation on the other side of zero, where the derivative is 1 and not 0.
One such unit among a million moves float32 gradients by a thousand times their rounding error, and
neither side is wrong. So where a unit lies that near zero, the stock and float64 models take its
side from ours.
"""

from typing import Any

import torch
from torch import Tensor

from fastattn.comparison.dropout import IDLE_RATE
from fastattn.internals import TorchDispatchMode

RELUS = torch.ops.aten.relu.default, torch.ops.aten.relu_.default
ROWS_AT_ONCE = 2048
SAMPLED_ROWS = 8


class Recorder(TorchDispatchMode):
    """Keeps the result of each ReLU of a training pass, fused or not, as rows."""

    def __init__(self) -> None:
        super().__init__()
        self.results: list[Tensor] = []
        self.lacks_some = False  # without autograd, a fused one keeps nothing

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        if op in RELUS:
            self.results.append(_rows(result).clone())
        elif op is torch.ops.fastattn.feed_forward.default and "relu" in args[6:]:
            kept = result[1]
            if args[6] > IDLE_RATE:  # dropout has erased some of the units
                kept = op(*args[:5], None, 0.0, *args[7:])[1]
            if kept is None or not kept.numel():
                self.lacks_some = True
            else:
                self.results.append(kept)
        return result


class Replayer(TorchDispatchMode):
    """It finds our ReLU by its values, since a checkpoint runs some again, in another order."""

    def __init__(self, results: list[Tensor]) -> None:
        super().__init__()
        self._results = results

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        ours = _closest(_rows(args[0]), self._results) if op in RELUS else None
        if ours is None:
            return op(*args, **kwargs or {})
        x = _rows(args[0])
        is_active = _nearest(x.relu(), ours) > 0
        # Ours may have multiplied in TF32, or in half precision.
        reach = max(torch.finfo(ours.dtype).eps, 2.0**-10) ** 0.5 * x.float().square().mean().sqrt()
        least = torch.finfo(x.dtype).tiny
        nudged = torch.where(x.abs() < reach, torch.where(is_active, x.clamp(min=least), 0.0), x)
        nudged = nudged.view(args[0].shape)
        return op(args[0].copy_(nudged) if op is RELUS[1] else nudged)


def _rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1] if tensor.dim() and tensor.numel() else 1)


def _closest(rows: Tensor, results: list[Tensor]) -> Tensor | None:
    sample = rows[:: max(len(rows) // SAMPLED_ROWS, 1)].relu().float()

    def distance(result: Tensor) -> float:
        return float(torch.cdist(sample, result.float()).nan_to_num(torch.inf).amin(1).sum())

    fitting = [result for result in results if len(result) and result.shape[1] == rows.shape[1]]
    return min(fitting, key=distance, default=None)


def _nearest(rows: Tensor, ours: Tensor) -> Tensor:
    """Our row for each of these. Ours may be packed, and a row that they lack stands for itself."""
    wide, found = ours.float(), []
    for start in range(0, len(rows), ROWS_AT_ONCE):
        own = rows[start : start + ROWS_AT_ONCE].float()
        match = wide[start : start + ROWS_AT_ONCE]
        if match.shape != own.shape or not _are_close(own, match).all():
            match = wide[torch.cdist(own, wide).argmin(1)]
        found.append(torch.where(_are_close(own, match), match, own))
    return torch.cat(found)


def _are_close(rows: Tensor, others: Tensor) -> Tensor:
    return (rows - others).norm(dim=1, keepdim=True) <= 0.1 * rows.norm(dim=1, keepdim=True)
