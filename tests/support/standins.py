"""A real daemon that needs no Ray, for runs whose drivers are stand-ins."""

import subprocess
import sys

import msgspec

from benchmarks.stage import Driver
from rlctl.client.connection import Client
from rlctl.rpc import protocol
from rlctl.run import events
from rlctl.run.folder import RunFolder
from rlctl.system.daemon_settings import Settings
from tests.support.cli import until


def start_driver(stage, id):
    stage.queue(id)
    return Driver(RunFolder(stage.home.runs / id), stage.attempt(id, [events.Started([])], None))


class Daemon:
    """With `adopting`, it follows drivers and starts none, and believes in a Ray that it never contacts."""

    def __init__(self, cli, *, adopting):
        settings = Settings(ray="127.0.0.1:1" if adopting else "", cpus=64, gpus=[])
        arguments = ["--settings", msgspec.json.encode(settings).decode(), *["--drain"] * adopting]
        self.process = subprocess.Popen(
            [*cli.prefix, sys.executable, "-m", "rlctl.daemon", *arguments], env=cli.environment
        )
        self._client = Client(cli.home)
        self.ask = self._client.ask

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._client.__exit__()
        self.process.kill()
        self.process.wait()

    def listed(self, id):
        return next(run for run in self.ask(protocol.ListRuns()) if run.id == id)

    def reach(self, id, condition):
        until(lambda: condition(self.listed(id)), 60)
        return self.listed(id)

    def steps(self, id):
        return [step["step"] for step in self.ask(protocol.GetMetrics(id))]

    def stop(self, *, all=False):
        self.ask(protocol.Stop(all, 0))
        assert self.process.wait(60) == 0
