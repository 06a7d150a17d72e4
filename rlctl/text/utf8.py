"""Decodes the formats that are UTF-8 by definition: TOML, JSON, YAML and Jinja."""

import codecs

from rlctl.errors import BadInput

_SAVE_AS_UTF8 = (
    "Save the file as UTF-8, not as UTF-16 or Windows-1252. In PowerShell, use `Out-File -Encoding utf8` in "
    "place of `>`. If the file is UTF-8, type the damaged character again."
)


def decode(data: bytes, name: str) -> str:
    """Decode a whole file, and drop its byte order mark. `name` is the file's name in errors."""
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = len(error.object[: error.start + 1].splitlines())
        raise bad_byte(f"{name}, line {line}", error.object[error.start]) from None
    if "\0" in text:  # Jinja would copy NUL characters, and the text between them, into every prompt
        raise BadInput(name, "the file contains NUL characters", _SAVE_AS_UTF8)
    return text


def refuse_utf16(start: bytes, name: str) -> None:
    """Name the cause from a file's first bytes. Without a byte order mark, UTF-16 can be valid UTF-8."""
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or b"\0" in start[:2]:
        fix = "Save it as UTF-8. In Windows PowerShell, use `Out-File -Encoding utf8` in place of `>`."
        raise BadInput(name, "the file looks like UTF-16 or UTF-32, and this format must be UTF-8", fix)


def bad_byte(place: str, byte: int) -> BadInput:
    return BadInput(place, f"the byte 0x{byte:02X} is not valid UTF-8", _SAVE_AS_UTF8)
