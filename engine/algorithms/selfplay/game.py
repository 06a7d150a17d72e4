"""One step's proposing and solving.

Each phase asks for all its replies at once and in a fixed order, so that nothing depends on the clock.
"""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import NamedTuple, NoReturn

from msgspec.structs import replace

from rlctl.config.algorithms.selfplay import SelfPlaySettings
from rlctl.config.schema.task_types import TaskType
from rlctl.engine.algorithms.chat_text import reward_input
from rlctl.engine.algorithms.context import Groups, Rollout, Runtime
from rlctl.engine.algorithms.selfplay.buffers import Buffers, picked
from rlctl.engine.algorithms.selfplay.referee import BadFormat, Invalid, Referee
from rlctl.engine.algorithms.step import Step
from rlctl.engine.common.concurrency import gather_or_cancel
from rlctl.engine.common.trajectory import Key, Messages, Request
from rlctl.engine.data.columns import with_system
from rlctl.engine.data.prompts import Prompt
from rlctl.engine.data.selfplay import prompts
from rlctl.engine.sandbox.results import SandboxDown
from rlctl.errors import RlctlError
from rlctl.rewards.types import Score, Truth, without_thinking
from rlctl.run.tasks import Task

UNUSABLE, WRONG, RIGHT = -1.0, -0.5, 1.0
_NO_TRUTH = Truth(None, None, {})


class Question(NamedTuple):
    prompt: Prompt
    judge: Callable[[str], Awaitable[Task | None]]
    """Given a reply. It returns the task that was proposed, or raises Invalid."""


class Answer(NamedTuple):
    rollout: Rollout
    task: Task | None


def proposers_reward(solve_rate: float) -> float:
    return 1 - solve_rate if 0 < solve_rate < 1 else WRONG


def _groups(answers: Sequence[Sequence[Answer]]) -> Groups:
    return [[one.rollout for one in group] for group in answers]


