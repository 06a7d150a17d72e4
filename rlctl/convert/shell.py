"""Finds the commands of a shell script, with their variables, and runs nothing.

`shlex` cannot do this: it takes the `#` of `rows.jsonl#500` for a comment, and forgets which quotes a `$` was
in. A value that only running the script would tell is left as `${NAME}`, which `Flags` refuses.
So is a secret's value.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice, takewhile

from rlctl.convert.secrets import is_secret_key, is_secret_variable
from rlctl.errors import BadInput

MAX_CHARACTERS = 2**18
_MAX_STATEMENTS = 2000
ASSIGNMENT = re.compile(r"([A-Za-z_][A-Za-z0-9_]*)(\+?)=(.*)", re.DOTALL)
_SUBSTITUTION = (
    r"\$\((?:[^()]|\((?:[^()]|\([^()]*+\))*+\))*+\)|`[^`]*+`|\$\{[^}]*+\}|\$(?![({])(?:(?a:\w+)|[@*])?"
)
_PIECE = rf"""'[^']*+'|"(?:[^"\\$`]|\\.|{_SUBSTITUTION})*+"|\\.|{_SUBSTITUTION}|[^ \t\n'"\\`$;&|()<>]++"""
_TOKEN = re.compile(
    rf"(?:[ \t]|\\\n|\\\Z)++|#[^\n]*|(?:\d?>>?|&>>?|<(?!<))&?[ \t]*(?:{_PIECE})*+"
    rf"|(?P<end>&&|\|\||[\n;&|()])|(?P<word>(?:{_PIECE})++)",
    re.DOTALL,
)
LAUNCH_VARIABLE = re.compile(
    r"NPROC_PER_NODE|NNODES|USE_HF|(CUDA|ASCEND_RT)_VISIBLE_DEVICES|WANDB_(PROJECT|ENTITY|MODE|BASE_URL)"
)
"""The variables that a converter reads, also where the trainer's command only inherits them."""
_DECLARATIONS = ("export", "declare", "typeset", "readonly", "local")
_EXPORT_OPTION = re.compile(r"-[a-wyzA-Z]*+x[a-zA-Z]*+")
_DEFAULT_ASSIGNMENT = re.compile(r'"?\$\{\w+:=[^{}]*\}"?')
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_UNKNOWN = "${...}"
_BLOCKS = {"if": "fi", "case": "esac", "for": "done", "while": "done", "until": "done", "{": "}", "(": ")"}


@dataclass(frozen=True)
class Command:
    words: list[str]
    environment: dict[str, str]
    """The command's own variables, and the exported variables that concern the launch."""
    line: int = 1
    exported: Iterable[str] = ()
    """The names of all variables that the script exports."""


def launch_variables(environment: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in environment.items() if LAUNCH_VARIABLE.fullmatch(name)}


def commands(text: str, name: str, environment: Mapping[str, str]) -> list[Command]:
    """Return a script's commands. `name` is the script's name in errors."""
    statements = list(islice(_statements(text.replace("\r\n", "\n"), name), _MAX_STATEMENTS + 1))
    if len(statements) > _MAX_STATEMENTS:
        raise BadInput(name, f"the limit is {_MAX_STATEMENTS:,} commands", "Give only the trainer's command.")
    shell = _Shell(name, environment)
    found = [shell.read(*statement) for statement in statements]
    return [command for command in found if command]


def _statements(text: str, name: str) -> Iterator[tuple[list[str], int, bool]]:
    """Yield each statement's unexpanded words, its line, and whether it follows `&&` or `||`."""
    words: list[str] = []
    position = 0
    line = first_line = 1
    is_conditional = False
    while position < len(text):
        token = _TOKEN.match(text, position)
        if not token:
            fix = "Close the quote. Or put `rlctl convert` in front of the trainer, and run the script."
            raise BadInput(f"{name}, line {line}", "a quote is not closed, or a here-document begins", fix)
        if token["word"]:
            first_line = first_line if words else line
            words.append(token["word"])
        elif end := token["end"]:
            if words:  # an array's value is not followed, like a conditional value
                yield words, first_line, is_conditional or (end == "(" and words[-1].endswith("="))
            if end in ("(", ")"):
                yield [end], line, False
            is_conditional = end in ("&&", "||") or (is_conditional and not words)
            words = []
        position = token.end()
        line += token[0].count("\n")
    yield words, first_line, is_conditional


