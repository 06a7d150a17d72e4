"""`doctor`, on a machine with each kind of fault. The sandbox's own are in tests/daemon/test_episodes.py."""

import json
import os
import signal
from types import SimpleNamespace

import psutil
import pytest

import rlctl as package
from rlctl.cli import app
from rlctl.client import is_running
from tests.support import npus
from tests.support.cli import Cli, free_port

TWO_GPUS = 'case "$1" in *=index) printf "0\\n1\\n" ;; *=memory.total) printf "81920\\n81920\\n" ;; esac'
NO_TORCH = "raise ImportError('libtorch_cpu.so: cannot open shared object file')"
# torch, as a build for the given accelerator answers where CUDA is or is not at hand.
TORCH_BUILD = """
import sys, warnings
if "rlctl.engine.jobs" in sys.orig_argv and "torch" in open(sys.orig_argv[-1] + "/request.json").read():
    import torch
    torch.backends.cuda.is_built = lambda: {built}
    torch.cuda.is_available = lambda: {starts} or bool(warnings.warn("The NVIDIA driver is too old"))
"""


class Machine:
    """Its programs and packages come before the real ones. Unless a test says so, torch is broken."""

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
        for name in ("CUDA_VISIBLE_DEVICES", "ASCEND_RT_VISIBLE_DEVICES"):
            cli.environment.pop(name, None)
        process = cli.start("doctor", "--json", env=variables)
        findings = json.loads(process.communicate(timeout=300)[0])
        faults = [one["finding"] for one in findings if not one["ok"]]
        assert process.returncode == bool(faults)
        assert is_sound == all(" is free, and " in one for one in faults)  # the real disks may be full
        assert all(list(one) == ["check", "ok", "finding", "fix"] for one in findings)
        assert all(one["ok"] != bool(one["fix"]) for one in findings)
        return findings


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


def said(findings, check, ok):
    return "\n".join(
        f"{one['finding']} {one['fix']}" for one in findings if (one["check"], one["ok"]) == (check, ok)
    )


def test_a_sound_machine_passes_with_no_daemon_started_and_nothing_contacted(machine, tmp_path):
    machine.use_the_real_torch()
    (deep := tmp_path / ("deep" * 25)).mkdir()
    findings = machine.examine(cli := Cli(deep), is_sound=True)
    assert {one["check"] for one in findings} == {"devices", "engines", "sandbox", "disk", "daemon"}
    assert "no GPU or NPU" in said(findings, "devices", True)
    assert "since the home's path is too long" in said(findings, "disk", True)
    assert "none is running" in said(findings, "daemon", True)
    assert not is_running(cli.home) and cli.processes() == []
    assert "BLOCKED" not in cli.notes.read_text()


@pytest.mark.parametrize(
    ("torch", "saying"), [(NO_TORCH, "libtorch_cpu.so"), ("import os; os.kill(os.getpid(), 9)", "status -9")]
)
def test_a_broken_torch_is_one_finding_and_the_others_are_still_made(torch, saying, machine, tmp_path):
    machine.add("torch.py", torch)
    machine.install("vllm", "0.9.2")
    machine.install("sglang", "1.0rc1")
    findings = machine.examine(Cli(tmp_path))
    assert saying in said(findings, "devices", False)
    assert "vllm: it is 0.9.2, and rlctl needs 0.33" in said(findings, "engines", False)
    assert "sglang 1.0rc1" in said(findings, "engines", True)
    assert "Landlock" in said(findings, "sandbox", True)


@pytest.mark.parametrize(
    ("built", "starts", "saying"),
    [
        (False, False, "this build has no CUDA Install a CUDA build"),
        (True, False, "CUDA does not start (The NVIDIA driver is too old) Upgrade the driver"),
        (True, True, "2 GPUs of up to 80.0 GiB"),
    ],
)
def test_gpus_need_a_torch_that_can_use_them(built, starts, saying, machine, tmp_path):
    machine.use_the_real_torch()
    machine.add("nvidia-smi", f"#!/bin/sh\n{TWO_GPUS}")
    machine.add("sitecustomize.py", TORCH_BUILD.format(built=built, starts=starts))
    cli = Cli(tmp_path)
    cli.environment["PYTHONPATH"] = os.environ.get("PYTHONPATH", "")
    assert saying in said(machine.examine(cli, is_sound=starts), "devices", starts)


def test_a_driver_that_fails_is_not_taken_for_no_gpu(machine, tmp_path):
    machine.use_the_real_torch()
    machine.add("nvidia-smi", "#!/bin/sh\necho 'Driver/library version mismatch'; exit 18")
    assert "version mismatch Mend the driver" in said(machine.examine(Cli(tmp_path)), "devices", False)


