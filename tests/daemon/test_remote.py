"""Clients over TCP: keys, roles, owners and caps; a submit that carries its code; and hooks."""

import http.server
import json
import sys
import threading
from contextlib import closing
from pathlib import Path

import msgspec
import pytest
import zmq

from rlctl.client.connection import Client
from rlctl.config.load import recipe_file
from rlctl.daemon.store.writer import Store, open_database
from rlctl.errors import Refused, Unreachable
from rlctl.rpc import protocol
from rlctl.rpc.keys import Key
from rlctl.run import code
from rlctl.run.folder import RunFolder
from rlctl.system.resources import Demand, Slots
from tests.support.cli import Cli, free_port, running_daemon, until
from tests.support.recipes import write_recipe
from tests.support.refusals import assert_names, refused

pytestmark = pytest.mark.daemon
ROLES = {
    "boss": ["--role=admin"],
    "one": ["--role=user", "--max-devices=1"],
    "two": ["--role=user"],
    "guest": [],
}
HELD_REWARD = """
    import os, time

    def compute_score(hold, **_):
        while os.path.exists(hold):
            time.sleep(0.02)
        return 1
"""


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    with running_daemon(
        tmp_path_factory.mktemp("host"), "--cpus=2", f"--listen=127.0.0.1:{free_port()}"
    ) as cli:
        yield cli


@pytest.fixture(scope="module")
def people(host, tmp_path_factory):
    """Each has a command line with a key, and a home in which no daemon ever runs."""
    found = {}
    for name, options in ROLES.items():
        found[name] = cli = Cli(folder := tmp_path_factory.mktemp(name))
        host("keys", "add", name, *options, f"--file={folder / name}.key")
        cli.environment["RLCTL_KEY"] = str(folder / f"{name}.key")
    yield found
    assert not any(cli.home.database.exists() for cli in found.values())


@pytest.fixture(autouse=True)
def no_runs_left_on_the_host(host):
    yield
    host.cancel_active_runs()


def key_of(cli):
    return msgspec.json.decode(Path(cli.environment["RLCTL_KEY"]).read_bytes(), type=Key)


@pytest.fixture
def webhook():
    """It fails its first request."""
    posts = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            posts.append((self.path, json.loads(self.rfile.read(int(self.headers["Content-Length"])))))
            self.send_response(503 if len(posts) == 1 else 200)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/hook-secret", posts
        server.shutdown()


def test_a_wrong_key_can_neither_command_nor_subscribe(people, tmp_path):
    right, (public, secret) = key_of(people["guest"]), map(bytes.decode, zmq.curve_keypair())
    wrong = msgspec.structs.replace(right, public=public, secret=secret)
    borrowed = msgspec.structs.replace(right, secret=secret)
    with zmq.Context() as context, context.socket(zmq.SUB) as plain, context.socket(zmq.DEALER) as asker:
        plain.linger = asker.linger = 0
        plain.connect(right.endpoint("events"))
        plain.subscribe(b"")
        asker.connect(right.endpoint("requests"))
        asker.send_multipart([protocol.VERSION, b"1", msgspec.msgpack.encode(protocol.GetStatus())])
        with Client(right) as known, Client(wrong) as stranger, Client(borrowed) as impostor:
            for _ in range(3):  # heartbeats that all would have heard
                assert (stranger.listen(0), impostor.listen(0)) == (None, None)
                assert known.listen(30) is not None
        assert not plain.poll(0) and not asker.poll(0)
    (tmp_path / "wrong.key").write_bytes(msgspec.json.encode(wrong))
    guest = Cli(tmp_path)
    guest.environment["RLCTL_KEY"] = str(tmp_path / "wrong.key")
    for command in (["ls"], ["wait", "anything"], ["daemon", "stop"]):
        guest.refuses(*command, at=right.address, naming=["rlctl keys add"], status=3)
    (tmp_path / "wrong.key").write_text("{}")
    guest.refuses("ls", at="RLCTL_KEY", naming=["wrong.key"])


def test_every_request_that_changes_something_is_refused_to_a_viewer(people):
    reading = {
        "GetStatus",
        "GetRunEnvironment",
        "GetSource",
        "ListRuns",
        "GetRun",
        "GetDiskUse",
        "GetNewSteps",
        "GetMetrics",
        "GetSamples",
        "GetEvents",
        *("ListNodes", "GetCurves", "FindSamples", "ReadSample", "FindTasks", "FindLogs"),
    }
    requests = [
        *(
            protocol.Submit([]),
            protocol.Restore("", "", 0, False),
            protocol.SubmitRecipes({"a0000000": {}}, {}, {}),
            protocol.Fork("a0000000", "", "", [], "", {}, {}),
        ),
        *(
            protocol.Steer("", "cancel"),
            protocol.EditRun("", ["lr=1"]),
            protocol.ResumeWithLayout("", ["resources.nodes=2"]),
            protocol.ReplaceCode("", {}),
            protocol.Pin("", ""),
        ),
        *(
            protocol.Remove(""),
            protocol.Prune([]),
            protocol.Drain(""),
            protocol.ListKeys(),
            protocol.RemoveKey("boss"),
            protocol.LimitKey("guest"),
        ),
        *(protocol.AddKey(protocol.AuthorizedKey("x", "admin", "0" * 40)), protocol.Stop()),
    ]
    assert reading | {type(request).__name__ for request in requests} == {
        kind.__name__ for kind in protocol.AnyRequest.__args__
    }
    with Client(key_of(people["guest"])) as client:
        for request in requests:
            with refused("access", "guest", "viewer", kind=Refused):
                client.ask(request)
    with Client(key_of(people["boss"])) as client, refused("access", "rlctl submit", kind=Refused):
        client.ask(protocol.Submit([]))
    with Client(key_of(people["boss"])) as client, refused("access", "local", kind=Refused):
        client.ask(protocol.Restore("/", "", 0, False))


