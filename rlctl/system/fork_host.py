"""The host's side of a fork host. `rlctl.engine.common.fork_host` is the driver's side."""

import json
import os
import signal
import socket
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from rlctl.system.user_code import die_with_the_parent


def connect() -> tuple[socket.socket, dict[str, Any]]:
    """Return the connection to the driver, and the settings that the driver sent on it."""
    die_with_the_parent()
    connection = socket.socket(fileno=int(sys.argv[1]))
    return connection, json.loads(connection.makefile("rb").readline())


def send(connection: socket.socket, **message: Any) -> None:
    connection.sendall(json.dumps(message, default=str).encode() + b"\n")


def fork_on_request(connection: socket.socket, serve: Callable[[socket.socket], NoReturn]) -> None:
    """Call `serve` in a new fork for each socket that the driver sends. It must first send its process id."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while files := socket.recv_fds(connection, 1, 1)[1]:
        with socket.socket(fileno=files[0]) as fork_connection:
            if not os.fork():
                connection.close()
                serve(fork_connection)
