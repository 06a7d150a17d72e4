"""What becomes of a run when an attempt has ended. A pure function."""

from dataclasses import dataclass

from msgspec.structs import replace

from rlctl.events import Ended, State
from rlctl.recipe import Recovery
from rlctl.text import duration

_MOST_DOUBLINGS = 5


@dataclass(frozen=True)
class Wish:
    """What was asked of a run that had processes."""

    state: State
    reason: str = ""


@dataclass(frozen=True)
class Sequel:
    attempt: Ended
    """As it goes on the record."""
    state: State
    reason: str
    failures: int
    delay: float = 0.0


def sequel(end: Ended, wish: Wish | None, failures: int, settings: Recovery) -> Sequel:
    """An `end` with the state `queued` is a fault of the machine. `failures` counts those before it."""
    if wish and wish.state == "cancelled" and end.state != "succeeded":
        return Sequel(Ended("cancelled", cause="requested"), "cancelled", "", failures)
    if wish and wish.state == "queued" and end.cause == "requested":
        return Sequel(
            Ended("paused", wish.reason, cause="preempted"), "queued", f"preempted: {wish.reason}", failures
        )
    if end.cause == "disk_full":
        reason = f"the disk is full ({end.reason})\nFix: Make room (`rlctl prune`), then `rlctl resume`."
        return Sequel(end, "paused", reason, failures)
    if end.state != "queued":
        return Sequel(end, end.state, end.reason, failures)

    fault = replace(end, state="failed")
    if wish and wish.state == "paused":
        return Sequel(fault, "paused", end.reason, failures)
    if end.cause == "out_of_memory":  # each try has a smaller budget, so these end by themselves
        return Sequel(fault, "queued", end.reason, failures)
    if failures >= settings.retries:
        reason = f"{end.reason}; given up after {failures} retries\nFix: `rlctl resume` tries again."
        return Sequel(fault, "failed", reason, failures + 1)
    delay = settings.backoff_seconds * 2 ** min(failures - 1, _MOST_DOUBLINGS) if failures else 0.0
    when = f", after {duration(delay)}" if delay else ""
    return Sequel(
        fault,
        "queued",
        f"{end.reason}; retry {failures + 1} of {settings.retries}{when}",
        failures + 1,
        delay,
    )
