"""Prints a run's speed-ups beside their targets.

python3 benchmarks/summary.py RESULTS.json [--all]
"""

import argparse
import json
from collections import Counter
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

# Spelled out, not imported: this script also runs where torch is not installed.
OURS, KERNELS, CAPTURED, STOCK = "fastattn", "kernels", "captured", "pytorch"
# What else a target can be set over: the fastest rival, a copy's rate, and STOCK's peak memory.
BEST, COPY, MEMORY = "best", "copy", "memory"
OVER = " over "  # a target under CAPTURED + OVER + STOCK is CAPTURED's, and not the subject's
NEVER_SLOWER = 0.95  # over STOCK, for every workload that sets no higher target
COLUMNS = {
    "gpu_ms": ".3f",
    "wall_ms": ".3f",
    "fresh_ms": ".3f",
    "tflop_s": ".1f",
    "gb_s": ".0f",
    "peak_mb": ".0f",
    "ceiling_share": ".0%",
}
CLOCKS = {"gpu_ms": "in GPU time", "wall_ms": "in wall time", "fresh_ms": "on new shapes"}

Rows = dict[str, dict]  # one workload's timed rows, by contender


class Comparison(NamedTuple):
    workload: str
    subject: str
    rival: str
    ratios: list[float]  # on each of CLOCKS that ran; one for COPY and MEMORY; none if unmeasured
    target: float | None
    agrees: bool = True  # whether both sides met the accuracy rule

    @property
    def over(self) -> str:
        return self.rival if self.subject == OURS else f"{self.rival} (by {self.subject})"

    @property
    def verdict(self) -> str:
        if self.ratios and not self.agrees:
            return "DISAGREES"
        if self.target is None or not self.ratios:
            return ""
        reached = [ratio >= self.target for ratio in self.ratios]
        if all(reached) or not any(reached):
            return "met" if reached[0] else "MISSED"
        clocks = [clock for clock, met in zip(CLOCKS.values(), reached, strict=False) if not met]
        return f"MISSED {' and '.join(clocks)}"


def timed_rows(run: dict) -> dict[str, Rows]:
    workloads: dict[str, Rows] = {name: {} for name in run["workloads"]}
    for row in run["rows"]:
        if "gpu_ms" in row:
            workloads[row["workload"]][row["contender"]] = row
    return workloads


def comparisons(run: dict) -> Iterator[Comparison]:
    """For each workload: over STOCK, over the fastest rival, and over whatever has a target."""
    for name, timed in timed_rows(run).items():
        rivals = [contender for contender in timed if contender not in (OURS, KERNELS, CAPTURED)]
        best = min(rivals, key=lambda contender: timed[contender]["gpu_ms"], default=BEST)
        plan = run["workloads"][name]
        targets: dict[tuple[str, str], float | None] = {(OURS, STOCK): NEVER_SLOWER}
        if rivals:
            targets.setdefault((OURS, best), None)
        for pair, target in plan["targets"].items():
            subject, _, rival = pair.rpartition(OVER)
            targets[subject or plan["subject"], best if rival == BEST else rival] = target
        for (subject, rival), target in targets.items():
            ratios = _ratios(timed, subject, rival, run["machine"])
            sides = subject, STOCK if rival == MEMORY else rival
            agrees = all(timed[side]["outcome"] == "passed" for side in sides if side in timed)
            yield Comparison(name, subject, rival, ratios, target=target, agrees=agrees)


def _ratios(timed: Rows, subject: str, rival: str, machine: dict) -> list[float]:
    ours, theirs = timed.get(subject), timed.get(STOCK if rival == MEMORY else rival)
    if ours is not None and rival == COPY:
        return [ours["gb_s"] / machine["copy_gb_s"]]
    if ours is None or theirs is None:
        return []
    fields = ["peak_mb"] if rival == MEMORY else [clock for clock in CLOCKS if clock in ours]
    return [theirs[field] / ours[field] for field in fields]


