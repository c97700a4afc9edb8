"""examples/translate.py, through its command line."""

import errno
import gzip
import io
import json
import os
import random
import shutil
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch

from tests.models.conftest import EXAMPLES

pytest.importorskip("sacrebleu")
pytest.importorskip("sentencepiece")
safetensors = pytest.importorskip("safetensors.torch")

SOURCES = ["the dog runs here", "the cat runs here", "the dog sleeps", "the cat sleeps"]
TARGETS = ["der Hund läuft hier", "die Katze läuft hier", "der Hund schläft", "die Katze schläft"]
MODELS = {
    "small": "--set d_model=8 nhead=2 num_encoder_layers=1 num_decoder_layers=1 dim_feedforward=8",
    "luong": "--model luong --set d_model=8 num_layers=1",
    "bahdanau": "--model bahdanau --set d_model=8",
}
VERSION_1 = Path(__file__).parent / "checkpoints"
VERSION_1_RECIPE = "--epochs 300 --lr 0.03 --warmup 10"
RESUME = f"{MODELS['small']} {VERSION_1_RECIPE}"

# Runs translate.py, and stands still halfway through the bytes of the third file that it writes.
STALLING = """
import io, pathlib, signal, sys, translate

class Stalling(io.FileIO):
    files = 0

    def write(self, data):
        Stalling.files += 1
        if Stalling.files == 3:
            print(super().write(data[: len(data) // 2]), flush=True)
            signal.pause()
        return super().write(data)

usual = pathlib.Path.open
pathlib.Path.open = lambda path, mode="r", *rest, **more: (
    Stalling(path, "w") if mode == "xb" else usual(path, mode, *rest, **more)
)
translate.main(sys.argv[1:])
"""


@pytest.fixture
def run(example, tmp_path, monkeypatch, capsys):
    """Runs a command beside the files `en`, `de` and `trained`, and returns its stdout."""
    monkeypatch.chdir(tmp_path)
    Path("en").write_text("\n".join(SOURCES), "utf-8")
    Path("de").write_text("\n".join(TARGETS), "utf-8")
    shutil.copy(VERSION_1 / "small-1.safetensors", "trained")

    def run(command, *more):
        name, *arguments = command.split()
        example("translate").main([name, "--device", "cpu", *arguments, *more])
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize("model", MODELS)
def test_version_1_translates_and_resumes(model, run, example):
    shutil.copy(VERSION_1 / f"{model}-1.safetensors", "old")
    assert run("translate old en").splitlines() == TARGETS
    run(f"train en de old {MODELS[model]} {VERSION_1_RECIPE} --vocab-size 4000")
    assert example("translation.checkpoint").load(Path("old")).training["step"] == 300
    assert run("translate old en --beams 1").splitlines() == TARGETS


@pytest.mark.parametrize("model", ["small", "luong"])
def test_an_exported_folder_translates_and_opens_in_the_library(model, run, example):
    shutil.copy(VERSION_1 / f"{model}-1.safetensors", "old")
    for _ in range(2):  # as after more training
        run("export old new/folder")
    assert run("translate new/folder en").splitlines() == TARGETS
    trained = example("translation.checkpoint").load(Path("old")).model
    opened = type(trained).from_pretrained("new/folder")
    torch.testing.assert_close(opened.state_dict(), trained.state_dict(), rtol=0, atol=0)


def test_an_exported_folder_is_never_mixed_or_written_over(run, capsys):
    refused = partial(assert_refused, run, capsys)
    run("export trained folder")
    refused("translate folder en --output folder/config.json", "is also an input")
    refused("train en de folder", "folder is a folder")
    Path("folder/sentencepiece.model").write_text("another")
    refused("export trained folder", "sentencepiece.model belongs to another model")
    refused("translate folder en", "sentencepiece.model is damaged")
    shutil.copy("trained", "model.safetensors")
    refused("export model.safetensors .", "model.safetensors is also an input")
    refused("export trained .", "model.safetensors belongs to another model")