class _Shell:
    def __init__(self, name: str, environment: Mapping[str, str]) -> None:
        self._name = name
        self._variables = {
            name: f"${{{name}}}" if is_secret_variable(name, value) else value
            for name, value in environment.items()
        }
        self._exported_for_launch = set(launch_variables(environment))
        self._exported: set[str] = set()
        self._exports_all = False
        self._open_blocks: list[str] = []
        """The word that closes each block."""
        self._expanded_characters = 0

    def read(self, words: list[str], line: int, is_conditional: bool) -> Command | None:
        """Apply a statement's assignments, and return its command if it has one."""
        words = self._without_keywords(words)
        is_certain = not (is_conditional or self._open_blocks)
        is_declaration = bool(words) and words[0] in _DECLARATIONS
        matches = map(ASSIGNMENT.fullmatch, words)
        assignments = [match for match in (matches if is_declaration else takewhile(bool, matches)) if match]
        if is_declaration or len(assignments) == len(words):
            for match in assignments:
                self._assign(match[1], self._value(match[3]) if is_certain and not match[2] else None)
            if is_declaration and (words[0] == "export" or any(map(_EXPORT_OPTION.fullmatch, words))):
                for name in filter(None, map(_NAME.match, words[1:])):
                    self._export(name[0])
            return None
        exported = sorted(self._exported_for_launch & self._variables.keys())
        environment = {name: self._variables[name] for name in exported}
        environment |= {match[1]: self._value(match[3]) for match in assignments}
        fields = [field for word in words[len(assignments) :] for field in self._fields(word)]
        self._follow_builtin(words[len(assignments) :], is_certain=is_certain)
        return Command(fields, environment, line, self._exported) if fields else None

    def _assign(self, name: str, value: str | None) -> None:
        """Set a variable. None stands for a value that only running the script would tell."""
        self._variables[name] = f"${{{name}}}" if value is None or is_secret_key(name) else value
        if self._exports_all:
            self._export(name)

    def _export(self, name: str) -> None:
        self._exported.add(name)
        if LAUNCH_VARIABLE.fullmatch(name):
            self._exported_for_launch.add(name)

    def _follow_builtin(self, words: list[str], *, is_certain: bool) -> None:
        """Apply what a command other than an assignment does to the variables."""
        command, *arguments = words
        names = list(filter(_NAME.fullmatch, arguments))
        if command == "set" and (re.search(r"(^| )[-+]\w*a", " ".join(arguments)) or "allexport" in names):
            self._exports_all = arguments[0].startswith("-")
        elif command == "unset" and is_certain:
            for name in names:
                self._variables.pop(name, None)
        elif command in ("unset", "read", "mapfile", "readarray") or words[:2] == ["printf", "-v"]:
            for name in names:
                self._assign(name, None)
        for word in words:
            is_known = is_certain and bool(_DEFAULT_ASSIGNMENT.fullmatch(word))
            for name in re.findall(r"\$\{(\w+):?=", word):
                if not self._variables.get(name):
                    self._assign(name, self._value(word) if is_known else None)

    def _without_keywords(self, words: list[str]) -> list[str]:
        for index, word in enumerate(words):
            if word == "for" and words[index + 1 :]:
                self._variables[words[index + 1]] = f"${{{words[index + 1]}}}"
            if word in _BLOCKS:
                self._open_blocks.append(_BLOCKS[word])
            elif [word] == self._open_blocks[-1:]:
                self._open_blocks.pop()
            elif word not in ("then", "elif", "else", "do"):
                return words[index:]
        return []

    def _value(self, word: str) -> str:
        return "".join(text for text, _ in self._pieces(word))

    def _fields(self, word: str) -> list[str]:
        """Expand a word. As in the shell, an unquoted variable is split at its white space."""
        marked = (re.sub(r"\s+", "\0", text) if splits else text for text, splits in self._pieces(word))
        fields = [field for field in "".join(marked).split("\0") if field]
        return fields or ([""] if word.startswith(("'", '"')) else [])

    def _pieces(self, word: str) -> Iterator[tuple[str, bool]]:
        """Yield the text of each piece of a word, and whether the piece is an unquoted variable."""
        for piece in re.findall(_PIECE, word, re.DOTALL):
            if piece[0] == "'":
                yield piece[1:-1], False
            elif piece[0] == '"':
                special = rf'\\[\n$`"\\]|{_SUBSTITUTION}'
                yield re.sub(special, lambda match: self._expand(match[0]), piece[1:-1]), False
            else:
                yield self._expand(piece), piece[0] == "$"

    def _expand(self, piece: str) -> str:
        if piece[0] == "\\":
            return piece[1:].removesuffix("\n")
        if piece[0] not in "$`" or piece in ("$", "$@", "${@}", "$*"):
            return piece
        if arithmetic := re.fullmatch(r"\$\(expr (.*)\)|\$\(\((.*)\)\)", piece):
            return self._multiply(arithmetic[1] or arithmetic[2] or "")
        variable = re.fullmatch(r"\$(\w+)|\$\{(\w+)(?::[-=]([^$`]*))?\}", piece)
        if not variable:
            return piece if re.fullmatch(r"\$\{\w+\[@\]\}", piece) else _UNKNOWN
        name, default = variable[1] or variable[2], variable[3]
        value = self._variables.get(name, f"${{{name}}}")
        if default is not None and not self._variables.get(name):
            value = self._value(default) if default.startswith(("'", '"')) else default
        self._expanded_characters += len(value)
        if self._expanded_characters > MAX_CHARACTERS:
            raise BadInput(self._name, "its variables expand to over 256 KiB", "Give only the command.")
        return value

    def _multiply(self, expression: str) -> str:
        """Compute a product or quotient such as `16 / $GPUS`, with which scripts keep a batch's size."""
        terms = re.split(r"\\?([*/])", expression)
        result = 1
        for operator, term in zip(["*", *terms[1::2]], terms[::2], strict=True):
            name = term.strip(" ${}")
            digits = self._variables.get(name, name)
            if not re.fullmatch("[1-9][0-9]{0,8}", digits) or result >= 2**31:
                return _UNKNOWN
            result = result * int(digits) if operator == "*" else result // int(digits)
        return str(result)
