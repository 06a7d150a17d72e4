"""Size limits for data files. A file is checked against them before any of its rows is read."""

import gzip
import zipfile
import zlib
from pathlib import Path

from rlctl.errors import BadInput

MAX_ROW = 2**24
"""The longest row, in characters, or for Parquet in bytes."""
MAX_FILE_BYTES = 2**36
MAX_WORKBOOK_BYTES = 2**30
"""The limit on a decompressed workbook, all of whose text is in memory at once."""
_MAX_RATIO = 500
_ANY_RATIO_BYTES = 2**24


def row_too_large(place: str) -> BadInput:
    return BadInput(place, "a row may be at most 16 MiB", "Shorten it, or fix the line ends or the quotes.")


def is_gzip(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(2) == b"\x1f\x8b"


def require_size(name: str, size: int, limit: int = MAX_FILE_BYTES) -> None:
    if size > limit:
        cause = f"such a file may hold at most {limit >> 30} GiB, unpacked"
        raise BadInput(name, cause, "Split it into several, and give their folder.")


def check_file(name: str, path: Path) -> None:
    """Refuse a file that is too large, or that would be too large when decompressed."""
    packed = path.stat().st_size
    require_size(name, packed)
    if path.suffix.lower() == ".xlsx":
        try:
            with zipfile.ZipFile(path) as archive:  # it never unpacks more than a part declares
                unpacked = sum(part.file_size for part in archive.infolist())
        except zipfile.BadZipFile:
            cause = "this is not a whole xlsx workbook, or it has a password"
            raise BadInput(name, cause, "Save it again as .xlsx, with no password.") from None
        require_size(name, unpacked, MAX_WORKBOOK_BYTES)
        _require_ratio(name, packed, unpacked)
    elif is_gzip(path):
        try:
            with path.open("rb") as raw, gzip.open(raw) as file:
                while file.read(2**20):
                    require_size(name, file.tell())
                    _require_ratio(name, raw.tell(), file.tell())
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise BadInput(name, f"this is not a whole gzip file ({error})", "Copy it again.") from None


def _require_ratio(name: str, packed: int, unpacked: int) -> None:
    if unpacked > max(_ANY_RATIO_BYTES, _MAX_RATIO * packed):
        cause = f"it unpacks to over {_MAX_RATIO} times its size"
        raise BadInput(name, cause, "If it really is data, give it as plain JSONL or CSV.")
