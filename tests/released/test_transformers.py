"""Converted transformers models that 0.2.0 stored keep their options, and give its loss."""

from pathlib import Path

import pytest
import torch

import fastattn
from fastattn.testing.launches import recorded_launches
from tests.helpers import DEVICE
from tests.integrations.tiny import called, packed_stacks, stacks_with_padding
from tests.released.write_transformers import FAMILIES, FOLDER_FAMILY

transformers = pytest.importorskip(
    "transformers", "5.27", reason="the pickles hold its modules' attributes"
)
FOLDER = Path(__file__).parent / "0.2.0"


def load(family):
    return torch.load(FOLDER / f"transformers_{family}.pt", DEVICE, weights_only=False)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_pickled_model(backend, family):
    saved = load(family)
    with fastattn.explain() as choices, recorded_launches() as launches:
        outputs = saved["model"](**saved["inputs"])
    assert packed_stacks(choices) == stacks_with_padding(family) and not called(choices)
    assert bool(launches) == (backend == "triton")
    assert (outputs.logits is None) == ("fused_loss" in FAMILIES[family])
    torch.testing.assert_close(outputs.loss, saved["loss"])
    torch.testing.assert_close(
        fastattn.revert(saved["model"])(**saved["inputs"]).loss, saved["loss"]
    )


def test_a_converted_model_s_folder_opens_as_a_stock_model():
    saved, path = load(FOLDER_FAMILY), FOLDER / f"transformers_{FOLDER_FAMILY}"
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(path).to(DEVICE).train()
    torch.testing.assert_close(model(**saved["inputs"]).loss, saved["loss"])
    fastattn.convert(model, **FAMILIES[FOLDER_FAMILY])
    torch.testing.assert_close(model(**saved["inputs"]).loss, saved["loss"])
