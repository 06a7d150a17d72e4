"""Replaces the values of secrets with their names, in all the forms in which programs repeat them."""

import codecs
import functools
import html
import io
import json
import re
from collections.abc import Callable, Iterator, Mapping
from os.path import commonprefix
from urllib.parse import quote, quote_plus, unquote

_SHORTEST_SECRET = 4  # hiding a shorter value would garble ordinary text
_SHORTEST_UNDECLARED = 20
_SECRET_SUFFIXES = ("_KEY", "_TOKEN", "_SECRET", "_PASSWORD")
_SHORTEST_FRAGMENT = 12
_BLOCK = _SHORTEST_FRAGMENT // 2
"""A secret is divided into blocks of this length, so that every fragment contains a whole block."""
_MAX_BUFFERED = 2**16  # characters of a stream that wait for the end of their word
_URL_LOGIN = re.compile(r"://([^/:@\s]*):([^/@\s]+)@")
_PATH_OR_URL = re.compile(r"^[~.]*/|://")
_NUMBER_OR_NAME = re.compile(r"[^A-Za-z]*|[a-z]*[_./][a-z_./-]*")
"""A fragment of this form, such as `000000000000` or `service_account`, also occurs in ordinary text."""
_ESCAPES: tuple[Callable[[str], str], ...] = (
    str,
    lambda text: repr(text)[1:-1],
    lambda text: repr(text + '"')[1:-2],  # inside a string that has both kinds of quote
    lambda text: ascii(text)[1:-1],
    lambda text: repr(text.encode(errors="replace"))[2:-1],
    lambda text: json.dumps(text)[1:-1],
    lambda text: json.dumps(text, ensure_ascii=False)[1:-1],
    lambda text: json.dumps(text)[1:-1].replace("/", "\\/"),
    lambda text: quote(text, errors="replace"),
    lambda text: quote(text, safe="", errors="replace"),
    lambda text: quote_plus(text, errors="replace"),
    html.escape,
)


def _url_passwords(variables: Mapping[str, str]) -> dict[str, str]:
    """The password of each variable that holds a URL with one, as a proxy's may.

    A short word or number counts only after its user's name, or `pass` would garble "tests passed".
    """
    passwords = {}
    for name, value in variables.items():
        login = _URL_LOGIN.search(value)
        if login:
            user, password = map(unquote, login.groups())
            is_ordinary = len(password) < _SHORTEST_FRAGMENT and (password.isalpha() or password.isdigit())
            passwords[name] = f"{user}:{password}" if is_ordinary else password
    return passwords


def undeclared_secrets(variables: Mapping[str, str]) -> dict[str, str]:
    """Return the values that are plainly secret, among variables that were not declared as secrets.

    A short value does not count, since `ANSWER_KEY=answer` would garble ordinary text.
    """
    keys = {
        name: value
        for name, value in variables.items()
        if name.endswith(_SECRET_SUFFIXES) and len(value) >= _SHORTEST_UNDECLARED
    }
    return _url_passwords(variables) | keys


class Redactor:
    """A function that replaces each secret in a text with `<NAME>`.

    It finds a secret and each of its lines, also when escaped once or twice. It also finds any 12 consecutive
    characters of a secret, since libraries shorten what they quote, unless they are a number or a plain name.
    """

    def __init__(self, secrets: Mapping[str, str]) -> None:
        marks: dict[str, str] = {}
        self._words: dict[str, str] = {}
        for name, value in (*_url_passwords(secrets).items(), *secrets.items()):
            marks |= dict.fromkeys(sorted(_forms(value)), f"<{name}>")
            self._words |= dict.fromkeys(_long_words(value), f"<{name}>")
        # The longest first, since a secret may hold another.
        self._forms = dict(sorted(marks.items(), key=lambda item: -len(item[0])))
        self._phrases = [form for form in self._forms if len(form.split()) > 1 and "\n" not in form]

    def __call__(self, text: str) -> str:
        for form, mark in self._forms.items():
            text = text.replace(form, mark)
        for word, mark in self._words.items():
            text = _without_fragments(text, word, mark)
        return text

    def safe_length(self, text: str) -> int:
        """Return how many characters of a text can be redacted now, whatever follows the text."""
        end = max(map(text.rfind, " \t\n")) + 1
        for phrase in self._phrases:
            starts = range(max(0, end - len(phrase) + 1), end)
            end = next((start for start in starts if phrase.startswith(text[start:end])), end)
        return end


def redactor_of(secrets: Mapping[str, str]) -> Redactor:
    """A `Redactor` that is built once for these secrets, for callers that need one for each completion."""
    return _cached_redactor(tuple(secrets.items()))


@functools.lru_cache(maxsize=16)
def _cached_redactor(secrets: tuple[tuple[str, str], ...]) -> Redactor:
    return Redactor(dict(secrets))


class RedactedStream:
    """Turns a process's output into redacted text as it arrives. A read may end inside a secret."""

    def __init__(self, redactor: Redactor) -> None:
        utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._decoder = io.IncrementalNewlineDecoder(utf8, translate=True)
        self._redactor = redactor
        self._buffer = ""

    def feed(self, data: bytes) -> str:
        text = self._buffer + self._decoder.decode(data)
        end = self._redactor.safe_length(text)
        if len(text) - end > _MAX_BUFFERED:
            text = self._redactor(text)
            end = len(text) - _MAX_BUFFERED // 2
        self._buffer = text[end:]
        return self._redactor(text[:end])

    def finish(self) -> str:
        return self._redactor(self._buffer + self._decoder.decode(b"", final=True))


def _forms(value: str) -> set[str]:
    """Return the forms in which a secret, or one of its lines, may be printed."""
    parts = {part.strip() for part in (value, *value.splitlines())}
    # Some readers of .env files keep the quotes around a value.
    parts |= {part[1:-1] for part in parts if re.fullmatch(r"""(["']).*\1""", part)}
    forms = {part for part in parts if len(part) >= _SHORTEST_SECRET}
    for _ in range(2):  # as in the repr of a JSON body
        forms = {escape(form) for form in forms for escape in _ESCAPES}
    return forms


def _long_words(value: str) -> Iterator[str]:
    """Yield the parts whose fragments are hidden. A URL or path is split, since others share its prefix."""
    for word in (quoted.strip("\"',:") for quoted in value.split()):
        parts = re.split(r"""[/:@?&="',]""", word) if _PATH_OR_URL.search(word) else [word]
        yield from (part for part in parts if len(part) >= _SHORTEST_FRAGMENT)


def _common_length(first: str, second: str) -> int:
    return len(commonprefix([first, second]))  # noqa: RUF071 (these are not paths)


def _without_fragments(text: str, word: str, mark: str) -> str:
    """Find each block of the word in the text, and extend the match to both sides."""
    for offset in range(0, len(word) - _BLOCK + 1, _BLOCK):
        head, tail = word[:offset], word[offset:]
        pieces, copied = [], 0
        position = text.find(tail[:_BLOCK])
        while position >= 0:
            before = text[max(copied, position - len(head)) : position]
            start = position - _common_length(head[::-1], before[::-1])
            end = position + _common_length(tail, text[position : position + len(tail)])
            if end - start >= _SHORTEST_FRAGMENT and not _NUMBER_OR_NAME.fullmatch(text, start, end):
                pieces += [text[copied:start], mark]
                copied = end
            position = text.find(tail[:_BLOCK], max(copied, position + 1))
        text = "".join([*pieces, text[copied:]])
    return text
