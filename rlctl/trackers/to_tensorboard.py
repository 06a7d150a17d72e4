"""Writes TensorBoard event files: one file for each revision, with one event for each step."""

import os
import struct
from pathlib import Path
from typing import BinaryIO

from tensorboard.compat.proto.event_pb2 import Event, SessionLog  # type: ignore[import-untyped]
from tensorboard.summary.writer.record_writer import RecordWriter  # type: ignore[import-untyped]

from rlctl.config.schema.tracking import Tracking
from rlctl.rpc.reports import Run, Step
from rlctl.run.events import STEP_TIME_METRICS, State

_HEADER = struct.Struct("<QI")  # a TFRecord's length, and the checksum of that length
_FOOTER_BYTES = 4


class TensorBoardTracker:
    def __init__(self, run: Run, settings: Tracking) -> None:
        assert settings.tensorboard
        self._folder = Path(settings.tensorboard) / f"{run.name}-{run.id}"
        self._submitted_at = run.submitted_at

    def open(self, revision: int) -> int:
        self._folder.mkdir(parents=True, exist_ok=True)
        self._file = (self._folder / f"events.out.tfevents.{revision:06}.rlctl").open("a+b")
        self._records = RecordWriter(self._file)
        last = _truncate_partial_record(self._file)
        if last and last.HasField("summary"):
            self._wall_time = last.wall_time
            return int(last.step) + 1
        self._wall_time = self._submitted_at
        self._file.truncate(0)
        self._write(Event(file_version="brain.Event:2"))
        # A TensorBoard that has read an earlier revision purges it at this event.
        self._write(Event(step=0, session_log=SessionLog(status=SessionLog.START)))
        return 0

    def add(self, steps: list[Step]) -> None:
        for step in steps:
            # Use the run's own timings, so that steps that are synced late do not share one timestamp.
            self._wall_time += sum(step.get(name, 0) for name in STEP_TIME_METRICS)
            event = Event(step=int(step["step"]))
            for name in sorted(step.keys() - {"step"}):
                event.summary.value.add(tag=name, simple_value=step[name])
            self._write(event)
        self._file.flush()

    def discard(self) -> None:
        self._file.truncate(0)  # deleting the file would stall a TensorBoard that is reading it
        self._file.close()

    def close(self, state: State) -> None:
        self._file.close()

    def _write(self, event: Event) -> None:
        event.wall_time = self._wall_time
        self._records.write(event.SerializeToString())


def _truncate_partial_record(file: BinaryIO) -> Event | None:
    """Cut off a record that a crash or a full disk left incomplete, and return the last whole event."""
    size = file.seek(0, os.SEEK_END)
    end = file.seek(0)
    last = None
    while size - end >= _HEADER.size:
        length, _ = _HEADER.unpack(file.read(_HEADER.size))
        if not 0 < length <= size - file.tell() - _FOOTER_BYTES:
            break
        last = file.read(length)
        end = file.seek(_FOOTER_BYTES, os.SEEK_CUR)
    file.truncate(end)
    return Event.FromString(last) if last else None