def test_a_dash_is_standard_input_and_is_read_as_a_file_is(run, capsys, monkeypatch):
    def pipe(data):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))

    pipe(gzip.compress(f"{SOURCES[1]}\r\n\r\n{SOURCES[2]}\r\n".encode("utf-16")))
    assert run("translate trained -").splitlines() == [TARGETS[1], "", TARGETS[2]]
    pipe(b"")
    assert run("translate trained -") == ""
    pipe("the dog\nläuft".encode("cp1252"))
    assert_refused(run, capsys, "translate trained -", "standard input, line 2: byte 0xe4")
    monkeypatch.setattr(sys, "stdin", None)
    assert_refused(run, capsys, "translate trained -", "standard input is closed")


def test_a_new_model_learns_and_is_scored_and_plotted(run):
    recipe = "--epochs 60 --lr 0.02 --warmup 5"
    run(f"train en de new/model {MODELS['small']} d_model=16 dropout=0 {recipe}")
    assert run("score new/model en de --output out").startswith("BLEU = 100.00")
    assert Path("out").read_text("utf-8").splitlines() == TARGETS
    pytest.importorskip("matplotlib")
    assert run("plot new/model", SOURCES[2], "picture.png") == TARGETS[2] + "\n"
    assert Path("picture.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(("model", "decay"), [("small", "linear"), ("luong", "sqrt")])
def test_a_resumed_run_is_the_same_to_the_bit(model, decay, run):
    recipe = f"{MODELS[model]} --epochs 3 --batch-tokens 1 --warmup 2 --decay {decay}"
    run(f"train en de straight {recipe}")
    for stop in (3, 8, 99):  # inside an epoch, at the end of one, and past the last
        run(f"train en de stopped {recipe} --valid en de --stop-at {stop}")
    straight, stopped = (safetensors.load_file(name) for name in ("straight", "stopped"))
    assert straight["optimizer.embedding.weight.step"] == 12
    torch.testing.assert_close(stopped, straight, rtol=0, atol=0)


def losses_of(run, example, command):
    """Each step's loss, in a run of the command."""
    trainer, losses = example("translation.training").Trainer, []
    steps = trainer.steps

    def recorded(*arguments):
        for loss in steps(*arguments):
            losses.append(loss)
            yield loss

    with mock.patch.object(trainer, "steps", recorded):
        run(command)
    return torch.stack(losses).cpu()


def test_a_budget_changes_no_loss_under_autocast_and_is_not_saved(run, example, monkeypatch):
    autocast = partial(torch.autocast, "cpu", torch.bfloat16)
    monkeypatch.setattr(example("translation.training"), "mixed_precision", lambda _: autocast())
    recipe = f"{MODELS['small']} dropout=0 --epochs 10 --batch-tokens 12 --lr 0.02 --warmup 5"
    Path("more").write_text("a\n" * 9)  # a batch of these has more tokens than any in training
    plain, budgeted = (
        losses_of(run, example, f"train en de {name} {recipe} --valid more more {flag}")
        for name, flag in (("plain", ""), ("budgeted", "--token-budget 11"))
    )
    assert plain[-2:].mean() < 0.8 * plain[0]
    torch.testing.assert_close(budgeted, plain, rtol=0.02, atol=0)
    with safetensors.safe_open("budgeted", "pt") as file:
        assert "token_budget" not in file.metadata()["config"]


def test_every_epoch_fits_the_buckets_of_any_one(example):
    graphs, corpus = example("translation.graphs"), example("translation.corpus")
    lengths = [random.Random(i).randint(2, 70) for i in range(300)]

    def shapes(seed):
        batches = corpus.batches_by_tokens(lengths, 200, random.Random(seed))
        pairs = [[([3], [3] * lengths[index]) for index in batch] for batch in batches]
        assert all(len(target) <= graphs.bucket(batch) for batch in pairs for _, target in batch)
        return sorted((graphs.bucket(batch), len(batch)) for batch in pairs)

    assert shapes(0) == shapes(1)
    assert {length for length, _ in shapes(0)} == {16, 24, 32, 48, 64, 96}


@pytest.mark.gpu
@pytest.mark.parametrize("model", ["small", "luong"])
def test_captured_steps_follow_eager_ones_and_resume(model, run, example):
    for name, lines in (("en", SOURCES), ("de", TARGETS)):  # one pair is for a second bucket
        Path(name).write_text("\n".join([*lines, " ".join(lines[:2] * 2)]), "utf-8")
    recipe = f"{MODELS[model]} dropout=0 --epochs 3 --batch-tokens 15 --lr 0.02 --warmup 5"
    train = f"train en de {{}} --device cuda --valid en de {recipe}"
    eager = losses_of(run, example, train.format("eager"))
    replay = torch.cuda.CUDAGraph.replay
    with mock.patch.object(
        torch.cuda.CUDAGraph, "replay", side_effect=replay, autospec=True
    ) as spy:
        first = losses_of(run, example, train.format("captured --graph --stop-at 7"))
    assert spy.call_count == 7 - 2
    rest = losses_of(run, example, train.format("captured --graph"))
    torch.testing.assert_close(torch.cat([first, rest]), eager, rtol=0.02, atol=0)


@pytest.mark.slow
def test_a_run_killed_in_the_middle_of_a_save_resumes_from_the_last_whole_one(run, example):
    recipe = f"{MODELS['small']} --epochs 2 --batch-tokens 1 --warmup 2 --save-every 2"
    threads = f"--threads {torch.get_num_threads()} --device cpu"
    command = [sys.executable, "-c", STALLING, *f"train en de killed {recipe} {threads}".split()]
    paths = os.pathsep.join(map(str, [EXAMPLES, *sys.path]))
    environment = os.environ | {"PYTHONPATH": paths}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as process:
        try:
            written = int(process.stdout.readline())
        finally:
            process.kill()
    assert process.returncode == -signal.SIGKILL
    (draft,) = Path().glob(".killed.*.partial")
    assert 0 < written == draft.stat().st_size < Path("killed").stat().st_size
    assert example("translation.checkpoint").load(Path("killed")).training["step"] == 4

    for name in ("killed", "straight"):
        run(f"train en de {name} {recipe}")
    killed, straight = (safetensors.load_file(name) for name in ("killed", "straight"))
    assert straight["optimizer.embedding.weight.step"] == 8
    torch.testing.assert_close(killed, straight, rtol=0, atol=0)
    assert not draft.exists()


def test_an_interrupted_save_leaves_the_last_checkpoint(run):
    before = Path("trained").read_bytes()
    with mock.patch("os.fsync", side_effect=KeyboardInterrupt), pytest.raises(SystemExit):
        run(f"train en de trained {RESUME}")
    assert Path("trained").read_bytes() == before
    assert not list(Path().glob("*.partial"))


@pytest.mark.parametrize(
    "save",
    [
        lambda text: gzip.compress(text.encode()),
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: text.replace(" ", "\t").encode(),
    ],
)
def test_files_as_people_save_them_stay_aligned(save, run, example):
    Path("saved").write_bytes(save(f"\n{SOURCES[0]}\n  \n{SOURCES[1]}\n{SOURCES[2]}\n"))
    Path("other").write_text(f"lost\n{TARGETS[0]}\n\n\n{TARGETS[2]}\n\n\n", "utf-8")
    assert run("translate trained saved").splitlines() == ["", TARGETS[0], "", *TARGETS[1:3]]
    corpus = example("translation.corpus")
    vocabulary = example("translation.checkpoint").load(Path("trained")).vocabulary
    pairs = corpus.encode_pairs(vocabulary, *corpus.read_aligned("saved", "other"), 99)
    assert [vocabulary.decode(list(pair)) for pair in pairs] == [
        [SOURCES[i], TARGETS[i]] for i in (0, 2)
    ]


def test_batches_hold_every_sentence_once_within_the_budget(example):
    lengths = [random.Random(i).randint(1, 30) for i in range(200)] + [500]
    batches = example("translation.corpus").batches_by_tokens(lengths, 100, random.Random(0))
    assert sorted(index for batch in batches for index in batch) == list(range(201))
    sizes = sorted(len(batch) * max(lengths[i] for i in batch) for batch in batches)
    assert sizes[-1] == 500 and sizes[-2] <= 100 and sum(sizes) < 1.1 * sum(lengths)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train en short new", "en has 4 lines but short has 1"),
        ("train en latin new", "latin, line 1: byte 0xe4 is not valid UTF-8"),
        ("train blank blank new", "no line with text"),
        ("train en absent new", "absent"),
        ("train en de en", "en is also an input"),
        ("train en de long", "long is damaged, or isn't a checkpoint"),
        ("train en de .", "is a folder"),
        ("train de en trained", "trained on other text"),
        ("train en de trained", "trained with d_model 8, not 192"),
        ("train en de trained --model luong", "trained with model Seq2SeqTransformerConfig"),
        ("train en de new --graph", "--graph captures CUDA graphs, so it needs a GPU"),
        ("train en de new --token-budget 0", "--token-budget: must be above 0"),
        ("train en de new --token-budget 9 --model luong", "is for the Transformers"),
        (f"train en de new {MODELS['small']} --token-budget 9", "over --token-budget 9"),
        ("train en de new --set token_budget=99", "NAME among"),
        ("train en de new --vocab-size 5", "no vocabulary of 5 pieces"),
        ("train en de new --max-length 2", "--max-length"),
        ("train en de new --epochs 0", "--epochs: must be above 0"),
        ("train en de new --set width=3", "NAME among"),
        ("train en de new --set norm_first=no", "norm_first"),
        (f"train en de new {MODELS['small']} --lr 1e30 --batch-tokens 1", "lower --lr"),
        ("translate cut en", "cut is damaged"),
        ("translate foreign en", "translate.py didn't write it"),
        ("translate newer en", "format version 3"),
        ("translate trained en --output en", "en is also an input"),
        ("train en de en/new", "can't write en/new in the folder"),
        ("train en new.lock new", "new.lock is also an input"),
        ("train en de new --valid en short", "en has 4 lines but short has 1"),
        ("train en de new --valid long long", "every pair of long and long"),
        ("train en de new --epochs 1.5", "--epochs: invalid int value: '1.5'"),
        ("train en de new --batch-tokens -1", "--batch-tokens: must be above 0"),
        ("train en de new --warmup 99999999999", "--warmup: must be at most"),
        ("train en de new --vocab-size 99999999", "--vocab-size: must be at most"),
        ("train en de new --save-every 0", "--save-every: must be above 0"),
        ("train en de new --stop-at -3", "--stop-at: must be above 0"),
        ("train en de new --threads 5000", "--threads: must be at most 1,024"),
        ("train en de new --lr nan", "--lr: must be above 0 and finite, got nan"),
        ("train en de new --lr 1e300", "--lr: must be at most"),
        (f"train en de new --seed {2**64}", "--seed: must be from"),
        ("train en de new --device meta", "can't use 'meta'"),
        ("train en de new --device cuda:99", "can't use 'cuda:99'"),
        ("train en de new --device abacus", "can't use 'abacus'"),
        ("train en de new --set dropout=nan", "dropout"),
        ("train en de new --set dropout={[]:1}", "dropout"),
        ("train en de new --set d_model=-4", "d_model"),
        (f"train en de new --set d_model={2**64}", "d_model must be below"),
        ("translate absent en", "absent"),
        ("translate . en", "No such file or directory: 'config.json'"),
        ("translate trained ./-", "No such file or directory: '-'"),
        ("export cut folder", "cut is damaged"),
        ("export trained en", "can't write en/sentencepiece.model in the folder"),
        ("translate empty en", "empty is damaged"),
        ("translate trained trained", "trained, line 1"),
        ("translate trained en --beams 0", "--beams: must be above 0"),
        ("translate trained en --length-penalty nan", "--length-penalty: must be from -10 to 10"),
        ("translate trained en --output trained", "trained is also an input"),
        ("translate trained en --output .", "is a folder"),
        ("score trained en de --output de", "de is also an input"),
        ("score trained en short", "en has 4 lines but short has 1"),
        ("plot trained l\udce4uft new.png", "character 2 is a byte"),
        ("plot trained dog trained", "must end in one of .png"),
        ("plot trained dog en/new.png", "can't write en/new.png"),
    ],
)
def test_a_mistake_gets_its_cause_and_harms_no_file(command, message, run, capsys):
    Path("short").write_text("der Hund\n")
    Path("long").write_text("the dog " * 200)
    Path("empty").touch()
    shutil.copy("de", "new.lock" if "new.lock" in command else "copy")
    Path("blank").write_text("\n \n")
    Path("latin").write_text("\n".join(TARGETS), "cp1252")
    Path("cut").write_bytes(Path("trained").read_bytes()[:-9])
    safetensors.save_file({"x": torch.ones(1)}, "foreign")
    newer = {"format": "fastattn-translate", "format_version": "3"}
    safetensors.save_file({"x": torch.ones(1)}, "newer", newer)
    assert_refused(run, capsys, command, message)


