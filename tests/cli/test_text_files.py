"""Text files as editors, Windows and archives save them."""

import bz2
import gzip
import io
import lzma
import tarfile
import zipfile

import pytest

from fastattn.cli.text_files import read_lines

LINES = ["Ein Mädchen läuft.", "", "Zwei Hunde 🐕 spielen.", "", "Schluß"]
TEXT = "\n".join(LINES) + "\n"
ENCODINGS = "utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"


@pytest.fixture
def read(tmp_path):
    def read(data):
        (tmp_path / "val.de").write_bytes(data)
        return read_lines(tmp_path / "val.de")

    return read


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_encodings(read, encoding, mark, pack):
    assert read(pack((mark + TEXT).encode(encoding))) == LINES


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("mark", ["", "\ufeff"])
def test_short_files(read, encoding, mark):
    for text in (
        "Hi",
        "Hi.\n",
        "Ja.",
        "...\n!!!\n",
        "éèàù ÀÉÈ\n",
        "Привет мир",
        "你好。\n",
        "$5 ~ %",
    ):
        data = (mark + text).encode(encoding)
        if mark or ord(text[0]) < 256 or encoding in ("utf-8", "utf-32-be"):
            assert read(data) == text.splitlines()
        else:  # nothing at its start tells the encoding
            with pytest.raises(ValueError, match="save it as UTF-8"):
                read(data)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [("Schluß", "cp1252"), ("Привет мир\n\n", "cp1251"), ("日本語 の 文 です\n", "shift_jis")],
)
def test_other_encodings_are_not_taken_for_utf_16(read, text, encoding):
    assert text.encode(encoding).decode("utf-16-be")
    with pytest.raises(ValueError, match=r"val\.de, line 1: .*save it as UTF-8"):
        read(text.encode(encoding))


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r", "\r\r\n"])
@pytest.mark.parametrize("final", [False, True])
def test_line_endings(read, ending, final):
    assert read((ending.join(LINES) + ending * final).encode()) == LINES


@pytest.mark.parametrize("inside", ["\u2028", "\u2029", "\x85", "\x0b", "\x0c", "\x1c", "\t"])
def test_only_line_endings_end_a_line(read, inside):
    assert read(f"one{inside}two\nthree\n".encode()) == ["one two", "three"]


@pytest.mark.parametrize(
    ("text", "lines"),
    [
        ("", []),
        ("\ufeff", []),
        ("\n", [""]),
        (" a \xa0b\t\n \t\n ", ["a b", "", ""]),
        ("a\n\n", ["a", ""]),
        ("a\rb\nc\r\nd\n", ["a b", "c", "d"]),
        ("a\rb\rc\n", ["a", "b", "c"]),
        ("\ufeffa\n\ufeffb\n", ["a", "b"]),
        ("a\r\n\x1a", ["a"]),
        ("charset=utf-16be", ["charset=utf-16be"]),
        ("Ma\u0308dchen", ["Mädchen"]),
    ],
)
def test_edges(read, text, lines):
    assert read(text.encode()) == lines


def archived(kind):
    buffer = io.BytesIO()
    if kind == "zip":
        with zipfile.ZipFile(buffer, "w") as archive:
            archive.writestr("val.de", TEXT)
    else:
        with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
            archive.addfile(tarfile.TarInfo("val.de"))
    return buffer.getvalue()


BAD_FILES = {
    r", line 3: byte 0xe4 is not valid UTF-8\. .*Windows-1252": "a\r\n\r\nMädchen".encode("cp1252"),
    ", line 2: byte 0x62 is not valid UTF-16-LE. It is damaged": "a\nb".encode("utf-16")[:-1],
    ", line 19: byte 0xff": "Mädchen\nHunde spielen\n".encode() * 9
    + b"a"
    + "Katze\n".encode("utf-16"),
    ", line 1: byte 0xe4": "Ein Mädchen läuft.\n".encode("cp1252") * 2 + b"ok\n\0",
    ", line 2: a NUL byte": b"some words\nand then \0 more",
    ": the gzip data is damaged or cut short": gzip.compress(TEXT.encode())[:-9],
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_errors_name_the_file_and_the_cause(read, message):
    with pytest.raises(ValueError, match=r"val\.de" + message):
        read(BAD_FILES[message])


@pytest.mark.parametrize(
    "data",
    [bz2.compress(TEXT.encode()), lzma.compress(TEXT.encode()), archived("zip"), archived("tar")],
    ids=["bzip2", "xz", "zip", "tar"],
)
def test_an_archive_is_refused(read, data):
    with pytest.raises(ValueError, match=r"val\.de, .*an archive.*unpack it"):
        read(data)
