"""The local sandbox: fork servers run the programs, whose standard streams are in-memory files."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

from rlctl.config.schema.tool import Sandbox
from rlctl.engine.sandbox import verdicts
from rlctl.engine.sandbox.program import VARIABLES
from rlctl.engine.sandbox.results import ProgramResult, SandboxDown, Verdict
from rlctl.engine.sandbox.suites import Statements, Streams, Suite
from rlctl.system.environment import matching, python

_TRIES = 3
_GRACE_SECONDS = 60.0
_LIMITS = {"isolation", "timeout_seconds", "memory_mib", "max_processes", "max_output_mib"}


class Preload(NamedTuple):
    """A call that each fork server makes before its first program. Programs inherit what the call loaded."""

    function: str
    """The function, as `module:name`."""
    argument: Any
    """A JSON value, which every program can read."""


class _ForkServerClient:
    def __init__(self, settings: Sandbox, preload: Preload | None) -> None:
        self._connection, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._connection.settimeout(settings.timeout_seconds + _GRACE_SECONDS)
        limits, path = settings.model_dump_json(include=_LIMITS), os.pathsep.join(filter(None, sys.path))
        with theirs:
            self._process = subprocess.Popen(
                python("rlctl.engine.sandbox.fork_server", str(theirs.fileno()), limits, json.dumps(preload)),
                stdin=(empty := _memory_file("")),  # like a program's streams, these can seek
                stdout=empty,
                stderr=empty,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
                env=VARIABLES | matching("LD_LIBRARY_PATH", "TMPDIR") | {"PYTHONPATH": path},
            )
        empty.close()

    def submit(self, files: list[int]) -> None:
        socket.send_fds(self._connection, [b"1"], files)

    def receive(self) -> dict[str, Any]:
        message: dict[str, Any] = json.loads(self._connection.recv(2**16) or '{"error": "its process died"}')
        if "error" in message:
            raise SandboxDown(message["error"])
        return message

    def close(self) -> None:
        """Stop the fork server, which first kills its program."""
        with contextlib.suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)
        try:
            self._process.wait(5)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        self._connection.close()


def _memory_file(text: str) -> IO[bytes]:
    file = os.fdopen(os.memfd_create("sandbox"), "w+b")
    file.write(text.encode(errors="backslashreplace"))
    file.seek(0)
    return file


class LocalSandbox:
    """Runs programs on this machine. It is thread-safe."""

    def __init__(self, settings: Sandbox, preload: Preload | None = None) -> None:
        self._settings, self._closed = settings, False
        self._preload = preload
        self._idle: list[_ForkServerClient] = []
        self._alive: set[_ForkServerClient] = set()
        self.name = ""
        """A description of the isolation, which is known once a program has run."""

    def close(self) -> None:
        self._closed = True
        for server in list(self._alive):
            server.close()

    def run(self, code: str, stdin: str = "", *, eager: bool = False) -> ProgramResult:
        """Run a script. `eager` line-buffers its output, so that a program that is killed loses none."""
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

    def _run(self, jobs: list[dict[str, Any]], stdin: str = "") -> list[ProgramResult]:
        """Run jobs, with retries. A SIGKILL that no limit caused mostly comes from outside the sandbox."""
        for _ in range(_TRIES - 1):
            with contextlib.suppress(SandboxDown):
                results = self._run_once(jobs, stdin)
                if all(result.limit or result.status != -signal.SIGKILL for result in results):
                    return results
        return self._run_once(jobs, stdin)

    def _run_once(self, jobs: list[dict[str, Any]], stdin: str) -> list[ProgramResult]:
        """Run one job, or two jobs at once with a socket between them."""
        try:
            with contextlib.ExitStack() as stack:
                servers = [stack.enter_context(self._acquire_server()) for _ in jobs]
                ends = [stack.enter_context(end) for end in socket.socketpair()] if len(jobs) == 2 else []
                outputs = []
                for index, (server, job) in enumerate(zip(servers, jobs, strict=True)):
                    contents = (stdin, "", "", json.dumps(job))
                    files = [stack.enter_context(_memory_file(text)) for text in contents]
                    bridge = [ends[index].fileno()] if ends else []
                    server.submit([file.fileno() for file in files] + bridge)
                    outputs.append(files[1:3])
                for end in ends:
                    end.close()
                return [self._result(server.receive(), *outputs[i]) for i, server in enumerate(servers)]
        except OSError as error:
            raise SandboxDown(str(error)) from error

    def _result(self, outcome: dict[str, Any], stdout: IO[bytes], stderr: IO[bytes]) -> ProgramResult:
        max_bytes = self._settings.max_output_mib * 2**20
        data = [os.pread(file.fileno(), min(max_bytes, file.seek(0, 2)), 0) for file in (stdout, stderr)]
        full = outcome["status"] == -signal.SIGXFSZ or max_bytes in map(len, data)
        out, err = (output.decode(errors="replace") for output in data)
        return ProgramResult(
            out, err, outcome["status"], "output" if full else "time" if outcome["timed_out"] else ""
        )

    @contextlib.contextmanager
    def _acquire_server(self) -> Iterator[_ForkServerClient]:
        if self._closed:
            raise SandboxDown("it has been closed")
        try:
            server, is_new = self._idle.pop(), False
        except IndexError:
            self._alive.add(server := _ForkServerClient(self._settings, self._preload))
            is_new = True
        try:
            if is_new:
                self.name = server.receive()["name"]
            yield server
        except BaseException:
            for suspect in (server, *self._drain()):  # what killed one server may have killed them all
                self._alive.discard(suspect)
                suspect.close()
            raise
        self._idle.append(server)

    def _drain(self) -> Iterator[_ForkServerClient]:
        with contextlib.suppress(IndexError):
            while True:
                yield self._idle.pop()
