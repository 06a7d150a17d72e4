"""Shows a multiple-choice row's options in its prompt, and finds which option the row's answer names."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from string import ascii_uppercase
from typing import Any, NamedTuple

from rlctl.config.recipe import Recipe
from rlctl.engine.common.trajectory import Messages
from rlctl.engine.data import chats, columns, listed_options, multiple_choice, templated
from rlctl.engine.data.drops import DropRow
from rlctl.engine.data.multiple_choice import AnswerKind, Choices
from rlctl.engine.data.readers import reader
from rlctl.engine.data.readers.rows import DataSource, Row
from rlctl.errors import BadInput
from rlctl.rewards.base import RewardSettings
from rlctl.rewards.choice import OPTIONS_KEY, ChoiceReward
from rlctl.rewards.chosen_option import Options
from rlctl.rewards.types import Truth, answer_text

_USUAL_LETTERS = 10


class Question(NamedTuple):
    messages: Messages
    """The prompt, with its options."""
    name: str | None = None
    """What the prompt calls the right option, or None if the row's answer stays as it is."""
    options: Options | None = None


@dataclass
class ChoiceRows:
    """Reads the multiple-choice rows of one file."""

    source: DataSource
    keys: columns.Keys
    recipe: Recipe
    rewards: Sequence[RewardSettings]
    """The rewards that score the rows."""

    def question(self, row: Row, messages: Messages, answer: Any, *, is_compared: bool) -> Question:
        """Read any row. With `is_compared`, a reward compares the completion with the answer."""
        choices = self._in_columns(row, answer)
        return self._read(row, messages, choices, answer, is_compared) if choices else Question(messages)

    def for_choice_reward(self, row: Row, messages: Messages, truth: Truth) -> tuple[Question, Truth]:
        """Read a row that must have exactly one right option, and add its options to `extra_info`."""
        answer = answer_text(truth.ground_truth)
        messages = messages or [{"role": "user", "content": ""}]  # an agent's row, or a graded row
        if choices := self._anywhere(row, truth.ground_truth):
            question = self._read(row, messages, choices, truth.ground_truth, True)
        elif re.fullmatch(r"\(?[A-Za-z][).]?", answer):
            right = ascii_uppercase.index(answer.strip("().").upper())
            letters = list(ascii_uppercase[: max(_USUAL_LETTERS, right + 1)])
            question = Question(messages, letters[right], Options(letters, [""] * len(letters), right))
        else:
            cause = f"it has no options, so the choice reward cannot tell which one {answer!r:.60} is"
            fix = "Put them in a column 'choices', or list them in the question after A., B. and so on."
            raise BadInput(row.place, cause, fix)
        if not question.options:
            cause = f"its answer {answer!r:.60} is not exactly one of its options"
            raise BadInput(
                row.place, cause, "The choice reward takes one right option. Fix or remove the row."
            )
        if not isinstance(truth.extra_info, dict):
            raise BadInput(row.place, "column 'extra_info' is not an object", "Rename the column.")
        return question, truth._replace(
            extra_info=truth.extra_info | {OPTIONS_KEY: question.options._asdict()}
        )

    @cached_property
    def _reward(self) -> ChoiceReward | None:
        return next((reward for reward in self.rewards if isinstance(reward, ChoiceReward)), None)

    def _in_columns(self, row: Row, answer: Any) -> Choices | None:
        template = self.recipe.data.prompt_template
        shown = template and templated.options_in(row, template, is_multiple_choice=bool(self._reward))
        return shown or multiple_choice.find(row, answer, self.keys.used)

    def _anywhere(self, row: Row, answer: Any) -> Choices | None:
        """Also find options that are listed in one text: a column's, or else the question's."""
        if choices := self._in_columns(row, answer):
            listed = None if choices.labels else listed_options.find(choices.texts[0])
            return listed._replace(column=choices.column) if listed else choices
        if not self.keys.prompt:
            return None
        if self.keys.prompt == templated.COLUMN:
            row = templated.with_prompt(row, self.recipe.data.prompt_template or "", is_multiple_choice=True)
        messages = columns.read_messages(row, self.keys.prompt, "prompt_key", "user")
        return listed_options.find(messages[chats.last_user_index(messages)]["content"])

    def _read(
        self, row: Row, messages: Messages, choices: Choices, answer: Any, is_compared: bool
    ) -> Question:
        prompt = "\n".join(message["content"] for message in messages)
        names = choices.names_in(prompt) if choices.column else choices.labels
        matches = choices.match(answer)
        if names is None and self.keys.prompt == templated.COLUMN:
            self.source.add_note(f"{templated.KEY} does not show the options in {choices.column!r}")
            names = choices.texts
        if names is None:
            if list(matches) == ["text"] and choices.are_mentioned_in(prompt):
                # As in "Answer yes or no", which asks for the text.
                return Question(messages, None, Options([], choices.texts, matches["text"]))
            messages = chats.wrap_last_user_message(messages, "", f"\n\n{choices.lines}")
            names = list(ascii_uppercase)
        is_learned = self.keys.completions == [self.keys.answer]
        kind = self._kind_of(row, choices, answer, is_compared) if is_compared or is_learned else None
        if kind is None:
            return Question(messages)
        index = matches[kind]
        if kind == "label" and names == choices.letters_in(prompt) and choices.labels[index] in names:
            index = names.index(
                choices.labels[index]
            )  # a letter is the question's, whatever the column's order
        first_number = 0 if kind == "index from 0" else 1
        if names == choices.texts:
            return Question(messages, names[index], Options([], choices.texts, index, first_number))
        shown = sorted(zip(names, choices.texts, strict=False), key=lambda pair: (len(pair[0]), pair[0]))
        labels, texts = [label for label, _ in shown], [text for _, text in shown]
        return Question(
            messages, names[index], Options(labels, texts, labels.index(names[index]), first_number)
        )

    def _kind_of(self, row: Row, choices: Choices, answer: Any, is_compared: bool) -> AnswerKind | None:
        """Return how the answer names an option, or None if the answer is something else that is allowed."""
        text, matches = answer_text(answer), choices.match(answer)
        if not choices.labels:
            if text.isdigit() and not re.search(rf"\b{text}\b", choices.lines):
                cause = f"its answer is {text}, and column {choices.column!r} is one text with no such option"
                raise BadInput(row.place, cause, 'Write the options as ["first", "second"].')
            return None
        kind = next((kind for kind in (*self._answer_kinds, "label", "text") if kind in matches), None)
        if kind is None:
            are_letters = set(re.split(r"[\s,]*", text)) - {""} <= set(choices.labels)
            if are_letters or not (is_compared or text.isdigit()):
                return None  # several right options, or a worked solution to learn
            where = repr(choices.column) if choices.column else "its question"
            cause = f"its answer {text!r:.60} is none of the {len(choices.texts)} options in {where}"
            fix = "Give the option's letter, its text, or in every row its index. Or rename that column."
            raise BadInput(row.place, cause, fix)
        if kind == "text" and choices.texts.count(choices.texts[matches[kind]]) > 1:
            raise DropRow("with an answer that is the text of two options")
        conflicts = [
            other for other in self._answer_kinds if matches.get(other, matches[kind]) != matches[kind]
        ]
        if conflicts and kind != "label":
            cause = f"{text!r:.60} may be an option's {kind} or its {conflicts[0]}, as may every answer"
            fix = "Give each answer as its option's letter."
            if self._reward:
                fix = f'Set answer_format = "{kind}" or "{conflicts[0]}" in the choice reward.'
            raise BadInput(row.place, cause, fix)
        return kind

    @cached_property
    def _answer_kinds(self) -> list[AnswerKind]:
        """The ways to read this file's answers, the likeliest first."""
        given = self._reward.answer_format if self._reward else "auto"
        if given == "auto":
            return self._fitting_kinds()
        # An index may be meant for another file than this one, which like ARC has labels such as B and 2.
        fitting = self._fitting_kinds() if given.startswith("index") else []
        return ["label", given] if "label" in fitting and given not in fitting else [given]

    def _fitting_kinds(self) -> list[AnswerKind]:
        """The ways to read an answer that fit the whole file. The scan stops when only one is left.

        One row does not tell whether 2 is an option's text, the second option or the third.
        """
        find = self._anywhere if self._reward else self._in_columns
        kinds: list[AnswerKind] = []
        for row in reader.read(self.source, columns.known_names(self.recipe.data)):
            answer = row.label(self.keys.answer or "")
            if choices := find(row, answer):
                matches = choices.match(answer)
                kinds = [kind for kind in kinds or matches if kind in matches] or kinds
            if len(kinds) == 1:
                break
        return kinds
