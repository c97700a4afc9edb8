"""A pretrained model gives its own hidden states through our encoder and kernels."""

import runpy
from pathlib import Path

import pytest

from tests.helpers import DEVICE


@pytest.mark.download
def test_minilm_gives_the_hidden_states_of_transformers(request):
    pytest.importorskip("transformers")
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "minilm.py"))
    try:
        tokenizer, bert = example["load"]()
    except OSError as error:
        pytest.skip(f"can't download the model: {error}")
    request.getfixturevalue("kernels")  # only now, or it would fail a test that skips
    assert example["relative_error"](tokenizer, bert.to(DEVICE)) <= 1e-4
