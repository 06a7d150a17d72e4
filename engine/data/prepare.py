"""Checking every row and turning it into a prompt, with an account of those that are dropped."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from rlctl.engine.data import columns, readers
from rlctl.engine.data.prompts import Prompt
from rlctl.engine.rewards.graders import needs_answer
from rlctl.errors import BadInput, describe
from rlctl.plan import Dropped
from rlctl.recipe import Data, Recipe

_PLACES_SHOWN = 5
_REASONS_SHOWN = 10


class Renderer:
    """From messages to token ids."""

    def __init__(self, tokenizer: Any, settings: Data) -> None:
        self._tokenizer, self._settings = tokenizer, settings
        if settings.chat_template not in (None, "none"):
            try:
                tokenizer.chat_template = Path(settings.chat_template or "").read_text(encoding="utf-8-sig")
            except (OSError, UnicodeDecodeError) as error:
                raise BadInput(
                    "data.chat_template", describe(error), 'Give a Jinja file, or "none".'
                ) from None
        self._templated = bool(tokenizer.chat_template) and settings.chat_template != "none"

    def notes(self) -> list[str]:
        notes = []
        if not self._templated and self._settings.chat_template != "none":
            notes.append("the model has no chat template, so a prompt is its messages joined by line breaks")
        template = str(self._tokenizer.chat_template) if self._templated else ""
        if unread := [name for name in self._settings.template_kwargs if name not in template]:
            notes.append(f"data.template_kwargs: no effect, since no chat template reads {', '.join(unread)}")
        return notes

    def __call__(self, messages: columns.Messages, tools: list[Any] | None) -> list[int]:
        if self._settings.system is not None and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": self._settings.system}, *messages]
        if self._templated:
            options = {"tools": tools, "add_generation_prompt": True, **self._settings.template_kwargs}
            text = self._tokenizer.apply_chat_template(messages, tokenize=False, **options)
        else:
            text = "\n".join(message["content"] for message in messages)
        # A template writes its own BOS; the tokenizer would add a second.
        tokens: list[int] = self._tokenizer.encode(
            text, add_special_tokens=not self._templated, verbose=False
        )
        if not tokens:
            raise ValueError("it gave no tokens")
        return tokens


class Split:
    """The training rows or the held-out ones. The figures are filled in as `prompts` is read."""

    def __init__(self, name: str, sources: Sequence[str], recipe: Recipe) -> None:
        self.name, self.sources = name, readers.expand(f"data.{name}", sources)
        self._settings, self._needs_answer = recipe.data, any(map(needs_answer, recipe.reward))
        self.keys: list[tuple[str, str | None]] = []
        self.notes: list[str] = []
        self.kept = self.longest = self.largest_id = 0
        self._dropped: dict[str, list[str]] = {}

    def check_first_rows(self) -> None:
        """Detect each file's columns. This is quick, so it comes before anything is downloaded."""
        for source in self.sources:
            row = next(readers.read(source), None)
            if row is None:
                raise BadInput(source, "it has no rows", f"Give data.{self.name} a file with rows.")
            prompts = self._detect(row, "prompt_key", columns.PROMPT_KEYS, required=True)
            answers = self._detect(row, "answer_key", columns.ANSWER_KEYS, required=self._needs_answer)
            self.keys.append((prompts[0], answers[0] if answers else None))

    def _detect(self, row: readers.Row, setting: str, usual: tuple[str, ...], *, required: bool) -> list[str]:
        found = columns.detect(
            row, f"data.{setting}", getattr(self._settings, setting), usual, required=required
        )
        if len(found) > 1:
            self.notes.append(f"data.{setting}: using {found[0]!r}, though {found[1]!r} could also be meant")
        return found

    def prompts(self, render: Renderer) -> Iterator[Prompt]:
        limit, number = self._settings.max_prompt_tokens, 0
        for source, (prompt_key, answer_key) in zip(self.sources, self.keys, strict=True):
            for row in readers.read(source):
                number += 1
                messages, tools = columns.messages_of(row, prompt_key), columns.tools_of(row)
                truth = columns.truth_of(row, answer_key, (prompt_key,), needs_text=self._needs_answer)
                try:
                    tokens = render(messages, tools)
                except Exception as error:  # a template can raise anything
                    self._drop(f"rejected by the chat template ({describe(error)[:200]})", row)
                    continue
                if len(tokens) > limit:
                    self._drop(f"longer than data.max_prompt_tokens ({limit})", row)
                    continue
                self.kept += 1
                self.longest, self.largest_id = max(self.longest, len(tokens)), max(self.largest_id, *tokens)
                yield Prompt(number, tokens, truth)
        if number and not self.kept:
            reasons = "; ".join(f"{entry.count} {entry.reason}" for entry in self.dropped)
            raise BadInput(
                f"data.{self.name}",
                f"all {number} rows were dropped: {reasons}",
                "Raise data.max_prompt_tokens, or change the rows or data.chat_template.",
            )

    def _drop(self, reason: str, row: readers.Row) -> None:
        if reason not in self._dropped and len(self._dropped) >= _REASONS_SHOWN:
            reason = "left out for other reasons"
        self._dropped.setdefault(reason, []).append(row.place)

    @property
    def dropped(self) -> list[Dropped]:
        return [
            Dropped(self.name, reason, len(places), places[:_PLACES_SHOWN])
            for reason, places in self._dropped.items()
        ]
