"""What the commands share: the types of flags, errors and progress."""

import argparse
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, RenderableColumn, TimeElapsedColumn

BAR_WIDTH = 20


class UsageError(Exception):
    """Something for the user to change. It is printed without a traceback."""


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1, got {text!r}")
    if int(text) >= 10**8:  # a weight's bytes would overflow torch's count of them
        raise argparse.ArgumentTypeError(f"must be below 100 million, got {text!r}")
    return int(text)


def probability(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 <= value < 1:
        raise argparse.ArgumentTypeError(f"must be at least 0 and below 1, got {text!r}")
    return value


def new_console(stderr: bool = False) -> Console:
    """File names and error messages hold brackets and colons, so nothing is read as markup."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


class _Activity:
    def __init__(self, label: str, launches: Sequence[str]) -> None:
        self.label, self.launches = label, launches

    def __rich__(self) -> str:
        if not self.launches:
            return self.label
        return f"{self.label}: launch {len(self.launches)}, {self.launches[-1]}"


@contextmanager
def working(label: str, launches: Sequence[str] = ()) -> Iterator[None]:
    """A spinner on stderr that follows a growing list of launches. A log gets one line."""
    console = new_console(stderr=True)
    if not console.is_terminal:
        console.print(f"{label} ...")
    with console.status(_Activity(label, launches)):
        yield


@contextmanager
def progress_bar(
    stages: Mapping[str, float], launches: Sequence[str] = ()
) -> Iterator[Callable[[str], None]]:
    """A bar on stderr, over `stages` in their order, each with its rough share of the time.

    It yields a function to call as a stage begins. Any may be skipped. A log gets a line for each.
    """
    console, activity = new_console(stderr=True), _Activity("", launches)
    columns = BarColumn(BAR_WIDTH), TimeElapsedColumn(), RenderableColumn(activity)
    total = sum(stages.values())
    # Drawing holds the GIL, which a timed step wants too.
    with Progress(
        *columns, console=console, transient=True, refresh_per_second=2, redirect_stdout=False,
        disable=not console.is_terminal,
    ) as bar:  # fmt: skip
        task = bar.add_task("", total=1)

        def begin(stage: str) -> None:
            done = sum(list(stages.values())[: list(stages).index(stage)]) / total
            activity.label = stage
            bar.update(task, completed=done, refresh=True)
            if not console.is_terminal:
                console.print(f"[{'#' * round(done * BAR_WIDTH):.<{BAR_WIDTH}}] {stage}")

        yield begin
