"""The `rlctl` command: which commands there are, and how errors become exit statuses."""

import gc
import importlib
import io
import os
import sys
from pathlib import Path
from typing import get_args

from cyclopts import App, ArgumentCollection, CycloptsError, Group, Parameter

import rlctl
from rlctl.cli.output import tell
from rlctl.errors import RlctlError, explaining_files
from rlctl.text.urls import require_local

# Each is imported when it is used, which keeps `rlctl ls` quick.
_COMMANDS = {
    "Set up": (
        *("start:init", "start:recipes", "convert:convert"),
        *("start:doctor", "start:schema", "start:completion"),
    ),
    "Start": ("submit:submit", "submit:check", "submit:fork", "tools:grade"),
    "Watch": (
        *("tools:tui", "runs:ls", "runs:show", "runs:wait"),
        *("records:logs", "records:events_", "records:metrics", "records:samples", "records:tasks"),
    ),
    "Steer": ("steer:pause", "steer:resume", "steer:cancel", "steer:set_", "tools:export"),
    "Free disk": ("steer:pin", "steer:prune", "steer:rm"),
    "Cluster": ("daemon:daemon", "cluster:nodes", "cluster:join", "keys:keys"),
}
_PATHS_AS_TEXT = ("--runs",)  # it may be empty, which a Path cannot be


def _refuse_urls(arguments: ArgumentCollection) -> None:
    """Check each argument that is a path, as it was typed."""
    for argument in arguments:
        if Path in (argument.hint, *get_args(argument.hint)) or argument.name in _PATHS_AS_TEXT:
            for token in argument.tokens:
                require_local(argument.name, token.value)


def _check_paths(app: App) -> None:
    """Have this command and those below it refuse URLs. A group's validator gets the raw words."""
    app.group_arguments = Group("Arguments", validator=_refuse_urls)
    app.group_parameters = Group("Parameters", validator=_refuse_urls)
    for name in app:
        if not name.startswith("-"):
            _check_paths(app[name])


def build(wanted: str = "") -> App:
    """With the one command that is wanted; with all, if it names none."""
    app = App(
        name="rlctl",
        help="Post-train language models with reinforcement learning. "
        "Try `rlctl submit quickstart --follow`.",
        version=rlctl.__version__,
        default_parameter=Parameter(negative=()),
        result_action="return_value",
    )
    places = {
        place.partition(":")[2].rstrip("_"): (title, place)
        for title in _COMMANDS
        for place in _COMMANDS[title]
    }
    groups = {title: Group.create_ordered(title) for title in _COMMANDS}
    for position, name in enumerate([wanted] if wanted in places else places):
        title, place = places[name]
        module, _, attribute = place.partition(":")
        command = getattr(importlib.import_module(f"rlctl.cli.{module}"), attribute)
        if isinstance(command, App):
            command.group, command.sort_key = (groups[title],), position
            app.command(command)
        else:
            app.command(command, name=name, group=groups[title], sort_key=position)
    _check_paths(app)
    return app


def _shield(arguments: list[str]) -> list[str]:
    """What follows `convert TOOL` is the other tool's, even a `--version`. After `--`, cyclopts leaves it."""
    command, rest = arguments[:2], arguments[2:]
    if command[:1] != ["convert"] or rest in ([], ["--help"], ["-h"]) or rest[0] == "--":
        return arguments
    return [*command, "--", *rest]


def run(arguments: list[str]) -> int:
    """Run a command, and return its exit status."""
    arguments = _shield(arguments)
    words = arguments[1:] if arguments[:1] == ["__complete"] else arguments  # cyclopts' call at a Tab
    try:
        with explaining_files():
            return int(build("".join(words[:1]))(arguments, exit_on_error=False, print_error=False) or 0)
    except CycloptsError as error:
        error.verbose = False
        tell(f"error: {error}\nFix: see `rlctl {' '.join([*(error.command_chain or ()), '--help'])}`.")
        return 2
    except RlctlError as error:
        tell(f"error: {error}")
        return error.exit_status
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as in `rlctl logs RUN | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0


def main() -> None:
    gc.set_threshold(50_000)  # at the default of 700, collecting takes much of the time of the imports
    if isinstance(sys.stdout, io.TextIOWrapper):  # a prompt may have letters that the locale has not
        sys.stdout.reconfigure(errors="backslashreplace")
    sys.exit(run(sys.argv[1:]))
