"""The scheduler, by example and on seeded random clusters."""

import dataclasses
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rlctl.daemon.scheduling.scheduler import Job, Machine, schedule
from rlctl.system.resources import Demand, Slots
from tests.support.refusals import assert_names

GPU, OTHER_GPU = Machine("gpu", Slots(16, 4)), Machine("other", Slots(16, 4))
CPU, NPU = Machine("cpu", Slots(16)), Machine("npu", Slots(16, 0, 8))


def job(id, gpus, at, count=1, **fields):
    return Job(id, Demand(Slots(1, gpus), count, max(gpus, 1)), queued_at=at, **fields)


def test_each_kind_of_run_goes_to_its_kind_of_node_and_a_cpu_run_leaves_accelerators_alone():
    jobs = [job("c", 0, 1), job("g", 2, 2), Job("n", Demand(Slots(1, 0, 8), 1, 8))]
    assert schedule(jobs, [GPU, NPU, CPU], {}).start == {"c": ["cpu"], "g": ["gpu"], "n": ["npu"]}


def test_small_runs_are_packed_and_a_run_gets_all_its_nodes_or_none():
    decision = schedule([job("a", 1, 1), job("b", 1, 2), job("wide", 4, 3, count=2)], [GPU, OTHER_GPU], {})
    assert decision.start == {"a": ["gpu"], "b": ["gpu"]}
    assert_names(decision.waiting["wide"], "nodes", 2, 1)


def test_a_small_run_fills_a_gap_and_leaves_it_when_the_large_one_can_start():
    old, large, small = job("old", 3, 1, nodes=["gpu"]), job("large", 4, 2), job("small", 1, 3)
    first = schedule([old, large, small], [GPU], {})
    assert (first.start, first.preempt) == ({"small": ["gpu"]}, {})
    assert_names(first.waiting["large"], "GPUs", 4, 1)

    second = schedule([large, dataclasses.replace(small, nodes=["gpu"]), job("late", 1, 4)], [GPU], {})
    assert (second.start, list(second.preempt)) == ({}, ["small"])


def test_a_higher_priority_preempts_no_more_than_it_needs_and_the_lowest_first():
    running = [
        job(id, 1, at, nodes=["gpu"], priority=priority)
        for at, (id, priority) in enumerate([("low", -1), ("a", 0), ("b", 0), ("high", 9)])
    ]
    assert list(schedule([*running, job("new", 2, 9, priority=1)], [GPU], {}).preempt) == ["b", "low"]
    assert schedule([*running, job("new", 4, 9, priority=1)], [GPU], {}).preempt == {}


def test_nobody_else_is_preempted_for_resources_that_are_already_being_freed():
    jobs = [
        job("a", 4, 1, nodes=["gpu"], leaving=True),
        job("b", 4, 2, nodes=["other"]),
        job("new", 4, 3, priority=1),
    ]
    decision = schedule(jobs, [GPU, OTHER_GPU], {})
    assert (decision.start, decision.preempt) == ({}, {})


def test_a_run_that_the_nodes_could_never_hold_says_so_and_holds_up_no_other():
    decision = schedule([job("huge", 8, 1), job("small", 1, 2)], [GPU], {})
    assert_names(decision.waiting["huge"], "join", "GPUs", 8, 4)
    assert list(decision.start) == ["small"]
    assert_names(schedule([job("small", 1, 2)], [], {}).waiting["small"], "join", "GPUs", 1, 0)


def test_a_failing_node_is_used_only_by_a_run_that_cannot_do_without_it():
    machines = [dataclasses.replace(GPU, avoided=True), OTHER_GPU]
    assert schedule([job("a", 4, 1), job("b", 4, 2)], machines, {}).start == {"a": ["other"]}
    assert schedule([job("wide", 4, 1, count=2)], machines, {}).start == {"wide": ["gpu", "other"]}


def test_a_drained_node_loses_its_runs_and_gets_none():
    decision = schedule(
        [job("a", 1, 1, nodes=["gpu"]), job("b", 1, 2)], [dataclasses.replace(GPU, drained=True)], {}
    )
    assert (decision.start, list(decision.preempt)) == ({}, ["a"])
    assert_names(decision.preempt["a"], "gpu", "drain")


def test_resources_are_reserved_for_a_run_that_backs_off():
    assert schedule([job("a", 4, 1, backing_off=True), job("b", 1, 2)], [GPU], {}).start == {}


