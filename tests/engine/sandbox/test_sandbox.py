"""Each limit of the local sandbox, against files, servers and processes that the test sets up."""

import errno
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil
import pytest

from rlctl.config.schema.tool import Sandbox
from rlctl.engine.sandbox.local import LocalSandbox
from rlctl.engine.sandbox.permits import MAX_FILES, MAX_THREADS, SyscallPolicy
from rlctl.engine.sandbox.results import SandboxDown
from tests.support.cli import is_gone, until

pytestmark = pytest.mark.landlock
SECRET = "hunter" + "2-4711"
REFUSED = ("PermissionError", "OSError: [Errno 18]")
SLEEPERS = "import os, time\nfor _ in range(2):\n    os.fork()\n"


def opened(**limits):
    return closing(LocalSandbox(Sandbox(**limits)))


@pytest.fixture(scope="module")
def sandbox():
    with pytest.MonkeyPatch.context() as patch, opened(memory_mib=512, max_output_mib=1) as box:
        patch.setenv("PASSWORD", SECRET)
        yield box


@pytest.fixture(scope="module")
def unconfined():
    """The same programs succeed here, which shows that it is the sandbox that stops them."""
    with opened(isolation=False) as box:
        yield box


def test_a_program_runs_as_under_python(sandbox):
    code = "import sys, numpy\nprint(numpy.arange(int(input())).sum(), __name__, 'é')\nsys.exit('bye')"
    assert sandbox.run(code, "5\n") == ("10 __main__ é\n", "bye\n", 1, "")
    assert sandbox.run("print(open('/dev/stdin').read())", "in").stdout == "in\n"
    failed = sandbox.run("x = 1\nprint(x / 0)")
    assert failed.failure == "ZeroDivisionError: division by zero"
    assert [line for line in failed.stderr.split("\n") if "File" in line] == [
        '  File "program.py", line 2, in <module>'
    ]
    busy = """
import asyncio, subprocess, sys, threading
asyncio.run(asyncio.sleep(0))
print(subprocess.check_output([sys.executable, "-c", "print(6 * 7)"], text=True), end="")
threading.Timer(0.05, print, ["late"]).start()
"""
    assert sandbox.run(busy).stdout == "42\nlate\n"
    assert len({sandbox.run("print({'a', 'b', 'c', 'd'})").stdout for _ in range(5)}) == 1


@pytest.mark.parametrize(
    "attempt",
    [
        "print(open(file).read())",
        "print(os.listdir(folder))",
        "open(file, 'a').write('x')",
        "open(folder + '/new', 'w')",
        "os.open(file, os.O_RDONLY | os.O_TRUNC)",
        "os.truncate(file, 0)",
        "os.remove(file)",
        "os.rename(file, 'mine')",
        "os.link(file, 'mine')",
        "os.symlink(file, 'mine'); print(open('mine').read())",
        "os.chmod(file, 0o777)",
        "os.utime(file, (0, 0))",
        "os.mkdir(folder + '/new')",
        "open(os.path.dirname(os.__file__) + '/' + os.path.basename(folder), 'x')",
        "print(open(f'/proc/{parent}/environ').read())",
    ],
)
def test_the_users_files_are_out_of_reach(attempt, sandbox, unconfined, tmp_path):
    (file := tmp_path / "file").write_text(SECRET)
    before = file.stat()
    code = f"import os\nfile, folder, parent = {str(file)!r}, {str(tmp_path)!r}, {os.getpid()}\n{attempt}"
    assert sandbox.run(code).failure.startswith(REFUSED)
    assert (list(tmp_path.iterdir()), file.stat(), file.read_text()) == ([file], before, SECRET)
    if "__file__" not in attempt:
        assert not unconfined.run(code).failure


def test_neither_the_users_variables_nor_an_earlier_job_is_in_a_programs_memory(sandbox):
    sandbox.run(f"print('{SECRET}')", SECRET)
    search = """
import ctypes, gc, os, sys
halves = input().split()
found = [name for name, value in os.environ.items() if "".join(halves) in value]
found += [1 for one in gc.get_objects() for part in gc.get_referents(one)
          if isinstance(part, (str, bytes)) and "".join(halves) in str(part)]
print(found, sorted(fd for fd in range(64) if not ctypes.CDLL(None).fcntl(fd, 1) < 0))
"""
    assert sandbox.run(search, "hunter 2-4711").stdout == "[] [0, 1, 2]\n"
    fork_servers = [
        one for one in psutil.Process().children() if "sandbox.fork_server" in " ".join(one.cmdline())
    ]
    assert fork_servers and not any("PASSWORD" in one.environ() for one in fork_servers)


def test_the_scratch_folder_is_its_own_and_is_removed(sandbox):
    code = "import os\nprint(os.listdir(), os.getcwd())\nos.mkdir('a', 0o300)\nopen('a/b', 'w').write('x')"
    (first, one), (second, other) = (sandbox.run(code).stdout.split() for _ in range(2))
    assert first == second == "[]" and one != other
    assert not os.path.lexists(one) and not os.path.lexists(other)


@pytest.mark.parametrize(
    ("family", "kind"),
    [
        (socket.AF_INET, socket.SOCK_STREAM),
        (socket.AF_INET, socket.SOCK_DGRAM),
        (socket.AF_UNIX, socket.SOCK_DGRAM),
    ],
)
def test_there_is_no_network(family, kind, sandbox, unconfined):
    with socket.socket(family, kind) as server:
        server.bind(("127.0.0.1", 0) if family == socket.AF_INET else "")
        if kind == socket.SOCK_STREAM:
            server.listen()
        server.setblocking(False)
        make = "socketpair({}, {})[0]" if family == socket.AF_UNIX else "socket({}, {})"
        code = f"import socket\ns = socket.{make.format(family, kind)}\n"
        code += f"s.connect({server.getsockname()!r})\ns.send(b'hello')"
        receive = (
            (lambda: server.accept()[0].close()) if kind == socket.SOCK_STREAM else lambda: server.recv(9)
        )
        assert sandbox.run(code).failure.startswith("PermissionError")
        with pytest.raises(BlockingIOError):
            receive()
        assert not unconfined.run(code).failure
        receive()


