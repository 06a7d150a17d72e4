"""Runs a served model's tools in a subprocess, so that the user's code stays out of the command."""

import contextlib
import itertools
import json
import socket
import subprocess
from functools import cached_property
from typing import Any, Self

from rlctl.errors import RlctlError, from_status
from rlctl.run.folder import RunFolder
from rlctl.system.environment import Environment, python
from rlctl.system.resources import DeviceNames

_EXIT_SECONDS = 5.0


class ToolProcess:
    """The client of `engine/jobs/chat_tools.py`, which ends when its socket closes."""

    def __init__(self, folder: RunFolder) -> None:
        self._environment = environment = Environment.read(folder.environment)
        self._output = folder.chat_output
        self._ids = itertools.count()
        self._socket, theirs = socket.socketpair()
        self._responses = self._socket.makefile("rb")
        arguments = str(folder.root), str(theirs.fileno())
        with theirs, self._output.open("ab") as output:
            self._process = subprocess.Popen(
                python("rlctl.engine.jobs.chat_tools", *arguments, interpreter=environment.interpreter),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=DeviceNames().variables() | environment.with_secrets(),  # tools hold no device
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the chat
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._responses.close()
        self._socket.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_SECONDS)
        self._process.kill()
        self._process.wait()
        self._output.unlink(missing_ok=True)  # what the tools printed is not redacted

    @cached_property
    def schemas(self) -> list[dict[str, Any]]:
        """The tools in OpenAI's form. This waits for them to load, and raises if one cannot."""
        schemas: list[dict[str, Any]] = self._receive()["schemas"]
        return schemas

    def call(self, name: str, arguments: dict[str, Any]) -> str:
        """Return a call's result, or the text of its error. Ctrl-C cancels the call."""
        id = next(self._ids)
        try:
            self._send(type="call", id=id, name=name, arguments=arguments)
            while True:
                response = self._receive()
                if response["id"] == id:  # a cancelled call may have answered too
                    return str(response["result"])
        except KeyboardInterrupt:
            self._send(type="cancel")
            raise

    def clear(self) -> None:
        """End the sessions of the tools that keep state."""
        self._send(type="clear")

    def _send(self, **message: object) -> None:
        try:
            self._socket.sendall(json.dumps(message).encode() + b"\n")
        except OSError:
            raise self._death() from None

    def _receive(self) -> dict[str, Any]:
        try:
            message: dict[str, Any] = json.loads(self._responses.readline())
        except (OSError, ValueError):
            raise self._death() from None
        if "error" in message:
            status, *texts = message["error"]
            raise from_status(status, *map(self._environment.redact, texts))
        return message

    def _death(self) -> RlctlError:
        printed = self._environment.redact(self._output.read_text(errors="replace"))[-2000:]
        return RlctlError(
            "tool", f"the process of the tools has died\n{printed}".strip(), "Start the chat again."
        )
