"""Writing a file so that no failure costs the one that was there."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout


def prepare_to_write(path: Path, *inputs: Path | None) -> None:
    """Fail now, and not after hours of work."""
    if path.is_dir():
        raise ValueError(f"{path} is a folder: give a file's name")
    if _is_stream(path):
        return
    for written in (path, _partial(path), _lock(path)):
        if written.exists() and any(p and p.exists() and written.samefile(p) for p in inputs):
            raise ValueError(f"{written} is also an input: write to another file")
    if path.exists() and not os.access(path, os.W_OK):
        raise ValueError(f"{path} is read-only: write to another file")
    folder = _partial(path).parent
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        reason = "a file is in its place" if isinstance(error, FileExistsError) else error.strerror
        raise ValueError(f"can't write {path} in the folder {folder}: {reason}") from None


@contextmanager
def claimed(path: Path) -> Iterator[None]:
    """Keep other runs from writing `path`. The lock ends with the process, however that dies."""
    if _is_stream(path):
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
    """Whenever the process dies, `path` holds its old bytes or all of `data`."""
    try:
        if _is_stream(path):
            path.write_bytes(data)
        else:
            _replace(path, data)
    except OSError as error:
        raise ValueError(f"can't write {path}: {error.strerror}") from None


def _replace(path: Path, data: bytes) -> None:
    partial = _partial(path)
    try:
        with partial.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, partial)
        partial.replace(os.path.realpath(path))
    finally:
        partial.unlink(missing_ok=True)


def _partial(path: Path) -> Path:
    """Beside the file that a link points to, since a rename can't leave its file system."""
    return Path(os.path.realpath(path) + ".partial")


def _lock(path: Path) -> Path:
    return Path(os.path.realpath(path) + ".lock")


def _is_stream(path: Path) -> bool:
    """A pipe or a device, such as /dev/stdout."""
    return path.exists() and (not path.is_file() or path.absolute().parent == Path("/dev"))
