"""A key that is removed loses its open connections, and its requests that are under way."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import zmq

from rlctl.client.connection import Client
from rlctl.config.load import recipe_file
from rlctl.errors import Refused
from rlctl.rpc import protocol
from rlctl.rpc.keys import Key
from rlctl.run import code
from tests.support.cli import free_port, running_daemon, until
from tests.support.recipes import write_recipe
from tests.support.refusals import refused

pytestmark = pytest.mark.daemon
HELD_REWARD = """
    import pathlib, time

    def compute_score(gate, **_):
        pathlib.Path(gate).touch()
        while pathlib.Path(gate).exists():
            time.sleep(0.02)
        return 1
"""


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    with running_daemon(
        tmp_path_factory.mktemp("host"), "--cpus=1", f"--listen=127.0.0.1:{free_port()}", warm=False
    ) as cli:
        yield cli


@pytest.fixture
def admin(host):
    with Client(host.home) as client:
        yield client


def add_key(admin, name, role):
    public, secret = map(bytes.decode, zmq.curve_keypair())
    listener = admin.ask(protocol.AddKey(protocol.AuthorizedKey(name, role, public)))
    return Key(address=listener.address, server=listener.server, public=public, secret=secret)


def test_a_removed_or_replaced_key_hears_no_more_events_and_the_others_go_on(admin):
    with Client(add_key(admin, "leaver", "user")) as old, Client(add_key(admin, "stayer", "viewer")) as other:
        assert old.listen(30) is not None and other.listen(30) is not None
        admin.ask(protocol.RemoveKey("leaver"))
        with Client(add_key(admin, "leaver", "viewer")) as new:
            assert new.listen(30) is not None
            old.listen(0)  # what was sent before the removal
            other.listen(0)
            for _ in range(3):  # heartbeats that all would have heard
                assert new.listen(30) is not None and other.listen(30) is not None
                assert old.listen(0) is None
            assert new.ask(protocol.GetStatus()).role == "viewer"
        with refused("access", "key", kind=Refused):
            old.ask(protocol.GetStatus())


def test_an_admin_who_removes_their_own_key_is_told_that_it_worked(admin):
    with Client(add_key(admin, "boss", "admin")) as boss:
        boss.ask(protocol.RemoveKey("boss"))
    assert "boss" not in [member.name for member in admin.ask(protocol.ListKeys())]


def test_a_submit_that_is_being_checked_is_refused_and_queues_nothing(host, admin, model, tmp_path):
    gate = tmp_path / "gate"
    reward = {"type": "python", "path": "reward.py", "timeout_seconds": 600, "kwargs": {"gate": str(gate)}}
    path = write_recipe(tmp_path, model, HELD_REWARD, reward=[reward], resources={"cpus": 64})
    table = recipe_file.load(str(path)).model_dump(mode="json", exclude_unset=True)
    never_starts = protocol.Queueing(wait_for_nodes=True)
    request = protocol.SubmitRecipes({"a0000001": table}, code.collect([table]), {}, never_starts)
    with Client(add_key(admin, "sender", "user"), timeout=120) as sender, ThreadPoolExecutor(1) as thread:
        answer = thread.submit(sender.ask, request)
        until(gate.exists)
        admin.ask(protocol.RemoveKey("sender"))
        gate.unlink()
        with refused("access", "key", kind=Refused):
            answer.result()
    until(lambda: not (host.home.runs / "a0000001").exists() or admin.ask(protocol.ListRuns()))
    assert admin.ask(protocol.ListRuns()) == []
