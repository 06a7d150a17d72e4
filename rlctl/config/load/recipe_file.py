"""Loads a recipe from a TOML file and `--set` arguments, and validates it."""

import re
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from rlctl.config.keys import field_of_dotted_key, takes_only_text
from rlctl.config.load import extends
from rlctl.config.load.messages import explain
from rlctl.config.load.paths import anchor_paths, refuse_urls
from rlctl.config.recipe import Recipe
from rlctl.config.validate.rules import check_recipe
from rlctl.errors import BadInput

NOT_GIVEN = "(not given)"


def load(source: str, overrides: Sequence[str] = (), *, for_grading: bool = False) -> Recipe:
    """Load a recipe file, or a shipped recipe by name. A recipe for `rlctl grade` needs only its rewards."""
    layers = extends.read(source)
    table = extends.merge(layers)
    table.setdefault("name", re.sub(r"[^\w.+-]+", "-", layers[0].path.stem).strip(".+-")[:64] or "run")
    keys = change(table, overrides, Path.cwd())
    if for_grading and isinstance(table.setdefault("model", {}), dict):
        table["model"].setdefault("path", NOT_GIVEN)
    try:
        return validate(table, source, keys, check_rules=not for_grading)
    except BadInput as error:
        key = error.place.removeprefix(f"{source}: ")
        raise (error if _is_among(key, keys) else extends.blame(error, key, layers)) from None


def change(table: dict[str, Any], overrides: Sequence[str], base: Path) -> list[str]:
    """Apply each `KEY=VALUE`, and return the keys. Relative paths in the values start at `base`."""
    keys = [override(table, assignment) for assignment in overrides]
    anchor_paths(table, base, keys)
    return keys


def validate(
    table: dict[str, Any], source: str, keys: Sequence[str] = (), *, check_rules: bool = True
) -> Recipe:
    """Validate a recipe's table. An error in one of `keys` is reported as an error in `--set`.

    Without `check_rules`, the rules that span several keys are skipped.
    """

    def located(key: str, cause: str, fix: str) -> BadInput:
        return BadInput(f"--set {key}" if _is_among(key, keys) else f"{source}: {key}", cause, fix)

    try:
        refuse_urls(table)
    except BadInput as error:
        raise located(error.place, error.cause, error.fix) from None
    try:
        recipe = Recipe.model_validate(table)
    except ValidationError as error:
        raise located(*explain(error)) from None
    if check_rules:
        check_recipe(recipe)
    return recipe


def _is_among(key: str, keys: Sequence[str]) -> bool:
    return any(f"{other}.".startswith(f"{key}.") or key.startswith(f"{other}.") for other in keys)


def override(table: dict[str, Any], assignment: str) -> str:
    """Apply one `KEY=VALUE`, and return the key. List items are indexed: `reward.0.weight`."""
    key, equals, text = assignment.partition("=")
    key = key.strip()
    if not equals or not all(key.split(".")):
        raise BadInput(f"--set {assignment}", "expected KEY=VALUE", "For example: --set train.lr=1e-5")
    *parents, last = key.split(".")
    node: Any = table
    for part in parents:
        slot = _slot(node, part, key)
        node = node.setdefault(slot, {}) if isinstance(node, dict) else node[slot]
    slot = _slot(node, last, key)
    node[slot] = _value(key, text, node.get("type") if isinstance(node, dict) else None)
    if key in extends.EXCLUSIVE_KEYS:
        node.pop(extends.EXCLUSIVE_KEYS[key], None)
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
        f"this is a list of {len(node)}, and {part!r} is not an index in it",
        "Count from 0, as in reward.0.weight, or set the whole list.",
    )


def _value(key: str, text: str, table_type: object) -> Any:
    """Parse a value as TOML. Other text stays as typed, and so does `007` for a key that takes only text."""
    parts = key.split(".")
    is_text = takes_only_text(parts, table_type)
    field, _ = field_of_dotted_key(parts, table_type)
    is_optional = field is not None and field.default is None
    if text in ("None", "null") and (is_optional or not is_text):
        raise BadInput(
            f"--set {key}", "a recipe has no null", "Leave the key out, or put the text in quotes."
        )
    if text in ("True", "False") and not is_text:  # as text, False would count as true
        return text == "True"
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except (ValueError, RecursionError):
        return text
    return text if is_text and not isinstance(value, str) else value
