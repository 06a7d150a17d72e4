from hypothesis import given, settings
from hypothesis import strategies as st

from rlctl.daemon.scheduler import schedule
from rlctl.machine import Slots

slots = st.builds(Slots, st.integers(1, 8), st.integers(0, 4))


def test_a_small_run_does_not_overtake_a_large_one():
    queue = {"fits": Slots(1, 1), "large": Slots(1, 4), "small": Slots(1, 1)}
    decision = schedule(queue, Slots(8, 4), Slots(8, 4))
    assert decision.start == ["fits"]
    assert decision.waiting == {
        "large": "waiting for GPUs: 4 needed, 3 available",
        "small": "behind large in the queue",
    }


def test_a_run_that_no_longer_fits_the_daemon_holds_up_no_other():
    decision = schedule({"huge": Slots(1, 8), "small": Slots(1, 0)}, Slots(2, 0), Slots(2, 0))
    assert decision.start == ["small"]
    assert "needs more than this daemon has" in decision.waiting["huge"]


@settings(derandomize=True, max_examples=100, database=None, deadline=None)
@given(st.lists(slots, max_size=8), slots)
def test_nothing_is_over_committed_and_every_run_starts_or_has_a_reason(demands, free):
    queue = {str(index): demand for index, demand in enumerate(demands)}
    decision = schedule(queue, Slots(8, 4), free)
    assert sum(queue[run].cpus for run in decision.start) <= free.cpus
    assert sum(queue[run].gpus for run in decision.start) <= free.gpus
    assert decision.start + list(decision.waiting) == list(queue)
