"""Local attention's values: windows at the edges, steps, and the Gaussian's gradient."""

import math
from functools import partial
from importlib import import_module

import pytest
import torch

from fastattn.functional.local_attention import local_attention
from fastattn.testing.accuracy import assert_accurate
from tests.functional.rnn_attention import formulas
from tests.functional.rnn_attention.formulas import inputs, padding_of, spoiled
from tests.helpers import DEVICE


def check(arguments, **options):
    fused = partial(local_attention, need_weights=True)
    assert_accurate(fused, formulas.local, arguments | options)


def tensor(values):
    values = torch.as_tensor(values, device=DEVICE)
    return values.requires_grad_(values.is_floating_point())


@pytest.mark.portable
@pytest.mark.parametrize("score", ["dot", "additive"])
@pytest.mark.parametrize("centres", [None, [[0.3, 17.9, 15.0], [2.0, 0.0, 1.5], [0.0] * 3]])
def test_padding_holds_nan(backend, score, centres):
    arguments, lengths = inputs(3, 3, 18, 24, 7, torch.bfloat16), tensor([18, 2, 0])
    arguments |= {n: spoiled(arguments[n], padding_of(lengths, 18)) for n in ("key", "value")}
    if score == "dot":
        del arguments["score_weight"]
    check(arguments, half_window=2, lengths=lengths, centres=centres and tensor(centres), step=14)


@pytest.mark.parametrize("step", [0, 4, 2**40, [3], [5, 1], [2**40, 0]], ids=str)
def test_steps(backend, step):
    step = tensor(step) if isinstance(step, list) else step
    check(inputs(2, 2, 8, 4, 4), half_window=1, lengths=tensor([8, 3]), step=step)


@pytest.mark.parametrize(
    ("shape", "half_window"),
    [((1, 1, 1, 1, 1), 1), ((1, 2, 70, 5, 3), 20), ((1, 2, 5, 3, 300), 1000),
     ((1, 2, 12, 1024, 1024), 4)],
    ids=str,
)  # fmt: skip
def test_sizes(kernels, shape, half_window):
    centres = tensor(torch.rand(shape[:2]) * shape[2])
    check(inputs(*shape, torch.float16), half_window=half_window, centres=centres)


def test_more_queries_than_one_scan(kernels, monkeypatch):
    module = import_module("fastattn.kernels.local_attention.backward")
    monkeypatch.setattr(module, "SCANNED_QUERIES", 4)
    arguments = inputs(1, 10, 17, 32, 8)
    centres = torch.full((1, 10), 3.5, device=DEVICE)
    centres[0, 9] = 16.0  # the only visitor of the second tile of keys
    check(arguments, half_window=1, centres=centres)


def test_a_window_of_one_key_copies_it(backend):
    arguments = inputs(1, 4, 3, 4, 5)
    output, _ = local_attention(**arguments, half_window=0)
    assert torch.equal(output, arguments["value"][:, [0, 1, 2, 2]])


def test_centres_outside_the_source(backend):
    arguments, centres = inputs(1, 5, 12, 4, 4), tensor([[-1.5, 13.0, -1e12, 1e12, 40.0]])
    check(arguments, half_window=2, centres=centres)
    output, _ = local_attention(**arguments, half_window=2, centres=centres * math.nan)
    assert output.isnan().all()
