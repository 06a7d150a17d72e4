"""Defines the requests that clients send to the daemon, in msgpack. The answers are in `reports.py`.

A request is three frames: the protocol's version, an id of the client's choosing, and the message. The daemon
returns the id and a `Response`. It publishes only the sequence number of its newest event, and clients then
fetch what they need. A request's tag, by default its class name, is part of the protocol.
"""

from typing import Annotated, Any, ClassVar, Generic, Literal, TypeVar

from msgspec import UNSET, Meta, Raw, Struct, UnsetType

from rlctl.config.load.sweeps import MAX_SWEEP
from rlctl.config.schema.task_types import TaskType
from rlctl.rpc import reports
from rlctl.rpc.keys import Z85
from rlctl.rpc.reports import Role
from rlctl.run.code import Code
from rlctl.run.events import Level, Sample
from rlctl.run.plan import Plan, SourceRun

VERSION = b"rlctl/1"
MAX_REQUEST_BYTES = 2**23
HEARTBEAT_SECONDS = 1.0

T = TypeVar("T")
Natural = Annotated[int, Meta(ge=0, le=2**62)]
PageSize = Annotated[int, Meta(ge=1, le=10_000)]
MAX_PRIORITY = 1000
Priority = Annotated[int, Meta(ge=-MAX_PRIORITY, le=MAX_PRIORITY)]
DeviceCap = Annotated[int, Meta(ge=0, le=2**31)] | None
NewId = Annotated[str, Meta(pattern=r"\A[a-f][0-9a-f]{7}\Z")]
"""The client chooses a new run's id, so that a repeated request creates no second run."""


class Queueing(Struct, frozen=True, forbid_unknown_fields=True):
    priority: Priority = 0
    after: list[str] = []
    wait_for_nodes: bool = False


class AuthorizedKey(Struct, frozen=True, forbid_unknown_fields=True):
    """An entry of the list of keys that may connect."""

    name: Annotated[str, Meta(pattern=r"\A\w[\w.@+-]{0,63}\Z")]
    role: Role
    public: Z85
    max_devices: DeviceCap = None
    max_priority: Priority | None = None
    """In a new key, None stands for the role's default: any priority for an admin, and otherwise 0."""


class Request(Struct, Generic[T], frozen=True, tag_field="request", tag=True, forbid_unknown_fields=True):
    """A request whose answer has the type `T`. `needs` is the lowest role that may send it."""

    needs: ClassVar[Role] = "viewer"


class GetStatus(Request[reports.Status], frozen=True):
    """Get the daemon's version and capacity, and the caller's name and role."""


class GetRunEnvironment(Request[reports.RunEnvironment], frozen=True, tag="GetVenue"):
    """Get what a client must know about the cluster to check a recipe."""


class GetSource(Request[SourceRun], frozen=True):
    """Resolve a model path `run:NAME@WHICH`. If `later`, its checkpoint need not exist yet."""

    path: str
    later: bool


class Submit(Request[list[reports.Run]], frozen=True):
    """Queue run folders that have passed the checks, on the local socket only. Their names are the ids."""

    needs = "admin"
    dirs: Annotated[list[str], Meta(max_length=MAX_SWEEP)]
    queueing: Queueing = Queueing()


class Restore(Request[reports.Run], frozen=True):
    """Add a run whose folder was filled from its mirror at `url`, on the local socket only."""

    needs = "admin"
    dir: str
    url: str
    steps: Natural
    finished: bool


class SubmitRecipes(Request[list[Plan]], frozen=True, tag="Send"):
    """Have the daemon check recipes, and queue them unless `dry`."""

    needs = "user"
    recipes: Annotated[dict[NewId, dict[str, Any]], Meta(min_length=1, max_length=MAX_SWEEP)]
    code: Code
    secrets: dict[str, str]
    queueing: Queueing = Queueing()
    dry: bool = False


class Fork(Request[list[Plan]], frozen=True):
    """Fork a run. `code` has only the files that `overrides` replace, whose paths are relative to `base`."""

    needs = "user"
    id: NewId
    run: str
    which: str
    overrides: list[str]
    base: str
    code: Code
    secrets: dict[str, str]
    queueing: Queueing = Queueing()


class ListRuns(Request[list[reports.Run]], frozen=True):
    """List runs, newest first. `limit` applies only to runs that have ended."""

    limit: Natural | None = None


class GetDiskUse(Request[dict[str, int]], frozen=True):
    """Get the size of each run's folder, plus that of its samples and logs in the database."""

    runs: list[str]


class GetRun(Request[reports.RunDetail], frozen=True):
    run: str


class GetMetrics(Request[list[reports.Step]], frozen=True):
    """Get one object per step, with `step` and each metric, or only the metrics in `names`."""

    run: str
    names: list[str] | None = None
    from_step: Natural = 0


class GetNewSteps(Request[reports.NewSteps], frozen=True):
    """Get the completed steps from `first` on, or from an earlier step that changed after event `after`."""

    run: str
    first: Natural = 0
    after: Natural | None = None