def test_time_runs_out_for_one_that_spins_and_one_that_sleeps():
    with opened(timeout_seconds=0.3) as box:
        assert box.run("print('so far')\nwhile True: pass", eager=True) == ("so far\n", "", -9, "time")
        assert box.run("import time\ntime.sleep(600)").limit == "time"


def test_memory_is_limited_and_the_limit_stays(sandbox):
    assert sandbox.run("print(len(bytearray(2**28)))").stdout == f"{2**28}\n"
    assert sandbox.run("bytearray(2**29)").failure == "MemoryError"
    lift = "import resource\nresource.setrlimit(resource.RLIMIT_AS, (-1, -1))"
    assert sandbox.run(lift).failure.startswith("ValueError")
    assert sandbox.run("import os\nos.memfd_create('more')").failure.startswith("PermissionError")


@pytest.mark.parametrize(
    ("start", "most"),
    [
        ("os.fork() or os._exit(0)", 7),
        ("(t := threading.Thread(target=int)).start(); t.join()", MAX_THREADS),
        ("open(str(count), 'w').close()", MAX_FILES),
        ("os.mkdir(str(count))", MAX_FILES),
    ],
)
def test_processes_threads_and_files_are_counted(start, most, sandbox):
    code = "import os, threading\ntry:\n    for count in range(1000):\n"
    code += f"        {start}\nfinally:\n    print(count)"
    assert sandbox.run(code).stdout == f"{most}\n"


@pytest.mark.parametrize("file", ["sys.stdout", "sys.stderr", "open('big', 'w')"])
def test_output_is_limited(file, sandbox):
    result = sandbox.run(f"import sys\nfile = {file}\nwhile True: file.write('x' * 1000)")
    assert result.limit == "output" and len(result.stdout + result.stderr) <= 2**20


@pytest.mark.parametrize(
    "attempt",
    [
        "os.kill(other, 15)",
        "os.killpg(other, 15)",
        "signal.pidfd_send_signal(os.pidfd_open(other), 15)",
        "fcntl.fcntl(os.pipe()[0], fcntl.F_SETOWN, other)",
        "resource.prlimit(other, resource.RLIMIT_CPU, (0, 0))",
        "os.setpriority(os.PRIO_PROCESS, other, 19)",
        "os.kill(os.getppid(), 0)",
    ],
)
def test_no_other_process_can_be_touched(attempt, sandbox):
    with subprocess.Popen(["sleep", "60"], start_new_session=True) as other:
        result = sandbox.run(f"import fcntl, os, resource, signal\nother = {other.pid}\n{attempt}")
        alive = other.poll() is None
        other.kill()
    assert alive and result.failure.startswith("PermissionError")


def test_its_own_processes_can(sandbox):
    code = (
        "import subprocess\nchild = subprocess.Popen(['sleep', '60'])\nchild.terminate()\nprint(child.wait())"
    )
    assert sandbox.run(code).stdout == "-15\n"


def test_the_rules_hold_without_the_help_of_a_new_landlock():
    permits = SyscallPolicy(100, 8, group_of={100: 100, 101: 100, 7: 7}.get)
    targets = [0, 100, 101, -100, 7, -7, -1, 2**32 + 7]
    assert [permits("kill", [target % 2**64, 9]) for target in targets] == [0] * 4 + [errno.EPERM] * 4
    assert [permits("openat", [0, 0, os.O_TRUNC | mode]) for mode in range(4)] == [
        errno.EPERM,
        0,
        0,
        errno.EPERM,
    ]
    assert permits("clone", [0x10000000, 0]) == errno.EPERM  # a new user namespace


def test_nothing_is_left_running(sandbox):
    code = """
import os, time
if not (child := os.fork()):
    for escape in (os.setsid, os.setpgrp):
        try:
            escape()
        except PermissionError:
            pass
    if os.fork():
        os._exit(0)
    print(os.getpid(), flush=True)
    open("ready", "w")
    time.sleep(600)
while not os.path.exists("ready"):
    time.sleep(0.01)
"""
    assert not psutil.pid_exists(int(sandbox.run(code).stdout))


def family_of(process, size):
    return until(lambda: len(found := process.children(recursive=True)) == size and found)


def test_nothing_is_left_when_the_fork_server_or_its_owner_is_killed():
    owner = f"""
from rlctl.engine.sandbox.local import LocalSandbox, Sandbox
LocalSandbox(Sandbox(timeout_seconds=600.0)).run({SLEEPERS + "time.sleep(600)"!r})
"""
    process = psutil.Popen([sys.executable, "-c", owner])
    try:
        first = family_of(process, 5)
        process.children()[0].send_signal(signal.SIGKILL)
        until(lambda: all(map(is_gone, first)))
        second = family_of(process, 5)  # the program is run again
    finally:
        process.kill()
        process.wait()
    until(lambda: all(map(is_gone, second)))


def test_closing_ends_what_is_under_way():
    with ThreadPoolExecutor(1) as threads, opened(timeout_seconds=600.0) as box:
        before = set(psutil.Process().children())
        running = threads.submit(box.run, SLEEPERS + "time.sleep(600)")
        (fork_server,) = until(lambda: set(psutil.Process().children()) - before)
        family = family_of(fork_server, 4)
    assert isinstance(running.exception(), SandboxDown) and all(map(is_gone, [fork_server, *family]))
