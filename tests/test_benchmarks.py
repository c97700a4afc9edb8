"""The benchmarks and the GPU script, rehearsed on the CPU."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import harness
from benchmarks.harness import Problem, Workload, calling
from benchmarks.summary import BEST, COPY, OURS, STOCK, summarize
from fastattn.testing import timing
from fastattn.testing.machine import Machine
from tests import fake_gpu

SCRIPT = Path(__file__).parents[1] / "benchmarks" / "on_gpu.sh"


def on_gpu(folder, *arguments, **variables):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("PYTEST", "TRITON_INT"))}
    environment = inherited | {"CUDA_VISIBLE_DEVICES": "", "PYTHON": sys.executable} | variables
    command = [SCRIPT, *arguments]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def test_rehearsal(tmp_path):
    done = on_gpu(tmp_path, "a run", BUDGET="5000")
    assert done.returncode == 0, done.stdout + done.stderr
    stages = ("check", "tests", "compile", "compare", "benchmarks")
    files = {"benchmarks.json", "summary.txt", *(f"{stage}.log" for stage in stages)}
    assert {path.name for path in (tmp_path / "a run").iterdir()} == files
    assert done.stdout.endswith((tmp_path / "a run/summary.txt").read_text())
    assert "Nothing was timed" in done.stdout
    assert re.search(r"tests: passed in \d+ s, 1 passed, 0 failed", done.stdout)

    rows = json.loads((tmp_path / "a run/benchmarks.json").read_text())["rows"]
    assert [(row["workload"], row["contender"]) for row in rows[:2]] == [
        ("encoder_layer", OURS),
        ("encoder_layer", STOCK),
    ]
    assert not any("_ms" in field for row in rows for field in row)
    assert all(row["backends"] == ["triton"] for row in rows if row["contender"] == OURS)
    only_on_gpus = {"cudnn", "flash", "efficient", "varlen"}
    assert {row["contender"] for row in rows if row["outcome"] != "passed"} <= only_on_gpus


def test_a_stage_runs_after_one_that_hung_and_one_that_failed(tmp_path):
    python = tmp_path / "python"
    python.write_text(
        '#!/bin/sh\ncase "$*" in\n-c*) echo 1 ;;\n'
        '*"fastattn check") echo "ok    a case"; exec sleep 60 ;;\n'
        '*" tests "*) echo "[gw1] [ 50%] FAILED tests/test_a.py::test_b"; exit 1 ;;\n'
        '*) echo "$*" ;;\nesac\n'
    )
    python.chmod(0o755)
    done = on_gpu(tmp_path, "out", PYTHON="./python", BUDGET="15")
    assert done.returncode == 1
    assert re.search(r"check: CUT OFF in \d+ s, 1 passed, 0 failed", done.stdout)
    assert re.search(r"tests: FAILED .* 1 failed\n.*test_a.py::test_b", done.stdout)
    assert "benchmarks: passed" in done.stdout
    assert "--compile-only -n" in (tmp_path / "out/compile.log").read_text()


@pytest.mark.parametrize("arguments", [(), ("--help",), ("out", "tuning")])
def test_usage(tmp_path, arguments):
    done = on_gpu(tmp_path, *arguments)
    assert done.returncode == 2 and "usage:" in done.stderr
    assert not list(tmp_path.iterdir())


def test_gpu_time_is_taken_behind_a_wait_and_a_flush(monkeypatch):
    calls = fake_gpu.install(monkeypatch)
    measured = timing.measure(lambda: calls.append("step"))
    assert calls[-7:-1] == ["sleep", "flush", "record", "step", "record", "synchronize"]
    assert (measured.gpu, measured.peak_bytes) == (fake_gpu.EVENT_MS / 1000, fake_gpu.PEAK_BYTES)


def doubling(rival):
    def build():
        return Problem({"x": harness.random(64)}, flops=4 * 10**9, bytes=6 * 10**6)

    return Workload("double", build, {OURS: calling(lambda x, dropout_p: 2 * x), "rival": rival})


@pytest.mark.benchmark(timer=harness._replay)
def test_a_timed_row_reaches_pytest_benchmark(monkeypatch, benchmark):
    class PlayedGpu(Machine):
        on_gpu = True

    fake_gpu.install(monkeypatch)
    monkeypatch.setattr(harness, "MACHINE", PlayedGpu("cpu"))
    benchmark.disabled = False  # as it is under xdist
    workload, row = doubling(calling(lambda x, dropout_p: x + x)), {"contender": "rival"}
    harness._report(benchmark, workload, harness._run(workload, "rival", row), row)
    assert benchmark.stats["median"] == pytest.approx(0.002)
    expected = {"gpu_ms": 2.0, "gpu_ms_p90": 2.0, "tflop_s": 2.0, "gb_s": 3.0, "peak_mb": 3.0}
    assert {name: benchmark.extra_info[name] for name in expected} == pytest.approx(expected)
    benchmark.stats.stats.data.clear()  # or the test run would print this played time


def test_a_rival_with_a_wrong_gradient_is_not_timed():
    workload = doubling(calling(lambda x, dropout_p: x + x.detach()))
    with pytest.raises(pytest.fail.Exception, match="disagrees with the reference: x gradient"):
        harness._run(workload, "rival", {})


def test_summary_shows_wins_losses_and_gaps():
    def row(workload, contender, gpu_ms, wall_ms, **targets):
        figures = {"gpu_ms": gpu_ms, "wall_ms": wall_ms, "gb_s": 800, "outcome": "passed"}
        return {"workload": workload, "contender": contender, "targets": targets, **figures}

    machine = dict.fromkeys(("gpu", "torch", "triton", "commit"), "played")
    rows = [
        row("wins", OURS, 1, 1, **{STOCK: 1.5, COPY: 0.9, "flex": 1.1}),
        row("wins", STOCK, 2, 3),
        row("waits", OURS, 1, 4, **{BEST: 1}),
        row("waits", STOCK, 5, 5),
        row("waits", "cudnn", 2, 2),
        {"workload": "breaks", "contender": OURS, "outcome": "failed", "reason": "disagrees"},
    ]
    run = {"machine": machine | {"copy_gb_s": 1000, "product_tflop_s": 1}, "rows": rows}
    lines = [" ".join(line.split()) for line in summarize(run, every_row=True)]
    assert lines[3:9] == [
        "wins 1.000 pytorch 2.00 3.00 1.50 met",
        "copy 0.80 0.90 MISSED",
        "flex unmeasured 1.10",
        "waits 1.000 pytorch 5.00 1.25",
        "cudnn 2.00 0.50 1.00 MISSED in wall time",
        "breaks unmeasured",
    ]
    assert "waits cudnn 2.000 2.000 800" in lines
    assert lines[-2:] == ["FAILED breaks, fastattn: disagrees", "5 passed, 1 failed"]
