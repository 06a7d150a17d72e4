"""Runs an engine job in a subprocess, so that torch and the user's code stay out of the calling process."""

import contextlib
import json
import os
import select
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from rlctl.errors import RlctlError, from_status
from rlctl.system import terminal
from rlctl.system.environment import Environment, python
from rlctl.system.locks import is_locked
from rlctl.system.paths import Home
from rlctl.system.warm.servers import FOLDER_VARIABLE
from rlctl.text.display import plain
from rlctl.text.redaction import RedactedStream

QUIET_SECONDS = 3600
"""How long a job that nobody can interrupt may take."""
_WARM_JOBS = ("check", "layout", "export", "serve")
"""The jobs that start from the fork server. The others need no torch, or exist to test its import."""
_POLL_SECONDS = 0.1
_READ_BYTES = 2**20  # at least what a pipe holds
_TAIL_CHARACTERS = 2000


def run_job(name: str, environment: Environment, *, quiet: bool = False, **request: Any) -> Any:
    """Run a job, and return its result. What it prints goes to stderr or, if `quiet`, only into an error.

    In both cases its secrets are redacted, and its control characters are escaped.
    """
    with tempfile.TemporaryDirectory(prefix="rlctl-job-") as scratch:
        folder = Path(scratch)
        tail = ""
        (folder / "request.json").write_text(json.dumps(msgspec.to_builtins(request)))
        with _started(name, folder, environment, quiet=quiet) as job:
            deadline = time.monotonic() + QUIET_SECONDS
            for text in _output(job, RedactedStream(environment.redact)):
                if not quiet:
                    print(plain(text), end="", file=sys.stderr, flush=True)
                elif time.monotonic() < deadline:
                    tail = (tail + plain(text))[-_TAIL_CHARACTERS:]
                else:
                    raise RlctlError(name, "it took over an hour", "Run it on the daemon's host.")
        if not (folder / "result.json").exists():
            cause = f"its process ended with status {job.returncode}\n{tail}".strip()
            raise RlctlError(name, cause, "See what it printed above.")
        result = json.loads((folder / "result.json").read_bytes())
    if "error" in result:
        exit_status, *texts = result["error"]
        raise from_status(exit_status, *map(environment.redact, texts))
    return result["value"]


@contextlib.contextmanager
def _started(
    name: str, folder: Path, environment: Environment, *, quiet: bool
) -> Iterator["subprocess.Popen[bytes]"]:
    """Start the job's process, and kill it when the block ends."""
    variables = environment.with_secrets()
    descriptors = []
    with contextlib.ExitStack() as cleanup:
        if not quiet and os.isatty(2):
            screen = os.dup(2)
            cleanup.callback(os.close, screen)
            variables[terminal.VARIABLE] = str(screen)
            descriptors.append(screen)
        if name in _WARM_JOBS and is_locked(Home.current().lock):  # only a daemon can stop the fork server
            variables[FOLDER_VARIABLE] = str(Home.current().sockets())
            withheld = dict.fromkeys(environment.secrets, "")
            msgspec.structs.replace(environment, secrets=withheld).write(folder / "environment.json")
        arguments = name, str(os.getpid()), str(folder)
        job = subprocess.Popen(
            python("rlctl.engine.jobs", *arguments, interpreter=environment.interpreter),
            stdin=subprocess.DEVNULL if quiet else None,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=variables,
            pass_fds=descriptors,
        )
        cleanup.enter_context(job)
        try:
            yield job
        except KeyboardInterrupt:
            with contextlib.suppress(subprocess.TimeoutExpired):
                job.wait(0.25)  # the job got Ctrl-C too, and restores the cursor that its bar hid
            raise
        finally:
            job.kill()
            job.wait()


def _output(job: "subprocess.Popen[bytes]", stream: RedactedStream) -> Iterator[str]:
    """Yield what the job prints, until it exits. While it is silent, this yields empty text at intervals.

    This does not wait for the end of the pipe, since a process that the job left behind may keep it open.
    """
    assert job.stdout
    readable = select.poll()
    readable.register(job.stdout, select.POLLIN)
    running = True
    while running:
        running = job.poll() is None  # before the read, so that the last read gets all that is left
        data = b""
        if readable.poll(1000 * _POLL_SECONDS if running else 0):
            data = os.read(job.stdout.fileno(), _READ_BYTES)
            if not data:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    job.wait(_POLL_SECONDS)
        yield stream.feed(data)
    yield stream.finish()
