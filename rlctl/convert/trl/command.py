"""Reads a TRL command: its name, the launcher and the variables before it, its options and its YAML file."""

import re
from collections.abc import Sequence
from pathlib import PurePosixPath

from rlctl.convert.training_arguments import commands
from rlctl.convert.training_arguments.arguments import Arguments, read_yaml
from rlctl.errors import BadInput

_LEARNING_RATES = {"grpo": 1e-6, "rloo": 1e-6, "sft": 2e-5, "dpo": 1e-6}
_LAUNCHER = re.compile(
    r"(.*/)?(env|exec|nohup|time|uv|run|trl|accelerate|launch|torchrun|deepspeed|python[\d.]*)|-[um]|--module"
    r"|accelerate\.commands\.launch|torch\.distributed\.run"
)


def read(arguments: Sequence[str]) -> tuple[str, Arguments]:
    """Return the command's name, such as `grpo`, and its flags."""
    flags = Arguments("TRL", {"--bf16": True, "--logging_steps": 10})
    script = commands.read_script(arguments, flags)
    trainers = script.find(lambda command: bool(_subcommand(command.words)[0]))
    if len(trainers) != 1:
        cause = f"it has {len(trainers)} commands that are TRL's {', '.join(_LEARNING_RATES)}"
        fix = (
            "Give one, as in `rlctl convert trl grpo --config config.yaml`. Python is not read: "
            "if your script takes the same flags as one of these commands, write that command in its place."
        )
        raise BadInput(script.name, cause, fix)
    (trainer,) = trainers
    script.require_whole(trainer, flags.tool)
    name, start = _subcommand(trainer.words)
    flags.defaults["--learning_rate"] = _LEARNING_RATES[name]
    launcher = commands.add_variables(trainer, start - 1, flags)
    flags.add_options([word for word in launcher if not _LAUNCHER.fullmatch(word)])
    flags.add_options(commands.trainer_words(trainer, start, flags))
    if path := flags.text("--config", None):
        _read_config(flags, path)
    return name, flags


def _subcommand(words: Sequence[str]) -> tuple[str, int]:
    """Find `grpo` in `trl grpo`, `-m trl.scripts.grpo` or `grpo.py`, and its first argument's position."""
    for index, word in enumerate(words):
        if word.endswith(".py") and "=" not in word:
            is_run = index == 0 or any(map(_LAUNCHER.fullmatch, words[:index]))
            name = PurePosixPath(word).stem
            return (name, index + 1) if is_run and name in _LEARNING_RATES else ("", 0)
        is_in_place = index == 0 or PurePosixPath(words[index - 1]).name == "trl"
        name = word.removeprefix("trl.scripts.")
        if name in _LEARNING_RATES and (is_in_place or name != word):
            return name, index + 1
    return "", 0


def _read_config(flags: Arguments, path: str) -> None:
    table = read_yaml(path)
    del flags.given["--config"]
    variables = table.pop("env", None) or {}
    if not isinstance(variables, dict):
        raise BadInput(f"{path}: env", "it is not a table", "Write a line `NAME: value` for each variable.")
    flags.environment |= {name: str(value) for name, value in variables.items()}
    flags.add_defaults(table)
