"""The benchmarks, rehearsed on the CPU."""

import json
import os
import re
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch

from benchmarks import harness, run_file
from benchmarks.summary import BEST, COPY, KERNELS, MEMORY, OURS, STOCK, summarize
from fastattn.bench import contenders, timing
from fastattn.bench.contenders import calling
from fastattn.bench.figures import ceiling_share
from fastattn.bench.problem import Problem
from fastattn.bench.runs import Run, Workload
from fastattn.testing.machine import Machine
from tests import fake_gpu

ROOT = Path(__file__).parents[2]


def without_a_gpu(command, folder, **variables):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("PYTEST", "TRITON_INT"))}
    environment = inherited | {"CUDA_VISIBLE_DEVICES": "", "PYTHON": sys.executable} | variables
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


@pytest.mark.slow
def test_the_suites_rehearse(tmp_path):
    # At a rehearsal's sizes these repeat another workload, or only trace PyTorch's code.
    repeats = "_4k or _8k or _16k or encoding_bucketed or (causal_ and flex)"
    repeats += " or step_25000 or step_bucketed or reduce-overhead"
    repeats += " or (compiled and (attention_ or causal_ or test_model))"
    repeats += " or (compiled and (decoder or multihead or _long))"
    repeats += " or (compiled and test_transformers and not bert)"
    repeats += " or (test_serving and not _32)"
    results = tmp_path / "run.json"
    command = [sys.executable, "-m", "pytest", "benchmarks", f"--results={results}"]
    done = without_a_gpu([*command, "-k", f"not ({repeats})"], ROOT)
    assert done.returncode == 0, done.stdout + done.stderr

    run = json.loads(results.read_text())
    rows, summary = run["rows"], "\n".join(summarize(run))
    assert "Nothing was timed" in summary
    assert re.search(r"step_4096 +pytorch +unmeasured +2.00", summary)
    assert [(row["workload"], row["contender"]) for row in rows[:2]] == [
        ("step_4096", OURS),
        ("step_4096", STOCK),
    ]
    assert len({(row["workload"], row["contender"]) for row in rows}) == len(rows)
    assert not any("_ms" in field for row in rows for field in row)
    assert all("triton" in row["backends"] for row in rows if row["contender"] == OURS)
    only_on_gpus = {"cudnn", "flash", "efficient", "varlen"}
    only_on_gpus |= {"flash-attn", "flash-attn-3", "liger"}
    if not hasattr(torch.nn.functional, "linear_cross_entropy"):
        only_on_gpus.add(contenders.CHUNKED_LOSS)
    assert {row["contender"] for row in rows if row["outcome"] != "passed"} <= only_on_gpus


def test_gpu_time_is_taken_behind_a_wait_and_a_flush(monkeypatch):
    calls = fake_gpu.install(monkeypatch)
    measured = timing.measure(lambda: calls.append("step"))
    assert calls[-6:] == ["sleep", "flush", "record", "step", "record", "synchronize"]
    assert (measured.gpu, measured.peak_bytes) == (fake_gpu.EVENT_MS / 1000, fake_gpu.PEAK_BYTES)


def test_the_second_half_of_the_batches_is_timed_when_first_met_and_then_whole_rounds(monkeypatch):
    calls, batches = fake_gpu.install(monkeypatch), iter([*range(6)] * 4)
    next(batches)
    measured = timing.measure(lambda: calls.append(next(batches)), period=6)
    assert calls[:10] == [1, 2, "record", 3, "record", 4, "record", 5, "record", "synchronize"]
    assert calls.count("flush") == 6 and next(batches, None) is None
    assert measured.fresh_samples == [measured.gpu] * 3 == [fake_gpu.EVENT_MS / 1000] * 3


def doubling(rival):
    def build():
        return Problem({"x": harness.random(64)}, flops=4 * 10**9, bytes=6 * 10**6)

    return Workload("double", build, {OURS: calling(lambda x, dropout_p: 2 * x), "rival": rival})


@pytest.fixture
def timed(monkeypatch):
    """Runs a workload's rival on stand-in clocks. Returns its row and its run."""

    class FakeGpu(Machine):
        on_gpu = True

    fake_gpu.install(monkeypatch)

    def run(workload):
        run = Run(workload, "rival", FakeGpu("cpu"), fake_run()["machine"])
        return run.row(), run

    return run


