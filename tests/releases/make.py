"""Makes the state folder that a release leaves to later ones: `python -m tests.releases.make`.

It has a run that ended, with a live edit, and one whose machine went down in step 4. That one's last step is
only in its journal. Run this once for each release, and never again for one that is out.
"""

import json
import shutil
import socket
import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

import rlctl as package
from rlctl.run import journal
from rlctl.run.events import Metrics
from rlctl.run.folder import RunFolder
from tests.support import local
from tests.support.cli import GATED_REWARD, Cli, Gate, is_gone, until, without_timings
from tests.support.models import make_model
from tests.support.recipes import write_recipe, write_rows

MADE_IN = Path("/tmp/rlctl-release")
"""A state folder holds absolute paths, so the test that opens it replaces this one."""
_SMALL = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
_OF_THE_MACHINE = ("ray", "tmp", "daemon.lock", "daemon.log", "runs/*/library", "runs/*/attempts/*/*.out")


def main():
    assert socket.gethostname() == "node", (
        "the name is stored: run it in `unshare --uts`, with `hostname node`"
    )
    MADE_IN.mkdir()
    rlctl, gate = Cli(MADE_IN), Gate(MADE_IN / "gate")
    tables = {"train": {"steps": 5}, "checkpoint": {"every_steps": 2, "keep": 1}, "resources": {"cpus": 1}}
    model = make_model(MADE_IN / "model", **_SMALL)
    recipe = write_recipe(MADE_IN / "recipe", model, GATED_REWARD, reward=gate.reward, **tables)

    rows = [{"question": f"{number}?", "answer": str(number)} for number in range(6)]
    held_out = write_rows(recipe.parent / "held-out.jsonl", rows)
    ended = rlctl.submit(recipe, "name=ended", "train.steps=2", f"data.eval={held_out}")
    rlctl("set", ended, "lr=0.002", "--at=2")
    gate.allow(99)
    rlctl("wait", ended)
    expected = {"ended": {kind: rlctl.json(kind, ended) for kind in ("metrics", "samples", "events")}}

    gate.close()
    gate.allow(2)
    folder = RunFolder(Path(rlctl.reach(rlctl.submit(recipe, "name=cut"), step=2, checkpoints=[2])["dir"]))
    rlctl("daemon", "stop")
    gate.allow(3)
    gate.wait_until_held_at(4)
    until(lambda: any(_is_step(entry.event, 3) for entry in journal.read(folder.journal(1))))
    for process in (processes := rlctl.processes()):
        process.suspend()  # so that none tells of another's end
    for process in processes:
        process.kill()
    until(lambda: all(map(is_gone, processes)))

    gate.allow(99)
    unbroken = local.attempt(local.stage(recipe, into=MADE_IN / "unbroken"))
    expected["cut"] = without_timings(
        [{"step": step} | metrics for step, metrics in unbroken.metrics.items()]
    )
    (MADE_IN / "expected.json").write_text(json.dumps(expected))
    _pack(rlctl.home.root)
    shutil.rmtree(MADE_IN)


def _is_step(event, step):
    return isinstance(event, Metrics) and event.step == step


def _pack(home):
    for path in [path for pattern in _OF_THE_MACHINE for path in home.glob(pattern)]:
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    for path in home.glob("runs/*/environment.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"variables": {}, "interpreter": ""}))
    with closing(sqlite3.connect(home / "rlctl.db")) as database:
        database.execute("vacuum")

    def wanted(entry):
        entry.uname = entry.gname = ""
        return None if "__pycache__" in entry.name else entry

    with tarfile.open(Path(__file__).with_name(f"{package.__version__}.tar.xz"), "w:xz") as archive:
        for name in ("home", "model", "gate", "expected.json"):
            archive.add(MADE_IN / name, name, filter=wanted)


if __name__ == "__main__":
    main()
