"""The files that a run writes: checked at its start, and kept from other runs."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from fastattn import files


def prepare_to_write(path: Path, *inputs: Path | None) -> None:
    """Fail now, and not after hours of work."""
    if path.is_dir():
        raise ValueError(f"{path} is a folder: give a file's name")
    if files.is_stream(path):
        return
    for written in (path, _lock(path)):
        if written.exists() and any(p and p.exists() and written.samefile(p) for p in inputs):
            raise ValueError(f"{written} is also an input: write to another file")
    if path.exists() and not os.access(path, os.W_OK):
        raise ValueError(f"{path} is read-only: write to another file")
    folder = _lock(path).parent
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        reason = "a file is in its place" if isinstance(error, FileExistsError) else error.strerror
        raise ValueError(f"can't write {path} in the folder {folder}: {reason}") from None


@contextmanager
def claimed(path: Path) -> Iterator[None]:
    """Keep other runs from writing `path`. The lock ends with the process, however that dies."""
    if files.is_stream(path):
        yield
        return
    try:
        lock = FileLock(_lock(path)).acquire(blocking=False)
    except Timeout:
        raise ValueError(f"another run is training into {path}: give this one its own") from None
    with lock:
        try:
            yield
        finally:
            with suppress(FileNotFoundError, PermissionError):  # Windows removes it on release
                _lock(path).unlink()


def write_whole(path: Path, data: bytes) -> None:
    try:
        files.write_whole(path, data)
    except OSError as error:
        raise ValueError(f"can't write {path}: {error.strerror}") from None


def _lock(path: Path) -> Path:
    return Path(os.path.realpath(path) + ".lock")
