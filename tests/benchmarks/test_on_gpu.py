"""The script for a GPU: its order, and that it loses no row and goes on where it stopped."""

import json
import math
import os
import re

import pytest
import torch

from benchmarks import harness, on_gpu, rows
from benchmarks.run_file import RunFile
from benchmarks.summary import OURS, STOCK, summarize
from fastattn.bench.contenders import COMPILED, calling
from fastattn.bench.problem import Problem
from fastattn.bench.runs import Workload
from fastattn.bench.tuner import trials, tunables
from tests.benchmarks.test_benchmarks import ROOT, without_a_gpu
from tests.fake_workers import Hang, InProcess

pytestmark = pytest.mark.interpreter
EVERY_ROW = ["model fastattn", "model pytorch", "model compiled", "op fastattn", "op pytorch"]


@pytest.fixture
def script(tmp_path, monkeypatch):
    """Runs on two small workloads. Returns the exit status, what ran, and the rows' outcomes."""
    ran, troubles = [], {}

    def contender(name, x, dropout_p):
        if name in troubles:
            raise troubles[name]
        return lambda: 2 * x

    def workload(name, *names):
        contenders = {
            each: lambda each=each, **inputs: contender(f"{name} {each}", **inputs)
            for each in names
        }
        contenders[OURS] = calling(lambda x: 2 * x)
        return Workload(
            name, lambda: Problem({"x": torch.ones(4)}), contenders, {}, name == "model"
        )

    def time_row(*arguments, real=rows.time_row):
        ran.append(" ".join(arguments[:2]))
        real(*arguments)

    def check(out, deadline):
        ran.append("check")
        RunFile(out / on_gpu.RESULTS).record_check("ok  a case\n1 of 1 cases passed.\n")

    workloads = workload("model", OURS, STOCK, COMPILED), workload("op", OURS, STOCK)
    monkeypatch.setattr(rows, "WORKLOADS", {each.name: each for each in workloads})
    monkeypatch.setattr(rows, "time_row", time_row)
    monkeypatch.setattr(on_gpu, "check", check)
    monkeypatch.setattr(on_gpu, "Workers", InProcess)
    monkeypatch.setattr(os, "environ", dict(os.environ))

    def run(*stages, trouble=None):
        ran.clear()
        troubles.clear()
        troubles.update({"model pytorch": trouble} if trouble else {})
        status = on_gpu.main([str(tmp_path), *stages])
        results = RunFile(tmp_path / on_gpu.RESULTS).rows
        return status, list(ran), {" ".join(key): row["outcome"] for key, row in results.items()}

    return run


def test_the_order_and_that_nothing_runs_twice(script, tmp_path):
    passed = dict.fromkeys(EVERY_ROW, "passed")
    assert script() == (0, ["check", *EVERY_ROW], passed)
    assert script() == (0, [], passed)
    assert RunFile(tmp_path / on_gpu.RESULTS).rows["op", OURS]["check"] == "passed"


def test_a_crash_costs_one_row(script, tmp_path):
    status, _, outcomes = script(trouble=RuntimeError("an illegal memory access"))
    assert status == 1
    assert outcomes == dict.fromkeys(EVERY_ROW, "passed") | {"model pytorch": "failed"}
    assert "FAILED model, pytorch: an illegal" in (tmp_path / on_gpu.SUMMARY).read_text()
    assert script()[:2] == (1, [])


def test_a_row_that_hangs_gets_one_more_try(script):
    status, ran, outcomes = script(trouble=Hang())
    assert (status, ran[1:], outcomes["model pytorch"]) == (1, EVERY_ROW, "unfinished")
    _, ran, outcomes = script(trouble=Hang())
    assert (ran, outcomes["model pytorch"]) == (["model pytorch"], "failed")


def test_an_interrupted_run_goes_on(script, tmp_path):
    status, _, outcomes = script(trouble=KeyboardInterrupt())
    assert (status, list(outcomes.values())) == (1, ["passed", "unfinished"])
    assert "Unfinished: headline, compiled, benchmarks." in (tmp_path / on_gpu.SUMMARY).read_text()
    assert script()[:2] == (0, EVERY_ROW[1:])


