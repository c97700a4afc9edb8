"""The tuner on the interpreter, with stand-in clocks: what it refuses, keeps and undoes."""

from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch

import fastattn
from fastattn import cli, tuning
from fastattn.bench import timing
from fastattn.bench.tuner import search, trials, tunables
from fastattn.cli import tune
from fastattn.kernels.attention import call as attention_call
from fastattn.kernels.attention import tiles
from fastattn.testing.launches import observed_launches
from fastattn.testing.machine import Machine
from tests.fake_workers import InProcess

pytestmark = pytest.mark.interpreter

CPU = torch.device("cpu", 0)
NAME, OTHER = "attention forward d64", "attention forward d128"
TINY = {each.name: each for each in tunables.all_tunables(CPU, tiny=True)}
DEFAULT, RIVAL, SECOND = TINY[NAME].default, (32, 64, 4, 2), (16, 64, 4, 2)
ONE_CALL = (
    replace(tunables.Call.of("attention", (1, 1, 64, 16), "forward"), checked_batch=1, tiny=True),
)


class FakeGpu(Machine):
    on_gpu = True


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FASTATTN_HOME", str(tmp_path))
    monkeypatch.setattr(tuning, "gpu_name", lambda device: "Stand-in")
    tuning.reload()
    yield tmp_path
    monkeypatch.undo()
    tuning.reload()


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs `fastattn tune` on one setting. A candidate takes the seconds that `clock` has for it,
    or the next of them, or raises what it has."""

    def run(clock, *arguments, names=(NAME,), **changes):
        def measure(step, seconds):
            step()
            reading = clock[tuning.setting(CPU, NAME, DEFAULT)]
            if isinstance(reading, BaseException):
                raise reading
            reading = reading.pop(0) if isinstance(reading, list) else reading
            return timing.Timing(reading, [reading], 0)

        rivals = tuple(value for value in clock if value != DEFAULT)
        fields = {"rivals": rivals, "axes": (), "calls": ONE_CALL, "cases": None} | changes
        chosen = [replace(TINY[name], **fields) for name in names]
        monkeypatch.setattr(tunables, "all_tunables", lambda *_: chosen)
        monkeypatch.setattr(timing, "measure", measure)
        monkeypatch.setattr(tune, "Workers", InProcess)
        monkeypatch.setattr(tune, "prepare", lambda: FakeGpu("cpu"))
        monkeypatch.setattr(
            tune, "describe", lambda _: dict.fromkeys(("gpu", "triton", "fastattn"))
        )
        status = cli.main(["tune", "--jobs", "1", *arguments])
        return status, capsys.readouterr().out

    return run


def programs():
    """How many the forward kernel takes for 64 queries, and what `explain()` says of tuning."""
    grids, x = [], torch.randn(1, 1, 64, 16, dtype=torch.bfloat16)
    with observed_launches(lambda _, grid: grids.append(grid)), fastattn.explain() as choices:
        with fastattn.use_backend("triton"):
            fastattn.attention(x, x, x)
    return grids[0][0], [choice.reason for choice in choices if choice.op == "tuning"]


def spoil(monkeypatch, row, when=lambda call: True):
    """With this row's tiles, the forward kernel leaves out its last program."""
    real = attention_call.Call.launch

    def launch(call, kernel, grid, sizes, *arguments, **constants):
        if kernel.fn.__name__ == "attention_forward" and sizes.queries == row[0] and when(call):
            grid = grid[0] - 1, *grid[1:]
        real(call, kernel, grid, sizes, *arguments, **constants)

    monkeypatch.setattr(attention_call.Call, "launch", launch)


def test_a_faster_right_candidate_is_kept_and_used_until_a_reset(command, folder):
    assert programs() == (1, [])
    status, output = command({DEFAULT: 1.0, RIVAL: 0.8})
    assert status == 0 and f"{RIVAL} is 1.25 times as fast as {DEFAULT}" in output
    assert tuning.stored(CPU) == {NAME: RIVAL}
    count, reasons = programs()
    assert count == 2 and NAME in reasons[0]
    assert cli.main(["tune", "--reset"]) == 0
    assert programs() == (1, []) and not list(folder.iterdir())


@pytest.mark.parametrize("seconds", [1.2, 0.98, [0.5, 1.0]], ids=["slower", "noise", "lucky once"])
def test_a_candidate_that_is_not_clearly_faster_is_refused(command, folder, seconds):
    status, output = command({DEFAULT: 1.0, RIVAL: seconds})
    assert status == 0 and f"{DEFAULT} stays" in output and not list(folder.iterdir())


def test_a_candidate_that_loses_on_one_call_is_refused():
    current = search.Trial(DEFAULT, [1.0, 1.0])
    assert search.Trial(RIVAL, [0.5, 1.02]).beats(current)
    assert not search.Trial(RIVAL, [0.5, 1.05]).beats(current)


def test_a_faster_wrong_candidate_gives_way_to_a_right_one(command, monkeypatch):
    spoil(monkeypatch, SECOND)
    _, output = command({DEFAULT: 1.0, RIVAL: 0.8, SECOND: 0.1})
    assert f"refused {SECOND}: wrong output" in output and tuning.stored(CPU) == {NAME: RIVAL}


def test_a_winner_that_is_wrong_only_under_another_mask_is_refused(command, monkeypatch, folder):
    spoil(monkeypatch, RIVAL, when=lambda call: call.dense)
    _, output = command({DEFAULT: 1.0, RIVAL: 0.8}, cases=r"attention fp16 d40 .* mask dropout")
    assert f"refused {RIVAL}: wrong" in output and "mask dropout" in output
    assert not list(folder.iterdir())


