"""Reads a TRL command: its name, the launcher and the variables before it, its options and its YAML file."""

import re
from collections.abc import Sequence
from pathlib import PurePosixPath

from rlctl.convert.command_line import split_command
from rlctl.convert.training_arguments.arguments import Arguments, read_yaml
from rlctl.errors import BadInput

_LEARNING_RATES = {"grpo": 1e-6, "rloo": 1e-6, "sft": 2e-5, "dpo": 1e-6}
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.ASCII | re.DOTALL)
_LAUNCHER = re.compile(
    r"(.*/)?(env|uv|run|trl|accelerate|launch|torchrun|deepspeed|python[\d.]*)|-[um]|accelerate\.commands\.launch"
    r"|torch\.distributed\.run|--module"
)


def read(arguments: Sequence[str]) -> tuple[str, Arguments]:
    """Return the command's name, such as `grpo`, and its flags."""
    flags = Arguments("TRL", {"--bf16": True, "--logging_steps": 10})
    words = split_command(arguments, flags)
    start, command = _find_command(words)
    flags.defaults["--learning_rate"] = _LEARNING_RATES[command]
    launcher_options: list[str] = []
    for word in words[:start]:
        if not launcher_options and (assignment := _ASSIGNMENT.fullmatch(word)):
            flags.environment[assignment[1]] = assignment[2]
        elif not _LAUNCHER.fullmatch(word):
            launcher_options.append(word)
    flags.add_options(launcher_options)
    flags.add_options(words[start + 1 :])
    if path := flags.text("--config", None):
        _read_config(flags, path)
    return command, flags


def _find_command(words: Sequence[str]) -> tuple[int, str]:
    """Find `grpo` as in `trl grpo`, `-m trl.scripts.grpo` or `trl/scripts/grpo.py`."""
    place, names = "convert trl", ", ".join(_LEARNING_RATES)
    for index, word in enumerate(words):
        if word.endswith(".py") and "=" not in word:
            if PurePosixPath(word).stem in _LEARNING_RATES:
                return index, PurePosixPath(word).stem
            fix = "If it takes the same flags as one of them, write that command in its place."
            raise BadInput(place, f"only TRL's commands are known ({names}), and no script is read", fix)
        is_in_place = index == 0 or PurePosixPath(words[index - 1]).name == "trl"
        name = word.removeprefix("trl.scripts.")
        if name in _LEARNING_RATES and (is_in_place or name != word):
            return index, name
    fix = "Name it first, as in `rlctl convert trl grpo --config config.yaml`."
    raise BadInput(place, f"the command must be one of {names}", fix)


def _read_config(flags: Arguments, path: str) -> None:
    table = read_yaml(path)
    del flags.given["--config"]
    variables = table.pop("env", None) or {}
    if not isinstance(variables, dict):
        raise BadInput(f"{path}: env", "it is not a table", "Write a line `NAME: value` for each variable.")
    flags.environment |= {name: str(value) for name, value in variables.items()}
    flags.add_defaults(table)
