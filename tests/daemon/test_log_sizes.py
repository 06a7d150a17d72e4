"""The logs of the daemon and of Ray do not grow for ever."""

import os
import subprocess

from rlctl.system import ray_logs
from tests.support.cli import free_port, until
from tests.support.recipes import write_recipe

FLOOD = """
    import logging, os
    from rlctl.daemon.api.service import Service

    def stop(self, how, stop=Service.stop):
        for number in range(20):
            logging.info("%d %s", number, "x" * 2**20)
        os.write(2, b"last words\\n")
        stop(self, how)

    Service.stop = stop
"""


def test_the_daemons_log_is_rotated_with_all_that_the_daemon_prints(cold_rlctl):
    cold_rlctl.patch_daemon(FLOOD)
    cold_rlctl("daemon", "start")
    cold_rlctl("daemon", "stop")
    logs = sorted(cold_rlctl.home.root.glob("daemon.log*"))
    assert [log.name for log in logs] == ["daemon.log", "daemon.log.1"]
    assert all(log.stat().st_size <= 2**23 and log.stat().st_mode & 0o777 == 0o600 for log in logs)
    assert "INFO 19 x" in logs[0].read_text() and "last words" in logs[0].read_text()


def test_a_restarted_rays_logs_are_pruned_too(cold_rlctl):
    """A daemon with `--head` starts Ray at once."""
    cold_rlctl("daemon", "start", f"--head=127.0.0.1:{free_port()}", "--cpus=1")
    cold_rlctl("nodes")
    cold_rlctl("daemon", "stop", "--all")
    cold_rlctl("daemon", "start")
    cold_rlctl("nodes")
    (logs,) = cold_rlctl.home.sockets().glob("ray/session_2*/logs")
    for number in range(ray_logs.KEPT_FILES + 1):
        (logs / f"runtime_env_setup-{number}.log").touch()
    os.utime(oldest := logs / "runtime_env_setup-0.log", (0, 0))
    ray_logs.prune(cold_rlctl.home.sockets())
    assert not oldest.exists()


def test_an_attempt_deletes_the_oldest_logs_of_rays_dead_processes(rlctl, finished, model, tmp_path):
    logs = rlctl.home.sockets() / "ray/session_latest/logs"
    (ended := subprocess.Popen(["true"])).wait()
    old = [logs / f"worker-{number:056x}-01000000-{ended.pid}.out" for number in range(600)]
    living = logs / f"python-core-worker-{0:056x}_{os.getpid()}.log"
    for age, path in enumerate([living, *old]):
        path.touch()
        os.utime(path, (age, age))
    old[-1].touch()  # so it is the newest, however many logs the other tests have left
    rlctl.queue(write_recipe(tmp_path, model))
    until(lambda: not old[99].exists())
    assert not old[0].exists() and old[-1].exists() and living.exists() and (logs / "raylet.out").exists()
