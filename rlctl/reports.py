"""What the daemon answers. The requests are in `protocol.py`."""

from typing import Any, Literal

from msgspec import Struct

from rlctl.events import ACTIVE, Cause, Edit, Event, State, Worker
from rlctl.resources import Demand, Slots

Role = Literal["viewer", "user", "admin"]


class Run(Struct, frozen=True):
    id: str
    name: str
    state: State
    reason: str
    step: int
    steps: int
    dir: str
    owner: str
    priority: int
    submitted_at: float
    reward: float | None
    eval_reward: float | None
    step_seconds: float | None
    """The mean of the last ten steps."""
    demand: Demand

    @property
    def active(self) -> bool:
        return self.state in ACTIVE

    @property
    def seconds_left(self) -> float | None:
        if self.state != "running" or self.step_seconds is None:
            return None
        return self.step_seconds * (self.steps - self.step)


class Attempt(Struct, frozen=True):
    number: int
    started_at: float
    running_at: float | None
    ended_at: float | None
    outcome: State | None
    cause: Cause
    reason: str
    traceback: str
    nodes: list[str]
    version: str


class RunDetail(Run, frozen=True, kw_only=True):
    attempts: list[Attempt]
    checkpoints: list[int]
    pinned: list[int]
    workers: list[Worker]
    edits: list[Edit]
    pending_edits: list[Edit]
    seconds: dict[str, float]
    """Where its time went."""
    recipe: dict[str, Any]
    """With every edit that was asked for. Empty if the run's folder is gone."""


class Record(Struct, frozen=True):
    """An event as the daemon numbered it."""

    seq: int
    run: str
    attempt: int
    time: float
    event: Event


class Records(Struct, frozen=True):
    records: list[Record]
    reached: int
    """Every matching event up to this number has been given."""
    more: bool


class Status(Struct, frozen=True):
    pid: int
    version: str
    home: str
    capacity: Slots
    free: Slots
    ray_running: bool
    seq: int
    you: str
    role: Role


class Venue(Struct, frozen=True):
    """Where a new run would go."""

    nodes: list[Slots]
    single_machine: bool
    runs: str


class NodeReport(Struct, frozen=True):
    name: str
    address: str
    state: Literal["ready", "avoided", "drained", "lost"]
    total: Slots
    used: Slots
    runs: list[str]
    faults: int
    """Attempts that it ended in the last day."""


class Pruned(Struct, frozen=True):
    run: str
    name: str
    """Of the checkpoint's folder."""
    bytes: int


class Door(Struct, frozen=True):
    """How remote clients reach this daemon."""

    address: str
    server: str
