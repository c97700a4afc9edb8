"""examples/translate.py, through its command line."""

import gzip
import random
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch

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


@pytest.fixture
def run(example, tmp_path, monkeypatch, capsys):
    """Runs a command beside the files `en`, `de` and `trained`, and returns its stdout."""
    monkeypatch.chdir(tmp_path)
    Path("en").write_text("\n".join(SOURCES), "utf-8")
    Path("de").write_text("\n".join(TARGETS), "utf-8")
    shutil.copy(VERSION_1 / "small-1.safetensors", "trained")

    def run(command, *more):
        example("translate").main([*command.split(), *more, "--device", "cpu"])
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize("model", MODELS)
def test_version_1_translates_and_resumes(model, run, example):
    shutil.copy(VERSION_1 / f"{model}-1.safetensors", "old")
    assert run("translate old en").splitlines() == TARGETS
    run(f"train en de old {MODELS[model]} {VERSION_1_RECIPE} --vocab-size 4000")
    assert example("translation.checkpoint").load(Path("old")).training["step"] == 300
    assert run("translate old en --beams 1").splitlines() == TARGETS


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


def test_an_interrupted_save_leaves_the_last_checkpoint(run):
    before = Path("trained").read_bytes()
    with mock.patch("os.fsync", side_effect=KeyboardInterrupt), pytest.raises(SystemExit):
        run(f"train en de trained {MODELS['small']} {VERSION_1_RECIPE}")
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
        ("train en de en", "en is damaged, or isn't a checkpoint"),
        ("train en de .", "is a folder"),
        ("train de en trained", "trained on other text"),
        ("train en de trained", "trained with d_model 8, not 192"),
        ("train en de trained --model luong", "trained with model Seq2SeqTransformerConfig"),
        ("train en de new --vocab-size 5", "no vocabulary of 5 pieces"),
        ("train en de new --max-length 2", "--max-length"),
        ("train en de new --epochs 0", "--epochs: must be above 0"),
        ("train en de new --set width=3", "NAME among"),
        ("train en de new --set norm_first=no", "norm_first"),
        (f"train en de new {MODELS['small']} --lr 1e30 --batch-tokens 1", "lower --lr"),
        ("translate cut en", "cut is damaged"),
        ("translate foreign en", "translate.py didn't write it"),
        ("translate newer en", "format version 2"),
        ("translate trained en --output en", "en is also an input"),
    ],
)
def test_a_mistake_gets_its_cause_and_harms_no_file(command, message, run, capsys):
    Path("short").write_text("der Hund\n")
    Path("blank").write_text("\n \n")
    Path("latin").write_text("\n".join(TARGETS), "cp1252")
    Path("cut").write_bytes(Path("trained").read_bytes()[:-9])
    safetensors.save_file({"x": torch.ones(1)}, "foreign")
    newer = {"format": "fastattn-translate", "format_version": "2"}
    safetensors.save_file({"x": torch.ones(1)}, "newer", newer)
    before = {path: path.read_bytes() for path in Path().iterdir()}
    with pytest.raises(SystemExit, match="2"):
        run(command)
    assert message in capsys.readouterr().err
    assert {path: path.read_bytes() for path in Path().iterdir()} == before
