"""examples/finetune_t5.py follows stock's losses."""

import runpy
from pathlib import Path

import pytest

import fastattn

transformers = pytest.importorskip("transformers")
pytest.importorskip("accelerate")
pytest.importorskip("sentencepiece")
EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLES)
    Path("en").write_text("A dog runs.\n\nTwo men sit on a long bench.\n", "utf-8")
    Path("de").write_text("Ein Hund läuft.\n\nZwei Männer sitzen auf einer Bank.\n", "utf-16")
    main = runpy.run_path(str(EXAMPLES / "finetune_t5.py"))["main"]
    return lambda command: main(command.split())


@pytest.mark.slow
@pytest.mark.download
def test_it_follows_stocks_losses_and_saves_a_stock_model(run):
    try:
        transformers.AutoConfig.from_pretrained("google-t5/t5-small")
    except OSError as error:
        pytest.skip(f"can't download the model: {error}")
    with fastattn.explain() as choices:
        ours = run("en de ours --steps 2 --dropout 0")
    assert "the stack runs packed" in {choice.reason for choice in choices}
    assert ours == pytest.approx(run("en de stock --steps 2 --dropout 0 --stock"), rel=0.02)
    assert ours[1] < ours[0]
    saved = transformers.AutoModelForSeq2SeqLM.from_pretrained("ours")
    assert type(saved) is transformers.T5ForConditionalGeneration


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("en missing out", "No such file or directory: 'missing'"),
        ("en de .", ". is not empty"),
        ("en de en", "File exists: 'en'"),
        ("en de out --steps 0", "--steps: must be above 0"),
    ],
)
def test_a_mistake_gets_its_cause(run, capsys, command, message):
    with pytest.raises(SystemExit, match="2"):
        run(command)
    assert message in capsys.readouterr().err
