"""A pretrained model gives its own hidden states through our encoder and kernels."""

import runpy
from pathlib import Path
from unittest import mock

import pytest

from tests.helpers import DEVICE

SCRIPT = str(Path(__file__).parents[2] / "examples" / "minilm.py")


@pytest.mark.slow
@pytest.mark.download
def test_minilm_gives_the_hidden_states_of_transformers(request):
    pytest.importorskip("transformers")
    example = runpy.run_path(SCRIPT)
    try:
        tokenizer, bert = example["load"]()
    except OSError as error:
        pytest.skip(f"can't download the model: {error}")
    request.getfixturevalue("kernels")  # only now, or it would fail a test that skips
    assert example["relative_error"](tokenizer, bert.to(DEVICE)) <= 1e-4


@pytest.mark.parametrize(
    ("error", "message"), [(OSError, "can't download sentence"), (ImportError, "pip install")]
)
def test_what_is_missing_is_named(capsys, error, message):
    main = runpy.run_path(SCRIPT)["main"]
    missing = {"load": mock.Mock(side_effect=error), "strict_interpreter": mock.Mock()}
    with mock.patch.dict(main.__globals__, missing), pytest.raises(SystemExit, match="2"):
        main([])
    assert message in capsys.readouterr().err
