"""Counts the dropped rows by reason, in bounded memory."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from rlctl.engine.chat.messages import NotRenderedError
from rlctl.errors import BadInput, describe
from rlctl.run.plan import DroppedRows

HELD_OUT = "with a prompt that is also in data.eval"
HELD_OUT_TASK = "with a task that is also in data.eval"
_PLACES_SHOWN = 5
_REASONS_SHOWN = 10


class DropRow(Exception):
    """Raised to drop a row. The message is the reason, worded to follow "3 rows"."""


@contextmanager
def template_errors(place: str = "") -> Iterator[None]:
    """Drop a row that the chat template rejects, and refuse a row that it renders only in part."""
    try:
        yield
    except NotRenderedError as error:
        raise BadInput(place, error.cause, error.fix) from None
    except Exception as error:  # a template can raise anything
        raise DropRow(f"rejected by the chat template ({describe(error)[:200]})") from None


class Drops:
    def __init__(self, label: str) -> None:
        self._label = label
        self._counts: Counter[str] = Counter()
        self._places: dict[str, list[str]] = {}

    def add(self, reason: str, place: str) -> None:
        is_listed = reason in (HELD_OUT, HELD_OUT_TASK) or reason in self._counts
        if not is_listed and len(self._counts) >= _REASONS_SHOWN:
            reason = "left out for other reasons"
        self._counts[reason] += 1
        if self._counts[reason] <= _PLACES_SHOWN:
            self._places.setdefault(reason, []).append(place)

    @property
    def summary(self) -> list[DroppedRows]:
        return [
            DroppedRows(self._label, why, count, self._places[why]) for why, count in self._counts.items()
        ]
