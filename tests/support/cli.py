"""Drives a separate rlctl home through the real command line."""

import contextlib
import importlib
import io
import json
import os
import pty
import random
import select
import signal
import socket
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path
from unittest import mock

import msgspec
import psutil
import pytest

from rlctl.cli import app
from rlctl.client.connection import Client
from rlctl.client.staging import new_id
from rlctl.errors import BadInput
from rlctl.rpc import protocol
from rlctl.run.plan import Plan
from rlctl.system.environment import WARM, Environment
from rlctl.system.paths import Home
from rlctl.text.display import to_json
from tests.support.refusals import assert_names

_CHECKOUT = Path(__file__).parents[2]
_COMMAND_SECONDS = 300
# The tests set the last three for their own process. rlctl must choose them itself.
_NOT_IN_THE_SHELL = ("RLCTL_RUNS", "RLCTL_KEY", "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "GOMP_SPINCOUNT")

# Waits at the first completion of each step until the test allows that step, so tests need not race a run.
GATED_REWARD = """
    import itertools, pathlib, time, zlib

    calls = itertools.count()

    def compute_score(data_source, solution_str, ground_truth, extra_info, gate):
        step = next(calls) // 12 + 1
        while solution_str != ground_truth and step > int(pathlib.Path(gate).read_text() or 0):
            pathlib.Path(f"{gate}.reached").write_text(str(step))
            time.sleep(0.02)
        return zlib.crc32(solution_str.encode()) % 100 / 100
"""


class Gate:
    """For `GATED_REWARD`, in a recipe of 12 completions a step. Steps count from an attempt's start."""

    def __init__(self, path):
        self.path = path
        self.reward = [
            {"type": "python", "path": "reward.py", "timeout_seconds": 600, "kwargs": {"gate": str(path)}}
        ]
        self.allow(0)

    def allow(self, steps):
        self.path.write_text(str(steps))

    def close(self):
        """For the next attempt, whose steps count from 1 again."""
        self.allow(0)
        Path(f"{self.path}.reached").unlink(missing_ok=True)

    def wait_until_held_at(self, step):
        reached = Path(f"{self.path}.reached")
        until(lambda: reached.exists() and reached.read_text() == str(step))


def until(condition, seconds=180, pause=0.05):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it did not happen"
        time.sleep(pause)
    return result


def free_port():
    """The next one is free too, and neither is among those of Ray's workers."""
    while True:
        with contextlib.suppress(OSError), socket.socket() as first, socket.socket() as second:
            first.bind(("127.0.0.1", port := random.SystemRandom().randrange(20_000, 30_000)))
            second.bind(("127.0.0.1", port + 1))
            return port


def pid_of(shown, role):
    return next(worker["pid"] for worker in shown["workers"] if worker["role"] == role)


def without_timings(steps):
    measured = ("time/", "memory/", "tokens_per_s", "prefill_tokens", "eval/prefill_tokens", "speculation/")
    return [{name: value for name, value in step.items() if not name.startswith(measured)} for step in steps]


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def run_job_here(name, environment, *, quiet=False, **request):
    """In place of `run_job`, for a test that has no daemon, and so no process with torch imported."""
    job = importlib.import_module(f"rlctl.engine.jobs.{name}")
    return msgspec.to_builtins(job.run(**json.loads(msgspec.json.encode(request))))


@contextlib.contextmanager
def _time_limit(seconds):
    before = signal.signal(signal.SIGALRM, lambda *_: pytest.fail(f"the command took over {seconds} s"))
    signal.alarm(seconds)
    try:
        yield
    finally:
        signal.alarm(0)
        signal.signal(signal.SIGALRM, before)


class Cli:
    def __init__(self, folder, prefix=()):
        """`prefix` runs each command somewhere else, such as in a host of `hosts.py`."""
        self.prefix = prefix
        self.home, self.notes = Home(folder / "home"), folder / "network.txt"
        source = (Path(__file__).parent / "watchdog" / "sitecustomize.py").read_text()
        (folder / "watchdog").mkdir()
        (folder / "watchdog" / "sitecustomize.py").write_text(
            source.replace("NOTES = None", f"NOTES = {str(self.notes)!r}")
        )
        self.mark = str(folder / "watchdog")
        path = os.pathsep.join(filter(None, [str(_CHECKOUT), self.mark, os.environ.get("PYTHONPATH")]))
        self.environment = os.environ | {"RLCTL_HOME": str(self.home.root), "PYTHONPATH": path}
        for name in _NOT_IN_THE_SHELL:
            self.environment.pop(name, None)

    def patch_daemon(self, code):
        """Have each daemon of this home run some code first, such as to shorten a timeout."""
        with Path(self.mark, "sitecustomize.py").open("a") as file:
            file.write(f"if 'rlctl.daemon' in sys.orig_argv:\n    exec({textwrap.dedent(code)!r}, {{}})\n")

    def shell(self):
        """A context in which the test's own process has this home's variables."""
        return mock.patch.dict(os.environ, self.environment, clear=True)

    def start(self, *arguments, env=None, python=sys.executable, **options):
        command = [*self.prefix, python, "-m", "rlctl", *map(str, arguments)]
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.DEVNULL}
        return subprocess.Popen(command, env=self.environment | (env or {}), text=True, **streams | options)

    def __call__(self, *arguments, status=0, **options):
        """Run a command to its end, in the test's own process where that is possible.

        With `status=None`, any exit status is accepted.

        A command gets a process of its own if it has a prefix or options of `start`, or is run by a thread.
        """
        if options or self.prefix or threading.current_thread() is not threading.main_thread():
            done = self._run_apart(arguments, options)
        else:
            done = self._run_here(arguments)
        assert status in (None, done.returncode), done.stdout + done.stderr
        return done

    def _run_apart(self, arguments, options):
        process = self.start(*arguments, **options)
        try:
            out, err = process.communicate(timeout=_COMMAND_SECONDS)
        finally:
            process.kill()
        return subprocess.CompletedProcess(arguments, process.returncode, out, err)

    def _run_here(self, arguments):
        out, err = (io.TextIOWrapper(io.BytesIO(), "utf-8", "backslashreplace") for _ in range(2))
        with (
            self.shell(),
            _time_limit(_COMMAND_SECONDS),
            contextlib.redirect_stdout(out),
            contextlib.redirect_stderr(err),
        ):
            status = app.run([*map(str, arguments)])
        out.seek(0)
        err.seek(0)
        return subprocess.CompletedProcess(arguments, status, out.read(), err.read())

    def refuses(self, *arguments, at, naming=(), status=2, **options):
        """Expect an error whose place has `at` in it and that names some values. Returns its message."""
        message = self(*arguments, status=status, **options).stderr.partition("error: ")[2]
        assert_names(message.partition(": ")[0], at)
        assert_names(message, *naming)
        return message

    def in_terminal(self, *arguments, until_shown, then_type=""):
        """Run a command to a clean end in a pseudo-terminal, and return what it showed."""
        ours, theirs = pty.openpty()
        process = self.start(*arguments, stdin=theirs, stdout=theirs, stderr=theirs, env={"TERM": "xterm"})
        os.close(theirs)
        shown = b""
        try:
            with contextlib.suppress(OSError):  # reading fails once the command has closed its end
                while select.select([ours], [], [], 120)[0]:
                    shown += os.read(ours, 2**16)
                    if then_type and until_shown.encode() in shown:
                        os.write(ours, then_type.encode())
                        then_type = ""
            assert process.wait(10) == 0
        finally:
            process.kill()
            os.close(ours)
        assert until_shown.encode() in shown
        return shown.decode()

    def json(self, *arguments, **options):
        return json.loads(self(*arguments, "--json", **options).stdout)

    def submit(self, recipe, *overrides, **options):
        return self("submit", recipe, *(f"--set={item}" for item in overrides), **options).stdout.strip()

    def ask(self, request):
        """Ask the daemon without a command, and so without starting a daemon on demand."""
        with Client(self.home) as client:
            return client.ask(request)

    def show(self, run):
        """What `show --json` prints."""
        return json.loads(to_json(self.ask(protocol.GetRun(run))))

    def queue(self, recipe, *overrides, priority=0):
        """As `submit` does, but checked in the test's own process, and with one core for each worker."""
        from tests.support import local

        folder = local.stage(recipe, *overrides, into=recipe.parent / new_id())
        with self.shell():
            Environment.capture(Plan.read(folder.plan).recipe.env.set, ()).write(folder.environment)
        return self.ask(protocol.Submit([str(folder.root)], protocol.Queueing(priority)))[0].id

    def once(self, run, holds, seconds=180, pause=0.1):
        """Wait until a condition holds for `show`, and return its output. A failed run ends the wait."""

        def shown():
            found = self.show(run)
            if holds(found):
                return found
            assert found["state"] != "failed", found["reason"]
            return None

        return until(shown, seconds, pause)

    def reach(self, run, **fields):
        """Wait until `show` has these values, and return it. `attempts` is their number."""
        return self.once(
            run, lambda found: (found | {"attempts": len(found["attempts"])}).items() >= fields.items()
        )

    def causes(self, run):
        return [attempt["cause"] for attempt in self.show(run)["attempts"]]

    def cancel_active_runs(self):
        for run in self.ask(protocol.ListRuns()):
            if run.active:
                with contextlib.suppress(BadInput):  # it has ended meanwhile
                    self.ask(protocol.Steer(run.id, "cancel"))
        until(lambda: not any(run.active for run in self.ask(protocol.ListRuns())))

    def processes(self):
        """All that descend from this home's commands, found by a mark that is the tests' and not rlctl's."""
        found = set()
        for process in psutil.process_iter():
            try:
                if self.mark in process.environ().get("PYTHONPATH", ""):
                    found |= {process, *process.children(recursive=True)}
            except (psutil.Error, OSError):
                pass
        return [process for process in found if not is_gone(process)]

    def close(self):
        self("daemon", "stop", "--all", "--grace-seconds=0")


@contextlib.contextmanager
def running_daemon(folder, *options, warm=True):
    """A home whose daemon runs, with these options of `daemon start`, until the block ends."""
    cli = Cli(folder)
    if not warm:
        cli.environment[WARM] = "0"
    cli("daemon", "start", *options)
    try:
        yield cli
    finally:
        cli.close()