def test_a_wrong_default_fails_the_command(command, monkeypatch, folder):
    spoil(monkeypatch, DEFAULT)
    status, output = command({DEFAULT: 1.0, RIVAL: 0.8})
    assert status == 1 and "FAILED: wrong" in output and not list(folder.iterdir())


def test_a_crashing_candidate_costs_only_itself(command):
    _, output = command({DEFAULT: 1.0, SECOND: RuntimeError("a bad access"), RIVAL: 0.8})
    assert f"refused {SECOND}: a bad access" in output and tuning.stored(CPU) == {NAME: RIVAL}


def test_a_winner_meets_its_neighbours_and_an_interrupt_loses_nothing_settled(command):
    tuning.save(CPU, {OTHER: RIVAL})
    first, axes = (32, *DEFAULT[1:]), ((16, 32, DEFAULT[0]), (), (), ())
    clock = {DEFAULT: 1.0, first: 0.8, (16, *DEFAULT[1:]): KeyboardInterrupt()}
    with pytest.raises(SystemExit, match="130"):
        command(clock, rivals=(), axes=axes)
    assert tuning.stored(CPU) == {OTHER: RIVAL, NAME: first}


def test_a_default_that_wins_again_leaves_the_file(command):
    tuning.save(CPU, {NAME: RIVAL})
    command({DEFAULT: 0.8, RIVAL: 1.0})
    assert tuning.stored(CPU) == {}


def test_a_rehearsal_keeps_nothing(command, folder):
    assert "nothing was kept" in command({DEFAULT: 1.0, RIVAL: 0.8}, "--rehearse")[1]
    assert not list(folder.iterdir())


def test_the_budget_ends_the_search(command, monkeypatch):
    monkeypatch.setattr(InProcess, "map", lambda *_, **__: ())
    assert "The budget ran out, with 0 of 1" in command({DEFAULT: 1.0, RIVAL: 0.8})[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [([], "nothing to time"), (["--reset", "--only", "d64"], "no other flag")],
)
def test_usage(folder, capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["tune", *arguments])
    assert message in capsys.readouterr().err and not list(folder.iterdir())


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ('"format": 1', '"format": 2', "its format is 2"),
        ('"Stand-in"', '"Another"', "its gpu is Another"),
        ('"triton": "', '"triton": "0', "its triton is 0"),
        ('"fastattn": "', '"fastattn": "9', "its fastattn is 9"),
        (" 32,", " 16,", "have changed since"),
        ("{", "", "Extra data"),
    ],
)
def test_a_foreign_or_damaged_file_is_ignored_with_one_warning(caplog, old, new, reason):
    file = tuning.save(CPU, {NAME: RIVAL})
    file.write_text(file.read_text().replace(old, new, 1))
    assert programs() == programs() == (1, [])
    (warning,) = caplog.messages
    assert reason in warning and "fastattn tune --reset" in warning


def test_a_folder_that_can_not_be_written_is_named(command, folder, monkeypatch, capsys):
    (folder / "a file").touch()
    monkeypatch.setenv("FASTATTN_HOME", str(folder / "a file"))
    with pytest.raises(SystemExit, match="2"):
        command({DEFAULT: 1.0, RIVAL: 0.8})
    assert "Set FASTATTN_HOME" in capsys.readouterr().err


def test_every_row_of_the_table_is_tuned_and_has_a_rival():
    for kernel, by_family in tiles._HALF.items():
        for width, row in zip(tiles.WIDTHS, by_family[90], strict=True):
            assert TINY[f"attention {kernel} d{width}"].default == row
    everything = {each.name: each for each in tunables.all_tunables(CPU, tiny=False)}
    assert all(each.rivals and each.default not in each.rivals for each in everything.values())
    assert (32, 64, 4, 3) in everything["attention grad_key_value d64"].rivals
    smooth = everything["feed_forward smooth"]
    assert {row[:2] for row in (smooth.default, smooth.rivals[0])} == {(128, 64), (128, 128)}


def test_every_tile_has_cases_of_the_check_to_pass():
    cases = {name: trials.case_names(each, {}, "cpu") for name, each in TINY.items()}
    assert [name for name in cases if not cases[name] and not TINY[name].is_handover] == []
    assert any("packed" in case for case in cases["attention packed d256"])
    assert any("bias" in case for case in cases["attention scores d128"])


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in TINY if not name.endswith(("d128", "d256"))])
def test_the_timed_calls_read_their_setting(name, monkeypatch):
    monkeypatch.setattr(fastattn.backend, "_why_not_on", lambda device: None)
    monkeypatch.setattr(timing, "measure", lambda *_: timing.Timing(1.0, [1.0], 0))
    with tuning.watching() as names:
        monkeypatch.setattr(tuning, "trying", nullcontext)
        trials.time_calls(replace(TINY[name], calls=TINY[name].calls[-1:]), {}, "cpu")
    assert name in names


@pytest.mark.slow
def test_a_model_picks_the_settings_that_it_reads(tmp_path):
    pytest.importorskip("transformers")
    from benchmarks import families

    families.build("vit").save_pretrained(tmp_path / "vit")
    with fastattn.use_backend("triton"):
        names = tune._settings_read_by(str(tmp_path / "vit"), CPU)
    assert {NAME, "feed_forward smooth"} <= names
    assert not {OTHER, "feed_forward relu", "gated_feed_forward"} & names
