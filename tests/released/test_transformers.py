"""Converted transformers models that 0.2.0 pickled keep their options, and give its loss."""

from pathlib import Path

import pytest
import torch

import fastattn
from tests.helpers import DEVICE
from tests.integrations.tiny import called, packed_stacks, stacks_with_padding
from tests.released.write_transformers import FAMILIES

pytest.importorskip("transformers", "5.27", reason="the pickles hold its modules' attributes")


@pytest.mark.parametrize("family", FAMILIES)
def test_a_pickled_model(backend, family):
    path = Path(__file__).parent / "0.2.0" / f"transformers_{family}.pt"
    saved = torch.load(path, DEVICE, weights_only=False)
    with fastattn.explain() as choices:
        outputs = saved["model"](**saved["inputs"])
    assert packed_stacks(choices) == stacks_with_padding(family) and not called(choices)
    assert outputs.logits is None
    torch.testing.assert_close(outputs.loss, saved["loss"])
    torch.testing.assert_close(
        fastattn.revert(saved["model"])(**saved["inputs"]).loss, saved["loss"]
    )
