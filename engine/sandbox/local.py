"""The local sandbox: programs are forks of wardens, and their streams are files in memory."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator
from typing import IO, Any

from rlctl.config.schema.tool import Sandbox
from rlctl.engine.sandbox import verdicts
from rlctl.engine.sandbox.program import VARIABLES
from rlctl.engine.sandbox.results import Result, SandboxDown, Verdict
from rlctl.engine.sandbox.suites import Statements, Streams, Suite
from rlctl.system.environment import matching, python

_TRIES = 3
_PATIENCE_SECONDS = 60.0
_LIMITS = {"isolation", "timeout_seconds", "memory_mib", "max_processes", "max_output_mib"}


class _Warden:
    def __init__(self, settings: Sandbox) -> None:
        self._line, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._line.settimeout(settings.timeout_seconds + _PATIENCE_SECONDS)
        limits, path = settings.model_dump_json(include=_LIMITS), os.pathsep.join(filter(None, sys.path))
        with theirs:
            self._process = subprocess.Popen(
                python("rlctl.engine.sandbox.fork_server", str(theirs.fileno()), limits),
                stdin=(nothing := _memory_file("")),  # like a program's streams, these can seek
                stdout=nothing,
                stderr=nothing,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
                env=VARIABLES | matching("LD_LIBRARY_PATH", "TMPDIR") | {"PYTHONPATH": path},
            )
        nothing.close()

    def begin(self, files: list[int]) -> None:
        socket.send_fds(self._line, [b"1"], files)

    def answer(self) -> dict[str, Any]:
        message: dict[str, Any] = json.loads(self._line.recv(2**16) or '{"error": "its process died"}')
        if "error" in message:
            raise SandboxDown(message["error"])
        return message

    def close(self) -> None:
        """It ends its program first."""
        with contextlib.suppress(OSError):
            self._line.shutdown(socket.SHUT_RDWR)
        try:
            self._process.wait(5)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        self._line.close()


def _memory_file(text: str) -> IO[bytes]:
    file = os.fdopen(os.memfd_create("sandbox"), "w+b")
    file.write(text.encode(errors="backslashreplace"))
    file.seek(0)
    return file


class LocalSandbox:
    """For use from many threads."""

    def __init__(self, settings: Sandbox) -> None:
        self._settings, self._closed = settings, False
        self._idle: list[_Warden] = []
        self._living: set[_Warden] = set()
        self.name = ""
        """Known once a program has run."""

    def close(self) -> None:
        self._closed = True
        for warden in list(self._living):
            warden.close()

    def run(self, code: str, stdin: str = "", *, eager: bool = False) -> Result:
        """If `eager`, each line is written out at once, so that a program that is killed loses none."""
        return self._run([{"kind": "script", "code": code, "eager": eager}], stdin)[0]

    def test(self, code: str, suite: Suite) -> list[Verdict]:
        if isinstance(suite, Streams):
            return verdicts.of_streams(suite, lambda stdin: self.run(code, stdin))
        assert isinstance(suite, Statements)
        steps = [(step.source, step.is_test) for step in suite.steps]
        jobs: list[dict[str, Any]] = [
            {"kind": "solution", "code": code},
            {"kind": "tests", "takes": suite.takes, "steps": steps},
        ]
        return verdicts.of_statements(suite, *self._run(jobs))

    def _run(self, jobs: list[dict[str, Any]], stdin: str = "") -> list[Result]:
        """A SIGKILL that is not the warden's mostly comes from outside, and says little of the program."""
        for _ in range(_TRIES - 1):
            with contextlib.suppress(SandboxDown):
                results = self._run_once(jobs, stdin)
                if all(one.limit or one.status != -signal.SIGKILL for one in results):
                    return results
        return self._run_once(jobs, stdin)

    def _run_once(self, jobs: list[dict[str, Any]], stdin: str) -> list[Result]:
        """Two jobs run at once, with a line between them."""
        try:
            with contextlib.ExitStack() as stack:
                wardens, streams = [stack.enter_context(self._warden()) for _ in jobs], []
                ends = [*map(stack.enter_context, socket.socketpair())] if len(jobs) == 2 else []
                for index, (warden, job) in enumerate(zip(wardens, jobs, strict=True)):
                    files = [stack.enter_context(_memory_file(t)) for t in (stdin, "", "", json.dumps(job))]
                    warden.begin(
                        [*(file.fileno() for file in files), *(e.fileno() for e in ends[index:][:1])]
                    )
                    streams.append(files[1:3])
                for end in ends:
                    end.close()
                return [self._result(one.answer(), *own) for one, own in zip(wardens, streams, strict=True)]
        except OSError as error:
            raise SandboxDown(str(error)) from error

    def _result(self, outcome: dict[str, Any], stdout: IO[bytes], stderr: IO[bytes]) -> Result:
        most = self._settings.max_output_mib * 2**20
        data = [os.pread(file.fileno(), min(most, file.seek(0, 2)), 0) for file in (stdout, stderr)]
        full = outcome["status"] == -signal.SIGXFSZ or most in map(len, data)
        out, err = (one.decode(errors="replace") for one in data)
        return Result(
            out, err, outcome["status"], "output" if full else "time" if outcome["timed_out"] else ""
        )

    @contextlib.contextmanager
    def _warden(self) -> Iterator[_Warden]:
        if self._closed:
            raise SandboxDown("it has been closed")
        try:
            warden, is_new = self._idle.pop(), False
        except IndexError:
            self._living.add(warden := _Warden(self._settings))
            is_new = True
        try:
            if is_new:
                self.name = warden.answer()["name"]
            yield warden
        except BaseException:
            for one in (warden, *self._drain()):  # what killed one may have killed them all
                self._living.discard(one)
                one.close()
            raise
        self._idle.append(warden)

    def _drain(self) -> Iterator[_Warden]:
        with contextlib.suppress(IndexError):
            while True:
                yield self._idle.pop()
