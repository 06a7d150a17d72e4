"""Converts ms-swift's reward functions and reward models to `[[reward]]`."""

import ast
import warnings
from typing import get_args

from rlctl.convert import common
from rlctl.convert.builder import RecipeBuilder
from rlctl.convert.swift import hubs
from rlctl.convert.swift.launch import Launch
from rlctl.convert.swift.unmapped import CUSTOM_CODE
from rlctl.convert.training_arguments.arguments import Arguments, read_text
from rlctl.convert.training_arguments.rewards import set_reward, set_weights
from rlctl.errors import BadInput
from rlctl.rewards.swift_builtin import OPTIONS, SwiftFunction

_FUNCTIONS, _MODELS = "--reward_funcs", "--reward_model"
_PLUGINS = "--external_plugins"
_BUILT_IN = get_args(SwiftFunction)


def convert(flags: Arguments, recipe: RecipeBuilder, launch: Launch) -> None:
    if launch.kind != "grpo":
        flags.allow_only(_PLUGINS, [], CUSTOM_CODE)
        return
    functions, models = flags.texts(_FUNCTIONS), flags.texts(_MODELS)
    if not (functions or models or flags.value("--teacher_model")):
        flags.refuse(_FUNCTIONS, "it is required")
    files, classes = _read_plugins(flags)
    missing = [name for name in functions if name not in files and (name in classes or name not in _BUILT_IN)]
    for index, name in enumerate([*functions, *models]):
        if index >= len(functions):
            _reward_model(flags, recipe, index, name)
        elif name in files:
            keys = {"type": "python", "name": name, "path": files[name], "function": name}
            set_reward(flags, recipe, index, keys, _FUNCTIONS, _PLUGINS)
        else:
            _built_in(flags, recipe, index, name)
    set_weights(flags, recipe, len(functions) + len(models))
    if missing:
        flags.refuse(
            _FUNCTIONS,
            f"rlctl calls no ORM class, and so lacks {', '.join(missing)}. In a file of {_PLUGINS}, define a "
            f"function for each, such as `def {missing[0]}(solution_str, ground_truth, **kwargs)`, which can "
            "call the class",
        )
    if flags.texts(_PLUGINS):
        recipe.differs(f"only reward functions are taken from {_PLUGINS}, and nothing that it registers.")
    flags.skip("no reward function is defined in it", _PLUGINS)


def _built_in(flags: Arguments, recipe: RecipeBuilder, index: int, name: str) -> None:
    set_reward(flags, recipe, index, {"type": "swift", "name": name, "function": name}, _FUNCTIONS)
    names = [f"--{option}" for option in OPTIONS.get(name, ())]
    options = {flag[2:]: flags.value(flag) for flag in names if flags.number(flag, None) is not None}
    recipe.set(f"reward.{index}.options", options or None, *names)
    if name == "soft_overlong":
        flags.require("--soft_cache_length", "soft_overlong needs it")
    if name in ("accuracy", "cosine") and not recipe.get("data.answer_key"):
        recipe.set("data.answer_key", "solution", why=f"the column that {name} reads")


def _reward_model(flags: Arguments, recipe: RecipeBuilder, index: int, name: str) -> None:
    set_reward(flags, recipe, index, {"type": "classifier", "name": f"model-{index}"}, _MODELS)
    hubs.set_model(flags, recipe, f"reward.{index}.path", _MODELS, name)
    if set(flags.texts("--reward_model_plugin")) - {"default"}:
        flags.refuse("--reward_model_plugin", "rlctl takes a classifier's logit. See the reward `judge`")
    common.check_unmapped(
        flags,
        (
            ("--reward_adapters", [], "merge the adapter into the reward model"),
            ("--reward_model_revision", None, "leave it out, and set the reward's revision in the recipe"),
        ),
        {"rlctl reads the reward model's own config and template": "--reward_model_type --reward_template"},
    )


def _read_plugins(flags: Arguments) -> tuple[dict[str, str], set[str]]:
    """Return the file of each reward function of the plugins, and the names in their `orms[NAME] = ...`.

    The files are parsed, and never imported.
    """
    files: dict[str, str] = {}
    classes: set[str] = set()
    for path in flags.texts(_PLUGINS):
        try:
            with warnings.catch_warnings(action="ignore"):
                tree = ast.parse(read_text(path))
        except BadInput as error:
            flags.refuse(_PLUGINS, f"{error.place}: {error.cause}. {error.fix}")
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            flags.refuse(_PLUGINS, f"{path} is not valid Python")
        else:
            files |= {name: path for name in map(_reward_name, tree.body) if name}
            for node in ast.walk(tree):
                match node:
                    case ast.Subscript(ast.Name("orms"), ast.Constant(str(name)), ast.Store()):
                        classes.add(name)
    return files, classes


def _reward_name(node: ast.stmt) -> str | None:
    """Return a function's name if it takes `solution_str`. With `completions`, it might not get text."""
    if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        return None
    parameters = [*node.args.args, *node.args.kwonlyargs]
    return node.name if any(parameter.arg == "solution_str" for parameter in parameters) else None
