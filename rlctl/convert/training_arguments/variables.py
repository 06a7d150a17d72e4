"""Converts the environment variables of the trainer's command and of its file to `[env]`."""

import re

from rlctl.convert.builder import RecipeBuilder
from rlctl.convert.flags import is_unexpanded
from rlctl.convert.secrets import is_secret_variable
from rlctl.convert.shell import LAUNCH_VARIABLE
from rlctl.convert.training_arguments.arguments import Arguments

_OTHER_PROGRAMS = re.compile(r"NODE_RANK|(WANDB|ACCELERATE|TRL|MASTER)_.*")


def convert(flags: Arguments, recipe: RecipeBuilder) -> None:
    """Set the variables. A secret is only named, and so is a script's export, which may be any secret."""
    if flags.has_unread_commands:
        recipe.differs("`source`, `eval` and `cd` are not followed. Check the paths and the processes.")
    variables = {name: value for name, value in flags.environment.items() if _is_for_the_run(name)}
    secrets = [name for name, value in variables.items() if is_secret_variable(name, value)]
    plain = {
        name: value for name, value in variables.items() if name not in secrets and not is_unexpanded(value)
    }
    recipe.set("env.set", plain or None, "env", why="the command's variables")
    if secrets:
        recipe.set("env.secrets", list(dict.fromkeys(["HF_TOKEN", *secrets])), "env", why="by name only")
        recipe.differs(f"the recipe holds no secret, so export {', '.join(secrets)} before you submit it.")
    others = {*filter(_is_for_the_run, flags.exported), *variables} - {*plain, *secrets}
    if others:
        recipe.differs(f"if the run needs {', '.join(sorted(others))}, use env.set or env.secrets.")


def _is_for_the_run(name: str) -> bool:
    return not (LAUNCH_VARIABLE.fullmatch(name) or _OTHER_PROGRAMS.fullmatch(name))
