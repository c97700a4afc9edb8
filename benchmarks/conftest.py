"""Orders the benchmarks, and writes their results as they come."""

from pathlib import Path

import pytest
import torch

from benchmarks.harness import MACHINE, machine_facts
from benchmarks.run_file import RunFile

ROW, RESULTS = pytest.StashKey[dict](), pytest.StashKey[RunFile]()


def pytest_addoption(parser):
    parser.getgroup("fastattn").addoption(
        "--results",
        type=Path,
        metavar="FILE",
        help="JSON for benchmarks/summary.py, rewritten after each benchmark",
    )


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    yield  # after -k and -m
    items.sort(key=lambda item: _workload(item).urgency if _workload(item) else ())
    if (path := config.getoption("results")) is not None:
        workloads = filter(None, map(_workload, items))
        config.stash[RESULTS] = RunFile.new(path, machine_facts(), workloads)


def _workload(item):
    """None for a test that is no suite's."""
    return getattr(getattr(item, "callspec", None), "params", {}).get("workload")


@pytest.hookimpl(optionalhook=True)
def pytest_benchmark_update_machine_info(machine_info):
    machine_info.update(machine_facts())


@pytest.fixture
def row(request, workload, contender):
    """This benchmark's entry in the results."""
    request.node.stash[ROW] = {"workload": workload.name, "contender": contender}
    # pytest-benchmark writes its own file at the end, which a run that is killed never reaches.
    if results := request.config.stash.get(RESULTS, None):
        results.start(workload.name, contender)
    yield request.node.stash[ROW]
    if fault := _cuda_fault():
        pytest.exit(fault, pytest.ExitCode.TESTS_FAILED)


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
    results = item.config.stash.get(RESULTS, None)
    if call.when == "call" and ROW in item.stash and results:
        entry = item.stash[ROW] | {"outcome": report.outcome}
        if call.excinfo is not None:
            entry["reason"] = str(call.excinfo.value).strip().partition("\n")[0][:300]
        results.put(**entry)
    return report


def _cuda_fault():
    """After a bad access, every CUDA call of the process fails."""
    try:
        if MACHINE.on_gpu:
            torch.cuda.synchronize()
    except RuntimeError as error:
        return f"the CUDA context is lost: {error}"
    return None
