"""Processes for calls that may crash or hang, so that either costs one call and no more."""

import math
import multiprocessing
import os
import signal
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

import torch

MOST_JOBS = 16
GPU_BYTES_A_JOB = 3 * 2**30

Job = TypeVar("Job", bound=tuple)
Result = TypeVar("Result")


@dataclass(frozen=True)
class Lost:
    """In the place of a call's result."""

    reason: str
    hung: bool = False
    partial: Any = None  # from a call that returns this itself, to be rid of its process


class Workers:
    """Each process calls `prepare` once, as it starts. Leaving the block ends them all."""

    def __init__(self, prepare: Callable[[], object] | None = None) -> None:
        self._prepare = prepare
        self._idle: list[_Process] = []
        self._busy: dict[_Process, tuple[Any, float]] = {}  # with its job, and when that is due

    def __enter__(self) -> "Workers":
        return self

    def __exit__(self, *_: object) -> None:
        for process in (*self._idle, *self._busy):
            process.end()
        self._idle, self._busy = [], {}

    def map(
        self, function: Callable[..., Result], jobs: Iterable[Job], *, timeout: float,
        deadline: float = math.inf, at_once: int = 1, reuse: bool = True,
    ) -> Iterator[tuple[Job, Result | Lost]]:  # fmt: skip
        """Each job with its `function(*job)`, as it ends. No worker is busy after the last.

        A call is lost if it raises, kills its process, or takes `timeout` seconds. That process is
        not used again, since after a bad access all of its CUDA calls fail. At `deadline`, on the
        monotonic clock, the remaining jobs are dropped. Without `reuse` each call has a new
        process, which starts up during the call before it.
        """
        waiting = deque(jobs)
        while (waiting or self._busy) and time.monotonic() < deadline:
            while waiting and len(self._busy) < at_once:
                process = self._idle.pop() if self._idle else _Process(self._prepare)
                self._busy[process] = waiting[0], time.monotonic() + timeout
                process.send(function, waiting.popleft())
            if not reuse and not self._idle:
                self._idle.append(_Process(self._prepare))
            until = min(deadline, *(due for _, due in self._busy.values()))
            ready = wait([process.pipe for process in self._busy], until - time.monotonic())
            for process, (job, due) in list(self._busy.items()):
                if process.pipe in ready:
                    result = process.receive()
                elif time.monotonic() >= due:
                    result = Lost(f"no result within {timeout:.0f} s", hung=True)
                else:
                    continue
                del self._busy[process]
                if reuse and not isinstance(result, Lost):
                    self._idle.append(process)
                else:
                    process.end()
                yield job, result
        while self._busy:
            self._busy.popitem()[0].end()


def default_jobs() -> int:
    """One for each core, as far as the GPU has room."""
    room = torch.cuda.mem_get_info()[0] // GPU_BYTES_A_JOB
    return max(1, min(len(os.sched_getaffinity(0)), room, MOST_JOBS))


def end_group(leader: int) -> None:
    """Kill a process group: a compiler that outlived its parent would skew the next timing."""
    with suppress(ProcessLookupError):
        os.killpg(leader, signal.SIGKILL)


class _Process:
    def __init__(self, prepare: Callable[[], object] | None) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self._process: Any = context.Process(target=_serve, args=(theirs, prepare))
        self._process.start()
        theirs.close()

    def send(self, function: Callable[..., Any], arguments: Sequence[Any]) -> None:
        with suppress(ConnectionError):  # it has died, as `receive` will say
            self.pipe.send((function, arguments))

    def receive(self) -> Any:
        try:
            return self.pipe.recv()
        except (EOFError, ConnectionError):
            self._process.join(5)
            return Lost(f"its process died with status {self._process.exitcode}")

    def end(self) -> None:
        self._process.kill()
        end_group(self._process.pid)
        self._process.join()
        self.pipe.close()


def _end_with_parent() -> None:
    parent: Any = multiprocessing.parent_process()
    parent.join()
    end_group(os.getpid())


def _serve(pipe: Connection, prepare: Callable[[], object] | None) -> None:
    os.setsid()  # Ctrl-C is for the parent to handle
    threading.Thread(target=_end_with_parent, daemon=True).start()
    torch.set_num_threads(1)
    if prepare is not None:
        prepare()
    with suppress(EOFError, ConnectionError):  # the parent has gone
        while True:
            function, arguments = pipe.recv()
            try:
                result = function(*arguments)
            except Exception as error:  # whatever a compiler or a driver raises is the result
                traceback.print_exc(limit=-8)
                result = Lost(f"{type(error).__name__}: {error}".strip().partition("\n")[0][:300])
            pipe.send(result)
