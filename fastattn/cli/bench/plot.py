"""The report as a picture: rates on a GPU, and else the counted memory."""

from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fastattn.bench.runs import Row
from fastattn.cli.bench.flags import Request, spelled
from fastattn.cli.bench.report import PASS_NAMES
from fastattn.cli.terminal import UsageError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMATS = ".png", ".svg", ".pdf"
LABELS = {"tflop_s": "TFLOP/s", "gb_s": "GB/s", "peak_mb": "peak MB, counted"}


def check_format(path: Path) -> None:
    if path.suffix.lower() not in FORMATS:
        raise UsageError(f"--plot must end in {', '.join(FORMATS)}, got {path.name!r}")
    try:
        import matplotlib  # noqa: F401
    except ImportError:
        raise UsageError("--plot needs matplotlib: pip install matplotlib") from None


def draw(request: Request, rows: list[Row], gpu: str) -> "Figure":
    """A column for each pass, and a row for each shape and dtype. A sweep is lines, else bars."""
    from matplotlib.figure import Figure

    field = next((name for name in LABELS if any(name in row for row in rows)), "peak_mb")
    panels: defaultdict[tuple[str, str], list[Row]] = defaultdict(list)
    for row in rows:
        fixed = {name: size for name, size in row["sizes"].items() if name != request.swept}
        panels[f"{spelled(fixed)}, {row['dtype']}", row["pass"]].append(row)
    shapes, passes = (list(dict.fromkeys(each)) for each in zip(*panels, strict=True))
    names = dict.fromkeys(row["contender"] for row in rows if field in row)
    colours = {name: f"C{i}" for i, name in enumerate(names)}

    figure = Figure(figsize=(5.5 * len(passes), 4 * len(shapes)), layout="constrained")
    figure.suptitle(f"{request.operation}, {'nothing timed' if gpu == 'none' else gpu}")
    grid = figure.subplots(len(shapes), len(passes), squeeze=False)
    for (shape, which), members in panels.items():
        axes = grid[shapes.index(shape), passes.index(which)]
        axes.set_title(f"{shape}\n{PASS_NAMES[which]}", fontsize=10)
        axes.set_ylabel(LABELS[field])
        drawn = [row for row in members if field in row]
        if request.swept and drawn:
            _lines(axes, drawn, field, request.swept, colours)
        else:
            bars = {row["contender"]: row[field] for row in drawn}
            axes.bar(list(bars), list(bars.values()), color=[colours[name] for name in bars])
            axes.tick_params("x", labelrotation=30)
    return figure


def _lines(axes: Any, rows: list[Row], field: str, swept: str, colours: dict[str, str]) -> None:
    for name, colour in colours.items():
        points = sorted((r["sizes"][swept], r[field]) for r in rows if r["contender"] == name)
        if points:
            axes.plot(*zip(*points, strict=True), marker="o", color=colour, label=name)
    ticks = sorted({row["sizes"][swept] for row in rows})
    axes.set_xscale("log", base=2)
    axes.set_xticks(ticks, [f"{tick:,}" for tick in ticks])
    axes.minorticks_off()
    axes.set(xlabel=swept, ylim=(0, None))
    axes.legend(fontsize=8)
