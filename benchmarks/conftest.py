"""Orders the benchmarks, and opens the file of their results."""

import os
from pathlib import Path

import pytest

from benchmarks.harness import RESULTS, machine_facts
from benchmarks.run_file import RunFile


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
    items.sort(key=lambda item: _workload(item).priority if _workload(item) else ())
    path, workloads = config.getoption("results"), filter(None, map(_workload, items))
    config.stash[RESULTS] = RunFile.new(path or Path(os.devnull), machine_facts(), workloads)


def _workload(item):
    """None for a test that is no suite's."""
    return getattr(getattr(item, "callspec", None), "params", {}).get("workload")


@pytest.hookimpl(optionalhook=True)
def pytest_benchmark_update_machine_info(machine_info):
    machine_info.update(machine_facts())
