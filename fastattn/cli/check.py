"""`fastattn check`: every kernel against its reference, at the tile settings of this machine.

Outputs and gradients are held to the accuracy rule, and a case with dropout gives the formula the
mask that the kernel drew. A compiler's fault often shows at one tile size only, so the cases take
each operation through this GPU's tile settings, and through its dtypes and options. On a GPU each
case runs twice. Without one it runs once, in the interpreter, with an H100's tiles.

A worker that crashes, or takes an hour over a case, is replaced. By default a GPU has at most 16
workers, and at most one for each 3 GiB of its free memory.
"""

import argparse
import traceback
from collections.abc import Iterator
from typing import NamedTuple

import torch
from rich.progress import BarColumn, MofNCompleteColumn, Progress
from rich.text import Text

from fastattn.backend import use_backend
from fastattn.cli.terminal import UsageError, new_console, positive
from fastattn.testing.accuracy import Verdict
from fastattn.testing.launches import recorded_launches
from fastattn.testing.machine import Machine, describe, prepare
from fastattn.testing.tables import outcome, table, worst
from fastattn.testing.workers import Lost, Workers, default_jobs

SUMMARY = "Check every kernel against its reference on this machine."

TIMEOUT = 3600  # seconds, after which a case in a worker is taken to hang


class Result(NamedTuple):
    name: str
    verdicts: list[Verdict]
    kernels: set[str]
    crash: str | None = None

    @property
    def ok(self) -> bool:
        return self.crash is None and all(verdict.ok for verdict in self.verdicts)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--only",
        action="append",
        metavar="WORDS",
        help="run the cases whose names hold all these words; repeat it to add more cases",
    )
    parser.add_argument("--list", action="store_true", help="print the cases' names and stop")
    parser.add_argument(
        "--jobs",
        type=positive,
        metavar="N",
        help="processes to compile and run in (default: one a core on a GPU, else 1)",
    )


def run(options: argparse.Namespace) -> int:
    machine, console = prepare(), new_console()
    if not options.list:
        for name, value in describe(machine).items():
            console.print(f"{name:<9}{value}", soft_wrap=True)
    if machine.obstacle:
        raise UsageError(f"no kernel can run here, because {machine.obstacle}")
    names = _selected(machine, options.only)
    if options.list:
        console.print("\n".join(names), soft_wrap=True)
        return 0
    if machine.interprets:
        console.print("No GPU: the kernels run in Triton's interpreter, with an H100's tiles.")
    console.print()

    jobs = min(options.jobs or (default_jobs() if machine.on_gpu else 1), len(names))
    results = []
    columns = "Checking", BarColumn(), MofNCompleteColumn()
    with Progress(*columns, console=console, transient=True) as progress:
        # Each line is printed as its case ends, so a run that is cut off still tells something.
        outcomes = map(run_case, names) if jobs == 1 else _in_workers(names, jobs)
        for result in progress.track(outcomes, total=len(names)):
            results.append(result)
            console.print(_line(result), soft_wrap=True)

    totals = table("Kernel", "cases", "failed")
    for kernel in sorted(set().union(*(result.kernels for result in results))):
        passes = [result.ok for result in results if kernel in result.kernels]
        totals.add_row(kernel, str(len(passes)), str(passes.count(False)))
    console.print(totals)
    if failed := sum(not result.ok for result in results):
        console.print(f"{failed} of {len(results)} cases FAILED.", style="bold red")
        return 1
    console.print(f"{len(results)} of {len(results)} cases passed.", style="green")
    return 0


def run_case(name: str) -> Result:
    """On a GPU a case runs twice, because a race doesn't show every time."""
    machine = prepare()
    from fastattn.cli.cases import all_cases  # imports Triton, so only after prepare()

    case = all_cases(machine.device)[name]
    verdicts: list[Verdict] = []
    with use_backend("triton"), recorded_launches() as kernels:
        try:
            # New values each time, or memory that a kernel failed to write could still be right.
            for seed in range(2 if machine.on_gpu else 1):
                torch.manual_seed(seed)
                verdicts += case(machine.device, seed)
        except Exception:  # whatever a compiler or a driver raises belongs in the report
            return Result(name, verdicts, set(kernels), traceback.format_exc(limit=-3))
    if machine.on_gpu:
        torch.cuda.empty_cache()  # the other workers share the GPU
    return Result(name, verdicts, set(kernels), None if kernels else "no kernel was launched")


def _selected(machine: Machine, patterns: list[str] | None) -> list[str]:
    from fastattn.cli.cases import all_cases

    names = list(all_cases(machine.device))
    chosen: set[str] = set()
    for pattern in patterns or [""]:
        matches = [name for name in names if set(pattern.split()) <= set(name.split())]
        if not matches:
            raise UsageError(f"no case has the words {pattern!r}: --list shows their names")
        chosen.update(matches)
    return [name for name in names if name in chosen]


def _in_workers(names: list[str], jobs: int) -> Iterator[Result]:
    with Workers() as workers:
        cases = [(name,) for name in names]
        for (name,), result in workers.map(_run_in_worker, cases, timeout=TIMEOUT, at_once=jobs):
            if isinstance(result, Lost):
                result = result.partial or Result(name, [], set(), result.reason)
            yield result


def _run_in_worker(name: str) -> Result | Lost:
    """After a bad access every CUDA call of a process fails, so a crash retires its worker."""
    result = run_case(name)
    return result if result.crash is None else Lost(result.crash, partial=result)


def _line(result: Result) -> Text:
    if result.crash is not None:
        detail = "\n" + result.crash.rstrip()
    elif result.ok:
        nearest = worst(result.verdicts)
        detail = f"error {nearest.error:.1e} of {nearest.allowed:.1e}"
    else:
        detail = "".join(f"\n      {verdict}" for verdict in result.verdicts if not verdict.ok)
    status = outcome(result.ok)
    status.pad_right(6 - len(status))
    return Text.assemble(status, f"{result.name:<51} {detail}")
