"""Defines the events of a run. The driver writes them to its journal, and the daemon numbers them."""

import json
import time
from typing import Any, Literal, get_args

from msgspec import Struct, field

from rlctl.config.layout_keys import is_layout_key
from rlctl.text.display import plain

State = Literal["queued", "starting", "running", "paused", "succeeded", "failed", "cancelled"]
ACTIVE: tuple[State, ...] = ("queued", "starting", "running")
STEP_TIME_METRICS = ("time/step", "time/eval", "time/checkpoint")
"""The metrics whose sum is the time that a step took from its run."""
_Fault = Literal["lost_worker", "lost_driver", "lost_node", "lost_ray", "lost_storage", "hang"]
Cause = Literal[
    "", "requested", "preempted", _Fault, "out_of_memory", "disk_full", "guard", "error", "restored"
]
"""Why an attempt ended, unless it succeeded."""
Level = Literal["output", "info", "warning", "error"]
LEVELS: tuple[Level, ...] = get_args(Level)
PHASES = {
    "weights": "syncing weights",
    "train": "training",
    "score": "scoring",
    "sample": "sampling",
    "reward": "rewarding",
    "tools": "in tools",
}
"""The phases of a step, each with its description. Where several overlap, the first counts."""
TRUNCATED_FINISHES = ("length", "turns")
"""The values of a completion's `finish` that mean that it was truncated."""
MAX_SAMPLES_SHOWN = 4096
"""The most completions that a list shows, that are reported as they arrive, or that a round records."""


class Worker(Struct, frozen=True):
    role: str
    node: str
    pid: int
    rank: int = 0
    device: str = ""
    """Its GPUs or NPUs, as `CUDA_VISIBLE_DEVICES` or `ASCEND_RT_VISIBLE_DEVICES` lists them on its node."""


class VersionChange(Struct, frozen=True):
    """From the token with index `start` on, a completion was sampled from this weight version."""

    start: int
    version: int


class Segment(Struct, frozen=True):
    """A span of tokens that have the same origin."""

    role: Literal["prompt", "model", "tool"]
    tokens: list[int]
    version: int | None = None
    """For the model's tokens, the first token's weight version: the number of steps that had been trained."""
    version_changes: list[VersionChange] = []


class Observation(Struct, frozen=True):
    """What came between two of the model's turns."""

    role: Literal["tool", "environment"]
    texts: list[str]
    start: int = 0
    end: int = 0
    """With `start`, the observation's span in the response, including the chat template's markup."""


class AgentCall(Struct, frozen=True, kw_only=True):
    """One completion that an agent asked for, or a request of its that was refused."""

    sequence: int | None = None
    """The sequence that has the completion, from 0. Each `prompt` segment of a sample begins a sequence."""
    prompt: str = ""
    """The text that the model read: all of it for a new conversation, and otherwise only what was added."""
    extends: int | None = None
    """The index of the call whose prompt and completion come before `prompt`."""
    completion: str = ""
    finish: str = ""
    prompt_tokens: int = 0
    completion_tokens: int = 0
    error: str | None = None
    """Why the request was refused."""

    def describe(self) -> str:
        """Describe the call in one line. For people, calls and sequences are counted from 1."""
        if self.error is not None:
            return "refused"
        parts = [] if self.sequence is None else [f"sequence {self.sequence + 1}"]
        if self.extends is not None:
            parts.append(f"extends call {self.extends + 1}")
        parts += [f"{self.prompt_tokens} + {self.completion_tokens} tokens", f"finish: {self.finish}"]
        return ", ".join(parts)


class Sample(Struct, frozen=True, kw_only=True):
    step: int
    eval: bool
    row: int
    """The prompt's row in the data, counted from 1 across the files. With no data file, the task's number."""
    group: int
    prompt: str
    response: str
    reward: float | None
    rewards: dict[str, float]
    advantage: float | None
    finish: str
    error: str | None
    response_tokens: int
    segments: list[Segment]
    arrays: dict[str, bytes]
    """Named values for each of the model's tokens, as little-endian float32."""
    selection: str | None = None
    """If completions are selected for training: `selected`, `rejected`, or why it was passed over."""
    feedback: str | None = None
    """The feedback that the rewards gave."""
    label: str = ""
    """In self-play, its task type and role."""
    observations: list[Observation] = []
    calls: list[AgentCall] = []
    """An agent's calls, in the order in which it made them."""
    eval_set: str = ""
    """The name of the row's evaluation set, if `data.eval` is a table."""
    logged: dict[str, str] = {}
    """The texts that the rewards passed to `log_extra`, as `REWARD/COLUMN`."""


class _Event(Struct, frozen=True, tag_field="kind", tag=str.lower):
    """The base class of events. A tag, by default the class name in lower case, is stored in journals."""


class Started(_Event, frozen=True):
    """The workers are up, and the model is loaded."""

    workers: list[Worker]
    version: str = ""
    """The version of rlctl, with a hash of its code."""


