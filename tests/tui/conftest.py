import time

import pytest

from tests.support import scene
from tests.support.cli import Cli, free_port


@pytest.fixture(scope="session")
def staged(model, tmp_path_factory):
    """A daemon that serves the made-up runs of `scene.py`."""
    cli = Cli(folder := tmp_path_factory.mktemp("scene"))
    driver = scene.set_up(cli.home, model, folder / "recipe")
    cli("daemon", "start", "--keep-days=1e6", f"--listen=127.0.0.1:{free_port()}")
    yield cli
    driver.end()
    cli.close()


@pytest.fixture(autouse=True)
def utc(monkeypatch):
    monkeypatch.setenv("TZ", "UTC")
    time.tzset()
    yield
    monkeypatch.undo()
    time.tzset()
