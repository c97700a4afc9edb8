"""Users' text files, one sentence a line, however an editor or an archive has saved them."""

import codecs
import gzip
import re
import unicodedata
import zlib
from os import PathLike
from pathlib import Path

# UTF-32 comes first: its little-endian mark begins with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
_ARCHIVES = {
    "zip": rb"PK\x03\x04",
    "bzip2": rb"BZh\d1AY&SY",
    "xz": rb"\xfd7zXZ\x00",
    "zstd": rb"\x28\xb5\x2f\xfd",
    "tar": rb"(?s).{257}ustar(\x00|  \x00)",
}


def read_lines(path: str | PathLike[str]) -> list[str]:
    """The lines of a UTF-8, UTF-16 or UTF-32 file, which may be gzipped, in Unicode's NFC.

    Line `i` of a source file stays line `i`, beside its translation: a blank line is kept, as "",
    and Unicode's line separators end no line. Like tabs and any other run of white space, they
    become one space, or none at a line's ends. Raises OSError if the file can't be opened, and
    ValueError, naming the file, if it isn't such text.
    """
    data = _unpacked(Path(path).read_bytes(), path)
    encoding = _encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = len(_split(data[: error.start].decode(encoding)))
        raise ValueError(
            f"{path}, line {line}: byte 0x{data[error.start]:02x} is not valid {encoding.upper()} "
            f"({error.reason}). The file is damaged or in another encoding, such as Windows-1252: "
            "save it as UTF-8"
        ) from None
    if "\0" in text:
        line = len(_split(text[: text.index("\0")]))
        raise ValueError(f"{path}, line {line}: a NUL byte. This isn't text: save it as UTF-8")
    # DOS ends a file with Ctrl-Z, and files that were joined bring a byte-order mark each.
    text = unicodedata.normalize("NFC", text).removesuffix("\x1a")
    lines = [line.lstrip("\ufeff") for line in _split(text)]
    return [" ".join(line.split()) for line in (lines if lines[-1] else lines[:-1])]


def _unpacked(data: bytes, path: str | PathLike[str]) -> bytes:
    if data.startswith(b"\x1f\x8b"):
        try:
            data = gzip.decompress(data)
        except (OSError, EOFError, zlib.error) as error:
            raise ValueError(f"{path}: the gzip data is damaged or cut short ({error})") from None
    for kind, signature in _ARCHIVES.items():
        if re.match(signature, data):
            raise ValueError(f"{path} is an archive ({kind}): unpack it, and pass the text inside")
    return data


def _encoding(data: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return encoding
    # With no mark, spaces and line ends give a wide encoding away: their high bytes are zero.
    zeros = [data[offset:65536:4].count(0) for offset in range(4)]
    units = len(data[:65536]) // 4
    if units and zeros[3] == units > zeros[0]:
        return "utf-32-le" if 2 * zeros[2] > units else "utf-16-le"
    if units and zeros[0] == units > zeros[3] and 2 * zeros[1] > units:
        return "utf-32-be"
    even, odd = zeros[0] + zeros[2], zeros[1] + zeros[3]
    if max(even, odd) > max(4 * min(even, odd), units // 8, 1):
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8"


def _split(text: str) -> list[str]:
    """A lone CR ends a line where that is the file's habit. Elsewhere it is a crawler's stray."""
    text = re.sub(r"\r+\n", "\n", text)
    return text.replace("\r", "\n" if text.count("\r") >= text.count("\n") else " ").split("\n")
