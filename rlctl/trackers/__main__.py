"""A tracker's process: `python -m rlctl.trackers NAME RUN`, in the run's folder. The daemon starts it.

It prints an event's number as a sign of life. If it fails, its last line on stderr says why.
"""

import os
import sys
import threading
from pathlib import Path

from rlctl.client.connection import Client
from rlctl.config.schema.tracking import Tracking
from rlctl.errors import describe
from rlctl.rpc import protocol
from rlctl.rpc.reports import RunDetail
from rlctl.system.paths import Home
from rlctl.trackers.copying import Tracker, copy


def _tracker(name: str, run: RunDetail, folder: Path) -> Tracker:
    settings = Tracking.model_validate(run.recipe["tracking"])
    if name == "tensorboard":
        from rlctl.trackers.to_tensorboard import EventFiles

        return EventFiles(run, settings)
    from rlctl.trackers.to_wandb import WandbRuns

    return WandbRuns(run, settings, folder)


def _end_with_the_daemon() -> None:
    os.read(0, 1)
    os._exit(1)


def main() -> None:
    name, id = sys.argv[1:]
    threading.Thread(target=_end_with_the_daemon, daemon=True).start()
    try:
        (folder := Path.cwd() / "trackers").mkdir(exist_ok=True)
        with Client(Home.current()) as client:
            tracker = _tracker(name, client.ask(protocol.GetRun(id)), folder)
            copy(client, id, tracker, folder / f"{name}.json", lambda seq: print(seq, flush=True))
    except Exception as error:
        print("\n" + " ".join(describe(error).split()), file=sys.stderr, flush=True)
        os._exit(1)  # at an ordinary exit, wandb would wait for its server once more


if __name__ == "__main__":
    main()
