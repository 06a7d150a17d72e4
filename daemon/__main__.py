"""The daemon's process. `rlctl daemon start` checks the options, and starts this."""

import argparse
import asyncio
import logging
import signal
import sys
import time

from rlctl import locks, protocol
from rlctl.client import ALREADY_RUNNING
from rlctl.daemon.cluster import Cluster
from rlctl.daemon.server import Server
from rlctl.errors import RlctlError
from rlctl.paths import Home


async def serve(home: Home, cpus: int | None, gpus: list[str] | None, draining: bool) -> None:
    cluster = Cluster(home, cpus, gpus)
    server = Server(home, cluster, draining=draining)
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, server.stop, protocol.Stop())
    logging.info("serving %s with %s", home.root, cluster.capacity)
    await server.serve()


def main() -> None:
    parser = argparse.ArgumentParser(prog="rlctl daemon")
    parser.add_argument("--cpus", type=int)
    parser.add_argument("--devices", type=lambda text: [name for name in text.split(",") if name])
    parser.add_argument("--drain", action="store_true", help="start no queued run")
    options = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    home = Home.current()
    home.create()
    deadline = time.monotonic() + 1
    while locks.try_lock(home.lock) is None:  # a client that looks for a daemon holds it for an instant
        if time.monotonic() > deadline:
            sys.exit(ALREADY_RUNNING)
        time.sleep(0.02)
    try:
        asyncio.run(serve(home, options.cpus, options.devices, options.drain))
    except RlctlError as error:
        sys.exit(str(error))


main()
