"""`doctor`, on a machine with each kind of fault."""

import json
import os
import re
import signal
import sys
import warnings
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest
import torch

import rlctl as package
from rlctl.client.connection import is_running
from rlctl.doctor import compute, service, storage
from tests.support import npus
from tests.support.cli import Cli, free_port, run_job_here
from tests.support.recipes import write_rows
from tests.support.refusals import assert_names

TWO_GPUS = 'case "$1" in *=index) printf "0\\n1\\n" ;; *=memory.total) printf "81920\\n81920\\n" ;; esac'
NO_TORCH = "raise ImportError('libtorch_cpu.so: cannot open shared object file')"
# It runs a command where some system calls fail, as they do in a container or on an older kernel.
WITHOUT = """
import errno, os, sys, pyseccomp
rules = pyseccomp.SyscallFilter(pyseccomp.ALLOW)
for name in sys.argv[1].split():
    rules.add_rule(pyseccomp.ERRNO(errno.ENOSYS), name)
rules.load()
os.execv(sys.argv[2], sys.argv[2:])
"""


class Machine:
    """Its programs and packages come before the real ones. In a new process, its torch is broken."""

    def __init__(self, folder):
        self.folder = folder / "machine"
        self.add("torch.py", NO_TORCH)
        self.add("nvidia-smi", "#!/bin/sh")

    def add(self, name, text):
        (path := self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text + "\n")
        path.chmod(0o755)

    def install(self, name, version):
        self.add(
            f"{name.replace('-', '_')}-{version}.dist-info/METADATA", f"Name: {name}\nVersion: {version}"
        )

    def use_the_real_torch(self):
        (self.folder / "torch.py").unlink()

    def examine(self, cli, is_sound=False, **variables):
        variables = {
            "PATH": f"{self.folder}:{os.environ['PATH']}",
            "PYTHONPATH": f"{self.folder}:{cli.environment['PYTHONPATH']}",
        } | variables
        with mock.patch.dict(cli.environment, variables):
            for name in ("CUDA_VISIBLE_DEVICES", "ASCEND_RT_VISIBLE_DEVICES"):
                cli.environment.pop(name, None)
            done = cli("doctor", "--json", status=None)
        findings = json.loads(done.stdout)
        faults = [item["fix"] for item in findings if not item["ok"]]
        assert done.returncode == bool(faults)
        assert is_sound == all("rlctl prune" in item for item in faults)  # the real disks may be full
        assert all(list(item) == ["check", "ok", "finding", "fix"] for item in findings)
        assert all(item["ok"] != bool(item["fix"]) for item in findings)
        return findings


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


@pytest.fixture
def quick(machine, monkeypatch):
    """The machine, on which the doctor looks at the test's own torch and packages, and tries no sandbox."""
    monkeypatch.setattr(compute, "run_job", run_job_here)
    monkeypatch.setattr(compute, "sandbox", lambda: "not tried")
    monkeypatch.syspath_prepend(machine.folder)
    return machine


def without(system_calls, folder):
    return Cli(folder, prefix=[sys.executable, "-c", WITHOUT, system_calls])


def report(findings, check, ok):
    return "\n".join(
        f"{item['finding']} {item['fix']}" for item in findings if (item["check"], item["ok"]) == (check, ok)
    )


@pytest.mark.landlock
def test_a_sound_machine_passes_with_no_daemon_started_and_nothing_contacted(machine, tmp_path):
    machine.use_the_real_torch()
    (deep := tmp_path / ("deep" * 25)).mkdir()
    cli = without("unshare setns mount pivot_root chroot ptrace", deep)  # the sandbox needs no namespaces
    findings = machine.examine(cli, is_sound=True)
    assert {item["check"] for item in findings} == {"devices", "engines", "sandbox", "disk", "daemon"}
    assert_names(report(findings, "devices", True), "CPU", torch.__version__)
    assert "Landlock" in report(findings, "sandbox", True)
    assert cli.home.root not in cli.home.sockets().parents
    assert_names(report(findings, "disk", True), cli.home.sockets())
    assert report(findings, "daemon", True) and "pid" not in report(findings, "daemon", True)
    assert not is_running(cli.home) and cli.processes() == []
    assert "BLOCKED" not in cli.notes.read_text()


@pytest.mark.landlock
def test_a_broken_torch_and_no_landlock_are_two_findings_and_the_others_are_still_made(machine, tmp_path):
    machine.install("vllm", "0.9.2")
    machine.install("sglang", "1.0rc1")
    findings = machine.examine(without("landlock_create_ruleset", tmp_path))
    assert "libtorch_cpu.so" in report(findings, "devices", False)
    assert_names(report(findings, "engines", False), "vllm", "0.9.2", "0.33")
    assert "sglang 1.0rc1" in report(findings, "engines", True)
    assert_names(report(findings, "sandbox", False), "Landlock", "sandbox.isolation = false")


@pytest.mark.landlock
def test_without_landlock_code_is_graded_only_with_the_fix_that_the_doctor_names(tmp_path):
    rlctl = without("landlock_create_ruleset", tmp_path)
    (recipe := tmp_path / "code.toml").write_text('reward = [{ type = "code" }]')
    rows = write_rows(
        tmp_path / "rows.jsonl", [{"response": "def f(): return 1", "tests": ["assert f() == 1"]}]
    )
    rlctl.refuses("grade", recipe, rows, at="sandbox", naming=["sandbox.isolation = false"])
    (row,) = rlctl.json("grade", recipe, rows, "--set=sandbox.isolation=false")
    assert row["reward"] == 1


def test_a_torch_that_kills_its_process_is_a_finding(machine, tmp_path, monkeypatch):
    monkeypatch.setattr(compute, "sandbox", lambda: "not tried")
    machine.add("torch.py", "import os; os.kill(os.getpid(), 9)")
    assert_names(report(machine.examine(Cli(tmp_path)), "devices", False), "torch", -9)


