"""Scoring replies in processes that are killed when they pass their deadline."""

import asyncio
import contextlib
import json
import math
import os
import signal
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Self

import psutil

from rlctl.config.recipe import Recipe
from rlctl.engine.common.concurrency import gather_or_cancel
from rlctl.engine.common.user_processes import LOADING_SECONDS, kill_group, start
from rlctl.engine.rewards.code import grade_code
from rlctl.engine.sandbox.service import SandboxService
from rlctl.errors import BadInput
from rlctl.rewards import deadline
from rlctl.rewards.base import FunctionReward
from rlctl.rewards.code import CodeReward
from rlctl.rewards.environment import EnvironmentReward
from rlctl.rewards.judge import Judge, JudgeReward
from rlctl.rewards.length import LengthReward
from rlctl.rewards.model import ModelReward
from rlctl.rewards.python import PythonReward
from rlctl.rewards.registry import Reward, build
from rlctl.rewards.types import RewardInput, RewardOutput, Score
from rlctl.run.code import copy_of
from rlctl.system.environment import python
from rlctl.text.redaction import Redactor, redactor_of, undeclared_secrets

Models = Callable[[str, RewardInput], Awaitable[RewardOutput]]
"""Has the reward model of this name grade a case."""


def total(recipe: Recipe, grades: list[RewardOutput], redact: Redactor) -> Score:
    """The weighted sum of each reward's grade, without the run's secrets.

    They are taken out here because a score also goes into a teacher's prompts and the sample cache.
    """
    grades = [_redacted(grade, redact) for grade in grades]
    parts: dict[str, float] = {}
    timed_out = any(grade.timed_out for grade in grades)
    for name, grade in zip(recipe.reward_names, grades, strict=True):
        if grade.error:
            return Score(None, {}, f"reward {name!r}: {grade.error}", timed_out)
        parts |= {name: grade.value} | {f"{name}/{key}": value for key, value in grade.extras.items()}
    weighted = sum(reward.weight * grade.value for reward, grade in zip(recipe.reward, grades, strict=True))
    if not math.isfinite(weighted):
        return Score(None, {}, f"the weighted sum of the rewards is {weighted}, and not finite", timed_out)
    feedback = "\n\n".join(grade.feedback for grade in grades if grade.feedback)
    return (
        Score(weighted, parts, None, timed_out, feedback or None, grades[0].answer) if grades else Score(None)
    )


def redactor_for(recipe: Recipe) -> Redactor:
    secrets = {name: os.environ.get(name, "") for name in recipe.secret_names}
    return redactor_of(undeclared_secrets(recipe.env.set) | secrets)


def _redacted(grade: RewardOutput, redact: Redactor) -> RewardOutput:
    return grade._replace(
        extras={redact(key): value for key, value in grade.extras.items()},
        error=grade.error and redact(grade.error),
        feedback=grade.feedback and redact(grade.feedback),
        answer=grade.answer and redact(grade.answer),
    )


def worst_grade(recipe: Recipe, reward: Reward) -> RewardOutput:
    """The grade that adds least to the weighted sum, for a completion that was not graded.

    Where the reward's range is not known, it is 0.
    """
    lowest, highest = 0.0, 0.0
    if isinstance(reward, LengthReward):
        longest = recipe.rollout.max_response_tokens
        lowest = -max(reward.target_tokens, longest - reward.target_tokens) / longest
    elif reward.type in ("math", "exact", "regex", "code", "judge"):
        highest = 1.0
    return RewardOutput(highest if reward.weight < 0 else lowest, {})


def is_forfeit(reward: Reward, case: RewardInput) -> bool:
    return reward.finished_only and not case.finished


def _deserves_another_try(statuses: list[int]) -> bool:
    """Given how the processes so far died. SIGKILL mostly comes from outside, and says little of the code."""
    return len(statuses) < (4 if statuses[-1:] == [-signal.SIGKILL] else 2)


class _Process:
    def __init__(self, child: asyncio.subprocess.Process) -> None:
        self._child = child

    async def ask(self, message: object, seconds: float) -> RewardOutput:
        """Raises TimeoutError, or ConnectionError if the process died."""
        assert self._child.stdin and self._child.stdout
        allowed = {deadline.SUSPEND.encode(): LOADING_SECONDS, deadline.RESTART.encode(): seconds}
        async with asyncio.timeout(seconds) as timeout:
            self._child.stdin.write(json.dumps(message, default=str).encode() + b"\n")
            await self._child.stdin.drain()
            line = await self._child.stdout.readline()
            while line in allowed:
                timeout.reschedule(asyncio.get_running_loop().time() + allowed[line])
                line = await self._child.stdout.readline()
        if not line.endswith(b"\n"):
            raise ConnectionError
        return RewardOutput(*json.loads(line))

    async def kill(self) -> int:
        """With whatever it started. Returns its exit status."""
        with contextlib.suppress(psutil.Error):
            for descendant in psutil.Process(self._child.pid).children(recursive=True):
                descendant.kill()
        kill_group(self._child.pid)
        return await self._child.wait()


