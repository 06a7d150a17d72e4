"""Events: everything that happens in a run. A driver journals them, and the daemon numbers them."""

from typing import Literal

from msgspec import Struct

State = Literal["queued", "starting", "running", "paused", "succeeded", "failed", "cancelled"]
ACTIVE: tuple[State, ...] = ("queued", "starting", "running")


class Worker(Struct, frozen=True):
    role: str
    node: str
    pid: int
    rank: int = 0


class Segment(Struct, frozen=True):
    """Tokens of one origin."""

    role: Literal["prompt", "model", "tool"]
    tokens: list[int]
    version: int | None = None
    """For the model's tokens, the number of steps that its weights had been trained."""


class Sample(Struct, frozen=True, kw_only=True):
    step: int
    eval: bool
    row: int
    """The prompt's row in the data, counted from 1 across the files."""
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


class _Event(Struct, frozen=True, tag_field="kind", tag=str.lower):
    pass


class Started(_Event, frozen=True):
    """The workers are up, and the model is loaded."""

    workers: list[Worker]


class Rewind(_Event, frozen=True):
    """This attempt replaces what earlier ones recorded, from this step on."""

    step: int


class Metrics(_Event, frozen=True):
    """Several of these can add to one step."""

    step: int
    values: dict[str, float]


class Samples(_Event, frozen=True):
    """The daemon files the samples apart, and passes the event on without them."""

    step: int
    samples: list[Sample]


class Log(_Event, frozen=True):
    role: str
    level: Literal["output", "info", "warning", "error"]
    text: str


class Checkpoints(_Event, frozen=True):
    """The steps that have a checkpoint now."""

    steps: list[int]


class Ended(_Event, frozen=True):
    """The driver's last word."""

    state: State
    reason: str = ""
    traceback: str = ""


class Changed(_Event, frozen=True):
    """The daemon moved the run to a state."""

    state: State
    reason: str = ""


Event = Started | Rewind | Metrics | Samples | Log | Checkpoints | Ended | Changed
