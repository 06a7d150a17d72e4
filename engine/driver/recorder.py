"""What a driver puts in its journal, with the run's secrets taken out and each text's length limited."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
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
    from rlctl.engine.algorithms.context import Rollout

_UNSTORED = ("advantage", "weight", "old_logprob")  # they say little, and would double a sample's size
_LONGEST_LINE, _LONGEST_FEEDBACK = 8192, 2000
_LONGEST_ERROR, _LONGEST_MESSAGE = 8000, 2**15
_MOST_OUTPUT = 2**18  # bytes taken from each process at each look; four looks a second
_LARGEST_FILE = 2**26  # past this it is emptied, having been journalled


class Recorder:
    def __init__(
        self, journal: Journal, redact: Callable[[str], str], metric_names: Path | None = None
    ) -> None:
        """`metric_names` is the file that carries the run's count of metrics from attempt to attempt."""
        self._scribe, self._metric_names = JournalWriter(journal), MetricNames(metric_names)
        self.sync = self._scribe.sync
        self.redact = redact

    def write(self, event: events.Event) -> None:
        """Raises RlctlError for metrics that would take the run past its limit."""
        if isinstance(event, events.Metrics):
            values = {self._clean(name): value for name, value in event.values.items()}
            self._metric_names.admit(event.step, values)
            event = events.Metrics(event.step, values)
        elif isinstance(event, events.Rewind):
            self._metric_names.rewind(event.step)
        self._scribe.write(event)

    def _clean(self, text: str) -> str:
        return self.redact(text).encode(errors="backslashreplace").decode()

    def _message(self, text: str) -> str:
        """A clean text of limited length. Its middle is left out, since a traceback ends with its cause."""
        text, half = self._clean(text), _LONGEST_MESSAGE // 2
        if len(text) <= _LONGEST_MESSAGE:
            return text
        return f"{text[:half]}\n[{len(text) - 2 * half:,} characters were left out]\n{text[-half:]}"

    def log(self, text: str, level: Literal["info", "warning", "error"] = "info") -> None:
        self.write(events.Log("driver", level, self._message(text)))

    def end(self, end: events.Ended) -> None:
        if (error := self._scribe.take_error()) and end.state == "succeeded":
            end = faults.ending(error)
        if end.reason:
            self.log(f"{end.reason}\n{end.traceback}".strip(), "error")
        reason, traceback = self._message(end.reason), self._message(end.traceback)
        self.write(msgspec.structs.replace(end, reason=reason, traceback=traceback))
        self.sync()

    def samples(
        self, step: int, groups: "Sequence[Sequence[Rollout]]", text: Callable[..., str], *, eval: bool
    ) -> None:
        samples = []
        for index, group in enumerate(groups):
            prompt = text(first := group[0].prompt.tokens, special=True)
            samples += [
                msgspec.structs.replace(
                    self._words(one, prompt if one.prompt.tokens == first else "", text, step, eval),
                    group=index,
                    segments=one.trajectory.segments,
                    arrays={
                        name: data
                        for name, data in one.trajectory.packed_arrays.items()
                        if name not in _UNSTORED
                    },
                )
                for one in group
            ]
        self.write(events.Samples(step, samples))

    def progress(self, now: events.Progress, new: "Sequence[Rollout]", text: Callable[..., str]) -> None:
        replies = [self._words(one, "", text, now.step, now.eval) for one in new]
        self.write(msgspec.structs.replace(now, replies=replies))

    def _words(
        self, one: "Rollout", prompt: str, text: Callable[..., str], step: int, eval: bool
    ) -> events.Sample:
        return events.Sample(
            step=step,
            eval=eval,
            row=one.prompt.row,
            group=one.trajectory.key.prompt,
            prompt=prompt or text(one.prompt.tokens, special=True),
            response=one.trajectory.text,
            reward=one.score.reward,
            rewards=one.score.parts,
            advantage=one.advantage,
            finish=one.trajectory.finish,
            error=one.score.error and self._clean(one.score.error)[:_LONGEST_ERROR],
            response_tokens=one.trajectory.response_length,
            segments=[],
            arrays={},
            selection=one.selection,
            feedback=one.score.feedback and self._clean(one.score.feedback)[:_LONGEST_FEEDBACK],
            label=one.label,
            observations=one.trajectory.observations,
        )

    @contextmanager
    def relaying(self, folder: Path) -> Iterator[None]:
        """Meanwhile, journal what the attempt's processes print to the `ROLE.out` files in a folder."""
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
                skipped = file.seek(max(start, end - _MOST_OUTPUT)) - start
                data = file.read(_MOST_OUTPUT)
            if not final:
                data = data[: data.rfind(b"\n") + 1]
            offsets[path] = start + skipped + len(data)
            if end > _LARGEST_FILE:
                os.truncate(path, 0)
                offsets[path] = 0
            if skipped:
                self.log(f"{path.stem} printed too fast: {skipped} bytes were left out", "warning")
            lines = self.redact(data.decode(errors="replace")).split("\n")
            for line in lines[bool(skipped) :]:
                if shown := line.rstrip().rpartition("\r")[2]:  # a progress bar's last state
                    self.write(events.Log(path.stem, "output", shown[:_LONGEST_LINE]))
