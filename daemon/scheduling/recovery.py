"""Decides, as a pure function, what becomes of a run when an attempt has ended."""

from msgspec.structs import replace

from rlctl.config.schema.recovery import Recovery
from rlctl.daemon.store.transitions import RequestedAction, Transition
from rlctl.run.events import Ended
from rlctl.text.display import duration

_MAX_DOUBLINGS = 5


def next_transition(
    end: Ended, action: RequestedAction | None, failures: int, settings: Recovery
) -> Transition:
    """Choose the run's next state. An `end` in the state `queued` is an infrastructure fault, which is
    retried with exponential backoff. `failures` counts the consecutive faults before it."""
    if action and action.state == "cancelled" and end.state != "succeeded":
        return Transition(Ended("cancelled", cause="requested"), "cancelled", "", failures)
    if action and action.state == "queued" and end.cause == "requested":
        preempted = Ended("paused", action.reason, cause="preempted")
        return Transition(preempted, "queued", f"preempted: {action.reason}", failures)
    if end.cause == "disk_full":
        reason = f"the disk is full ({end.reason})\nFix: Free space (`rlctl prune`), then `rlctl resume`."
        return Transition(end, "paused", reason, failures)
    if end.state != "queued":
        return Transition(end, end.state, end.reason, failures)

    fault = replace(end, state="failed")
    if action and action.state == "paused":
        return Transition(fault, "paused", end.reason, failures)
    if end.cause == "out_of_memory":  # each retry has a smaller memory budget, so OOM retries are finite
        return Transition(fault, "queued", end.reason, failures)
    if failures >= settings.retries:
        reason = f"{end.reason}; given up after {failures} retries\nFix: `rlctl resume` tries again."
        return Transition(fault, "failed", reason, failures + 1)
    delay = settings.backoff_seconds * 2 ** min(failures - 1, _MAX_DOUBLINGS) if failures else 0.0
    reason = f"{end.reason}; retry {failures + 1} of {settings.retries}"
    if delay:
        reason += f", after {duration(delay)}"
    return Transition(fault, "queued", reason, failures + 1, delay)
