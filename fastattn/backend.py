"""Which path a call takes, the Triton kernels or the PyTorch reference, and why."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Literal, NamedTuple, get_args

import torch
from torch import Tensor

Backend = Literal["auto", "triton", "reference"]

KERNEL_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
HAS_TRITON = find_spec("triton") is not None


class Choice(NamedTuple):
    """One entry of `explain()`."""

    op: str
    backend: str
    reason: str


# Process-wide, not thread-local: checkpointing recomputes on autograd's own thread.
_backend: Backend = "auto"
_logs: dict[int, list[Choice]] = {}


@contextmanager
def use_backend(backend: Backend) -> Iterator[None]:
    """Choose the backend of every call in the block, on every thread.

    "auto" takes the kernels on NVIDIA cards from Ampere on, and PyTorch elsewhere and where it is
    the faster. "triton" takes the kernels or raises with the reason. "reference" takes PyTorch.
    """
    global _backend
    if backend not in get_args(Backend):
        raise ValueError(f"backend must be 'auto', 'triton' or 'reference', got {backend!r}")
    previous, _backend = _backend, backend
    try:
        yield
    finally:
        _backend = previous


@contextmanager
def explain() -> Iterator[list[Choice]]:
    """Yield a list that gains an `(op, backend, reason)` for each eager call in the block."""
    log: list[Choice] = []
    _logs[id(log)] = log
    try:
        yield log
    finally:
        del _logs[id(log)]


def takes_kernels(op: str, tensor: Tensor, limit: str | None = None) -> bool:
    """Whether `op` runs on the kernels, given its main input. The choice goes to `explain()`.

    `limit` names what puts this call past the kernels' reach, if anything does.
    """
    reason = _why_not(tensor, limit)
    if reason is None:
        note(op, "triton", "requested" if _backend == "triton" else "supported GPU")
        return True
    if _backend == "triton":
        raise ValueError(f"{op} can't run on the triton backend: {reason}")
    note(op, "reference", reason)
    return False


def may_hand_over(tensor: Tensor) -> bool:
    """Whether a call that would take the kernels may go to PyTorch where that is the faster."""
    return _backend == "auto" and reaches_kernels(tensor)


def reaches_kernels(tensor: Tensor) -> bool:
    """Whether calls on such a tensor take the kernels, their own limits aside. Logs nothing."""
    return _why_not(tensor, None) is None


def active_transform() -> str | None:
    """The tracer or transform that runs this call, if it can follow neither a kernel nor a branch
    on a tensor's values. `torch.compile` and `torch.export` aren't among them: they see operators.
    """
    if torch.compiler.is_compiling():
        return None
    if torch.jit.is_tracing():
        return "torch.jit.trace"
    return "torch.func" if torch._C._are_functorch_transforms_active() else None


def is_dtensor(tensor: object) -> bool:
    # By name: the module that defines the class takes a second to import.
    return type(tensor) is not Tensor and type(tensor).__name__ == "DTensor"


def check_local(name: str, tensor: Tensor) -> None:
    """A DTensor has no memory of its own, so a kernel would read from address zero."""
    if is_dtensor(tensor):
        raise TypeError(
            f"{name} is a DTensor, and fastattn takes ordinary tensors: pass its to_local() or its "
            "full_tensor(). Under FSDP, use a parameter inside the forward of its sharded module"
        )


def note(op: str, backend: str, reason: str) -> None:
    """Tell `explain()` of a choice. Compiled code tells nothing: it would recompile each time."""
    if not torch.compiler.is_compiling():
        for log in tuple(_logs.values()):
            log.append(Choice(op, backend, reason))


def _why_not(tensor: Tensor, limit: str | None) -> str | None:
    if _backend == "reference":
        return "requested"
    if not HAS_TRITON:
        return "Triton is not installed"
    if tensor.dtype not in KERNEL_DTYPES:
        return f"the kernels take float16, bfloat16 and float32, not {tensor.dtype}"
    if _backend == "auto":
        if not tensor.is_cuda or torch.version.hip:
            return f"the tensors are on {tensor.device}, not on an NVIDIA GPU"
        if torch.cuda.get_device_properties(tensor.device).major < 8:
            return "the GPU is older than Ampere"
    return limit
