"""What clients and the daemon say to each other, in msgpack.

A request is three frames: the protocol's version, an id of the client's choosing, and the message. The reply
is the id and a `Reply`. The daemon publishes only the number of its newest event: SQLite is the record,
and PUB is the doorbell. The answers are in `reports.py`.
"""

from typing import Annotated, Any, ClassVar, Generic, Literal, TypeVar

from msgspec import Meta, Raw, Struct

from rlctl.config.load.sweeps import MAX_SWEEP
from rlctl.config.schema.task_types import TaskType
from rlctl.rpc.keys import Z85
from rlctl.rpc.reports import (
    Curve,
    Door,
    NewSteps,
    NodeReport,
    Pruned,
    Reading,
    Records,
    Role,
    Run,
    RunDetail,
    RunEnvironment,
    SamplePage,
    Status,
    Step,
    TaskPage,
)
from rlctl.run.code import Code
from rlctl.run.events import Level, Sample
from rlctl.run.plan import Plan, Source

VERSION = b"rlctl/1"
MAX_REQUEST_BYTES = 2**23
HEARTBEAT_SECONDS = 1.0

T = TypeVar("T")
Natural = Annotated[int, Meta(ge=0, le=2**62)]
PageSize = Annotated[int, Meta(ge=1, le=10_000)]
Priority = Annotated[int, Meta(ge=-1000, le=1000)]
NewId = Annotated[str, Meta(pattern=r"\A[a-f][0-9a-f]{7}\Z")]
"""Chosen by the client, so that a request that is sent again makes no second run."""


class Queueing(Struct, frozen=True, forbid_unknown_fields=True):
    priority: Priority = 0
    after: list[str] = []
    wait_for_nodes: bool = False


class Member(Struct, frozen=True, forbid_unknown_fields=True):
    """Someone on the allow-list."""

    name: Annotated[str, Meta(pattern=r"\A\w[\w.@+-]{0,63}\Z")]
    role: Role
    public: Z85
    max_devices: Annotated[int, Meta(ge=0, le=2**31)] | None = None


class Request(Struct, Generic[T], frozen=True, tag_field="request", tag=True, forbid_unknown_fields=True):
    """`T` is the type of the answer."""

    needs: ClassVar[Role] = "viewer"


class GetStatus(Request[Status], frozen=True):
    pass


class GetRunEnvironment(Request[RunEnvironment], frozen=True, tag="GetVenue"):
    pass


class GetSource(Request[Source], frozen=True):
    """What a model path `run:NAME@WHICH` stands for. If `later`, its checkpoint need not exist yet."""

    path: str
    later: bool


class Submit(Request[list[Run]], frozen=True):
    """Queue run folders that have passed the checks, on the local socket only. Their names are the ids."""

    needs = "admin"
    dirs: Annotated[list[str], Meta(max_length=MAX_SWEEP)]
    queueing: Queueing = Queueing()


class Send(Request[list[Plan]], frozen=True):
    """Have the daemon check recipes, and queue them unless `dry`."""

    needs = "user"
    recipes: Annotated[dict[NewId, dict[str, Any]], Meta(min_length=1, max_length=MAX_SWEEP)]
    code: Code
    secrets: dict[str, str]
    queueing: Queueing = Queueing()
    dry: bool = False


class Fork(Request[list[Plan]], frozen=True):
    """`code` has only what `overrides` give a new file. Their paths start at `base`."""

    needs = "user"
    id: NewId
    run: str
    which: str
    overrides: list[str]
    base: str
    code: Code
    secrets: dict[str, str]
    queueing: Queueing = Queueing()


class ListRuns(Request[list[Run]], frozen=True):
    """Newest first. With `limit`, only that many of those that have ended."""

    limit: Natural | None = None


class GetDiskUse(Request[dict[str, int]], frozen=True):
    """For each run, the bytes of its folder, and of its samples and logs in the database."""

    runs: list[str]


class GetRun(Request[RunDetail], frozen=True):
    run: str


class GetMetrics(Request[list[Step]], frozen=True):
    """One object per step, with `step` and each metric, or only those in `names`."""

    run: str
    names: list[str] | None = None
    from_step: Natural = 0


