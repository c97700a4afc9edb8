"""What an earlier release saved still loads, and gives that release's outputs and gradients."""

import gzip
import io
import re
from functools import cache
from pathlib import Path

import pytest
import torch
from torch.export.passes import move_to_device_pass

import fastattn
from fastattn.testing.launches import recorded_launches
from tests.helpers import DEVICE
from tests.released.write import PICKLES, PROGRAMS, STATE_DICTS, SUBJECTS, results, run_program

FOLDER = Path(__file__).parent / "0.1.0"

pytestmark = pytest.mark.filterwarnings("ignore:enable_nested_tensor is True")


@pytest.fixture(autouse=True)
def no_cudnn(monkeypatch):
    """Its RNNs use TF32 by default."""
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)


def load(name, **options):
    return torch.load(FOLDER / f"{name}.pt", DEVICE, **options)


@cache
def load_program(name):
    archive = gzip.decompress((FOLDER / f"{name}.pt2.gz").read_bytes())
    return move_to_device_pass(torch.export.load(io.BytesIO(archive)), DEVICE)


def assert_as_released(name, use, thing, launches_kernels):
    expected = load("expected")
    with recorded_launches() as launches:
        found = results(use, thing, expected["inputs"])
    torch.testing.assert_close(found, expected["results"][name], rtol=1e-4, atol=2e-5)
    assert bool(launches) == launches_kernels


@pytest.mark.parametrize("name", PICKLES)
def test_a_whole_pickle(backend, name):
    _, use = SUBJECTS[name]
    assert_as_released(name, use, load(name, weights_only=False), backend == "triton")


@pytest.mark.parametrize("name", STATE_DICTS)
def test_a_state_dict(backend, name):
    make, use = SUBJECTS[name]
    module = make().to(DEVICE)
    module.load_state_dict(load("state_dicts")[name])
    assert_as_released(name, use, module, backend == "triton")


@pytest.mark.parametrize("name", PROGRAMS)
def test_an_exported_program(backend, name):
    """Its operators were chosen when it was exported, so it launches kernels on either backend."""
    assert_as_released(f"{name} program", run_program, load_program(name).module(), True)


def test_a_pickled_model_can_be_reverted():
    model = fastattn.revert(load("converted", weights_only=False))
    assert all(type(module).__module__.startswith("torch.") for module in model.modules())


def test_the_files_hold_every_class_and_operator_of_the_release():
    pickles = b"".join((FOLDER / f"{name}.pt").read_bytes() for name in PICKLES)
    assert {name.decode() for name in re.findall(rb"cfastattn\.nn\.\w+\n(\w+)", pickles)} == {
        "AttentionMemory", "BahdanauAttention", "CachedDecoder", "KeyValueCache", "LuongAttention",
        "MultiheadAttention", "Transformer", "TransformerDecoder", "TransformerDecoderLayer",
        "TransformerEncoder", "TransformerEncoderLayer",
    }  # fmt: skip
    graphs = "".join(str(load_program(name).graph) for name in PROGRAMS)
    assert set(re.findall(r"ops\.fastattn\.(\w+)", graphs)) == {
        "add_layer_norm", "additive_attention", "attention", "feed_forward", "linear_cross_entropy",
        "local_attention",
    }  # fmt: skip
