"""Notifies a run's hooks of its guards and endings: at least once, in order, and as JSON on stdin only."""

import asyncio
import contextlib
import json
import os
import signal
import tempfile
import time
from pathlib import Path
from typing import Any

from rlctl.config.schema.notify import Notify
from rlctl.daemon.files import folders
from rlctl.daemon.store.writer import Store, with_retries
from rlctl.errors import describe
from rlctl.run.events import Log
from rlctl.run.folder import RunFolder
from rlctl.run.plan import Plan
from rlctl.system.environment import Environment, python

_MAX_TRIES = 6
_TIMEOUT_SECONDS = 30.0
_MAX_CONCURRENT = 16
# Selects the oldest undelivered notification of each hook, if it is due.
_NEXT_DUE = """select notices.id, run, dir, hook, body, tries from notices join runs on runs.id = run
    where notices.id in (select min(id) from notices where due not null group by run, hook) and due <= ?"""


async def deliver_all(store: Store) -> None:
    in_flight: set[int] = set()

    async def deliver(id: int, *columns: Any) -> None:
        await _try_delivery(store, id, *columns)
        in_flight.remove(id)

    async with asyncio.TaskGroup() as group:
        while True:
            due = await with_retries(lambda: store.db.execute(_NEXT_DUE, [time.time()]).fetchall())
            for id, *columns in due:
                if id not in in_flight and len(in_flight) < _MAX_CONCURRENT:
                    in_flight.add(id)
                    group.create_task(deliver(id, *columns))
            await asyncio.sleep(0.5)


async def _try_delivery(store: Store, id: int, run: str, dir: str, hook: str, body: str, tries: int) -> None:
    """Call the hook once, and record the outcome. A failure is retried with exponential backoff."""
    try:
        failure = await _call_hook(RunFolder(Path(dir)), hook, json.loads(body))
    except folders.FolderHangs:  # the hook has not failed, so this does not count as a try
        later = time.time() + folders.TIMEOUT_SECONDS
        await with_retries(lambda: store.db.execute("update notices set due = ? where id = ?", (later, id)))
        return
    except Exception as error:  # one run's damaged folder must not end the daemon
        failure = describe(error)

    def record() -> None:
        due = time.time() + 4**tries if failure and tries + 1 < _MAX_TRIES else None
        with store.db.atomic():
            query = "update notices set tries = tries + 1, due = ? where id = ?"
            if store.db.execute(query, (due, id)).rowcount and failure:
                outlook = "it will be tried again" if due else "given up"
                store.add_event(run, Log("daemon", "warning", f"notify.{hook} failed ({failure}); {outlook}"))

    await with_retries(record)


async def _call_hook(folder: RunFolder, hook: str, fields: dict[str, object]) -> str:
    """Run a hook in the run's environment, which has its proxies. Return what went wrong, if anything."""
    plan = await folders.call(folder.root, lambda: Plan.read(folder.plan))
    environment = await folders.call(folder.root, lambda: Environment.read(folder.environment))
    # Only this table is validated, because a hook may have to report that the rest of the recipe is invalid.
    notify = Notify.model_validate(plan.recipe_table["notify"])
    command = notify.command
    variables = environment.with_secrets()
    if hook == "webhook":
        command = python("rlctl.daemon.webhook", interpreter=environment.interpreter)
        variables["RLCTL_WEBHOOK"] = notify.webhook or environment.secrets[notify.webhook_secret or ""]
    # Chat services show `text`. It quotes nothing that the run printed, since they would act on markup.
    what = f"guard {fields['guard']} fired" if fields["event"] == "guard" else fields["event"]
    fields["text"] = f"rlctl: {fields['name']} ({fields['run']}) {what} at step {fields['step']}"
    with tempfile.TemporaryFile() as output:
        child = await asyncio.create_subprocess_exec(
            *folders.command_in(folder.root, command),
            stdin=asyncio.subprocess.PIPE,
            stdout=output,
            stderr=output,
            env=variables,
            process_group=0,
        )
        try:
            async with asyncio.timeout(_TIMEOUT_SECONDS):
                await child.communicate(json.dumps(fields).encode() + b"\n")
        except TimeoutError:
            return f"it did not finish within {_TIMEOUT_SECONDS:g} s"
        finally:
            if child.returncode is None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(child.pid, signal.SIGKILL)
        output.seek(0)
        printed = environment.redact(output.read(2**16).decode(errors="replace"))
    return f"status {child.returncode}: {printed.strip()[:300]}" if child.returncode else ""
