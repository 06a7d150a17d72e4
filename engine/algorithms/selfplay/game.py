"""The propose and solve phases of one self-play step.

Each phase requests all its completions at once and in a fixed order, so that nothing depends on timing.
"""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from itertools import chain
from typing import NamedTuple

from msgspec.structs import replace

from rlctl.config.algorithms.selfplay import SelfPlaySettings
from rlctl.config.schema.task_types import TaskType
from rlctl.engine.algorithms.chat_text import reward_input
from rlctl.engine.algorithms.context import Groups, Rollout, Runtime
from rlctl.engine.algorithms.rollouts import rollout_request
from rlctl.engine.algorithms.selfplay.buffers import Buffers, draw_tasks
from rlctl.engine.algorithms.selfplay.verifier import BadFormat, Invalid, Verifier
from rlctl.engine.algorithms.step import Step
from rlctl.engine.common.concurrency import gather_or_cancel
from rlctl.engine.common.trajectory import Key, Messages
from rlctl.engine.data.columns import with_system
from rlctl.engine.data.prompts import Prompt
from rlctl.engine.data.selfplay import prompts
from rlctl.engine.sandbox.results import SandboxDown
from rlctl.errors import RlctlError
from rlctl.rewards.types import RewardInput, Score, Truth, without_thinking
from rlctl.run.tasks import Task

UNUSABLE, WRONG, RIGHT = -1.0, -0.5, 1.0
_NO_TRUTH = Truth(None, None, {})


class Question(NamedTuple):
    prompt: Prompt
    verify: Callable[[str], Awaitable[Task | None]]
    """Checks a completion and raises `Invalid` if it fails. For a proposal, it returns the task."""


class Answer(NamedTuple):
    rollout: Rollout
    task: Task | None


def learnability_reward(solve_rate: float) -> float:
    return 1 - solve_rate if 0 < solve_rate < 1 else WRONG


def _rollouts(answers: Sequence[Sequence[Answer]]) -> Groups:
    return [[answer.rollout for answer in group] for group in answers]


