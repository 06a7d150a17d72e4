"""The driver's side of `checkpoint.mirror`: it starts uploads in the background, and retries them."""

import asyncio
import contextlib
import os
import time
from collections.abc import Awaitable, Collection

import msgspec
import psutil

from rlctl.config.schema.checkpoint import Checkpoint
from rlctl.config.schema.recovery import Recovery
from rlctl.engine.common.faults import Fault
from rlctl.engine.driver.recorder import Recorder
from rlctl.run import edits, events
from rlctl.run.checkpoints import CheckpointFolder
from rlctl.run.folder import RunFolder
from rlctl.run.mirror import history
from rlctl.run.mirror.commits import State
from rlctl.run.mirror.upload import Outcome, Request
from rlctl.run.plan import Plan
from rlctl.system import liveness
from rlctl.system.environment import Environment, python
from rlctl.text.display import duration

_POLL_SECONDS = 5.0
_MAX_DOUBLINGS = 5


class Mirror:
    def __init__(self, folder: RunFolder, plan: Plan, recorder: Recorder) -> None:
        """From now on, the recorder's events are also kept for the mirror."""
        self._folder, self._plan, self._recorder = folder, plan, recorder
        self._url = f"{str(plan.recipe.checkpoint.mirror).rstrip('/')}/{folder.root.name}"
        self._secrets = Environment.read(folder.environment).secrets
        self._journal_number, self._journal = history.open_journal(folder)
        recorder.copy_to(self._journal, history.LEFT_OUT)
        self._request: Request | None = None
        self._is_behind = False
        self._is_uploading = False
        self._is_ending = False
        self._wake = asyncio.Event()
        self._task: asyncio.Task[str] | None = None
        self._reported = events.Mirrored(self._url, sorted(State.read(folder).commit.checkpoints))
        self._warned: set[str] = set()

    def update(self, rules: Checkpoint, spared: Collection[int], *, finished: bool) -> None:
        """Have the mirror follow the run's folder. An upload that is under way ends first."""
        steps = CheckpointFolder(self._folder.checkpoints).steps()
        self._request = Request(rules.model_dump(), steps, set(spared), finished, list(self._secrets))
        self._is_behind = True
        self._wake.set()
        self._task = self._task or asyncio.create_task(self._follow())
        if self._task.done():
            self._task.result()  # an error of the run's own disk ends the attempt

    async def during(self, training: Awaitable[events.Ended]) -> events.Ended:
        """Wait for the training, and then for the last upload, without which a run does not succeed."""
        try:
            try:
                end = await training
            except Exception as failure:
                if not isinstance(failure, Fault):
                    await self._catch_up()
                elif self._is_behind or self._is_uploading:  # a next attempt uploads, if there is one
                    error = "the attempt ended before the upload did"
                    self._recorder.write(msgspec.structs.replace(self._reported, error=error))
                raise
            error = await self._catch_up()
        finally:
            await self._close()
        if not error:
            return end
        failed = f"{self._url} is not up to date: {error}\nFix: `rlctl resume` tries again."
        reason = f"{end.reason}\n{failed}".strip()
        if end.state == "succeeded":
            return events.Ended("paused", reason, cause="lost_storage")
        return msgspec.structs.replace(end, reason=reason)

    async def _catch_up(self) -> str:
        """Wait until the mirror is up to date, or return why it is not."""
        self._is_ending = True
        self._wake.set()
        with liveness.bounded_wait():  # the tries are counted, and an upload that stalls is killed
            return await self._task if self._task else ""

    async def _close(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.gather(self._task, return_exceptions=True)
        self._recorder.stop_copying()
        with contextlib.suppress(OSError):  # the attempt reports a full or lost disk by itself
            self._journal.close()

    async def _follow(self) -> str:
        """Upload whenever the mirror is behind, until the attempt ends. Returns why it is still behind."""
        failures = last_retries = 0
        edited = None
        while True:
            self._wake.clear()
            requested, applied = edits.read_edits(self._folder)
            if not self._is_behind and edited == (requested, applied):
                if self._is_ending:
                    return ""
                await self._sleep(_POLL_SECONDS)
                continue
            edited = requested, applied
            recovery = edits.recipe_with(self._plan, requested.edits).recovery
            if self._is_ending and failures:
                last_retries += 1
            self._is_behind, self._is_uploading = False, True
            outcome = await self._upload(recovery)
            await self._report(outcome)
            self._is_uploading = False
            if outcome.is_superseded:
                self._recorder.stop_copying()
                return ""
            if not outcome.error:
                failures = 0
                continue
            if self._is_ending and last_retries >= recovery.retries:
                return outcome.error
            self._is_behind = True
            doublings = 0 if self._is_ending else min(failures, _MAX_DOUBLINGS)  # the devices are idle then
            failures += 1
            await self._back_off(recovery.backoff_seconds * 2**doublings)

    async def _sleep(self, seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._wake.wait()

    async def _back_off(self, seconds: float) -> None:
        """Wait before a retry. A new checkpoint does not shorten the wait, but the attempt's end does."""
        deadline, was_ending = time.monotonic() + max(seconds, 1.0), self._is_ending
        while time.monotonic() < deadline and self._is_ending == was_ending:
            self._wake.clear()
            await self._sleep(deadline - time.monotonic())

    async def _upload(self, recovery: Recovery) -> Outcome:
        assert self._request
        request = self._request
        await asyncio.to_thread(self._recorder.sync)
        end = self._journal_number, await asyncio.to_thread(self._journal.start_segment)
        process = await asyncio.create_subprocess_exec(
            *python("rlctl.run.mirror", str(self._folder.root)),
            env=os.environ | self._secrets,
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
        )
        message = msgspec.json.encode(msgspec.structs.replace(request, history_end=end))
        output = asyncio.create_task(process.communicate(message))
        try:
            if await _stalls(process.pid, output, 60 * recovery.hang_minutes):
                return Outcome(f"the upload made no progress for {duration(60 * recovery.hang_minutes)}")
        finally:
            with contextlib.suppress(ProcessLookupError):
                process.kill()
            await asyncio.wait([output], timeout=_POLL_SECONDS)  # a mount that hangs can keep it alive
        last_line = output.result()[0].decode(errors="replace").strip().rpartition("\n")[2]
        try:
            return msgspec.json.decode(last_line, type=Outcome)
        except msgspec.DecodeError:
            return Outcome(f"the upload ended with status {process.returncode}. {last_line:.300}".strip())

    async def _report(self, outcome: Outcome) -> None:
        steps = sorted((await asyncio.to_thread(State.read, self._folder)).commit.checkpoints)
        status = events.Mirrored(self._url, steps, self._recorder.redact(outcome.error))
        for warning in set(outcome.warnings) - self._warned:
            self._warned.add(warning)
            self._recorder.log(f"{self._url}: {warning}", "warning")
        if outcome.is_superseded:
            self._recorder.log(f"this run is no longer mirrored: {outcome.error}", "warning")
        elif outcome.error:
            self._recorder.log(f"the mirror is behind: {outcome.error}", "warning")
        elif steps != self._reported.steps or self._reported.error:
            self._recorder.log(f"mirrored to {status.describe()}")
        self._recorder.write(status)
        self._reported = status


async def _stalls(pid: int, done: "asyncio.Task[tuple[bytes, bytes]]", seconds: float) -> bool:
    """Wait for a process to end, or return True once it has read nothing from any file for this long."""
    bytes_read, read_at = -1, time.monotonic()
    while time.monotonic() - read_at < seconds:
        await asyncio.wait([done], timeout=min(_POLL_SECONDS, seconds / 4))
        if done.done():
            return False
        with contextlib.suppress(psutil.Error):
            now = psutil.Process(pid).io_counters().read_chars
            if now != bytes_read:
                bytes_read, read_at = now, time.monotonic()
    return True
