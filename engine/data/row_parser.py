"""Parses a row into its full prompt, its completions, its tools, and the ground truth for rewards."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from rlctl.config.recipe import Recipe
from rlctl.engine.chat.messages import PREFILL
from rlctl.engine.common.trajectory import Messages
from rlctl.engine.data import agent_rows, chats, columns, conversations, media, origins, templated
from rlctl.engine.data.choice_rows import ChoiceRows, Question
from rlctl.engine.data.detection import ColumnDetector
from rlctl.engine.data.drops import DropRow
from rlctl.engine.data.readers.rows import DataSource, Row
from rlctl.engine.data.sources import gym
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
    item: origins.Item
    train_keys: Sequence[columns.Keys]
    _noted_columns: set[str] = field(default_factory=set)
    _by_detector: dict[ColumnDetector, "RowParser"] = field(default_factory=dict)

    def __call__(self, row: Row) -> ParsedRow:
        origin = self.item.origin_of(row)
        parser = self._for_sources(row, origin.sources)
        parsed = parser._for_agent(row) if self.recipe.has_agent else parser._parse(row)
        if any(reward.runs_user_code for reward in self.recipe.reward):
            origin = origin._replace(fields=row.fields)
        # Without a Python reward too, since a fork may add a function that reads the prompt.
        template = self.recipe.data.prompt_template
        is_text = bool(parsed.messages) and not templated.holds_messages(row, parser.keys.prompt, template)
        return parsed._replace(origin=origin._replace(is_text=is_text))

    def _for_sources(self, row: Row, sources: Sequence[str]) -> "RowParser":
        """Rows with other rewards may have their ground truth in another column, even in the same file."""
        if not any(reward.sources for reward in self.recipe.reward):
            return self
        detector = self.detector.for_sources(sources)
        if detector not in self._by_detector:
            keys = detector.keys(row, self.train_keys)
            self._by_detector[detector] = replace(self, detector=detector, keys=keys)
        return self._by_detector[detector]

    def _parse(self, row: Row) -> ParsedRow:
        keys = self.keys
        prompted = self.detector.with_prompt(row)
        templated.note_empty_columns(row, self.recipe.data.prompt_template or "", self.source)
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
        question, truth = self._with_options(row, prompt, self._truth(row))
        prompt = question.messages
        if question.name and keys.completions == [keys.answer]:
            completions = [completions[0] | {"content": question.name}]
        if extends_prompt:
            for column in chats.omitted_columns(row, prompt, keys.used):
                note = f"the column {column!r} is not shown to the model: the prompt is {keys.prompt!r}"
                self.source.add_note(note)
        media.require_text_only(row, prompt, keys.used)
        _require_valid_unicode(row, [*prompt, *completions])
        self._require_same_template_kwargs(row)
        if not completions and prompt[-1].get(PREFILL):
            _require_no_answer(row, keys.prompt, prompt[-1]["content"], truth.ground_truth)
        messages = columns.with_system(prompt, self.recipe.data.system)
        return ParsedRow(messages, prompt, completions, columns.tools_of(row), truth, self._stored(row))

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
        _, truth = self._with_options(row, prompt, self._truth(row))
        return ParsedRow(prompt, prompt, [], None, truth, self._stored(row), fields)

    def _stored(self, row: Row) -> dict[str, str]:
        return {key: columns.text_of(row, key, setting) for key, setting in self.stored_columns.items()}

    def _truth(self, row: Row) -> Truth:
        keys, tests = self.keys, self.detector.needs_tests
        truth = columns.truth_of(
            row, keys.answer, (keys.prompt,), needs_text=self.detector.needs_answer, tests=tests
        )
        if self.detector.needs_gym_problem:
            gym.require_problem(row.place, truth)
        if tests:
            try:
                suites.read(truth.ground_truth, truth.extra_info)
            except BadTests as error:
                raise DropRow(f"with tests in a column {keys.answer!r} that {error}") from None
        return truth

    @cached_property
    def _choice_rows(self) -> ChoiceRows:
        return ChoiceRows(self.source, self.keys, self.recipe, self.detector.rewards)

    def _with_options(self, row: Row, prompt: Messages, truth: Truth) -> tuple[Question, Truth]:
        """Add a multiple-choice row's options to its prompt, and name its answer as the prompt does."""
        is_compared = self.detector.needs_answer
        if is_compared and self.detector.needs_options:
            question, truth = self._choice_rows.for_choice_reward(row, prompt, truth)
        elif self.recipe.makes_own_tasks:
            question = Question(prompt)
        else:
            question = self._choice_rows.question(row, prompt, truth.ground_truth, is_compared=is_compared)
        if self.recipe.makes_own_tasks:  # an environment or an agent gets the row as it is
            return Question(prompt), truth
        if question.name and is_compared:
            truth = truth._replace(ground_truth=question.name)
        return question, truth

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
