"""The learning rate of "Attention Is All You Need": a linear warm-up, then a decay."""

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from fastattn.checks.arguments import check_int
from fastattn.checks.layers import check_positive


class WarmupLR(LRScheduler):
    """Rises linearly to the optimizer's own rate, then falls as `1 / sqrt(step)`.

    The paper's schedule is this one with `lr=(d_model * warmup_steps) ** -0.5`. Call `step()` after
    each of the optimizer's steps.

    Args:
        optimizer: Its learning rates are the peaks.
        warmup_steps: The step, counted from 1, that has the peak rate.
        total_steps: Decay linearly instead, to reach zero just after this step. That suits a short
            run whose length is known.
        last_epoch: As in torch's schedulers, where it counts calls of `step()`.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        warmup_steps: int = 4000,
        *,
        total_steps: int | None = None,
        last_epoch: int = -1,
    ) -> None:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"optimizer must be an Optimizer, got {type(optimizer).__name__}")
        check_int("last_epoch", last_epoch)
        if last_epoch < -1:
            raise ValueError(f"last_epoch must be -1 or more, got {last_epoch}")
        if last_epoch >= 0 and any("initial_lr" not in group for group in optimizer.param_groups):
            raise ValueError(
                f"last_epoch={last_epoch} resumes a schedule, but the optimizer has had none: "
                "load its state dict first"
            )
        check_positive(warmup_steps=warmup_steps)
        if total_steps is not None:
            check_positive(total_steps=total_steps)
            if total_steps < warmup_steps:
                raise ValueError(
                    f"total_steps must be at least warmup_steps = {warmup_steps}, got {total_steps}"
                )
        self.warmup_steps, self.total_steps = warmup_steps, total_steps
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float | Tensor]:
        step, warmup = self.last_epoch + 1, self.warmup_steps
        if step <= warmup:
            share = step / warmup
        elif self.total_steps is None:
            share = (warmup / step) ** 0.5
        else:
            share = max(self.total_steps + 1 - step, 0) / (self.total_steps + 1 - warmup)
        return [peak * share for peak in self.base_lrs]
