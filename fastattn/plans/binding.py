"""A plan's program, found once for a run of calls that are alike, such as a decoder's steps.

A plan checks every argument of every call in Python. While no size changes, one call of the guard
that `torch.compile` uses for its tensors does most of that.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastattn import backend, internals
from fastattn.plans.plan import Plan, _counters, _may_replay, _settings


class Binding(NamedTuple):
    """A program for the tensors of one call, and for others that are laid out as those."""

    run: Callable[..., Any]  # of the tensors alone. It checks nothing, and runs below autograd.
    check: Callable[..., bool]
    alignments: list[tuple[int, int]]  # of the tensors that each call brings anew, by index

    def fits(self, tensors: Sequence[Tensor]) -> bool:
        _, check, alignments = self
        if not check(*tensors):
            return False
        for index, alignment in alignments:
            if tensors[index].data_ptr() % 16 != alignment:
                return False
        return True


def bind(plan: Plan, arguments: tuple, fresh: int) -> Binding | None:
    """None if the call can't be traced. What isn't a tensor stays as it is here, and so do the
    addresses of all but the first `fresh` tensors."""
    tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
    program, parameters = plan._find(_settings(backend.current()), (arguments, {}))
    if program is None or program.run is None:
        return None
    addresses = [tensor.data_ptr() for tensor in tensors]
    if not all(addresses):  # autograd has a tensor of zeros with no memory
        return None
    run = partial(program.run, *parameters[: -len(tensors)])
    return Binding(
        run, internals.layout_guard(*tensors), [(i, addresses[i] % 16) for i in range(fresh)]
    )


def may_bind() -> bool:
    """False where a differentiable plan would run op by op, and under saved-tensor hooks: what
    such calls save depends on the calls before them, which a checkpoint doesn't repeat."""
    if internals.saved_tensors_hooks(False) and not _counters:
        return False
    return backend.may_launch(backend.current()) and _may_replay(differentiable=True)


def settings(device_type: str) -> tuple:
    """The rest of what `may_bind` and a program without `tl.dot` depend on."""
    return (
        backend.current(),
        torch.is_grad_enabled(),
        internals.dispatch_mode_count(),
        internals.saved_tensors_hooks(False),
        internals.has_function_mode(),
        internals.has_dual_level(),
        internals.is_any_autocast_enabled() and torch.get_autocast_dtype(device_type),
        device_type == "cuda" and internals.cuda_device(),
    )
