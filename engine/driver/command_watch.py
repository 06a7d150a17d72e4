"""Ends a run that serves a model once its command is gone, so that a killed command frees its device."""

import os
import shutil
import threading
import time

from rlctl.engine.driver.recorder import Recorder
from rlctl.run import events
from rlctl.run.folder import RunFolder
from rlctl.system.locks import is_locked

_POLL_SECONDS = 0.25


def end_with_command(folder: RunFolder, recorder: Recorder) -> None:
    """Watch the command's lock in a thread, which also works while the driver waits for its workers."""

    def end_if_gone() -> None:
        if is_locked(folder.command_lock):
            return
        try:
            folder.api_key.unlink(missing_ok=True)
            shutil.rmtree(
                folder.start, ignore_errors=True
            )  # its links would keep a pruned checkpoint's space
            reason = "the command that served the model has ended"
            recorder.write(events.Ended("cancelled", reason, cause="requested"))
            recorder.sync()
        finally:
            os._exit(0)  # the daemon ends the workers

    def watch() -> None:
        while True:
            time.sleep(_POLL_SECONDS)
            end_if_gone()

    end_if_gone()
    threading.Thread(target=watch, name="command watch", daemon=True).start()
