"""Listing, showing and steering runs."""

import time
from typing import Literal

from rlctl import protocol
from rlctl.cli.follow import exit_status, follow_run, updates
from rlctl.cli.output import Follow, Json, RunName, say, say_fields, say_json, say_table, tell
from rlctl.client import Client, connect
from rlctl.protocol import RunDetail
from rlctl.text import duration, number, one_line


def ls(*, json: Json = False) -> None:
    """List the runs, newest first."""
    with connect() as client:
        runs = client.ask(protocol.ListRuns())
    if json:
        say_json(runs)
    elif not runs:
        tell("There are no runs yet. Start one: rlctl submit quickstart --follow")
    else:
        say_table(
            ("ID", "NAME", "STATE", "STEP", "REWARD", "EVAL", "LEFT", "REASON"),
            (
                (
                    *(run.id, run.name, run.state, f"{run.step}/{run.steps}"),
                    *(number(run.reward), number(run.eval_reward), duration(run.seconds_left)),
                    one_line(run.reason, 60),
                )
                for run in runs
            ),
        )


def show(run: RunName, /, *, json: Json = False) -> None:
    """Show a run: its state and why, its attempts, checkpoints and workers."""
    with connect() as client:
        found = client.ask(protocol.GetRun(run))
    if json:
        say_json(found)
        return
    left = "" if found.seconds_left is None else f", {duration(found.seconds_left)} left"
    attempts = [
        f"{attempt.number}: {attempt.outcome or found.state} after "
        + duration((attempt.ended_at or time.time()) - attempt.started_at)
        + (f" ({one_line(attempt.cause, 80)})" if attempt.cause else "")
        for attempt in found.attempts
    ]
    say_fields(
        [
            ("run", f"{found.name} ({found.id})"),
            ("state", found.state),
            ("reason", found.reason),
            ("traceback", found.attempts[-1].traceback if found.state == "failed" else ""),
            ("step", f"{found.step} of {found.steps}{left}"),
            ("reward", f"{number(found.reward)}, held out {number(found.eval_reward)}"),
            ("submitted", time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(found.submitted_at))),
            ("attempts", "\n".join(attempts)),
            ("checkpoints", ", ".join(map(str, found.checkpoints))),
            ("workers", "\n".join(f"{one.role} on {one.node}, pid {one.pid}" for one in found.workers)),
            ("folder", found.dir),
        ]
    )


def wait(run: RunName, /, *, follow: Follow = False, json: Json = False) -> int:
    """Wait until a run ends or pauses. The exit status is 0 only if it succeeded."""
    with connect() as client:
        if follow and not json:
            return follow_run(client, client.ask(protocol.GetRun(run)).id, detached_status=130)
        ended = _until_still(client, run)
    _report(ended, json)
    return exit_status(ended)


def pause(run: RunName, /, *, json: Json = False) -> None:
    """Finish the step, write a checkpoint, and free the run's devices."""
    _halt(run, "pause", json)


def cancel(run: RunName, /, *, json: Json = False) -> None:
    """End a run now. Its history and its checkpoints stay."""
    _halt(run, "cancel", json)


def resume(run: RunName, /, *, follow: Follow = False, json: Json = False) -> int:
    """Queue a paused, failed or cancelled run again, to go on from its last checkpoint."""
    with connect() as client:
        seen = client.ask(protocol.GetStatus()).seq
        resumed = client.ask(protocol.Steer(run, "resume"))
        _report(resumed, json)
        return follow_run(client, resumed.id, seen) if follow else 0


def _halt(run: str, action: Literal["pause", "cancel"], json: bool) -> None:
    with connect() as client:
        _report(_until_still(client, client.ask(protocol.Steer(run, action)).id), json)


def _until_still(client: Client, run: str) -> RunDetail:
    for detail, _ in updates(client, run, client.ask(protocol.GetStatus()).seq):
        if not detail.active:
            break
    return detail


def _report(run: protocol.Run, json: bool) -> None:
    if json:
        say_json(run)
    else:
        say(f"{run.id} {run.state}" + (f": {run.reason}" if run.reason else ""))
