"""Telling a run's hooks of its guards and endings: at least once, in order, and as JSON on stdin only."""

import asyncio
import contextlib
import json
import os
import signal
import tempfile
import time
from pathlib import Path

from rlctl.daemon.files import folders
from rlctl.daemon.store.writer import Store, persistently
from rlctl.errors import describe
from rlctl.run.events import Log
from rlctl.run.folder import RunFolder
from rlctl.run.plan import Plan
from rlctl.system.environment import Environment, python

_TRIES = 6
_SECONDS = 30.0
_AT_ONCE = 16
_HEADS = """select notices.id, run, dir, hook, body, tries from notices join runs on runs.id = run
    where notices.id in (select min(id) from notices where due not null group by run, hook) and due <= ?"""


async def deliver_all(store: Store) -> None:
    in_hand: set[int] = set()

    async def deliver(id: int, run: str, dir: str, hook: str, body: str, tries: int) -> None:
        try:
            trouble = await _tell(RunFolder(Path(dir)), hook, json.loads(body))
        except folders.FolderHangs:  # this is no failure of the hook, so it does not count as a try
            postpone, later = "update notices set due = ? where id = ?", time.time() + folders.TIMEOUT_SECONDS
            await persistently(lambda: store.db.execute(postpone, (later, id)))
            in_hand.remove(id)
            return
        except Exception as error:  # one run's damaged folder must not end the daemon
            trouble = describe(error)

        def note() -> None:
            due = time.time() + 4**tries if trouble and tries + 1 < _TRIES else None
            with store.db.atomic():
                query = "update notices set tries = tries + 1, due = ? where id = ?"
                if store.db.execute(query, (due, id)).rowcount and trouble:
                    text = f"notify.{hook} failed ({trouble}); " + (
                        "it will be tried again" if due else "given up"
                    )
                    store.add_event(run, Log("daemon", "warning", text))

        await persistently(note)
        in_hand.remove(id)

    async with asyncio.TaskGroup() as group:
        while True:
            for id, *rest in await persistently(lambda: store.db.execute(_HEADS, [time.time()]).fetchall()):
                if id not in in_hand and len(in_hand) < _AT_ONCE:
                    in_hand.add(id)
                    group.create_task(deliver(id, *rest))
            await asyncio.sleep(0.5)


async def _tell(folder: RunFolder, hook: str, fields: dict[str, object]) -> str:
    """Returns what went wrong, if anything. A hook has the run's environment, with its proxies."""
    plan = await folders.call(folder.root, lambda: Plan.read(folder.plan))
    environment = await folders.call(folder.root, lambda: Environment.read(folder.environment))
    settings = plan.recipe.notify
    command, variables = settings.command, environment.whole()
    if hook == "webhook":
        command = python("rlctl.daemon.webhook", interpreter=environment.interpreter)
        variables["RLCTL_WEBHOOK"] = settings.webhook or environment.secrets[settings.webhook_secret or ""]
    # For chat services, which show `text`. It has none of the run's own words, which they would act on.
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
            await asyncio.wait_for(child.communicate(json.dumps(fields).encode() + b"\n"), _SECONDS)
        except TimeoutError:
            return f"no end within {_SECONDS:g} s"
        finally:
            if child.returncode is None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(child.pid, signal.SIGKILL)
        output.seek(0)
        printed = environment.redact(output.read(2**16).decode(errors="replace"))
    return f"status {child.returncode}: {printed.strip()[:300]}" if child.returncode else ""
