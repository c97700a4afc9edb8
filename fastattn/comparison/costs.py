"""What a pass costs: launches and saved bytes, which are counted, and on a GPU time and memory."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.graph import get_gradient_edge
from torch.overrides import TorchFunctionMode

from fastattn import internals
from fastattn.bench import timing
from fastattn.comparison.call import Call
from fastattn.internals import TorchDispatchMode
from fastattn.testing import count_work
from fastattn.testing.launches import recorded_launches
from fastattn.testing.strict_interpreter import skipping

SECONDS = 0.5
MATMULS = torch.ops.aten.mm.default, torch.ops.aten.addmm.default


def step(model: nn.Module, call: Call) -> Callable[[], None]:
    """A forward pass, and in training a backward pass from the loss, or else from every output."""
    own = call.copied()
    incoming: dict[str, torch.Tensor] = {}

    def run() -> None:
        done = own.forward(model)
        if not incoming:
            roots = {name: t for name, t in done.outputs.items() if t.requires_grad}
            losses = {name: t for name, t in roots.items() if t.dim() == 0}
            with internals.without_dispatch_modes():
                incoming.update({n: torch.ones_like(t) for n, t in (losses or roots).items()})
        done.gradients(incoming)

    return run


@contextmanager
def without_values() -> Iterator[None]:
    """The interpreter's launches and the CPU's half-precision matmuls compute nothing."""
    with skipping(), _SkippedMatmuls():
        yield


def count(
    run: Callable[[], None], as_on_gpu: bool = False, planned: bool = True
) -> count_work.Cost:
    """`as_on_gpu` counts torch's attention as the fused operator that a GPU has."""
    if as_on_gpu:
        cost = _count(run, mode := _FusedAttention(), planned)
        if mode.was_needed:  # or the count is better without it, as a function mode ends plans
            return cost
    return _count(run, nullcontext(), planned)


def _count(run: Callable[[], None], mode: Any, planned: bool) -> count_work.Cost:
    with recorded_launches() as kernels, without_values():
        with count_work.observe(planned) as cost, mode:
            run()
    cost.launches.update(kernels)
    return cost


def time(run: Callable[[], None]) -> timing.Timing:
    return timing.measure(run, SECONDS)


class _SkippedMatmuls(TorchDispatchMode):
    """A CPU that emulates half precision takes up to a hundred times as long as in float32."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op in MATMULS and args[-1].is_cpu and args[-1].element_size() == 2:
            return args[-1].new_zeros(args[-2].shape[0], args[-1].shape[1])
        return op(*args, **kwargs or {})


class _FusedAttention(TorchFunctionMode):
    """With dropout or a learned bias the CPU's attention stores its scores, and a GPU's doesn't."""

    was_needed = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        if func is torch.autograd.backward and isinstance(args[0][0], torch.Tensor):
            with self:  # a checkpoint has to find the same attention. Edges don't come back here.
                return func(list(map(get_gradient_edge, args[0])), *args[1:], **kwargs)
        if func is F.multi_head_attention_forward and not kwargs["need_weights"]:
            self.was_needed |= args[10] > 0
            args = *args[:10], 0.0, *args[11:]  # dropout_p
        elif func is F.scaled_dot_product_attention:
            kwargs |= dict(zip(("attn_mask", "dropout_p", "is_causal"), args[3:], strict=False))
            mask, args = kwargs.get("attn_mask"), args[:3]
            is_learned = getattr(mask, "requires_grad", False)
            self.was_needed |= is_learned or kwargs.get("dropout_p", 0) > 0
            kwargs |= {"dropout_p": 0.0, "attn_mask": mask.detach() if is_learned else mask}  # type: ignore[union-attr]
        return func(*args, **kwargs)
