"""A run that crashes or is cut off goes on where it stopped, and loses no row."""

import json
import re
import sys
from types import SimpleNamespace

import pytest
import torch

from benchmarks import conftest as plugin
from benchmarks.run_file import RunFile
from benchmarks.summary import OURS, STOCK
from tests.benchmarks.test_benchmarks import fake_run, on_gpu

SUITE = """
import pytest
from benchmarks.harness import Workload

@pytest.mark.parametrize("contender", ["fastattn", "pytorch", "cudnn"])
@pytest.mark.parametrize("workload", [Workload("step", None, {})])
def test(request, row, workload, contender):
    request.config.pluginmanager.get_plugin("gpu").run(row)
"""


class Gpu:
    """A pytest plugin that times the suite's rows, apart from one that meets `trouble`."""

    __name__ = "gpu"

    def __init__(self, victim, trouble):
        self.victim, self.trouble, self.ran, self.lost = victim, trouble, [], False

    def run(self, row):
        self.ran.append(row["contender"])
        row["gpu_ms"] = 1.0
        if row["contender"] == self.victim:
            self.trouble(self)

    def synchronize(self):
        if self.lost:
            raise RuntimeError("an illegal memory access")


@pytest.fixture
def resume(tmp_path, monkeypatch):
    """Runs the suite in this process. Returns the exit status, what ran, and the rows."""
    suite, results = tmp_path / f"{tmp_path.name}.py", tmp_path / "run.json"
    suite.write_text(SUITE)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.delenv("PYTEST_ADDOPTS", raising=False)
    monkeypatch.setattr(plugin, "MACHINE", SimpleNamespace(on_gpu=True))
    monkeypatch.setattr(plugin, "_machine", lambda: fake_run()["machine"])
    properties = SimpleNamespace(uuid="0123abcd-ef")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)

    def run(victim=None, trouble=None):
        gpu = Gpu(victim, trouble)
        monkeypatch.setattr(torch.cuda, "synchronize", gpu.synchronize)
        options = ["--import-mode=importlib", f"--results={results}", "--resume"]
        status = pytest.main([str(suite), *options], plugins=[plugin, gpu])
        rows = json.loads(results.read_text())["rows"]
        return status, gpu.ran, {row["contender"]: row for row in rows}

    return run


def fault(gpu):
    gpu.lost = True


def fault_and_skip(gpu):
    """As a rival does, since its errors count as refusals."""
    gpu.lost = True
    pytest.skip("CUDA error")


def interrupt(gpu):
    raise KeyboardInterrupt


@pytest.mark.slow
@pytest.mark.parametrize("trouble", [fault, fault_and_skip])
def test_a_row_that_loses_the_context_fails_and_is_not_run_again(resume, trouble):
    status, ran, first = resume(STOCK, trouble)
    assert (status, ran) == (75, [OURS, STOCK])
    assert first[STOCK]["outcome"] == "failed" and "illegal memory" in first[STOCK]["reason"]
    assert "gpu_ms" not in first[STOCK] and first[OURS]["gpu_id"] == "0123abcd"
    status, ran, second = resume(STOCK, trouble)
    assert (status, ran) == (0, ["cudnn"]) and first.items() < second.items()


def test_a_row_that_is_cut_off_goes_on_and_then_gives_way(resume):
    turns = [resume(STOCK, interrupt) for _ in range(3)]
    assert [ran for _, ran, _ in turns] == [[OURS, STOCK], [STOCK], ["cudnn", STOCK]]
    assert turns[2][2][STOCK]["outcome"] == "unfinished"
    status, ran, rows = resume()
    assert (status, ran) == (0, [STOCK]) and rows[OURS] == turns[0][2][OURS]
    assert [row["outcome"] for row in rows.values()] == ["passed"] * 3


def test_a_crash_between_rows_fails_none(tmp_path):
    results = RunFile(tmp_path / "run.json")
    results.start("step", STOCK)  # cut off in an earlier run
    results.put("step", OURS, outcome="passed")
    results.record_crash("crashed")
    assert [row["outcome"] for row in results.rows.values()] == ["unfinished", "passed"]


