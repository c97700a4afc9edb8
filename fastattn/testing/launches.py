"""Proof that a kernel ran, on a GPU or in the interpreter alike."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock


@contextmanager
def recorded_launches() -> Iterator[list[str]]:
    """Yield a list that gains the name of each Triton kernel launched in the block."""
    from fastattn.kernels.common import device

    names: list[str] = []
    run = device._run

    def recording(kernel: Any, *rest: Any) -> None:
        names.append(kernel.fn.__name__)
        run(kernel, *rest)

    with mock.patch.object(device, "_run", recording):
        yield names
