"""The system call policy. seccomp allows the listed calls, and notifies the fork server of all others.

A decision rests on a call's numbers alone, never on memory that the program could change meanwhile.
"""

import ctypes
import errno
import fcntl
import os
import resource
import socket
import termios
from collections.abc import Callable, Sequence

# Landlock decides which files these reach. Calls that it does not govern (chmod, truncate, utime, setxattr,
# socket) are not here, nor are those that leave the process group or hold memory outside an address space.
ALLOWED = """
    read write readv writev pread64 pwrite64 preadv pwritev lseek close close_range dup dup2 dup3 pipe pipe2
    sendfile sendto recvfrom sendmsg recvmsg shutdown getsockname getpeername getsockopt
    stat lstat fstat newfstatat statx access faccessat faccessat2 readlink readlinkat getdents getdents64
    getcwd chdir fchdir rename renameat renameat2 unlink unlinkat rmdir ftruncate fsync fdatasync fadvise64
    poll ppoll select pselect6 epoll_create epoll_create1 epoll_ctl epoll_wait epoll_pwait eventfd2
    mmap munmap mremap mprotect madvise brk futex set_robust_list set_tid_address rseq arch_prctl
    rt_sigaction rt_sigprocmask rt_sigreturn rt_sigsuspend rt_sigpending rt_sigtimedwait sigaltstack
    alarm setitimer getitimer pause nanosleep clock_nanosleep clock_gettime clock_getres gettimeofday time
    getpid getppid gettid getuid geteuid getgid getegid getpgrp getrlimit getrusage times uname sysinfo
    getrandom sched_yield sched_getaffinity getcpu execve wait4 waitid exit exit_group restart_syscall
""".split()  # noqa: SIM905
OPENS = {"open": 1, "openat": 2}
"""The calls that open files, with the index of their flags. They are allowed without `CREATING_FLAGS`."""
CREATING_FLAGS = os.O_CREAT | os.O_TRUNC | (os.O_TMPFILE & ~os.O_DIRECTORY)
REQUESTS = {
    "fcntl": (
        *(fcntl.F_DUPFD, fcntl.F_DUPFD_CLOEXEC),
        *(fcntl.F_GETFD, fcntl.F_SETFD, fcntl.F_GETFL, fcntl.F_SETFL),
    ),
    "ioctl": (termios.TCGETS, termios.TIOCGWINSZ, termios.FIONBIO, termios.FIOCLEX, termios.FIONCLEX),
}
"""The calls that are allowed only with one of these values as their second argument."""

MAX_THREADS = MAX_FILES = 128
_CLONE_THREAD, _CLONE_NAMESPACES = 0x10000, 0x7E020000  # from linux/sched.h
_SOCKET_TYPE = 0xF


class SyscallPolicy:
    """Decides one program's system calls. A call returns 0 to allow, or the errno to fail with."""

    def __init__(self, group: int, processes: int, group_of: Callable[[int], int] = os.getpgid) -> None:
        self._group, self._group_of = group, group_of
        self._remaining = {"processes": processes - 1, "threads": MAX_THREADS, "files": MAX_FILES}

    def __call__(self, name: str, arguments: Sequence[int]) -> int:
        first, second, *_ = numbers = [ctypes.c_int(value).value for value in arguments]
        match name:
            case "clone" if not first & _CLONE_NAMESPACES:
                return self._spend("threads" if first & _CLONE_THREAD else "processes", errno.EAGAIN)
            case "fork" | "vfork":
                return self._spend("processes", errno.EAGAIN)
            # Before Linux 6.2, Landlock overlooks a truncation in an open that is not for writing.
            case "open" | "openat" if numbers[OPENS[name]] & os.O_ACCMODE in (os.O_WRONLY, os.O_RDWR):
                return self._spend("files", errno.EDQUOT)
            case "mkdir" | "mkdirat":
                return self._spend("files", errno.EDQUOT)
            case "kill" | "tgkill" if self._is_in_group(first):
                return 0
            case "socketpair" if (first, second & _SOCKET_TYPE) == (socket.AF_UNIX, socket.SOCK_STREAM):
                return 0  # a pair of datagram sockets could send to any other
            case "prlimit64" if first == 0 and (not arguments[2] or second == resource.RLIMIT_STACK):
                return 0
            case "clone3" | "openat2":  # their arguments are in memory; the C library falls back
                return errno.ENOSYS
        return errno.EPERM

    def _spend(self, kind: str, refusal: int) -> int:
        self._remaining[kind] -= 1
        return refusal if self._remaining[kind] < 0 else 0

    def _is_in_group(self, target: int) -> bool:
        try:
            return target in (0, -self._group) or (target > 0 and self._group_of(target) == self._group)
        except ProcessLookupError:
            return False
