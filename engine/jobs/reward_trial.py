"""Checks that the rewards' `sources` fit the rows, and tries each reward on the first row that it covers."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from difflib import get_close_matches
from itertools import chain, islice
from pathlib import PurePosixPath

from rlctl.config.recipe import Recipe
from rlctl.engine.data.origins import PlacedRow, add_column_names
from rlctl.engine.rewards.pool import RewardPool
from rlctl.engine.rewards.trainer_state import trainer_state
from rlctl.engine.rewards.trl_form import with_response_in_trl_form
from rlctl.engine.rollout.agents.canned import CANNED_TEXT
from rlctl.errors import BadInput
from rlctl.rewards.sources import covers, is_named
from rlctl.rewards.types import RewardInput, Score

_NAMES_SHOWN = 10


def rewarded_splits(recipe: Recipe) -> list[str]:
    """Return the data splits whose rows the rewards score."""
    algorithm = recipe.algorithm
    if not recipe.evaluates:
        return ["train"]
    only_eval = algorithm.is_supervised or algorithm.makes_own_prompts or not algorithm.trains
    return ["eval"] if only_eval else ["train", "eval"]


def with_own_answer(sample: RewardInput) -> RewardInput:
    response = CANNED_TEXT if sample.truth.ground_truth is None else sample.reference
    return sample._replace(response=response, tokens=1)


async def try_rewards(
    recipe: Recipe, pool: RewardPool, first: PlacedRow, others: Iterator[PlacedRow]
) -> tuple[Score, list[str]]:
    """Return the first row's score, with the parts of the rewards that were tried on others, and notes.

    The other rows are read only for `sources`, or for a function that may name a column of theirs.
    """
    reads_all = pool.scores_groups or any(reward.sources for reward in recipe.reward)
    by_sources: dict[tuple[str, ...], PlacedRow] = {}
    column_names: dict[str, None] = {}
    covered: set[int] = set()
    tried = []
    for row in chain([first], others if reads_all else ()):
        origin = row.sample.origin
        add_column_names(column_names, origin.fields)
        if tuple(origin.sources) not in by_sources:
            by_sources[tuple(origin.sources)] = row
            rewards = {index for index, reward in enumerate(recipe.reward) if covers(reward, origin.sources)}
            if row is first or rewards - covered:
                tried.append(row)
            covered |= rewards
    notes = _check_sources(recipe, list(by_sources.values()))
    is_extended = first.sample.origin.is_text and not first.sample.has_text_prompt
    if pool.scores_groups and is_extended and not recipe.plays_episodes:
        notes.append("a system message or a history joins each text prompt, so `completions` holds messages")
    group_size = (recipe.eval if rewarded_splits(recipe) == ["eval"] else recipe.rollout).samples_per_prompt
    scores = []
    for row in by_sources.values():
        _require_an_answer(recipe, row)
    for row in tried:
        sample = with_own_answer(row.sample)
        if pool.scores_groups:
            sample = _in_trl_form(recipe, sample, list(column_names))
        scores.append(await pool.try_on(sample, group_size, "the first row" if row is first else row.place))
    parts = {name: value for score in reversed(scores) for name, value in score.parts.items()}
    return replace(scores[0], parts=parts), notes


def _require_an_answer(recipe: Recipe, row: PlacedRow) -> None:
    """A fork may add a reward that the stored rows were not checked for."""
    for name, reward in zip(recipe.reward_names, recipe.reward, strict=True):
        is_needed = reward.needs_answer and covers(reward, row.sample.origin.sources)
        if is_needed and row.sample.truth.ground_truth is None:
            fix = "Limit that reward with its `sources`, or submit a new run with data.answer_key."
            raise BadInput(row.place, f"it has no answer for the reward {name!r} to check", fix)


def _in_trl_form(recipe: Recipe, sample: RewardInput, column_names: list[str]) -> RewardInput:
    if not sample.origin.fields and not recipe.has_seeded_tasks:
        cause = "a function in TRL's signature gets each row's columns, which the parent run did not store"
        raise BadInput("reward", cause, 'Submit a new run, with model.path = "run:RUN".')
    if recipe.plays_episodes:
        sample = sample._replace(origin=sample.origin._replace(is_text=False))
    # The tokenizer has not been loaded yet, so one token stands for the completion.
    return with_response_in_trl_form(sample, sample.response, [0], column_names, trainer_state(recipe))


def _check_sources(recipe: Recipe, rows: Sequence[PlacedRow]) -> list[str]:
    """Refuse a source that matches no row, and a row that no reward covers. `rows` has a row of each source.

    Where only evaluation rows are scored, the recipe may be a training recipe's, with that run's sources. An
    unmatched source is then a note.
    """
    notes = []
    for index, reward in enumerate(recipe.reward):
        for name in reward.sources:
            if not any(is_named(name, row.sample.origin.sources) for row in rows):
                place, cause = f"reward.{index}.sources", f"no usable row is from {name!r:.200}"
                if rewarded_splits(recipe) != ["eval"]:
                    raise BadInput(place, cause, _suggestion(name, rows))
                notes.append(f"{place}: {cause}")
    for row in rows:
        if recipe.reward and not any(covers(reward, row.sample.origin.sources) for reward in recipe.reward):
            fix = "Add a reward that has no sources."
            if names := _short_names([row]):
                fix = f"Add {names[0]!r:.200} to a reward's sources, or add a reward that has no sources."
            raise BadInput(row.place, "no reward covers this row", fix)
    return notes


def _suggestion(name: str, rows: Sequence[PlacedRow]) -> str:
    names = _short_names(rows)
    if close := get_close_matches(name[:200], names, n=1):
        return f"Did you mean {close[0]!r:.200}?"
    shown = ", ".join(f"{known!r:.200}" for known in islice(names, _NAMES_SHOWN))
    return f"Name a data_source, an item of the data or an evaluation set. The rows have: {shown or 'none'}."


def _short_names(rows: Sequence[PlacedRow]) -> list[str]:
    sources = (source for row in rows for source in row.sample.origin.sources)
    return list(dict.fromkeys(PurePosixPath(name).name if name.startswith("/") else name for name in sources))
