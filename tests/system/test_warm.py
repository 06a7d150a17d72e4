"""Fork servers: what a forked process gets, what it does not, and when a server is replaced or ends."""

import json
import os
import resource
import signal
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import psutil
import pytest

from rlctl.system import locks, processes
from rlctl.system.environment import Environment
from rlctl.system.warm import servers
from tests.support.cli import is_gone, until
from tests.support.refusals import assert_names

# Stand-ins for the libraries make a server start at once. The daemon's tests use the real libraries.
SITE = """
import os, sys
if "-c" in sys.orig_argv:
    import types
    from rlctl.system.warm import libraries
    libraries.MODULES = ("library",)
    sys.modules["torch"] = types.SimpleNamespace(default_generator=types.SimpleNamespace(seed=int))
    sys.modules["numpy"] = types.SimpleNamespace(random=types.SimpleNamespace(seed=int))
"""
LIBRARY = "import os, signal\nIMPORTED_IN, SEEN, state = os.getpid(), dict(os.environ), []\n"
PROXY = """
import os, sys
from pathlib import Path
from rlctl.system.environment import Environment
from rlctl.system.warm import proxy, servers

servers.IDLE_SECONDS = float(os.environ.get("IDLE", 60))
servers._LOCK_SECONDS = proxy._IMPORT_SECONDS = patience = float(os.environ.get("PATIENCE", 120))
proxy.run_warm(Environment.read(Path(sys.argv[1])), sys.argv[2:], os.environ, ["EXTRA_FD"], patience)
os.execv(sys.executable, [sys.executable, *sys.argv[2:]])
"""
PRELUDE = """
import json, os, signal, sys, time
import library
def tell(**facts):
    print(json.dumps(facts | {"pid": os.getpid(), "server": library.IMPORTED_IN}), flush=True)
"""


class Machine:
    def __init__(self, folder):
        self.folder, self.site, self._started = folder, folder / "site", []
        self.site.mkdir()
        for name, code in {"sitecustomize": SITE, "library": LIBRARY, "proxy": PROXY}.items():
            (self.site / f"{name}.py").write_text(code)

    def start(self, code="tell()", variables=None, secrets=None, own=None, **options):
        """`variables` and `secrets` are the run's, and `own` are this process's alone."""
        stem = self.folder / f"process-{len(self._started)}"
        stem.with_suffix(".py").write_text(PRELUDE + textwrap.dedent(code))
        path = os.pathsep.join([str(self.site), str(Path(__file__).parents[2])])
        environment = Environment({"PYTHONPATH": path} | (variables or {}), secrets or {}, sys.executable)
        environment.write(stem.with_suffix(".json"))
        process = subprocess.Popen(
            [sys.executable, self.site / "proxy.py", stem.with_suffix(".json"), stem.with_suffix(".py")],
            env=environment.with_secrets() | {servers.FOLDER_VARIABLE: str(self.folder)} | (own or {}),
            text=True,
            **{"stdout": subprocess.PIPE, "stdin": subprocess.DEVNULL} | options,
        )
        self._started.append(process)
        return process

    def run(self, *arguments, **options):
        process = self.start(*arguments, **options)
        facts = told(process)
        assert process.wait() == 0
        return facts

    def close(self):
        for process in self._started:
            process.kill()
            process.communicate()
        servers.stop(self.folder)


def told(process):
    return json.loads(process.stdout.readline())


def is_warm(facts):
    return facts["server"] != facts["pid"]


def has_handler(process, number):
    mask = Path(f"/proc/{process.pid}/status").read_text().partition("SigCgt:")[2].split()[0]
    return bool(int(mask, 16) & 1 << (number - 1))


@pytest.fixture
def machine():
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # a socket's path must be short
        machine = Machine(Path(folder))
        yield machine
        machine.close()


def test_two_runs_share_the_imports_and_neither_state_nor_secrets(machine):
    code = """
        library.state.append(1)
        tell(state=library.state, keys={k: v for k, v in os.environ.items() if k.endswith("KEY")},
             seen=[k for k in library.SEEN if k.endswith("KEY")], random=__import__("random").random())
    """
    first = machine.run(code, secrets={"A_KEY": "first-secret"})
    second = machine.run(code, secrets={"B_KEY": "second-secret"})
    assert is_warm(first) and first["server"] == second["server"]
    assert (first["keys"], second["keys"]) == ({"A_KEY": "first-secret"}, {"B_KEY": "second-secret"})
    assert second["state"] == [1] and second["seen"] == []
    assert first["random"] != second["random"]


