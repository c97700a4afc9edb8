"""What `compare` found, and its tables."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from fastattn.backend import Choice
    from fastattn.nn.coverage import Part
    from fastattn.testing.accuracy import Verdict

HOST_BOUND = 1.15  # wall time over the GPU's
# A result's row in the table, by the first of these that its name matches.
GROUPS = {
    "^output(?!.* gradient)": "output",
    "norm|ln_|_ln": "LayerNorm gradients",
    "attn|attention": "attention gradients",
    "linear|dense|fc|mlp|ffn": "feed-forward gradients",
    "": "other gradients",
}
FAILURES_SHOWN = 10


class Agreement(NamedTuple):
    """One tensor's errors against float64."""

    ours: Verdict
    stock: Verdict


class Figures(NamedTuple):
    """Of one pass. Times are in seconds, and only a GPU has them."""

    launches: int | None = None
    saved_bytes: int | None = None  # for backward, parameters aside
    wall: float | None = None
    gpu: float | None = None  # with no wait for the host
    peak_bytes: int | None = None  # above the weights

    @property
    def pace(self) -> str | None:
        """Which of the two the other waits for: "host" or "GPU"."""
        if self.wall is None or self.gpu is None:
            return None
        return "host" if self.wall > HOST_BOUND * self.gpu else "GPU"


@dataclass(frozen=True, repr=False)
class Comparison:
    """`agrees` is the verdict, and printing gives the tables."""

    notes: list[str]  # on how it was measured
    parts: list[Part]  # each attention and layer, and how much of it is fused
    handovers: list[Choice]  # what ran on PyTorch's operators, and why
    agreements: dict[str, list[Agreement]]  # by the setting that was judged
    origin: str | None  # where a difference begins
    stock: Figures
    ours: Figures
    advice: list[str]

    @property
    def agrees(self) -> bool:
        return all(each.ours.ok for group in self.agreements.values() for each in group)

    def __repr__(self) -> str:
        from rich.console import Console

        console = Console(markup=False, emoji=False, highlight=False, width=100, color_system=None)
        with console.capture() as captured:
            console.print(self)
        return "\n".join(line.rstrip() for line in captured.get().splitlines())

    def __rich_console__(self, console: Any, options: Any) -> Iterator[Any]:
        yield from self.notes
        yield from _coverage(self.parts, self.handovers)
        for setting, agreements in self.agreements.items():
            yield _agreement_table(agreements, setting)
        yield from _costs(self.stock, self.ours)
        yield from self._verdict()
        if self.advice:
            yield "\nTo gain more:"
            yield from (f"- {line}" for line in self.advice)

    def _verdict(self) -> Iterator[Any]:
        from rich.text import Text

        failures: dict[str, str] = {}
        for setting, agreements in self.agreements.items():
            for ours, _ in agreements:
                if not ours.ok:
                    failures.setdefault(ours.name, f"{ours}, with {setting}")
        names = [each.ours.name for each in next(iter(self.agreements.values()))]
        if failures:
            yield from list(failures.values())[:FAILURES_SHOWN]
            begins = f" The difference begins in {self.origin}." if self.origin else ""
            yield Text(
                f"fastattn disagrees with stock in {len(failures)} of {len(names)} tensors.{begins}"
                " `fastattn check` can find the kernel.",
                "bold red",
            )
            return
        gradients = sum(name.endswith(" gradient") for name in names)
        what = f"The outputs and all {gradients} gradients" if gradients else "The outputs"
        settings = "dropout off and on" if len(self.agreements) > 1 else "dropout off"
        yield Text(f"{what} agree, with {settings}.", "green")


def _coverage(parts: list[Part], handovers: list[Choice]) -> Iterator[Any]:
    from fastattn.testing.tables import table

    groups = defaultdict(list)
    for part in parts:
        groups[_starred(part.name), _starred(part.obstacle or "fused")].append(part)
    result = table("Modules", "count")
    result.add_column("")
    for (pattern, state), members in groups.items():
        if len(members) == 1:
            pattern, state = members[0].name, members[0].obstacle or state
        result.add_row(pattern or "the model", str(len(members)), state)
    yield result if parts else "\nThis model has no layer for convert to fuse: see docs/recipes.md."
    yield from (f"On PyTorch: {choice.op}, as {choice.reason}" for choice in handovers)


def _starred(name: str) -> str:
    return re.sub(r"(?<![^. ])\d+(?=\.|$)", "*", name)


def _agreement_table(agreements: list[Agreement], setting: str) -> Any:
    from fastattn.testing.tables import outcome, table, worst

    groups: defaultdict[str, dict[str, Agreement]] = defaultdict(dict)
    for each in agreements:
        name = each.ours.name
        label = next(label for words, label in GROUPS.items() if re.search(words, name.lower()))
        groups[label][name] = each
    result = table(f"Error against float64, {setting}", "stock", "fastattn", "allowed", "")
    for label, members in groups.items():
        ours, stock = members[worst(each.ours for each in members.values()).name]
        figures = (f"{error:.1e}" for error in (stock.error, ours.error, ours.allowed))
        result.add_row(label, *figures, outcome(ours.ok))
    return result


def _costs(stock: Figures, ours: Figures) -> Iterator[Any]:
    from fastattn.testing.tables import table

    rows: dict[str, tuple[str, Callable[[float], str]]] = {
        "launches": ("launches", "{:,}".format),
        "saved_bytes": ("saved for backward", _megabytes),
        "wall": ("step time", _milliseconds),
        "gpu": ("of which the GPU works", _milliseconds),
        "peak_bytes": ("peak memory, above the weights", _megabytes),
    }
    result = table("One step", "stock", "fastattn", "stock / fastattn")
    for field, (label, show) in rows.items():
        before, after = getattr(stock, field), getattr(ours, field)
        if after is not None:
            result.add_row(
                label, show(before), show(after), f"{before / after:.2f}" if after else ""
            )
    if ours.pace is not None:
        result.add_row("the pace is set by", f"the {stock.pace}", f"the {ours.pace}")
    if result.row_count:
        yield result


def _megabytes(count: float) -> str:
    return f"{count / 1e6:,.1f} MB"


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1000:.2f} ms"
