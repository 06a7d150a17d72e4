"""Samplers on devices of their own, as Ray actors."""

import os
import signal
from pathlib import Path

from tests.support import local
from tests.support.cli import GATED_REWARD, Gate, pid_of, until
from tests.support.recipes import write_recipe
from tests.support.reference import distance
from tests.support.tracked import warnings


def test_a_killed_sampler_is_replaced_within_the_attempt_and_changes_no_bit(rlctl, model, tmp_path):
    gate = Gate(tmp_path / "gate")
    recipe = write_recipe(tmp_path, model, GATED_REWARD, reward=gate.reward, train={"steps": 4})
    run = rlctl.queue(recipe, "rollout.devices_per_node=1")
    for step in (1, 2):
        gate.wait_until_held_at(step)
        before = rlctl.reach(run, state="running")
        os.kill(pid := pid_of(before, "sampler"), signal.SIGKILL)
        gate.allow(step)
        until(lambda pid=pid: pid_of(rlctl.show(run), "sampler") != pid)
        assert pid_of(rlctl.show(run), "trainer") == pid_of(before, "trainer")
    gate.allow(9)
    shown = rlctl.json("wait", run)
    assert rlctl.causes(run) == [""]
    assert sum("sampler 0" in text for text in warnings(rlctl, run)) == 2
    assert distance(local.read_checkpoint(Path(shown["dir"]), 4), local.run(recipe).tensors(4)) == 0
