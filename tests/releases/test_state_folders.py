"""What each release stored still opens, and its runs go on."""

import json
import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

import pytest
import transformers

import rlctl as package
from rlctl.system.environment import Environment
from tests.releases.make import MADE_IN
from tests.support.cli import without_timings

ARCHIVES = sorted(Path(__file__).parent.glob("*.tar.xz"))


def unpack(archive, folder, rlctl):
    """Only what names the machine is changed: the folder's place, and the Python to run."""
    with tarfile.open(archive) as packed:
        packed.extraction_filter = getattr(tarfile, "data_filter", None)  # from Python 3.11.4 on
        packed.extractall(folder)
    with closing(sqlite3.connect(rlctl.home.database)) as database, database:
        database.execute("update runs set dir = replace(dir, ?, ?)", (str(MADE_IN), str(folder)))
    here = Environment.capture({"PYTHONPATH": rlctl.environment["PYTHONPATH"]}, ())
    for run in rlctl.home.runs.iterdir():
        plan, environment = run / "plan.json", run / "environment.json"
        plan.write_text(plan.read_text().replace(str(MADE_IN), str(folder)))
        machine = {"variables": here.variables, "interpreter": here.interpreter}
        environment.write_text(json.dumps(json.loads(environment.read_text()) | machine))
    return json.loads((folder / "expected.json").read_text())


def holds(found, stored):
    """A later release may add fields."""
    return len(found) == len(stored) and all(
        a.items() >= b.items() for a, b in zip(found, stored, strict=True)
    )


def test_this_release_has_left_a_state_folder():
    release = ".".join(package.__version__.split(".")[:3])
    assert ".dev" in package.__version__ or f"{release}.tar.xz" in [archive.name for archive in ARCHIVES]


@pytest.mark.parametrize("archive", ARCHIVES, ids=lambda path: path.name.removesuffix(".tar.xz"))
def test_a_releases_state_folder_opens_and_its_run_resumes(archive, own_rlctl, tmp_path):
    rlctl = own_rlctl
    expected = unpack(archive, tmp_path, rlctl)
    for kind, stored in expected["ended"].items():
        assert holds(rlctl.json(kind, "ended"), stored), kind
    rlctl("export", "ended", tmp_path / "export")
    assert transformers.AutoConfig.from_pretrained(tmp_path / "export").hidden_size == 16
    assert '"train.lr": 0.002' in (tmp_path / "export" / "README.md").read_text()

    rlctl("wait", "cut")
    logs = [(line["attempt"], line["text"]) for line in rlctl.json("logs", "cut")]
    assert any(attempt == 1 and text.startswith("step 3/5") for attempt, text in logs)  # from the journal
    assert [event["step"] for event in rlctl.json("events", "cut") if event["kind"] == "rewind"][-1] == 3
    # Another processor rounds otherwise. Without the optimizer's state, step 4 would be far off.
    for found, unbroken in zip(without_timings(rlctl.json("metrics", "cut")), expected["cut"], strict=True):
        assert {name: found[name] for name in unbroken} == pytest.approx(unbroken, rel=1e-4, abs=1e-5)
