"""Reads the command that starts ms-swift: its flags, its file, and how many processes it starts."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass

from rlctl.convert.command_line import MAX_ARGUMENTS, split_command
from rlctl.convert.flags import Flag
from rlctl.convert.swift import script
from rlctl.convert.swift.script import Command
from rlctl.convert.training_arguments.arguments import Arguments, read_text, read_yaml
from rlctl.errors import BadInput

_PLACE = "convert swift"
_TRAINERS = ("rlhf", "sft")
_ENTRY_POINT = re.compile(r"(?:.*/)?(?:swift/)?cli/(\w+)\.py|swift\.cli\.(\w+)")
_CONFIG_SUFFIXES = (".yaml", ".yml", ".json")
_LAUNCHER_OPTIONS = {"--nproc_per_node": "NPROC_PER_NODE", "--nnodes": "NNODES"}


@dataclass(frozen=True)
class Launch:
    kind: str
    """`sft`, or the value of `--rlhf_type`."""
    nodes: int
    processes_per_node: int
    server: Arguments | None
    """The flags of the script's `swift rollout`."""
    has_source_or_cd: bool

    @property
    def processes(self) -> int:
        return self.nodes * self.processes_per_node

    @property
    def generates(self) -> bool:
        return self.kind in ("grpo", "gkd")


def read(arguments: Sequence[str], flags: Arguments) -> Launch:
    """Fill `flags` from a command's words, from a script's text, or from a script's file."""
    name, commands = _commands(arguments, flags)
    trainers = [command for command in commands if _subcommand(command)[0] in _TRAINERS]
    if not trainers and commands and commands[0].words[0].startswith("--"):
        trainers = commands[:1]
    if not trainers and len(commands) == 1 and commands[0].words[0].endswith(_CONFIG_SUFFIXES):
        trainers = commands
    if len(trainers) != 1:
        cause = f"it has {len(trainers)} commands that are `swift rlhf` or `swift sft`"
        raise BadInput(name, cause, "Give one of them. ms-swift's other commands are not converted.")
    (trainer,) = trainers
    for command in commands[commands.index(trainer) + 1 :][:1]:
        if command.words[0].startswith("--"):
            cause = "the shell ends the command before these flags, so ms-swift never gets them"
            fix = "End the command's lines with a backslash, and put no comment between them."
            raise BadInput(f"{name}, line {command.line}", cause, fix)
    _add_flags(trainer, flags)
    server = None
    for command in commands:
        if _subcommand(command)[0] == "rollout":
            server = Arguments(flags.tool, {})
            _add_flags(command, server)
    kind = _kind(_subcommand(trainer)[0], flags)
    has_source_or_cd = any(command.words[0] in ("source", ".", "cd") for command in commands)
    return Launch(kind, _count(flags, "NNODES"), _count(flags, "NPROC_PER_NODE"), server, has_source_or_cd)


def _commands(arguments: Sequence[str], flags: Arguments) -> tuple[str, list[Command]]:
    """Return the input's name in errors, and its commands."""
    if len(arguments) != 1 or len(arguments[0]) > script.MAX_CHARACTERS:
        words = split_command(arguments, flags)
        return _PLACE, [Command(words, dict(os.environ))] if words else []
    name, text = _PLACE, arguments[0]
    if "\n" not in text and text.endswith((".sh", ".bash", ".slurm", ".sbatch")):
        name, text = text, read_text(text)
    return name, script.commands(text, name, os.environ)


def _subcommand(command: Command) -> tuple[str, int]:
    """Return which of ms-swift's commands this is, and the position of its first argument."""
    words = command.words
    if words[0] in _TRAINERS:
        return words[0], 1
    if words[0] in ("echo", "printf"):
        return "", 0
    for index, word in enumerate(words):
        if word.rpartition("/")[2] == "swift" and words[index + 1 : index + 2] in (
            ["rlhf"],
            ["sft"],
            ["rollout"],
        ):
            return words[index + 1], index + 2
        if "megatron" not in word and (match := _ENTRY_POINT.fullmatch(word)):
            return match[1] or match[2], index + 1
    return "", 0


def _add_flags(command: Command, flags: Arguments) -> None:
    start = _subcommand(command)[1]
    flags.environment = command.environment | _launcher_variables(command.words[:start], flags)
    words = [word for word in command.words[start:] if word not in ("$@", "${@}", "$*")]
    if len(words) > MAX_ARGUMENTS:
        raise BadInput(_PLACE, f"the limit is {MAX_ARGUMENTS:,} arguments", "Give only the flags.")
    if len(words) < len(command.words) - start:
        flags.given["$@"] = Flag(None)
        flags.skip("it stands for a script's own arguments. If it was given any, add them", "$@")
    for before, word in zip(["", *words], words, strict=False):
        if word.startswith("${") and word.endswith("}") and not before.startswith("--"):
            flags.refuse(word, "it may hold further flags. Write out its value")
    path = words.pop(0) if words and words[0].endswith(_CONFIG_SUFFIXES) else None
    flags.add_options(words)
    flags.skip("its keys are converted as flags", "--config")
    config = flags.text("--config", None)
    if path := path or config:
        table = read_yaml(path)
        for key in table if config else ():  # ms-swift 3 puts the keys of --config after the other flags
            flags.given.pop(f"--{key}", None)
        variables = table.pop("ENV", None) or {}
        if not isinstance(variables, dict):
            raise BadInput(path, "ENV is not a table of variables", "Write `NAME: value` under it.")
        flags.environment = {name: str(value) for name, value in variables.items()} | flags.environment
        flags.add_defaults(table)


def _launcher_variables(words: Sequence[str], flags: Arguments) -> dict[str, str]:
    """Return the variables that the words in front of ms-swift set, with torchrun's options as ms-swift's."""
    variables = {match[1]: match[3] for word in words if (match := script.ASSIGNMENT.fullmatch(word))}
    for word, following in zip(words, [*words[1:], ""], strict=False):
        option, _, value = word.partition("=")
        if name := _LAUNCHER_OPTIONS.get(f"--{option[2:].replace('-', '_')}"):
            variables[name] = value or following
        elif word in ("accelerate", "deepspeed"):
            flags.refuse(word, "the batch size depends on its processes. Give NPROC_PER_NODE and `swift`")
    return variables


def _count(flags: Arguments, variable: str) -> int:
    text = flags.environment.get(variable, "1")
    if re.fullmatch("[1-9][0-9]{0,5}", text):
        return int(text)
    flags.refuse(variable, "the batch size depends on it. Write out its number")
    return 1


def _kind(subcommand: str, flags: Arguments) -> str:
    if not subcommand and flags.value("--rlhf_type") is None:
        cause = "it is unclear which command these flags are for"
        raise BadInput(_PLACE, cause, "Put `sft` or `rlhf` in front of them.")
    if subcommand == "sft":
        flags.allow_only("--rlhf_type", None, "`swift sft` has no such flag. Use `swift rlhf`")
        return "sft"
    return flags.choice("--rlhf_type", "dpo", {kind: kind for kind in ("grpo", "dpo", "gkd")})


def visible_devices(flags: Arguments) -> int:
    """Return the number of devices that the command's variables list, or 0."""
    variables = flags.environment
    listed = variables.get("CUDA_VISIBLE_DEVICES") or variables.get("ASCEND_RT_VISIBLE_DEVICES", "")
    return len(listed.split(",")) if re.fullmatch(r"\w[\w,-]*", listed) else 0
