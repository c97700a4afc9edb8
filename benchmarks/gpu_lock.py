"""Lets processes compile side by side, and still gives Inductor the GPU alone when it autotunes.

Inductor times its candidates, and caches the winner for the run that we measure. A winner picked
while others use the GPU may be slow, which would flatter us. So a process holds a file lock:
shared while it runs other kernels, exclusive while it runs Inductor's, and not at all while
`torch.compile` works on the CPU, which is most of the time.
"""

import fcntl
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any
from unittest import mock

import torch


class GpuLock:
    def __init__(self, file: IO[str]) -> None:
        self.file, self.mode = file, fcntl.LOCK_UN

    def switch(self, mode: int) -> None:
        if mode == self.mode:
            return
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
        fcntl.flock(self.file, mode)
        self.mode = mode

    def alone(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        before = self.mode
        self.switch(fcntl.LOCK_EX)
        try:
            return function(*args, **kwargs)
        finally:
            self.switch(before)


_held: list[GpuLock] = []


@contextmanager
def sharing_the_gpu(path: Path) -> Iterator[None]:
    from torch._inductor.runtime.benchmarking import benchmarker

    with path.open("a") as file:
        lock = GpuLock(file)
        lock.switch(fcntl.LOCK_SH)
        _held.append(lock)
        # Some choices, such as whether to pad a matmul, are timed in the middle of compiling.
        timed_alone = partial(lock.alone, benchmarker.benchmark_gpu)
        try:
            with mock.patch.object(benchmarker, "benchmark_gpu", timed_alone):
                yield
        finally:
            _held.clear()
            torch._dynamo.callback_handler.clear()
            lock.switch(fcntl.LOCK_UN)


def follow_the_compiler() -> None:
    """Call this after each `torch.compiler.reset()`, which drops the callbacks."""
    from torch._dynamo.callback import CallbackTrigger, on_compile_end, on_compile_start

    def switch(mode: int, event: Any) -> None:
        if event.callback_trigger in (CallbackTrigger.DYNAMO, CallbackTrigger.LAZY_BACKWARD):
            _held[0].switch(mode)

    if _held:
        on_compile_start(partial(switch, fcntl.LOCK_UN))
        on_compile_end(partial(switch, fcntl.LOCK_EX))
