"""Generated data for the quickstart: find one of two numbers in a sentence."""

from collections.abc import Callable
from typing import Any

from rlctl.engine.trajectory import keyed_bits

_PLACES = ("shop", "school", "farm", "ship", "house", "club")
_THINGS = ("books", "cups", "chairs", "keys", "hats", "lamps", "boxes", "coins")


def _reading(held_out: bool, count: int) -> list[dict[str, Any]]:
    """A fifth of all pairs of numbers is held out, so no evaluation prompt is trained on."""
    rows: dict[str, str] = {}
    for place, thing, age, amount in keyed_bits(40 * count, "reading").reshape(-1, 4).tolist():
        age, amount = 10 + age % 90, 10 + amount % 90
        if age != amount and ((age + amount) % 5 == 0) == held_out:
            owner, things = _PLACES[place % len(_PLACES)], _THINGS[thing % len(_THINGS)]
            rows[f"The {owner} is {age} years old and has {amount} {things}. How many {things}?"] = str(
                amount
            )
    return [{"question": question, "answer": answer} for question, answer in rows.items()][:count]


BUILTIN: dict[str, Callable[[], list[dict[str, Any]]]] = {
    "builtin:reading": lambda: _reading(False, 512),
    "builtin:reading-eval": lambda: _reading(True, 64),
}
