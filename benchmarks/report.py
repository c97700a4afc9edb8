"""Draws a run's tables and plots, losses as plainly as wins.

python -m benchmarks.report RESULTS.json OUTDIR
"""

import argparse
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from benchmarks import summary
from benchmarks.run_file import NOT_RUN
from benchmarks.summary import COLUMNS, COPY, KERNELS, OURS, Comparison

AHEAD, BEHIND = "#0072b2", "#d55e00"


def doubts(*rows: dict | None) -> str:
    """Why these rows' times may mislead, if they may."""
    timed = [row for row in rows if row is not None]
    checks = {row.get("check", NOT_RUN) for row in timed if row["contender"] in (OURS, KERNELS)}
    reasons = [
        "WRONG KERNELS" if check == "failed" else f"check {check}"
        for check in sorted(checks - {"passed"})
    ]
    if any(row["outcome"] == "failed" for row in timed):
        reasons.append("disagrees")
    if len({row.get("gpu_id") for row in timed}) > 1:
        reasons.append("two machines")
    return ", ".join(reasons)


def _doubts_on(run: dict, each: Comparison) -> str:
    timed = summary.timed_rows(run)[each.workload]
    return doubts(timed.get(each.subject), timed.get(each.rival)) if each.ratios else ""


def _title(run: dict) -> str:
    """A plot may be shown without its report."""
    timed = [row for row in run["rows"] if "gpu_ms" in row]
    return ": ".join(filter(None, [run["machine"]["gpu"], doubts(*timed)]))


def speed_ups(run: dict) -> Figure | None:
    """A bar for the worst of the clocks. On a log scale half is as long as double."""
    measured = [each for each in summary.comparisons(run) if each.ratios]
    if not measured:
        return None
    figure = Figure(figsize=(10, 1.5 + 0.2 * len(measured)), layout="constrained")
    axes = figure.subplots()
    for place, each in enumerate(measured):
        ratio = min(each.ratios)
        behind = ratio < (each.target if each.rival == COPY else 1)  # nothing outruns a copy
        axes.barh(place, ratio - 1, left=1, color=BEHIND if behind else AHEAD)
        if each.target is not None:
            axes.plot(each.target, place, "k|", markersize=11, markeredgewidth=2)
        axes.text(
            1.01, place, f"{ratio:.2f}  {each.verdict}", transform=axes.get_yaxis_transform(),
            va="center", size=8, color=BEHIND if "MISSED" in each.verdict else "black",
        )  # fmt: skip
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(measured)), [f"{c.workload} / {c.over}" for c in measured], size=8)
    axes.set_ylim(len(measured) - 0.4, -0.6)
    axes.set(title=_title(run), xlabel="speed-up, on the worst of the clocks")
    keys = [Patch(color=AHEAD, label="ahead"), Patch(color=BEHIND, label="behind")]
    keys.append(Line2D([], [], color="black", marker="|", linestyle="", label="target"))
    figure.legend(handles=keys, loc="outside upper center", ncols=3, frameon=False)
    return figure


def causal_lengths(run: dict) -> Figure | None:
    lines: dict[str, dict[str, list]] = defaultdict(lambda: defaultdict(list))
    for name, timed in summary.timed_rows(run).items():
        if match := re.fullmatch(r"causal_(forward|backward)_(\d+)k", name):
            for contender, row in timed.items():
                lines[match[1]][contender].append((int(match[2]), row["tflop_s"]))
    if not lines:
        return None
    figure = Figure(figsize=(10, 4), layout="constrained")
    names = list(dict.fromkeys(contender for each in lines.values() for contender in each))
    panels = figure.subplots(1, len(lines), sharey=True, squeeze=False)[0]
    for axes, (which, contenders) in zip(panels, lines.items(), strict=True):
        for name, points in contenders.items():
            style = {"color": f"C{names.index(name)}", "lw": 3 if name in (OURS, KERNELS) else 1}
            axes.plot(*zip(*sorted(points), strict=True), marker="o", label=name, **style)
        axes.axhline(run["machine"]["product_tflop_s"], color="black", ls=":", label="ceiling")
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:g}k")
        axes.set(title=f"Dense causal {which}, head dim 64", xlabel="length", ylim=(0, None))
    panels[0].set_ylabel("TFLOP/s")
    figure.suptitle(_title(run))
    keys = {line.get_label(): line for axes in panels for line in axes.lines}
    figure.legend(handles=list(keys.values()), loc="outside right upper", frameon=False)
    return figure


