"""Computes the `reasoning-gym` reward: finds a completion's answer, and scores it in the sandbox."""

import inspect
import json
import math

from rlctl.config.recipe import Recipe
from rlctl.engine.data.sources import gym
from rlctl.engine.sandbox import gym_scorer
from rlctl.engine.sandbox.local import LocalSandbox, Preload
from rlctl.engine.sandbox.results import SandboxDown
from rlctl.engine.sandbox.service import BlockingSandbox, SandboxService
from rlctl.rewards import final_answer
from rlctl.rewards.gym import GymReward
from rlctl.rewards.types import RewardInput, RewardOutput, failure, without_thinking


def open_gym_sandbox(recipe: Recipe) -> SandboxService:
    """Return a sandbox whose programs start with the recipe's tasks loaded.

    It is apart from the run's sandbox, whose forks stay small and quick.
    """
    if not recipe.sandbox.url:
        gym.require_installed("reward")
    entries = [*recipe.data.train, *recipe.data.eval_entries]
    requests = [gym.parse("data", entry) for entry in entries if entry.startswith(gym.PREFIX)]
    tasks = [(request.task, request.settings) for request in requests]
    return SandboxService(recipe.sandbox, Preload(f"{gym_scorer.__name__}:preload", tasks))


def answer_in(completion: str) -> str:
    """Return the last `<answer>` tags' text, as reasoning-gym does, or else the last box's, or else all."""
    marked = final_answer.tagged(completion) or list(final_answer.boxed(completion))
    return (marked[-1].text if marked else completion).strip()


def score_gym(sandbox: BlockingSandbox, reward: GymReward, sample: RewardInput) -> RewardOutput:
    problem = gym.problem_of(sample.truth)
    if problem is None:
        return failure("the row is not from reasoning-gym")
    answer = answer_in(without_thinking(sample))
    if not answer:
        return RewardOutput(0.0, answer="")
    is_preloaded = isinstance(sandbox, LocalSandbox)
    definition = f"from {gym_scorer.__name__} import main" if is_preloaded else inspect.getsource(gym_scorer)
    try:
        result = sandbox.run(f"{definition}\nmain()", json.dumps([answer, problem]))
    except SandboxDown as error:
        return failure(f"the sandbox is down: {error}")
    _, ready, printed = result.stdout.partition(gym_scorer.READY)
    if not ready and result.limit != "time":  # a server may drop the output of a program that it kills
        return failure(f"the task's scorer did not start: {result.failure}")
    score = 0.0 if result.failure else _score_in(printed)  # many scorers raise on a malformed answer
    is_unearned = not reward.substring_credit and _is_for_substring(score, answer, sample)
    if score < 1 and (reward.all_or_nothing or is_unearned):
        score = 0.0
    return RewardOutput(score, timed_out=result.limit == "time", answer=answer)


def _score_in(printed: str) -> float:
    try:
        score = float(printed)
    except ValueError:
        return 0.0
    return min(score, 1.0) if score > 0 else 0.0


def _is_for_substring(score: float, answer: str, sample: RewardInput) -> bool:
    """Whether a score is the share of the answer that the right answer takes up, which many tasks give."""
    right = str(sample.truth.ground_truth).strip()
    return right.casefold() in answer.casefold() and math.isclose(score, len(right) / len(answer))
