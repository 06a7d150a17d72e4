"""Checking every row and turning it into a prompt, with an account of those that are dropped."""

from collections.abc import Collection, Container, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

from rlctl.config.recipe import Recipe
from rlctl.engine.chat import transcripts
from rlctl.engine.chat.renderer import Renderer
from rlctl.engine.data import columns, examples, held_out, progress_bar, turns
from rlctl.engine.data.contents import Content, ContentReader
from rlctl.engine.data.detection import Detector
from rlctl.engine.data.drops import HELD_OUT, Drops, Unfit, templating
from rlctl.engine.data.prompts import Episode, Prompt
from rlctl.engine.data.readers import reader
from rlctl.engine.data.readers.rows import Row
from rlctl.engine.data.sources import resolve
from rlctl.errors import BadInput
from rlctl.rewards.types import RewardInput

_BATCH = 128
_LONGEST_TOKEN = 256  # in characters. A text of over `_LONG_TEXT` that could never fit is not tokenised
_LONG_TEXT = 2**20


class Split:
    """The training rows or the held-out ones. The figures are filled in as `prompts` is read."""

    def __init__(self, name: str, entries: Sequence[str], recipe: Recipe, key: str = "") -> None:
        """`key` names the entries, if not the usual one."""
        self.name, self._key, self.drops = name, key or f"data.{name}", Drops(key or name)
        self._entries = entries
        self.sources = resolve.expand(self._key, entries)
        self._recipe, self._settings, self._detector = recipe, recipe.data, Detector(name, recipe)
        self._columns = dict.fromkeys(recipe.eval.group_by if name == "eval" else [], "eval.group_by")
        if any(one.key for one in recipe.teacher) and (
            name == "train" or recipe.algorithm.evaluates_with_teachers
        ):
            self._columns[recipe.data.teacher_key] = "data.teacher_key"
        self._limit = "max_example_tokens" if recipe.algorithm.is_supervised else "max_prompt_tokens"
        self._names = columns.looked_for(recipe.data)
        self.keys: list[columns.Keys] = []
        self._usable_files: set[int] = set()
        self.kept_by_entry = [0] * len(entries)
        self.longest = self.longest_example = self.largest_id = 0
        self.held_out = held_out.HeldOut(has_environment=recipe.has_environment)
        """The evaluation split adds its prompts. Another split leaves out the rows that have those."""
        self.trained_files: Collection[str] = ()
        """Of an evaluation file that is also one of these, only the scored rows are held out."""

    @property
    def kept(self) -> int:
        return sum(self.kept_by_entry)

    @property
    def notes(self) -> list[str]:
        return self._detector.notes

    def check_first_rows(self, learnt: Sequence[columns.Keys] = ()) -> None:
        """Detect each file's columns. This is quick, so it comes before a model is downloaded."""
        for source in self.sources:
            row = next(reader.read(source, self._names), None)
            if row is None:
                raise BadInput(source.name, "it has no rows", f"Give {self._key} a file with rows.")
            self.keys.append(self._detector.keys(row, learnt))

    def first_case(self) -> RewardInput | None:
        """The first row that can be used, for trying the rewards. It has no response yet."""
        for index, source in enumerate(self.sources):
            read = self._reader(index)
            for row in reader.read(source, self._names):
                with suppress(Unfit):
                    content = read(row)
                    return RewardInput("", content.truth, messages=content.messages)
        return None

    def prompts(self, render: Renderer, schemas: list[Any], most: int | None) -> Iterator[Prompt]:
        """A row that lists no tools of its own is shown `schemas`. With `most`, a sample of that many."""
        chosen = self._choose(render, schemas, most) if most else None
        for _, content, prompt in self._usable(render, schemas, chosen):
            if self.name == "eval":
                self.held_out.add(content.own, content.truth)
            self._count(prompt)
            yield prompt
        if self.sources and not self.kept:
            raise self._all_dropped()
        for index, source in enumerate(self.sources):
            if self.name == "eval" and index not in self._usable_files:
                cause = f"every row of {source.name} was dropped, so it would never be evaluated"
                raise BadInput(self._key, cause, "Check it alone to see why, or leave it out.")

    def _choose(self, render: Renderer, schemas: list[Any], most: int) -> set[int]:
        """The numbers of the evaluation rows to score. Every file has some, or with too many, every entry."""
        if most < len(self._entries):
            cause = f"{most} is too few for the {len(self._entries)} items of data.eval"
            raise BadInput("eval.max_prompts", cause, "Raise it, so that each item is evaluated.")
        parts: dict[int, list[int]] = {}
        for index, content, prompt in self._usable(render, schemas, None):
            parts.setdefault(index if len(self.sources) <= most else prompt.entry, []).append(prompt.row)
            if self.sources[index].name not in self.trained_files:
                self.held_out.add(content.own, content.truth)
        return held_out.sample(list(parts.values()), min(most, sum(map(len, parts.values()))))

    def _usable(
        self, render: Renderer, schemas: list[Any], chosen: Container[int] | None
    ) -> Iterator[tuple[int, Content, Prompt]]:
        """The rows, or those with the `chosen` numbers, that are not dropped, each after its file's index."""
        count, fitter = 0, transcripts.Fitter(render)
        with progress_bar.reading(self._key, self.sources) as advance:
            for index, source in enumerate(self.sources):
                read = self._reader(index)
                numbered = enumerate(reader.read(source, self._names), count + 1)
                while batch := dict(islice(numbered, _BATCH)):
                    count += len(batch)
                    wanted = {
                        number: row for number, row in batch.items() if chosen is None or number in chosen
                    }
                    encoded = self._encode(list(wanted.values()), read, render, fitter, schemas)
                    for (number, row), found in zip(wanted.items(), encoded, strict=True):
                        try:
                            if isinstance(found, Unfit):
                                raise found
                            prompt = self._finish(row, number, source.entry, *found, render, fitter)
                        except Unfit as reason:
                            self.drops.add(str(reason), row.place)
                        else:
                            self._usable_files.add(index)
                            yield index, found[0], prompt
                    advance(index, count)

    def _count(self, prompt: Prompt) -> None:
        self.kept_by_entry[prompt.entry] += 1
        if self.name == "eval" or not self._recipe.algorithm.is_supervised:  # it may be sampled from
            self.longest = max(self.longest, len(prompt.tokens))
        sequences = _sequences(prompt.episodes)
        self.longest_example = max([self.longest_example, *map(len, sequences)])
        self.largest_id = max(self.largest_id, *map(max, (prompt.tokens, *sequences)))

    def _all_dropped(self) -> BadInput:
        account = self.drops.account
        reasons = "; ".join(f"{entry.count} {entry.reason}" for entry in account)
        fix = "Raise that limit, or change the rows or data.chat_template."
        if any(entry.reason == HELD_OUT for entry in account):
            fix = (
                "Evaluation rows are never trained on. Give data.eval other rows, or name one file in both "
                "and set eval.max_prompts to the number of its rows to hold out."
            )
        total = sum(entry.count for entry in account)
        return BadInput(self._key, f"all {total} rows were dropped: {reasons}", fix)

    def _reader(self, index: int) -> ContentReader:
        return ContentReader(
            self.sources[index], self.keys[index], self._recipe, self._detector, self._columns
        )

    def _encode(
        self,
        rows: list[Row],
        read: ContentReader,
        render: Renderer,
        fitter: transcripts.Fitter,
        schemas: list[Any],
    ) -> list[tuple[Content, list[int]] | Unfit]:
        """Each row's content and the tokens of its prompt."""
        described = self._recipe.episode.describe_tools or not self._recipe.tool
        longest = max(_LONG_TEXT, _LONGEST_TOKEN * getattr(self._settings, self._limit))
        found: list[Content | Unfit] = []
        texts = []
        for row in rows:
            try:
                content = read(row)
                content = content._replace(tools=(content.tools or schemas or None) if described else None)
                with templating(row.place):
                    fitter.require_printed(content.messages, content.tools, is_prompt=True)
                    text = render.prompt_text(fitter.spelt(content.messages), content.tools)
                if len(text) > longest:
                    raise self._too_long(self._limit)
            except Unfit as reason:
                found.append(reason)
            else:
                found.append(content)
                texts.append(text)
        try:
            with templating():
                tokens = iter(render.encode_all(texts))
        except Unfit as reason:  # find the rows at fault
            apart = (self._encode([row], read, render, fitter, schemas)[0] for row in rows)
            return [*apart] if len(rows) > 1 else [reason]
        return [one if isinstance(one, Unfit) else (one, next(tokens)) for one in found]

    def _finish(
        self,
        row: Row,
        number: int,
        entry: int,
        content: Content,
        tokens: list[int],
        render: Renderer,
        fitter: transcripts.Fitter,
    ) -> Prompt:
        messages, whole, tools, truth, kept, own = content
        every_turn = self._recipe.algorithm.type == "sft"
        if self.name != "eval" and self.held_out.includes(own, truth, every_turn=every_turn):
            raise Unfit(HELD_OUT)
        if len(tokens) > getattr(self._settings, self._limit):
            raise self._too_long(self._limit)
        episodes: list[Episode] = []
        with templating(row.place):
            if not tokens:
                raise ValueError("it gave no tokens")
            for said in whole:
                for count, message in enumerate(said, 1):
                    if turns.is_trained(message) and (every_turn or count == len(said)):
                        fitter.require_printed(said[: count - 1], tools, is_prompt=True)
                        fitter.require_printed(said[:count], tools, is_prompt=False)
                episodes += examples.episodes(render, fitter.spelt(said), tools, every_turn)
        if whole and not episodes:
            raise Unfit("with every turn marked to be skipped")
        sequences = _sequences(episodes)
        if max(map(len, sequences), default=0) > self._settings.max_example_tokens:
            raise self._too_long("max_example_tokens")
        if len(whole) == 2 and sequences[0] == sequences[1]:
            raise Unfit("with the same reply chosen and rejected")
        return Prompt(number, tokens, truth, fitter.spelt(messages), tools, kept, episodes, entry)

    def _too_long(self, limit: str) -> Unfit:
        return Unfit(f"longer than data.{limit} ({getattr(self._settings, limit)})")


def _sequences(episodes: list[Episode]) -> list[list[int]]:
    return [[token for segment in episode for token in segment.tokens] for episode in episodes]
