"""Queues a run that serves a model, follows it, and removes it when the command ends."""

import contextlib
import os
import re
import secrets
import shutil
import socket
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec

from rlctl.client import staging
from rlctl.client.connection import Client, is_running
from rlctl.client.jobs import run_job
from rlctl.client.served_model import ServedModel
from rlctl.config.placement import place
from rlctl.config.recipe import Recipe
from rlctl.errors import BadInput, RlctlError
from rlctl.rpc import protocol
from rlctl.rpc.reports import RunEnvironment
from rlctl.run import checkpoints, code
from rlctl.run.folder import RunFolder
from rlctl.run.plan import Plan, Serving
from rlctl.system import locks
from rlctl.system.environment import Environment
from rlctl.system.files import write_atomically
from rlctl.system.paths import Home
from rlctl.text.urls import require_local

KEY_VARIABLE = "RLCTL_API_KEY"
_HOST = "127.0.0.1"
_LEAVE_SECONDS = 5.0


@dataclass(frozen=True)
class ServingRun:
    client: Client
    folder: RunFolder
    plan: Plan
    model: str
    base_url: str
    api_key: str

    @property
    def id(self) -> str:
        return self.folder.root.name

    def readiness(self, report: Callable[[str], None]) -> Iterator[None]:
        """Yield whenever the endpoint becomes ready, and `report` why it is not. Raises if the run ends."""
        shown = ""
        for run, _ in self.client.follow(self.id, self.client.ask(protocol.GetStatus()).seq, report):
            if not run.active:
                cause = "its run failed" if run.state == "failed" else f"its run was {run.state}"
                fix = f"See `rlctl logs {self.id}`." if run.state == "failed" else ""
                raise RlctlError(self.model, f"{cause}: {run.reason}" if run.reason else cause, fix)
            reason = run.reason or ("loading the model" if run.state == "starting" else "")
            status = f"{run.state}: {reason}"
            if status != shown and run.state == "running":
                yield
            elif status != shown and reason:
                report(status)
            shown = status

    def wait_until_ready(self, report: Callable[[str], None]) -> None:
        next(self.readiness(report))


@contextlib.contextmanager
def served(
    client: Client, model: ServedModel, recipe: Recipe, port: int, context_tokens: int | None, priority: int
) -> Iterator[ServingRun]:
    """Check the model, and queue its run. Unless the run fails, nothing is left of it after the block."""
    api_key = _api_key()
    cluster = client.ask(protocol.GetRunEnvironment())
    chosen = require_local("RLCTL_RUNS", os.environ.get("RLCTL_RUNS", ""))
    with contextlib.ExitStack() as stack:
        port = stack.enter_context(_reserved_port(port))
        serving = Serving(model.name, port, [checkpoint for _, checkpoint in model.checkpoints])
        with staging.new_folders(Path(chosen or cluster.runs).expanduser().resolve(), [staging.new_id()]) as (
            folder,
        ):
            plan = _stage(folder, model, recipe, serving, cluster, context_tokens)
            write_atomically(folder.api_key, api_key.encode())
        assert isinstance(client.where, Home)  # a remote client has been refused
        stack.callback(_remove, client.where, folder)
        lock = locks.try_lock(folder.command_lock)
        assert lock is not None
        stack.callback(os.close, lock)
        client.ask_until_done(protocol.Submit([str(folder.root)], protocol.Queueing(priority)))
        yield ServingRun(client, folder, plan, model.name, f"http://{_HOST}:{port}/v1", api_key)


def _api_key() -> str:
    key = os.environ.get(KEY_VARIABLE) or f"sk-{secrets.token_hex(24)}"
    if not re.fullmatch(r"[!-~]{1,256}", key):
        raise BadInput(
            KEY_VARIABLE, "it cannot be sent in a header", "Use up to 256 ASCII characters, without spaces."
        )
    return key


@contextlib.contextmanager
def _reserved_port(port: int) -> Iterator[int]:
    """Bind a port without listening. The driver can listen on it, and the kernel assigns it to nobody else
    while the run is queued."""
    with socket.socket() as reservation:
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            reservation.bind((_HOST, port))
        except OSError as error:
            cause = f"port {port} cannot be used ({error.strerror})"
            raise BadInput("--port", cause, "Choose another, or leave it out for any free port.") from None
        yield reservation.getsockname()[1]


def _stage(
    folder: RunFolder,
    model: ServedModel,
    recipe: Recipe,
    serving: Serving,
    cluster: RunEnvironment,
    context_tokens: int | None,
) -> Plan:
    placed, demand = place(recipe, cluster.nodes)
    demand.require(cluster.nodes)
    # The checkpoints are linked before the slow check, during which their run could prune them.
    for index, (source, _) in enumerate(model.checkpoints):
        checkpoints.link_checkpoint(source, folder.served_checkpoint(index), checkpoints.WEIGHTS)
    table = placed.model_dump(mode="json")
    environment = Environment.capture(recipe.env.set, recipe.secret_names, model.secrets | os.environ)
    environment.write(folder.environment)
    code.unpack(model.code, table, folder.code)
    plan = run_job(
        "serve",
        environment,
        recipe=table,
        demand=demand,
        folder=str(folder.root),
        serving=serving,
        parent=model.parent and str(model.parent.root),
        adapter=model.adapter and str(model.adapter),
        context_tokens=context_tokens,
        cluster=cluster,
    )
    return msgspec.convert(plan, Plan)


def _remove(home: Home, folder: RunFolder) -> None:
    """End the run, and delete it. Without a daemon, the driver ends by itself, as the lock is released."""
    id = folder.root.name
    folder.api_key.unlink(missing_ok=True)
    with contextlib.suppress(RlctlError), Client(home, _LEAVE_SECONDS) as client:
        if is_running(home) and not any(run.id == id for run in client.ask(protocol.ListRuns())):
            shutil.rmtree(folder.root, ignore_errors=True)  # the daemon has refused it
        elif is_running(home):
            with contextlib.suppress(BadInput):  # it has ended already
                client.ask(protocol.Steer(id, "cancel"))
            if client.wait_until_inactive(id, _give_up).state != "failed":
                client.ask(protocol.Remove(id))
    shutil.rmtree(folder.start, ignore_errors=True)  # its links would keep a pruned checkpoint's space


def _give_up(message: str) -> None:
    raise RlctlError("daemon", message)
