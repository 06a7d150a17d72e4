"""The built-in datasets, generated for the quickstart and the demos."""

import json
from collections.abc import Callable
from typing import Any

from rlctl.engine.common.trajectory import keyed_bits
from rlctl.engine.data.selfplay.examples import examples

_PLACES = ("shop", "school", "farm", "ship", "house", "club")
_THINGS = ("books", "cups", "chairs", "keys", "hats", "lamps", "boxes", "coins")


def _reading(held_out: bool, count: int) -> list[dict[str, Any]]:
    """Generate questions that ask for one of two numbers in a sentence. A fifth of the pairs is held out."""
    rows: dict[str, str] = {}
    for place, thing, age, amount in keyed_bits(40 * count, "reading").reshape(-1, 4).tolist():
        age, amount = 10 + age % 90, 10 + amount % 90
        if age != amount and ((age + amount) % 5 == 0) == held_out:
            owner, things = _PLACES[place % len(_PLACES)], _THINGS[thing % len(_THINGS)]
            question = f"The {owner} is {age} years old and has {amount} {things}. How many {things}?"
            rows[question] = str(amount)
    return [{"question": question, "answer": answer} for question, answer in rows.items()][:count]


def _multiplications(held_out: bool, count: int) -> list[dict[str, Any]]:
    """Generate multiplications, too hard for a small model without a tool. A fifth is held out."""
    bits = keyed_bits(40 * count, "products").reshape(-1, 2).tolist()
    pairs = ((12 + a % 88, 12 + b % 88) for a, b in bits)
    distinct = dict.fromkeys(pair for pair in pairs if (sum(pair) % 5 == 0) == held_out)
    return [{"question": f"What is {a}*{b}?", "answer": str(a * b)} for a, b in distinct][:count]


def _tool_format(count: int) -> list[dict[str, Any]]:
    """Generate sums, a third of which call the interpreter. They teach how to call it, not when."""
    rows = []
    for index, bits in enumerate(keyed_bits(2 * count, "tool format").reshape(-1, 2).tolist()):
        a, b = (10 + value % 90 for value in bits)
        call = json.dumps({"name": "python", "arguments": {"code": f"print({a}+{b})"}})
        turns = [("user", f"What is {a}+{b}?")]
        if index % 3 == 0:
            turns += [("assistant", f"<tool_call>{call}</tool_call>"), ("tool", str(a + b))]
        turns.append(("assistant", str(a + b)))
        rows.append({"messages": [{"role": role, "content": content} for role, content in turns]})
    return rows


BUILTIN: dict[str, Callable[[], list[dict[str, Any]]]] = {
    "builtin:reading": lambda: _reading(False, 512),
    "builtin:reading-eval": lambda: _reading(True, 64),
    "builtin:products": lambda: _multiplications(False, 512),
    "builtin:products-eval": lambda: _multiplications(True, 48),
    "builtin:tool-format": lambda: _tool_format(192),
    "builtin:selfplay-format": lambda: examples(384),
}