def test_a_later_process_cannot_find_an_earlier_secret_in_its_memory(machine):
    search = """
        start, end, found = b"a-secret-", b"of-the-first-run", 0
        with open("/proc/self/mem", "rb", 0) as memory:
            for line in open("/proc/self/maps").readlines():
                if line.split()[1] == "rw-p":
                    low, high = (int(address, 16) for address in line.split()[0].split("-"))
                    data = os.pread(memory.fileno(), high - low, low)
                    found += sum(part.startswith(end) for part in data.split(start)[1:])
        tell(found=found)
    """
    owner = machine.run(search, secrets={"A_KEY": "a-secret-of-the-first-run"})
    later = machine.run(search)
    assert owner["server"] == later["server"]
    assert owner["found"] and not later["found"]


def test_the_libraries_are_imported_with_each_runs_own_variables(machine):
    code = "tell(seen=library.SEEN.get('MKL_CBWR'))"
    one, other = (machine.run(code, {"MKL_CBWR": value}) for value in ("AUTO", "AVX2"))
    assert is_warm(one) and is_warm(other)
    assert (one["seen"], other["seen"]) == ("AUTO", "AVX2")


def test_a_process_gets_its_own_cores_limits_folder_umask_and_descriptors(machine):
    def settle():
        os.umask(0o027)
        resource.setrlimit(resource.RLIMIT_NOFILE, (333, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))

    machine.run()
    code = """
        import resource
        os.write(int(os.environ["EXTRA_FD"]), sys.stdin.read().encode())
        tell(folder=os.getcwd(), umask=os.umask(0), files=resource.getrlimit(resource.RLIMIT_NOFILE)[0])
    """
    with (machine.folder / "extra").open("w") as extra, (machine.site / "library.py").open() as given:
        own, options = {"EXTRA_FD": str(extra.fileno())}, {"pass_fds": [extra.fileno()], "stdin": given}
        facts = machine.run(code, own=own, cwd=machine.site, preexec_fn=settle, **options)
    assert is_warm(facts)
    assert (facts["folder"], facts["umask"], facts["files"]) == (str(machine.site), 0o027, 333)
    assert (machine.folder / "extra").read_text() == LIBRARY

    core = {min(os.sched_getaffinity(0))}
    pinned = machine.run(
        "tell(cores=[*os.sched_getaffinity(0)])", preexec_fn=lambda: os.sched_setaffinity(0, core)
    )
    assert is_warm(pinned) and set(pinned["cores"]) == core


def test_a_process_imports_rlctl_from_its_own_copy(machine):
    machine.run()
    (package := machine.folder / "copy" / "rlctl").mkdir(parents=True)
    (package / "__init__.py").write_text(
        f"__path__.append({str(Path(servers.__file__).parents[2])!r})\nCOPY = 1\n"
    )
    own = {"PYTHONPATH": os.pathsep.join([str(package.parent), str(machine.site)])}
    facts = machine.run("import rlctl; tell(copy=rlctl.COPY)", own=own)
    assert is_warm(facts) and facts["copy"] == 1


@pytest.mark.parametrize(
    ("ending", "status"), [("sys.exit(28)", 28), ("1 / 0", 1), ("os.kill(os.getpid(), 15)", -15)]
)
def test_the_proxy_ends_as_the_process_does(machine, ending, status):
    process = machine.start(f"tell(); {ending}")
    assert is_warm(told(process))
    assert process.wait() == status


def test_a_signal_to_the_proxy_reaches_the_process(machine):
    process = machine.start("signal.signal(signal.SIGTERM, lambda *_: sys.exit(7)); tell(); time.sleep(600)")
    assert is_warm(told(process))
    until(lambda: has_handler(process, signal.SIGTERM))  # the child may print before its proxy is ready
    process.terminate()
    assert process.wait() == 7


def test_a_process_carries_its_attempts_tag_and_the_server_does_not(machine):
    tag = str(machine.folder / "run")
    proxy = machine.start("tell(); time.sleep(600)", own={processes.ATTEMPT_TAG: tag})
    facts = told(proxy)
    assert {process.pid for process in processes.tagged(processes.ATTEMPT_TAG, tag)} == {
        proxy.pid,
        facts["pid"],
    }
    assert [process.pid for process in servers.running(machine.folder)] == [facts["server"]]
    assert psutil.Process(facts["pid"]).cmdline()[2].endswith("process-0.py")