def test_npus_need_torch_npu_and_vllm_ascend(machine, tmp_path):
    machine.use_the_real_torch()
    machine.install("vllm", "0.33.0")
    cli, found = Cli(tmp_path), npus.machine_with(npus.ONE_CHIP_CARDS, tmp_path)
    findings = machine.examine(cli, **found)
    assert "torch_npu, which is not installed" in said(findings, "devices", False)
    assert "needs vllm-ascend" in said(findings, "engines", False)
    machine.install("vllm-ascend", "0.35.0")
    cli.environment["PYTHONPATH"] += f":{npus.STAND_IN}"
    assert "2 NPUs of up to 64.0 GiB" in said(machine.examine(cli, is_sound=True, **found), "devices", True)


@pytest.mark.namespaces
def test_a_small_or_read_only_disk_and_small_shared_memory_are_found(machine, tmp_path):
    machine.add("nvidia-smi", f"#!/bin/sh\n{TWO_GPUS}")
    (runs := tmp_path / "runs").mkdir()
    (tmp_path / "home").mkdir()
    mounts = {tmp_path / "home": "size=3m", runs: "ro", "/dev/shm": "size=64m"}
    script = "".join(f"mount -t tmpfs -o {options} none {place}; " for place, options in mounts.items())
    cli = Cli(tmp_path, prefix=["unshare", "-Urm", "sh", "-ec", f'{script}exec "$@"', "-"])
    faults = said(machine.examine(cli, RLCTL_RUNS=str(runs / "new")), "disk", False)
    assert f"home {cli.home.root}: only 3 MiB is free" in faults
    assert f"{runs} is no folder that you can write to" in faults
    assert "/dev/shm: only 64 MiB is free" in faults


def test_a_home_on_nfs_damaged_settings_and_an_open_socket_folder_are_found(
    machine, tmp_path, monkeypatch, capsys
):
    home = Cli(tmp_path).home
    (sockets := home.sockets()).chmod(0o755)
    home.settings.write_text('{"runs": ')
    mounts = [
        SimpleNamespace(mountpoint="/", fstype="ext4"),
        SimpleNamespace(mountpoint=str(tmp_path), fstype="nfs4"),
    ]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
    monkeypatch.setenv("RLCTL_HOME", str(home.root))
    monkeypatch.setenv("PYTHONPATH", str(machine.folder), prepend=":")
    monkeypatch.delenv("RLCTL_RUNS", raising=False)
    assert app.run(["doctor"]) == 1
    sockets.rmdir()
    shown = capsys.readouterr().out
    assert f"disk         FAULT: home {home.root}: it is on a network file system (nfs4)" in shown
    assert "\n  fix        Set RLCTL_HOME to a folder on a local disk." in shown
    assert "settings.json: it is damaged" in shown
    assert f"{sockets}: is not a private folder" in shown


def test_a_daemon_that_answers_is_frozen_or_is_of_another_version(own_rlctl, machine):
    pid = own_rlctl.json("daemon", "start")["pid"]
    assert f"rlctl {package.__version__}, pid {pid}" in said(machine.examine(own_rlctl), "daemon", True)
    os.kill(pid, signal.SIGSTOP)
    try:
        assert "running, but gives no answer" in said(machine.examine(own_rlctl), "daemon", False)
    finally:
        os.kill(pid, signal.SIGCONT)
    machine.add(
        "sitecustomize.py", "import sys; sys.path.append(''); import rlctl; rlctl.__version__ = '99.0'"
    )
    assert "this is 99.0 Run `rlctl daemon stop`" in said(machine.examine(own_rlctl), "daemon", False)


def test_with_a_key_it_is_that_daemon_that_is_asked(own_rlctl, machine, tmp_path):
    address, key = f"127.0.0.1:{free_port()}", tmp_path / "guest.key"
    own_rlctl("daemon", "start", "--listen", address)
    own_rlctl("keys", "add", "guest", "--file", key)
    assert json.loads(key.read_text())["address"] == address
    findings = machine.examine(own_rlctl, RLCTL_KEY=str(key))
    assert f"at {address}, where you are guest (viewer)" in said(findings, "daemon", True)
    own_rlctl("keys", "rm", "guest")
    assert "Ask an admin" in said(machine.examine(own_rlctl, RLCTL_KEY=str(key)), "daemon", False)
    key.write_text("half a key")
    assert "no key file" in said(machine.examine(own_rlctl, RLCTL_KEY=str(key)), "daemon", False)
