"""The tables in which verdicts and figures are printed."""

import math
from collections.abc import Iterable

from rich import box
from rich.table import Table
from rich.text import Text

from fastattn.testing.accuracy import Verdict


def table(title: str, *headings: str) -> Table:
    """A column of labels, then columns of figures."""
    result = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    result.add_column(title)
    for heading in headings:
        result.add_column(heading, justify="right")
    return result


def outcome(ok: bool) -> Text:
    return Text("ok", "green") if ok else Text("FAIL", "bold red")


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    """A failure if there is one, and else the verdict nearest its limit."""
    return max(verdicts, key=lambda v: v.error / (v.allowed or 1) if v.ok else math.inf)