def rewrite(change):
    """Calls `change(tensors, metadata)` on the checkpoint `trained`."""
    with safetensors.safe_open("trained", "pt") as file:
        tensors = {name: file.get_tensor(name).clone() for name in file.keys()}
        metadata = file.metadata()
    change(tensors, metadata)
    safetensors.save_file(tensors, "trained", metadata)


def edit(field, **changes):
    return lambda _, meta: meta.update({field: json.dumps(json.loads(meta[field]) | changes)})


def put(name, tensor):
    return lambda tensors, _: tensors.update({name: tensor})


def drop(name):
    return lambda tensors, _: tensors.pop(name)


def spoil(name):
    return lambda tensors, _: tensors[name].fill_(torch.nan)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (drop("vocabulary"), "trained is damaged (KeyError: 'vocabulary')"),
        (put("vocabulary", torch.ones(9, dtype=torch.uint8)), "trained is damaged"),
        (put("vocabulary", torch.ones(0, dtype=torch.uint8)), "its vocabulary has 0 pieces"),
        (edit("config", d_model=16), "size mismatch for embedding.weight"),
        (edit("config", width=16), "width"),
        (spoil("model.embedding.weight"), "model.embedding.weight holds NaN"),
        (edit("training", step=-1), "no valid step"),
        (edit("training", recipe=None), "no valid recipe"),
        (edit("training", recipe={}), "was trained with batch_tokens None"),
        (drop("optimizer.embedding.weight.step"), "optimizer.embedding.weight.step is missing"),
        (put("optimizer.embedding.weight.exp_avg", torch.ones(2)), "doesn't fit the model"),
        (put("optimizer.other.step", torch.ones(())), "optimizer.other.step"),
        (spoil("optimizer.embedding.weight.exp_avg"), "exp_avg holds NaN"),
        (drop("random.cpu"), "random.cpu is missing"),
        (put("random.cpu.1", torch.ones(3)), "random.cpu.1 is missing, or isn't a generator's"),
    ],
)
def test_a_damaged_checkpoint_is_not_trained_over(change, message, run, capsys):
    rewrite(change)
    assert_refused(run, capsys, f"train en de trained {RESUME}", message)


