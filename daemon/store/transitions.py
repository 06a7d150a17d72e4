"""Defines the states that can be requested of a run, and the transition that follows an attempt."""

from dataclasses import dataclass

from rlctl.run.events import Ended, State


@dataclass(frozen=True)
class RequestedAction:
    """The state that a run is to enter once its processes have ended. `queued` means a preemption."""

    state: State
    reason: str = ""


@dataclass(frozen=True)
class Transition:
    attempt: Ended
    """The attempt's ending, as the database records it."""
    state: State
    reason: str
    failures: int
    delay: float = 0.0
