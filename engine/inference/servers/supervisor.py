"""Runs a server, and kills all its processes once it ends or its owner does, which closes standard input.

`python keeper.py FOLDER COMMAND...` prints the server's process id, and at the end its
exit status. A server cannot be left to do this itself: after SIGKILL its children hold on to their devices.
"""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import threading


def _tell(number: int) -> None:
    with contextlib.suppress(BrokenPipeError):  # the owner is gone
        os.write(1, b"%d\n" % number)


def main() -> None:
    server = subprocess.Popen(sys.argv[2:], stdin=subprocess.DEVNULL, stdout=2, start_new_session=True)

    def follow_the_owner() -> None:
        os.read(0, 1)
        server.kill()

    threading.Thread(target=follow_the_owner, daemon=True).start()
    _tell(server.pid)
    status = server.wait()
    with contextlib.suppress(ProcessLookupError):
        os.killpg(server.pid, signal.SIGKILL)
    shutil.rmtree(sys.argv[1], ignore_errors=True)
    _tell(status)


if __name__ == "__main__":
    main()