def summarize(run: dict, every_row: bool = False) -> Iterator[str]:
    machine, rows, workloads = run["machine"], run["rows"], timed_rows(run)
    yield ", ".join(f"{name} {machine[name]}" for name in ("gpu", "torch", "triton", "commit"))
    if any(workloads.values()):
        ceilings = machine["copy_gb_s"], machine["product_tflop_s"]
        yield "Ceilings: a copy {:,.0f} GB/s, a matmul {:,.0f} TFLOP/s".format(*ceilings)
        if machine.get("rehearsal"):
            yield "This was a rehearsal at tiny sizes, so its times mean nothing."
    else:
        yield "Nothing was timed." + " Without a GPU, a run rehearses." * (machine["gpu"] == "none")
    clocks = f"{'GPU':>6}{'wall':>6}{'fresh':>6}"
    yield f"{'speed-up':<26}{'GPU ms':>8}{'ceiling':>8}  {'over':<30}{clocks}  target"
    for name, group in groupby(comparisons(run), lambda comparison: comparison.workload):
        ours = workloads[name].get(OURS, {})
        lead = f"{name:<26}{cell(ours, 'gpu_ms'):>8}{cell(ours, 'ceiling_share'):>8}"
        for each in group:
            figures = "".join(f"{ratio:>6.2f}" for ratio in each.ratios) or "  unmeasured"
            target = "" if each.target is None else f"{each.target:>8.2f}"
            yield f"{lead:<42}  {each.over:<30}{figures:<18}{target}  {each.verdict}".rstrip()
            lead = ""
    if every_row and any(workloads.values()):
        yield from _figures(workloads)
    if run.get("choices"):
        yield from _choices(run["choices"])

    for row in rows:
        if row["outcome"] == "failed" or (every_row and row["outcome"] == "skipped"):
            yield f"{row['outcome'].upper()} {row['workload']}, {row['contender']}: {row['reason']}"
    yield ", ".join(f"{n} {outcome}" for outcome, n in Counter(r["outcome"] for r in rows).items())


def cell(row: dict, column: str) -> str:
    return format(row[column], COLUMNS[column]) if column in row else ""


def _figures(workloads: dict[str, Rows]) -> Iterator[str]:
    yield f"\n{'':<42}" + "".join(f" {column:>9}" for column in COLUMNS)
    for name, timed in workloads.items():
        for contender, row in timed.items():
            yield f"{name:<26}{contender:<16}" + "".join(f" {cell(row, c):>9}" for c in COLUMNS)


def _choices(choices: dict[str, dict]) -> Iterator[str]:
    yield f"\n{'choice':<39}{'default, then rivals':<36}the rival's speed-up on each call"
    for name, choice in choices.items():
        default, *rivals = choice["sides"]
        yield f"{name:<39}{default['value']!s:<36}{default['refusal'] or ''}".rstrip()
        for rival in rivals:
            pairs = zip(default["seconds"], rival["seconds"], strict=False)
            ratios = " ".join(f"{ours / theirs:5.2f}" for ours, theirs in pairs)
            yield f"{'':<39}{rival['value']!s:<36}{rival['refusal'] or ratios}"
    yield ""


def read(parser: argparse.ArgumentParser, path: Path) -> dict:
    """The run in a results file, or a usage error."""
    try:
        run = json.loads(path.read_text())
        list(summarize(run, every_row=True))
    except OSError as error:
        parser.error(f"can't read {path}: {error.strerror}")
    except (ValueError, KeyError, TypeError):
        parser.error(f"{path} was not written by pytest benchmarks --results=FILE")
    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("results", type=Path, help="written by pytest benchmarks --results=FILE")
    parser.add_argument("--all", action="store_true", help="add every contender's figures")
    options = parser.parse_args()
    print("\n".join(summarize(read(parser, options.results), options.all)))


if __name__ == "__main__":
    main()
