"""Scoring a file of replies with a recipe's rewards."""

import asyncio
import sys
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from rlctl.config.load.recipe_file import NOT_GIVEN
from rlctl.config.recipe import Recipe
from rlctl.engine.chat.renderer import Renderer, adopt_template
from rlctl.engine.common.concurrency import gather_or_cancel
from rlctl.engine.data import columns
from rlctl.engine.data.readers import reader
from rlctl.engine.data.sources import resolve
from rlctl.engine.jobs.scorers import speaking_of
from rlctl.engine.models import files
from rlctl.engine.rewards.code import grade_code
from rlctl.engine.rewards.pool import RewardPool, is_forfeit, redactor_for, total, worst_grade
from rlctl.engine.sandbox.service import SandboxService
from rlctl.errors import BadInput, describe
from rlctl.rewards import types
from rlctl.rewards.code import CodeReward
from rlctl.rewards.judge import JudgeReward
from rlctl.rewards.length import LengthReward
from rlctl.rewards.model import ModelReward
from rlctl.rewards.python import PythonReward
from rlctl.rewards.registry import Reward, build, needs_answer, needs_tests
from rlctl.rewards.types import RewardInput, RewardOutput, Score
from rlctl.run.events import CUT_SHORT
from rlctl.text import thinking
from rlctl.text.display import plain


def run(recipe: dict[str, Any], file: str, debug: bool) -> list[dict[str, Any]]:
    settings = Recipe.model_validate(recipe)
    if not settings.reward:
        raise BadInput(
            "reward", "the recipe has none", 'Add a [[reward]] table, for example with type = "math".'
        )
    for index, reward in enumerate(settings.reward):
        if reward.type == "environment":
            raise BadInput(
                f"reward.{index}", "only an episode can earn it", "Leave it out, with --set reward=..."
            )
        if isinstance(reward, PythonReward) and not Path(reward.path).is_file():
            raise BadInput(f"reward.{index}.path", f"there is no file {reward.path}", "Check the path.")
    cases = _read(settings, file)
    scores = _score_here(settings, cases) if debug else asyncio.run(_score_in_processes(settings, cases))
    return [
        {
            "row": row,
            "reward": score.reward,
            "rewards": score.parts,
            "error": score.error,
            "timed_out": score.timed_out,
            "feedback": score.feedback,
        }
        for row, score in enumerate(scores, 1)
    ]


