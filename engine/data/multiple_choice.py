"""Finds the options of a multiple-choice row, and matches the row's answer to an option."""

import re
from functools import lru_cache
from itertools import count, takewhile
from string import ascii_uppercase
from typing import Any, Literal, NamedTuple

from rlctl.engine.data.cells import is_blank, parse_structure
from rlctl.engine.data.readers.rows import Row, normalize_name, strip_cell
from rlctl.errors import BadInput
from rlctl.rewards.types import answer_text

AnswerKind = Literal["label", "text", "index from 0", "index from 1"]
"""How an answer names an option."""

LIST_COLUMNS = ("choices", "options", "answerchoices")
_OPTION_COLUMN = re.compile(r"(option|choice|op|)([a-z])|(option|choice)(\d)")
_LABEL = re.compile(r"\(?([A-Za-z]|\d\d?)\s*(?:[).:]\s*(.*))?", re.DOTALL)
_LETTERED_LINE = re.compile(r"^ ?\(?([a-z])[).:](.+)", re.MULTILINE)


class Choices(NamedTuple):
    column: str
    texts: list[str]
    labels: list[str]
    """The row's own labels, or else letters. Empty if `texts` is a single text that lists the options."""

    @property
    def lines(self) -> str:
        if not self.labels:
            return self.texts[0]
        return "\n".join(f"{ascii_uppercase[index]}. {text}" for index, text in enumerate(self.texts))

    def names_in(self, prompt: str) -> list[str] | None:
        """Return what the prompt calls the options (letters, numbers or texts), or None if it lists none."""
        prompt = _normalize(prompt)
        texts = [_normalize(text) for text in self.texts]
        if not all(text in prompt for text in texts):
            return None
        if not self.labels:
            return []
        for names in (list(ascii_uppercase), [str(number) for number in range(1, 27)]):
            if all(_is_listed(name, text, prompt) for name, text in zip(names, texts, strict=False)):
                return names
        if letters := self.letters_in(prompt):
            return letters
        lines = {line.strip().removeprefix("- ").removeprefix("* ") for line in prompt.splitlines()}
        return self.texts if lines.issuperset(texts) else None

    def letters_in(self, prompt: str) -> list[str] | None:
        """Return each option's letter, if the prompt has a line for each, in any order and any markup."""
        lines = _LETTERED_LINE.findall(_normalize(prompt))
        by_text = {_strip_markup(text): letter.upper() for letter, text in lines}
        letters = [by_text.get(_strip_markup(_normalize(text)), "") for text in self.texts]
        return letters if sorted(letters) == list(ascii_uppercase[: len(letters)]) else None

    def are_mentioned_in(self, prompt: str) -> bool:
        prompt = _normalize(prompt)
        return all(re.search(rf"(?<!\w){re.escape(_normalize(text))}(?!\w)", prompt) for text in self.texts)

    def match(self, answer: Any) -> dict[AnswerKind, int]:
        """Map each way to read the answer to the option that it then names, the likeliest way first."""
        if not self.labels:
            return {}
        given = answer_text(answer)
        matches: dict[AnswerKind, int] = {}
        labeled = _LABEL.fullmatch(given)
        if labeled and labeled[1].upper() in self.labels:
            index = self.labels.index(labeled[1].upper())
            if not labeled[2] or _normalize(labeled[2]) == _normalize(self.texts[index]):
                matches["label"] = index
        same = [index for index, text in enumerate(self.texts) if text == given]
        if not same:
            same = [index for index, text in enumerate(self.texts) if _normalize(text) == _normalize(given)]
        whole = re.fullmatch(r"([0-9]{1,2})(\.0+)?", given)  # pandas writes 1.0 in a column that has a blank
        number = int(whole[1]) if whole else -1
        if same and isinstance(answer, str):  # for a string, the text ranks above the index
            matches["text"] = same[0]
        if 0 <= number < len(self.texts):
            matches["index from 0"] = number
        if same:
            matches["text"] = same[0]
        if 1 <= number <= len(self.texts):
            matches["index from 1"] = number - 1
        return matches


def _normalize(text: str) -> str:
    return re.sub(r"[^\S\n]+", " ", text).strip().casefold()


def _strip_markup(text: str) -> str:
    return text.strip().removesuffix(".").removeprefix("\\(").removesuffix("\\)").strip('$*`" ')


