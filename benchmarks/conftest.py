"""Orders the benchmarks, and writes their results as they come."""

import json
import subprocess
from datetime import datetime, timezone
from functools import cache
from importlib import metadata
from pathlib import Path

import pytest
import torch

from benchmarks.harness import MACHINE
from benchmarks.summary import ceiling_share
from fastattn.testing import timing
from fastattn.testing.machine import describe

ROW = pytest.StashKey[dict]()
RIVAL_PACKAGES = "flash-attn", "flash-attn-3", "liger-kernel"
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


def pytest_collection_modifyitems(config, items):
    def urgency(item):
        entry = getattr(getattr(item, "callspec", None), "params", {})
        if "workload" not in entry or "contender" not in entry:
            return ()
        *rank, is_compiled = entry["workload"].urgency(entry["contender"])
        # Inductor takes longest: side by side it starts first, and one at a time it waits.
        return *rank, is_compiled != config.getoption("compile_only")

    items.sort(key=urgency)


def pytest_collection_finish(session):
    for item in session.items:
        if workload := getattr(getattr(item, "callspec", None), "params", {}).get("workload"):
            _plan[workload.name] = {"subject": workload.subject, "targets": workload.targets}


def pytest_benchmark_update_machine_info(machine_info):
    machine_info.update(_machine())


@pytest.fixture
def row(request, workload, contender):
    """This benchmark's entry in the results."""
    entry = {"workload": workload.name, "contender": contender}
    request.node.stash[ROW] = entry
    yield entry
    if MACHINE.on_gpu and request.config.getoption("compile_only"):
        torch.cuda.empty_cache()  # the other workers share the card


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    path = item.config.getoption("results")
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
        run = {"machine": _machine(), "workloads": _plan, "rows": _rows}
        draft.write_text(json.dumps(run, indent=1) + "\n")
        draft.replace(path)
    return report


@cache
def _machine():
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
    """What this card makes of a large copy, reads and writes together, and of a large product."""
    source = torch.randn(4 * side, side, device=MACHINE.device, dtype=torch.bfloat16)
    target, square = torch.empty_like(source), source[:side]
    copy = timing.measure(lambda: target.copy_(source))
    product = timing.measure(lambda: square @ square.mT)
    return {
        "copy_gb_s": 2 * source.nbytes / copy.gpu / 1e9,
        "product_tflop_s": 2 * side**3 / product.gpu / 1e12,
    }
