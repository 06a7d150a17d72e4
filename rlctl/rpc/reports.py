"""Defines the daemon's answers. The requests are in `protocol.py`."""

from typing import Any, Literal

from msgspec import Struct

from rlctl.run.events import ACTIVE, Cause, Edit, Event, Mirrored, Progress, Round, Sample, State, Worker
from rlctl.run.tasks import Task
from rlctl.system.resources import Demand, Load, Memory, Slots

Role = Literal["viewer", "user", "admin"]
Step = dict[str, int | float]
"""A step's metrics by name, and its number under `step`."""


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
    queued_at: float
    reward: float | None
    eval_reward: float | None
    step_seconds: float | None
    """The mean of the last ten steps."""
    warnings: list[str]
    """The guards that have fired."""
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
    """The run's time, by what it was spent on."""
    progress: Progress | None
    round: Round | None = None
    mirror: Mirrored | None = None
    metric_names: list[str]
    seq: int
    """The sequence number of the run's newest event."""
    recipe: dict[str, Any]
    """The recipe with `edits`, and without `pending_edits`. It is empty if the run's folder is gone."""
    starting_recipe: dict[str, Any] = {}
    """The recipe as it was submitted, before any edit."""


class EventRecord(Struct, frozen=True):
    """An event with the sequence number that the daemon gave it."""

    seq: int
    run: str
    attempt: int
    time: float
    event: Event


class EventPage(Struct, frozen=True):
    records: list[EventRecord]
    reached: int
    """Every matching event up to this sequence number has been returned."""
    more: bool


class NewSteps(Struct, frozen=True):
    steps: list[Step]
    next: int
    """The step to ask from next."""
    changed: int | None
    """The lowest step that has gained metrics or was rewound, since the request's event `after`."""
    seq: int
    """The sequence number of the newest event."""
    state: State
    more: bool


class Curve(Struct, frozen=True):
    """One metric, in bins of `width` steps. Each list has an item for each bin that is not empty."""

    run: str
    name: str
    width: int
    first: list[int] = []
    last: list[int] = []
    mean: list[float | None] = []
    """The mean, like `low` and `high`, covers only the finite values."""
    low: list[float | None] = []
    high: list[float | None] = []
    not_finite: list[int] = []


class SampleRow(Struct, frozen=True, kw_only=True):
    """A sample as a list shows it."""

    id: int = 0
    excerpt: str = ""
    step: int
    row: int
    group: int
    reward: float | None
    rewards: dict[str, float]
    advantage: float | None
    finish: str
    error: str | None
    response_tokens: int
    selection: str | None = None
    label: str = ""


class TaskPage(Struct, frozen=True):
    tasks: list[Task]
    """The matching tasks, newest first."""
    counts: dict[str, int]
    """The size of each buffer."""


class SamplePage(Struct, frozen=True):
    step: int | None
    rows: list[SampleRow]
    total: int
    """The number of samples before the search, and before the limit of 4,096."""
    under_way: bool


class SampleDetail(Struct, frozen=True):
    sample: Sample
    pieces: list[str]
    """The text of each token after the prompt. For an agent's sample, of only the model's tokens."""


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


class RunEnvironment(Struct, frozen=True):
    """The capacity of each node that a new run could use, and the folder that holds run folders."""

    nodes: list[Slots]
    single_machine: bool
    runs: str
    memory: list[Memory] = []
    """The memory of each of the `nodes`, in a cluster."""


class NodeReport(Struct, frozen=True):
    name: str
    address: str
    state: Literal["ready", "avoided", "drained", "lost"]
    total: Slots
    used: Slots
    runs: list[str]
    faults: int
    """The number of attempts that failed because of this node in the last day."""
    loads: list[Load] = []
    holders: dict[str, str] = {}
    """The run on each GPU or NPU that has one, by the `device` or the `uuid` of its load."""


class Pruned(Struct, frozen=True):
    run: str
    name: str
    """The name of the checkpoint's folder."""
    bytes: int


class Listener(Struct, frozen=True):
    """The address and the public key with which remote clients reach this daemon."""

    address: str
    server: str
