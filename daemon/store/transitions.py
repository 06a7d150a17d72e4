"""The states that a run can be asked for, and the transition that follows an attempt."""

from dataclasses import dataclass

from rlctl.run.events import Ended, State


@dataclass(frozen=True)
class RequestedAction:
    """What was asked of a run that had processes."""

    state: State
    reason: str = ""


@dataclass(frozen=True)
class Transition:
    attempt: Ended
    """As it goes on the record."""
    state: State
    reason: str
    failures: int
    delay: float = 0.0