class GetNewSteps(Request[NewSteps], frozen=True):
    """The whole steps from `first` on; or from an earlier one, if that has changed since event `after`."""

    run: str
    first: Natural = 0
    after: Natural | None = None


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


class GetCurves(Request[list[Curve]], frozen=True):
    """For each run, each metric, in about `points` bins from step `first` to step `last`."""

    runs: Annotated[list[str], Meta(max_length=256)]
    names: Annotated[list[str], Meta(max_length=32)]
    points: Annotated[int, Meta(ge=1, le=1024)]
    first: Annotated[int, Meta(ge=0, le=2**40)] = 0
    last: Annotated[int, Meta(ge=0, le=2**40)] | None = None
    """By default, each run's newest."""


class FindSamples(Request[SamplePage], frozen=True):
    """Of a step (by default the newest), of the one before or after it, or of a prompt's `row` in all."""

    run: str
    eval: bool = False
    step: Natural | None = None
    seek: Literal[-1, 0, 1] = 0
    row: Natural | None = None
    search: str = ""


class ReadSample(Request[Reading], frozen=True):
    id: Natural
    pieces: bool = False


class FindTasks(Request[TaskPage], frozen=True):
    """Those in a self-play run's buffers that match."""

    run: str
    type: TaskType | None = None
    search: str = ""
    before: Natural | None = None
    """Only those with a lower number."""
    limit: PageSize = 500


class FindLogs(Request[Records], frozen=True):
    """The newest lines that match, of at least this level, among a run's last 200,000."""

    run: str
    role: str = ""
    rank: Natural | None = None
    level: Level = "output"
    search: str = ""
    after: Natural = 0
    limit: PageSize = 2000


class GetEvents(Request[Records], frozen=True):
    after: Natural = 0
    run: str | None = None
    kinds: Annotated[list[str], Meta(max_length=32)] | None = None
    limit: PageSize = 2000
    last: bool = False
    """The newest `limit` events, instead of the oldest."""


class Steering(Request[T], frozen=True):
    """Only for the run's owner, or an admin."""

    needs = "user"
    run: str


class Steer(Steering[Run], frozen=True):
    action: Literal["pause", "resume", "cancel"]


class Change(Steering[Run], frozen=True):
    """Each override is KEY=VALUE. They apply from the next step, or from step `at`."""

    overrides: Annotated[list[str], Meta(min_length=1, max_length=64)]
    at: Annotated[int, Meta(ge=1, le=2**31)] | None = None


class ReplaceCode(Steering[str], frozen=True, tag="Mend"):
    """Replace the reward code of a run that is not active. The answer is the code's hash."""

    code: Code


class Pin(Steering[int], frozen=True):
    which: str
    remove: bool = False


class Remove(Steering[str], frozen=True):
    pass


class Prune(Request[list[Pruned]], frozen=True):
    """With no `runs`, all of the caller's that are not running."""

    needs = "user"
    runs: list[str]
    keep: Natural = 1
    all: bool = False
    dry: bool = False


class ListNodes(Request[list[NodeReport]], frozen=True):
    loads: bool = False
    """Also measure how busy the devices are. Other machines' figures come with a later answer."""


class Drain(Request[None], frozen=True):
    needs = "admin"
    node: str
    undo: bool = False


class ListKeys(Request[list[Member]], frozen=True):
    needs = "admin"


class AddKey(Request[Door], frozen=True):
    needs = "admin"
    member: Member


class RemoveKey(Request[None], frozen=True):
    needs = "admin"
    name: str


class Stop(Request[None], frozen=True):
    needs = "admin"
    all: bool = False
    grace_seconds: Annotated[float, Meta(ge=0)] = 120.0


AnyRequest = (
    GetStatus | GetRunEnvironment | GetSource | ListRuns
    | GetRun | GetDiskUse | GetMetrics | GetSamples | GetEvents
    | GetNewSteps | GetCurves | FindSamples | ReadSample | FindTasks | FindLogs
    | Submit | Send | Fork | Steer | Change | ReplaceCode | Pin | Remove | Prune
    | ListNodes | Drain | ListKeys | AddKey | RemoveKey | Stop
)  # fmt: skip


class Failure(Struct, frozen=True):
    status: int
    place: str
    cause: str
    fix: str


class Response(Struct, frozen=True):
    value: Raw
    failure: Failure | None = None
