"""The entry point of a tool host, which loads one `[[tool]]` table and forks for each socket that it is sent.

So a call that hangs or crashes takes nothing else with it, and no episode sees another's state. A fork sends
its process id on its socket, and then responds to each request, in JSON lines.
"""

import json
import os
import signal
import socket
import sys
from types import SimpleNamespace
from typing import TYPE_CHECKING, NoReturn, cast

from rlctl.engine.rollout.tools.adapters import Adapter
from rlctl.engine.rollout.tools.environment import EnvironmentAdapter
from rlctl.system.fork_host import connect, fork_on_request, send
from rlctl.system.user_code import die_with_the_parent, format_user_error

if TYPE_CHECKING:
    from rlctl.config.schema.tool import Tool


def _load(settings: "Tool") -> Adapter:
    """Load a tool, importing only what its type needs."""
    if settings.type == "environment":
        return EnvironmentAdapter(settings)
    if settings.type == "python":
        from rlctl.engine.rollout.tools.functions import FunctionAdapter

        return FunctionAdapter(settings)
    from rlctl.engine.rollout.tools.verl import VerlAdapter

    assert settings.type == "verl"
    return VerlAdapter(settings)


def _serve(adapter: Adapter, connection: socket.socket) -> NoReturn:
    try:
        die_with_the_parent()
        os.setpgid(0, 0)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        if numpy_random := sys.modules.get("numpy.random"):  # Python's `random` reseeds itself after a fork
            numpy_random.seed()
        send(connection, value=os.getpid())
        for request in connection.makefile("rb"):
            method, *arguments = json.loads(request)
            try:
                send(connection, value=getattr(adapter, method)(*arguments))
            except BaseException as error:
                send(connection, error=format_user_error(error))
        sys.stdout.flush()
    finally:
        os.killpg(os.getpid(), signal.SIGKILL)  # this also kills the processes that the tool started
        os._exit(0)


def main() -> None:
    connection, settings = connect()
    try:
        adapter = _load(cast("Tool", SimpleNamespace(**settings)))
    except BaseException as error:
        send(connection, error=format_user_error(error))
        return
    send(connection, value=adapter.schemas)
    fork_on_request(connection, lambda fork_connection: _serve(adapter, fork_connection))


if __name__ == "__main__":
    main()
