"""The tuner's choices, with its compiler and its clock faked where they are slow or missing."""

import re
import time

import pytest
import torch

import fastattn
from benchmarks import tune
from benchmarks.tunables import ENTRIES, Attention, FeedForward
from fastattn.kernels import feed_forward
from fastattn.kernels.attention import tiles
from fastattn.testing.launches import observed_launches
from fastattn.testing.machine import prepare

FORWARD, RELU = Attention("forward", 64), FeedForward("relu")


def test_entries_take_turns_from_their_present_rows():
    queue = tune.candidates([FORWARD, RELU], 90, None)
    assert queue[:2] == [(FORWARD, tiles._HALF["forward"][90][0]), (RELU, RELU.current(90))]
    assert len(set(queue)) == len(queue) > 500
    assert queue[2] == (FORWARD, (128, 64, 8, 3))
    for (entry, row), (_, present) in zip((queue[4], queue[3]), queue[:2], strict=True):
        assert sum(a != b for a, b in zip(row, present, strict=True)) == 1, entry


@pytest.mark.slow
@pytest.mark.dry
def test_tiles_that_overflow_shared_memory_are_pruned():
    fits, overflows = (RELU, (64, 64, 32, 4, 2, None, 0)), (RELU, (64, 64, 128, 4, 8, None, 0))
    reasons = tune.compile_all([fits, overflows], 86, 1, time.monotonic() + 600)
    assert reasons[fits] is None and "shared memory" in reasons[overflows]


def test_compiling_stops_at_its_deadline():
    assert tune.compile_all([(RELU, RELU.current(90))], 90, 1, time.monotonic()) == {}


def test_a_candidate_is_what_runs_and_a_wrong_one_is_not_timed(monkeypatch):
    real, taken = feed_forward.launch, []

    def without_dropout_scale(kernel, grid, device, *arguments, **options):
        taken.append((options["ROWS"], options["COLUMNS"], options["num_stages"]))
        arguments = [1.0 if type(each) is float else each for each in arguments]
        real(kernel, grid, device, *arguments, **options)

    monkeypatch.setattr(feed_forward, "launch", without_dropout_scale)
    outcome, seconds = tune.trial(prepare(), RELU, (64, 128, 64, 4, 2, None, 0))
    assert outcome.startswith("WRONG x gradient") and seconds is None
    assert taken[-2:] == [(64, 128, 2)] * 2


def test_every_entry_of_the_table_is_searched_and_meets_its_old_tiles():
    searched = {(entry.kernel, entry.width) for entry in ENTRIES if isinstance(entry, Attention)}
    assert searched == {(kernel, width) for kernel in tiles._HALF for width in (64, 128, 256)}
    for kernel, old in ("grad_short", (32, 32, 8, 1)), ("scores", (64, 64, 8, 1)):
        assert tune.candidates([Attention(kernel, 128)], 80, 2)[1][1] == old


@pytest.mark.interpreter
def test_no_plan_keeps_its_tiles_into_a_trial_or_out_of_it(kernels):
    grids, x = [], torch.randn(1, 1, 64, 16, dtype=torch.bfloat16)
    with observed_launches(lambda _, grid: grids.append(grid)):
        fastattn.attention(x, x, x)
        with FORWARD.using((16, 64, 4, 2)):
            fastattn.attention(x, x, x)
        fastattn.attention(x, x, x)
    assert [grid[0] for grid in grids] == [1, 4, 1]


@pytest.mark.slow
@pytest.mark.interpreter
@pytest.mark.parametrize(
    ("kernel", "row", "own"),
    [
        ("grad_short", (32, 32, 2, 1), {"attention_grad_short"}),
        ("scores", (64, 64, 8, 1), {"attention_weights", "attention_grad_bias"}),
    ],
)
def test_a_trial_runs_the_kernels_of_its_entry(kernel, row, own, kernels):
    entry = Attention(kernel, 64)
    assert tune.trial(prepare(), entry, row) == ("agrees", None)
    assert set(filter(entry.owns, kernels)) == own
    passes = [entry._pass(call) for call in entry._calls("cpu", small=True)][:2]
    kernels.clear()
    for run in passes:
        run()
    assert set(filter(entry.owns, kernels)) == own


def test_a_row_changes_only_for_a_clear_gain():
    wider = Attention("forward", 128)
    times = {(entry, entry.current(90)): 1.0 for entry in (FORWARD, wider, RELU)}
    times |= {(FORWARD, (64, 64, 4, 2)): 0.8, (wider, (64, 64, 4, 2)): 0.99}
    times[wider, (128, 64, 8, 3)] = 1.5
    times[RELU, (256, 128, 64, 8, 3, None, 1)] = 0.5
    _, row, _, block = tune.table_rows([FORWARD, wider, RELU], 90, times)
    expected = (64, 64, 4, 2), *tiles._HALF["forward"][90][1:]
    assert row == f"    90: {expected},  # 1.25x, of 2; kept, of 3, 1.50x over RIVALS; untimed"
    assert block == "    Tiles(256, 128, 64, 8, 3, registers=None, resident=1)  # 2.00x, of 2"


@pytest.mark.slow
@pytest.mark.interpreter
def test_a_rehearsal_checks_and_prints_no_time(monkeypatch, capsys):
    monkeypatch.setattr(tune, "compile_all", lambda queue, *_: dict.fromkeys(queue, tune.SPILLS))
    assert tune.main(["--only", "forward d64", "--most", "3"]) == 0
    output = capsys.readouterr().out
    assert re.search(r"agrees\n.*agrees\n.*pruned: spills", output) and " ms" not in output
    assert f"90: {tiles._HALF['forward'][90]}," in output


@pytest.mark.parametrize("arguments", [["--budget", "0"], ["--jobs", "x"], ["--only", "d48"]])
def test_usage(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        tune.main(arguments)
    assert arguments[0] in capsys.readouterr().err.splitlines()[-1]
