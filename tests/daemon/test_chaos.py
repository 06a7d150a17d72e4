"""A short version of the chaos benchmark."""

import itertools

from benchmarks.chaos.campaign import campaign


def test_a_run_with_each_part_killed_ends_as_an_unbroken_run_of_cold_processes(own_rlctl, tmp_path):
    own_rlctl("daemon", "start", "--cpus=2")
    kinds = ["reward or tool", "daemon", "checkpoint", "ray"]
    with own_rlctl.shell():
        report = campaign(
            tmp_path, ["grpo"], itertools.cycle(kinds), kills=4, steps=48, seed=1, most_workers=1
        )
    assert sum(report["kills"].values()) == 4
    assert "lost_ray" in report["causes"]
    own_rlctl.close()
    assert own_rlctl.processes() == []
