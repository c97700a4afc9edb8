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
from tests.released.write import (
    FOLDERS,
    PICKLES,
    PROGRAMS,
    STATE_DICTS,
    SUBJECTS,
    held,
    results,
    run_program,
)

HERE = Path(__file__).parent
RELEASES = "0.1.0", "0.2.0"
OPERATORS = {}
OPERATORS["0.1.0"] = {
    "add_layer_norm", "additive_attention", "attention", "feed_forward", "linear_cross_entropy",
    "local_attention",
}  # fmt: skip
OPERATORS["0.2.0"] = OPERATORS["0.1.0"] | {
    "add_rms_norm", "attention_with_lse", "gated_feed_forward", "general_linear_cross_entropy",
}  # fmt: skip

pytestmark = pytest.mark.filterwarnings("ignore:enable_nested_tensor is True")


@pytest.fixture(autouse=True)
def no_cudnn(monkeypatch):
    """Its RNNs use TF32 by default."""
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)


def each(names):
    cases = [(release, name) for release in RELEASES for name in held(release, names)]
    return pytest.mark.parametrize(("release", "name"), cases)


def load(release, name, **options):
    return torch.load(HERE / release / f"{name}.pt", DEVICE, **options)


@cache
def load_program(release, name):
    archive = gzip.decompress((HERE / release / f"{name}.pt2.gz").read_bytes())
    return move_to_device_pass(torch.export.load(io.BytesIO(archive)), DEVICE)


def assert_as_released(release, name, use, thing, launches_kernels):
    expected = load(release, "expected")
    with recorded_launches() as launches:
        found = results(use, thing, expected["inputs"])
    torch.testing.assert_close(found, expected["results"][name], rtol=1e-4, atol=2e-5)
    assert bool(launches) == launches_kernels


@each(PICKLES)
def test_a_whole_pickle(backend, release, name):
    _, use = SUBJECTS[name]
    thing = load(release, name, weights_only=False)
    assert_as_released(release, name, use, thing, backend == "triton")


@each(STATE_DICTS)
def test_a_state_dict(backend, release, name):
    make, use = SUBJECTS[name]
    module = make().to(DEVICE)
    module.load_state_dict(load(release, "state_dicts")[name])
    assert_as_released(release, name, use, module, backend == "triton")


@pytest.mark.parametrize("name", FOLDERS)
def test_a_folder(backend, name):
    make, use = SUBJECTS[name]
    model = type(make()).from_pretrained(HERE / "0.2.0" / name).to(DEVICE)
    assert_as_released("0.2.0", name, use, model, backend == "triton")


@each(PROGRAMS)
def test_an_exported_program(backend, release, name):
    """Its operators were chosen when it was exported, so it launches kernels on either backend."""
    program = load_program(release, name).module()
    assert_as_released(release, f"{name} program", run_program, program, True)


@each(["converted", "budgeted"])
def test_a_pickled_model_can_be_reverted(release, name):
    model = fastattn.revert(load(release, name, weights_only=False))
    assert all(type(module).__module__.startswith("torch.") for module in model.modules())


@pytest.mark.parametrize("release", RELEASES)
def test_the_files_hold_every_class_and_operator_of_the_release(release):
    files = [HERE / release / f"{name}.pt" for name in held(release, PICKLES)]
    classes = re.findall(rb"cfastattn\.nn\.[\w.]+\n(\w+)", b"".join(map(Path.read_bytes, files)))
    assert {name.decode() for name in classes} == {
        "AttentionMemory", "BahdanauAttention", "CachedDecoder", "KeyValueCache", "LuongAttention",
        "MultiheadAttention", "Transformer", "TransformerDecoder", "TransformerDecoderLayer",
        "TransformerEncoder", "TransformerEncoderLayer",
    }  # fmt: skip
    graphs = "".join(str(load_program(release, name).graph) for name in held(release, PROGRAMS))
    assert set(re.findall(r"ops\.fastattn\.(\w+)", graphs)) == OPERATORS[release]
