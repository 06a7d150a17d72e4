"""Turns a row into the JSON values that an agent is given."""

import json
from functools import partial
from typing import Any

import msgspec

from rlctl.engine.data.readers.rows import AmbiguousCell, DataSource, Row
from rlctl.errors import BadInput

_JSON = json.JSONEncoder(ensure_ascii=False, default=partial(msgspec.to_builtins, enc_hook=str))


def json_fields(row: Row) -> dict[str, Any]:
    """Return every column in strict JSON values, so that an agent in any language can parse the row.

    Dates and durations become ISO 8601, decimals text, bytes Base64, and NaN and the infinities null.
    """
    try:
        text = _JSON.encode(row.fields).encode()
        return dict(json.loads(text, parse_constant=lambda _: None))
    except UnicodeEncodeError:
        raise BadInput(row.place, "it holds half of a surrogate pair, which is not text", "Fix it.") from None
    except RecursionError:
        raise BadInput(row.place, "its values are nested too deeply", "Fix or remove the row.") from None


def note_ambiguous_cells(row: Row, source: DataSource, noted: set[str]) -> None:
    """Note each column's first doubtful spreadsheet cell. It is not refused, as it may never be read."""
    for column, cell in row.fields.items():
        if isinstance(cell, AmbiguousCell) and column not in noted:
            noted.add(column)
            place = row.place.rpartition(", ")[2]
            source.add_note(f"in {place}, column {column!r} {cell.cause}, and the agent gets {cell!r:.60}")
