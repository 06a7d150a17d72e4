"""The processes that compute one reward. A process is killed when it passes its deadline."""

import asyncio
import contextlib
import json
import signal
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psutil

from rlctl.config.recipe import Recipe
from rlctl.engine.common.user_processes import LOADING_SECONDS, kill_group, start
from rlctl.errors import BadInput
from rlctl.rewards import deadline
from rlctl.rewards.base import FunctionReward
from rlctl.rewards.python import PythonReward
from rlctl.rewards.types import Origin, RewardInput, RewardOutput, Signature, Truth, failure
from rlctl.run.code import copy_of
from rlctl.system.environment import python

_Process = asyncio.subprocess.Process
# A batch of one still has the fixed costs of a call: TRL's `accuracy_reward` starts a process of its own.
_SMALLEST_TIMED_BATCH = 8


class ProcessPool:
    """Each reward has its own processes, so that two of the user's files never share modules."""

    def __init__(
        self, recipe: Recipe, place: str, reward: FunctionReward, code: Path | None, output: Path | None
    ) -> None:
        """`code` is the run's copy of the user's files, and `output` is the file for what they print."""
        self._place = place
        self._original = self._reward = reward
        if code and isinstance(reward, PythonReward):
            self._reward = reward.model_copy(update={"path": str(copy_of(place, reward.path, code))})
        self._cwd = code and code.parents[1]  # also in the check, so that a relative path fails there first
        self._output = output
        self._max_response_tokens = recipe.rollout.max_response_tokens
        self._hang_minutes = recipe.recovery.hang_minutes if output else None
        self._idle: list[_Process] = []
        self._alive: set[_Process] = set()
        self.signature = Signature()
        """The parameters of the user's function, once a process has loaded it."""

    async def start(self) -> None:
        """Start the first process, so that a reward that cannot be loaded is refused now."""
        self._idle.append(await self._load())

    async def close(self) -> None:
        for process in list(self._alive):
            await self._kill(process)

    async def score(self, samples: Sequence[RewardInput]) -> list[RewardOutput]:
        """Score a batch in an idle or a new process. If the process dies, another one tries again."""
        reward = self._reward
        request = [self._only_what_is_read(sample) for sample in samples]
        timeouts = max(len(samples), _SMALLEST_TIMED_BATCH) if self.signature.is_trl else 1
        statuses: list[int] = []
        while _should_retry(statuses):
            process = self._idle.pop() if self._idle and not statuses else await self._load()
            try:
                outputs = await _request(process, request, reward.timeout_seconds * timeouts)
            except TimeoutError:
                await self._kill(process)
                if reward.runs_user_code:
                    times = f"{timeouts} times " if timeouts > 1 else ""
                    cause = f"no answer within {times}timeout_seconds ({reward.timeout_seconds:g})"
                    return [RewardOutput(0.0, error=cause, timed_out=True)] * len(samples)
                # A built-in reward hangs only on an absurd answer, which must not beat a wrong answer.
                worst = [reward.worst_value(self._max_response_tokens, sample.tokens) for sample in samples]
                return [RewardOutput(value, timed_out=True) for value in worst]
            except ConnectionError:
                statuses.append(await self._kill(process))
            except asyncio.CancelledError:
                await self._kill(process)
                raise
            else:
                self._idle.append(process)
                return [RewardOutput(*output) for output in outputs]
        cause = f"its process died {len(statuses)} times on this completion, with exit status {statuses[-1]}"
        return [failure(cause)] * len(samples)

    def _only_what_is_read(self, sample: RewardInput) -> RewardInput:
        if self.signature.is_trl:
            return sample._replace(truth=Truth(None, None, None))
        sample = sample._replace(origin=Origin(is_text=sample.origin.is_text), trl=None)
        reads_prompt = self._reward.needs_prompt or self.signature.takes_prompt
        return sample if reads_prompt else sample._replace(messages=())

    def refusal(self, cause: str) -> BadInput:
        """Return the error for a reward that does not work. It names the user's file, not the run's copy."""
        original, copy = self._original, self._reward
        if not isinstance(original, PythonReward) or not isinstance(copy, PythonReward):
            return BadInput(self._place, cause, "Fix its settings.")
        call = (
            f"{original.function}(data_source, solution_str, ground_truth, extra_info) by keyword, "
            "or as TRL does if the function has a parameter `completions`."
        )
        if self.signature.is_trl:
            call = (
                f"{original.function}(prompts, completions, ...) by keyword, with a list for each column. "
                "A completion is text if the row's prompt is text, and otherwise a list of messages."
            )
        return BadInput(
            f"{self._place} ({original.path})",
            cause.replace(str(Path(copy.path).parent), str(Path(original.path).parent)),
            "Fix the file, or install what it imports. A run has a copy of it and of the Python files and "
            f"packages beside it, and calls {call}",
        )

    async def _load(self) -> _Process:
        """Start a process, and wait until it has built the reward."""
        command = python("rlctl.engine.rewards.process")
        pipe = asyncio.subprocess.PIPE
        class_name = f"{type(self._reward).__module__}:{type(self._reward).__name__}"
        setup = [class_name, self._reward.model_dump(), self._max_response_tokens, self._hang_minutes]
        statuses: list[int] = []
        while _should_retry(statuses):
            process = await start(command, self._cwd, self._output, {}, stdin=pipe, stdout=pipe, limit=2**26)
            self._alive.add(process)
            try:
                error, parameters = await _request(process, setup, LOADING_SECONDS)
            except TimeoutError:
                error = f"it took over {LOADING_SECONDS:g} s"
            except ConnectionError:
                statuses.append(await self._kill(process))
                error = f"its process died, with exit status {statuses[-1]}"
                continue
            if not error:
                self.signature = Signature(parameters)
                return process
            break
        raise self.refusal(f"it cannot be loaded: {error}")

    async def _kill(self, process: _Process) -> int:
        """Kill a process and its descendants, and return its exit status."""
        self._alive.discard(process)
        with contextlib.suppress(psutil.Error):
            for descendant in psutil.Process(process.pid).children(recursive=True):
                descendant.kill()
        kill_group(process.pid)
        return await process.wait()


def _should_retry(statuses: list[int]) -> bool:
    """Decide from the exit statuses so far. SIGKILL mostly comes from outside, so it allows more tries."""
    return len(statuses) < (4 if statuses[-1:] == [-signal.SIGKILL] else 2)


async def _request(process: _Process, message: object, seconds: float) -> Any:
    """Send a message and read the response. Raises TimeoutError, or ConnectionError if the process died."""
    assert process.stdin and process.stdout
    extensions = {deadline.SUSPEND.encode(): LOADING_SECONDS, deadline.RESTART.encode(): seconds}
    async with asyncio.timeout(seconds) as timeout:
        process.stdin.write(json.dumps(message, default=str).encode() + b"\n")
        await process.stdin.drain()
        line = await process.stdout.readline()
        while line in extensions:
            timeout.reschedule(asyncio.get_running_loop().time() + extensions[line])
            line = await process.stdout.readline()
    if not line.endswith(b"\n"):
        raise ConnectionError
    return json.loads(line)
