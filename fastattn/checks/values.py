"""Checks on what tensors hold. They never make the host wait for a GPU, unless it is asked to.

On the CPU, and on any device under `torch.autograd.detect_anomaly()`, they raise ValueError.
"""

import numpy as np
import torch
from torch import Tensor

from fastattn import internals
from fastattn.backend import OpByOp, active_transform
from fastattn.plans.tensors import TracedTensor


def host_values(tensor: Tensor) -> np.ndarray | None:
    """The values, where reading them is free or asked for, and nothing is tracing the call."""
    if torch.compiler.is_compiling() or not (tensor.is_cpu or torch.is_anomaly_enabled()):
        return None
    if type(tensor) is TracedTensor:
        raise OpByOp("on the CPU it checks a tensor's values")
    if (
        type(tensor) is not Tensor
        or tensor.is_meta
        or active_transform()
        or internals.dispatch_mode_count()
        or (tensor.is_cuda and torch.cuda.is_current_stream_capturing())
    ):
        return None
    return tensor.clone().numpy(force=True)  # memory that NumPy shares can never be resized


def require(holds: Tensor, message: str) -> None:
    """All of `holds` is True. Where the host can't look, that is an assertion on the device."""
    if transform := active_transform():
        if transform != "torch.func" or torch.compiler.is_compiling():
            return  # a trace has no place for an assertion
        holds = torch.func.debug_unwrap(holds)  # all of vmap's batch: it can't map an assertion
    if (values := host_values(holds)) is None:
        internals.assert_async(holds.all() if holds.dim() else holds, message)
    elif not values.all():
        raise ValueError(message)


def check_range(
    name: str, tensor: Tensor, end: int, meaning: str, ignored: int | None = None
) -> None:
    """Each entry is from 0 to `end - 1`, or `ignored`. Where the host can't look, nothing runs."""
    if type(tensor) is TracedTensor and tensor.is_cpu:  # the plan looks on every call
        tensor.trace.call(None, check_range, name, tensor, end, meaning, ignored)
    elif (values := host_values(tensor)) is not None:
        _check_values(name, values, end, meaning, ignored)


def _check_values(
    name: str, values: np.ndarray, end: int, meaning: str, ignored: int | None = None
) -> None:
    out_of_range = values[((values < 0) | (values >= end)) & (values != ignored)]
    if out_of_range.size:
        raise ValueError(f"{name} must be from 0 to {end - 1}, {meaning}, got {out_of_range[0]}")


def check_packed(side: str, offsets: Tensor, longest: int, tokens: int) -> None:
    """`cu_seqlens_<side>` and `max_seqlen_<side>` describe sequences among so many tokens."""
    if (values := host_values(offsets)) is None:
        return
    name, lengths = f"cu_seqlens_{side}", np.diff(values)
    _check_values(name, values, tokens + 1, "the number of packed tokens")
    if (lengths < 0).any():
        at = lengths.argmin()
        raise ValueError(
            f"{name} must not decrease, got {values[at]} and then {values[at + 1]}: "
            "pass the running sum of the lengths, from 0"
        )
    if (lengths > longest).any():
        raise ValueError(
            f"max_seqlen_{side} must be at least the longest sequence in {name}, "
            f"{lengths.max()}, got {longest}"
        )
