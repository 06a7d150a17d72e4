"""The account of rows that are left out. It does not grow with their number."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from rlctl.engine.chat.messages import Unprinted
from rlctl.errors import BadInput, describe
from rlctl.run.plan import Dropped

HELD_OUT = "with a prompt that is also in data.eval"
_PLACES_SHOWN = 5
_REASONS_SHOWN = 10


class Unfit(Exception):
    """Why a row is dropped."""


@contextmanager
def templating(place: str = "") -> Iterator[None]:
    try:
        yield
    except Unprinted as error:
        raise BadInput(place, error.cause, error.fix) from None
    except Exception as error:  # a template can raise anything
        raise Unfit(f"rejected by the chat template ({describe(error)[:200]})") from None


class Drops:
    def __init__(self, label: str) -> None:
        self._label = label
        self._counts: Counter[str] = Counter()
        self._places: dict[str, list[str]] = {}

    def add(self, reason: str, place: str) -> None:
        if reason != HELD_OUT and reason not in self._counts and len(self._counts) >= _REASONS_SHOWN:
            reason = "left out for other reasons"
        self._counts[reason] += 1
        if self._counts[reason] <= _PLACES_SHOWN:
            self._places.setdefault(reason, []).append(place)

    @property
    def account(self) -> list[Dropped]:
        return [Dropped(self._label, why, count, self._places[why]) for why, count in self._counts.items()]
