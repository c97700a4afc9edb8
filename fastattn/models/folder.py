"""A model's folder: `config.json` and `model.safetensors`, which change as one.

Version 1 of the format. A later one gets a new number, and `read` goes on reading this one.

    config.json        format          "fastattn"
                       format_version  1
                       weights_sha256  a digest of the tensors' names, dtypes, shapes and bytes
                       and the model's own settings
    model.safetensors  the tensors, and as metadata:
                       config          a copy of the config.json that was saved with them
                       replaces        the SHA-256 of the config.json that the folder held before

No file system renames two files at once, so the rename of the weights commits a save. If the
process dies before config.json follows, `read` finds the one that they replace, and takes the copy.
"""

import hashlib
import json
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fastattn.files import staged

CONFIG, WEIGHTS = "config.json", "model.safetensors"
FORMAT, FORMAT_VERSION = "fastattn", 1


def write(folder: Path, settings: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    """The tensors are contiguous, on the CPU, and share no memory."""
    from safetensors.torch import save

    header = {"format": FORMAT, "format_version": FORMAT_VERSION}
    text = json.dumps(header | settings | {"weights_sha256": _digest(tensors)}, indent=2) + "\n"
    folder.mkdir(parents=True, exist_ok=True)
    with _locked(folder) as sync, ExitStack() as cleanup:
        config = folder / CONFIG
        replaces = ""
        if config.exists():
            _check_replaceable(data := config.read_bytes(), config)
            replaces = _sha256(data)
        metadata = {"format": "pt", "config": text, "replaces": replaces}
        files = {folder / WEIGHTS: save(tensors, metadata), config: text.encode()}
        ready = {path: cleanup.enter_context(staged(path, data)) for path, data in files.items()}
        for path, temporary in ready.items():
            os.replace(temporary, path)
            sync()  # so that a power cut can't keep the second rename and lose the first


def _check_replaceable(data: bytes, config: Path) -> None:
    """A damaged file may be saved over, but not another program's or a later version's."""
    try:
        json.loads(data)
    except ValueError:
        return
    try:
        _parsed(data, config)
    except ValueError as error:
        raise FileExistsError(f"won't save over {config.parent}: {error}") from None


def read(folder: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """What `write` was given, with any edits of config.json."""
    if not folder.is_dir():
        raise FileNotFoundError(f"{folder} is no folder: give one that save_pretrained wrote")
    config, weights = folder / CONFIG, folder / WEIGHTS
    settings = _parsed(data := config.read_bytes(), config)
    tensors, metadata = _tensors(weights)
    saved = _parsed(metadata["config"], weights) if "config" in metadata else {}

    digest = _digest(tensors)
    if settings.get("weights_sha256") != digest and metadata.get("replaces") == _sha256(data):
        settings = dict(saved)
    if settings.get("weights_sha256", digest) != digest:
        raise ValueError(
            f"{weights} is damaged, or isn't the file that {config} was saved with. If you changed "
            f"the weights yourself, delete weights_sha256 from {CONFIG}"
        )
    if lost := sorted(saved.keys() - settings.keys() - {"weights_sha256"}):
        raise ValueError(f"{config} is damaged: it has lost {', '.join(lost)}")
    for name in ("format", "format_version", "weights_sha256"):
        settings.pop(name, None)
    return settings, tensors


def model_name(folder: Path) -> object:
    """The class that config.json names."""
    return _parsed((folder / CONFIG).read_bytes(), folder / CONFIG).get("model")


def _parsed(text: bytes | str, path: Path) -> dict[str, Any]:
    def each_once(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        for name, count in Counter(name for name, _ in pairs).items():
            if count > 1:
                raise ValueError(f"{path} is damaged: it gives {name} twice")
        return dict(pairs)

    try:
        settings = json.loads(text, object_pairs_hook=each_once)  # in any UTF, with a BOM or none
    except (json.JSONDecodeError, UnicodeError, RecursionError) as error:
        raise ValueError(f"{path} is damaged: it isn't valid JSON ({error})") from None
    if not isinstance(settings, dict) or settings.get("format") != FORMAT:
        raise ValueError(f'{path} wasn\'t written by fastattn: it has no "format": "{FORMAT}"')
    version = settings.get("format_version")
    if type(version) is not int or version < 1:
        raise ValueError(f"{path} is damaged: its format_version is {version!r}")
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version}, and this fastattn reads up to version "
            f"{FORMAT_VERSION}: upgrade fastattn"
        )
    return settings


def _tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    from safetensors import SafetensorError, safe_open

    path.open("rb").close()  # safetensors' own errors don't all name the file
    try:
        with safe_open(path, "pt") as file:
            # Copies, or the model would map the file, and crash once that was written over.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}
            return tensors, file.metadata() or {}
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged, or isn't a safetensors file ({error})") from None


def _digest(tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}\n".encode())
        digest.update(tensor.flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


@contextmanager
def _locked(folder: Path) -> Iterator[Callable[[], None]]:
    """Saves take turns, and get a function that syncs the folder. Windows and some network file
    systems can do neither: a save may then fail beside another, but still mixes nothing."""
    if sys.platform == "win32":
        yield lambda: None
        return
    import fcntl

    def attempt(function: Callable[..., None], *arguments: int) -> None:
        with suppress(OSError):
            function(descriptor, *arguments)

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        attempt(fcntl.flock, fcntl.LOCK_EX)
        yield partial(attempt, os.fsync)
    finally:
        attempt(fcntl.flock, fcntl.LOCK_UN)  # a worker that was forked meanwhile would keep it
        os.close(descriptor)
