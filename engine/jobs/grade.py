"""`rlctl grade`: scores a file of completions with a recipe's rewards."""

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
from rlctl.engine.jobs.scorers import errors_at
from rlctl.engine.models import files
from rlctl.engine.rewards.code import score_code
from rlctl.engine.rewards.pool import RewardPool, redactor_for, truncation_output, weighted_sum
from rlctl.engine.sandbox.service import SandboxService
from rlctl.errors import BadInput, describe
from rlctl.rewards.base import RewardSettings
from rlctl.rewards.code import CodeReward
from rlctl.rewards.model import ModelReward
from rlctl.rewards.python import PythonReward
from rlctl.rewards.types import RewardFunction, RewardInput, RewardOutput, Score
from rlctl.run.events import TRUNCATED_FINISHES
from rlctl.text import thinking
from rlctl.text.display import plain


def run(recipe: dict[str, Any], file: str, debug: bool) -> list[dict[str, Any]]:
    settings = Recipe.model_validate(recipe)
    if not settings.reward:
        fix = 'Add a [[reward]] table, for example with type = "math".'
        raise BadInput("reward", "the recipe has none", fix)
    for index, reward in enumerate(settings.reward):
        if reward.needs_episode:
            fix = "Leave it out, with --set reward=..."
            raise BadInput(f"reward.{index}", "only an episode can earn it", fix)
        if isinstance(reward, PythonReward) and not Path(reward.path).is_file():
            raise BadInput(f"reward.{index}.path", f"there is no file {reward.path}", "Check the path.")
    samples = _read_samples(settings, file)
    scores = _score_inline(settings, samples) if debug else asyncio.run(_score_in_pool(settings, samples))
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


class _ThinkingTagger:
    """Puts a completion's thinking between `<think>` tags, as a run would have done."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe

    @cached_property
    def _model_markers(self) -> tuple[str, list[thinking.Style]]:
        """The text with which the chat template opens a think block, and the model's thinking markers."""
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
        """Return the completion with its thinking tagged. A finished one without markers has no thinking.

        A hub model's tokenizer is fetched only for a truncated completion, whose text does not show whether
        it began inside a think block.
        """
        tagged = thinking.with_tags(response, thinking.STYLES)
        lacks_opening = thinking.CLOSE in tagged.partition(thinking.OPEN)[0]
        may_be_open = lacks_opening or (not finished and thinking.OPEN not in tagged)
        if tagged == response and not may_be_open:
            return response
        path = self._recipe.model.path
        has_markers = lacks_opening or tagged != response
        if path == NOT_GIVEN or path.startswith("run:") or (has_markers and not path.startswith("/")):
            return f"{thinking.OPEN}\n{tagged}" if lacks_opening else tagged
        opening, styles = self._model_markers
        return thinking.with_tags(opening + response if may_be_open else response, styles)


def _read_samples(recipe: Recipe, file: str) -> list[RewardInput]:
    needs_answer = any(reward.needs_answer for reward in recipe.reward)
    needs_tests = any(reward.needs_tests for reward in recipe.reward)
    needs_prompt = any(reward.needs_prompt for reward in recipe.reward)
    tokenizer = None
    if counter := next((reward for reward in recipe.reward if reward.needs_token_count), None):
        if recipe.model.path == NOT_GIVEN:
            cause = f"a {counter.type} reward counts tokens, so it needs a tokenizer"
            raise BadInput("model.path", cause, "Set it.")
        tokenizer = files.load_tokenizer(files.locate(recipe.model)[0], recipe.model.trust_remote_code)
    tagger = _ThinkingTagger(recipe)
    sources = resolve.expand("FILE", [file])
    column_names = columns.known_names(recipe.data)
    prompt_candidates = (*filter(None, [recipe.data.prompt_key]), *columns.PROMPT_KEYS)
    samples = []
    for row in (row for source in sources for row in reader.read(source, column_names)):
        if not isinstance(response := row.get("response"), str):
            raise BadInput(row.place, "it has no text in a column 'response'", "Add the completion to score.")
        prompt_keys = columns.detect(row, "", None, prompt_candidates, required=False)[:1]
        usual_keys = columns.answer_keys("".join(prompt_keys), tests=needs_tests)
        candidates = (*filter(None, [recipe.data.answer_key]), *usual_keys)
        keys = columns.detect(row, "data.answer_key", None, candidates, required=needs_answer or needs_tests)
        answer_key = keys[0] if keys else None
        other_keys = ("response", *prompt_keys)
        truth = columns.truth_of(row, answer_key, other_keys, needs_text=needs_answer, tests=needs_tests)
        finished = row.label("finish") not in TRUNCATED_FINISHES
        tokens = 0
        if tokenizer:  # in a run, the length of a finished completion includes its stop token
            tokens = len(tokenizer.encode(response, add_special_tokens=False)) + (1 if finished else 0)
        messages = columns.messages_of(row, prompt_keys[0]) if prompt_keys and needs_prompt else []
        messages = columns.with_system(messages, recipe.data.system)
        samples.append(RewardInput(tagger.tagged(response, finished), truth, tokens, finished, messages))
    if not samples:
        raise BadInput(file, "it has no rows", "Give rows with `response` and `answer`.")
    for source in sources:
        for note in source.notes:
            print(plain(f"note: {note}"), file=sys.stderr)
    return samples


def _build(recipe: Recipe, place: str, reward: RewardSettings) -> RewardFunction:
    """Build a reward of any type in this process."""
    if isinstance(reward, CodeReward):
        sandbox = SandboxService(recipe.sandbox)
        sandbox.require()
        return partial(score_code, sandbox.blocking, reward)
    if isinstance(reward, ModelReward):
        from rlctl.engine.rewards.models import load_on_cpu

        with errors_at(place):
            return load_on_cpu(reward)
    return reward.build(recipe.rollout.max_response_tokens)


async def _score_in_pool(recipe: Recipe, samples: list[RewardInput]) -> list[Score]:
    reward_models = {
        place: _build(recipe, place, settings)
        for place, settings in recipe.scorers.items()
        if isinstance(settings, ModelReward)
    }

    async def score_with_model(place: str, sample: RewardInput) -> RewardOutput:
        return reward_models[place](sample)

    async with RewardPool(recipe, models=score_with_model) as pool:
        return await gather_or_cancel(pool.score(sample) for sample in samples)


def _score_inline(recipe: Recipe, samples: list[RewardInput]) -> list[Score]:
    """Score in this process, with no deadline and no catching, so that `breakpoint()` and tracebacks work."""
    functions = [_build(recipe, f"reward.{index}", reward) for index, reward in enumerate(recipe.reward)]
    redact = redactor_for(recipe)
    scores = []
    for sample in samples:
        outputs = [
            truncation_output(recipe, reward, sample) or function(sample)
            for reward, function in zip(recipe.reward, functions, strict=True)
        ]
        scores.append(weighted_sum(recipe, outputs, redact))
    return scores