def test_an_owners_small_runs_do_not_keep_their_large_one_from_the_cap():
    own = [job("a", 1, 1, nodes=["gpu"], owner="x"), job("b", 2, 2, owner="x"), job("c", 1, 3, owner="x")]
    decision = schedule([*own, job("d", 1, 4, owner="y")], [GPU], {"x": 2})
    assert list(decision.start) == ["d"]
    assert_names(decision.waiting["c"], "cap", 2)


def random_demand(chance):
    devices = chance.choice([1, 1, 1, 2, 4])
    each = chance.choice(
        [Slots(devices), Slots(devices, devices), Slots(devices, devices), Slots(1, 0, devices)]
    )
    return Demand(each, chance.choice([1, 1, 1, 2, 3]), devices)


class World:
    """Runs take time, lose none when preempted, and take a tick to leave. Every tick is checked."""

    def __init__(self, chance):
        totals = [Slots(8, 4), Slots(4, 4), Slots(4), Slots(4, 0, 4)]
        self.machines = [
            Machine(str(n), chance.choice(totals), avoided=chance.random() < 0.2)
            for n in range(chance.randint(1, 6))
        ]
        self.caps, self.chance = {"capped": chance.randint(2, 12)}, chance
        self.jobs, self.work, self.arrivals = {}, {}, 0

    def arrive(self, priority=0):
        self.arrivals += 1
        new = Job(
            str(self.arrivals),
            random_demand(self.chance),
            priority,
            self.arrivals,
            self.chance.choice(["capped", "free"]),
        )
        able = sum(machine.total.holds(new.demand.each) for machine in self.machines)
        if able >= new.demand.nodes and new.demand.devices <= self.caps.get(new.owner, 99):
            self.jobs[new.id], self.work[new.id] = new, self.chance.randint(1, 5)

    def tick(self):
        decision = schedule(list(self.jobs.values()), self.machines, self.caps)
        queued = {id for id, entry in self.jobs.items() if not entry.nodes}
        assert sorted([*decision.start, *decision.waiting]) == sorted(queued)
        assert not queued & set(decision.preempt)
        for id, nodes in decision.start.items():
            assert len(set(nodes)) == self.jobs[id].demand.nodes
            self.jobs[id] = dataclasses.replace(self.jobs[id], nodes=nodes)
        running = [entry for entry in self.jobs.values() if entry.nodes]
        for machine in self.machines:
            assert machine.total.holds(
                sum((entry.demand.each for entry in running if machine.name in entry.nodes), Slots())
            )
        assert (
            sum(entry.demand.devices for entry in running if entry.owner == "capped") <= self.caps["capped"]
        )

        for entry in running:
            self.work[entry.id] -= 1
            if not self.work[entry.id]:
                del self.jobs[entry.id]
            elif entry.leaving:
                self.jobs[entry.id] = dataclasses.replace(entry, nodes=(), leaving=False)
            elif entry.id in decision.preempt:
                assert any(rank(self.jobs[id]) < rank(entry) for id in decision.waiting)
                self.jobs[entry.id] = dataclasses.replace(entry, leaving=True)


def rank(job):
    return -job.priority, job.queued_at


@settings(derandomize=True, max_examples=150, database=None, deadline=None)
@given(st.integers(0, 2**32))
def test_no_node_or_cap_is_ever_over_committed_whatever_the_priorities(seed):
    world = World(chance := random.Random(seed))
    for _ in range(30):
        for _ in range(chance.randint(0, 3)):
            world.arrive(chance.randint(-1, 1))
        if world.jobs:
            id = chance.choice(list(world.jobs))
            world.jobs[id] = dataclasses.replace(world.jobs[id], priority=chance.randint(-1, 1))
        world.tick()


@pytest.mark.parametrize("seed", range(40))
def test_no_run_is_starved_by_an_endless_stream_of_later_ones(seed):
    world = World(random.Random(seed))
    for _ in range(12):
        world.arrive()
    first = set(world.jobs)
    # One after the other, each after the longest that later runs can take to free its resources or its cap.
    for _ in range(sum(world.work.values()) + 7 * len(first)):
        for _ in range(3 * (len(world.jobs) < 40)):
            world.arrive()
        world.tick()
    assert not first & set(world.jobs)