@pytest.mark.parametrize(
    ("built", "starts", "values"),
    [
        (False, False, ["CUDA build"]),
        (True, False, ["The NVIDIA driver is too old", "nvidia-smi"]),
        (True, True, ["2 GPUs", "80.0 GiB"]),
    ],
)
def test_gpus_need_a_torch_that_can_use_them(built, starts, values, quick, tmp_path, monkeypatch):
    def is_available():
        if not starts:
            warnings.warn("The NVIDIA driver is too old", stacklevel=1)
        return starts

    quick.add("nvidia-smi", f"#!/bin/sh\n{TWO_GPUS}")
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: built)
    monkeypatch.setattr(torch.cuda, "is_available", is_available)
    monkeypatch.setattr(storage, "_MIN_SHM_BYTES", 0)
    assert_names(report(quick.examine(Cli(tmp_path), is_sound=starts), "devices", starts), *values)


def test_a_driver_that_fails_is_not_taken_for_no_gpu(quick, tmp_path):
    quick.add("nvidia-smi", "#!/bin/sh\necho 'Driver/library version mismatch'; exit 18")
    assert_names(report(quick.examine(Cli(tmp_path)), "devices", False), "nvidia-smi", 18, "version mismatch")


def test_npus_need_torch_npu_and_vllm_ascend(quick, tmp_path, monkeypatch):
    quick.install("vllm", "0.33.0")
    monkeypatch.setitem(sys.modules, "torch_npu", None)
    cli, variables = Cli(tmp_path), npus.machine_with(npus.ONE_CHIP_CARDS, tmp_path)
    findings = quick.examine(cli, **variables)
    assert "torch_npu" in report(findings, "devices", False)
    assert "vllm-ascend" in report(findings, "engines", False)
    quick.install("vllm-ascend", "0.35.0")
    monkeypatch.setitem(sys.modules, "torch_npu", SimpleNamespace())
    assert_names(
        report(quick.examine(cli, is_sound=True, **variables), "devices", True), "2 NPUs", "64.0 GiB"
    )


@pytest.mark.namespaces
def test_a_small_or_read_only_disk_and_small_shared_memory_are_found(machine, tmp_path):
    machine.add("nvidia-smi", f"#!/bin/sh\n{TWO_GPUS}")
    (runs := tmp_path / "runs").mkdir()
    (tmp_path / "home").mkdir()
    mounts = {tmp_path / "home": "size=3m", runs: "ro", "/dev/shm": "size=64m"}
    script = "".join(f"mount -t tmpfs -o {options} none {place}; " for place, options in mounts.items())
    cli = Cli(tmp_path, prefix=["unshare", "-Urm", "sh", "-ec", f'{script}exec "$@"', "-"])
    findings = machine.examine(cli, RLCTL_RUNS=str(runs / "new"))
    home, folder, shared_memory = report(findings, "disk", False).splitlines()
    assert_names(home, cli.home.root, "3 MiB")
    assert_names(folder, runs, "write", "RLCTL_RUNS")
    assert_names(shared_memory, "/dev/shm", "64 MiB")


def test_a_home_on_nfs_damaged_settings_and_an_open_socket_folder_are_found(quick, tmp_path, monkeypatch):
    home = (cli := Cli(tmp_path)).home
    (sockets := home.sockets()).chmod(0o755)
    home.settings.write_text('{"runs": ')
    mounts = [
        SimpleNamespace(mountpoint="/", fstype="ext4"),
        SimpleNamespace(mountpoint=str(tmp_path), fstype="nfs4"),
    ]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
    shown = cli("doctor", status=1).stdout
    sockets.rmdir()
    faults = re.findall(r"^disk +FAULT: (.*)\n  fix +(.*)", shown, re.MULTILINE)
    on_nfs, damaged, not_private = map(" ".join, faults)
    assert_names(on_nfs, home.root, "nfs4", "RLCTL_HOME")
    assert_names(damaged, home.settings, "rlctl daemon start")
    assert_names(not_private, sockets, "private")


def test_a_daemon_that_answers_is_frozen_or_is_of_another_version(cold_rlctl, quick, monkeypatch):
    def finding(ok):
        return report(quick.examine(cold_rlctl, is_sound=ok), "daemon", ok)

    pid, version = cold_rlctl.json("daemon", "start")["pid"], package.__version__
    assert_names(finding(True), version, pid)
    os.kill(pid, signal.SIGSTOP)
    try:
        with mock.patch.object(service, "_TIMEOUT_SECONDS", 0.2):
            assert_names(finding(False), 0.2, cold_rlctl.home.log, cold_rlctl.home.lock)
    finally:
        os.kill(pid, signal.SIGCONT)
    monkeypatch.setattr(package, "__version__", "99.0")
    assert_names(finding(False), version, "99.0", "rlctl daemon stop")


def test_with_a_key_it_is_that_daemon_that_is_asked(cold_rlctl, quick, tmp_path):
    def finding(ok):
        return report(quick.examine(cold_rlctl, is_sound=ok, RLCTL_KEY=str(key)), "daemon", ok)

    address, key = f"127.0.0.1:{free_port()}", tmp_path / "guest.key"
    cold_rlctl("daemon", "start", "--listen", address)
    cold_rlctl("keys", "add", "guest", "--file", key)
    assert json.loads(key.read_text())["address"] == address
    assert_names(finding(True), address, "guest", "viewer")
    cold_rlctl("keys", "rm", "guest")
    assert_names(finding(False), address, "rlctl keys add")
    key.write_text("half a key")
    assert_names(finding(False), "RLCTL_KEY", key)
