"""The `rlctl` command: the list of subcommands, and how errors become exit statuses."""

import gc
import importlib
import io
import os
import sys
from pathlib import Path
from typing import get_args

from cyclopts import App, ArgumentCollection, CycloptsError, Group, Parameter

import rlctl
from rlctl.cli.output import echo_err
from rlctl.errors import RlctlError, explaining_files
from rlctl.text.urls import require_local

# Each help group's commands, as MODULE:ATTRIBUTE. A module is imported on demand, to keep `rlctl ls` quick.
_COMMANDS = {
    "Set up": "setup:init setup:recipes convert:convert setup:doctor setup:schema setup:completion",
    "Start": "submit:submit submit:check submit:fork grade:grade",
    "Watch": "runs:tui runs:ls runs:show runs:wait "
    "history:logs history:events_ history:metrics history:samples history:tasks",
    "Steer": "steer:pause steer:resume steer:cancel steer:set_ export:export",
    "Use the model": "serve:serve chat:chat",
    "Free disk": "steer:pin steer:prune steer:rm",
    "Cluster": "daemon:daemon cluster:nodes cluster:join keys:keys",
}
_PATHS_AS_TEXT = ("--runs",)  # its value may be empty, which a Path cannot be


def _refuse_urls(arguments: ArgumentCollection) -> None:
    """Refuse a URL in any path argument, judging by the text that was typed."""
    for argument in arguments:
        if Path in (argument.hint, *get_args(argument.hint)) or argument.name in _PATHS_AS_TEXT:
            for token in argument.tokens:
                require_local(argument.name, token.value)


def _check_paths(app: App) -> None:
    """Make a command and its subcommands refuse URLs. Only a group's validator sees the raw tokens."""
    app.group_arguments = Group("Arguments", validator=_refuse_urls)
    app.group_parameters = Group("Parameters", validator=_refuse_urls)
    for name in app:
        if not name.startswith("-"):
            _check_paths(app[name])


def build(wanted: str = "") -> App:
    """Build the app with only the wanted command, or with every command if `wanted` names none."""
    app = App(
        name="rlctl",
        help="Post-train language models with reinforcement learning. "
        "Try `rlctl submit quickstart --follow`.",
        version=rlctl.__version__,
        default_parameter=Parameter(negative=()),
        result_action="return_value",
    )
    commands = {
        location.partition(":")[2].rstrip("_"): (title, location)
        for title in _COMMANDS
        for location in _COMMANDS[title].split()
    }
    groups = {title: Group.create_ordered(title) for title in _COMMANDS}
    for position, name in enumerate([wanted] if wanted in commands else commands):
        title, location = commands[name]
        module, _, attribute = location.partition(":")
        command = getattr(importlib.import_module(f"rlctl.cli.{module}"), attribute)
        if isinstance(command, App):
            command.group = (groups[title],)
            command.sort_key = position
            app.command(command)
        else:
            app.command(command, name=name, group=groups[title], sort_key=position)
    _check_paths(app)
    return app


def _protect_convert_arguments(arguments: list[str]) -> list[str]:
    """Insert `--` after `convert TOOL`, so that cyclopts passes on even a `--version` to the converter."""
    command, rest = arguments[:2], arguments[2:]
    if command[:1] != ["convert"] or rest in ([], ["--help"], ["-h"]) or rest[0] == "--":
        return arguments
    return [*command, "--", *rest]


def run(arguments: list[str]) -> int:
    """Run a command, and return its exit status."""
    arguments = _protect_convert_arguments(arguments)
    words = arguments[1:] if arguments[:1] == ["__complete"] else arguments  # shell completion
    try:
        with explaining_files():
            return int(build("".join(words[:1]))(arguments, exit_on_error=False, print_error=False) or 0)
    except CycloptsError as error:
        error.verbose = False
        echo_err(f"error: {error}\nFix: see `rlctl {' '.join([*(error.command_chain or ()), '--help'])}`.")
        return 2
    except RlctlError as error:
        echo_err(f"error: {error}")
        return error.exit_status
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as in `rlctl logs RUN | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0


def main() -> None:
    gc.set_threshold(50_000)  # at the default of 700, garbage collection takes much of the import time
    if isinstance(sys.stdout, io.TextIOWrapper):  # the locale may lack some characters of a prompt
        sys.stdout.reconfigure(errors="backslashreplace")
    sys.exit(run(sys.argv[1:]))
