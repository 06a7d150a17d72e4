"""Pruning Ray's logs while Ray's other processes change the folder."""

import os

from rlctl.system import ray_logs


def test_logs_are_pruned_while_a_starting_worker_replaces_the_link_to_the_session(tmp_path, monkeypatch):
    logs, link = tmp_path / "ray/session_1/logs", tmp_path / "ray/session_latest"
    (logs / "events").mkdir(parents=True)
    link.symlink_to(logs.parent)
    for number in range(ray_logs.KEPT_FILES + 3):
        (logs / "events" / f"runtime_env_setup-{number}.log").touch()
    scandir = os.scandir

    def scandir_without_the_link(path):
        if str(path).endswith("events"):
            link.unlink(missing_ok=True)
        return scandir(path)

    monkeypatch.setattr(os, "scandir", scandir_without_the_link)
    ray_logs.prune(tmp_path)
    assert len(list((logs / "events").iterdir())) == ray_logs.KEPT_FILES