@pytest.mark.benchmark(timer=harness._replay)
def test_a_timed_row_reaches_pytest_benchmark(timed, benchmark):
    benchmark.disabled = False  # as it is under xdist
    workload = doubling(calling(lambda x, dropout_p: x + x))
    row, run = timed(workload)
    harness._report(benchmark, run, row)
    assert benchmark.stats["median"] == pytest.approx(0.002)
    expected = {"gpu_ms": 2.0, "gpu_ms_p90": 2.0, "tflop_s": 2.0, "gb_s": 3.0, "peak_mb": 3.0}
    assert {name: benchmark.extra_info[name] for name in expected} == pytest.approx(expected)
    benchmark.stats.stats.data.clear()  # or the test run would print this fake time


@pytest.mark.parametrize("headline", [False, True])
def test_a_rival_with_a_wrong_gradient_fails_and_only_a_model_is_timed_even_so(timed, headline):
    row, _ = timed(replace(doubling(calling(lambda x: x + x.detach())), headline=headline))
    assert row["outcome"] == "failed" and row["reason"].startswith("x gradient: error")
    assert ("gpu_ms" in row) == headline


@pytest.mark.parametrize(("result", "agrees"), [(5e-6, True), (0.1, False)])
def test_what_float32_leaves_of_a_sum_that_cancels_counts_as_zero(timed, result, agrees):
    def noise(x):
        return torch.full_like(x, 1e-10 if x.dtype == torch.float32 else 1e-6)

    contenders = {OURS: calling(noise), "rival": calling(lambda x: torch.full_like(x, result))}
    workload = Workload("zero", lambda: Problem({"x": harness.random(4, grad=False)}), contenders)
    assert (timed(workload)[0]["outcome"] == "passed") == agrees


def test_a_target_is_met_only_on_every_clock_and_by_rows_that_agree():
    def verdict(**changes):
        run = fake_run()
        for row in run["rows"]:
            row["fresh_ms"] = row.get("gpu_ms")
        run["rows"][0].update(changes)
        return " ".join(list(summarize(run))[3].split()[4:])

    assert verdict() == "2.00 3.00 2.00 1.50 met"
    assert verdict(fresh_ms=2) == "2.00 3.00 1.00 1.50 MISSED on new shapes"
    assert verdict(outcome="failed", reason="") == "2.00 3.00 2.00 1.50 DISAGREES"


def test_a_backward_workload_runs_forward_once():
    forwards = []

    def rival(x, dropout_p):
        forwards.append(x)
        return x * x

    workload = replace(doubling(calling(rival)), backward_only=True)
    step, first, _ = Run(workload, "rival", harness.MACHINE).prepare(workload.build().inputs, 0.0)
    assert torch.equal(step()["x gradient"], first["x gradient"]) and len(forwards) == 1


def test_a_step_with_an_optimizer_updates_and_keeps_no_gradient():
    x = harness.random(64)
    sgd, contenders = partial(torch.optim.SGD, lr=1.0), doubling(None).contenders
    workload = Workload("update", lambda: Problem({"x": x}), contenders, optimizer=sgd)
    run = Run(workload, OURS, Machine("cpu"))
    gradient = run.prepare({"x": x}, 0.0).results["x gradient"]
    expected = x.detach() - gradient - gradient  # a rehearsal takes one step
    assert run.row()["outcome"] == "passed" and list(run.step()) == ["output 0"]
    assert torch.equal(x, expected) and x.grad is None


def fake_run():
    machine = dict.fromkeys(("gpu", "torch", "triton", "commit"), "fake")
    machine |= {"copy_gb_s": 1000, "product_tflop_s": 100}

    def row(workload, contender, gpu_ms, wall_ms):
        figures = {"gpu_ms": gpu_ms, "wall_ms": wall_ms, "peak_mb": 10 * gpu_ms}
        figures |= {"gb_s": 800 / gpu_ms, "tflop_s": 50 / gpu_ms}
        figures["ceiling_share"] = ceiling_share(figures, machine)
        return {"workload": workload, "contender": contender, "outcome": "passed", **figures}

    workloads = {
        "wins": {"subject": OURS, "targets": {STOCK: 1.5, COPY: 0.9, "flex": 1.1, MEMORY: 2}},
        "waits": {"subject": OURS, "targets": {BEST: 1}},
        "causal_forward_2k": {"subject": KERNELS, "targets": {"cudnn": 1}},
        "breaks": {"subject": OURS, "targets": {}},
        "cut_off": {"subject": OURS, "targets": {STOCK: 5}},
    }
    rows = [
        row("wins", OURS, 1, 1),
        row("wins", STOCK, 2, 3),
        row("waits", OURS, 1, 4),
        row("waits", STOCK, 5, 5),
        row("waits", "cudnn", 2, 2),
        row("causal_forward_2k", OURS, 1, 1),
        row("causal_forward_2k", KERNELS, 2, 2),
        row("causal_forward_2k", STOCK, 0.9, 0.9),
        row("causal_forward_2k", "cudnn", 1, 1),
        {"workload": "breaks", "contender": OURS, "outcome": "failed", "reason": "disagrees"},
    ]
    return {"machine": machine, "workloads": workloads, "rows": rows}