def markdown(run: dict, pictures: list[str]) -> Iterator[str]:
    yield "# Benchmark results"
    yield from _check(run)
    yield from _table("Machine", ["", ""], run["machine"].items())
    for picture in pictures:
        yield f"\n![{Path(picture).stem}]({picture})"
    comparisons = list(summary.comparisons(run))
    losses = [each for each in comparisons if _lost(each)]
    heading = ["Workload", "Over", "GPU", "Wall", "Fresh", "Target", "", "Doubts"]
    for title, chosen in ("Losses and missed targets", losses), ("Speed-ups", comparisons):
        yield from _table(title, heading, ([*_cells(c), _doubts_on(run, c)] for c in chosen))
    figures = [
        [name, contender, *(summary.cell(row, column) for column in COLUMNS), doubts(row)]
        for name, timed in summary.timed_rows(run).items()
        for contender, row in timed.items()
    ]
    yield from _table("Every contender", ["Workload", "Contender", *COLUMNS, "Doubts"], figures)
    fields = "workload", "contender", "outcome", "reason"
    absent = [[row[f] for f in fields] for row in run["rows"] if row["outcome"] != "passed"]
    yield from _table("Failed and skipped", [field.title() for field in fields], absent)


def _check(run: dict) -> Iterator[str]:
    yield "\n## `fastattn check`\n"
    if (check := run.get("check")) is None:
        yield "**Not run.** The benchmarks' own agreement has dropout off, so that is unchecked."
        return
    counts = f"{check['passed']} cases passed and {len(check['failed'])} failed"
    yield f"**{check['outcome'].capitalize()}.** {counts}."
    if check["failed"]:
        yield "\n**Our rows were timed on wrong kernels.** These cases failed:\n"
        yield from (f"- `{name}`" for name in check["failed"])


def _lost(each: Comparison) -> bool:
    return "MISSED" in each.verdict or (each.rival != COPY and min(each.ratios, default=1) < 1)


def _cells(each: Comparison) -> list[str]:
    ratios = [f"{ratio:.2f}" for ratio in each.ratios] or ["unmeasured"]
    target = "" if each.target is None else f"{each.target:.2f}"
    return [each.workload, each.over, *[*ratios, "", ""][:3], target, each.verdict]


def _table(title: str, heading: list[str], rows: Iterable[Iterable]) -> Iterator[str]:
    if rows := list(rows):
        yield f"\n## {title}\n"
        for row in (heading, ["---"] * len(heading), *rows):
            yield "| " + " | ".join(str(cell).replace("|", r"\|") for cell in row) + " |"


def write(run: dict, folder: Path) -> list[Path]:
    folder.mkdir(parents=True, exist_ok=True)
    written = []
    for draw in (speed_ups, causal_lengths):
        path = folder / f"{draw.__name__}.png"
        path.unlink(missing_ok=True)  # or an earlier run's plot would pass for this one's
        if (figure := draw(run)) is not None:
            figure.savefig(path, dpi=110)
            written.append(path)
    page = folder / "report.md"
    page.write_text("\n".join(markdown(run, [path.name for path in written])) + "\n")
    return [page, *written]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("results", type=Path, help="written by pytest benchmarks --results=FILE")
    parser.add_argument("folder", type=Path, help="gets report.md and the plots")
    options = parser.parse_args()
    run = summary.read(parser, options.results)
    try:
        print("Wrote", ", ".join(map(str, write(run, options.folder))))
    except OSError as error:
        parser.error(f"can't write in {options.folder}: {error.strerror}")


if __name__ == "__main__":
    main()