def nudge(name):
    return lambda tensors, _: tensors[name].view(-1)[:1].add_(1e-3)


@pytest.mark.parametrize(
    "change",
    [
        nudge("model.embedding.weight"),
        nudge("optimizer.embedding.weight.exp_avg"),
        edit("config", dropout=0.5),
        lambda _, metadata: metadata.pop("sha256"),
        lambda _, metadata: metadata.update(format_version="1"),
    ],
)
def test_any_change_to_a_checkpoint_fails_its_checksum(change, run, capsys, example):
    checkpoint = example("translation.checkpoint")
    checkpoint.save(checkpoint.load(Path("trained")), Path("trained"))
    rewrite(lambda *_: None)
    assert checkpoint.load(Path("trained")).training["step"] > 0
    rewrite(change)
    assert_refused(run, capsys, "translate trained en", "don't match its checksum")


def test_a_second_run_cannot_train_into_the_same_file(run, capsys, example):
    Path("link").symlink_to("trained")
    with example("translation.files").claimed(Path("trained")):
        for name in ("trained", "link"):
            assert_refused(run, capsys, f"train en de {name} {RESUME}", "another run is training")
        assert run("translate trained en").splitlines() == TARGETS
    run(f"train en de trained {RESUME}")
    assert not list(Path().glob("*.lock"))


