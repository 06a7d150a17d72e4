"""An export shares its folder with no other export, replaces no file, and can be ended at any moment."""

import contextlib
import os
import signal
from pathlib import Path

import pytest

from rlctl.run import export_folder
from tests.support import local
from tests.support.cli import is_gone, until
from tests.support.models import load_plain
from tests.support.recipes import write_recipe
from tests.support.records import add_to_database
from tests.support.refusals import refused


@pytest.fixture(scope="module")
def trained(model, tmp_path_factory):
    return local.run(write_recipe(tmp_path_factory.mktemp("run"), model))


@contextlib.contextmanager
def held_export(rlctl, run, checkpoints, out):
    """An export command, and the process of its job, which waits to read a FIFO in place of the weights."""
    weights = checkpoints.path(1) / "weights-0.safetensors"
    whole = weights.rename(weights.with_name("aside"))
    os.mkfifo(weights)
    command = rlctl.start("export", run, out)

    def open_once_it_is_read():
        assert command.poll() is None, command.stderr.read()
        with contextlib.suppress(OSError):
            return os.open(weights, os.O_WRONLY | os.O_NONBLOCK)

    try:
        with os.fdopen(until(open_once_it_is_read), "wb"):
            yield command, until(lambda: reader_of(weights, rlctl.processes()))
    finally:
        command.kill()
        command.communicate()
        whole.replace(weights)


def reader_of(fifo, processes):
    for process in processes:
        with contextlib.suppress(OSError):
            if fifo in map(Path.readlink, Path(f"/proc/{process.pid}/fd").iterdir()):
                return process
    return None


def contents(folder):
    return {path.name: path.read_text() for path in folder.iterdir()}


def test_a_second_export_into_the_same_folder_is_refused(tmp_path):
    with export_folder.writing(out := tmp_path / "out") as scratch:
        (scratch / "config.json").write_text("exported")
        with refused(out, "export"), export_folder.writing(out):
            pass
        (out / "notes.txt").write_text("mine")
    assert contents(out) == {"config.json": "exported", "notes.txt": "mine"}


def test_a_file_that_is_saved_meanwhile_is_not_replaced(tmp_path):
    out = tmp_path / "out"
    with refused(out / "config.json"), export_folder.writing(out) as scratch:
        for name in ("config.json", "model.safetensors"):
            (scratch / name).write_text("exported")
        (out / "config.json").write_text("mine")
    assert contents(out) == {"config.json": "mine"}


def test_sigterm_ends_the_job_and_leaves_nothing(rlctl, trained, tmp_path):
    with held_export(rlctl, *add_to_database(rlctl, trained), tmp_path / "out") as (command, job):
        command.terminate()
        assert command.wait(60) == 128 + signal.SIGTERM
        until(lambda: is_gone(job), seconds=20)
    assert not (tmp_path / "out").exists()


def test_after_sigkill_the_job_ends_and_the_next_export_succeeds(rlctl, trained, tmp_path):
    run, checkpoints = add_to_database(rlctl, trained)
    with held_export(rlctl, run, checkpoints, tmp_path / "out") as (command, job):
        command.kill()
        until(lambda: is_gone(job), seconds=20)
    assert list((tmp_path / "out").glob(".*"))
    rlctl("export", run, tmp_path / "out")
    assert load_plain(tmp_path / "out")
    assert not list((tmp_path / "out").glob(".*"))
