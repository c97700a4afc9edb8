"""Orders the benchmarks, and writes their results as they come."""

import json
import os
import subprocess
import tempfile
from datetime import datetime, timezone
from functools import cache
from importlib import metadata
from pathlib import Path

import pytest
import torch

from benchmarks.harness import GRAPHED, MACHINE, ON_INDUCTOR
from benchmarks.summary import KERNELS, OURS, ceiling_share
from fastattn.testing import timing
from fastattn.testing.machine import describe

ROW = pytest.StashKey[dict]()
RIVAL_PACKAGES = "flash-attn", "flash-attn-3", "liger-kernel"
AFTER_CUDA_ERROR = 75  # the exit status that asks for another run
_earlier: dict = {"rows": []}  # the run that this one resumes
_rows: list[dict] = []
_plan: dict[str, dict] = {}  # so that a run that is cut off still lists every target


def pytest_addoption(parser):
    group = parser.getgroup("fastattn")
    group.addoption(
        "--results",
        type=Path,
        metavar="FILE",
        help="JSON for benchmarks/summary.py, rewritten after each benchmark",
    )
    group.addoption(
        "--compile-only",
        action="store_true",
        help="fill Triton's and Inductor's caches and time nothing; meant for use with -n",
    )
    group.addoption(
        "--gpu-lock",
        type=Path,
        metavar="FILE",
        default=Path(tempfile.gettempdir(), f"fastattn-gpu-{os.getuid()}.lock"),
        help="the lock by which --compile-only gives Inductor the GPU alone",
    )
    group.addoption(
        "--resume",
        action="store_true",
        help="keep the workloads that --results holds in full, and run the others",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "headline: a step that the script for a GPU times first")
    path = config.getoption("results")
    if config.getoption("resume"):
        if path is None:
            raise pytest.UsageError("--resume needs --results=FILE")
        try:
            run = json.loads(path.read_text()) if path.exists() else _earlier
            _earlier.update(run, rows=run["rows"])
        except (ValueError, KeyError, TypeError):
            raise pytest.UsageError(f"{path} was not written by --results=FILE") from None


def pytest_generate_tests(metafunc):
    """The two settings compile separately, and so they can on two workers."""
    if metafunc.config.getoption("compile_only") and "contender" in metafunc.fixturenames:
        metafunc.fixturenames.append("with_dropout")
        metafunc.parametrize("with_dropout", [True, False], ids=["dropout_on", "dropout_off"])


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    yield  # after -k and -m
    compile_only = config.getoption("compile_only")
    entries = list(filter(None, map(_parameters, items)))
    workloads = {entry["workload"].name: entry["workload"] for entry in entries}
    ranked = sorted(workloads.values(), key=lambda w: (not w.headline, not w.targets))
    places = {workload.name: place for place, workload in enumerate(ranked)}
    for workload in ranked:
        _plan[workload.name] = {"subject": workload.subject, "targets": workload.targets}

    # Rows that are compared must come from one machine, so a workload is resumed whole.
    recorded = {(row["workload"], row["contender"]) for row in _earlier["rows"]}
    chosen = {(entry["workload"].name, entry["contender"]) for entry in entries}
    unfinished = {name for name, _ in chosen - recorded}

    def is_wanted(item):
        if not (entry := _parameters(item)):
            return True
        fills_a_cache = entry["contender"] in (OURS, KERNELS, *ON_INDUCTOR)
        return entry["workload"].name in unfinished and (fills_a_cache or not compile_only)

    def urgency(item):
        """Lowest first, so that a run that is cut off has what matters most."""
        if not (entry := _parameters(item)):
            return ()
        workload, contender = entry["workload"], entry["contender"]
        # Inductor takes longest: side by side it starts first, and one at a time it waits.
        slowness = (contender in ON_INDUCTOR) + (contender == GRAPHED)
        slowness *= -1 if compile_only else 1
        if workload.headline:
            return 0, slowness, places[workload.name]
        return 1, places[workload.name], slowness

    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    items[:] = sorted(filter(is_wanted, items), key=urgency)


def _parameters(item):
    """A suite's workload and contender, or nothing for any other test."""
    parameters = getattr(getattr(item, "callspec", None), "params", {})
    return parameters if {"workload", "contender"} <= parameters.keys() else {}


def pytest_benchmark_update_machine_info(machine_info):
    machine_info.update(_machine())


@pytest.fixture
def row(request, workload, contender):
    """This benchmark's entry in the results."""
    entry = {"workload": workload.name, "contender": contender}
    request.node.stash[ROW] = entry
    yield entry
    if contender in ON_INDUCTOR:
        torch.compiler.reset()  # frees the memory of its CUDA graphs
    if MACHINE.on_gpu:
        try:
            torch.cuda.synchronize()
        except RuntimeError as error:  # after a bad access, every later row would fail with it
            pytest.exit(f"the CUDA context is lost: {error}", AFTER_CUDA_ERROR)
        torch.cuda.empty_cache()  # other workers may share the GPU


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    path = None if item.config.getoption("compile_only") else item.config.getoption("results")
    if call.when == "call" and path is not None and ROW in item.stash:
        entry = item.stash[ROW] | {"outcome": report.outcome}
        if call.excinfo is not None:
            entry["reason"] = str(call.excinfo.value).strip().partition("\n")[0][:300]
        if (share := ceiling_share(entry, _machine())) is not None:
            entry["ceiling_share"] = share
        _rows.append(entry)
        # pytest-benchmark writes its own file at the end, which a run that is killed never reaches.
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(".draft")
        redone = {row["workload"] for row in _rows}
        rows = [row for row in _earlier["rows"] if row["workload"] not in redone] + _rows
        workloads = _earlier.get("workloads", {}) | _plan
        run = {"machine": _machine(), "workloads": workloads, "rows": rows}
        draft.write_text(json.dumps(run, indent=1) + "\n")
        draft.replace(path)
    return report


@cache
def _machine():
    if "machine" in _earlier:
        return _earlier["machine"]
    facts = describe(MACHINE)
    for package in RIVAL_PACKAGES:
        try:
            facts[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            facts[package] = "not installed"
    facts["date"] = datetime.now(timezone.utc).date().isoformat()
    command = ["git", "-C", str(Path(__file__).parent), "describe", "--always", "--dirty"]
    try:
        facts["commit"] = subprocess.check_output(command, stderr=subprocess.PIPE).decode().strip()
    except (OSError, subprocess.CalledProcessError):
        facts["commit"] = "unknown"
    return facts | (_ceilings() if MACHINE.on_gpu else {})


def _ceilings(side=8192):
    """What this GPU makes of a large copy, reads and writes together, and of a large matmul."""
    source = torch.randn(4 * side, side, device=MACHINE.device, dtype=torch.bfloat16)
    target, square = torch.empty_like(source), source[:side]
    copy = timing.measure(lambda: target.copy_(source))
    matmul = timing.measure(lambda: square @ square.mT)
    return {
        "copy_gb_s": 2 * source.nbytes / copy.gpu / 1e9,
        "product_tflop_s": 2 * side**3 / matmul.gpu / 1e12,
    }
