"""Listing and showing runs, and waiting for one."""

import time
from typing import Annotated

import msgspec
from cyclopts import Parameter

from rlctl.cli.follow import exit_status, follow_run, until_still
from rlctl.cli.output import Follow, Json, RunName, say_fields, say_json, say_state, say_table, tell
from rlctl.client.connection import connect
from rlctl.rpc import protocol
from rlctl.text.display import duration, number, one_line, size

_ENDED_SHOWN = 100


def ls(
    *,
    all: Annotated[bool, Parameter(help="Also those beyond the newest 100 that have ended.")] = False,
    disk: Annotated[bool, Parameter(help="Show the disk that each takes.")] = False,
    json: Json = False,
) -> None:
    """List the runs, newest first."""
    with connect() as client:
        runs = client.ask(protocol.ListRuns(None if all or json else _ENDED_SHOWN))
        sizes = client.ask(protocol.GetDiskUse([run.id for run in runs]), timeout=600) if disk else {}
    if json:
        say_json(
            [msgspec.structs.asdict(run) | {"disk_bytes": sizes.get(run.id)} for run in runs]
            if disk
            else runs
        )
        return
    if not runs:
        tell("There are no runs yet. Start one: rlctl submit quickstart --follow")
        return
    columns: dict[str, list[object] | None] = {
        "ID": [run.id for run in runs],
        "NAME": [run.name for run in runs],
        "OWNER": [run.owner for run in runs] if len({run.owner for run in runs}) > 1 else None,
        "STATE": [run.state for run in runs],
        "PRIORITY": [run.priority for run in runs] if any(run.priority for run in runs) else None,
        "STEP": [f"{run.step}/{run.steps}" for run in runs],
        "REWARD": [number(run.reward) for run in runs],
        "EVAL": [number(run.eval_reward) for run in runs],
        "LEFT": [duration(run.seconds_left) for run in runs],
        "DISK": [size(sizes.get(run.id, 0)) for run in runs] if disk else None,
        "REASON": [run.reason and one_line(run.reason, 60) for run in runs],
    }
    shown = {title: cells for title, cells in columns.items() if cells}
    say_table(list(shown), zip(*shown.values(), strict=True))
    if not all and sum(not run.active and run.state != "paused" for run in runs) == _ENDED_SHOWN:
        tell(f"Of the runs that have ended, these are the newest {_ENDED_SHOWN}. --all lists every one.")


def show(run: RunName, /, *, json: Json = False) -> None:
    """Show a run: its state and why, attempts, edits, checkpoints, workers, and where its time went."""
    with connect() as client:
        found = client.ask(protocol.GetRun(run))
    if json:
        say_json(found)
        return
    left = "" if found.seconds_left is None else f", {duration(found.seconds_left)} left"
    attempts = [
        f"{attempt.number}: {attempt.outcome or found.state} after "
        + duration((attempt.ended_at or time.time()) - attempt.started_at)
        + (f", cause: {attempt.cause}" if attempt.cause else "")
        + (f" ({one_line(attempt.reason, 120)})" if attempt.reason else "")
        for attempt in found.attempts
    ]
    edits = [f"step {edit.step}: {edit.describe()}" for edit in found.edits]
    edits += [
        f"to come{f' at step {edit.step}' * bool(edit.step)}: {edit.describe()}"
        for edit in found.pending_edits
    ]
    hung = [attempt for attempt in found.attempts if attempt.cause == "hang"][-1:]
    say_fields(
        [
            ("run", f"{found.name} ({found.id}), of {found.owner}, priority {found.priority}"),
            ("state", found.state),
            ("reason", found.reason),
            ("traceback", found.attempts[-1].traceback if found.state == "failed" else ""),
            ("step", f"{found.step} of {found.steps}{left}"),
            ("round", found.round and found.round.describe().removeprefix("round ")),
            ("reward", f"{number(found.reward)}, held out {number(found.eval_reward)}"),
            ("submitted", time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(found.submitted_at))),
            ("takes", found.demand),
            ("time", ", ".join(f"{part} {duration(spent)}" for part, spent in found.seconds.items())),
            ("attempts", "\n".join(attempts)),
            ("stacks", hung and f"of attempt {hung[0].number}: see `rlctl logs {found.id}`"),
            ("edits", "\n".join(edits)),
            ("checkpoints", ", ".join(map(str, found.checkpoints))),
            ("pinned", ", ".join(map(str, found.pinned))),
            ("workers", "\n".join(f"{one.role} on {one.node}, pid {one.pid}" for one in found.workers)),
            ("folder", found.dir),
        ]
    )


def wait(run: RunName, /, *, follow: Follow = False, json: Json = False) -> int:
    """Wait until a run ends or pauses. The exit status is 0 only if it succeeded."""
    with connect() as client:
        if follow and not json:
            return follow_run(client, client.ask(protocol.GetRun(run)).id, detached_status=130)
        ended = until_still(client, run)
    say_state(ended, json)
    return exit_status(ended)
