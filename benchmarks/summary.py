"""Prints a run's speed-ups beside their targets.

python3 benchmarks/summary.py RESULTS.json [--all]
"""

import argparse
import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

OURS, KERNELS, STOCK = "fastattn", "kernels", "pytorch"
BEST, COPY = "best", "copy"  # what else a target can be set over: the fastest rival, and a copy

Rows = dict[str, dict]  # one workload's, by contender


def summarize(run: dict, every_row: bool = False) -> Iterator[str]:
    machine, rows = run["machine"], run["rows"]
    yield ", ".join(f"{name} {machine[name]}" for name in ("gpu", "torch", "triton", "commit"))
    workloads: dict[str, Rows] = defaultdict(dict)
    for row in rows:
        workloads[row["workload"]][row["contender"]] = row

    if not any("gpu_ms" in row for row in rows):
        yield "Nothing was timed." + (
            " Without a GPU, a run rehearses." * (machine["gpu"] == "none")
        )
    else:
        ceilings = machine["copy_gb_s"], machine["product_tflop_s"]
        yield "Ceilings: a copy {:,.0f} GB/s, a product {:,.0f} TFLOP/s".format(*ceilings)
        yield f"{'speed-up':<26}{'GPU ms':>8}  {'over':<18}{'GPU':>6}{'wall':>6}{'target':>8}"
        for name, entries in workloads.items():
            yield from _speed_ups(name, entries, machine["copy_gb_s"])
        if every_row:
            yield from _figures(workloads)

    for row in rows:
        if row["outcome"] == "failed" or (every_row and row["outcome"] == "skipped"):
            yield f"{row['outcome'].upper()} {row['workload']}, {row['contender']}: {row['reason']}"
    yield ", ".join(f"{n} {outcome}" for outcome, n in Counter(r["outcome"] for r in rows).items())


def _speed_ups(name: str, entries: Rows, copy_gb_s: float) -> Iterator[str]:
    timed = {contender: row for contender, row in entries.items() if "gpu_ms" in row}
    ours = timed.pop(OURS, None)
    timed.pop(KERNELS, None)  # not a rival
    if ours is None:
        yield f"{name:<26}  unmeasured"
        return
    targets = ours["targets"]
    best = min(timed, key=lambda contender: timed[contender]["gpu_ms"], default=STOCK)
    rivals = dict.fromkeys((STOCK, best)) | {
        best if r == BEST else r: t for r, t in targets.items()
    }
    lead = f"{name:<26}{ours['gpu_ms']:>8.3f}"
    for rival, target in rivals.items():
        if rival == COPY:
            ratios = [ours["gb_s"] / copy_gb_s]
        elif rival in timed:
            ratios = [timed[rival][clock] / ours[clock] for clock in ("gpu_ms", "wall_ms")]
        else:
            ratios = []
        figures = "".join(f"{ratio:>6.2f}" for ratio in ratios) or "  unmeasured"
        verdict = "" if target is None else f"{target:>8.2f}  {_verdict(ratios, target)}"
        yield f"{lead:<34}  {rival:<18}{figures:<12}{verdict}".rstrip()
        lead = ""


def _verdict(ratios: list[float], target: float) -> str:
    reached = [ratio >= target for ratio in ratios]
    if all(reached):
        return "met" if reached else ""
    if not any(reached):
        return "MISSED"
    return "MISSED in wall time" if reached[0] else "MISSED in GPU time"


def _figures(workloads: dict[str, Rows]) -> Iterator[str]:
    columns = {"gpu_ms": ".3f", "wall_ms": ".3f", "tflop_s": ".1f", "gb_s": ".0f", "peak_mb": ".0f"}
    yield f"\n{'':<38}" + "".join(f"{column:>9}" for column in columns)
    for name, entries in workloads.items():
        for contender, row in entries.items():
            if "gpu_ms" in row:
                cells = (format(row[c], form) if c in row else "" for c, form in columns.items())
                yield f"{name:<26}{contender:<12}" + "".join(f"{cell:>9}" for cell in cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("results", type=Path, help="written by pytest benchmarks --results=FILE")
    parser.add_argument("--all", action="store_true", help="add every contender's figures")
    options = parser.parse_args()
    try:
        lines = list(summarize(json.loads(options.results.read_text()), options.all))
    except OSError as error:
        parser.error(f"can't read {options.results}: {error.strerror}")
    except (ValueError, KeyError, TypeError):
        parser.error(f"{options.results} was not written by pytest benchmarks --results=FILE")
    print("\n".join(lines))


if __name__ == "__main__":
    main()
