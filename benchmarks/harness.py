"""Turns workloads of `fastattn.bench` into pytest-benchmark tests, one for each contender.

That plugin's table and `--benchmark-json` hold the GPU times, and its `extra_info` the rest.

A new suite is a `test_*.py` beside this file. Most additions take less than that:

- An operation: its inputs, work and rivals in `fastattn/bench/operations`, which also gives it a
  `fastattn bench` command.
- An operation at other sizes: a line with its `Point` in `test_operations.py`.
- A transformers model: its config in `MODELS` of `test_transformers.py`, and a line in that suite.
- A rival for those, or another use of them: an entry in `CHANGES`, or a `task`.
"""

import os
import subprocess
from collections.abc import Callable, Iterable
from functools import cache
from importlib import metadata
from itertools import accumulate, chain, cycle
from pathlib import Path
from typing import Any

import pytest
import torch
from torch import Tensor

from benchmarks.run_file import RunFile, today
from fastattn import tuning
from fastattn.bench.contenders import reason
from fastattn.bench.figures import ceilings
from fastattn.bench.problem import Draw, padding_mask, spread
from fastattn.bench.runs import Row, Run, Workload
from fastattn.testing.machine import describe, prepare

MACHINE = prepare()
DEVICE = MACHINE.device
RESULTS = pytest.StashKey[RunFile]()
RIVAL_PACKAGES = "flash-attn", "flash-attn-3", "liger-kernel"
REHEARSAL = not MACHINE.on_gpu or os.environ.get("FASTATTN_REHEARSE") == "1"


def size(on_gpu: Any, in_rehearsal: Any) -> Any:
    return in_rehearsal if REHEARSAL else on_gpu


def random(*shape: int, scale: float = 1.0, grad: bool = True) -> Tensor:
    return Draw(DEVICE, torch.bfloat16, "training" if grad else "forward").random(
        *shape, scale=scale
    )


def right_padding(batch: int, length: int, shortest: int) -> Tensor:
    """A key padding mask, with lengths spread evenly from `length` down to `shortest`."""
    return padding_mask(spread(batch, length, shortest), length, DEVICE)


def loaded(weights: dict[str, Tensor], kind: Any, *arguments: Any, **options: Any) -> Any:
    """A new module that holds `weights`, and allocates none of its own."""
    with torch.device("meta"):
        module = kind(*arguments, **options)
    module.load_state_dict(weights, assign=True)
    return module


def over_batches(
    function: Callable[[Any], Tensor], batches: Iterable[Any], dtype: torch.dtype, autocasts: bool
) -> Callable[[], Tensor]:
    """`function` of the next batch, in `dtype`: the reference's error in one number can be zero."""
    upcoming = cycle(batches)

    def forward() -> Tensor:
        with torch.autocast(DEVICE, torch.bfloat16, enabled=autocasts):
            return function(next(upcoming)).to(dtype)

    return forward


def suite(*workloads: Workload) -> Callable[..., None]:
    entries = [pytest.param(w, c, id=f"{w.name}-{c}") for w in workloads for c in w.contenders]

    @pytest.mark.benchmark(timer=_replay)
    @pytest.mark.parametrize(("workload", "contender"), entries)
    def test(request: pytest.FixtureRequest, workload: Workload, contender: str) -> None:
        # pytest-benchmark writes its own file at the end, which a run that is killed never reaches.
        results = request.config.stash[RESULTS]
        results.start(workload.name, contender)
        try:
            run, row = record(results, workload, contender)
        except Exception as error:
            results.put(workload.name, contender, outcome="failed", reason=reason(error))
            _exit_if_cuda_is_lost()
            raise
        if row["outcome"] == "skipped":
            pytest.skip(row["reason"])
        if row["outcome"] == "failed":
            pytest.fail(row["reason"], pytrace=False)
        if run.measured is not None:
            _report(request.getfixturevalue("benchmark"), run, row)

    test.workloads = workloads
    return test


def record(results: RunFile, workload: Workload, contender: str) -> tuple[Run, Row]:
    """Run one contender, and write its row in the results."""
    run = Run(workload, contender, MACHINE, results.run["machine"])
    row = {"workload": workload.name, **run.row(), "gpu_id": "none"}
    if MACHINE.on_gpu:
        torch.cuda.synchronize()  # a row that loses the CUDA context has failed
        row["gpu_id"] = str(torch.cuda.get_device_properties(0).uuid)[:8]
    results.put(**row)
    return run, row


def _exit_if_cuda_is_lost() -> None:
    """After a bad access, every CUDA call of the process fails."""
    try:
        if MACHINE.on_gpu:
            torch.cuda.synchronize()
    except RuntimeError as error:
        pytest.exit(f"the CUDA context is lost: {error}", pytest.ExitCode.TESTS_FAILED)


@cache
def machine_facts() -> dict[str, Any]:
    facts: dict[str, Any] = describe(MACHINE) | {"rehearsal": REHEARSAL}
    facts["tuned"] = str(dict(tuning.stored(torch.device(DEVICE, 0))) or "nothing")
    for package in RIVAL_PACKAGES:
        try:
            facts[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            facts[package] = "not installed"
    facts["date"] = today()
    command = ["git", "-C", str(Path(__file__).parent), "describe", "--always", "--dirty"]
    try:
        facts["commit"] = subprocess.check_output(command, stderr=subprocess.PIPE).decode().strip()
    except (OSError, subprocess.CalledProcessError):
        facts["commit"] = "unknown"
    return facts | (ceilings(DEVICE, side=size(None, 32)) if MACHINE.on_gpu else {})


# pytest-benchmark reads a host clock around each round, which would time the launches and not the
# GPU. Its clock is therefore this list: the starts and ends of rounds that CUDA events have timed.
_readings: list[float] = []


def _replay() -> float:
    return _readings.pop(0)


def _report(benchmark: Any, run: Run, row: dict) -> None:
    workload, measured = run.workload, run.measured
    _readings[:] = accumulate(chain.from_iterable((0.0, each) for each in measured.gpu_samples))
    benchmark.group = workload.name
    benchmark.params = {"workload": workload.name, "contender": row["contender"]}
    benchmark.extra_info.update(row)
    benchmark.pedantic(lambda: None, rounds=len(measured.gpu_samples))
