"""TensorBoard's event files: one for each edition, with one event for each step."""

import struct
from pathlib import Path
from typing import BinaryIO

from tensorboard.compat.proto.event_pb2 import Event, SessionLog  # type: ignore[import-untyped]
from tensorboard.summary.writer.record_writer import RecordWriter  # type: ignore[import-untyped]

from rlctl.config.schema.tracking import Tracking
from rlctl.rpc.reports import Run, Step
from rlctl.run.events import SPENT, State

_HEAD = struct.Struct("<QI")  # of a record: its length, and a checksum of that
_TAIL_BYTES = 4


class EventFiles:
    def __init__(self, run: Run, settings: Tracking) -> None:
        assert settings.tensorboard
        self._folder, self._began = Path(settings.tensorboard) / f"{run.name}-{run.id}", run.submitted_at

    def open(self, edition: int) -> int:
        self._folder.mkdir(parents=True, exist_ok=True)
        self._file = (self._folder / f"events.out.tfevents.{edition:06}.rlctl").open("a+b")
        self._records = RecordWriter(self._file)
        last = _keep_whole_records(self._file)
        if last and last.HasField("summary"):
            self._clock = last.wall_time
            return int(last.step) + 1
        self._clock = self._began
        self._file.truncate(0)
        self._write(Event(file_version="brain.Event:2"))
        # A TensorBoard that has read an earlier edition forgets it at this mark.
        self._write(Event(step=0, session_log=SessionLog(status=SessionLog.START)))
        return 0

    def add(self, steps: list[Step]) -> None:
        for step in steps:
            # The run's own time, so that steps which are copied late do not all fall in one instant.
            self._clock += sum(step.get(name, 0) for name in SPENT)
            event = Event(step=int(step["step"]))
            for name in sorted(step.keys() - {"step"}):
                event.summary.value.add(tag=name, simple_value=step[name])
            self._write(event)
        self._file.flush()

    def withdraw(self) -> None:
        self._file.truncate(0)  # if it were deleted, a TensorBoard that is reading it would never go on
        self._file.close()

    def close(self, state: State) -> None:
        self._file.close()

    def _write(self, event: Event) -> None:
        event.wall_time = self._clock
        self._records.write(event.SerializeToString())


def _keep_whole_records(file: BinaryIO) -> Event | None:
    """Cut off what a crash or a full disk left of a record, and return the last whole one."""
    size, end, last = file.seek(0, 2), file.seek(0), None
    while len(head := file.read(_HEAD.size)) == _HEAD.size:
        length, _ = _HEAD.unpack(head)
        if not 0 < length <= size - file.tell() - _TAIL_BYTES:
            break
        last = file.read(length)
        end = file.seek(_TAIL_BYTES, 1)
    file.truncate(end)
    return Event.FromString(last) if last else None