def test_both_sides_of_a_choice_are_recorded_and_nothing_is_tuned(tmp_path, monkeypatch):
    def time_calls(tunable, settings, device):
        return [2.0, 1.0] if settings else [1.0, 2.0]

    first, second = tunables.all_tunables(torch.device("cpu", 0), tiny=True)[:2]
    monkeypatch.setenv("FASTATTN_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(on_gpu, "Workers", InProcess)
    monkeypatch.setattr(on_gpu, "default_jobs", lambda: 1)
    monkeypatch.setattr(on_gpu, "left_to_do", lambda *_: [first, second])
    monkeypatch.setattr(trials, "time_calls", time_calls)
    monkeypatch.setattr(trials, "check_calls", lambda each, *_: "wrong" * (each is second) or None)
    on_gpu.open_folder(tmp_path)
    on_gpu.time_choices(tmp_path, math.inf)
    run = RunFile(tmp_path / on_gpu.RESULTS).run
    assert [choice["outcome"] for choice in run["choices"].values()] == ["passed", "failed"]
    lines = [" ".join(line.split()) for line in summarize(run)]
    place = lines.index(f"{first.name} {list(first.default)}")
    assert lines[place + 1] == f"{list(first.rivals[0])} 0.50 2.00"
    assert not (tmp_path / "home").exists()


def test_rows_without_the_check_are_doubted_until_it_passes(script, tmp_path):
    assert script("headline")[1] == EVERY_ROW[:2]
    assert "may time wrong kernels" in (tmp_path / on_gpu.SUMMARY).read_text()
    script("check")
    assert RunFile(tmp_path / on_gpu.RESULTS).rows["model", OURS]["check"] == "passed"


def test_results_of_another_gpu_or_a_damaged_file_are_put_aside(script, tmp_path, monkeypatch):
    script()
    other = harness.machine_facts() | {"gpu": "another"}
    monkeypatch.setattr(harness, "machine_facts", lambda: other)
    assert script()[1] == ["check", *EVERY_ROW]
    assert len(RunFile(tmp_path / "earlier/1" / on_gpu.RESULTS).rows) == len(EVERY_ROW)
    (tmp_path / on_gpu.RESULTS).write_text("{")
    assert script()[1] == ["check", *EVERY_ROW]
    assert (tmp_path / "earlier/2" / on_gpu.RESULTS).read_text() == "{"


@pytest.mark.parametrize("arguments", [[], ["out", "tuning"], ["out", "--budget", "0"]])
def test_usage(tmp_path, monkeypatch, arguments):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match="2"):
        on_gpu.main(arguments)
    assert not list(tmp_path.iterdir())


def test_the_headline_has_each_model_with_its_target():
    targets = {w.name: w.targets[STOCK] for w in rows.WORKLOADS.values() if w.headline}
    assert {"vit_base", "whisper_small", "minilm", "step_4096", "t5_generate"} < set(targets)
    assert [targets[name] for name in ("step_25000", "bert_base", "t5_base")] == [2.5, 2.5, 3]
    assert min(targets.values()) == 1


@pytest.mark.parametrize("name", ["step_4096", "bert_base", "whisper_small", "t5_generate"])
def test_no_two_batches_of_a_model_have_the_same_shape(name):
    problem = rows.WORKLOADS[name].build()
    shapes = {tuple(each.shape for each in batch) for batch in problem.inputs["batches"]}
    assert len(shapes) == problem.period > 1


@pytest.mark.slow
def test_the_front_rehearses_the_check_from_any_folder(tmp_path):
    command = [ROOT / "benchmarks/on_gpu.sh", "a run", "check"]
    done = without_a_gpu(command, tmp_path, BUDGET="5000")
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.match(r"check: at most (49\d\d|5000) s", done.stdout)
    assert done.stdout.endswith((tmp_path / "a run" / on_gpu.SUMMARY).read_text())
    check = json.loads((tmp_path / "a run" / on_gpu.RESULTS).read_text())["check"]
    assert check["outcome"] == "passed" and check["passed"] > 0
