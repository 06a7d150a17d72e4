"""The lines of a text file of any size, gzipped or not, and the encoding that a CSV file was saved in."""

import gzip
import io
import re
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path

from rlctl.engine.data.readers import limits
from rlctl.engine.data.readers.rows import DataSource
from rlctl.errors import BadInput
from rlctl.text import utf8

UTF8 = "utf-8-sig"
WINDOWS_1252 = "cp1252"

_BINARY = {
    b"PK\x03\x04": "a workbook or zip file",
    b"\xd0\xcf\x11\xe0": "an old workbook",
    b"PAR1": "Parquet",
}
_SPREADSHEET_ENCODINGS = ("utf-8", UTF8, "utf-16", "utf-16-le", "utf-16-be", WINDOWS_1252)
_BLOCK_BYTES = 2**16
_ESCAPED_BYTE = re.compile("[\udc80-\udcff]")  # how `surrogateescape` gives a byte that it cannot decode
# Nearly any bytes decode as Windows-1252, so a detector takes damaged UTF-8 and other code pages for it.
_NOT_WINDOWS_1252 = re.compile(
    rb"""
    [\xc2-\xde][\x80-\xbf]                   # UTF-8, except for the German quotation that ends in sharp s
    | [\xe0-\xf4](?!\xa0\xbb)[\x80-\xbf]{2}  # UTF-8, except for the French one that ends in an accent
    | [\xa1-\xff]{5}                         # a word in another script
    | [\x81\x8d\x8f\x90\x9d]                 # no character of Windows-1252
    """,
    re.VERBOSE,
)


def _unpacked(path: Path, raw: io.BufferedReader) -> gzip.GzipFile | io.BufferedReader:
    return gzip.GzipFile(fileobj=raw) if limits.is_gzip(path) else raw


def _blocks_beyond_ascii(path: Path) -> Iterator[bytes]:
    """Blocks of whole lines. Plain ASCII says nothing about the encoding, and is left out."""
    with path.open("rb") as raw:
        stream = _unpacked(path, raw)
        while block := stream.read(_BLOCK_BYTES) + stream.readline(limits.MAX_ROW):
            if not block.isascii() or b"\0" in block:
                yield block


def spreadsheet_encoding(path: Path) -> str:
    """UTF-8, UTF-16 or Windows-1252. Any other file counts as UTF-8, so that `pieces` names its bad line."""
    import chardet

    sample = next(_blocks_beyond_ascii(path), b"")
    found = chardet.detect(sample, include_encodings=_SPREADSHEET_ENCODINGS, compat_names=False)["encoding"]
    if found == WINDOWS_1252 and any(map(_NOT_WINDOWS_1252.search, _blocks_beyond_ascii(path))):
        return UTF8
    return UTF8 if found in (None, "utf-8") else str(found)


def pieces(source: DataSource, path: Path, encoding: str = UTF8) -> Generator[str, None, None]:
    """Lines, each ending in a line feed whatever it was saved with. One too long for a row comes in parts."""
    size = max(1, path.stat().st_size)
    with path.open("rb") as raw:
        stream = _unpacked(path, raw)
        if (start := stream.read(4)) in _BINARY:
            raise BadInput(source.name, f"this is {_BINARY[start]}, not text", "Save it as its name says.")
        if encoding == UTF8:
            utf8.refuse_utf16(start, source.name)
        stream.seek(0)
        # The decoder reads ahead of the lines, so its own error would not tell which line is at fault.
        with io.TextIOWrapper(stream, encoding, "surrogateescape" if encoding == UTF8 else "strict") as file:
            number = 1
            try:
                for count, part in enumerate(iter(lambda: file.readline(limits.MAX_ROW + 1), "")):
                    if not part.isascii() and (escaped := _ESCAPED_BYTE.search(part)):
                        raise utf8.bad_byte(f"{source.name}, line {number}", ord(escaped[0]) & 0xFF)
                    if count % 64 == 0:
                        source.done = raw.tell() / size
                    number += part.count("\n")
                    yield part
            except UnicodeDecodeError as error:
                cause = f"its {encoding} is damaged ({error.reason})"
                raise BadInput(source.name, cause, "Save the file again, as UTF-8.") from None


def lines(source: DataSource, parts: Iterable[str]) -> Iterator[str]:
    """For formats in which no line is longer than a row."""
    for number, line in enumerate(parts, 1):
        if len(line) > limits.MAX_ROW:
            raise limits.row_too_large(f"{source.name}, line {number}")
        yield line.removeprefix("\ufeff")  # files that were joined keep their byte order marks
