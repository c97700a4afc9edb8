"""`save_pretrained` and `from_pretrained`."""

import errno
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from fastattn.models import Seq2SeqRNN, Seq2SeqTransformer
from tests.helpers import DEVICE
from tests.models.tiny import build, lively, sentences

VERSION_1 = Path(__file__).parent / "folders"
CONFIG, WEIGHTS = "config.json", "model.safetensors"
SHARED = {"pad_id": 3, "bos_id": 4, "eos_id": 5, "dropout": 0.25, "label_smoothing": 0.2}
# Between them, no field has its default.
OPTIONS = {
    "pre-norm": SHARED | {
        "attention_dropout": 0.3, "activation_dropout": 0.4, "window": 2, "unpad": True,
        "token_budget": 16,
    },
    "local-p": SHARED | {"cell": "gru", "bidirectional": True, "input_feeding": False},
    "bahdanau": {},
}  # fmt: skip


def assert_same(model, other):
    assert type(model) is type(other) and model.config == other.config
    assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0, check_device=False)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def saved(tmp_path):
    model = build("post-norm", layers=1)
    model.save_pretrained(tmp_path)
    return model


def test_the_options_below_cover_every_field():
    configs = [build(kind, layers=1, **options).config for kind, options in OPTIONS.items()]
    every = {field.name for config in configs for field in fields(config)}
    assert every == {f.name for c in configs for f in fields(c) if getattr(c, f.name) != f.default}


@pytest.mark.parametrize("kind", OPTIONS)
def test_a_loaded_model_trains_as_the_saved_one(kind, tmp_path):
    model = lively(kind, layers=1, dtype=torch.float32, **OPTIONS[kind])
    model.save_pretrained(str(tmp_path / "new" / "folder"))
    state = torch.get_rng_state()
    loaded = type(model).from_pretrained(tmp_path / "new" / "folder")
    assert_same(loaded, model)
    assert not loaded.training and torch.equal(torch.get_rng_state(), state)
    source = torch.tensor([[6, 7, 8, 5], [9, 5, 3, 3]], device=DEVICE)

    def step(model):
        torch.manual_seed(0)
        loss = model.to(DEVICE).train().loss(source, source)
        return loss, torch.autograd.grad(loss, list(model.parameters()))

    assert_close(step(loaded), step(model))


def test_each_dtype_and_tie_survives(tmp_path):
    model = build("pre-norm", dtype=torch.bfloat16, dropout=np.float32(0.25))
    model.encoder.norm.float()
    model.decoder.norm.half()
    model.encoder.layers[1] = model.encoder.layers[0]
    first, second = model.decoder.layers
    second.linear1.weight = first.linear1.weight
    model.save_pretrained(tmp_path)
    loaded = Seq2SeqTransformer.from_pretrained(tmp_path)
    assert_same(loaded, model)
    names = [name for name, _ in model.named_parameters()]  # which lists a tied weight once
    assert [name for name, _ in loaded.named_parameters()] == names
    assert sorted(load_file(tmp_path / WEIGHTS)) == sorted(names)


class Scaled(Seq2SeqRNN):
    def __init__(self, config):
        super().__init__(config)
        self.scale = torch.nn.Parameter(torch.randn(()))
        self.register_buffer("table", torch.arange(3), persistent=False)


def test_a_subclass_keeps_its_own_tensors(tmp_path):
    model = Scaled(build("luong").config)
    model.save_pretrained(tmp_path)
    assert_same(loaded := Scaled.from_pretrained(tmp_path), model)
    assert loaded.table.tolist() == [0, 1, 2]


@pytest.mark.parametrize("kind", [Seq2SeqTransformer, Seq2SeqRNN])
def test_version_1_opens_and_translates(kind):
    model = kind.from_pretrained(VERSION_1 / f"{kind.__name__}-1")
    source, target = torch.tensor([[3, 4, 5, 2], [6, 7, 2, 0]]), [[5, 4, 3, 2], [7, 6, 2, 0]]
    assert model.generate(source).tokens.tolist() == target
    assert model.loss(source, torch.tensor(target)) < 1


def test_a_loaded_model_outlives_its_files(saved, tmp_path):
    loaded = Seq2SeqTransformer.from_pretrained(tmp_path)
    (tmp_path / WEIGHTS).write_bytes(b"")
    assert_same(loaded, saved)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_from_an_editor_opens_with_its_changes(saved, tmp_path, encoding):
    text = (tmp_path / CONFIG).read_text().replace('"dropout": 0.0', '"dropout": 0.5')
    (tmp_path / CONFIG).write_text(text, encoding, newline="\r\n")
    assert Seq2SeqTransformer.from_pretrained(tmp_path).dropout.p == 0.5


def edit(*dropped, **changes):
    def change(folder):
        settings = json.loads((folder / CONFIG).read_text()) | changes
        kept = {name: value for name, value in settings.items() if name not in dropped}
        (folder / CONFIG).write_text(json.dumps(kept))

    return change


def rewrite(name, change):
    return lambda folder: (folder / name).write_bytes(change((folder / name).read_bytes()))


