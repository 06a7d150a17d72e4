"""Validates and tokenizes every row of a split, and counts the rows that are dropped."""

from collections import Counter
from collections.abc import Collection, Container, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from rlctl.config.recipe import Recipe
from rlctl.engine.chat.renderer import Renderer
from rlctl.engine.data import columns, held_out, origins, progress_bar, supervised
from rlctl.engine.data.detection import ColumnDetector
from rlctl.engine.data.drops import HELD_OUT, HELD_OUT_TASK, DropRow, Drops
from rlctl.engine.data.encoder import AgentRowEncoder, RowEncoder
from rlctl.engine.data.prompts import Prompt, batched
from rlctl.engine.data.readers import reader
from rlctl.engine.data.row_parser import ParsedRow, RowParser
from rlctl.engine.data.sources import resolve
from rlctl.errors import BadInput
from rlctl.rewards.types import Origin, RewardInput

_BATCH_ROWS = 128


class Split:
    """The training or the evaluation rows. The counts and lengths are filled in as `prompts` is consumed."""

    is_seeded = False

    def __init__(self, name: str, entries: Sequence[str], recipe: Recipe, key: str = "") -> None:
        """`key` is the recipe key of the entries, if that is not `data.NAME`."""
        self.name = name
        self._key = key or f"data.{name}"
        self._recipe = recipe
        self._detector = ColumnDetector(name, recipe)
        self._column_names = columns.known_names(recipe.data)
        self._stored_columns = dict.fromkeys(recipe.eval.group_by if name == "eval" else [], "eval.group_by")
        has_teachers = name == "train" or recipe.algorithm.evaluates_with_teachers
        if has_teachers and any(teacher.key for teacher in recipe.teacher):
            self._stored_columns[recipe.data.teacher_key] = "data.teacher_key"
        sets = recipe.data.eval_sets if name == "eval" else {"": entries}
        self._set_by_entry = [set_name for set_name, members in sets.items() for _ in members]
        self._absent_columns: dict[str, set[str]] = {}
        """For each named evaluation set, the columns of `eval.group_by` that none of its files has."""
        self._items = origins.items_of(entries, self._set_by_entry)
        self._logged_sources: set[str] = set()
        self._train_keys: Sequence[columns.Keys] = ()
        self._usable_files: set[int] = set()
        self.column_names: dict[str, None] = {}
        """The columns that the rows have between them, in order, if a reward may read them."""
        self.sources = resolve.expand(self._key, entries)
        self.keys: list[columns.Keys] = []
        self.notes = self._detector.notes
        self.drops = Drops(key or name)
        self.kept_by_entry = [0] * len(entries)
        self.longest = self.longest_example = self.largest_id = 0
        self.held_out = held_out.HeldOut(has_environment=recipe.has_environment)
        """The evaluation split adds its prompts here. Any other split drops the rows that have them."""
        self.trained_files: Collection[str] = ()
        """The training files. Of an evaluation file among them, only the scored rows are held out."""

    @property
    def kept(self) -> int:
        return sum(self.kept_by_entry)

    @property
    def kept_by_set(self) -> dict[str, int]:
        """The number of rows in each named evaluation set."""
        counts = dict.fromkeys(filter(None, self._set_by_entry), 0)
        for name, kept in zip(self._set_by_entry, self.kept_by_entry, strict=True):
            if name:
                counts[name] += kept
        return counts

    def check_first_rows(self, train_keys: Sequence[columns.Keys] = ()) -> None:
        """Detect each file's columns. This is quick, so it comes before a model is downloaded."""
        self._train_keys = train_keys
        for source in self.sources:
            row = next(reader.read(source, self._column_names), None)
            if row is None:
                raise BadInput(source.name, "it has no rows", f"Give {self._key} a file with rows.")
            detector = self._detector.for_sources(self._items[source.entry].origin_of(row).sources)
            self.keys.append(detector.keys(row, train_keys))
            if name := self._set_by_entry[source.entry]:
                absent = self._absent_columns.get(name, self._recipe.eval.group_by)
                self._absent_columns[name] = {column for column in absent if not row.has(column)}
        for column in self._recipe.eval.group_by:
            lacking = [name for name, absent in self._absent_columns.items() if column in absent]
            if len(lacking) == len(self._absent_columns):  # the rows are refused, with the columns they have
                for absent in self._absent_columns.values():
                    absent.remove(column)
            elif lacking:
                self.notes.append(f"eval.group_by: there is no column {column!r} in {', '.join(lacking)}")

    def trial_rows(self) -> Iterator[origins.PlacedRow]:
        """Yield the usable rows, for a trial of the rewards."""
        for place, parsed in self._parsed_rows():
            sample = RewardInput("", parsed.truth, messages=parsed.messages, origin=parsed.origin)
            yield origins.PlacedRow(place, sample)

    def first_row(self) -> dict[str, Any]:
        """Return the same row as an agent is given it. With no agent or no such row, the result is empty."""
        _, parsed = next(self._parsed_rows(), ("", None))
        return parsed.fields if parsed and parsed.fields else {}

    def _parsed_rows(self) -> Iterator[tuple[str, ParsedRow]]:
        for parse in self._parsers():
            for row in reader.read(parse.source, self._column_names):
                with suppress(DropRow):
                    yield row.place, parse(row)

    def prompts(self, renderer: Renderer, schemas: list[Any], limit: int | None) -> Iterator[Prompt]:
        """Yield every prompt, or a sample of `limit`. A row that lists no tools is shown `schemas`."""
        kind = AgentRowEncoder if self._recipe.has_agent else RowEncoder
        encoder = kind(self._recipe, renderer, schemas, None if self.name == "eval" else self.held_out)
        sampled = self._sample(encoder, limit) if limit else None
        for _, parsed, prompt in self._usable_rows(encoder, sampled):
            if self.name == "eval":
                self.held_out.add(parsed.row_messages, parsed.truth, parsed.fields)
            self._count(prompt)
            yield replace(
                prompt, eval_set=self._set_by_entry[prompt.entry], origin=self._bounded(prompt.origin)
            )
        if self.sources and not self.kept:
            raise self._all_dropped()
        for index, source in enumerate(self.sources):
            if self.name == "eval" and index not in self._usable_files:
                cause = f"every row of {source.name} was dropped, so it would never be evaluated"
                raise BadInput(self._key, cause, "Check it alone to see why, or leave it out.")

    def _bounded(self, origin: Origin) -> Origin:
        """Limit the number of sources that have a metric of their own."""
        if len(self._logged_sources) < origins.MAX_LOGGED_SOURCES and origin.logged_as:
            self._logged_sources.add(origin.logged_as)
        if not origin.logged_as or origin.logged_as in self._logged_sources:
            return origin
        rest = f"the reward of those after the first {origins.MAX_LOGGED_SOURCES}"
        note = f"{self._key}: it has many sources, so {rest} is logged as {origins.OTHER_SOURCES!r}"
        if self._recipe.reward and note not in self.notes:
            self.notes.append(note)
        return origin._replace(logged_as=origins.OTHER_SOURCES)

    def _sample(self, encoder: RowEncoder, limit: int) -> set[int]:
        """Choose `limit` rows of each set: some of each file, or with too many files, of each entry."""
        entries = max(Counter(self._set_by_entry).values(), default=0)
        if limit < entries:
            cause = f"{limit} is too few for the {entries} items of data.eval"
            raise BadInput("eval.max_prompts", cause, "Raise it, so that each item is evaluated.")
        files = Counter(self._set_by_entry[source.entry] for source in self.sources)
        parts_by_set: dict[str, dict[int, list[int]]] = {name: {} for name in files}
        for index, parsed, prompt in self._usable_rows(encoder, None):
            name = self._set_by_entry[prompt.entry]
            parts_by_set[name].setdefault(index if files[name] <= limit else prompt.entry, []).append(
                prompt.row
            )
            if self.sources[index].name not in self.trained_files:
                self.held_out.add(parsed.row_messages, parsed.truth, parsed.fields)
        chosen: set[int] = set()
        for parts in parts_by_set.values():
            chosen |= held_out.sample(list(parts.values()), min(limit, sum(map(len, parts.values()))))
        return chosen

    def _usable_rows(
        self, encoder: RowEncoder, sampled: Container[int] | None
    ) -> Iterator[tuple[int, ParsedRow, Prompt]]:
        """Yield the rows that are not dropped, with their file's index. `sampled` limits the row numbers."""
        count = 0
        with progress_bar.reading(self._key, self.sources) as advance:
            for index, parse in enumerate(self._parsers()):
                numbered = enumerate(reader.read(parse.source, self._column_names), count + 1)
                for batch in batched(numbered, _BATCH_ROWS):
                    count += len(batch)
                    wanted = [(number, row) for number, row in batch if sampled is None or number in sampled]
                    results = encoder.encode_prompts([row for _, row in wanted], parse)
                    for (number, row), result in zip(wanted, results, strict=True):
                        try:
                            if isinstance(result, DropRow):
                                raise result
                            parsed, tokens = result
                            prompt = encoder.finish(parsed, tokens, row.place, number, parse.source.entry)
                        except DropRow as reason:
                            self.drops.add(str(reason), row.place)
                        else:
                            self._usable_files.add(index)
                            yield index, parsed, prompt
                    advance(index, count)

    def _parsers(self) -> Iterator[RowParser]:
        for source, keys in zip(self.sources, self.keys, strict=True):
            absent = self._absent_columns.get(self._set_by_entry[source.entry], ())
            stored = {
                column: key
                for column, key in self._stored_columns.items()
                if column not in absent or key != "eval.group_by"
            }
            item = self._items[source.entry]
            yield RowParser(source, keys, self._recipe, self._detector, stored, item, self._train_keys)

    def _count(self, prompt: Prompt) -> None:
        self.kept_by_entry[prompt.entry] += 1
        origins.add_column_names(self.column_names, prompt.origin.fields)
        if self.name == "eval" or not self._recipe.algorithm.is_supervised:  # the model may sample from it
            self.longest = max(self.longest, len(prompt.tokens))
        self.largest_id = max(self.largest_id, max(prompt.tokens, default=0))
        for sequence in supervised.flatten(prompt.episodes):
            self.longest_example = max(self.longest_example, len(sequence))
            self.largest_id = max(self.largest_id, max(sequence))

    def _all_dropped(self) -> BadInput:
        drops = self.drops.summary
        reasons = "; ".join(f"{drop.count} {drop.reason}" for drop in drops)
        fix = "Raise that limit, or change the rows or data.chat_template."
        if any(drop.reason in (HELD_OUT, HELD_OUT_TASK) for drop in drops):
            fix = (
                "Evaluation rows are never trained on. Give data.eval other rows, or name one file in both "
                "and set eval.max_prompts to the number of its rows to hold out."
            )
        return BadInput(
            self._key, f"all {sum(drop.count for drop in drops)} rows were dropped: {reasons}", fix
        )
