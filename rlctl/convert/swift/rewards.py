"""Converts ms-swift's reward functions and reward models to `[[reward]]`."""

import ast
import warnings
from typing import Any, get_args

from rlctl.convert import common
from rlctl.convert.builder import RecipeBuilder
from rlctl.convert.swift import hubs
from rlctl.convert.swift.launch import Launch
from rlctl.convert.swift.unmapped import CUSTOM_CODE
from rlctl.convert.training_arguments.arguments import Arguments, read_text
from rlctl.errors import BadInput
from rlctl.rewards.swift_builtin import OPTIONS, SwiftFunction

_FUNCTIONS, _MODELS, _WEIGHTS = "--reward_funcs", "--reward_model", "--reward_weights"
_PLUGINS = "--external_plugins"
_BUILT_IN = get_args(SwiftFunction)


def convert(flags: Arguments, recipe: RecipeBuilder, launch: Launch) -> None:
    if launch.kind != "grpo":
        flags.allow_only(_PLUGINS, [], CUSTOM_CODE)
        return
    functions, models = flags.texts(_FUNCTIONS), flags.texts(_MODELS)
    if not (functions or models or flags.value("--teacher_model")):
        flags.refuse(_FUNCTIONS, "it is required")
    weights = flags.numbers(_WEIGHTS)
    if weights and len(weights) != len(functions) + len(models):
        flags.refuse(_WEIGHTS, "it needs a weight for each reward function, and then for each reward model")
        weights = []
    files, classes = _read_plugins(flags)
    missing = [name for name in functions if name not in files and (name in classes or name not in _BUILT_IN)]
    for index, name in enumerate([*functions, *models]):
        table = f"reward.{index}"
        if index >= len(functions):
            _reward_model(flags, recipe, table, name)
        elif name in files:
            keys = {"type": "python", "name": name, "path": files[name], "function": name}
            _set_keys(recipe, table, keys, _FUNCTIONS, _PLUGINS)
            recipe.set(
                f"{table}.timeout_seconds", common.USER_CODE_TIMEOUT_SECONDS, why="ms-swift has no limit"
            )
        else:
            _built_in(flags, recipe, table, name)
        recipe.set(f"{table}.weight", weights[index] if weights else None, _WEIGHTS)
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


def _set_keys(recipe: RecipeBuilder, table: str, keys: dict[str, Any], *sources: str) -> None:
    for key, value in keys.items():
        recipe.set(f"{table}.{key}", value, *sources)


def _built_in(flags: Arguments, recipe: RecipeBuilder, table: str, name: str) -> None:
    _set_keys(recipe, table, {"type": "swift", "name": name, "function": name}, _FUNCTIONS)
    names = [f"--{option}" for option in OPTIONS.get(name, ())]
    options = {flag[2:]: flags.value(flag) for flag in names if flags.number(flag, None) is not None}
    recipe.set(f"{table}.options", options or None, *names)
    if name == "soft_overlong":
        flags.require("--soft_cache_length", "soft_overlong needs it")
    if name in ("accuracy", "cosine") and not recipe.get("data.answer_key"):
        recipe.set("data.answer_key", "solution", why=f"the column that {name} reads")


def _reward_model(flags: Arguments, recipe: RecipeBuilder, table: str, name: str) -> None:
    _set_keys(
        recipe, table, {"type": "classifier", "name": f"model-{table.removeprefix('reward.')}"}, _MODELS
    )
    hubs.set_model(flags, recipe, f"{table}.path", _MODELS, name)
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