class Game:
    """`propose` and `solve` return the groups of each task type, in the recipe's order."""

    def __init__(self, runtime: Runtime, step: Step[SelfPlaySettings], buffers: Buffers) -> None:
        self._runtime = runtime
        self._recipe = step.recipe
        self._settings = step.settings
        self._step = step.number
        self._buffers = buffers
        self._verifier = Verifier(runtime.run_program)

    async def propose(self) -> list[Groups]:
        """Propose tasks, reward each valid task by the policy's solve rate, and add it to its buffer."""
        indices = range(self._recipe.rollout.prompts_per_step)
        questions = [
            await gather_or_cancel(self._to_propose(type, index) for index in indices)
            for type in self._settings.task_types
        ]
        proposals = await self._ask("proposer", questions, self._recipe.rollout.samples_per_prompt)
        valid = [[(rollout, task) for rollout, task in chain(*groups) if task] for groups in proposals]
        questions = [[self._to_solve(task) for _, task in of_type] for of_type in valid]
        attempts = await self._ask("attempt", questions, self._settings.attempts)
        for (rollout, task), group in zip(chain(*valid), chain(*attempts), strict=True):
            rollout.score = self._score_and_store(task, [answer.rollout.score for answer in group])
            self._runtime.progress.report_scored(rollout)
        return [_rollouts(groups) for groups in proposals]

    async def solve(self) -> list[Groups]:
        count = self._recipe.rollout.prompts_per_step
        questions = []
        for type in self._settings.task_types:
            tasks = self._buffers.to_solve(type, count, self._step, *self._key(type, "pick"))
            questions.append([self._to_solve(task) for task in tasks])
        solutions = await self._ask("solver", questions, self._recipe.rollout.samples_per_prompt)
        return [_rollouts(groups) for groups in solutions]

    def _score_and_store(self, task: Task, attempts: list[Score]) -> Score:
        if failed := [attempt for attempt in attempts if attempt.error]:
            return failed[0]
        solved = sum(attempt.reward == RIGHT for attempt in attempts)
        rate = solved / len(attempts)
        is_wanted = {"all": True, "not_trivial": rate < 1, "learnable": 0 < rate < 1}[self._settings.keep]
        is_duplicate = task in self._buffers
        if is_duplicate:
            outcome = "the buffer has it already"
        elif is_wanted:
            task = replace(task, step=self._step, solve_rate=rate)
            outcome = f"it is task {self._buffers.add(task, self._settings.buffer_tasks).number}"
        else:
            outcome = "algorithm.keep leaves it out"
        parts = {"valid": 1.0, "solve_rate": rate, "learnable": float(0 < rate < 1)}
        parts |= {"duplicate": float(is_duplicate), "kept": float(is_wanted and not is_duplicate)}
        feedback = f"{solved} of {len(attempts)} attempts solved it, and {outcome}."
        return Score(learnability_reward(rate), parts, feedback=feedback)

    def _key(self, type: TaskType, role: str, index: int = 0, sample: int = 0) -> Key:
        return Key(self._recipe.seed, f"{type} {role}", self._step, 0, index, sample)

    def _prompt(self, messages: Messages, row: int = 0) -> Prompt | None:
        """Render a prompt, or return None if it exceeds `data.max_prompt_tokens`."""
        chat, data = self._runtime.chat, self._recipe.data
        messages = [turn | {"content": chat.escape_special_tokens(turn["content"])} for turn in messages]
        messages = with_system(messages, data.system)
        tokens = chat.render(messages, Prompt(row, [], _NO_TRUTH))
        if not tokens or len(tokens) > data.max_prompt_tokens:
            return None
        return Prompt(row, tokens, _NO_TRUTH, messages)

    def _to_solve(self, task: Task) -> Question:
        prompt = self._prompt(prompts.solver_prompt(task), task.number)
        if not prompt:
            raise _prompt_too_long()
        return Question(prompt, partial(self._verifier.require_solved, task))

    async def _to_propose(self, type: TaskType, index: int) -> Question:
        key = self._key(type, "choice", index)
        programs = self._buffers.of("deduction", "abduction")
        if type == "induction":
            count = self._settings.induction_inputs
            for task in draw_tasks(programs, len(programs), *key):
                if prompt := self._prompt(prompts.input_proposer_prompt(task.program, count)):
                    return Question(prompt, partial(self._verifier.proposed_inputs, stored=task, count=count))
            raise _prompt_too_long()
        helpers = await self._helpers(key, programs)
        references = draw_tasks(self._buffers.of(type), self._settings.references, *key, "references")
        while True:
            if prompt := self._prompt(prompts.proposer_prompt(type, references, helpers)):
                return Question(prompt, partial(self._verifier.proposed, type, helpers=helpers))
            if not references and not helpers:
                raise _prompt_too_long()
            (references or helpers).pop()

    async def _helpers(self, key: Key, programs: list[Task]) -> list[str]:
        """Return the functions that a composite proposal must call. A plain proposal has none."""
        composite_draw, size_draw = key.uniforms(2)
        if composite_draw >= self._settings.composite_share:
            return []
        count = 1 + int(size_draw * self._settings.composite_functions)
        tasks = draw_tasks([task for task in programs if not task.composite], count, *key, "helpers")
        try:
            return await self._verifier.as_helpers(tasks) if tasks else []
        except (Invalid, SandboxDown):  # a plain task will do
            return []

    async def _ask(
        self, role: str, questions: list[list[Question]], samples: int
    ) -> list[list[list[Answer]]]:
        """Return the answers by task type, question and sample."""
        answers = await gather_or_cancel(
            self._answer(question, self._key(type, role, index, sample), role == "proposer")
            for type, of_type in zip(self._settings.task_types, questions, strict=True)
            for index, question in enumerate(of_type)
            for sample in range(samples)
        )
        remaining = iter(answers)
        return [[[next(remaining) for _ in range(samples)] for _ in of_type] for of_type in questions]

    async def _answer(self, question: Question, key: Key, is_proposal: bool) -> Answer:
        prompt = question.prompt
        request = rollout_request(self._recipe, key, prompt, self._recipe.rollout.sampling)
        trajectory = await self._runtime.context.generate(request)
        task = None
        try:
            task = await self._verify(question, reward_input(prompt, trajectory))
            score = Score(RIGHT, {"solved": 1.0})
        except Invalid as error:
            reward = UNUSABLE if is_proposal or isinstance(error, BadFormat) else WRONG
            score = Score(reward, {"valid" if is_proposal else "solved": 0.0}, feedback=str(error))
        except SandboxDown as error:
            score = Score(None, error=f"the sandbox is down: {error}")
        rollout = Rollout(prompt, trajectory, score, label=key.purpose)
        if not task:  # a valid proposal's score is still to come
            self._runtime.progress.report_scored(rollout)
        return Answer(rollout, task)

    async def _verify(self, question: Question, completion: RewardInput) -> Task | None:
        if not completion.finished:
            raise BadFormat("it was cut at the token limit")
        task = await question.verify(without_thinking(completion))
        if task and not self._prompt(prompts.solver_prompt(task)):
            raise Invalid("the solver's prompt would pass data.max_prompt_tokens")
        return task


def _prompt_too_long() -> RlctlError:
    return RlctlError("data.max_prompt_tokens", "not even the shortest prompt of self-play fits", "Raise it.")
