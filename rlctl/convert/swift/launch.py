"""Reads the command that starts ms-swift: its flags, its file, and how many processes it starts."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from rlctl.convert.shell import Command
from rlctl.convert.training_arguments import commands
from rlctl.convert.training_arguments.arguments import Arguments, read_yaml
from rlctl.errors import BadInput

ROW_SPLITTERS = ("--sequence_parallel_size", "--deepspeed_autotp_size")
"""The sizes of the groups of processes that share each row."""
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

    @property
    def processes(self) -> int:
        return self.nodes * self.processes_per_node

    @property
    def generates(self) -> bool:
        return self.kind in ("grpo", "gkd")


def read(arguments: Sequence[str], flags: Arguments) -> Launch:
    """Fill `flags` from a command's words, from a script's text, or from a script's file."""
    script = commands.read_script(arguments, flags)
    trainers = script.find(lambda command: _subcommand(command)[0] in _TRAINERS)
    if not trainers and script.commands:  # the flags or the file alone
        first = script.commands[0].words[0]
        is_file = len(script.commands) == 1 and first.endswith(_CONFIG_SUFFIXES)
        trainers = script.commands[:1] if is_file or first.startswith("--") else []
    if len(trainers) != 1:
        cause = f"it has {len(trainers)} commands that are `swift rlhf` or `swift sft`"
        raise BadInput(script.name, cause, "Give one of them. ms-swift's other commands are not converted.")
    (trainer,) = trainers
    script.require_whole(trainer, flags.tool)
    _add_flags(trainer, flags)
    server = None
    for command in script.find(lambda command: _subcommand(command)[0] == "rollout"):
        server = Arguments(flags.tool, {}, command="swift")
        _add_flags(command, server)
    kind = _kind(_subcommand(trainer)[0], flags)
    return Launch(kind, _count(flags, "NNODES"), _count(flags, "NPROC_PER_NODE"), server)


def _subcommand(command: Command) -> tuple[str, int]:
    """Return which of ms-swift's commands this is, and the position of its first argument."""
    words = command.words
    if words[0] in _TRAINERS:
        return words[0], 1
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
    _add_launcher_options(commands.add_variables(command, start, flags), flags)
    words = commands.trainer_words(command, start, flags)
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


def _add_launcher_options(words: Sequence[str], flags: Arguments) -> None:
    """Turn torchrun's options into ms-swift's variables."""
    for word, following in zip(words, [*words[1:], ""], strict=False):
        option, _, value = word.partition("=")
        if name := _LAUNCHER_OPTIONS.get(f"--{option[2:].replace('-', '_')}"):
            flags.environment[name] = value or following
        elif word in ("accelerate", "deepspeed"):
            flags.refuse(word, "the batch size depends on its processes. Give NPROC_PER_NODE and `swift`")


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