def test_summary_shows_wins_losses_and_gaps():
    lines = [" ".join(line.split()) for line in summarize(fake_run(), every_row=True)]
    assert lines[3:13] == [
        "wins 1.000 80% pytorch 2.00 3.00 1.50 met",
        "copy 0.80 0.90 MISSED",
        "flex unmeasured 1.10",
        "memory 2.00 2.00 met",
        "waits 1.000 80% pytorch 5.00 1.25 0.95 met",
        "cudnn 2.00 0.50 1.00 MISSED in wall time",
        "causal_forward_2k 1.000 80% pytorch 0.90 0.90 0.95 MISSED",
        "cudnn (by kernels) 0.50 0.50 1.00 MISSED",
        "breaks pytorch unmeasured 0.95",
        "cut_off pytorch unmeasured 5.00",
    ]
    assert "waits cudnn 2.000 2.000 25.0 400 20 40%" in lines
    assert lines[-2:] == ["FAILED breaks, fastattn: disagrees", "9 passed, 1 failed"]


def test_report_puts_losses_first_and_draws_them_as_long_as_wins(tmp_path):
    pytest.importorskip("matplotlib")
    from benchmarks import report

    run = fake_run()
    bars = report.speed_ups(run).axes[0].patches
    assert [bar.get_x() + bar.get_width() for bar in bars] == pytest.approx(
        [2, 0.8, 2, 1.25, 0.5, 0.9, 0.5]
    )
    assert bars[0].get_facecolor() == bars[3].get_facecolor() != bars[4].get_facecolor()
    page, *plots = report.write(run, tmp_path)
    losses = page.read_text().partition("## Speed-ups")[0]
    assert "| waits | cudnn | 2.00 | 0.50 |  | 1.00 | MISSED in wall time |" in losses
    assert "| wins | pytorch" not in losses and len(plots) == 2

    assert report.write(run | {"rows": []}, tmp_path) == [page] == list(tmp_path.iterdir())
    assert "| wins | pytorch | unmeasured |" in page.read_text()


OK = "ok    attention bf16 d64 648x648 plain     error 1.0e-03 of 2.0e-03\n"
FAIL = "FAIL  attention bf16 d64 55x648 padding dropout   \n      value gradient: error 0.3\n"


@pytest.mark.parametrize(
    ("log", "opening", "doubt"),
    [
        (None, "**Not run.**", "check not run"),
        (OK, "**Unfinished.** 1 cases passed and 0 failed", "check unfinished"),
        (OK + FAIL, "failed:\n\n- `attention bf16 d64 55x648 padding dropout`\n", "WRONG KERNELS"),
        (OK + "1 of 1 cases passed.\n", "**Passed.** 1 cases passed", ""),
    ],
    ids=["not run", "cut off", "failed", "passed"],
)
def test_our_rows_show_the_outcome_of_the_check(tmp_path, log, opening, doubt):
    pytest.importorskip("matplotlib")
    from benchmarks import report

    results = tmp_path / "run.json"
    results.write_text(json.dumps(fake_run()))
    if log is not None:
        (tmp_path / "log").write_text(log)
        run_file.main([str(results), "--check", str(tmp_path / "log")])
    run = json.loads(results.read_text())
    page = "\n".join(report.markdown(run, []))
    assert opening in page.partition("## Machine")[0]
    assert f"| wins | pytorch | 2.00 | 3.00 |  | 1.50 | met | {doubt} |" in page
    assert re.search(rf"\| causal_forward_2k \| kernels \|.*% \| {doubt} \|", page)
    assert re.search(r"\| waits \| cudnn \|.*% \|  \|", page)
    assert report.speed_ups(run).axes[0].get_title() == "fake" + f": {doubt}" * bool(doubt)


def test_the_report_marks_a_speed_up_from_two_machines():
    pytest.importorskip("matplotlib")
    from benchmarks import report

    run = fake_run()
    for row in run["rows"]:
        row.update(check="passed", gpu_id="second" if row["contender"] == "cudnn" else "first")
    lines = list(report.markdown(run, []))
    assert "| waits | cudnn | 2.00 | 0.50 |  | 1.00 | MISSED in wall time | two machines |" in lines
    assert "| waits | pytorch | 5.00 | 1.25 |  | 0.95 | met |  |" in lines
