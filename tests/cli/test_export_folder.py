"""An export shares its folder with no other export, replaces no file, and can be ended at any moment."""

import signal

import psutil
import pytest

from tests.support import local
from tests.support.cli import is_gone, running_daemon, until
from tests.support.models import load_plain
from tests.support.recipes import write_recipe
from tests.support.records import put_on_record

pytestmark = pytest.mark.daemon


@pytest.fixture(scope="module")
def cli(tmp_path_factory):
    with running_daemon(tmp_path_factory.mktemp("daemon"), "--cpus=1") as cli:
        yield cli


@pytest.fixture(scope="module")
def run(cli, model, tmp_path_factory):
    return put_on_record(cli, local.run(write_recipe(tmp_path_factory.mktemp("run"), model)))[0]


@pytest.fixture
def held_export(cli, run, tmp_path):
    """An export to `out`, and the process of its job, which is stopped."""
    command = cli.start("export", run, tmp_path / "out")

    def running_job():
        children = psutil.Process(command.pid).children()
        return [child for child in children if "rlctl.engine.jobs" in child.cmdline()]

    (job,) = until(running_job)
    until(lambda: any("libtorch" in area.path for area in job.memory_maps()))
    job.suspend()
    yield command, job
    for process in (command, job):
        if process is command or not is_gone(job):
            process.kill()
    command.communicate()


def test_a_second_export_into_the_same_folder_is_refused(cli, run, held_export, tmp_path):
    command, job = held_export
    assert "another export" in cli("export", run, tmp_path / "out", "--dtype=float16", status=2).stderr
    (tmp_path / "out" / "notes.txt").write_text("mine")
    job.resume()
    assert command.wait(120) == 0
    assert load_plain(tmp_path / "out")
    assert (tmp_path / "out" / "notes.txt").read_text() == "mine"
    assert not list((tmp_path / "out").glob(".*"))


def test_a_file_that_is_saved_meanwhile_is_not_replaced(held_export, tmp_path):
    command, job = held_export
    (tmp_path / "out").mkdir(exist_ok=True)
    (tmp_path / "out" / "config.json").write_text("mine")
    job.resume()
    _, message = command.communicate(timeout=120)
    assert command.returncode == 2 and "config.json" in message
    assert {path.name: path.read_text() for path in (tmp_path / "out").iterdir()} == {"config.json": "mine"}


def test_sigterm_ends_the_job_and_leaves_nothing(held_export, tmp_path):
    command, job = held_export
    command.terminate()
    assert command.wait(60) == 128 + signal.SIGTERM
    assert is_gone(job)
    assert not (tmp_path / "out").exists()


def test_after_sigkill_the_job_ends_and_the_next_export_succeeds(cli, run, held_export, tmp_path):
    command, job = held_export
    command.kill()
    until(lambda: is_gone(job), seconds=20)
    assert list((tmp_path / "out").glob(".*"))
    cli("export", run, tmp_path / "out")
    assert load_plain(tmp_path / "out")
    assert not list((tmp_path / "out").glob(".*"))
