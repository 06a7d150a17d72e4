"""Runs an MCP server's command, and kills its process group when the server or the driver ends.

The SDK starts this module as the leader of a new group. It would leave a server's children running.
"""

import os
import signal
import subprocess
import sys

from rlctl.system.user_code import die_with_the_parent


def _kill_group(*_: object) -> None:
    os.killpg(os.getpid(), signal.SIGKILL)


def main() -> None:
    driver, *command = sys.argv[1:]
    signal.signal(signal.SIGTERM, _kill_group)
    die_with_the_parent(signal.SIGTERM)
    try:
        if os.getppid() == int(driver):
            subprocess.call(command)
    except OSError as error:
        print(f"{command[0]}: {error.strerror}", file=sys.stderr, flush=True)
    finally:
        _kill_group()


if __name__ == "__main__":
    main()
