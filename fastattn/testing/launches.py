"""Proof that a kernel ran, on a GPU or in the interpreter alike."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock


@contextmanager
def recorded_launches() -> Iterator[list[str]]:
    """Yield a list that gains the name of each Triton kernel launched in the block."""
    from triton.runtime.jit import KernelInterface

    names: list[str] = []
    bind = KernelInterface.__getitem__

    def recording(kernel: Any, grid: Any) -> Any:
        names.append(kernel.fn.__name__)
        return bind(kernel, grid)

    with mock.patch.object(KernelInterface, "__getitem__", recording):
        yield names
