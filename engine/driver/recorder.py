"""Writes the driver's events to its journal, with secrets redacted and long texts truncated."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import msgspec

from rlctl.engine.common import faults
from rlctl.engine.driver.journal_writer import JournalWriter
from rlctl.engine.driver.metric_names import MetricNames
from rlctl.run import events
from rlctl.run.journal import Journal

if TYPE_CHECKING:
    from rlctl.engine.algorithms.context import Groups, Rollout

_UNSTORED_ARRAYS = ("advantage", "weight", "old_logprob")  # they say little, and would double a sample's size
_MAX_LINE = 8192
_MAX_FEEDBACK = 2000
_MAX_ERROR = 8000
_MAX_MESSAGE = 2**15
_MAX_OUTPUT_BYTES = 2**18  # for each process at each poll, of which there are four a second
_MAX_FILE_BYTES = 2**26  # a larger output file is emptied after it has been journaled


class Recorder:
    def __init__(
        self, journal: Journal, redact: Callable[[str], str], metric_names: Path | None = None
    ) -> None:
        """`metric_names` is the file that carries the run's count of metrics from attempt to attempt."""
        self._writer = JournalWriter(journal)
        self._metric_names = MetricNames(metric_names)
        self._copy: JournalWriter | None = None
        self._uncopied: tuple[type, ...] = ()
        self._copy_lock = threading.Lock()
        self.redact = redact

    def copy_to(self, journal: Journal, left_out: tuple[type, ...]) -> None:
        """Also write each event to a second journal, unless it is of a kind in `left_out`."""
        self._copy, self._uncopied = JournalWriter(journal), left_out

    def stop_copying(self) -> None:
        with self._copy_lock:  # the thread that relays output also writes
            copy, self._copy = self._copy, None
        if copy:
            copy.take_error()

    def sync(self) -> None:
        for writer in filter(None, (self._writer, self._copy)):
            writer.sync()

    def write(self, event: events.Event) -> None:
        """Journal an event. Metrics that would exceed the run's limit on names raise `RlctlError`."""
        if isinstance(event, events.Metrics):
            values = {self._clean(name): value for name, value in event.values.items()}
            self._metric_names.admit(event.step, values)
            event = events.Metrics(event.step, values)
        elif isinstance(event, events.Rewind):
            self._metric_names.rewind(event.step)
        self._writer.write(event)
        with self._copy_lock:
            if self._copy and not isinstance(event, self._uncopied):
                self._copy.write(event)

    def _clean(self, text: str) -> str:
        return self.redact(text).encode(errors="backslashreplace").decode()

    def _message(self, text: str) -> str:
        """Redact a message and cut the middle out of a long one, since a traceback ends with its cause."""
        text = self._clean(text)
        half = _MAX_MESSAGE // 2
        if len(text) <= _MAX_MESSAGE:
            return text
        return f"{text[:half]}\n[{len(text) - 2 * half:,} characters were left out]\n{text[-half:]}"

    def log(self, text: str, level: Literal["info", "warning", "error"] = "info") -> None:
        self.write(events.Log("driver", level, self._message(text)))

    def end(self, end: events.Ended) -> None:
        self.stop_copying()
        error = self._writer.take_error()
        if error and end.state == "succeeded":
            end = faults.ending(error)
        if end.reason:
            self.log(f"{end.reason}\n{end.traceback}".strip(), "error")
        reason, traceback = self._message(end.reason), self._message(end.traceback)
        self.write(msgspec.structs.replace(end, reason=reason, traceback=traceback))
        self.sync()

    def samples(self, step: int, groups: "Groups", decode: Callable[..., str], *, eval: bool) -> None:
        samples = []
        for index, group in enumerate(groups):
            tokens = group[0].prompt.tokens
            shared_prompt = decode(tokens, special=True)
            for rollout in group:
                is_shared = rollout.prompt.tokens == tokens
                prompt = shared_prompt if is_shared else decode(rollout.prompt.tokens, special=True)
                sample = self._text_sample(rollout, prompt, step, eval)
                packed = rollout.trajectory.packed_arrays
                arrays = {name: data for name, data in packed.items() if name not in _UNSTORED_ARRAYS}
                segments = rollout.trajectory.segments
                samples.append(msgspec.structs.replace(sample, group=index, segments=segments, arrays=arrays))
        self.write(events.Samples(step, samples))

    def progress(self, progress: events.Progress, new: "list[Rollout]", decode: Callable[..., str]) -> None:
        previews = [
            self._text_sample(
                rollout, decode(rollout.prompt.tokens, special=True), progress.step, progress.eval
            )
            for rollout in new
        ]
        self.write(msgspec.structs.replace(progress, completions=previews))

    def _text_sample(self, rollout: "Rollout", prompt: str, step: int, eval: bool) -> events.Sample:
        """Build a sample without its tokens and per-token arrays."""
        logged = rollout.score.logged.items()
        return events.Sample(
            step=step,
            eval=eval,
            row=rollout.prompt.row,
            group=rollout.trajectory.key.prompt,
            prompt=prompt,
            response=rollout.trajectory.text,
            reward=rollout.score.reward,
            rewards=rollout.score.parts,
            advantage=rollout.advantage,
            finish=rollout.trajectory.finish,
            error=rollout.score.error and self._clean(rollout.score.error)[:_MAX_ERROR],
            response_tokens=rollout.trajectory.response_length,
            segments=[],
            arrays={},
            selection=rollout.selection,
            feedback=rollout.score.feedback and self._clean(rollout.score.feedback)[:_MAX_FEEDBACK],
            label=rollout.label,
            eval_set=rollout.prompt.eval_set,
            observations=rollout.trajectory.observations,
            calls=rollout.trajectory.agent.calls if rollout.trajectory.agent else [],
            logged={self._clean(name): self._clean(text)[:_MAX_FEEDBACK] for name, text in logged},
        )

    @contextmanager
    def relaying(self, folder: Path) -> Iterator[None]:
        """During the block, journal what the attempt's processes print to a folder's `ROLE.out` files."""
        offsets: dict[Path, int] = {}
        done = threading.Event()

        def watch() -> None:
            while not done.wait(0.25):
                with suppress(OSError):  # the driver meets a full disk soon enough
                    self._relay(folder, offsets, final=False)

        thread = threading.Thread(target=watch, daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()
            with suppress(OSError):
                self._relay(folder, offsets, final=True)

    def _relay(self, folder: Path, offsets: dict[Path, int], *, final: bool) -> None:
        for path in sorted(folder.glob("*.out")):
            start, end = offsets.get(path, 0), path.stat().st_size
            with path.open("rb") as file:
                skipped = file.seek(max(start, end - _MAX_OUTPUT_BYTES)) - start
                data = file.read(_MAX_OUTPUT_BYTES)
            if not final:
                data = data[: data.rfind(b"\n") + 1]
            offsets[path] = start + skipped + len(data)
            if end > _MAX_FILE_BYTES:
                os.truncate(path, 0)
                offsets[path] = 0
            lines = self.redact(data.decode(errors="replace")).split("\n")
            if skipped:
                del lines[0]  # it starts in the middle
                self.log(f"{path.stem} printed too fast: {skipped} bytes were left out", "warning")
            for line in lines:
                if shown := line.rstrip().rpartition("\r")[2]:  # a progress bar's last state
                    self.write(events.Log(path.stem, "output", shown[:_MAX_LINE]))
