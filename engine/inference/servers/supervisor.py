"""Runs a server, and kills all its processes once it ends or its owner does, which closes standard input.

`python supervisor.py FOLDER COMMAND...` prints the server's process id, and at the end its exit status.
A server cannot be left to clean up after itself: after SIGKILL its children hold on to their devices.
"""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import threading


def _report(number: int) -> None:
    with contextlib.suppress(BrokenPipeError):  # the owner is gone
        os.write(1, b"%d\n" % number)


def main() -> None:
    server = subprocess.Popen(sys.argv[2:], stdin=subprocess.DEVNULL, stdout=2, start_new_session=True)

    def kill_when_owner_ends() -> None:
        os.read(0, 1)
        server.kill()

    threading.Thread(target=kill_when_owner_ends, daemon=True).start()
    _report(server.pid)
    status = server.wait()
    with contextlib.suppress(ProcessLookupError):
        os.killpg(server.pid, signal.SIGKILL)
    shutil.rmtree(sys.argv[1], ignore_errors=True)
    _report(status)


if __name__ == "__main__":
    main()
