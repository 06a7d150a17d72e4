"""Parses a row into its full prompt, its completions, its tools, and the ground truth for rewards."""

import re
from dataclasses import dataclass, field
from functools import cached_property
from string import ascii_uppercase
from typing import Any, NamedTuple

from rlctl.config.recipe import Recipe
from rlctl.engine.chat.messages import PREFILL
from rlctl.engine.common.trajectory import Messages
from rlctl.engine.data import (
    agent_rows,
    chats,
    columns,
    conversations,
    media,
    multiple_choice,
    origins,
    templated,
)
from rlctl.engine.data.detection import ColumnDetector
from rlctl.engine.data.drops import DropRow
from rlctl.engine.data.multiple_choice import AnswerKind, Choices
from rlctl.engine.data.readers import reader
from rlctl.engine.data.readers.rows import DataSource, Row
from rlctl.engine.sandbox import suites
from rlctl.engine.sandbox.statements import BadTests
from rlctl.errors import BadInput
from rlctl.rewards.types import Origin, Truth, answer_text


class ParsedRow(NamedTuple):
    messages: Messages
    row_messages: Messages
    """`messages` without `data.system`."""
    completions: Messages
    """The final assistant message of an SFT row, or the chosen and the rejected message of a pair."""
    tools: list[Any] | None
    truth: Truth
    columns: dict[str, str]
    fields: dict[str, Any] | None = None
    """For an agent, the whole row."""
    origin: Origin = Origin()


