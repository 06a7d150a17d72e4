"""What becomes of a run when an attempt has ended. A pure function."""

from msgspec.structs import replace

from rlctl.config.schema.recovery import Recovery
from rlctl.daemon.store.transitions import RequestedAction, Transition
from rlctl.run.events import Ended
from rlctl.text.display import duration

_MOST_DOUBLINGS = 5


def next_transition(
    end: Ended, wish: RequestedAction | None, failures: int, settings: Recovery
) -> Transition:
    """An `end` with the state `queued` is a fault of the machine. `failures` counts those before it."""
    if wish and wish.state == "cancelled" and end.state != "succeeded":
        return Transition(Ended("cancelled", cause="requested"), "cancelled", "", failures)
    if wish and wish.state == "queued" and end.cause == "requested":
        return Transition(
            Ended("paused", wish.reason, cause="preempted"), "queued", f"preempted: {wish.reason}", failures
        )
    if end.cause == "disk_full":
        reason = f"the disk is full ({end.reason})\nFix: Make room (`rlctl prune`), then `rlctl resume`."
        return Transition(end, "paused", reason, failures)
    if end.state != "queued":
        return Transition(end, end.state, end.reason, failures)

    fault = replace(end, state="failed")
    if wish and wish.state == "paused":
        return Transition(fault, "paused", end.reason, failures)
    if end.cause == "out_of_memory":  # each try has a smaller budget, so these end by themselves
        return Transition(fault, "queued", end.reason, failures)
    if failures >= settings.retries:
        reason = f"{end.reason}; given up after {failures} retries\nFix: `rlctl resume` tries again."
        return Transition(fault, "failed", reason, failures + 1)
    delay = settings.backoff_seconds * 2 ** min(failures - 1, _MOST_DOUBLINGS) if failures else 0.0
    when = f", after {duration(delay)}" if delay else ""
    return Transition(
        fault,
        "queued",
        f"{end.reason}; retry {failures + 1} of {settings.retries}{when}",
        failures + 1,
        delay,
    )
