"""Tokenizes rows through the chat template, and drops the rows that a run cannot use."""

from typing import Any

from rlctl.config.recipe import Recipe
from rlctl.engine.chat.adapter import MessageAdapter
from rlctl.engine.chat.renderer import Renderer
from rlctl.engine.chat.transcripts import prompt_text
from rlctl.engine.data import supervised, turns
from rlctl.engine.data.drops import HELD_OUT, HELD_OUT_TASK, DropRow, template_errors
from rlctl.engine.data.held_out import HeldOut
from rlctl.engine.data.prompts import Episode, Prompt
from rlctl.engine.data.readers.rows import Row
from rlctl.engine.data.row_parser import ParsedRow, RowParser

# A text of over `_LONG_TEXT_CHARS` that could never fit the token limit is dropped without being tokenized.
_LONG_TEXT_CHARS = 2**20
_MAX_TOKEN_CHARS = 256


class RowEncoder:
    def __init__(
        self, recipe: Recipe, renderer: Renderer, schemas: list[Any], held_out: HeldOut | None
    ) -> None:
        self._settings = recipe.data
        self._renderer = renderer
        self._adapter = MessageAdapter(renderer)
        self._schemas = schemas
        self._held_out = held_out
        self._shows_tools = recipe.episode.describe_tools or not recipe.tool
        self._every_turn = recipe.algorithm.type == "sft"
        self._limit_key = "max_example_tokens" if recipe.algorithm.is_supervised else "max_prompt_tokens"
        self._limit: int = getattr(recipe.data, self._limit_key)

    def encode_prompts(
        self, rows: list[Row], parse: RowParser
    ) -> list[tuple[ParsedRow, list[int]] | DropRow]:
        """Parse the rows and tokenize their prompts in one batch. A dropped row gives its reason instead."""
        results: list[ParsedRow | DropRow] = []
        texts = []
        for row in rows:
            try:
                parsed = parse(row)
                tools = (parsed.tools or self._schemas or None) if self._shows_tools else None
                with template_errors(row.place):
                    self._adapter.require_rendered(parsed.messages, tools, is_prompt=True)
                    text = prompt_text(self._renderer, self._adapter.adapt(parsed.messages), tools)
                if len(text) > max(_LONG_TEXT_CHARS, _MAX_TOKEN_CHARS * self._limit):
                    raise self._too_long()
            except DropRow as reason:
                results.append(reason)
            else:
                results.append(parsed._replace(tools=tools))
                texts.append(text)
        try:
            with template_errors():
                tokens = iter(self._renderer.encode_all(texts))
        except DropRow as reason:  # find the rows at fault
            return [self.encode_prompts([row], parse)[0] for row in rows] if len(rows) > 1 else [reason]
        return [result if isinstance(result, DropRow) else (result, next(tokens)) for result in results]

    def finish(self, parsed: ParsedRow, tokens: list[int], place: str, number: int, entry: int) -> Prompt:
        """Tokenize the row's completions and build its `Prompt`, or raise `DropRow`."""
        held_out = self._held_out
        if held_out and held_out.includes(parsed.row_messages, parsed.truth, every_turn=self._every_turn):
            raise DropRow(HELD_OUT)
        if len(tokens) > self._limit:
            raise self._too_long()
        with template_errors(place):
            if not tokens:
                raise ValueError("it gave no tokens")
            episodes = self._episodes(parsed)
        if parsed.completions and not episodes:
            raise DropRow("with every turn marked to be skipped")
        sequences = supervised.flatten(episodes)
        if any(len(sequence) > self._settings.max_example_tokens for sequence in sequences):
            raise DropRow(f"longer than data.max_example_tokens ({self._settings.max_example_tokens})")
        if len(parsed.completions) == 2 and sequences[0] == sequences[1]:
            raise DropRow("with the same completion chosen and rejected")
        messages = self._adapter.adapt(parsed.messages)
        truth, tools, columns = parsed.truth, parsed.tools, parsed.columns
        return Prompt(number, tokens, truth, messages, tools, columns, episodes, entry, origin=parsed.origin)

    def _episodes(self, parsed: ParsedRow) -> list[Episode]:
        adapter, tools = self._adapter, parsed.tools
        episodes = []
        for completion in parsed.completions:
            messages = [*parsed.messages, completion]
            for count, message in enumerate(messages, 1):
                if turns.is_trained(message) and (self._every_turn or count == len(messages)):
                    adapter.require_rendered(messages[: count - 1], tools, is_prompt=True)
                    adapter.require_rendered(messages[:count], tools, is_prompt=False)
            episodes += supervised.to_episodes(
                self._renderer, adapter.adapt(messages), tools, self._every_turn
            )
        return episodes

    def _too_long(self) -> DropRow:
        return DropRow(f"longer than data.{self._limit_key} ({self._limit})")


class AgentRowEncoder(RowEncoder):
    """Renders nothing, since an agent builds its own prompts."""

    def encode_prompts(
        self, rows: list[Row], parse: RowParser
    ) -> list[tuple[ParsedRow, list[int]] | DropRow]:
        results: list[tuple[ParsedRow, list[int]] | DropRow] = []
        for row in rows:
            try:
                results.append((parse(row), []))
            except DropRow as reason:
                results.append(reason)
        return results

    def finish(self, parsed: ParsedRow, tokens: list[int], place: str, number: int, entry: int) -> Prompt:
        messages, truth, fields = parsed.messages, parsed.truth, parsed.fields or {}
        if self._held_out and self._held_out.includes_task(messages, truth, fields):
            raise DropRow(HELD_OUT_TASK)
        return Prompt(
            number,
            tokens,
            truth,
            messages,
            columns=parsed.columns,
            entry=entry,
            fields=fields,
            origin=parsed.origin,
        )
