"""Which path a call takes, the Triton kernels or the PyTorch reference, and why."""

import logging
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import metadata
from importlib.util import find_spec
from types import ModuleType
from typing import Any, Literal, NamedTuple, get_args

import torch
from torch import Tensor
from torch.torch_version import TorchVersion

from fastattn import checkpoints, internals
from fastattn.internals import constant_for_dynamo

Backend = Literal["auto", "triton", "reference"]

KERNEL_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
OLDEST_TRITON = "3.6"

logger = logging.getLogger("fastattn")


def _triton_obstacle() -> str | None:
    """Imports nothing: whether Triton interprets is settled when it is imported."""
    remedy = f"on Linux, run `pip install 'triton>={OLDEST_TRITON}'`"
    if find_spec("triton") is None:
        return f"Triton is not installed ({remedy})"
    try:
        version = metadata.version("triton")
    except metadata.PackageNotFoundError:  # ROCm's or XPU's, whose version their torch pins
        return None
    too_old = TorchVersion(version) < OLDEST_TRITON
    return f"Triton {version} is too old ({remedy})" if too_old else None


TRITON_OBSTACLE = _triton_obstacle()


class Choice(NamedTuple):
    """One entry of `explain()`."""

    op: str
    backend: str
    reason: str


class OpByOp(Exception):
    """Ends the trace of a call that is known to have no plan. The message is for `explain()`."""


class _Block:
    """An open `use_backend`. It equals only itself, so that it can leave in any order."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.is_compiled = torch.compiler.is_dynamo_compiling()  # so only the compiler knows of it
        self.checkpoints: list[object] = []  # those whose function opened it, and will again


# The last block decides, for every thread: DataParallel runs a model on threads of its own.
_blocks = [_Block("auto")]
listeners: dict[int, tuple[int, list[Choice]]] = {}  # each with the thread whose calls it lists
_private: dict[int, list[Choice]] = {}  # by thread
_on_reference: set[int] = set()  # threads
_probing = threading.Lock()


@contextmanager
def use_backend(backend: Backend) -> Iterator[None]:
    """Choose the backend of every call in the block, on every thread.

    "auto" takes the kernels on NVIDIA GPUs from Ampere on, and PyTorch elsewhere and where it is
    the faster. "triton" takes the kernels or raises with the reason. "reference" takes PyTorch.
    Of several open blocks, the one that was opened last decides. A checkpoint recomputes on the
    backend of its first pass, wherever `backward` is called.
    """
    if backend not in get_args(Backend):
        raise ValueError(f"backend must be 'auto', 'triton' or 'reference', got {backend!r}")
    block = _Block(backend)
    if not torch.compiler.is_compiling():
        block.checkpoints = [each.state for each in checkpoints.running()]
    _blocks.append(block)
    try:
        yield
    finally:
        _blocks.remove(block)


@contextmanager
def explain() -> Iterator[list[Choice]]:
    """Yield a list that gains an `(op, backend, reason)` for each eager call in the block.

    It lists this thread's calls, and those that a backward pass makes on autograd's own threads.

    Besides the operations, `op` may be one of these:

        plan        A layer, or one of its sublayers, runs op by op, so the host takes longer.
        layer       A layer keeps its own code.
        unpad       A stack runs packed, or why it runs padded.
        lengths     The lengths that were given aren't on the host, so the mask is read.
        cuda_graph  A stack replays a graph, or why it doesn't.
        generate    Why its steps run without a graph or a cache.
        tuning      A tile or a handover comes from the file of `fastattn tune`.
    """
    log: list[Choice] = []
    listeners[id(log)] = threading.get_ident(), log
    try:
        yield log
    finally:
        del listeners[id(log)]


@contextmanager
def in_private() -> Iterator[list[Choice]]:
    """Yield a list that gains this thread's choices, in place of `explain()`."""
    choices: list[Choice] = []
    _private[threading.get_ident()] = choices
    try:
        yield choices
    finally:
        del _private[threading.get_ident()]


@contextmanager
def on_reference() -> Iterator[None]:
    """This thread's calls take the reference, whatever the others have chosen."""
    _on_reference.add(threading.get_ident())
    try:
        yield
    finally:
        _on_reference.remove(threading.get_ident())


def current() -> Backend:
    if not torch.compiler.is_dynamo_compiling():
        return _current()
    return _blocks[-1].backend if _blocks[-1].is_compiled else _guarded.backend


