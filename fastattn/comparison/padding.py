"""Which positions of an output unpadding has changed. Those are named, and the rest are judged."""

from collections.abc import Callable

from torch import Tensor


def skipped(
    ours: Tensor, exact: Tensor, paddings: list[Tensor], agrees_at: Callable[[Tensor], bool]
) -> Tensor | None:
    """A mask that broadcasts to the output, or None if no position has to be left out.

    It is the padding that explains most of the error, or a part of it if the rest `agrees_at`.
    """
    if ours.shape != exact.shape:
        return None
    fitting = [
        mask.view(*mask.shape, *[1] * (ours.dim() - 2)).to(ours.device)
        for padding in paddings
        for mask in (padding, padding.t().contiguous())
        if mask.shape == ours.shape[:2]
    ]
    if not fitting:
        return None
    errors = ours.double() - exact.double()
    most = min(fitting, key=lambda mask: float(errors.masked_fill(mask, 0).norm()))
    if agrees_at(most):
        return None
    parts = [mask for mask in fitting if not (mask & ~most).any() and agrees_at(most & ~mask)]
    return min(parts, key=lambda mask: int(mask.sum()), default=most)
