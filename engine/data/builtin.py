"""Generated data for the quickstart and the demos."""

import json
from collections.abc import Callable
from typing import Any

from rlctl.engine.common.trajectory import keyed_bits
from rlctl.engine.data.selfplay.examples import examples

_PLACES = ("shop", "school", "farm", "ship", "house", "club")
_THINGS = ("books", "cups", "chairs", "keys", "hats", "lamps", "boxes", "coins")


def _reading(held_out: bool, count: int) -> list[dict[str, Any]]:
    """Find one of two numbers in a sentence. A fifth of all pairs of numbers is held out."""
    rows: dict[str, str] = {}
    for place, thing, age, amount in keyed_bits(40 * count, "reading").reshape(-1, 4).tolist():
        age, amount = 10 + age % 90, 10 + amount % 90
        if age != amount and ((age + amount) % 5 == 0) == held_out:
            owner, things = _PLACES[place % len(_PLACES)], _THINGS[thing % len(_THINGS)]
            rows[f"The {owner} is {age} years old and has {amount} {things}. How many {things}?"] = str(
                amount
            )
    return [{"question": question, "answer": answer} for question, answer in rows.items()][:count]


def _products(held_out: bool, count: int) -> list[dict[str, Any]]:
    """Too hard for a small model without a tool. A fifth of all pairs is held out."""
    pairs = (
        (12 + a % 88, 12 + b % 88) for a, b in keyed_bits(40 * count, "products").reshape(-1, 2).tolist()
    )
    own = dict.fromkeys(pair for pair in pairs if (sum(pair) % 5 == 0) == held_out)
    return [{"question": f"What is {a}*{b}?", "answer": str(a * b)} for a, b in own][:count]


def _tool_format(count: int) -> list[dict[str, Any]]:
    """Sums, two in three answered outright and the others with the interpreter: how to call it, not when."""
    rows = []
    for index, bits in enumerate(keyed_bits(2 * count, "tool format").reshape(-1, 2).tolist()):
        a, b = (10 + one % 90 for one in bits)
        call = json.dumps({"name": "python", "arguments": {"code": f"print({a}+{b})"}})
        aside = [("assistant", f"<tool_call>{call}</tool_call>"), ("tool", str(a + b))] * (index % 3 == 0)
        said = [("user", f"What is {a}+{b}?"), *aside, ("assistant", str(a + b))]
        rows.append({"messages": [{"role": role, "content": content} for role, content in said]})
    return rows


BUILTIN: dict[str, Callable[[], list[dict[str, Any]]]] = {
    "builtin:reading": lambda: _reading(False, 512),
    "builtin:reading-eval": lambda: _reading(True, 64),
    "builtin:products": lambda: _products(False, 512),
    "builtin:products-eval": lambda: _products(True, 48),
    "builtin:tool-format": lambda: _tool_format(192),
    "builtin:selfplay-format": lambda: examples(384),
}