class GetSamples(Request[list[Sample]], frozen=True):
    """Get samples: by default those of the newest step that has any, or with `errored`, of all steps."""

    run: str
    step: Natural | None = None
    eval: bool = False
    errored: bool = False
    worst: bool = False
    tokens: bool = False
    offset: Natural = 0
    limit: PageSize = 500


class GetCurves(Request[list[reports.Curve]], frozen=True):
    """Get each metric of each run in about `points` bins, from step `first` to step `last`."""

    runs: Annotated[list[str], Meta(max_length=256)]
    names: Annotated[list[str], Meta(max_length=32)]
    points: Annotated[int, Meta(ge=1, le=1024)]
    first: Annotated[int, Meta(ge=0, le=2**40)] = 0
    last: Annotated[int, Meta(ge=0, le=2**40)] | None = None
    """The default is each run's newest step."""


class FindSamples(Request[reports.SamplePage], frozen=True):
    """Search the samples of a step (by default the newest), of a neighbouring step, or of one `row`."""

    run: str
    eval: bool = False
    step: Natural | None = None
    seek: Literal[-1, 0, 1] = 0
    row: Natural | None = None
    search: str = ""


class ReadSample(Request[reports.SampleDetail], frozen=True):
    id: Natural
    pieces: bool = False


class FindTasks(Request[reports.TaskPage], frozen=True):
    """Search the task buffers of a self-play run."""

    run: str
    type: TaskType | None = None
    search: str = ""
    before: Natural | None = None
    """Only tasks with a lower number are returned."""
    limit: PageSize = 500


class FindLogs(Request[reports.EventPage], frozen=True):
    """Find the newest matching lines of at least this level, among a run's last 200,000."""

    run: str
    role: str = ""
    rank: Natural | None = None
    level: Level = "output"
    search: str = ""
    after: Natural = 0
    limit: PageSize = 2000


class GetEvents(Request[reports.EventPage], frozen=True):
    after: Natural = 0
    run: str | None = None
    kinds: Annotated[list[str], Meta(max_length=32)] | None = None
    limit: PageSize = 2000
    last: bool = False
    """Whether to return the newest `limit` events instead of the oldest."""


class RunRequest(Request[T], frozen=True):
    """A request that changes a run. Only the run's owner or an admin may send it."""

    needs = "user"
    run: str


class Steer(RunRequest[reports.Run], frozen=True):
    action: Literal["pause", "resume", "cancel"]


class EditRun(RunRequest[reports.Run], frozen=True, tag="Change"):
    """Edit a run. Each override is KEY=VALUE, and applies from the next step, or from step `at`."""

    overrides: Annotated[list[str], Meta(min_length=1, max_length=64)]
    at: Annotated[int, Meta(ge=1, le=2**31)] | None = None


class ResumeWithLayout(RunRequest[tuple[reports.Run, list[str]]], frozen=True):
    """Resume a run, or keep it queued, with overrides of which some are layout keys and the rest live edits.

    The answer is the run, and the notes that the check of the new layout adds.
    """

    overrides: Annotated[list[str], Meta(min_length=1, max_length=64)]
    wait_for_nodes: bool = False


class ReplaceCode(RunRequest[str], frozen=True, tag="Mend"):
    """Replace the user's code in a run that is not active. The answer is the code's hash."""

    code: Code


class Pin(RunRequest[int], frozen=True):
    which: str
    remove: bool = False


class Remove(RunRequest[str], frozen=True):
    """Delete a run's folder and its history. The answer is the run's id."""


class Prune(Request[list[reports.Pruned]], frozen=True):
    """Delete checkpoints of `runs`, or by default of all the caller's runs that are not running."""

    needs = "user"
    runs: list[str]
    keep: Natural = 1
    all: bool = False
    dry: bool = False


class ListNodes(Request[list[reports.NodeReport]], frozen=True):
    loads: bool = False
    """Whether to measure the device loads too. Those of other machines arrive in a later answer."""


class Drain(Request[None], frozen=True):
    needs = "admin"
    node: str
    undo: bool = False


class ListKeys(Request[list[AuthorizedKey]], frozen=True):
    needs = "admin"


class AddKey(Request[reports.Listener], frozen=True):
    needs = "admin"
    member: AuthorizedKey


class LimitKey(Request[None], frozen=True):
    """Change those of a key's limits that are set."""

    needs = "admin"
    name: str
    max_devices: DeviceCap | UnsetType = UNSET
    max_priority: Priority | UnsetType = UNSET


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
    | Restore
    | Submit | SubmitRecipes | Fork | Steer | EditRun | ReplaceCode | Pin | Remove | Prune
    | ResumeWithLayout
    | ListNodes | Drain | ListKeys | AddKey | LimitKey | RemoveKey | Stop
)  # fmt: skip


class Failure(Struct, frozen=True):
    status: int
    place: str
    cause: str
    fix: str


class Response(Struct, frozen=True):
    value: Raw
    failure: Failure | None = None
