"""Everything that needs a GPU, in the order of its worth, with no network and no install.

    python -m benchmarks.on_gpu OUT [STAGE...] [--budget SECONDS]

It needs our dependencies and pytest, and ends within ten minutes. The stages run in this order, and
time that one leaves goes to the later ones:

    check       `fastattn check`, while other processes compile the next stage's kernels
    headline    ours beside eager PyTorch on whole models, each with the profiler's table of kernels
    choices     each default tile and handover beside its rivals. No setting is kept.
    compiled    the headline's models under `torch.compile`
    benchmarks  every other row, and first those that have a target

OUT gets these files:

    benchmarks.json  the rows and the choices, rewritten as each one ends
    kernels.txt      for one step of each headline row, the 30 kernels that took longest
    check.log        the output of `fastattn check`
    summary.txt      the speed-ups beside their targets

The last two stages take several runs: run it again on the same folder, and it goes on. The folder
can move to another machine with the same GPU, torch and Triton, and the report then marks a
speed-up whose rows come from both. If those, the tuned settings or the sources differ, the old
files go to `earlier/` and the run starts afresh.

Nothing is timed beside other work on the GPU. A row that raises or kills its process has failed,
and a new process takes the next. One that runs past its limit gets longer in the next run, and
fails if it hangs then too. The exit status is 1 if anything failed or is unfinished, but not for a
missed target. Without a GPU it rehearses at tiny sizes.
"""

import argparse
import hashlib
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path

import torch

from benchmarks import harness, rows, summary
from benchmarks.run_file import UNFINISHED, RunFile
from benchmarks.summary import OURS, STOCK
from fastattn.bench.contenders import GRAPHED, ON_INDUCTOR
from fastattn.bench.runs import Workload
from fastattn.bench.tuner.search import OutOfTime, Search
from fastattn.bench.tuner.tunables import all_tunables
from fastattn.cli.terminal import positive
from fastattn.testing.workers import GPU_BYTES_A_JOB, Lost, Workers, default_jobs, end_group

ROOT, GPU = Path(__file__).parents[1], torch.device("cuda", 0)
RESULTS, CHECK, TABLES, SUMMARY = FILES = (
    "benchmarks.json", "check.log", "kernels.txt", "summary.txt"
)  # fmt: skip
# Each stage may take this share of the time that is left to it and to the later ones.
SHARES = {"check": 190, "headline": 200, "choices": 120, "compiled": 59, "benchmarks": 1}
# The seconds after which a row's first try, or a candidate, is taken to hang.
TIMEOUTS = {"headline": 60, "choices": 80, "compiled": 400, "benchmarks": 120}
SOURCES = "fastattn", "kernels", "benchmarks"
GPU_BYTES_A_MODEL = 10 * 2**30


def stage_of(workload: Workload, contender: str) -> str:
    if workload.headline and contender in ON_INDUCTOR:
        return "compiled"
    return "headline" if workload.headline and contender in (OURS, STOCK) else "benchmarks"


def left_to_do(out: Path, stage: str) -> list:
    results = RunFile(out / RESULTS)
    if stage == "check":
        return [stage] * (results.run.get("check", {}).get("outcome", UNFINISHED) == UNFINISHED)
    if stage == "choices":  # a CPU has nothing to time
        tunables = all_tunables(GPU, harness.REHEARSAL) if harness.MACHINE.on_gpu else []
        return [each for each in tunables if each.name not in results.run["choices"]]
    pairs = [(w, c) for w in rows.WORKLOADS.values() for c in w.contenders]
    left = [(w.name, c) for w, c in pairs if stage_of(w, c) == stage]
    left = [row for row in left if not results.is_done(*row)]
    # A row that was cut off may hang, and one with CUDA graphs takes longest to compile.
    return sorted(left, key=lambda row: (results.starts(*row), row[1] == GRAPHED))


def check(out: Path, deadline: float) -> None:
    """Nothing is timed now, so other processes compile the headline's kernels meanwhile."""
    checkers, compilers = _shares_of_the_machine()
    only = ["--only", "add_layer_norm bf16 w512"] if harness.REHEARSAL else []
    with (out / CHECK).open("w") as log:
        command = [sys.executable, "-u", "-m", "fastattn", "check", "--jobs", str(checkers), *only]
        process = subprocess.Popen(
            command, cwd=ROOT, stdout=log, stderr=log, start_new_session=True
        )
    try:
        if harness.MACHINE.on_gpu:
            names = [name for name, contender in left_to_do(out, "headline") if contender == OURS]
            jobs = [(name, for_timing) for for_timing in (True, False) for name in names]
            with Workers() as workers:
                limits = {"timeout": deadline, "deadline": deadline, "at_once": compilers}
                list(workers.map(rows.compile_ours, jobs, **limits))
        with suppress(subprocess.TimeoutExpired):
            process.wait(deadline - time.monotonic())
    finally:
        end_group(process.pid)
        process.wait()
        RunFile(out / RESULTS).record_check((out / CHECK).read_text(errors="replace"))