class Rewind(_Event, frozen=True):
    """This attempt replaces what earlier attempts recorded, from this step on."""

    step: int
    loss: str = ""
    """Why the train workers were replaced, if the attempt replaces its own steps."""


class Metrics(_Event, frozen=True):
    """Metrics of a step. Several of these events can add to one step."""

    step: int
    values: dict[str, float]


class Samples(_Event, frozen=True):
    """A step's samples. The daemon stores them in their own table, and serves the event without them."""

    step: int
    samples: list[Sample]


class Progress(_Event, frozen=True):
    """The progress of the current step or evaluation. Only the newest is kept, until its `Samples`."""

    step: int
    eval: bool
    phase: str
    asked: int
    done: int
    completions: list[Sample] = field(name="replies", default_factory=list)
    """The completions since the last event, without tokens. The daemon stores them as samples."""

    def describe(self) -> str:
        phase = "evaluating" if self.eval else PHASES.get(self.phase, "")
        return f"{phase} {self.done}/{self.asked}" if self.done < self.asked else phase


class Round(_Event, frozen=True):
    """A run that trains in rounds has entered a phase of a round, from this step on."""

    step: int
    number: int
    rounds: int
    phase: Literal["sample", "train"]
    steps: int | None = None
    """The run's length, if the remaining rounds are as long as this round."""

    def describe(self) -> str:
        return f"round {self.number}/{self.rounds}, {'sampling' if self.phase == 'sample' else 'training'}"


class Log(_Event, frozen=True):
    role: str
    level: Level
    text: str


class Checkpoints(_Event, frozen=True):
    """The steps that have a checkpoint now."""

    steps: list[int]


class Mirrored(_Event, frozen=True):
    """An upload to the run's mirror has ended. The mirror has the checkpoints of `steps`."""

    url: str
    steps: list[int]
    error: str = ""
    """Why the upload failed, if it did."""

    def describe(self) -> str:
        held = f"checkpoints: {', '.join(map(str, self.steps))}" if self.steps else "no checkpoint yet"
        return f"{self.url} ({held})" + (f"\nbehind: {self.error}" if self.error else "")


class Edit(_Event, frozen=True):
    """Keys of the recipe have other values from this step on."""

    step: int
    values: dict[str, Any]
    by: str
    number: int = 0
    """The edit's position among the requested edits, or 0 after an OOM and for a change of layout."""

    @property
    def changes_layout(self) -> bool:
        return any(map(is_layout_key, self.values))

    def describe(self) -> str:
        changes = ", ".join(f"{key} = {json.dumps(value)}" for key, value in self.values.items())
        return f"{changes} (by {self.by})"


class GuardFired(_Event, frozen=True, tag="fired"):
    """A guard's condition was met."""

    step: int
    guard: str
    action: Literal["warn", "pause", "stop"]
    text: str

    def ending(self) -> "Ended | None":
        if self.action == "warn":
            return None
        reason = f"guard {self.guard}, at step {self.step}: {self.text}"
        return Ended("paused" if self.action == "pause" else "failed", reason, cause="guard")


class Ended(_Event, frozen=True):
    """How an attempt ended. The state `queued` asks for another attempt."""

    state: State
    reason: str = ""
    traceback: str = ""
    cause: Cause = ""
    node: str = ""
    """The node at fault, if it is known."""


class UserAction(_Event, frozen=True, tag="steered"):
    """A user has acted on the run, for example by pausing or editing it."""

    by: str
    action: str
    detail: str = ""


class StateChanged(_Event, frozen=True, tag="changed"):
    """The daemon moved the run to a state."""

    state: State
    reason: str = ""


_DriverEvent = (
    Started | Rewind | Metrics | Samples | Progress | Round | Log | Checkpoints | Edit | GuardFired | Ended
)
Event = _DriverEvent | Mirrored | UserAction | StateChanged
HISTORY_KINDS = ["changed", "started", "rewind", "checkpoints", "round", "edit", "fired", "steered"]
"""The kinds of event that make up a run's history, each of which has a description."""


def describe_event(event: Event) -> str:
    match event:
        case StateChanged(state, reason):
            return f"{state}: {reason}" if reason else state
        case Started(workers, version):
            return f"rlctl {version} on {', '.join(dict.fromkeys(worker.node for worker in workers))}"
        case Rewind(step, loss) if loss:
            return f"{loss}; new trainers go on from step {max(0, step - 1)}"
        case Rewind(step) if step:
            return f"going on from the checkpoint of step {step - 1}"
        case Checkpoints(steps) if steps:
            return f"checkpoints: {', '.join(map(str, steps))}"
        case Edit(step) | Round(step):
            return f"step {step}: {event.describe()}"
        case GuardFired(step, guard, action, text):
            return f"step {step}: guard {guard} ({action}): {text}"
        case UserAction(by, action, detail):
            return f"{by}: {action} {detail}"
    return ""


def log_line(at: float, log: "Log") -> str:
    level = f"{log.level}: " if log.level in ("warning", "error") else ""
    return plain(f"{time.strftime('%H:%M:%S', time.localtime(at))} {log.role:<9} {level}{log.text}")
