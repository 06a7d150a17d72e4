"""Multiple-choice rows: their options as lines of the prompt, and their answer as an option's letter."""

import re
from collections.abc import Iterable
from functools import lru_cache
from string import ascii_uppercase
from typing import Any, Literal, NamedTuple

from rlctl.engine.data.cells import structure
from rlctl.engine.data.media import is_blank
from rlctl.engine.data.readers.rows import Row, folded, trimmed
from rlctl.errors import BadInput
from rlctl.rewards.types import answer_text

Reading = Literal["label", "text", "index from 0", "index from 1"]
"""How an answer names an option."""

_LIST_COLUMNS = ("choices", "options", "answerchoices")
_OPTION_COLUMN = re.compile(r"(option|choice|op|)([a-z])|(option|choice)(\d)")
_LABEL = re.compile(r"\(?([A-Za-z]|\d\d?)\s*(?:[).:]\s*(.*))?", re.DOTALL)
_LETTERED_LINE = re.compile(r"^ ?\(?([a-z])[).:](.+)", re.MULTILINE)


class Choices(NamedTuple):
    column: str
    texts: list[str]
    labels: list[str]
    """The row's own, or else letters. There are none if `texts` is one text that lists the options."""

    @property
    def lines(self) -> str:
        if not self.labels:
            return self.texts[0]
        return "\n".join(
            f"{letter}. {text}" for letter, text in zip(ascii_uppercase, self.texts, strict=False)
        )

    def names_in(self, prompt: str) -> list[str] | None:
        """What a prompt that already lists the options calls them: letters, numbers, or their texts."""
        prompt, texts = _spaced(prompt), [_spaced(text) for text in self.texts]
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
        """Each option's letter, if the prompt has a line for each, in any order and with any markup."""
        letters = ascii_uppercase[: len(self.texts)]
        by_words = {
            _unmarked(text): letter.upper() for letter, text in _LETTERED_LINE.findall(_spaced(prompt))
        }
        found = [by_words.get(_unmarked(_spaced(text)), "") for text in self.texts]
        return found if sorted(found) == list(letters) else None

    def are_mentioned_in(self, prompt: str) -> bool:
        prompt = _spaced(prompt)
        return all(re.search(rf"(?<!\w){re.escape(_spaced(text))}(?!\w)", prompt) for text in self.texts)

    def readings(self, answer: Any) -> dict[Reading, int]:
        """The option that the answer names under each reading that fits, the likeliest first."""
        said = answer_text(answer)
        found: dict[Reading, int] = {}
        labelled = _LABEL.fullmatch(said)
        if labelled and labelled[1].upper() in self.labels:
            index = self.labels.index(labelled[1].upper())
            if not labelled[2] or _spaced(labelled[2]) == _spaced(self.texts[index]):
                found["label"] = index
        same = [index for index, text in enumerate(self.texts) if text == said]
        same = same or [index for index, text in enumerate(self.texts) if _spaced(text) == _spaced(said)]
        whole = re.fullmatch(r"([0-9]{1,2})(\.0+)?", said)  # pandas writes 1.0 in a column that has a blank
        number = int(whole[1]) if whole else -1
        if same and isinstance(answer, str):
            found["text"] = same[0]
        if 0 <= number < len(self.texts):
            found["index from 0"] = number
        if same:
            found["text"] = same[0]
        if 1 <= number <= len(self.texts):
            found["index from 1"] = number - 1
        return found


def _spaced(text: str) -> str:
    return re.sub(r"[^\S\n]+", " ", text).strip().casefold()


def _unmarked(text: str) -> str:
    return text.strip().removesuffix(".").removeprefix("\\(").removesuffix("\\)").strip('$*`" ')


def _is_listed(label: str, text: str, prompt: str) -> bool:
    starts = re.finditer(rf"(?<!\w){label.lower()}\s?[).:\]]\**\s*", prompt)
    return any(prompt.startswith(text, start.end()) for start in starts)


def common_readings(rows: Iterable[dict[Reading, int]]) -> list[Reading]:
    """The readings that fit all of a file's rows. It stops at the first row that leaves only one."""
    common: list[Reading] = []
    for readings in rows:
        common = [reading for reading in common or readings if reading in readings] or common
        if len(common) == 1:
            break
    return common


