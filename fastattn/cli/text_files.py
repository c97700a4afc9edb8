"""Users' text files, one sentence a line, however an editor or an archive has saved them."""

import gzip
import json
import re
import unicodedata
import zlib
from os import PathLike
from pathlib import Path

ADVICE = (
    "It is damaged, an archive, or in another encoding, such as Windows-1252: unpack it, or save "
    "it as UTF-8"
)


def read_lines(path: str | PathLike[str]) -> list[str]:
    """The lines of a UTF-8, UTF-16 or UTF-32 file, which may be gzipped, in Unicode's NFC.

    Line `i` of a source file stays line `i`, beside its translation: a blank line is kept, as "",
    and Unicode's line separators end no line. Like tabs and any other run of white space, they
    become one space, or none at a line's ends. Raises OSError if the file can't be opened, and
    ValueError, naming the file, if it isn't such text.
    """
    return lines_of(Path(path).read_bytes(), path)


def lines_of(data: bytes, path: str | PathLike[str]) -> list[str]:
    """`read_lines` for bytes that are at hand, such as a pipe's. Errors call them `path`."""
    try:
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
    except (OSError, EOFError, zlib.error) as error:
        raise ValueError(f"{path}: the gzip data is damaged or cut short ({error})") from None
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        good = error.object[: error.start].decode(error.encoding)
        fault = f"byte 0x{error.object[error.start]:02x} is not valid {error.encoding.upper()}"
        raise ValueError(f"{path}, line {len(_split(good))}: {fault}. {ADVICE}") from None
    if "\0" in text:
        line = len(_split(text[: text.index("\0")]))
        raise ValueError(f"{path}, line {line}: a NUL byte. {ADVICE}")
    # DOS ends a file with Ctrl-Z, and files that were joined bring a byte-order mark each.
    text = unicodedata.normalize("NFC", text).removesuffix("\x1a")
    lines = [line.lstrip("\ufeff") for line in _split(text)]
    return [" ".join(line.split()) for line in (lines if lines[-1] else lines[:-1])]


def _split(text: str) -> list[str]:
    """A lone CR ends a line if the file mostly uses CRs. Otherwise it counts as a space."""
    text = re.sub(r"\r+\n", "\n", text)
    return text.replace("\r", "\n" if text.count("\r") >= text.count("\n") else " ").split("\n")
