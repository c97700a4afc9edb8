"""A key's gradient comes from every query that saw it, wherever the scan finds them."""

from functools import partial
from importlib import import_module

import pytest
import torch

from fastattn.functional.local_attention import local_attention
from fastattn.testing.accuracy import assert_accurate
from tests.functional.rnn_attention import formulas
from tests.helpers import DEVICE


@pytest.mark.parametrize("visitors", [[0], [3], [0, 3], [1, 5]], ids=str)
def test_visitors_in_any_steps_of_the_scan(kernels, monkeypatch, visitors):
    module = import_module("fastattn.kernels.local_attention.backward")
    monkeypatch.setattr(module, "SCANNED_QUERIES", 2)
    centres = torch.full((1, 6), 3.5, device=DEVICE)
    centres[0, visitors] = 17.0  # in the second tile of keys
    arguments = formulas.inputs(1, 6, 19, 8, 4) | {"half_window": 1, "centres": centres}
    assert_accurate(partial(local_attention, need_weights=True), formulas.local, arguments)
