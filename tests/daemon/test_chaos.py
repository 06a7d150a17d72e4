"""A short version of the chaos benchmark."""

import itertools

from benchmarks import chaos


def test_a_run_with_each_part_killed_ends_as_an_unbroken_one(own_rlctl, tmp_path, monkeypatch):
    for name in ("RLCTL_HOME", "PYTHONPATH"):
        monkeypatch.setenv(name, own_rlctl.environment[name])
    own_rlctl("daemon", "start", "--cpus=2")
    kinds = ["reward", "daemon", "checkpoint", "ray"]
    report = chaos.campaign(
        tmp_path, itertools.cycle(kinds), len(kinds), seed=1, overrides=["train.steps=36"]
    )
    assert sum(report["kills"].values()) == len(kinds)
    assert "lost_ray" in report["causes"]
    own_rlctl.close()
    assert own_rlctl.processes() == []
