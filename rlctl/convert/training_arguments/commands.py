"""Finds the trainer's command in `convert`'s arguments: its words, a script, or a script's file."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from rlctl.convert import shell
from rlctl.convert.command_line import MAX_ARGUMENTS, split_command, without_script_arguments
from rlctl.convert.shell import Command
from rlctl.convert.training_arguments.arguments import Arguments, read_text
from rlctl.errors import BadInput

_SCRIPT_SUFFIXES = (".sh", ".bash", ".slurm", ".sbatch")


@dataclass(frozen=True)
class Script:
    name: str
    """The input's name in errors."""
    commands: list[Command]

    def find(self, is_wanted: Callable[[Command], bool]) -> list[Command]:
        return [
            command
            for command in self.commands
            if command.words[0] not in ("echo", "printf") and is_wanted(command)
        ]

    def require_whole(self, trainer: Command, tool: str) -> None:
        """Refuse a command that a comment or a missing backslash has cut off from its later flags."""
        for command in self.commands[self.commands.index(trainer) + 1 :][:1]:
            if command.words[0].startswith("--"):
                cause = f"the shell ends the command before these flags, so {tool} never gets them"
                fix = "End the command's lines with a backslash, and put no comment between them."
                raise BadInput(f"{self.name}, line {command.line}", cause, fix)


def read_script(arguments: Sequence[str], flags: Arguments) -> Script:
    if len(arguments) != 1 or len(arguments[0]) > shell.MAX_CHARACTERS:
        words = split_command(arguments, flags)
        return Script(flags.place, [Command(words, shell.launch_variables(os.environ))] if words else [])
    name, text = flags.place, arguments[0]
    if "\n" not in text and text.endswith(_SCRIPT_SUFFIXES):
        name, text = text, read_text(text)
    commands = shell.commands(text, name, os.environ)
    flags.has_unread_commands = any(command.words[0] in ("source", ".", "cd", "eval") for command in commands)
    return Script(name, commands)


def add_variables(command: Command, start: int, flags: Arguments) -> list[str]:
    """Add the command's variables, and return the other words in front of position `start`."""
    flags.environment |= command.environment
    flags.exported = frozenset(command.exported)
    launcher = []
    for word in command.words[:start]:
        if assignment := shell.ASSIGNMENT.fullmatch(word):
            flags.environment[assignment[1]] = assignment[3]
        else:
            launcher.append(word)
    return launcher


def trainer_words(command: Command, start: int, flags: Arguments) -> list[str]:
    """Return the words from position `start` on, and refuse a variable that may stand for flags."""
    words = without_script_arguments(command.words[start:], flags)
    if len(words) > MAX_ARGUMENTS:
        raise BadInput(flags.place, f"the limit is {MAX_ARGUMENTS:,} arguments", "Give only the flags.")
    for before, word in zip(["", *words], words, strict=False):
        if word.startswith("${") and word.endswith("}") and not before.startswith("--"):
            flags.refuse(word, "it may hold further flags. Write out its value")
    return words