class Game:
    """Its results have the groups of each task type, in the recipe's order."""

    def __init__(self, runtime: Runtime, step: Step[SelfPlaySettings], buffers: Buffers) -> None:
        self._runtime, self._recipe, self._step, self._buffers = runtime, step.recipe, step.number, buffers
        self.settings, self._referee, self._rollout = (
            step.settings,
            Referee(runtime.run_program),
            step.recipe.rollout,
        )
        self._types = self.settings.task_types

    async def propose(self) -> list[Groups]:
        """Valid tasks are attempted, which gives their reward, and enter the buffers."""
        places = range(self._rollout.prompts_per_step)
        questions = [
            await gather_or_cancel(self._to_propose(type, place) for place in places) for type in self._types
        ]
        answers = await self._ask("proposer", questions, self._rollout.samples_per_prompt)
        valid = [[(one.rollout, one.task) for group in part for one in group if one.task] for part in answers]
        questions = [[self._to_solve(task) for _, task in part] for part in valid]
        attempts = await self._ask("attempt", questions, self.settings.attempts)
        for part, tries in zip(valid, attempts, strict=True):
            for (rollout, task), group in zip(part, _groups(tries), strict=True):
                rollout.score = self._settle(task, [one.score for one in group])
                self._runtime.progress.report_scored(rollout)
        return [*map(_groups, answers)]

    async def solve(self) -> list[Groups]:
        count = self._rollout.prompts_per_step
        chosen = [
            self._buffers.to_solve(type, count, self._step, *self._key(type, "pick")) for type in self._types
        ]
        questions = [[*map(self._to_solve, part)] for part in chosen]
        return [*map(_groups, await self._ask("solver", questions, self._rollout.samples_per_prompt))]

    def _settle(self, task: Task, attempts: list[Score]) -> Score:
        if failed := [one for one in attempts if one.error]:
            return failed[0]
        rate = (solved := sum(one.reward == RIGHT for one in attempts)) / len(attempts)
        wanted = {"all": True, "not_trivial": rate < 1, "learnable": 0 < rate < 1}[self.settings.keep]
        known, fate = task in self._buffers, "algorithm.keep leaves it out"
        if known:
            fate = "the buffer has it already"
        elif wanted:
            kept = self._buffers.add(
                replace(task, step=self._step, solve_rate=rate), self.settings.buffer_tasks
            )
            fate = f"it is task {kept.number}"
        parts = {"valid": 1, "solve_rate": rate, "learnable": 0 < rate < 1, "duplicate": known}
        parts["kept"] = wanted and not known
        feedback = f"{solved} of {len(attempts)} attempts solved it, and {fate}."
        return Score(
            proposers_reward(rate), {name: float(one) for name, one in parts.items()}, feedback=feedback
        )

    def _key(self, type: TaskType, role: str, place: int = 0, sample: int = 0) -> Key:
        return Key(self._recipe.seed, f"{type} {role}", self._step, 0, place, sample)

    def _prompt(self, messages: Messages, row: int = 0) -> Prompt | None:
        """None if it is too long."""
        messages = [
            one | {"content": self._runtime.chat.escape_special_tokens(one["content"])} for one in messages
        ]
        messages = with_system(messages, self._recipe.data.system)
        tokens = self._runtime.chat.render(messages, Prompt(row, [], _NO_TRUTH))
        fits = tokens and len(tokens) <= self._recipe.data.max_prompt_tokens
        return Prompt(row, tokens, _NO_TRUTH, messages) if tokens and fits else None

    def _to_solve(self, task: Task) -> Question:
        prompt = self._prompt(prompts.to_solve(task), task.number)
        return Question(prompt or _no_room(), partial(self._referee.require_solved, task))

    async def _to_propose(self, type: TaskType, place: int) -> Question:
        key, settings = self._key(type, "choice", place), self.settings
        stored = self._buffers.of("deduction", "abduction")
        if type == "induction":
            count = settings.induction_inputs
            for task in picked(stored, len(stored), *key):
                if prompt := self._prompt(prompts.to_propose_inputs(task.program, count)):
                    return Question(prompt, partial(self._referee.proposed_inputs, stored=task, count=count))
            _no_room()
        is_composite, size = key.uniforms(2)
        count = (1 + int(size * settings.composite_functions)) * int(is_composite < settings.composite_share)
        parts = (
            picked([task for task in stored if not task.composite], count, *key, "helpers") if count else []
        )
        try:
            helpers = await self._referee.as_helpers(parts) if parts else []
        except (Invalid, SandboxDown):  # a plain task will do
            helpers = []
        references = picked(self._buffers.of(type), settings.references, *key, "references")
        while not (prompt := self._prompt(prompts.to_propose(type, references, helpers))):
            (references or helpers or _no_room()).pop()
        return Question(prompt, partial(self._referee.proposed, type, helpers=helpers))

    async def _ask(self, role: str, parts: list[list[Question]], samples: int) -> list[list[list[Answer]]]:
        asked = [
            (type, place, one)
            for type, part in zip(self._types, parts, strict=True)
            for place, one in enumerate(part)
        ]
        answers = iter(
            await gather_or_cancel(
                self._answer(one, self._key(type, role, place, sample))
                for type, place, one in asked
                for sample in range(samples)
            )
        )
        return [[[next(answers) for _ in range(samples)] for _ in part] for part in parts]

    async def _answer(self, question: Question, key: Key) -> Answer:
        prompt, proposes, task = question.prompt, key.purpose.endswith("proposer"), None
        request = Request(key, prompt.tokens, self._rollout.max_response_tokens, self._rollout.temperature)
        case = reward_input(prompt, trajectory := await self._runtime.context.generate(request))
        try:
            if not case.finished:
                raise BadFormat("it was cut at the token limit")
            proposal = await question.judge(without_thinking(case))
            if proposal and not self._prompt(prompts.to_solve(proposal)):
                raise Invalid("the solver's prompt would pass data.max_prompt_tokens")
            score, task = Score(RIGHT, {"solved": 1.0}), proposal
        except Invalid as fault:
            reward = UNUSABLE if proposes or isinstance(fault, BadFormat) else WRONG
            score = Score(reward, {"valid" if proposes else "solved": 0.0}, feedback=str(fault))
        except SandboxDown as error:
            score = Score(None, error=f"the sandbox is down: {error}")
        rollout = Rollout(prompt, trajectory, score, label=key.purpose)
        if not task:  # a valid proposal's score is still to come
            self._runtime.progress.report_scored(rollout)
        return Answer(rollout, task)


def _no_room() -> NoReturn:
    raise RlctlError("data.max_prompt_tokens", "not even the shortest prompt of self-play fits", "Raise it.")
