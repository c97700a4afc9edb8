"""A pytest plugin that notes each test that passes or skips, and leaves out those already noted.

pytest -p benchmarks.resume_tests --progress=FILE
"""

from pathlib import Path
from typing import Any

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--progress", type=Path, metavar="FILE", help="lists the tests that are done")


def pytest_configure(config: pytest.Config) -> None:
    if (path := config.getoption("progress")) is not None:
        config.pluginmanager.register(Progress(path, getattr(config, "workerinput", None)))


class Progress:
    def __init__(self, path: Path, from_controller: dict | None) -> None:
        self.path, self.is_worker = path, from_controller is not None
        if from_controller is not None:
            self.done = from_controller["done"]
        else:
            lines = path.read_text().splitlines() if path.exists() else []
            self.done = [line.removeprefix("test ") for line in lines if line.startswith("test ")]

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        # A worker that replaces a crashed one has to collect the same tests as the others did.
        node.workerinput["done"] = self.done

    def pytest_collection_modifyitems(self, config: pytest.Config, items: list) -> None:
        done = set(self.done)
        config.hook.pytest_deselected(items=[item for item in items if item.nodeid in done])
        items[:] = [item for item in items if item.nodeid not in done]

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if not self.is_worker and (report.skipped or (report.passed and report.when == "call")):
            with self.path.open("a") as file:
                print("test", report.nodeid, file=file)