def _shares_of_the_machine() -> tuple[int, int]:
    """The check's processes, and the models'. Together they fit the cores and the GPU's memory."""
    if harness.REHEARSAL or not harness.MACHINE.on_gpu:
        return 1, 1
    cores, half = os.cpu_count() or 1, torch.cuda.mem_get_info()[0] // 2
    checkers = max(min(3 * cores // 4, half // GPU_BYTES_A_JOB), 1)
    models = (2 * half - checkers * GPU_BYTES_A_JOB) // GPU_BYTES_A_MODEL
    return checkers, max(min(cores - checkers, models), 1)


def time_rows(stage: str, out: Path, deadline: float) -> None:
    """One at a time. A model has a new process, to which every shape is new."""
    path, tables = out / RESULTS, out / TABLES if stage == "headline" else None
    with Workers(rows.import_libraries) as workers:
        for row in left_to_do(out, stage):
            if time.monotonic() >= deadline:
                return
            results = RunFile(path)
            results.start(*row)
            tries = results.starts(*row)
            for _, lost in workers.map(
                rows.time_row, [(*row, path, tables)], timeout=tries * TIMEOUTS[stage],
                deadline=deadline, reuse=stage == "benchmarks",
            ):  # fmt: skip
                results = RunFile(path)
                gives_up = isinstance(lost, Lost) and (tries > 1 or not lost.hung)
                if gives_up and not results.is_done(*row):
                    results.put(*row, outcome="failed", reason=lost.reason)
            print(f"  {', '.join(row)}: {results.rows[row]['outcome']}", flush=True)


def time_choices(out: Path, deadline: float) -> None:
    """Each default beside its rivals. Nothing is tuned."""
    results, entries = RunFile(out / RESULTS), [(t, t.rivals) for t in left_to_do(out, "choices")]
    with Workers() as workers, suppress(OutOfTime):
        search = Search(workers, "cuda", default_jobs(), deadline, timeout=TIMEOUTS["choices"])
        for tunable, default, rivals in search.sweeps(entries):
            results.run["choices"][tunable.name] = {
                "outcome": "failed" if default.refusal else "passed",
                "calls": list(map(str, tunable.calls)),
                "sides": [asdict(trial) for trial in (default, *rivals)],
            }
            results.save()
            print(f"  {tunable.name}: {default.refusal or 'passed'}", flush=True)


def open_folder(out: Path) -> None:
    """Results of other code, or from another kind of GPU, must not pass for this run's."""
    machine = harness.machine_facts()
    sources = {f.resolve() for top in SOURCES for f in (ROOT / top).rglob("*.py")}
    identity = [hashlib.sha256(b"".join(map(Path.read_bytes, sorted(sources)))).hexdigest()[:12]]
    identity += [machine[fact] for fact in ("gpu", "torch", "triton", "tuned", "rehearsal")]
    with suppress(FileNotFoundError, ValueError, KeyError, TypeError):
        if RunFile(out / RESULTS).run["identity"] == identity:
            return
    earlier = out / "earlier" / str(len(list(out.glob("earlier/*"))) + 1)
    for name in filter(lambda name: (out / name).exists(), FILES):
        earlier.mkdir(parents=True, exist_ok=True)
        (out / name).rename(earlier / name)
    RunFile.new(out / RESULTS, machine, rows.WORKLOADS.values(), identity=identity, choices={})


def conclude(out: Path, stages: list[str]) -> int:
    run = RunFile(out / RESULTS).run
    started = {row["workload"] for row in run["rows"]}
    listed = [w.name for w in rows.WORKLOADS.values() if w.headline or w.name in started]
    run["workloads"] = {name: run["workloads"][name] for name in listed}
    lines, checked = list(summary.summarize(run)), run.get("check", {}).get("outcome", "not run")
    warning = ", so these rows may time wrong kernels" * (checked != "passed")
    lines.append(f"fastattn check: {checked}{warning}")
    if unfinished := [stage for stage in stages if left_to_do(out, stage)]:
        lines.append(f"Unfinished: {', '.join(unfinished)}. Run the same command again to go on.")
    (out / SUMMARY).write_text("\n".join(lines) + "\n")
    print("\n" + "\n".join(lines))
    outcomes = [checked, *(each["outcome"] for each in (*run["rows"], *run["choices"].values()))]
    return int(bool(unfinished) or "failed" in outcomes)


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("out", type=Path, help="the folder for the results")
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"of {', '.join(SHARES)}")
    parser.add_argument("--budget", type=positive, default=sum(SHARES.values()), help="seconds")
    options = parser.parse_args(arguments)
    out, end = options.out.absolute(), time.monotonic() + options.budget
    if unknown := set(options.stages) - set(SHARES):
        parser.error(f"there is no stage {unknown.pop()!r}, only {', '.join(SHARES)}")
    if harness.MACHINE.obstacle:
        parser.error(f"no kernel can run here, because {harness.MACHINE.obstacle}")
    try:
        out.mkdir(parents=True, exist_ok=True)
        open_folder(out)
    except OSError as error:
        parser.error(f"can't write in {out}: {error.strerror}")

    # Inductor would move Triton's cache, away from the kernels that `check` compiled.
    home = Path(os.environ.get("TRITON_HOME", Path.home()))
    os.environ.setdefault("TRITON_CACHE_DIR", str(home / ".triton/cache"))
    os.environ.update(OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1", COLUMNS="120")
    chosen = [stage for stage in SHARES if stage in (options.stages or SHARES)]
    stages = [stage for stage in chosen if left_to_do(out, stage)]
    with suppress(KeyboardInterrupt):
        for place, stage in enumerate(stages):
            share = SHARES[stage] / sum(SHARES[later] for later in stages[place:])
            seconds = share * (end - time.monotonic())
            print(f"{stage}: at most {max(seconds, 0):.0f} s", flush=True)
            work = {"check": check, "choices": time_choices}.get(stage, partial(time_rows, stage))
            work(out, time.monotonic() + seconds)
    return conclude(out, chosen)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the workers end too
    raise SystemExit(main())