class _Thinking:
    """Puts a completion's thinking between `<think>` tags, as a run would have done."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe

    @cached_property
    def _of_the_model(self) -> tuple[str, list[thinking.Style]]:
        """What the recipe's chat template opens a think block with, and the model's marks."""
        model = self._recipe.model
        tokenizer = files.load_tokenizer(files.locate(model)[0], model.trust_remote_code)
        adopt_template(tokenizer, self._recipe.data)
        renderer = Renderer(tokenizer, self._recipe, [], "")
        try:
            prompt = renderer([{"role": "user", "content": "Go."}], None)
        except Exception as error:  # a template can raise anything
            raise BadInput("data.chat_template", describe(error)[:200], "Give another.") from None
        return renderer.open_block(prompt), renderer.thinking_styles

    def tagged(self, response: str, finished: bool) -> str:
        """A finished completion with no mark at all is a plain answer. A hub model's tokenizer is fetched
        only for a truncated completion, whose text does not show whether it began inside a think block."""
        tagged = thinking.with_tags(response, thinking.STYLES)
        lacks_opening = thinking.CLOSE in tagged.partition(thinking.OPEN)[0]
        may_be_open = lacks_opening or (not finished and thinking.OPEN not in tagged)
        if tagged == response and not may_be_open:
            return response
        path, has_marks = self._recipe.model.path, lacks_opening or tagged != response
        if path == NOT_GIVEN or path.startswith("run:") or (has_marks and not path.startswith("/")):
            return f"{thinking.OPEN}\n{tagged}" if lacks_opening else tagged
        opening, styles = self._of_the_model
        return thinking.with_tags(opening + response if may_be_open else response, styles)


def _read(recipe: Recipe, file: str) -> list[RewardInput]:
    is_labelled, tokenizer = any(map(needs_answer, recipe.reward)), None
    if any(isinstance(reward, LengthReward) for reward in recipe.reward):
        if recipe.model.path == NOT_GIVEN:
            raise BadInput("model.path", "a length reward counts tokens, so it needs a tokenizer", "Set it.")
        tokenizer = files.load_tokenizer(files.locate(recipe.model)[0], recipe.model.trust_remote_code)
    marks = _Thinking(recipe)
    tested = needs_tests(recipe.reward)
    cases, reads_prompts = [], any(isinstance(reward, ModelReward | JudgeReward) for reward in recipe.reward)
    graded, names = resolve.expand("FILE", [file]), columns.looked_for(recipe.data)
    for row in (row for source in graded for row in reader.read(source, names)):
        if not isinstance(response := row.get("response"), str):
            raise BadInput(row.place, "it has no text in a column 'response'", "Add the reply to be graded.")
        prompt_keys = columns.detect(
            row, "", None, (*filter(None, [recipe.data.prompt_key]), *columns.PROMPT_KEYS), required=False
        )
        usual = columns.answer_keys("".join(prompt_keys[:1]), tests=tested)
        usual = (*filter(None, [recipe.data.answer_key]), *usual)
        answer_key = next(
            iter(columns.detect(row, "data.answer_key", None, usual, required=is_labelled or tested)), None
        )
        others = ("response", *prompt_keys[:1])
        truth = columns.truth_of(row, answer_key, others, needs_text=is_labelled, tests=tested)
        finished = row.label("finish") not in CUT_SHORT
        # In a run, a finished reply's length counts its stop token.
        tokens = len(tokenizer.encode(response, add_special_tokens=False)) + finished if tokenizer else 0
        messages = columns.messages_of(row, prompt_keys[0]) if prompt_keys and reads_prompts else []
        response = marks.tagged(response, finished)
        cases.append(
            RewardInput(
                response, truth, tokens, finished, messages=columns.with_system(messages, recipe.data.system)
            )
        )
    if not cases:
        raise BadInput(file, "it has no rows", "Give rows with `response` and `answer`.")
    for note in (note for source in graded for note in source.notes):
        print(plain(f"note: {note}"), file=sys.stderr)
    return cases


def _build(recipe: Recipe, name: str, reward: Reward | ModelReward) -> types.RewardFunction:
    if isinstance(reward, CodeReward):
        (sandbox := SandboxService(recipe.sandbox)).require()
        return partial(grade_code, sandbox.blocking, reward)
    if not isinstance(reward, ModelReward):
        return build(reward, recipe.rollout.max_response_tokens)
    from rlctl.engine.rewards.models import load_here

    with speaking_of(name):
        return load_here(reward)


async def _score_in_processes(recipe: Recipe, cases: list[RewardInput]) -> list[Score]:
    loaded = {
        name: _build(recipe, name, one)
        for name, one in recipe.scorers.items()
        if isinstance(one, ModelReward)
    }

    async def grade(name: str, case: RewardInput) -> RewardOutput:
        return loaded[name](case)

    async with RewardPool(recipe, models=grade) as pool:
        return await gather_or_cancel(map(pool.score, cases))


def _score_here(recipe: Recipe, cases: list[RewardInput]) -> list[Score]:
    """No deadline and no catching, so that `breakpoint()` and tracebacks work."""
    built = [
        (reward, _build(recipe, f"reward.{index}", reward)) for index, reward in enumerate(recipe.reward)
    ]
    redact = redactor_for(recipe)
    return [
        total(
            recipe,
            [
                worst_grade(recipe, reward) if is_forfeit(reward, case) else grader(case)
                for reward, grader in built
            ],
            redact,
        )
        for case in cases
    ]
