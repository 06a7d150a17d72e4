"""Runs the daemon. `rlctl daemon start` checks the options, and starts this module."""

import argparse
import asyncio
import contextlib
import logging
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import msgspec

from rlctl.client.connection import ALREADY_RUNNING
from rlctl.daemon.api.server import Server
from rlctl.daemon.api.service import Service
from rlctl.daemon.files.logs import start_logging
from rlctl.errors import RlctlError
from rlctl.rpc import protocol
from rlctl.system import locks
from rlctl.system.daemon_settings import Settings
from rlctl.system.paths import Home


async def serve(home: Home, settings: Settings, draining: bool) -> None:
    # Every attempt that waits for Ray to start holds a thread, and stopping Ray needs a thread too.
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(512))
    service = Service(home, settings, draining=draining)
    if settings.prometheus and not draining:
        from rlctl.daemon.api.prometheus import serve_metrics

        serve_metrics(settings.prometheus, home.database, service.node_reports)
    server = Server(service)
    with contextlib.suppress(OSError):  # on a full disk, the daemon is needed to free space
        settings.write(home.settings)
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, service.stop, protocol.Stop())
    logging.info("serving %s", home.root)
    await server.serve()


def main() -> None:
    parser = argparse.ArgumentParser(prog="rlctl daemon")
    parser.add_argument("--settings", help="as JSON; by default, those of the last start")
    parser.add_argument("--drain", action="store_true", help="start no queued run")
    options = parser.parse_args()
    home = Home.current()
    home.create()
    deadline = time.monotonic() + 1
    while locks.try_lock(home.lock) is None:  # a client that looks for a daemon holds the lock briefly
        if time.monotonic() > deadline:
            sys.exit(ALREADY_RUNNING)
        time.sleep(0.02)
    start_logging(home.log)
    try:
        if options.settings:
            settings = msgspec.json.decode(options.settings, type=Settings)
        else:
            settings = Settings.read(home.settings)
        asyncio.run(serve(home, settings, options.drain))
    except RlctlError as error:
        sys.exit(str(error))


main()