def _current() -> Backend:
    if _on_reference and threading.get_ident() in _on_reference:
        return "reference"
    if not checkpoints.may_be_running():
        return _blocks[-1].backend
    blocks = _blocks.copy()
    for state, recomputes in checkpoints.running():
        inner = [block for block in blocks if any(state is each for each in block.checkpoints)]
        if not recomputes:
            state.fastattn_backend = [block for block in blocks if block not in inner][-1].backend
        elif hasattr(state, "fastattn_backend"):
            blocks = [_Block(state.fastattn_backend), *inner]
    return blocks[-1].backend


class _Guarded(ModuleType):
    """Dynamo doesn't trace into a module's attribute. It reads it again before each call."""

    backend = property(lambda _: _current())


_guarded: Any = _Guarded("fastattn.backend.guarded")


def may_launch(backend: Backend) -> bool:
    """False where no call can take the kernels. It is quick, and needs no tensor."""
    return torch.cuda.is_initialized() if backend == "auto" else backend == "triton"


def takes_kernels(op: str, tensor: Tensor, limit: str | None = None) -> bool:
    """Whether `op` runs on the kernels, given its main input. The choice goes to `explain()`.

    `limit` names what puts this call past the kernels' reach, if anything does.
    """
    backend = current()
    reason = _why_not(backend, tensor) or limit
    if reason is None:
        note(op, "triton", "requested" if backend == "triton" else "supported GPU")
        return True
    if backend == "triton":
        raise ValueError(f"{op} can't run on the triton backend: {reason}")
    fall_back(op, reason)
    return False


def fall_back(op: str, reason: str) -> None:
    """`op` is about to run on PyTorch's operators, where the trace of a plan can't follow it."""
    note(op, "reference", reason)
    if not torch.compiler.is_compiling() and threading.get_ident() in _private:
        raise OpByOp(f"its {op} runs on PyTorch's operators: {reason}")


def may_hand_over(tensor: Tensor) -> bool:
    """Whether a call that would take the kernels may go to PyTorch where that is the faster."""
    return current() == "auto" and _why_not("auto", tensor) is None


def reaches_kernels(tensor: Tensor) -> bool:
    """Whether calls on such a tensor take the kernels, their own limits aside. Logs nothing."""
    return _why_not(current(), tensor) is None


def active_transform() -> str | None:
    """The tracer or transform that runs this call, if it can follow neither a kernel nor a branch
    on a tensor's values. `torch.compile` and `torch.export` aren't among them: they see operators.
    """
    return _transform()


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
    if torch.compiler.is_dynamo_compiling():
        return
    if _private and threading.get_ident() in _private:
        _private[threading.get_ident()].append(Choice(op, backend, reason))
    elif listeners:
        for thread, log in listeners.copy().values():
            if thread == threading.get_ident() or _is_autograds_thread():
                log.append(Choice(op, backend, reason))


def _is_autograds_thread() -> bool:
    """It runs a backward pass, and Python didn't start it."""
    return internals.graph_task_id() != -1 and isinstance(
        threading.current_thread(), threading._DummyThread
    )


def _why_not(backend: Backend, tensor: Tensor) -> str | None:
    if backend == "reference":
        return "requested"
    if TRITON_OBSTACLE:
        return TRITON_OBSTACLE
    if tensor.dtype not in KERNEL_DTYPES:
        return f"the kernels take float16, bfloat16 and float32, not {tensor.dtype}"
    if backend == "auto" and (reason := _why_not_on(tensor.device)):
        return reason
    if transform := active_transform():
        return f"{transform} can't follow a Triton kernel, only the reference"
    return None


@constant_for_dynamo  # or it puts the first question in its graph, and answers the last with False
def _transform() -> str | None:
    if internals.has_functorch_transform():
        return "torch.func"
    traces = torch.jit.is_tracing()
    if not (traces or torch.compiler.is_exporting()):
        return None
    if "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export():
        return "torch.onnx.export"
    return "torch.jit.trace" if traces else None


@constant_for_dynamo  # or it traces past the cache
def _why_not_on(device: torch.device) -> str | None:
    return _device_obstacle(device)


@cache
def _device_obstacle(device: torch.device) -> str | None:
    if device.type != "cuda" or torch.version.hip:
        return f"the tensors are on {device}, not on an NVIDIA GPU"
    if torch.cuda.get_device_properties(device).major < 8:
        return "the GPU is older than Ampere"
    with _probing:  # so that several threads' first calls give one warning
        return _build_obstacle()


@cache
def _build_obstacle() -> str | None:
    from fastattn.kernels.common.toolchain import why_unable_to_build

    if reason := why_unable_to_build():
        logger.warning("fastattn is running on PyTorch's operators, not its kernels. %s", reason)
    return reason
