"""Converts TRL's reward model and reward functions to `[[reward]]`."""

import os
from typing import Any, get_args

from rlctl.convert.builder import RecipeBuilder
from rlctl.convert.training_arguments.arguments import Arguments
from rlctl.convert.training_arguments.rewards import set_reward, set_weights
from rlctl.rewards.trl_builtin import TrlFunction

_MODEL, _FUNCTIONS = "--reward_model_name_or_path", "--reward_funcs"


def convert(flags: Arguments, recipe: RecipeBuilder) -> None:
    model = flags.text(_MODEL, None)
    rewards = [({"type": "classifier", "path": model}, _MODEL)] if model else []
    rewards += [(_function(flags, recipe, name), _FUNCTIONS) for name in flags.texts(_FUNCTIONS)]
    if not rewards:
        flags.refuse(_FUNCTIONS, f"it, or {_MODEL}, is required")
    names: set[str] = set()
    for index, (keys, flag) in enumerate(rewards):
        if name := keys.get("function", "").rpartition(".")[2][:56]:
            keys["name"] = f"{name}_{index}" if name in names else name
            names.add(name)
        set_reward(flags, recipe, index, keys, flag)
    set_weights(flags, recipe, len(rewards))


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