def test_a_process_outlives_its_server_but_not_its_proxy_even_when_stopped(machine):
    proxy = machine.start("tell(); input(); tell(); time.sleep(600)", stdin=subprocess.PIPE)
    facts = told(proxy)
    servers.stop(machine.folder)
    assert not servers.running(machine.folder)
    print(file=proxy.stdin, flush=True)
    assert told(proxy) == facts
    assert machine.run()["server"] != facts["server"]

    child = psutil.Process(facts["pid"])
    child.send_signal(signal.SIGSTOP)
    proxy.kill()
    until(lambda: is_gone(child))


@pytest.mark.parametrize("change", ["library.py", "library/__init__.py", "other-1.0.dist-info/RECORD"])
def test_an_upgrade_or_a_new_package_replaces_the_server(machine, change):
    before = machine.run()
    (machine.site / "notes.md").touch()
    assert machine.run()["server"] == before["server"]
    (machine.site / change).parent.mkdir(exist_ok=True)
    (machine.site / change).write_text(f"{LIBRARY}VERSION = 2")
    after = machine.run()
    assert is_warm(after) and after["server"] != before["server"]
    until(lambda: len(servers.running(machine.folder)) == 1)


def test_a_package_that_is_installed_during_the_imports_replaces_the_server(machine):
    install = "os.makedirs(os.path.dirname(__file__) + '/other-1.0.dist-info', exist_ok=True)"
    note = f"print(os.getpid(), file=open({str(machine.folder / 'servers')!r}, 'a'), flush=True)"
    (machine.site / "library.py").write_text(f"{LIBRARY}{install}\n{note}")
    facts = machine.run()
    _, second = map(int, (machine.folder / "servers").read_text().split())
    assert is_warm(facts) and facts["server"] == second


def test_a_process_can_reconfigure_its_output(machine):
    assert is_warm(machine.run("print(end=' '); sys.stdout.reconfigure(encoding='ascii'); tell()"))


def test_a_server_that_does_not_answer_and_a_lock_that_is_kept_hold_up_no_process(machine):
    server = machine.run()["server"]
    os.kill(server, signal.SIGSTOP)
    assert not is_warm(machine.run(own={"PATIENCE": "0.1"}))
    assert machine.run()["server"] != server
    lock = locks.try_lock(machine.folder / "warm" / "lock")
    assert not is_warm(machine.run(own={"PATIENCE": "0.1"}))
    os.close(lock)


@pytest.mark.parametrize(
    ("at_import", "named"),
    [
        ("device = open('/dev/zero')", "/dev/zero"),  # as initializing CUDA keeps /dev/nvidiactl open
        ("import threading; threading.Thread(None, signal.pause, 'probe', daemon=True).start()", "probe"),
        ("import sys; assert 'torch' not in sys.modules", "AssertionError"),
    ],
)
def test_libraries_that_cannot_be_forked_are_imported_by_each_process(machine, at_import, named):
    (machine.site / "library.py").write_text(LIBRARY + at_import)
    assert not is_warm(machine.run()) and not is_warm(machine.run())
    until(lambda: not servers.running(machine.folder))
    (verdict,) = machine.folder.glob("warm/*.cold")
    assert_names(verdict.read_text(), named)

    (machine.site / "library.py").write_text(LIBRARY)
    assert not is_warm(machine.run())
    os.utime(verdict, (0, 0))
    assert is_warm(machine.run())


@pytest.mark.parametrize(
    "settings", [{"variables": {"RLCTL_WARM": "0"}}, {"secrets": {"HF_ENDPOINT": "http://127.0.0.1:1"}}]
)
def test_no_server_is_used_when_turned_off_or_when_an_import_may_read_a_secret(machine, settings):
    assert not is_warm(machine.run(**settings))
    assert not servers.running(machine.folder)


def test_a_server_ends_when_idle_but_not_while_its_process_runs(machine):
    idle = psutil.Process(machine.run(variables={"IDLE": "1.5", "A": "1"})["server"])
    proxy = machine.start("tell(); time.sleep(600)", {"IDLE": "1.5"})
    busy = told(proxy)["server"]
    later = psutil.Process(machine.run(variables={"IDLE": "1.5", "A": "2"})["server"])
    until(lambda: is_gone(idle) and is_gone(later))
    assert machine.run(variables={"IDLE": "1.5"})["server"] == busy


def test_only_the_most_recently_used_servers_stay(machine):
    pids = [machine.run(variables={"N": str(n)})["server"] for n in range(servers.MAX_SERVERS)]
    assert machine.run(variables={"N": "0"})["server"] == pids[0]
    pids.append(machine.run(variables={"N": "new"})["server"])
    until(lambda: {process.pid for process in servers.running(machine.folder)} == set(pids) - {pids[1]})
