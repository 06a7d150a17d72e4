"""A killed trainer is replaced within its attempt, where that is simple."""

import os
import signal
from pathlib import Path

from rlctl.config.schema.guard import BUILT_IN
from tests.support import local
from tests.support.cli import pid_of, until, without_timings
from tests.support.recipes import write_recipe
from tests.support.reference import distance

# A call waits while the file `hold` exists, and notes the process that it was made in.
HELD_REWARD = """
    import os, pathlib, time, zlib

    def compute_score(solution_str, ground_truth, folder, **_):
        folder = pathlib.Path(folder)
        if solution_str != ground_truth:  # the check's trial gives the row's own answer
            (folder / f"reward-{os.getpid()}").touch()
            while (folder / "hold").exists():
                (folder / "held").touch()
                time.sleep(0.01)
        return zlib.crc32(solution_str.encode()) % 100 / 100
"""


def held_recipe(folder, model, **tables):
    reward = {
        "type": "python",
        "path": "reward.py",
        "timeout_seconds": 600,
        "kwargs": {"folder": str(folder)},
    }
    guards = [{"name": name, "action": "off"} for name in BUILT_IN]
    return write_recipe(folder, model, HELD_REWARD, reward=[reward], guard=guards, **tables)


def kill_a_trainer_while_held(rlctl, run, folder, *, then_hold):
    """Returns the run as it was shown before the kill."""
    (folder / "hold").touch()
    (folder / "held").unlink(missing_ok=True)
    until((folder / "held").exists)
    before = rlctl.reach(run, state="running")
    os.kill(pid_of(before, "trainer"), signal.SIGKILL)
    # The driver notices at its next call to the trainer, and so must first get its rewards.
    (folder / "hold").unlink()
    if then_hold:
        until(lambda: "being replaced" in rlctl("logs", run).stdout, pause=0.02)
        (folder / "hold").touch()
    return before


def test_two_ranks_are_replaced_beside_the_same_driver_and_the_run_ends_bit_for_bit(rlctl, model, tmp_path):
    tables = {"train": {"steps": 12}, "checkpoint": {"every_steps": 2}, "algorithm": {"kl_coef": 0.1}}
    recipe = held_recipe(tmp_path, model, resources={"devices_per_node": 2}, **tables)
    run = rlctl.submit(recipe)
    until(lambda: rlctl.show(run)["checkpoints"], pause=0.02)
    before = kill_a_trainer_while_held(rlctl, run, tmp_path, then_hold=False)
    after = rlctl.reach(run, state="succeeded")

    assert len(after["attempts"]) == 1
    history = rlctl.json("events", run)
    first, second = (event["workers"] for event in history if event["kind"] == "started")
    assert second[0] == first[0] and first[0]["pid"] == pid_of(before, "driver")
    assert not {worker["pid"] for worker in first[1:]} & {worker["pid"] for worker in second[1:]}
    assert len([*tmp_path.glob("reward-*")]) == 1
    _, rewind = (event for event in history if event["kind"] == "rewind")
    assert rewind["step"] > 2 and "trainer 0" in rewind["loss"]
    assert rewind["loss"] in rlctl("events", run).stdout

    unbroken = rlctl.reach(rlctl.submit(recipe), state="succeeded")
    ours, theirs = (local.read_checkpoint(Path(detail["dir"]), 12) for detail in (after, unbroken))
    assert distance(ours, theirs) == 0
    ours, theirs = (without_timings(rlctl.json("metrics", detail["id"])) for detail in (after, unbroken))
    assert ours == theirs


def test_a_second_death_before_a_new_checkpoint_ends_the_attempt(rlctl, model, tmp_path):
    (tmp_path / "hold").touch()
    run = rlctl.submit(held_recipe(tmp_path, model, train={"steps": 2}))
    first = kill_a_trainer_while_held(rlctl, run, tmp_path, then_hold=True)
    until(lambda: pid_of(rlctl.show(run), "trainer") != pid_of(first, "trainer"))
    kill_a_trainer_while_held(rlctl, run, tmp_path, then_hold=False)
    rlctl.reach(run, state="succeeded")
    assert rlctl.causes(run) == ["lost_worker", ""]


def test_a_trainer_is_not_replaced_once_an_edit_allows_no_retries(rlctl, model, tmp_path):
    (tmp_path / "hold").touch()
    run = rlctl.submit(held_recipe(tmp_path, model, train={"steps": 3}))
    until((tmp_path / "held").exists)
    rlctl("set", run, "recovery.retries=0")
    kill_a_trainer_while_held(rlctl, run, tmp_path, then_hold=False)
    rlctl.reach(run, state="failed")
    assert rlctl.causes(run) == ["lost_worker"]


# The loss runs in the trainer, and makes the first save there fatal.
FATAL_SAVE = """
import os, signal

def loss(logprobs, advantages):
    from rlctl.engine.workers.parts.checkpoint_shards import CheckpointShards

    CheckpointShards.begin_save = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    return -logprobs * advantages
"""


def test_a_guard_stops_the_run_although_a_trainer_dies_in_the_last_save(rlctl, model, tmp_path):
    (tmp_path / "plugin.py").write_text(FATAL_SAVE)
    guard = {"metric": "grad_norm", "above": 0.0, "action": "stop"}
    tables = {"train": {"steps": 3}, "guard": [guard], "plugin": {"path": "plugin.py", "loss": "loss"}}
    run = rlctl.submit(write_recipe(tmp_path, model, **tables))
    rlctl.reach(run, state="failed")
    assert rlctl.causes(run) == ["guard"]
    assert [event["kind"] for event in rlctl.json("events", run)].count("started") == 1
