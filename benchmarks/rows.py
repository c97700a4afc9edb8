"""The suites' rows, as calls that a worker process can make."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks import harness
from benchmarks.run_file import RunFile
from fastattn.bench.contenders import OURS, Unavailable, installed
from fastattn.bench.runs import Run

SUITES = sorted(path.stem for path in Path(__file__).parent.glob("test_*.py"))
_all = [w for name in SUITES for w in vars(import_module(f"benchmarks.{name}"))[name].workloads]
WORKLOADS = {workload.name: workload for workload in sorted(_all, key=lambda w: w.priority)}
KERNELS_LISTED = 30


def import_libraries() -> None:
    """The slow part of a process's start, which leaves the GPU alone."""
    with suppress(Unavailable):
        installed("transformers", "BertModel")


def compile_ours(workload: str, for_timing: bool) -> None:
    """Fill Triton's cache: the check runs one batch without dropout, and the timing all with it."""
    run = Run(WORKLOADS[workload], OURS, harness.MACHINE)
    with suppress(Unavailable), run.settings():
        problem = run.workload.build()
        if for_timing or problem.dropout_p:
            step = run.prepare(problem.inputs, problem.dropout_p * for_timing).step
            for _ in range(problem.period - 1 if for_timing else 0):
                step()


def time_row(workload: str, contender: str, path: Path, tables: Path | None) -> None:
    """Writes the row in the results at `path`, and then adds its table of kernels to `tables`."""
    run, _ = harness.record(RunFile(path), WORKLOADS[workload], contender)
    if tables is not None and run.measured is not None:
        with tables.open("a") as file:
            print(f"{workload}, {contender}: {kernel_table(run.step)}\n", file=file)


def kernel_table(step: Callable[[], object]) -> str:
    """One step by the profiler, which slows this process's launches from then on."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*Profiler clears events")
        with profile(activities=[ProfilerActivity.CUDA]) as profiler:
            step()
            torch.cuda.synchronize()
    kernels = [(k.self_device_time_total / 1000, k.count, k.key) for k in profiler.key_averages()]
    kernels = sorted((kernel for kernel in kernels if kernel[0] > 0), reverse=True)
    total, launches = (sum(kernel[column] for kernel in kernels) for column in (0, 1))
    lines = [f"{launches} launches, {total:.3f} ms", "       ms  share  calls  kernel"]
    for ms, calls, name in kernels[:KERNELS_LISTED]:
        lines.append(f"{ms:9.3f} {ms / total:6.1%} {calls:6}  {name[:160]}")
    return "\n".join(lines)
