"""The entry point of an agent's host, which loads the agent and forks a supervisor for each episode."""

import gc
import os
import sys
from pathlib import Path

from rlctl.engine.common.working_copy import Original
from rlctl.engine.rollout.agents.programs import Command, Function, Program
from rlctl.engine.rollout.agents.supervisor import supervise
from rlctl.system.fork_host import connect, fork_on_request, send
from rlctl.system.user_code import format_user_error


def main() -> None:
    connection, settings = connect()
    os.environ.clear()
    os.environ.update(settings["variables"])
    program: Program
    try:
        original = Original(Path(settings["code"]), Path(settings["source"]))
        if settings["command"]:
            program = Command(settings["command"])
        else:
            original.restore(Path(settings["folder"]))
            program = Function(settings["file"], settings["function"])
            program.preload(Path(settings["folder"]))
    except BaseException as error:
        send(connection, error=format_user_error(error))
        return
    sys.stdout.flush()
    gc.collect()
    gc.freeze()  # else a fork's first collection would copy every page that holds an object
    send(connection, value=None)
    fork_on_request(connection, lambda episode: supervise(episode, program, original))


if __name__ == "__main__":
    main()