def anothers_weights(folder):
    build("post-norm", layers=1).save_pretrained(folder / "other")
    shutil.copy(folder / "other" / WEIGHTS, folder)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (edit(format_version=2), "config.json has format version 2.*upgrade fastattn"),
        (edit(format_version="1"), "config.json is damaged: its format_version is '1'"),
        (edit("format"), "config.json wasn't written by fastattn"),
        (edit("nhead"), "config.json is damaged: it has lost nhead"),
        (edit(model="Seq2SeqRNN"), "config.json describes a Seq2SeqRNN"),
        (edit(width=16), "config.json has settings that this fastattn doesn't know: width"),
        (edit(dropout="0.1"), "config.json is invalid: dropout"),
        (edit(norm_first="false"), "config.json is invalid: norm_first"),
        (edit(d_model=32), "model.safetensors doesn't fit .*weight has shape"),
        (edit(num_decoder_layers=2), "model.safetensors doesn't fit .*layers.1.* is missing"),
        (edit(tied_weights={"a": "b"}), "config.json has tied_weights that"),
        (rewrite(CONFIG, lambda data: data[:-9]), "config.json is damaged: it isn't valid JSON"),
        (rewrite(CONFIG, lambda data: b""), "config.json is damaged"),
        (rewrite(CONFIG, lambda data: b"[]"), "config.json wasn't written by fastattn"),
        (
            rewrite(CONFIG, lambda data: data.replace(b"{", b'{"dropout": 0.5,', 1)),
            "config.json is damaged: it gives dropout twice",
        ),
        (rewrite(WEIGHTS, lambda data: data[:-9]), "model.safetensors is damaged"),
        (rewrite(WEIGHTS, lambda data: b""), "model.safetensors is damaged"),
        (
            rewrite(WEIGHTS, lambda data: data[:-4] + bytes([data[-4] ^ 1]) + data[-3:]),
            "model.safetensors is damaged",
        ),
        (anothers_weights, "model.safetensors is damaged, or isn't the file that"),
    ],
)
def test_a_damaged_or_newer_file_is_refused_by_name(saved, tmp_path, damage, message):
    damage(tmp_path)
    with pytest.raises(ValueError, match=message):
        Seq2SeqTransformer.from_pretrained(tmp_path)


@pytest.mark.parametrize("name", [CONFIG, WEIGHTS])
def test_a_missing_file_is_named(saved, tmp_path, name):
    (tmp_path / name).unlink()
    with pytest.raises(FileNotFoundError, match=name):
        Seq2SeqTransformer.from_pretrained(tmp_path)
    with pytest.raises(FileNotFoundError, match="absent is no folder"):
        Seq2SeqTransformer.from_pretrained(tmp_path / "absent")


def test_weights_changed_on_purpose_open_without_the_digest(saved, tmp_path):
    tensors = {name: 2 * tensor for name, tensor in load_file(tmp_path / WEIGHTS).items()}
    save_file(tensors, tmp_path / WEIGHTS)
    edit("weights_sha256")(tmp_path)
    assert_close(Seq2SeqTransformer.from_pretrained(tmp_path).state_dict(), tensors)


def test_wherever_a_save_is_killed_the_folder_is_one_whole_model(saved, tmp_path, tmp_path_factory):
    """A copy of the folder at each sync and rename is what a kill there would leave."""
    left, new = [], build("pre-norm", layers=1, d_model=8)

    def after_a_copy(function):
        def call(*arguments):
            left.append(shutil.copytree(tmp_path, tmp_path_factory.mktemp("killed") / "model"))
            return function(*arguments)

        return call

    with mock.patch.multiple(os, fsync=after_a_copy(os.fsync), replace=after_a_copy(os.replace)):
        new.save_pretrained(tmp_path)
    for folder, expected in zip(left, [saved] * 3 + [new] * 3, strict=True):
        assert_same(Seq2SeqTransformer.from_pretrained(folder), expected)
        saved.save_pretrained(folder)
        assert contents(folder).keys() == {CONFIG, WEIGHTS}


def test_a_full_disk_costs_no_file(saved, tmp_path):
    before, full = contents(tmp_path), OSError(errno.ENOSPC, "No space left")
    with mock.patch("os.fsync", side_effect=[None, full]), pytest.raises(OSError, match=CONFIG):
        build("luong").save_pretrained(tmp_path)
    assert contents(tmp_path) == before


def test_saves_at_once_take_turns_and_leave_other_files_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    models = [build("luong", layers=1, d_model=width) for width in (4, 6, 8, 10)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda model: model.save_pretrained(tmp_path), models))
    loaded = Seq2SeqRNN.from_pretrained(tmp_path)
    assert_same(loaded, models[loaded.config.d_model // 2 - 2])
    assert contents(tmp_path).keys() == {CONFIG, WEIGHTS, "notes.txt"}


def test_a_model_that_could_not_be_loaded_is_not_saved(saved, tmp_path):
    before = contents(tmp_path)
    saved.adapter = torch.nn.Linear(2, 2)
    with pytest.raises(ValueError, match=r"no place for adapter\.weight"):
        saved.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="on the meta device"):
        build("luong").to("meta").save_pretrained(tmp_path)
    with pytest.raises(TypeError, match="folder must be a str or a path"):
        saved.save_pretrained(None)
    assert contents(tmp_path) == before


def test_a_compiled_part_is_saved_under_its_plain_names(tmp_path):
    model = build("post-norm", layers=1)
    expected, source = model.state_dict(), sentences(3)
    logits = model.logits(source, source)
    model.encoder = torch.compile(model.encoder, backend="eager")
    model.save_pretrained(tmp_path)
    loaded = Seq2SeqTransformer.from_pretrained(tmp_path).to(DEVICE)
    assert_close((loaded.state_dict(), loaded.logits(source, source)), (expected, logits))


@pytest.mark.parametrize(
    "settings", [{"model_type": "bert"}, {"format": "fastattn", "format_version": 2}]
)
def test_what_it_could_not_open_is_not_saved_over(tmp_path, saved, settings):
    (tmp_path / CONFIG).write_text(json.dumps(settings))
    before = contents(tmp_path)
    with pytest.raises(FileExistsError, match=CONFIG):
        saved.save_pretrained(tmp_path)
    assert contents(tmp_path) == before