def of(row: Row, answer: Any, read: tuple[str | None, ...]) -> Choices | None:
    """The row's options. `read` are the columns of the prompt, the answer and the completions."""
    lists, groups = _columns(tuple(row.fields), read)
    for column in lists:
        if not is_blank(value := row.get(column)):
            return _from_cell(row, column, value)
    for columns in groups:
        values = [row.get(column) for column in columns]
        while values and (values[-1] == "" or (is_blank(values[-1]) and not isinstance(values[-1], str))):
            values.pop()
        # Columns named a and b are as often the operands of a question.
        has_words = len(values) > 2 and any(re.search(r"[^\W\d]{2}", str(value)) for value in values)
        is_certain = len(columns[0]) > 1 or columns[:3] == ["A", "B", "C"] or has_words
        if len(values) > 1 and (is_certain or str(answer).upper() in set(ascii_uppercase[: len(values)])):
            return _checked(row, columns[0], values, None)
    return None


@lru_cache(maxsize=64)
def _columns(names: tuple[Any, ...], read: tuple[str | None, ...]) -> tuple[list[str], list[list[str]]]:
    """The columns that may list all options, and the runs of columns that may have one option each."""
    taken = {folded(name) for name in read if name}
    free = {folded(str(name)): name for name in names if folded(str(name)) not in taken}
    groups = []
    for name in free:
        if (match := _OPTION_COLUMN.fullmatch(name)) and name[-1] in "a01":
            stem, run = name[:-1], [free[name]]
            while (following := stem + chr(ord(match[0][-1]) + len(run))) in free:
                run.append(free[following])
            groups.append(run)
    groups.sort(key=len, reverse=True)
    return [free[name] for name in _LIST_COLUMNS if name in free], groups


def _from_cell(row: Row, column: str, value: Any) -> Choices:
    if isinstance(value, str):
        if not value.lstrip().startswith(("[", "{")):
            return Choices(column, [value.strip()], [])
        value = structure(value)
    if isinstance(value, dict) and isinstance(value.get("text"), list):
        return _checked(row, column, value["text"], value.get("label"))
    if isinstance(value, dict):
        given = {label: text for label, text in value.items() if text is not None}
        return _checked(row, column, list(given.values()), list(given))
    if isinstance(value, list) and all(isinstance(option, dict) for option in value):
        texts = [option.get("text", option.get("value")) for option in value]
        labels = [option.get("label", option.get("key")) for option in value]
        return _checked(row, column, texts, labels if any(labels) else None)
    return _checked(row, column, value, None)


def _checked(row: Row, column: str, texts: Any, labels: Any) -> Choices:
    if isinstance(texts, list) and len(texts) > len(ascii_uppercase):
        cause = f"column {column!r} has {len(texts)} options, and there are letters for 26"
        raise BadInput(row.place, cause, "List them in the prompt, and rename the column.")
    is_list = isinstance(texts, list) and all(isinstance(text, str | int | float) for text in texts)
    if is_list and labels is None:
        labels = list(ascii_uppercase[: len(texts)])
    is_labelled = is_list and isinstance(labels, list) and len(labels) == len(texts)
    if not is_labelled or not all(re.fullmatch(r"[A-Za-z]|\d\d?", str(label)) for label in labels):
        fix = 'Write it as ["first", "second"]. If it holds something else, rename the column.'
        raise BadInput(row.place, f"column {column!r} is not a list of options", fix)
    options = [(str(label).upper(), trimmed(str(text))) for label, text in zip(labels, texts, strict=True)]
    if all(label.isalpha() for label, _ in options):
        options.sort(key=lambda option: option[0])
    own = [_LABEL.fullmatch(text) for _, text in options]
    unlabelled = [
        match[2]
        for match, letter in zip(own, ascii_uppercase, strict=False)
        if match and match[2] and match[1].upper() == letter
    ]
    shown = unlabelled if len(unlabelled) == len(options) else [text for _, text in options]
    return Choices(column, shown, [label for label, _ in options])
