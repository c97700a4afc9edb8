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
from benchmarks.run_file import RunFile
from benchmarks.summary import KERNELS, OURS, ceiling_share
from fastattn.testing import timing
from fastattn.testing.machine import describe

ROW, RESULTS = pytest.StashKey[dict](), pytest.StashKey[RunFile]()
RIVAL_PACKAGES = "flash-attn", "flash-attn-3", "liger-kernel"
AFTER_CUDA_ERROR = 75  # the exit status that asks for another run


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
        help="keep the rows that have ended in --results, and run the others",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "headline: a step that the script for a GPU times first")
    path, resume = config.getoption("results"), config.getoption("resume")
    if path is not None:
        try:
            earlier = json.loads(path.read_text()) if resume and path.exists() else None
            config.stash[RESULTS] = RunFile(path, earlier)
        except (ValueError, KeyError, TypeError):
            raise pytest.UsageError(f"{path} was not written by --results=FILE") from None
    elif resume:
        raise pytest.UsageError("--resume needs --results=FILE")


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
    if results := config.stash.get(RESULTS, None):
        for workload in ranked:  # so that a run that is cut off still lists every target
            plan = {"subject": workload.subject, "targets": workload.targets}
            results.run.setdefault("workloads", {})[workload.name] = plan

    def is_wanted(item):
        if not (entry := _parameters(item)):
            return True
        if results and results.is_done(entry["workload"].name, entry["contender"]):
            return False
        return entry["contender"] in (OURS, KERNELS, *ON_INDUCTOR) or not compile_only

    def urgency(item):
        """Lowest first, so that a run that is cut off has what matters most."""
        if not (entry := _parameters(item)):
            return ()
        workload, contender = entry["workload"], entry["contender"]
        # Inductor takes longest: side by side it starts first, and one at a time it waits.
        slowness = (contender in ON_INDUCTOR) + (contender == GRAPHED)
        slowness *= -1 if compile_only else 1
        # A row that was cut off twice may hang, so it gives way to the others.
        retries = max(results.starts(workload.name, contender) - 1, 0) if results else 0
        if workload.headline:
            return retries, 0, slowness, places[workload.name]
        return retries, 1, places[workload.name], slowness

    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    items[:] = sorted(filter(is_wanted, items), key=urgency)


def _parameters(item):
    """A suite's workload and contender, or nothing for any other test."""
    parameters = getattr(getattr(item, "callspec", None), "params", {})
    return parameters if {"workload", "contender"} <= parameters.keys() else {}


@pytest.hookimpl(optionalhook=True)
def pytest_benchmark_update_machine_info(machine_info):
    machine_info.update(_machine())


def _results_to_write(config):
    return None if config.getoption("compile_only") else config.stash.get(RESULTS, None)


@pytest.fixture
def row(request, workload, contender):
    """This benchmark's entry in the results."""
    entry = {"workload": workload.name, "contender": contender, "gpu_id": _gpu_id()}
    request.node.stash[ROW] = entry
    # pytest-benchmark writes its own file at the end, which a run that is killed never reaches.
    if results := _results_to_write(request.config):
        if "machine" not in results.run:
            results.run["machine"] = _machine()
        results.start(workload.name, contender)
    yield entry
    if fault := _cuda_fault():
        pytest.exit(fault, AFTER_CUDA_ERROR)
    if contender in ON_INDUCTOR:
        torch.compiler.reset()  # frees the memory of its CUDA graphs
    if MACHINE.on_gpu:
        torch.cuda.empty_cache()  # other workers may share the GPU


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """A row that loses the CUDA context has failed, though it may seem to pass or to skip."""
    try:
        return (yield)
    finally:
        if ROW in item.stash and (fault := _cuda_fault()):
            pytest.fail(fault, pytrace=False)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if call.when == "call" and ROW in item.stash and (results := _results_to_write(item.config)):
        entry = item.stash[ROW]
        if call.excinfo is not None:
            reason = str(call.excinfo.value).strip().partition("\n")[0][:300]
            entry = {name: entry[name] for name in ("workload", "contender")} | {"reason": reason}
        elif (share := ceiling_share(entry, results.run["machine"])) is not None:
            entry["ceiling_share"] = share
        results.put(**entry, outcome=report.outcome)
    return report


def _cuda_fault():
    """After a bad access, every CUDA call of the process fails."""
    try:
        if MACHINE.on_gpu:
            torch.cuda.synchronize()
    except RuntimeError as error:
        return f"the CUDA context is lost: {error}"
    return None


def _gpu_id():
    """Tells apart the GPUs of a run that was resumed on another machine."""
    return str(torch.cuda.get_device_properties(0).uuid)[:8] if MACHINE.on_gpu else "none"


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
    """What this GPU makes of a large copy, reads and writes together, and of a large matmul."""
    source = torch.randn(4 * side, side, device=MACHINE.device, dtype=torch.bfloat16)
    target, square = torch.empty_like(source), source[:side]
    copy = timing.measure(lambda: target.copy_(source))
    matmul = timing.measure(lambda: square @ square.mT)
    return {
        "copy_gb_s": 2 * source.nbytes / copy.gpu / 1e9,
        "product_tflop_s": 2 * side**3 / matmul.gpu / 1e12,
    }
