"""Turns a pasted command line into the arguments that the other trainer would receive."""

import re
import shlex
from collections.abc import Sequence

from rlctl.convert.flags import Flag, Flags
from rlctl.errors import BadInput

MAX_ARGUMENTS = 2000
_MAX_CHARACTERS = 2**18
_PYTHON = re.compile(r"(.*/)?python[\d.]*")
_STOP_FLAG = re.compile(r"--(rollout-stop|stop_words)(=|$)")
_QUOTED_OR_COMMENT = re.compile(r"""('[^']*+'?|"(?:\\.|[^"\\])*+"?|\\.)|(?<!\S)#[^\n]*""", re.DOTALL)
_SCRIPT_ARGUMENTS = ("$@", "${@}", "$*")


def split_command(arguments: Sequence[str], flags: Flags) -> list[str]:
    """Return the words of a command line, which may have been pasted as one argument."""
    place = flags.place
    if len(arguments) > MAX_ARGUMENTS or sum(map(len, arguments)) > _MAX_CHARACTERS:
        raise BadInput(place, f"the limit is {MAX_ARGUMENTS:,} arguments and 256 KiB", "Give only the flags.")
    try:
        "".join(arguments).encode()
        words = _split(arguments[0]) if len(arguments) == 1 else arguments
    except ValueError as error:
        cause = "an argument is not UTF-8" if isinstance(error, UnicodeError) else "a quote is not closed"
        raise BadInput(place, cause, "Fix the argument.") from None
    if len(words) > MAX_ARGUMENTS:
        return split_command(words, flags)
    words = _without_line_ends(words)
    if not words or (len(words) == 1 and words[0].endswith((".sh", ".py")) and "=" not in words[0]):
        fix = (
            f"In a copy of your script, put `rlctl {place}` in front of the command that starts the trainer."
        )
        raise BadInput(place, "it takes the trainer's arguments, and neither reads nor runs a script", fix)
    return without_script_arguments(words, flags)


def without_script_arguments(words: Sequence[str], flags: Flags) -> list[str]:
    for word in set(words).intersection(_SCRIPT_ARGUMENTS):
        flags.given[word] = Flag(None)
        flags.skip("it stands for a script's own arguments. If it was given any, add them", word)
    return [word for word in words if word not in _SCRIPT_ARGUMENTS]


def split_options(words: Sequence[str], flags: Flags) -> list[tuple[str, list[str]]]:
    """Return each option with its values. As in argparse, an option takes the words up to the next option."""
    options: list[tuple[str, list[str]]] = []
    for word in words:
        name, equals, value = word.partition("=")
        if word.startswith("--"):
            options.append((name, [value] if equals else []))
        elif options and not word.endswith("[@]}"):
            options[-1][1].append(word)
        else:
            flags.refuse(name, "this is not a flag. If it is a variable, write out its value")
    return options


def trainer_arguments(arguments: Sequence[str], flags: Flags, program: str) -> list[str]:
    """Return the arguments after `program`, which is the module or file that starts the trainer."""
    words = split_command(arguments, flags)
    if words and (start := _find_program(words, program)) is not None:
        name = words[start]
        words = words[start + 1 :]
        flags.given[name] = Flag(None)
        flags.skip(f"it, and what comes before it, only starts {flags.tool}", name)
        if name.rpartition("/")[2] != program:
            flags.refuse(name, f"only {program} is known, and another program may train in another way")
    return words


def _split(line: str) -> list[str]:
    """Split a line as the shell does. `shlex` would also start a comment at a `#` inside a word."""
    line = _QUOTED_OR_COMMENT.sub(lambda match: match[1] or "", re.sub(r"(?<=\s)\\\r?\n", "", line))
    return shlex.split(line)


def _without_line_ends(words: Sequence[str]) -> list[str]:
    """Drop what a backslash at the end of a pasted line leaves, which is white space or the backslash.

    The values of `--rollout-stop` and `--stop_words` keep their white space, which is part of a stop string.
    """
    kept = []
    is_stop_string = False
    for word in words:
        tidy = word.lstrip().removesuffix("\r")
        if tidy.startswith("--"):
            is_stop_string = bool(_STOP_FLAG.match(tidy))
            kept.append(tidy)
        elif is_stop_string and word.strip(" \r\\"):
            kept.append(word.removesuffix("\r"))
        elif word.strip() not in ("", "\\"):
            kept.append(tidy)
    return kept


def _find_program(words: list[str], program: str) -> int | None:
    if words[0].rpartition("/")[2] == program:
        return 0
    for index, word in enumerate(words):
        if _PYTHON.fullmatch(word):
            after = index + 2 if words[index + 1 : index + 2] == ["-u"] else index + 1
            if words[after : after + 1] == ["-m"] and after + 1 < len(words):
                return after + 1
            if after < len(words) and words[after].endswith(".py"):
                return after
    return None


def number_or_text(text: str) -> int | float | str:
    """Parse a number if the text is one. As in Hydra, digits with a leading zero stay text."""
    if re.fullmatch(r"[+-]?(0|[1-9](_?[0-9]){0,30})", text):
        return int(text)
    digits = r"[0-9](_?[0-9])*"
    integer = r"(0|[1-9](_?[0-9])*)"
    decimal = (
        rf"(?i)[+-]?(({integer}?\.{digits}|{integer}\.)(e[+-]?{digits})?|{integer}e[+-]?{digits}|inf|nan)"
    )
    return float(text) if re.fullmatch(decimal, text) else text
