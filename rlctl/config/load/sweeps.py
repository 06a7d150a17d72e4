"""Expands `--sweep KEY=A,B` into a recipe for each combination of values."""

import itertools
import math
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from rlctl.errors import BadInput

if TYPE_CHECKING:
    from rlctl.config.recipe import Recipe

MAX_SWEEP = 256

_QUOTED_OR_CHARACTER = re.compile(r"""(?<![^\s,\[{=])(?:"(?:\\.|[^"\\])*"|'[^']*')|.""", re.DOTALL)


def _values(text: str) -> list[str]:
    """Split at the commas that are not inside quotes, brackets or braces."""
    values = [""]
    depth = 0
    for piece in _QUOTED_OR_CHARACTER.findall(text):
        if piece in "[{":
            depth += 1
        elif piece in "]}":
            depth -= 1
        if piece == "," and depth <= 0:
            values.append("")
        else:
            values[-1] += piece
    return [value.strip() for value in values]


def load(source: str, overrides: Sequence[str], sweeps: Sequence[str]) -> "list[Recipe]":
    """Load a sweep's recipes, named for their values, or numbered if such names are too long or equal."""
    from rlctl.config.load import recipe_file

    axes: dict[str, list[str]] = {}
    for sweep in sweeps:
        key, _, text = map(str.strip, sweep.partition("="))
        if not key or key in axes or not all(_values(text)):
            fix = "For example: --sweep train.lr=1e-6,1e-5"
            raise BadInput(f"--sweep {sweep[:80]}", "expected KEY=A,B with each key once", fix)
        axes[key] = _values(text)
    count = math.prod(len(values) for values in axes.values())
    if count > MAX_SWEEP:
        raise BadInput(
            "--sweep", f"it makes {count:,} runs, and the limit is {MAX_SWEEP}", "Sweep fewer values."
        )
    points = [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
    recipes = [recipe_file.load(source, [*overrides, *map("=".join, point.items())]) for point in points]
    if axes and "name" not in axes:
        names = [
            "-".join([recipe.name, *(f"{key.rpartition('.')[2]}-{value}" for key, value in point.items())])
            for recipe, point in zip(recipes, points, strict=True)
        ]
        usable = len(set(names)) == count and all(re.fullmatch(r"[\w.+-]{1,64}", name) for name in names)
        for index, (recipe, name) in enumerate(zip(recipes, names, strict=True), 1):
            recipe.name = name if usable else f"{recipe.name[:60]}-{index}"
    return recipes
