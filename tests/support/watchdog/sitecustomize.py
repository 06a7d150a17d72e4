"""Loaded by every Python process of a test daemon: it blocks, and notes, any reach beyond loopback."""

import ipaddress
import os
import sys

NOTES = None  # the daemon's fixture writes a path here
IN_OWN_NETWORK = os.uname().nodename.startswith("test-host-")  # see hosts.py


def note(text):
    with open(NOTES, "a") as file:  # noqa: PTH123
        file.write(f"{text} in {' '.join(sys.orig_argv)[:300]!r}\n")


def is_local(host):
    if host in (None, "", "0.0.0.0", "localhost", os.uname().nodename):
        return True
    try:
        return ipaddress.ip_address(host).is_loopback or (IN_OWN_NETWORK and host.startswith("192.0.2."))
    except ValueError:
        return False


def watch(event, arguments):
    if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    else:
        return
    if not is_local(host):
        note(f"BLOCKED {host}")
        raise OSError(f"the tests allow no traffic to {host}")


if NOTES:
    note("watching")
    sys.addaudithook(watch)
