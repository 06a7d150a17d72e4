"""A tracker's process, which the daemon starts in the run's folder as `python -m rlctl.trackers NAME RUN`.

The process prints an event number as its heartbeat. If it fails, its last line on stderr says why.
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
from rlctl.trackers.sync import Tracker, sync_metrics


def _make_tracker(name: str, run: RunDetail, folder: Path) -> Tracker:
    settings = Tracking.model_validate(run.recipe["tracking"])
    if name == "tensorboard":
        from rlctl.trackers.to_tensorboard import TensorBoardTracker

        return TensorBoardTracker(run, settings)
    from rlctl.trackers.to_wandb import WandbTracker

    return WandbTracker(run, settings, folder)


def _exit_with_daemon() -> None:
    os.read(0, 1)  # returns when the daemon's end of stdin closes
    os._exit(1)


def main() -> None:
    name, id = sys.argv[1:]
    threading.Thread(target=_exit_with_daemon, daemon=True).start()
    try:
        folder = Path.cwd() / "trackers"
        folder.mkdir(exist_ok=True)
        with Client(Home.current()) as client:
            tracker = _make_tracker(name, client.ask(protocol.GetRun(id)), folder)
            sync_metrics(client, id, tracker, folder / f"{name}.json", lambda seq: print(seq, flush=True))
    except Exception as error:
        print("\n" + " ".join(describe(error).split()), file=sys.stderr, flush=True)
        os._exit(1)  # at an ordinary exit, wandb would wait for its server once more


if __name__ == "__main__":
    main()
