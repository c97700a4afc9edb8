"""Users' text files, one sentence a line, however an editor or an archive has saved them."""

import gzip
import math
import re
import unicodedata
import zlib
from os import PathLike
from pathlib import Path

_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be"]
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
    return lines_of(Path(path).read_bytes(), path)


def lines_of(data: bytes, path: str | PathLike[str]) -> list[str]:
    """`read_lines` for bytes that are at hand, such as a pipe's. Errors call them `path`."""
    text = _decoded(_unpacked(data, path), path)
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


def _decoded(data: bytes, path: str | PathLike[str]) -> str:
    from charset_normalizer import from_bytes

    # With its default threshold, it would refuse text that is short or rich in punctuation.
    matches = from_bytes(
        data, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False
    )
    for match in matches:
        # Almost any bytes are valid UTF-16, so without a mark it needs spaces or line ends in it.
        latin_share = len(re.findall("[\t-\xff]", text := str(match))) / max(len(text), 1)
        if match.bom or "16" not in match.encoding or latin_share >= 1 / 16:
            return text
    good = re.split("[\udc80-\udcff]", data.decode(errors="surrogateescape"), maxsplit=1)[0]
    raise ValueError(
        f"{path}, line {len(_split(good))}: byte 0x{data[len(good.encode())]:02x} is not valid "
        "UTF-8, and the file isn't UTF-16 or UTF-32. It is damaged or in another encoding, such as "
        "Windows-1252: save it as UTF-8"
    )


def _split(text: str) -> list[str]:
    """A lone CR ends a line if the file mostly uses CRs. Otherwise it counts as a space."""
    text = re.sub(r"\r+\n", "\n", text)
    return text.replace("\r", "\n" if text.count("\r") >= text.count("\n") else " ").split("\n")