@dataclass
class RowParser:
    """Parses the rows of one file."""

    source: DataSource
    keys: columns.Keys
    recipe: Recipe
    detector: ColumnDetector
    stored_columns: dict[str, str]
    """The columns that the run stores, each with the recipe key that asks for it."""
    _noted_columns: set[str] = field(default_factory=set)

    def __call__(self, row: Row) -> ParsedRow:
        if self.recipe.has_agent:
            return self._for_agent(row)
        keys = self.keys
        prompted = self.detector.with_prompt(row)
        full = conversations.read(prompted, keys) if keys.completions else []
        prompt = full[0][:-1] if full else columns.messages_of(prompted, keys.prompt)
        completions = [conversation[-1] for conversation in full]
        # An environment builds its own task from the row's other columns.
        extends_prompt = not self.recipe.has_environment
        adds_context = extends_prompt and not self.recipe.data.prompt_key and not self.detector.needs_tests
        if adds_context and not chats.holds_messages(prompted, keys.prompt):
            prompt = chats.with_context(
                row, prompt, keys.used, is_answered=bool(keys.answer or keys.completions)
            )
        truth = self._truth(row)
        if extends_prompt:
            if choices := self._choices(row, truth.ground_truth):
                prompt, name = self._with_choices(row, prompt, choices, truth.ground_truth)
                if name and self.detector.needs_answer:
                    truth = truth._replace(ground_truth=name)
                if name and keys.completions == [keys.answer]:
                    completions = [completions[0] | {"content": name}]
            for column in chats.omitted_columns(row, prompt, keys.used):
                note = f"the column {column!r} is not shown to the model: the prompt is {keys.prompt!r}"
                self.source.add_note(note)
        media.require_text_only(row, prompt, keys.used)
        _require_valid_unicode(row, [*prompt, *completions])
        self._require_same_template_kwargs(row)
        if not completions and prompt[-1].get(PREFILL):
            _require_no_answer(row, keys.prompt, prompt[-1]["content"], truth.ground_truth)
        messages = columns.with_system(prompt, self.recipe.data.system)
        tools, origin = columns.tools_of(row), self._origin(row, messages)
        return ParsedRow(messages, prompt, completions, tools, truth, self._stored(row), origin=origin)

    def _for_agent(self, row: Row) -> ParsedRow:
        """Parse a row and leave it unchanged. A column such as `query` need not be a prompt for an agent."""
        fields = agent_rows.json_fields(row)
        agent_rows.note_ambiguous_cells(row, self.source, self._noted_columns)
        prompted = self.detector.with_prompt(row)
        try:
            prompt = columns.messages_of(prompted, self.keys.prompt) if self.keys.prompt else []
        except BadInput:
            if self.recipe.data.prompt_key or any(reward.needs_prompt for reward in self.recipe.reward):
                raise
            prompt = []
        origin = self._origin(row, prompt)
        return ParsedRow(prompt, prompt, [], None, self._truth(row), self._stored(row), fields, origin)

    def _origin(self, row: Row, messages: Messages) -> Origin:
        if not any(reward.runs_user_code for reward in self.recipe.reward):
            return Origin()
        return Origin((), row.fields, origins.is_text(row, self.keys.prompt, messages))

    def _stored(self, row: Row) -> dict[str, str]:
        return {key: columns.text_of(row, key, setting) for key, setting in self.stored_columns.items()}

    def _truth(self, row: Row) -> Truth:
        keys, tests = self.keys, self.detector.needs_tests
        truth = columns.truth_of(
            row, keys.answer, (keys.prompt,), needs_text=self.detector.needs_answer, tests=tests
        )
        if tests:
            try:
                suites.read(truth.ground_truth, truth.extra_info)
            except BadTests as error:
                raise DropRow(f"with tests in a column {keys.answer!r} that {error}") from None
        return truth

    def _choices(self, row: Row, answer: Any) -> Choices | None:
        template, is_multiple_choice = self.recipe.data.prompt_template, self.detector.needs_options
        shown = (
            templated.options_in(row, template, is_multiple_choice=is_multiple_choice) if template else None
        )
        return shown or multiple_choice.find(row, answer, self.keys.used)

    def _with_choices(
        self, row: Row, messages: Messages, choices: Choices, answer: Any
    ) -> tuple[Messages, str | None]:
        """Return the prompt with its options, and the right option's name if a reward or loss needs it."""
        prompt = "\n".join(message["content"] for message in messages)
        names = choices.names_in(prompt)
        matches = choices.match(answer)
        if names is None and self.recipe.data.prompt_template:
            self.source.add_note(f"{templated.KEY} does not show the options in {choices.column!r}")
            names = choices.texts
        if names is None:
            if list(matches) == ["text"] and choices.are_mentioned_in(prompt):
                return messages, None  # as in "Answer yes or no", which asks for the text
            messages = chats.wrap_last_user_message(messages, "", f"\n\n{choices.lines}")
            names = list(ascii_uppercase)
        if not self.detector.needs_answer and self.keys.completions != [self.keys.answer]:
            return messages, None
        text = answer_text(answer)
        if not choices.labels:
            if text.isdigit() and not re.search(rf"\b{text}\b", choices.lines):
                cause = f"its answer is {text}, and column {choices.column!r} is one text with no such option"
                raise BadInput(row.place, cause, 'Write the options as ["first", "second"].')
            return messages, None
        kind = next((kind for kind in (*self._answer_kinds, "label", "text") if kind in matches), None)
        if kind is None:
            are_letters = set(re.split(r"[\s,]*", text)) - {""} <= set(choices.labels)
            if are_letters or not (self.detector.needs_answer or text.isdigit()):
                return messages, None  # several right options, or a worked solution to learn
            cause = (
                f"its answer {text!r:.60} is none of the {len(choices.texts)} options in {choices.column!r}"
            )
            fix = "Give the option's letter, its text, or in every row its index. Or rename that column."
            raise BadInput(row.place, cause, fix)
        index = matches[kind]
        if kind == "text" and choices.texts.count(choices.texts[index]) > 1:
            raise DropRow("with an answer that is the text of two options")
        if kind == "label" and names == choices.letters_in(prompt) and choices.labels[index] in names:
            return messages, choices.labels[index]  # a letter is the question's, whatever the column's order
        conflicts = [other for other in self._answer_kinds if matches.get(other, index) != index]
        if conflicts and kind != "label":
            cause = f"{text!r:.60} may be an option's {kind} or its {conflicts[0]}, as may every answer"
            raise BadInput(row.place, cause, "Give each answer as its option's letter.")
        return messages, names[index]

    @cached_property
    def _answer_kinds(self) -> list[AnswerKind]:
        """The ways to read an answer that fit the whole file. The scan stops when only one is left.

        One row does not tell whether 2 is an option's text, the second option or the third.
        """
        kinds: list[AnswerKind] = []
        for row in reader.read(self.source, columns.known_names(self.recipe.data)):
            answer = row.label(self.keys.answer or "")
            if choices := self._choices(row, answer):
                matches = choices.match(answer)
                kinds = [kind for kind in kinds or matches if kind in matches] or kinds
            if len(kinds) == 1:
                break
        return kinds

    def _require_same_template_kwargs(self, row: Row) -> None:
        kwargs = row.parse_nested("chat_template_kwargs", row.get("chat_template_kwargs"), "{")
        for name, value in kwargs.items() if isinstance(kwargs, dict) else ():
            if value is not None and self.recipe.data.template_kwargs.get(name) != value:
                cause = f"column 'chat_template_kwargs' sets {name!r:.60} to {value!r:.60}, unlike the run"
                fix = "A run has one value for all rows. Set data.template_kwargs, or remove the column."
                raise BadInput(row.place, cause, fix)


def _require_valid_unicode(row: Row, messages: Messages) -> None:
    try:
        for message in messages:
            message["content"].encode()
    except UnicodeEncodeError:
        raise BadInput(row.place, "it holds half of a surrogate pair, which is not text", "Fix it.") from None


def _require_no_answer(row: Row, key: str, prefill: str, answer: Any) -> None:
    """Refuse a prefill that ends with the row's answer, since that is a whole completion."""
    text = "" if answer is None else answer_text(answer)
    ends_with_answer = rf"(?<!\w){re.escape(text)}(?:</answer>|[\s.!$*}})\]])*\Z"
    if text and re.search(ends_with_answer, prefill[-len(text) - 40 :]):
        cause = f"column {key!r} ends with the assistant's answer, which the model would be shown"
        raise BadInput(row.place, cause, "Remove that message, or leave only its first words as a prefill.")