# Stands in for the headline stage's pytest, and writes what that would.
HEADLINE = """
import faulthandler, json, os, sys
from pathlib import Path
from benchmarks.run_file import RunFile

faulthandler.enable()
path = Path(sys.argv[1])
machine = dict.fromkeys(("gpu", "torch", "triton", "commit"), "fake")
fresh = {"machine": machine, "workloads": {}, "rows": []}
results = RunFile(path, json.loads(path.read_text()) if path.exists() else fresh)
for contender in "fastattn", "pytorch", "cudnn":
    if not results.is_done("step", contender):
        print(f"benchmarks/test_model.py::test_model[step-{contender}] ", end="")
        results.start("step", contender)
        if contender == "pytorch":
            TROUBLE
        results.put("step", contender, outcome="passed")
        print("PASSED")
"""


def script(folder, *stages, headline="pass", others="true", budget="100"):
    """Runs on_gpu.sh on a stand-in for Python. Returns the stages that started, and the output."""
    (folder / "headline.py").write_text(HEADLINE.replace("TROUBLE", headline))
    (folder / "python").write_text(f"""#!/bin/sh
ulimit -c 0
case "$*" in
-c*) echo 1 H100 ;;
*run_file* | *summary.py*) exec {sys.executable} -S "$@" ;;
*--compile-only*) ;;
*"-m headline") exec {sys.executable} -S {folder}/headline.py {folder}/out/benchmarks.json ;;
*) {others} ;;
esac
""")
    (folder / "python").chmod(0o755)
    done = on_gpu(folder, "out", *stages, PYTHON="./python", BUDGET=budget, TMPDIR=str(folder))
    assert done.returncode == 1, done.stdout + done.stderr
    return re.findall(r"(\S+): at most", done.stdout), done.stdout


def rows_in(folder):
    return json.loads((folder / "out/benchmarks.json").read_text())["rows"]


@pytest.mark.parametrize("signal", [11, 9], ids=["segfault", "out of memory"])
def test_a_row_that_kills_its_process_fails_and_the_stage_goes_on(tmp_path, signal):
    started, output = script(tmp_path, "headline", headline=f"os.kill(os.getpid(), {signal})")
    assert started == ["headline", "headline"]
    assert [row["outcome"] for row in rows_in(tmp_path)] == ["passed", "failed", "passed"]
    assert f"FAILED step, pytorch: its process crashed with status {128 + signal}" in output
    assert re.search(r"headline: FAILED in \d+ s, 2 passed, 1 failed", output)
    assert "Unfinished" not in output


@pytest.mark.parametrize("crash", ["kill -SEGV $$", "exit 75"])
def test_a_crash_outside_a_row_leaves_its_stage_unfinished(tmp_path, crash):
    started, output = script(tmp_path, others=crash)
    assert len(started) == 7 and "benchmarks: CRASHED" in output and "Unfinished" in output
    assert script(tmp_path, others=crash)[0] == [
        "check",
        "compare",
        "tests",
        "compile",
        "benchmarks",
    ]


@pytest.mark.slow
def test_a_headline_that_never_ends_leaves_time_for_the_later_stages(tmp_path):
    hangs = "import time; time.sleep(60)"
    assert script(tmp_path, headline=hangs, budget="4")[0][-1] == "headline"
    started, output = script(tmp_path, headline=hangs, budget="9")
    assert started[:4] == ["compile-headline", "headline", "compare", "tests"]
    assert "headline: CUT OFF" in output and "tests: passed" in output
    assert [row["outcome"] for row in rows_in(tmp_path)] == ["passed", "unfinished"]


def test_a_later_check_reaches_the_rows_that_were_timed(tmp_path):
    script(tmp_path, others="exit 3")
    assert rows_in(tmp_path)[0]["check"] == "unfinished"
    _, output = script(tmp_path, "check", others="echo 'FAIL  a case'; exit 1")
    assert [row.get("check") for row in rows_in(tmp_path)] == ["failed", None, None]
    assert "these rows may time wrong kernels" in output
