"""Prints each point's table as it comes, and keeps the JSON file up to date."""

import json
from collections import defaultdict
from functools import partial

from rich.table import Table
from rich.text import Text

from fastattn.bench.contenders import KERNELS, OURS
from fastattn.bench.points import Point
from fastattn.bench.runs import Row
from fastattn.cli.bench.flags import Request, spelled
from fastattn.cli.terminal import UsageError, new_console
from fastattn.files import write_whole
from fastattn.testing.machine import Machine
from fastattn.testing.tables import outcome, table

FORMAT = 1
PASS_NAMES = {"forward": "forward", "backward": "backward", "training": "forward and backward"}
# A row's field: its heading and its format.
TIMED = {
    "gpu_ms": ("GPU ms", ".3f"),
    "wall_ms": ("wall ms", ".3f"),
    "over_ours": ("/ ours", ".2f"),
    "tflop_s": ("TFLOP/s", ",.1f"),
    "gb_s": ("GB/s", ",.0f"),
    "ceiling_share": ("ceiling", ".0%"),
    "peak_mb": ("peak MB", ",.1f"),
}
COUNTED = {
    "launches": ("launches", ","),
    "saved_mb": ("saved MB", ",.2f"),
    "peak_mb": ("peak MB", ",.2f"),
}


class Report:
    def __init__(self, request: Request, machine: Machine, facts: dict[str, str]) -> None:
        self.request, self.machine, self.facts = request, machine, facts
        self.rows: list[Row] = []
        self.console = new_console()
        self.console.width = max(self.console.width, 120)  # or a narrow one would cut figures short
        self.say = partial(self.console.print, soft_wrap=True)
        self._told: set[str] = set()

        options = request.points[0].options | ({"tf32": True} if request.tf32 else {})
        self.options = options
        self.say(f"{request.operation}({', '.join(f'{k}={v!r}' for k, v in options.items())})")
        if machine.on_gpu:
            self.say(f"GPU: {facts['gpu']}; torch {facts['torch']}, triton {facts['triton']}")
        else:
            self.say("No GPU: the kernels run in Triton's interpreter. Nothing is timed.")
            self.say("Launches and memory are counted at the full sizes, as a GPU would run them.")

    def add(self, point: Point, rows: list[Row], ceilings: dict[str, dict[str, float]]) -> None:
        ours, dtype = rows[0], rows[0]["dtype"]
        for row in rows:
            if "gpu_ms" in row and "gpu_ms" in ours:
                row["over_ours"] = row["gpu_ms"] / ours["gpu_ms"]
        self.rows += rows
        if limits := ceilings.get(dtype):
            self._say_once(
                f"Ceilings in {dtype}: a matmul {limits['product_tflop_s']:,.0f} TFLOP/s, "
                f"a copy {limits['copy_gb_s']:,.0f} GB/s"
            )
        self.say(f"\n{spelled(point.sizes)}, {dtype}: {PASS_NAMES[point.which]}", style="bold")
        flops = f"{_figure(ours['flops'] / 1e9)} GFLOP of matmuls, " * bool(ours["flops"])
        self.say(f"Work: {flops}at least {_figure(ours['bytes'] / 1e6)} MB moved")
        if (sizes := ours.get("checked_sizes", point.sizes)) != point.sizes:
            large = "for the float64 formula" if self.machine.on_gpu else "to interpret"
            self.say(f"Too large {large}, so checked at {spelled(sizes)}")
        if ran := [row for row in rows if row["outcome"] != "skipped"]:
            self.console.print(self._table(ran))
        self._remarks(rows)
        if self.request.json:
            run = {"format": FORMAT, "operation": self.request.operation, "options": self.options}
            run |= {"seed": self.request.seed, "machine": self.facts, "ceilings": ceilings}
            text = json.dumps(run | {"rows": self.rows}, indent=1) + "\n"
            try:
                write_whole(self.request.json, text.encode())
            except OSError as error:
                raise UsageError(f"can't write {self.request.json}: {error.strerror}") from None

    def conclude(self) -> int:
        """The exit status. A rival that disagrees is marked in its table, and is not our fault."""
        ours = [row for row in self.rows if row["contender"] in (OURS, KERNELS)]
        if failed := sum(row["outcome"] == "failed" for row in ours):
            self.say(
                f"\nfastattn DISAGREES with float64 in {failed} of {len(ours)} checks. A miss by "
                "rounding goes away with another --seed, and a fault stays.",
                style="bold red",
            )
            return 1
        for row in ours:
            if row["outcome"] == "skipped" and row["contender"] == OURS:
                raise UsageError(f"{row['reason']} at {spelled(row['sizes'])}: lower --shape")
        self.say("\nfastattn agrees with float64 in every check.", style="green")
        return 0

    def _table(self, rows: list[Row]) -> Table:
        known = TIMED if self.machine.on_gpu else COUNTED
        columns = {name: each for name, each in known.items() if any(name in row for row in rows)}
        result = table("", "err/limit", *(heading for heading, _ in columns.values()))
        result.collapse_padding = True  # to fit in 80 columns
        for row in rows:
            share = f"{row['error'] / row['allowed']:.2f} " if row["outcome"] == "passed" else ""
            cells = (format(row[n], form) if n in row else "" for n, (_, form) in columns.items())
            result.add_row(row["contender"], Text(share) + outcome(bool(share)), *cells)
        return result

    def _remarks(self, rows: list[Row]) -> None:
        skipped = defaultdict(list)
        for row in rows:
            if row["outcome"] == "failed":
                self.say(f"{row['contender']} disagrees: {row['reason']}")
            elif row["outcome"] == "skipped":
                skipped[row["reason"]].append(row["contender"])
            if "note" in row:
                self.say(f"{row['contender']} {row['note']}")
        for reason, names in skipped.items():
            say = self.say if self.machine.on_gpu else self._say_once
            say(f"Skipped {', '.join(names)}: {reason}")

    def _say_once(self, line: str) -> None:
        if line not in self._told:
            self._told.add(line)
            self.say(line)


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
