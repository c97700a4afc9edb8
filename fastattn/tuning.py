"""The settings that `fastattn tune` has measured on a GPU, in place of our guesses.

    attention KERNEL dWIDTH    (queries, keys, warps, stages) in half precision, for each row of the
                               table in `kernels/attention/tiles.py`, at widths 64, 128 and 256
    feed_forward relu          The fields of `kernels.common.matmul.Tiles`, for large matmuls in
    feed_forward smooth        half precision
    gated_feed_forward
    handover attention dWIDTH  The length from which PyTorch gets half-precision attention that has
                               no mask and no dropout. None is never.
    handover feed_forward      The width from which cuBLAS gets the fused matmuls. None is never.
    handover float32 attention, handover float32 feed_forward
                               Whether PyTorch gets those in float32 without TF32

Each kind of GPU has one JSON file, in `$FASTATTN_HOME` or else `~/.cache/fastattn`. A setting was
checked for one compiler and one version of the kernels, so it holds only for those.
"""

import hashlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import torch

import fastattn
from fastattn.backend import logger, note
from fastattn.files import write_whole
from fastattn.internals import constant_for_dynamo
from fastattn.plans.plan import forget

FORMAT = 1

Settings = Mapping[str, Any]

_trials: list[Settings] = []


@constant_for_dynamo  # compiled code keeps the handovers that it was compiled with
def setting(device: torch.device, name: str, default: Any) -> Any:
    """The measured value if there is one, which `explain()` then lists."""
    if _trials:
        return _trials[-1].get(name, default)
    if name not in (settings := stored(device)):
        return default
    note("tuning", "triton", f"{name} is {settings[name]}, from {path(device)}")
    return settings[name]


@contextmanager
def trying(settings: Settings) -> Iterator[None]:
    """Use these settings and no others, on every device."""
    _trials.append(settings)
    forget()  # a plan keeps the settings that it was traced with
    try:
        yield
    finally:
        _trials.pop()
        forget()


@contextmanager
def watching() -> Iterator[set[str]]:
    """Use the defaults, and yield a set that gains the name of each setting that is read."""
    names: set[str] = set()

    class Watched(dict):
        def get(self, name: str, default: Any = None) -> Any:
            names.add(name)
            return default

    with trying(Watched()):
        yield names


@cache
def stored(device: torch.device) -> Settings:
    """What the file for this GPU holds. A process reads it once."""
    return {} if (gpu := gpu_name(device)) is None else _read(gpu)


def save(device: torch.device, settings: Settings) -> Path:
    """Replace this GPU's settings."""
    file = path(device)
    content = _header(gpu_name(device)) | {"settings": settings, "sha256": _digest(settings)}
    file.parent.mkdir(parents=True, exist_ok=True)
    write_whole(file, f"{json.dumps(content, indent=1)}\n".encode())
    reload()
    return file


def reset() -> list[Path]:
    """Delete every GPU's file, and return their paths."""
    files = sorted(_folder().glob("tuned-*.json"))
    for file in files:
        file.unlink()
    reload()
    return files


def reload() -> None:
    stored.cache_clear()
    _read.cache_clear()
    forget()


def path(device: torch.device) -> Path:
    if (gpu := gpu_name(device)) is None:
        raise ValueError(f"only an NVIDIA GPU can be tuned, not {device}")
    return _file(gpu)


def gpu_name(device: torch.device) -> str | None:
    is_gpu = device.type == "cuda" and torch.cuda.is_available()
    return torch.cuda.get_device_name(device) if is_gpu else None


def _folder() -> Path:
    return Path(os.environ.get("FASTATTN_HOME") or os.path.expanduser("~/.cache/fastattn"))


def _file(gpu: str) -> Path:
    return _folder() / f"tuned-{re.sub(r'[^A-Za-z0-9]+', '-', gpu)}.json"


def _header(gpu: str | None) -> dict[str, Any]:
    import triton

    versions = {"triton": triton.__version__, "fastattn": fastattn.__version__}
    return {"format": FORMAT, "gpu": gpu, **versions}


def _digest(settings: Any) -> str:
    """A changed digit could still be a valid tile, but not one that was checked."""
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()


@cache  # by the GPU's name, so that eight of a kind give one warning
def _read(gpu: str) -> Settings:
    file = _file(gpu)
    try:
        return _parse(file.read_bytes(), gpu)
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError, RecursionError) as error:
        logger.warning(
            "fastattn ignores %s: %s. Run `fastattn tune` again, or `fastattn tune --reset`",
            file, error,
        )  # fmt: skip
        return {}


def _parse(text: bytes, gpu: str) -> Settings:
    content = json.loads(text)
    if not isinstance(content, dict):
        raise ValueError("it is not the tuner's file")
    for field, expected in _header(gpu).items():
        if content.get(field) != expected:
            raise ValueError(f"its {field} is {content.get(field)}, and here it is {expected}")
    settings = content.get("settings")
    if not isinstance(settings, dict) or content.get("sha256") != _digest(settings):
        raise ValueError("its settings have changed since they were measured")
    return {name: tuple(v) if isinstance(v, list) else v for name, v in settings.items()}
