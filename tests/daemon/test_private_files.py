"""Other users of the machine can read nothing that rlctl stores, whatever the mode of the home folder."""

import os
import stat

import pytest

from rlctl.client import staging
from rlctl.errors import Unreachable
from rlctl.system.files import write_atomically
from rlctl.system.paths import Home
from tests.support.refusals import refused

STATE = {"rlctl.db", "rlctl.db-wal", "rlctl.db-shm", "settings.json", "daemon.log"}


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def readable_by_others(folder):
    """The files that another user can reach and read."""
    if not mode(folder) & 0o011:
        return []
    files = [path for path in folder.iterdir() if path.is_file() and mode(path) & 0o044]
    return files + [file for path in folder.iterdir() if path.is_dir() for file in readable_by_others(path)]


def test_the_state_is_private_in_a_home_that_exists_with_mode_755(own_rlctl):
    home = own_rlctl.home.root
    (home / "runs").mkdir(parents=True)
    (notes := home / "runs" / "notes.txt").write_text("the user's own")
    own_rlctl("ls")
    assert {path.name for path in home.iterdir()} >= STATE
    assert readable_by_others(home) == [notes]
    assert mode(home) == mode(home / "runs") == 0o755


def test_files_that_an_earlier_release_left_readable_become_private(tmp_path):
    (root := tmp_path / "home").mkdir()
    for name in (*STATE, "census.log", "settings.json.partial", "notes.txt"):
        (root / name).write_text("kept")
    Home(root).create()
    assert readable_by_others(root) == [root / "notes.txt"]
    assert {path.read_text() for path in root.iterdir()} == {"kept"}


def test_a_home_that_kubernetes_opened_to_the_pods_group_is_made_private_again(tmp_path):
    home = Home(tmp_path)
    home.ray.mkdir()
    write_atomically(token := home.ray / "token", b"secret")
    (sockets := home.sockets()).joinpath("warm").mkdir()
    for path in (sockets, sockets / "warm", home.ray, token):  # as the kubelet does for `fsGroup`
        path.chmod(mode(path) | (0o2770 if path.is_dir() else 0o660))
    assert (mode(home.sockets()), mode(token)) == (0o700, 0o600)

    sockets.chmod(0o777)
    with refused(str(sockets), "private", kind=Unreachable):
        home.sockets()
    sockets.chmod(0o700)


def test_a_run_folder_and_a_cache_file_are_private_in_a_folder_that_is_not(tmp_path):
    (shared := tmp_path / "shared").mkdir()
    with staging.new_folders(shared, ["a0000001"]) as (folder,):
        folder.plan.write_text("{}")
    write_atomically(shared / "scores-0123", b"cached")
    assert readable_by_others(shared) == []
    assert mode(shared) == 0o755
