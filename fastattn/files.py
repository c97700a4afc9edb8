"""Writing a file so that no failure costs the one that was there."""

import glob
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def write_whole(path: Path, data: bytes) -> None:
    """Whenever the process dies, `path` holds its old bytes or all of `data`. A link stays one."""
    if is_stream(path):
        path.write_bytes(data)
        return
    with staged(target := Path(os.path.realpath(path)), data) as temporary:
        os.replace(temporary, target)


def is_stream(path: Path) -> bool:
    """A pipe or a device, such as /dev/stdout."""
    return path.exists() and (not path.is_file() or path.absolute().parent == Path("/dev"))


@contextmanager
def staged(path: Path, data: bytes) -> Iterator[Path]:
    """A file beside `path` that holds `data` on the disk, and is gone after the block."""
    for stale in path.parent.glob(f".{glob.escape(path.name)}.*.partial"):  # of a killed process
        stale.unlink(missing_ok=True)
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        try:
            with temporary.open("xb") as file:
                if path.exists():
                    shutil.copymode(path, temporary)
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(path)) from None
        yield temporary
    finally:
        temporary.unlink(missing_ok=True)
