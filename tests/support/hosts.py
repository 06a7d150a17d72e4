"""Machines made of namespaces, on a network of their own that has no way out.

Each has its own name, address, mounts and processes, and sees the same files, as if on shared storage.
"""

import os
import shutil
import subprocess

import psutil

_OUTER = ["unshare", "--user", "--map-root-user", "--net", "--mount"]
_PATH = {"PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin"}
_IDLE = "echo; read"  # until its standard input closes; meanwhile the shell reaps orphans


def can_make_hosts():
    tools = all(shutil.which(tool, path=_PATH["PATH"]) for tool in ("unshare", "nsenter", "ip"))
    return tools and subprocess.run([*_OUTER, "true"], capture_output=True).returncode == 0


def _hold(command):
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=os.environ | _PATH)
    assert process.stdout.readline() == b"\n"
    return process


class _Place:
    def sh(self, script):
        subprocess.run([*self.prefix, "sh", "-ec", script], check=True, env=os.environ | _PATH)


class Network(_Place):
    def __init__(self):
        self._holder, self._hosts = _hold([*_OUTER, "bash", "-c", _IDLE]), []
        self.prefix = ["nsenter", f"--target={self._holder.pid}", "--preserve-credentials", "-U", "-n", "-m"]
        self.sh("ip link add lan type bridge; ip link set lan up")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for host in self._hosts:
            host.power_off()
        self._holder.communicate()

    def host(self, name):
        self._hosts.append(Host(self, name, len(self._hosts) + 1))
        return self._hosts[-1]


class Host(_Place):
    def __init__(self, network, name, number):
        # `rlctl join` keeps its lock in /tmp under the node's name, so two test processes need two names.
        self.name, self.address = f"test-host-{name}-{os.getpid()}", f"192.0.2.{number}"
        self._network, self._port = network, f"port{number}"
        own = ["unshare", "--net", "--uts", "--pid", "--fork", "--mount-proc", "--kill-child"]
        self._holder = _hold([*network.prefix, *own, "bash", "-c", _IDLE])
        (self._init,) = psutil.Process(self._holder.pid).children()
        self.prefix = [
            "nsenter",
            f"--target={self._init.pid}",
            "--preserve-credentials",
            "-U",
            "-n",
            "-m",
            "-u",
            "-p",
        ]
        network.sh(f"ip link add {self._port} master lan up type veth peer name eth0 netns {self._init.pid}")
        self.sh(f"hostname {self.name}; ip link set lo up")
        self.sh(f"ip addr add {self.address}/24 dev eth0; ip link set eth0 up")

    def cut_off(self):
        """Its packets vanish, and its processes live on."""
        self._network.sh(f"ip link set {self._port} nomaster")

    def power_off(self):
        if self._holder.poll() is None:
            self._init.kill()
            self._holder.communicate()
