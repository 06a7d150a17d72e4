"""Confines a process with Landlock (files) and seccomp (system calls). Neither needs root or namespaces."""

import contextlib
import ctypes
import fcntl
import os
import site
import struct
import sys
import tempfile
from pathlib import Path

import py_landlock
import pyseccomp

from rlctl.engine.sandbox import permits

_SYSTEM = (
    *("/bin", "/lib", "/lib64", "/usr/bin", "/usr/lib", "/usr/lib64", "/usr/local/lib"),
    *("/usr/share/zoneinfo", "/etc/ld.so.cache", "/dev/zero", "/dev/urandom"),
)
_ACCESS = py_landlock.AccessFs
_READ = _ACCESS.READ_FILE | _ACCESS.EXECUTE
# From linux/seccomp.h and linux/capability.h.
_SET_MODE_FILTER, _NEW_LISTENER, _CONTINUE = 1, 8, 1
_RECEIVE, _SEND = 0xC0502100, 0xC0182101
_NOTIFICATION, _RESPONSE = struct.Struct("QIIiIQ6Q"), struct.Struct("QqiI")
_CAPABILITY_VERSION = 0x20080522
_INSTRUCTION_BYTES = 8


def _readable() -> set[Path]:
    """Return the paths that a program may read: system programs and libraries, and this Python."""
    python_paths = [
        Path(prefix, part)
        for prefix in (sys.prefix, sys.base_prefix)
        for part in ("bin", "lib", "lib64", "pyvenv.cfg")
    ]
    packages = site.getsitepackages() + ([site.getusersitepackages()] if site.ENABLE_USER_SITE else [])
    paths = python_paths + [Path(path) for path in (*_SYSTEM, *packages)]
    return {path.resolve() for path in paths if os.access(path, os.R_OK)}


def _compiled_filter() -> bytes:
    rules = pyseccomp.SyscallFilter(pyseccomp.NOTIFY)

    def allow(name: str, *conditions: pyseccomp.Arg) -> None:
        if pyseccomp.resolve_syscall(pyseccomp.Arch.NATIVE, name) >= 0:  # else this architecture lacks it
            rules.add_rule(pyseccomp.ALLOW, name, *conditions)

    for name in permits.ALLOWED:
        allow(name)
    for name, index in permits.OPENS.items():
        allow(name, pyseccomp.Arg(index, pyseccomp.MASKED_EQ, permits.CREATING_FLAGS, 0))
    for name, requests in permits.REQUESTS.items():
        for request in requests:
            allow(name, pyseccomp.Arg(1, pyseccomp.EQ, request))
    with tempfile.TemporaryFile() as file:
        rules.export_bpf(file)
        file.seek(0)
        return file.read()


class Confinement:
    """The Landlock rules and the seccomp filter. They are built once, and each forked program enters them."""

    def __init__(self) -> None:
        self.name = f"Landlock (version {py_landlock.get_abi_version()}) and seccomp"
        self._libc = ctypes.CDLL(None, use_errno=True)
        self._filter = ctypes.create_string_buffer(code := _compiled_filter(), len(code))
        self._rules = py_landlock.Landlock(strict=False)
        for path in _readable():
            self._rules.add_path_rule(path, access=_READ | _ACCESS.READ_DIR if path.is_dir() else _READ)
        self._rules.add_path_rule(os.devnull, access=_ACCESS.READ_FILE | _ACCESS.WRITE_FILE)

    def enter(self, scratch: str) -> int:
        """Confine this process for good. Returns the seccomp notification file descriptor."""
        self._rules.allow_read_write(scratch).add_path_rule(scratch, access=_ACCESS.REFER).apply()
        self._checked(self._libc.capset(struct.pack("Ii", _CAPABILITY_VERSION, 0), bytes(24)))
        # libseccomp would compile the filter anew for each program, and not expose that descriptor.
        program = struct.pack("HP", len(self._filter) // _INSTRUCTION_BYTES, ctypes.addressof(self._filter))
        number = pyseccomp.resolve_syscall(pyseccomp.Arch.NATIVE, "seccomp")
        return self._checked(self._libc.syscall(number, _SET_MODE_FILTER, _NEW_LISTENER, program))

    @staticmethod
    def _checked(result: int) -> int:
        if result < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        return result

    @staticmethod
    def respond(listener: int, decide: permits.SyscallPolicy) -> None:
        """Receive one seccomp notification, and allow the call or make it fail."""
        with contextlib.suppress(FileNotFoundError):  # the caller has died, or was interrupted
            fcntl.ioctl(listener, _RECEIVE, notification := bytearray(_NOTIFICATION.size))
            id, _, _, number, _, _, *arguments = _NOTIFICATION.unpack(notification)
            try:
                name = pyseccomp.resolve_syscall(pyseccomp.Arch.NATIVE, number).decode()
            except ValueError:
                name = ""
            error = decide(name, arguments)
            fcntl.ioctl(listener, _SEND, _RESPONSE.pack(id, 0, -error, 0 if error else _CONTINUE))