class RewardPool:
    """Each reward has processes of its own, so two users' files never share modules. Judges are asked
    from threads, code is tested in the sandbox, and reward models are wherever `models` has them."""

    def __init__(
        self,
        recipe: Recipe,
        code: Path | None = None,
        output: Path | None = None,
        models: Models | None = None,
    ) -> None:
        """`code` is the run's copy of the reward files; `output` takes what they print."""
        self._recipe, self._output, self._models = recipe, output, models
        self._redact = redactor_for(recipe)
        # Also in the check, so that a relative path fails there first.
        self._folder = code and code.parents[1]
        self._rewards = [
            reward.model_copy(update={"path": str(copy_of(f"reward.{index}", reward.path, code))})
            if code and isinstance(reward, PythonReward)
            else reward
            for index, reward in enumerate(recipe.reward)
        ]
        count = recipe.resources.reward_processes
        self._turns = asyncio.Semaphore(2 if count == "auto" else count)
        self._idle: list[list[_Process]] = [[] for _ in recipe.reward]
        self._living: set[_Process] = set()
        self.sandbox = SandboxService(recipe.sandbox)
        """Tools and self-play use it too."""
        self._judges = {
            index: (ThreadPoolExecutor(reward.concurrency, "judge"), Judge(reward))
            for index, reward in enumerate(recipe.reward)
            if isinstance(reward, JudgeReward)
        }

    async def __aenter__(self) -> Self:
        """Load every reward once, so that one that cannot be loaded is found now."""
        own = [index for index, reward in enumerate(self._rewards) if isinstance(reward, FunctionReward)]
        try:
            if self._recipe.needs_sandbox:
                await asyncio.to_thread(self.sandbox.require)
            for index, first in zip(own, await gather_or_cancel(map(self._start, own)), strict=True):
                self._idle[index].append(first)
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        for process in list(self._living):
            await self._end(process)
        self.sandbox.close()
        for threads, judge in self._judges.values():
            judge.closed.set()
            threads.shutdown(wait=False, cancel_futures=True)

    async def score(self, case: RewardInput) -> Score:
        grades = [await self._grade(index, case) for index in range(len(self._rewards))]
        return total(self._recipe, grades, self._redact)

    async def _grade(self, index: int, case: RewardInput) -> RewardOutput:
        if is_forfeit(reward := self._rewards[index], case):
            return worst_grade(self._recipe, reward)
        if isinstance(reward, ModelReward):
            assert self._models
            return await self._models(f"reward.{index}", case)
        if isinstance(reward, CodeReward):
            return await self.sandbox.call(grade_code, reward, case)
        if isinstance(reward, EnvironmentReward):
            return build(reward, 0)(case)
        if isinstance(reward, JudgeReward):
            threads, judge = self._judges[index]
            return await asyncio.get_running_loop().run_in_executor(threads, judge, case)
        async with self._turns:
            return await self._ask_a_process(index, reward, case._replace(messages=()))

    async def _ask_a_process(self, index: int, reward: FunctionReward, case: RewardInput) -> RewardOutput:
        idle = self._idle[index]
        statuses: list[int] = []
        while _deserves_another_try(statuses):
            process = idle.pop() if idle and not statuses else await self._start(index)
            try:
                grade = await process.ask(case, reward.timeout_seconds)
            except TimeoutError:
                await self._end(process)
                if isinstance(reward, PythonReward):
                    late = f"no answer within timeout_seconds ({reward.timeout_seconds:g})"
                    return RewardOutput(0.0, {}, late, timed_out=True)
                # A built-in reward hangs only on an absurd answer, which must not beat a wrong one.
                return worst_grade(self._recipe, self._rewards[index])._replace(timed_out=True)
            except ConnectionError:
                statuses.append(await self._end(process))
            except asyncio.CancelledError:
                await self._end(process)
                raise
            else:
                idle.append(process)
                return grade
        return RewardOutput(
            0.0, {}, f"its process died {len(statuses)} times on this reply, with exit status {statuses[-1]}"
        )

    async def _start(self, index: int) -> _Process:
        statuses: list[int] = []
        while _deserves_another_try(statuses):
            process = await self._spawn()
            recipe, watched = self._recipe, self._output is not None
            settings = [
                self._rewards[index].model_dump(),
                recipe.rollout.max_response_tokens,
                watched and recipe.recovery.hang_minutes,
            ]
            try:
                error = (await process.ask(settings, LOADING_SECONDS)).error
            except TimeoutError:
                error = f"it took over {LOADING_SECONDS:g} s"
            except ConnectionError:
                statuses.append(await self._end(process))
                error = f"its process died, with exit status {statuses[-1]}"
                continue
            if not error:
                return process
            break
        raise self.refusal(index, f"it cannot be loaded: {error}")

    async def _spawn(self) -> _Process:
        command, pipe = python("rlctl.engine.rewards.process"), asyncio.subprocess.PIPE
        child = await start(command, self._folder, self._output, {}, stdin=pipe, stdout=pipe, limit=2**26)
        self._living.add(process := _Process(child))
        return process

    def refusal(self, index: int, cause: str) -> BadInput:
        """Speaks of the user's own file, not of the run's copy."""
        original, copied = self._recipe.reward[index], self._rewards[index]
        if not isinstance(original, PythonReward) or not isinstance(copied, PythonReward):
            return BadInput(f"reward.{index}", cause, "Mend its settings.")
        return BadInput(
            f"reward.{index} ({original.path})",
            cause.replace(str(Path(copied.path).parent), str(Path(original.path).parent)),
            "Mend the file, or install what it imports. A run has a copy of it and of the Python files and "
            "packages beside it, and calls "
            f"{original.function}(data_source, solution_str, ground_truth, extra_info) by keyword.",
        )

    async def try_on(self, case: RewardInput) -> Score:
        """Score one case, and refuse a reward that fails on it."""
        grades = [await self._grade(index, case) for index in range(len(self._rewards))]
        for index, grade in enumerate(grades):
            if grade.error:
                raise self.refusal(
                    index, f"it failed on the first row, given {case.response!r:.80}: {grade.error}"
                )
        return total(self._recipe, grades, self._redact)

    async def _end(self, process: _Process) -> int:
        self._living.discard(process)
        return await process.kill()
