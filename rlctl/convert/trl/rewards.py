"""Converts TRL's reward model and reward functions to `[[reward]]`."""

import os
from typing import Any, get_args

from rlctl.convert import common
from rlctl.convert.builder import RecipeBuilder
from rlctl.convert.training_arguments.arguments import Arguments
from rlctl.rewards.trl_builtin import TrlFunction

_MODEL, _FUNCTIONS, _WEIGHTS = "--reward_model_name_or_path", "--reward_funcs", "--reward_weights"


def convert(flags: Arguments, recipe: RecipeBuilder) -> None:
    model = flags.text(_MODEL, None)
    rewards = [({"type": "classifier", "path": model}, _MODEL)] if model else []
    rewards += [(_function(flags, recipe, name), _FUNCTIONS) for name in flags.texts(_FUNCTIONS)]
    if not rewards:
        flags.refuse(_FUNCTIONS, f"it, or {_MODEL}, is required")
    weights = flags.numbers(_WEIGHTS)
    if weights and len(weights) != len(rewards):
        flags.refuse(_WEIGHTS, f"there are {len(weights)} weights for {len(rewards)} rewards")
    names: set[str] = set()
    for index, (keys, flag) in enumerate(rewards):
        table = f"reward.{index}"
        for key, value in keys.items():
            recipe.set(f"{table}.{key}", value, flag)
        if name := keys.get("function", "").rpartition(".")[2][:56]:
            recipe.set(f"{table}.name", f"{name}_{index}" if name in names else name, flag)
            names.add(name)
        if index < len(weights):
            recipe.set(f"{table}.weight", weights[index], _WEIGHTS)
        if keys.get("type") == "python":
            recipe.set(f"{table}.timeout_seconds", common.USER_CODE_TIMEOUT_SECONDS, why="TRL has no timeout")


def _function(flags: Arguments, recipe: RecipeBuilder, name: str) -> dict[str, Any]:
    """Return the keys for a built-in function, or for a dotted path from the current folder, as in TRL."""
    module, _, function = name.rpartition(".")
    is_trls = not module or module.partition(".")[0] == "trl"
    if is_trls and function in get_args(TrlFunction):
        return {"type": "trl", "function": function}
    if is_trls or not all(part.isidentifier() for part in name.split(".")):
        known = ", ".join(get_args(TrlFunction))
        flags.refuse(_FUNCTIONS, f"{name} is not a dotted path to your own function, nor one of {known}")
        return {}
    package = f"{module.partition('.')[0]}/__init__.py"
    if os.path.isfile(package):  # noqa: PTH113 (it never raises)
        return {"type": "python", "path": package, "function": name}
    path = f"{module.replace('.', '/')}.py"
    if not os.path.isfile(path):  # noqa: PTH113
        recipe.differs(f"there is no {path} here. If {module} is installed, give the reward its file's path.")
    return {"type": "python", "path": path, "function": function}
