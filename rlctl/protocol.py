"""What clients and the daemon say to each other, in msgpack.

A request is three frames: the protocol's version, an id of the client's choosing, and the message. The reply
is the id and a `Reply`. The daemon publishes only the number of its newest event: SQLite is the record,
and PUB is the doorbell.
"""

from typing import Annotated, Generic, Literal, TypeVar

from msgspec import Meta, Raw, Struct

from rlctl.events import ACTIVE, Event, Sample, State, Worker
from rlctl.machine import Slots

VERSION = b"rlctl/1"
MAX_REQUEST_BYTES = 2**20
HEARTBEAT_SECONDS = 1.0

T = TypeVar("T")
Natural = Annotated[int, Meta(ge=0, le=2**62)]
PageSize = Annotated[int, Meta(ge=1, le=10_000)]


class Run(Struct, frozen=True, kw_only=True):
    id: str
    name: str
    state: State
    reason: str
    step: int
    steps: int
    dir: str
    demand: Slots
    submitted_at: float
    reward: float | None
    eval_reward: float | None
    step_seconds: float | None
    """The mean of the last ten steps."""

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
    ended_at: float | None
    outcome: State | None
    cause: str
    traceback: str


class RunDetail(Run, frozen=True, kw_only=True):
    attempts: list[Attempt]
    checkpoints: list[int]
    workers: list[Worker]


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


class Request(Struct, Generic[T], frozen=True, tag_field="request", tag=True, forbid_unknown_fields=True):
    """`T` is the type of the answer."""


class GetStatus(Request[Status], frozen=True):
    pass


class Submit(Request[Run], frozen=True):
    """Queue a run folder that has passed the checks. Its name is the run's id, so a repeat queues nothing."""

    dir: str


class ListRuns(Request[list[Run]], frozen=True):
    pass


class GetRun(Request[RunDetail], frozen=True):
    run: str


class GetMetrics(Request[list[dict[str, int | float]]], frozen=True):
    """One object per step, with `step` and each metric, or only those in `names`."""

    run: str
    names: list[str] | None = None
    from_step: Natural = 0


class GetSamples(Request[list[Sample]], frozen=True):
    """By default, of the newest step that has any; with `errored`, of all steps."""

    run: str
    step: Natural | None = None
    eval: bool = False
    errored: bool = False
    worst: bool = False
    tokens: bool = False
    offset: Natural = 0
    limit: PageSize = 500


class GetEvents(Request[Records], frozen=True):
    after: Natural = 0
    run: str | None = None
    kind: str | None = None
    limit: PageSize = 2000
    last: bool = False
    """The newest `limit` events, instead of the oldest."""


class Steer(Request[Run], frozen=True):
    run: str
    action: Literal["pause", "resume", "cancel"]


class Stop(Request[None], frozen=True):
    all: bool = False
    grace_seconds: Annotated[float, Meta(ge=0)] = 120.0


AnyRequest = GetStatus | Submit | ListRuns | GetRun | GetMetrics | GetSamples | GetEvents | Steer | Stop


class Failure(Struct, frozen=True):
    status: int
    place: str
    cause: str
    fix: str


class Reply(Struct, frozen=True):
    value: Raw
    failure: Failure | None = None
