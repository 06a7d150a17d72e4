"""What follows an attempt, by its cause and by what was asked meanwhile."""

import pytest

from rlctl.config.schema.recovery import Recovery
from rlctl.daemon.scheduling.recovery import next_transition
from rlctl.daemon.store.transitions import RequestedAction
from rlctl.run.events import Ended

LOST = Ended("queued", "lost", cause="lost_node")
PAUSED = Ended("paused", cause="requested")


def test_the_wait_doubles_up_to_a_limit_and_the_budget_ends():
    failures, delays = 0, []
    while (
        after := next_transition(LOST, None, failures, Recovery(retries=9, backoff_seconds=1))
    ).state == "queued":
        failures, delays = after.failures, [*delays, after.delay]
    assert delays == [0, 1, 2, 4, 8, 16, 32, 32, 32]
    assert (after.state, after.attempt.cause) == ("failed", "lost_node")


@pytest.mark.parametrize(
    ("end", "requested", "state", "cause"),
    [
        (PAUSED, "queued", "queued", "preempted"),
        (Ended("queued", cause="out_of_memory"), None, "queued", "out_of_memory"),
        (Ended("queued", cause="preempted"), None, "failed", "preempted"),
        (Ended("paused", cause="guard"), "queued", "paused", "guard"),
        (Ended("paused", cause="disk_full"), "queued", "paused", "disk_full"),
        (Ended("failed", cause="error"), "paused", "failed", "error"),
        (Ended("failed", cause="error"), "cancelled", "cancelled", "requested"),
        (LOST, "paused", "paused", "lost_node"),
        (Ended("succeeded"), "cancelled", "succeeded", ""),
    ],
)
def test_with_no_retries_left(end, requested, state, cause):
    after = next_transition(end, requested and RequestedAction(requested), 0, Recovery(retries=0))
    assert (after.state, after.attempt.cause) == (state, cause)