def test_a_vocabulary_from_another_model_is_refused(run, capsys, example):
    other = example("translation.corpus").learn_vocabulary(["a b"], 9).serialized_model_proto()
    rewrite(put("vocabulary", torch.tensor(list(other), dtype=torch.uint8)))
    assert_refused(run, capsys, "translate trained en", "its vocabulary has 9 pieces")


def test_weights_that_the_last_step_ruined_are_not_saved(run, capsys):
    def ruin(parameters, _):
        next(parameters).grad.fill_(torch.nan)

    with mock.patch("torch.nn.utils.clip_grad_norm_", ruin):
        assert_refused(run, capsys, f"train en de trained {RESUME}", "weight isn't finite")


@pytest.mark.parametrize(
    ("target", "error", "message"),
    [
        ("os.fsync", OSError(errno.ENOSPC, "No space left"), "No space left"),
        ("tempfile.TemporaryFile", OSError(errno.EACCES, "Permission denied"), "Permission denied"),
        ("os.access", lambda *_: False, "is read-only"),
        ("torch.tensor", lambda *_, **__: torch.empty(2**60), "out of memory"),
    ],
)
@pytest.mark.parametrize("command", ["translate trained en --output de", "train en de trained"])
def test_a_failing_machine_costs_no_file(command, target, error, message, run, capsys):
    command += f" {RESUME}" if command.startswith("train") else ""
    run("translate trained en")  # so that the imports are done
    with mock.patch(target, side_effect=error):
        assert_refused(run, capsys, command, message)


def test_a_blank_sentence_is_not_plotted(run, capsys):
    assert_refused(lambda command: run(command, " ", "new.png"), capsys, "plot trained", "is blank")


def test_only_training_runs_under_torchrun(run, capsys, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert_refused(run, capsys, "translate trained en", "only train runs under torchrun")
    assert_refused(run, capsys, "train en de new --device cuda:0", "'cuda' without a number")


def test_output_goes_through_a_link_or_to_a_device(run):
    Path("link").symlink_to("de")
    run("translate trained en --output link")
    assert Path("link").is_symlink() and Path("de").read_text("utf-8").endswith("schläft\n")
    assert run(f"translate trained en --output {os.devnull}") == ""


def assert_refused(run, capsys, command, message):
    """The last line says why, and every file is as it was."""

    def files():
        return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}

    before = files()
    with pytest.raises(SystemExit, match="2"):
        run(command)
    printed = capsys.readouterr().err
    last = printed.splitlines()[-1]
    assert ": error: " in last and message in last and "usage" not in printed
    assert files() == before
