"""The daemon's sockets, protocol and life cycle."""

import signal
import sqlite3

import msgspec
import pytest
import zmq

from rlctl.client.connection import Client
from rlctl.rpc import protocol
from tests.support.cli import Cli, until
from tests.support.refusals import assert_names


def framed(request):
    return [protocol.VERSION, b"1", msgspec.msgpack.encode(request)]


@pytest.mark.parametrize(
    ("frames", "place", "value"),
    [
        pytest.param([b"hello"], "request", "rlctl/1", id="one frame"),
        pytest.param([b"rlctl/99", *framed(protocol.GetStatus())[1:]], "request", "rlctl/1", id="version"),
        pytest.param([protocol.VERSION, b"1", b"\xc1\xff"], "request", "MessagePack", id="encoding"),
        pytest.param(framed({"request": "Dance"}), "request", "Dance", id="kind"),
        pytest.param(framed({"request": "GetRun", "run": 7}), "request", "$.run", id="type"),
        pytest.param([protocol.VERSION, b"1", bytes(2**23 + 1)], "request", "8 MiB", id="size"),
        pytest.param(framed(protocol.Submit(["/nowhere"])), "/nowhere", "rlctl submit", id="folder"),
        pytest.param(framed(protocol.GetRun("' or 1=1 --")), "' or 1=1 --", "rlctl ls", id="SQL"),
    ],
)
def test_a_bad_request_gets_an_error_and_the_daemon_goes_on(frames, place, value, rlctl):
    with zmq.Context() as context, context.socket(zmq.DEALER) as socket, Client(rlctl.home) as client:
        socket.rcvtimeo, socket.linger = 30_000, 0
        socket.connect(rlctl.home.endpoint("requests"))
        socket.send_multipart(frames)
        failure = msgspec.msgpack.decode(socket.recv_multipart()[-1], type=protocol.Response).failure
        assert (failure.status, failure.place) == (2, place)
        assert_names(f"{failure.cause} {failure.fix}", value)
        assert client.ask(protocol.GetStatus()).capacity.cpus == 2


def test_a_repeated_submit_queues_nothing(rlctl, finished):
    with Client(rlctl.home) as client:
        runs = client.ask(protocol.ListRuns())
        (again,) = client.ask(protocol.Submit([client.ask(protocol.GetRun(finished.id)).dir]))
        assert (again.id, again.state) == (finished.id, "succeeded")
        assert len(client.ask(protocol.ListRuns())) == len(runs)


def test_the_heartbeat_carries_the_newest_number_and_any_gap_can_be_fetched(rlctl, finished):
    with Client(rlctl.home) as client:
        until(lambda: client.listen(30) == client.ask(protocol.GetEvents(limit=1, last=True)).records[0].seq)
        whole = client.ask(protocol.GetEvents(limit=20, last=True)).records
        page = client.ask(protocol.GetEvents(after=whole[9].seq, limit=5))
        assert (page.records, page.reached, page.more) == (whole[10:15], whole[14].seq, True)


def test_the_sockets_are_in_a_folder_that_only_the_user_can_enter(rlctl, finished):
    folder = rlctl.home.sockets()
    assert folder.stat().st_mode & 0o777 == rlctl.home.root.stat().st_mode & 0o777 == 0o700
    assert (folder / "requests").is_socket() and (folder / "events").is_socket()


def test_commands_that_start_at_once_get_one_daemon_also_in_a_long_home(rlctl, tmp_path):
    (folder := tmp_path / ("long-" * 30)).mkdir()
    other = Cli(folder)
    try:
        commands = [other.start("ls", "--json") for _ in range(3)]
        assert [command.communicate(timeout=120)[0] for command in commands] == ["[]\n"] * 3
        until(lambda: len(other.processes()) == 1)
        assert other.json("daemon", "status")["pid"] != rlctl.json("daemon", "status")["pid"]
        other.refuses("daemon", "start", "--cpus=1", at="daemon", naming=["rlctl daemon stop"])
    finally:
        other.close()
    assert other.processes() == []


def test_a_foreground_daemon_ends_cleanly_on_sigterm(cold_rlctl):
    cold_rlctl.refuses("daemon", "start", "--devices=99", at="--devices", naming=[99])
    daemon = cold_rlctl.start("daemon", "start", "--foreground", "--cpus=1", "--devices=")
    assert_names(daemon.stderr.readline(), cold_rlctl.home.root)
    status = cold_rlctl.json("daemon", "status")
    assert (status["pid"], status["capacity"]) == (daemon.pid, {"cpus": 1, "gpus": 0, "npus": 0})
    daemon.send_signal(signal.SIGTERM)
    assert daemon.wait(60) == 0
    cold_rlctl("ls")  # the daemon that this starts keeps to the choice
    assert cold_rlctl.json("daemon", "status")["capacity"] == status["capacity"]


def test_a_database_of_a_newer_release_is_refused_and_left_alone(cold_rlctl):
    cold_rlctl("ls")
    cold_rlctl("daemon", "stop")
    with sqlite3.connect(cold_rlctl.home.database) as db:
        db.execute(
            "insert into _sqlite_migrations (migration_set, name, applied_at) values ('rlctl', 'later', '')"
        )
    cold_rlctl.refuses("ls", at="daemon", naming=[cold_rlctl.home.database, "newer"], status=3)
    with db:
        assert db.execute("delete from _sqlite_migrations where name = 'later'").rowcount == 1
    db.close()
