"""What a row says: its whole question, its completions, its tools, and what rewards are told."""

import re
from functools import cached_property
from string import ascii_uppercase
from typing import Any, NamedTuple

from rlctl.config.recipe import Recipe
from rlctl.engine.chat.messages import PREFILL
from rlctl.engine.common.trajectory import Messages
from rlctl.engine.data import chats, choices, columns, media
from rlctl.engine.data.detection import Detector
from rlctl.engine.data.drops import Unfit
from rlctl.engine.data.readers import reader
from rlctl.engine.data.readers.rows import DataSource, Row
from rlctl.engine.sandbox import suites
from rlctl.engine.sandbox.statements import BadTests
from rlctl.errors import BadInput
from rlctl.rewards.types import Truth, answer_text


class Content(NamedTuple):
    messages: Messages
    whole: list[Messages]
    """Its conversations with each of its completions."""
    tools: list[Any] | None
    truth: Truth
    kept: dict[str, str]
    own: Messages
    """`messages` without `data.system`."""


class ContentReader:
    """Reads the rows of one file."""

    def __init__(
        self, source: DataSource, keys: columns.Keys, recipe: Recipe, detector: Detector, kept: dict[str, str]
    ) -> None:
        """`kept` are the columns that the run stores, each with the recipe key that asks for it."""
        self._source, self._keys, self._recipe, self._detector, self._kept = (
            source,
            keys,
            recipe,
            detector,
            kept,
        )
        self._read = (keys.prompt, keys.answer, *keys.replies)
        # An environment makes its task from the row's other columns.
        self._adds_choices = not recipe.has_environment
        self._adds_context = self._adds_choices and not recipe.data.prompt_key and not detector.needs_tests

    def __call__(self, row: Row) -> Content:
        keys = self._keys
        whole = columns.conversations_of(row, keys) if keys.replies else []
        own = whole[0][:-1] if whole else columns.messages_of(row, keys.prompt)
        endings = [conversation[-1] for conversation in whole]
        if self._adds_context and not columns.holds_messages(row, keys.prompt):
            own = chats.with_context(row, own, self._read, is_answered=bool(keys.answer or keys.replies))
        truth = self._truth(row)
        if self._adds_choices and (options := choices.of(row, truth.ground_truth, self._read)):
            own, name = self._with_choices(row, own, options, truth.ground_truth)
            if name and self._detector.needs_answer:
                truth = truth._replace(ground_truth=name)
            if name and keys.replies == [keys.answer]:
                endings = [endings[0] | {"content": name}]
        for column in chats.left_out(row, own, self._read) if self._adds_choices else ():
            self._source.note(
                f"the column {column!r} is not shown to the model: the prompt is {keys.prompt!r}"
            )
        media.require_text_only(row, own, self._read)
        _require_text(row, [*own, *endings])
        self._require_template_kwargs(row)
        if not whole and own[-1].get(PREFILL):
            _require_no_answer(row, keys.prompt, own[-1]["content"], truth.ground_truth)
        messages = columns.with_system(own, self._recipe.data.system)
        kept = {key: columns.text_of(row, key, setting) for key, setting in self._kept.items()}
        whole = [[*messages, ending] for ending in endings]
        return Content(messages, whole, columns.tools_of(row), truth, kept, own)

    def _truth(self, row: Row) -> Truth:
        keys, text, tests = self._keys, self._detector.needs_answer, self._detector.needs_tests
        truth = columns.truth_of(row, keys.answer, (keys.prompt,), needs_text=text, tests=tests)
        if tests:
            try:
                suites.read(truth.ground_truth, truth.extra_info)
            except BadTests as error:
                raise Unfit(f"with tests in a column {keys.answer!r} that {error}") from None
        return truth

    def _with_choices(
        self, row: Row, messages: Messages, options: choices.Choices, answer: Any
    ) -> tuple[Messages, str | None]:
        """The prompt with the options, and its name for the right option if a reward or the loss needs it."""
        prompt = "\n".join(message["content"] for message in messages)
        names, readings = options.names_in(prompt), options.readings(answer) if options.labels else {}
        if names is None and [*readings] == ["text"] and options.are_mentioned_in(prompt):
            return messages, None  # as in "Answer yes or no", which asks for the text
        if names is None:
            messages, names = chats.with_text(messages, "", f"\n\n{options.lines}"), list(ascii_uppercase)
        is_needed = self._detector.needs_answer or self._keys.replies == [self._keys.answer]
        if not is_needed:
            return messages, None
        said = answer_text(answer)
        if not options.labels:
            if said.isdigit() and not re.search(rf"\b{said}\b", options.lines):
                cause = (
                    f"its answer is {said}, and column {options.column!r} is one text that has no such option"
                )
                raise BadInput(row.place, cause, 'Write the options as ["first", "second"].')
            return messages, None
        fitting = [reading for reading in (*self._file_readings, "label", "text") if reading in readings]
        if not fitting:
            are_letters = set(re.split(r"[\s,]*", said)) - {""} <= set(options.labels)
            if are_letters or not (self._detector.needs_answer or said.isdigit()):
                return messages, None  # several right options, or a worked solution to learn
            cause = (
                f"its answer {said!r:.60} is none of the {len(options.texts)} options in {options.column!r}"
            )
            fix = "Give the option's letter, its text, or in every row its index. Or rename that column."
            raise BadInput(row.place, cause, fix)
        index = readings[fitting[0]]
        if fitting[0] == "text" and options.texts.count(options.texts[index]) > 1:
            raise Unfit("with an answer that is the text of two options")
        if fitting[0] == "label" and names == options.letters_in(prompt) and options.labels[index] in names:
            return messages, options.labels[index]  # a letter is the question's, whatever the column's order
        rivals = [reading for reading in self._file_readings if readings.get(reading, index) != index]
        if rivals and fitting[0] != "label":
            cause = f"{said!r:.60} may be an option's {fitting[0]} or its {rivals[0]}, as may every answer"
            raise BadInput(row.place, cause, "Give each answer as its option's letter.")
        return messages, names[index]

    @cached_property
    def _file_readings(self) -> list[choices.Reading]:
        """One row does not tell whether 2 is an option's text, the second option or the third."""

        def readings(row: Row) -> dict[choices.Reading, int]:
            answer = row.label(self._keys.answer or "")
            options = choices.of(row, answer, self._read)
            return options.readings(answer) if options and options.labels else {}

        rows = reader.read(self._source, columns.looked_for(self._recipe.data))
        return choices.common_readings(map(readings, rows))

    def _require_template_kwargs(self, row: Row) -> None:
        own = row.unpacked("chat_template_kwargs", row.get("chat_template_kwargs"), "{")
        for name, value in own.items() if isinstance(own, dict) else ():
            if value is not None and self._recipe.data.template_kwargs.get(name) != value:
                cause = (
                    f"column 'chat_template_kwargs' sets {name!r:.60} to {value!r:.60}, and the run does not"
                )
                fix = (
                    "A run has one value for all rows. Set it in data.template_kwargs, or remove the column."
                )
                raise BadInput(row.place, cause, fix)


def _require_text(row: Row, messages: Messages) -> None:
    try:
        for message in messages:
            message["content"].encode()
    except UnicodeEncodeError:
        raise BadInput(
            row.place, "it holds half of a surrogate pair, which is not text", "Mend it."
        ) from None


def _require_no_answer(row: Row, key: str, prefill: str, answer: Any) -> None:
    """An assistant's message that ends with the row's answer is a whole completion, and no prefill."""
    said = "" if answer is None else answer_text(answer)
    if said and re.search(
        rf"(?<!\w){re.escape(said)}(?:</answer>|[\s.!$*}})\]])*\Z", prefill[-len(said) - 40 :]
    ):
        cause = f"column {key!r} ends with the assistant's answer, which the model would be shown"
        raise BadInput(row.place, cause, "Remove that message, or leave only its first words as a prefill.")
