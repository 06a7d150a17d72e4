"""Streams the lines of a text file, gzipped or not, and detects the encoding of a CSV file."""

import gzip
import io
import re
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path

from rlctl.engine.data.readers import limits
from rlctl.engine.data.readers.rows import DataSource
from rlctl.errors import BadInput
from rlctl.text import utf8

_UTF8 = "utf-8-sig"
_EXCEL_ENCODINGS = ("utf-8", _UTF8, "utf-16", "utf-16-le", "utf-16-be", "cp1252")
_MAGIC_BYTES = {
    b"PK\x03\x04": "a workbook or zip file",
    b"\xd0\xcf\x11\xe0": "an old workbook",
    b"PAR1": "Parquet",
}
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


def _decompressed(path: Path, raw: io.BufferedReader) -> gzip.GzipFile | io.BufferedReader:
    return gzip.GzipFile(fileobj=raw) if limits.is_gzip(path) else raw


def _non_ascii_blocks(path: Path) -> Iterator[bytes]:
    """Yield blocks of whole lines, skipping plain ASCII, which says nothing about the encoding."""
    with path.open("rb") as raw:
        stream = _decompressed(path, raw)
        for block in iter(lambda: stream.read(_BLOCK_BYTES) + stream.readline(limits.MAX_ROW), b""):
            if not block.isascii() or b"\0" in block:
                yield block


def detect_encoding(source: DataSource, path: Path) -> str:
    """Return UTF-8, UTF-16 or Windows-1252. Any other file counts as UTF-8, so that its bad line is named."""
    import chardet

    sample = next(_non_ascii_blocks(path), b"")
    encoding = chardet.detect(sample, include_encodings=_EXCEL_ENCODINGS, compat_names=False)["encoding"]
    if encoding == "cp1252":
        if any(map(_NOT_WINDOWS_1252.search, _non_ascii_blocks(path))):
            return _UTF8
        source.add_note("it is not UTF-8, and was read as Windows-1252")
    return encoding or _UTF8


def read_chunks(source: DataSource, path: Path, encoding: str = _UTF8) -> Generator[str, None, None]:
    """Yield lines with universal newlines. A line that is longer than a row may be comes in chunks."""
    size = max(1, path.stat().st_size)
    is_utf16 = encoding.startswith("utf-16")
    with path.open("rb") as raw:
        stream = _decompressed(path, raw)
        start = stream.read(4)
        if start in _MAGIC_BYTES:
            raise BadInput(
                source.name, f"this is {_MAGIC_BYTES[start]}, not text", "Save it as its name says."
            )
        if not is_utf16:
            utf8.refuse_utf16(start, source.name)
        stream.seek(0)
        # The decoder reads ahead of the lines, so its own error would not tell which line is at fault.
        with io.TextIOWrapper(stream, encoding, "strict" if is_utf16 else "surrogateescape") as file:
            number = 1
            try:
                for count, chunk in enumerate(iter(lambda: file.readline(limits.MAX_ROW + 1), "")):
                    if not chunk.isascii() and (escaped := _ESCAPED_BYTE.search(chunk)):
                        raise utf8.bad_byte(f"{source.name}, line {number}", ord(escaped[0]) & 0xFF)
                    if count % 64 == 0:
                        source.fraction_read = raw.tell() / size
                    number += chunk.count("\n")
                    yield chunk
            except UnicodeDecodeError as error:
                cause = f"its {encoding} is damaged ({error.reason})"
                raise BadInput(source.name, cause, "Save the file again, as UTF-8.") from None


def read_lines(source: DataSource, path: Path, encoding: str = _UTF8) -> Generator[str, None, None]:
    """Yield whole lines, for the formats in which no line is longer than a row."""
    for number, line in enumerate(read_chunks(source, path, encoding), 1):
        if len(line) > limits.MAX_ROW:
            raise limits.row_too_large(f"{source.name}, line {number}")
        yield line.removeprefix("\ufeff")  # concatenated files keep their byte order marks


def take(chunks: Iterable[str], size: int) -> list[str]:
    """Consume chunks until they add up to more than `size` characters."""
    taken = []
    for chunk in chunks:
        taken.append(chunk)
        size -= len(chunk)
        if size < 0:
            break
    return taken
