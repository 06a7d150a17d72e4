"""A process that loads one `[[tool]]` table of the user's, and forks for each socket that it is sent.

So a call that hangs or crashes takes nothing else with it, and no episode sees another's state. On its socket
a fork says its id, and then answers a JSON line with another.
"""

import json
import os
import signal
import socket
import sys
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NoReturn, cast

from rlctl.engine.rollout.tools.adapters import Adapter, Environment
from rlctl.system.user_code import blame, die_with_the_parent

if TYPE_CHECKING:
    from rlctl.config.schema.tool import Tool


def _load(settings: "Tool") -> Adapter:
    """Imports only what this type of tool needs."""
    if settings.type == "environment":
        return Environment(settings)
    if settings.type == "python":
        from rlctl.engine.rollout.tools.functions import Function

        return Function(settings)
    from rlctl.engine.rollout.tools.verl import Verl

    assert settings.type == "verl"
    return Verl(settings)


def _say(line: socket.socket, **message: Any) -> None:
    line.sendall(json.dumps(message, default=str).encode() + b"\n")


def _serve(adapter: Adapter, line: socket.socket) -> NoReturn:
    try:
        die_with_the_parent()
        os.setpgid(0, 0)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        if numpy_random := sys.modules.get("numpy.random"):  # Python's own does this by itself
            numpy_random.seed()
        _say(line, value=os.getpid())
        for request in line.makefile("rb"):
            method, *arguments = json.loads(request)
            try:
                _say(line, value=getattr(adapter, method)(*arguments))
            except BaseException as error:
                _say(line, error=blame(error))
        sys.stdout.flush()
    finally:
        os.killpg(os.getpid(), signal.SIGKILL)  # with whatever it started
        os._exit(0)


def main() -> None:
    die_with_the_parent()
    line = socket.socket(fileno=int(sys.argv[1]))
    try:
        settings = json.loads(line.makefile("rb").readline())
        adapter = _load(cast("Tool", SimpleNamespace(**settings)))
    except BaseException as error:
        _say(line, error=blame(error))
        return
    _say(line, value=adapter.schemas)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while files := socket.recv_fds(line, 1, 1)[1]:
        with socket.socket(fileno=files[0]) as own:
            if not os.fork():
                line.close()
                _serve(adapter, own)


if __name__ == "__main__":
    main()