def _is_listed(label: str, text: str, prompt: str) -> bool:
    starts = re.finditer(rf"(?<!\w){label.lower()}\s?[).:\]]\**\s*", prompt)
    return any(prompt.startswith(text, start.end()) for start in starts)


def find(row: Row, answer: Any, used: tuple[str | None, ...]) -> Choices | None:
    """Return the row's options, if it has any in the columns that are not `used` for something else."""
    lists, groups = _option_columns(tuple(row.fields), used)
    for column in lists:
        if not is_blank(row.get(column)):
            return from_cell(row, column)
    for columns in groups:
        values = [row.get(column) for column in columns]
        while values and (values[-1] == "" or (is_blank(values[-1]) and not isinstance(values[-1], str))):
            values.pop()
        # Columns named a and b are as often the operands of a question.
        has_words = len(values) > 2 and any(re.search(r"[^\W\d]{2}", str(value)) for value in values)
        is_certain = len(columns[0]) > 1 or columns[:3] == ["A", "B", "C"] or has_words
        if len(values) > 1 and (is_certain or str(answer).upper() in set(ascii_uppercase[: len(values)])):
            return _build(row, columns[0], values, None)
    return None


@lru_cache(maxsize=64)
def _option_columns(
    names: tuple[Any, ...], used: tuple[str | None, ...]
) -> tuple[list[str], list[list[str]]]:
    """Return the columns that may list all options, and the runs of columns with one option each."""
    taken = {normalize_name(name) for name in used if name}
    unused = {normalize_name(str(name)): name for name in names if normalize_name(str(name)) not in taken}
    groups = []
    for name in unused:
        if _OPTION_COLUMN.fullmatch(name) and name[-1] in "a01":
            successors = (name[:-1] + chr(code) for code in count(ord(name[-1])))
            groups.append([unused[key] for key in takewhile(lambda key: key in unused, successors)])
    groups.sort(key=len, reverse=True)
    return [unused[name] for name in LIST_COLUMNS if name in unused], groups


def from_cell(row: Row, column: str) -> Choices:
    value = row.get(column)
    if isinstance(value, str):
        if not value.lstrip().startswith(("[", "{")):
            return Choices(column, [value.strip()], [])
        value = parse_structure(value)
    if isinstance(value, dict) and isinstance(value.get("text"), list):
        return _build(row, column, value["text"], value.get("label"))
    if isinstance(value, dict):
        given = {label: text for label, text in value.items() if text is not None}
        return _build(row, column, list(given.values()), list(given))
    if isinstance(value, list) and all(isinstance(option, dict) for option in value):
        texts = [option.get("text", option.get("value")) for option in value]
        labels = [option.get("label", option.get("key")) for option in value]
        return _build(row, column, texts, labels if any(labels) else None)
    return _build(row, column, value, None)


def _build(row: Row, column: str, texts: Any, labels: Any) -> Choices:
    """Validate the options, sort them by letter, and strip the letters if every text repeats its own."""
    if isinstance(texts, list) and len(texts) > len(ascii_uppercase):
        cause = f"column {column!r} has {len(texts)} options, and there are letters for 26"
        raise BadInput(row.place, cause, "List them in the prompt, and rename the column.")
    is_list = isinstance(texts, list) and all(isinstance(text, str | int | float) for text in texts)
    if is_list and labels is None:
        labels = list(ascii_uppercase[: len(texts)])
    is_labeled = is_list and isinstance(labels, list) and len(labels) == len(texts)
    if not is_labeled or not all(re.fullmatch(r"[A-Za-z]|\d\d?", str(label)) for label in labels):
        fix = 'Write it as ["first", "second"]. If it holds something else, rename the column.'
        raise BadInput(row.place, f"column {column!r} is not a list of options", fix)
    options = [(str(label).upper(), strip_cell(str(text))) for label, text in zip(labels, texts, strict=True)]
    if all(label.isalpha() for label, _ in options):
        options.sort(key=lambda option: option[0])
    prefixes = [_LABEL.fullmatch(text) for _, text in options]
    unlabeled = [
        match[2]
        for match, letter in zip(prefixes, ascii_uppercase, strict=False)
        if match and match[2] and match[1].upper() == letter
    ]
    shown = unlabeled if len(unlabeled) == len(options) else [text for _, text in options]
    return Choices(column, shown, [label for label, _ in options])
