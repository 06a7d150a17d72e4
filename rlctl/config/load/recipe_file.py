"""From a TOML file and `--set` arguments to a recipe whose paths are absolute."""

import re
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from rlctl.config.load import extends
from rlctl.config.load.messages import explain, wants_text
from rlctl.config.load.paths import anchor_paths, refuse_urls
from rlctl.config.recipe import Recipe
from rlctl.config.validate.rules import check_recipe
from rlctl.errors import BadInput

NOT_GIVEN = "(not given)"


def load(source: str, overrides: Sequence[str] = (), *, for_grading: bool = False) -> Recipe:
    """Read a recipe file, or a shipped recipe by name. One read for grading needs only its rewards."""
    layers = extends.read(source)
    table = extends.merge(layers)
    table.setdefault("name", re.sub(r"[^\w.+-]+", "-", layers[0].path.stem).strip(".+-")[:64] or "run")
    keys = change(table, overrides, Path.cwd())
    if for_grading and isinstance(table.setdefault("model", {}), dict):
        table["model"].setdefault("path", NOT_GIVEN)
    try:
        return validate(table, source, keys, agreeing=not for_grading)
    except BadInput as error:
        key = error.place.removeprefix(f"{source}: ")
        raise (error if _is_among(key, keys) else extends.blame(error, key, layers)) from None


def change(table: dict[str, Any], overrides: Sequence[str], base: Path) -> list[str]:
    """Apply each `KEY=VALUE`, and return the keys. Paths in them start at `base`."""
    keys = [override(table, one) for one in overrides]
    anchor_paths(table, base, keys)
    return keys


def validate(
    table: dict[str, Any], source: str, keys: Sequence[str] = (), *, agreeing: bool = True
) -> Recipe:
    """`keys` are those that were given with `--set`. Unless `agreeing`, each key is checked on its own."""

    def placed(key: str, cause: str, fix: str) -> BadInput:
        return BadInput(f"--set {key}" if _is_among(key, keys) else f"{source}: {key}", cause, fix)

    try:
        refuse_urls(table)
    except BadInput as error:
        raise placed(error.place, error.cause, error.fix) from None
    try:
        recipe = Recipe.model_validate(table)
    except ValidationError as error:
        raise placed(*explain(error)) from None
    if agreeing:
        check_recipe(recipe)
    return recipe


def _is_among(key: str, keys: Sequence[str]) -> bool:
    return any(f"{other}.".startswith(f"{key}.") or key.startswith(f"{other}.") for other in keys)


def override(table: dict[str, Any], given: str) -> str:
    """Apply one `KEY=VALUE`, and return the key. Rewards are reached by number: `reward.0.weight`."""
    key, equals, text = given.partition("=")
    key = key.strip()
    if not equals or not all(key.split(".")):
        raise BadInput(f"--set {given}", "expected KEY=VALUE", "For example: --set train.lr=1e-5")
    *parents, last = key.split(".")
    node: Any = table
    for part in parents:
        slot = _slot(node, part, key)
        node = node.setdefault(slot, {}) if isinstance(node, dict) else node[slot]
    node[_slot(node, last, key)] = _value(key, text)
    if key in extends.EITHER:
        node.pop(extends.EITHER[key], None)
    return key


def _slot(node: Any, part: str, key: str) -> str | int:
    if isinstance(node, dict):
        return part
    if not isinstance(node, list):
        raise BadInput(
            f"--set {key}", f"what comes before {part!r} is a value, not a table", "Check the key."
        )
    if part.isdecimal() and int(part) < len(node):
        return int(part)
    raise BadInput(
        f"--set {key}",
        f"this is a list of {len(node)}, and {part!r} is no position in it",
        "Count from 0, as in reward.0.weight, or set the whole list.",
    )


def _value(key: str, text: str) -> Any:
    """TOML where the text is TOML; otherwise, or where the key takes text, the text as typed."""
    if not wants_text(key):  # as text, Python's False and None would count as true
        if text in ("True", "False"):
            return text == "True"
        if text in ("None", "null"):
            raise BadInput(
                f"--set {key}", "a recipe has no null", "Leave the key out, or put the text in quotes."
            )
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except (ValueError, RecursionError):
        return text
    return text if wants_text(key) and not isinstance(value, str) else value