def test_keys_are_an_admins_and_one_that_is_removed_stops_at_once(host, people, rlctl, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    people["one"].refuses("keys", "add", "x", "--role=admin", at="access", naming=["user", "admin"], status=3)
    host.refuses("keys", "add", "one", at="one")
    rlctl.refuses("keys", "add", "x", at="keys", naming=["--listen"])
    assert list(tmp_path.iterdir()) == []
    people["boss"]("keys", "add", "brief", f"--file={tmp_path / 'k'}")
    assert (tmp_path / "k").stat().st_mode & 0o777 == 0o600
    assert [(key["name"], key["role"]) for key in host.json("keys", "ls")][:2] == [
        ("boss", "admin"),
        ("brief", "viewer"),
    ]
    with Client(msgspec.json.decode((tmp_path / "k").read_bytes(), type=Key)) as client:
        assert client.ask(protocol.GetStatus()).you == "brief"
        people["boss"]("keys", "rm", "brief")
        with refused("access", "key", kind=Refused):
            client.ask(protocol.GetStatus())


def test_a_keys_limits_hold_on_every_path_and_its_cap_outlasts_it(host, people, model, plan, tmp_path):
    host("keys", "add", "limited", "--role=user", "--max-devices=4", f"--file={tmp_path / 'key'}")
    user, run = Cli(tmp_path), "d0000001"
    user.environment["RLCTL_KEY"] = str(tmp_path / "key")
    (folder := RunFolder(host.home.runs / run)).root.mkdir(parents=True)
    folder.plan.write_bytes(msgspec.json.encode(plan))
    with closing(open_database(host.home.database)) as database, database.atomic():
        never_starts = msgspec.structs.replace(plan, demand=Demand(Slots(1, gpus=4)))
        Store(database).add_run(folder.root, never_starts, "limited")

    recipe = write_recipe(tmp_path, model)
    for command in (
        ["submit", recipe, "--priority=1"],
        ["submit", recipe, "--priority=1", "--sweep=seed=1,2"],
        ["set", run, "priority=1"],
    ):
        user.refuses(*command, at="priority", naming=[1, 0, "limited"], status=3)
    with Client(key_of(user)) as client, refused("priority", 1, 0, kind=Refused):
        client.ask(protocol.Fork("d0000002", run, "", [], "", {}, {}, protocol.Queueing(priority=1)))
    user.refuses("keys", "set", "limited", "--max-priority=5", at="access", naming=["admin"], status=3)
    host("keys", "set", "limited", "--max-priority=5")
    user("set", run, "priority=5")
    people["boss"]("set", run, "priority=900")
    for resumer, priority in ((people["boss"], 900), (user, 5)):
        user("pause", run)
        resumer("resume", run)
        assert host.show(run)["priority"] == priority

    user("pause", run)
    host("keys", "set", "limited", "--max-devices=3")
    user.refuses("resume", run, at="resources", naming=[4, 3])
    host("keys", "set", "limited", "--max-devices=unlimited")
    user("resume", run)
    host.refuses("keys", "set", "limited", "--max-devices=-1", at="--max-devices")
    host.refuses("keys", "set", "nobody", "--max-devices=1", at="nobody")

    host("keys", "set", "limited", "--max-devices=2")
    assert run in host("keys", "rm", "limited").stderr
    assert_names(host.show(run)["reason"], "limited", 4, 2)
    host("keys", "add", "limited", "--role=user", f"--file={tmp_path / 'new key'}")
    assert_names(host.show(run)["reason"], "join")


def test_a_remote_run_has_its_code_an_owner_and_hooks_and_keeps_its_secrets(
    host, people, model, webhook, tmp_path
):
    (url, posts), hook_log, owner = webhook, tmp_path / "hook_log", people["one"]
    reward = """
        import os, zlib
        from helper import HOSTILE
        calls = []
        def compute_score(solution_str, **_):
            print("the key is", os.environ["MY_KEY"])
            calls.append(1)
            if len(calls) > 12:
                raise ValueError(HOSTILE + os.environ["MY_KEY"])
            return zlib.crc32(solution_str.encode()) % 100 / 100
    """
    hostile = f"$(touch {tmp_path}/ran) `touch {tmp_path}/ran` <!channel> "
    command = [
        sys.executable,
        "-c",
        "import sys; open(sys.argv[1], 'a').write(sys.stdin.read())",
        str(hook_log),
    ]
    tables = {
        "train": {"steps": 2},
        "checkpoint": {"every_steps": 1},
        "env": {"secrets": ["MY_KEY"]},
        "guard": [{"name": "mine", "metric": "entropy", "above": 0.0}],
        "notify": {"webhook_secret": "HOOK", "command": command},
    }
    recipe, secrets = (
        write_recipe(tmp_path / "a", model, reward, **tables),
        {"MY_KEY": "open-sesame", "HOOK": url},
    )
    (tmp_path / "a" / "helper.py").write_text(f"HOSTILE = {hostile!r}")
    owner.refuses("submit", recipe, at="notify.webhook_secret", naming=["HOOK"])
    too_many = "--set=resources.devices_per_node=2"
    owner.refuses("submit", recipe, too_many, at="resources", naming=[2, 1, "cap"], env=secrets)
    run = owner.submit(recipe, env=secrets)
    for command in (["pause"], ["cancel"], ["set", "lr=0"], ["rm"], ["prune"], ["pin"], ["resume", too_many]):
        people["two"].refuses(command[0], run, *command[1:], at=run, naming=["one", "owner"], status=3)
    people["guest"].refuses("cancel", run, at="access", naming=["viewer"], status=3)
    shown = people["guest"].json("wait", run, status=1)
    assert (shown["owner"], shown["state"], shown["checkpoints"]) == ("one", "failed", [1])
    people["boss"].refuses("resume", run, too_many, at="resources", naming=["one", 2, 1, "cap"])
    assert "notify" not in shown["recipe"] and "notify" in owner.json("show", run)["recipe"]
    assert "Smooth" in people["guest"].in_terminal("tui", run, until_shown="Smooth", then_type="q")

    until(lambda: len(posts) == 3 and hook_log.exists() and hook_log.read_text().count("\n") == 2)
    notifications = [json.loads(line) for line in hook_log.read_text().splitlines()]
    assert [post for _, post in posts] == [notifications[0], *notifications]
    assert [
        (notification["event"], notification["run"], notification["step"]) for notification in notifications
    ] == [
        ("guard", run, 1),
        ("failed", run, 1),
    ]
    assert hostile + "<MY_KEY>" in notifications[1]["reason"]
    assert_names(notifications[1]["text"], "recipe", run, "failed", 1)
    assert "<!channel>" not in notifications[1]["text"]
    assert not (tmp_path / "ran").exists()
    assert_names(owner("logs", run).stdout, "notify.webhook", "HTTP 503")

    host("export", run, tmp_path / "export")
    files = [
        path
        for folder in (host.home.root, host.home.sockets(), tmp_path / "export")
        for path in folder.rglob("*")
    ]
    for secret in (b"open-sesame", b"hook-secret"):
        assert [path.name for path in files if path.is_file() and secret in path.read_bytes()] == [
            "environment.json"
        ]
    people["two"].refuses("fork", run, at="reward.0", naming=["KeyError: 'MY_KEY'"], env=secrets)
    people["boss"]("rm", run)


def test_a_submit_that_is_sent_again_while_it_is_checked_or_later_queues_one_run(
    host, people, model, tmp_path
):
    (hold := tmp_path / "hold").touch()
    reward = {"type": "python", "path": "reward.py", "timeout_seconds": 600, "kwargs": {"hold": str(hold)}}
    recipe = write_recipe(tmp_path, model, HELD_REWARD, reward=[reward], resources={"nodes": 9})
    table = recipe_file.load(str(recipe)).model_dump(mode="json")
    carried, queueing = code.collect([table]), protocol.Queueing(wait_for_nodes=True)
    (tmp_path / "reward.py").unlink()
    request = protocol.SubmitRecipes({"a1234567": table}, carried, {}, queueing)
    with Client(key_of(people["two"])) as client:
        for _ in range(2):
            with refused(client.where.address, 0.5, kind=Unreachable):
                client.ask(request, timeout=0.5)
        hold.unlink()
        first = client.ask_until_done(request)
        host("daemon", "stop")
        host("daemon", "start")
        assert client.ask_until_done(request) == first
        assert [run.id for run in client.ask(protocol.ListRuns()) if run.owner == "two"] == ["a1234567"]

        with Client(key_of(people["one"])) as other, refused("submit", "ids"):
            other.ask(request)

        for name in ("../../escaped.py", f"{tmp_path}/escaped.py"):
            hostile = {path: files | {name: b""} for path, files in carried.items()}
            with refused("reward.0.path", name[:40]):
                client.ask(protocol.SubmitRecipes({f"b{len(name):07}": table}, hostile, {}, queueing))
        with refused("request", "$.recipes"):
            client.ask(protocol.SubmitRecipes({"../a1234": table}, carried, {}))
        with refused("request", "8 MiB"):
            client.ask(protocol.SubmitRecipes({"c1234567": table}, {"": {"": bytes(2**23)}}, {}))
    assert list(host.home.runs.glob("b000*")) == []
