"""Finds the commands of a shell script, with their variables, and runs nothing.

`shlex` cannot do this: it takes the `#` of `rows.jsonl#500` for a comment, and forgets which quotes a `$` was
in. A value that only running the script would tell is left as `${NAME}`, which `Flags` refuses.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice, takewhile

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
_CONVERTED_VARIABLE = re.compile(
    r"(NPROC_PER_NODE|NNODES|USE_HF|(CUDA|ASCEND_RT)_VISIBLE_DEVICES"
    r"|WANDB_(PROJECT|ENTITY|MODE|BASE_URL))(=|$)"
)
_UNKNOWN = "${...}"
_BLOCKS = {"if": "fi", "case": "esac", "for": "done", "while": "done", "until": "done", "{": "}", "(": ")"}


@dataclass(frozen=True)
class Command:
    words: list[str]
    environment: dict[str, str]
    line: int = 1


def commands(text: str, name: str, environment: Mapping[str, str]) -> list[Command]:
    """Return a script's commands. `name` is the script's name in errors."""
    statements = list(islice(_statements(text.replace("\r\n", "\n"), name), _MAX_STATEMENTS + 1))
    if len(statements) > _MAX_STATEMENTS:
        raise BadInput(name, f"the limit is {_MAX_STATEMENTS:,} commands", "Give only ms-swift's command.")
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
            fix = "Close the quote. Or put `rlctl convert` in front of `swift`, and run the script."
            raise BadInput(f"{name}, line {line}", "a quote is not closed, or a here-document begins", fix)
        if token["word"]:
            first_line = first_line if words else line
            words.append(token["word"])
        elif end := token["end"]:
            if words:
                yield words, first_line, is_conditional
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
        self._variables = dict(environment)
        self._exported = set(filter(_CONVERTED_VARIABLE.match, environment))
        self._open_blocks: list[str] = []
        """The word that closes each block."""
        self._expanded_characters = 0

    def read(self, words: list[str], line: int, is_conditional: bool) -> Command | None:
        """Apply a statement's assignments, and return its command if it has one."""
        words = self._without_keywords(words)
        is_export = words[:1] == ["export"]
        if is_export:
            words = words[1:]
            self._exported.update(word.partition("=")[0] for word in words if _CONVERTED_VARIABLE.match(word))
        if words[:1] == ["unset"]:
            for name in words[1:]:
                self._variables.pop(name, None)
        matches = map(ASSIGNMENT.fullmatch, words)
        assignments = [match for match in (matches if is_export else takewhile(bool, matches)) if match]
        if is_export or len(assignments) == len(words):
            for match in assignments:
                is_known = not (is_conditional or self._open_blocks or match[2])
                self._variables[match[1]] = self._value(match[3]) if is_known else f"${{{match[1]}}}"
            return None
        environment = {name: self._variables[name] for name in self._exported & self._variables.keys()}
        environment |= {match[1]: self._value(match[3]) for match in assignments}
        fields = [field for word in words[len(assignments) :] for field in self._fields(word)]
        return Command(fields, environment, line) if fields else None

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
            return _UNKNOWN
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
