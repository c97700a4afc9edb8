"""Proof that a kernel ran, on a GPU or in the interpreter alike."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def observed_launches(observer: Callable[[str, tuple], None]) -> Iterator[None]:
    """Call `observer` with the name and the grid of each Triton kernel launched in the block."""
    from fastattn.kernels.common.launching import observers

    observers.append(observer)
    try:
        yield
    finally:
        observers.remove(observer)


@contextmanager
def recorded_launches() -> Iterator[list[str]]:
    """Yield a list that gains the name of each Triton kernel launched in the block."""
    names: list[str] = []
    with observed_launches(lambda name, grid: names.append(name)):
        yield names
