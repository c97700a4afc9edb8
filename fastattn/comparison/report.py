"""What `compare` found, and its tables."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from fastattn.backend import Choice
    from fastattn.conversion.report import Part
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
NEAR_MISS = 2  # times what is allowed. Past it, rounding explains no miss.

Rows = dict[str, tuple[str, Callable[[float], str]]]  # a field of `Figures` -> its label and format


class Agreement(NamedTuple):
    """One tensor's errors against float64."""

    ours: Verdict
    stock: Verdict


class Figures(NamedTuple):
    """Of one pass. Times are in seconds. Only a GPU has `wall` and `gpu`."""

    launches: int | None = None
    saved_bytes: int | None = None  # for backward, parameters aside
    wall: float | None = None
    gpu: float | None = None  # with no wait for the host
    peak_bytes: int | None = None  # above the weights
    on_cpu: float | None = None  # on PyTorch's operators
    host: float | None = None  # what a GPU would wait for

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
    converted: bool = True  # if nothing was, nothing is judged or counted
    handovers: list[Choice] = field(default_factory=list)  # what ran on PyTorch's operators
    unplanned: list[str] = field(default_factory=list)  # why some layers run op by op
    agreements: dict[str, list[Agreement]] = field(default_factory=dict)  # by the setting judged
    near_misses: list[Verdict] = field(default_factory=list)  # in one pass, and not over all
    changed_padding: list[str] = field(default_factory=list)  # outputs that differ over padding
    origin: str | None = None  # where a difference begins
    stock: Figures = field(default_factory=Figures)
    ours: Figures = field(default_factory=Figures)
    advice: list[str] = field(default_factory=list)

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
        if not self.converted:
            yield "Nothing was converted: the model runs its own code, so nothing is compared."
            yield from _coverage(self.parts, [])
            return
        yield from self.notes
        yield from _coverage(self.parts, self.handovers)
        yield from (f"No plan: {reason}" for reason in self.unplanned)
        for setting, agreements in self.agreements.items():
            yield f"Error against float64, {setting}:"
            yield _agreement_table(agreements)
        yield from _costs(self.stock, self.ours)
        yield from self._verdict()
        if self.near_misses:
            yield (
                "These are near misses: each is over its limit in a single pass, and within it "
                "over all passes. Rounding on few tokens does that: more tokens tell if it is more."
            )
            yield from (f"- {miss}" for miss in self.near_misses)
        if self.changed_padding:
            yield (
                f"Over the padding, unpadding changes {', '.join(self.changed_padding)}. Those "
                "positions are left out of the verdict: if your code reads them, don't unpad."
            )
        if self.advice:
            yield "\nTo gain more:"
            yield from (f"- {line}" for line in self.advice)

    def _verdict(self) -> Iterator[Any]:
        from rich.text import Text

        misses = [
            (ours, setting)
            for setting, agreements in self.agreements.items()
            for ours, _ in agreements
            if not ours.ok
        ]
        names = [each.ours.name for each in next(iter(self.agreements.values()))]
        if misses:
            failures = {miss.name: f"{miss}, with {setting}" for miss, setting in misses}
            yield from list(failures.values())[:FAILURES_SHOWN]
            begins = f" The difference begins in {self.origin}." if self.origin else ""
            next_step = "`fastattn check` can find the kernel."
            if all(miss.error < NEAR_MISS * miss.allowed for miss, _ in misses):
                most = max(miss.error / miss.allowed for miss, _ in misses)
                next_step = (
                    f"It is a near miss, by at most {most:.2f} times what is allowed. A small "
                    "fault does that, and so can rounding on few tokens: more tokens tell which."
                )
            yield Text(
                f"fastattn disagrees with stock in {len(failures)} of {len(names)} tensors.{begins}"
                f" {next_step}",
                "bold red",
            )
            return
        gradients = sum(name.endswith(" gradient") for name in names)
        what = f"The outputs and all {gradients} gradients" if gradients else "The outputs"
        drops = not all(setting.startswith("dropout off") for setting in self.agreements)
        settings = "dropout off and on" if drops else "dropout off"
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
    yield result if parts else "\nThis model has no layer to fuse: see docs/functions.md."
    yield from (f"On PyTorch: {choice.op}, as {choice.reason}" for choice in handovers)


def _starred(name: str) -> str:
    return re.sub(r"(?<![^. ])\d+(?=\.|$)", "*", name)


def _agreement_table(agreements: list[Agreement]) -> Any:
    from fastattn.testing.tables import outcome, table, worst

    groups: defaultdict[str, dict[str, Agreement]] = defaultdict(dict)
    for each in agreements:
        name = each.ours.name
        label = next(label for words, label in GROUPS.items() if re.search(words, name.lower()))
        groups[label][name] = each
    result = table("", "stock", "fastattn", "allowed", "")
    for label, members in groups.items():
        ours, stock = members[worst(each.ours for each in members.values()).name]
        figures = (f"{error:.1e}" for error in (stock.error, ours.error, ours.allowed))
        result.add_row(label, *figures, outcome(ours.ok))
    return result


def _costs(stock: Figures, ours: Figures) -> Iterator[Any]:
    rows: Rows = {
        "launches": ("launches", "{:,}".format),
        "saved_bytes": ("saved for backward", _bytes),
        "wall": ("step time", _milliseconds),
        "gpu": ("of which the GPU works", _milliseconds),
        "peak_bytes": ("peak memory, above the weights", _bytes),
    }
    result = _side_by_side("One step", rows, stock, ours)
    if ours.pace is not None:
        result.add_row("the pace is set by", f"the {stock.pace}", f"the {ours.pace}")
    if result.row_count:
        yield result
    if ours.on_cpu is not None:
        rows = {
            "on_cpu": ("the step on PyTorch's operators", _milliseconds),
            "host": ("the host's share", _milliseconds),
        }
        yield _side_by_side("Timed on one CPU thread", rows, stock, ours)
        yield "Neither is a GPU's time." if ours.host is not None else "It is not a GPU's time."
        yield "- The step on PyTorch's operators is in float32, and runs no kernel."
    if ours.host is not None:
        yield (
            "- The host's share is the Python and the dispatching that a GPU would wait for: the "
            "same layers at a tiny width, with each kernel compiled for an H100 and then dropped.\n"
        )


def _side_by_side(title: str, rows: Rows, stock: Figures, ours: Figures) -> Any:
    from fastattn.testing.tables import table

    result = table(title, "stock", "fastattn", "stock / fastattn")
    for name, (label, show) in rows.items():
        before, after = getattr(stock, name), getattr(ours, name)
        if after is not None:
            result.add_row(
                label, show(before), show(after), f"{before / after:.2f}" if after else ""
            )
    return result


def _bytes(count: float) -> str:
    return f"{count / 1e6:,.1f} MB" if count >= 1e6 else f"{count / 1e3:.1f} kB"


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1000:,.2f} ms"
