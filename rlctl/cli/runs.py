"""The commands that watch runs: `ls`, `show`, `wait` and `tui`."""

import gc
import sys
import time
from typing import Annotated

import msgspec
from cyclopts import Parameter

from rlctl.cli.arguments import Follow, Json, RunName, complete_run
from rlctl.cli.follow import DETACHED, exit_status, follow_run
from rlctl.cli.output import echo_err, print_fields, print_json, print_state, print_table
from rlctl.client.connection import connect
from rlctl.errors import BadInput
from rlctl.rpc import protocol
from rlctl.rpc.reports import RunDetail
from rlctl.text.display import duration, number, one_line, size

_ENDED_SHOWN = 100


def ls(
    *,
    all: Annotated[bool, Parameter(help="List every ended run, not only the newest 100.")] = False,
    disk: Annotated[bool, Parameter(help="Show each run's disk usage.")] = False,
    json: Json = False,
) -> None:
    """List the runs, newest first."""
    with connect() as client:
        runs = client.ask(protocol.ListRuns(None if all or json else _ENDED_SHOWN))
        sizes = client.ask(protocol.GetDiskUse([run.id for run in runs]), timeout=600) if disk else {}
    if json:
        with_sizes = (msgspec.structs.asdict(run) | {"disk_bytes": sizes.get(run.id)} for run in runs)
        print_json(list(with_sizes) if disk else runs)
        return
    if not runs:
        echo_err("There are no runs yet. Start one: rlctl submit quickstart --follow")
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
    print_table(list(shown), zip(*shown.values(), strict=True))
    if not all and sum(not run.active and run.state != "paused" for run in runs) == _ENDED_SHOWN:
        echo_err(f"Of the runs that have ended, these are the newest {_ENDED_SHOWN}. --all lists every one.")


def show(run: RunName, /, *, json: Json = False) -> None:
    """Show a run's state, attempts, edits, checkpoints and workers, and where its time went."""
    with connect() as client:
        detail = client.ask(protocol.GetRun(run))
    if json:
        print_json(detail)
    else:
        _print_run(detail)


def _print_run(run: RunDetail) -> None:
    left = "" if run.seconds_left is None else f", {duration(run.seconds_left)} left"
    attempts = [
        f"{attempt.number}: {attempt.outcome or run.state} after "
        + duration((attempt.ended_at or time.time()) - attempt.started_at)
        + (f", cause: {attempt.cause}" if attempt.cause else "")
        + (f" ({one_line(attempt.reason, 120)})" if attempt.reason else "")
        for attempt in run.attempts
    ]
    edits = [f"step {edit.step}: {edit.describe()}" for edit in run.edits]
    for edit in run.pending_edits:
        when = f"pending for step {edit.step}" if edit.step else "pending"
        edits.append(f"{when}: {edit.describe()}")
    hung = [attempt for attempt in run.attempts if attempt.cause == "hang"]
    workers = [f"{worker.role} on {worker.node}, pid {worker.pid}" for worker in run.workers]
    print_fields(
        [
            ("run", f"{run.name} ({run.id}), owner {run.owner}, priority {run.priority}"),
            ("state", run.state),
            ("reason", run.reason),
            ("traceback", run.attempts[-1].traceback if run.state == "failed" else ""),
            ("step", f"{run.step} of {run.steps}{left}"),
            ("round", run.round and run.round.describe().removeprefix("round ")),
            ("reward", f"{number(run.reward)}, held out {number(run.eval_reward)}"),
            ("submitted", time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(run.submitted_at))),
            ("resources", run.demand),
            ("time", ", ".join(f"{part} {duration(spent)}" for part, spent in run.seconds.items())),
            ("attempts", "\n".join(attempts)),
            ("stacks", hung and f"of attempt {hung[-1].number}: see `rlctl logs {run.id}`"),
            ("edits", "\n".join(edits)),
            ("checkpoints", ", ".join(map(str, run.checkpoints))),
            ("pinned", ", ".join(map(str, run.pinned))),
            ("mirror", run.mirror and run.mirror.describe()),
            ("workers", "\n".join(workers)),
            ("folder", run.dir),
        ]
    )


def wait(run: RunName, /, *, follow: Follow = False, json: Json = False) -> int:
    """Wait until a run ends or pauses. The exit status is 0 only if it succeeded."""
    with connect() as client:
        if follow and not json:
            return follow_run(client, client.ask(protocol.GetRun(run)).id, detached_status=DETACHED)
        ended = client.wait_until_inactive(run, echo_err)
    print_state(ended, json)
    return exit_status(ended)


def tui(
    run: Annotated[str | None, Parameter(help="The run to open.", completer=complete_run)] = None,
    /,
    *,
    read_only: Annotated[bool, Parameter(help="Hide the actions that change a run.")] = False,
) -> None:
    """Open the terminal UI: runs, live charts, samples, logs and the cluster."""
    from rlctl.tui.app import Dashboard

    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise BadInput("tui", "it needs a terminal", "In a script, use `rlctl ls`, `metrics` or `logs`.")
    with connect() as client:
        run_id = client.ask(protocol.GetRun(run)).id if run else None
    # Rendering creates many small objects, and by default a full collection stalls every few frames.
    gc.freeze()
    gc.set_threshold(20_000, 10, 50)
    Dashboard(client.where, run_id, read_only=read_only).run()
