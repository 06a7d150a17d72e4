"""The commands that steer runs and free their disk space."""

from typing import Annotated, Literal

from cyclopts import Parameter, validators

from rlctl.cli.arguments import CheckpointName, Follow, Json, Overrides, RunName, RunOrMirror, WaitForNodes
from rlctl.cli.follow import follow_run
from rlctl.cli.output import echo, echo_err, print_json, print_state, print_table
from rlctl.client import resuming
from rlctl.client.connection import connect
from rlctl.errors import BadInput
from rlctl.rpc import protocol
from rlctl.run import code
from rlctl.run.events import UserAction
from rlctl.text.display import size
from rlctl.text.urls import url_scheme

Step = Annotated[int | None, Parameter(validator=validators.Number(gte=1, lte=2**31))]


def pause(run: RunName, /, *, json: Json = False) -> None:
    """Finish the step, write a checkpoint, and free the run's devices."""
    _stop_run(run, "pause", json)


def cancel(run: RunName, /, *, json: Json = False) -> None:
    """End a run now. Its history and its checkpoints stay."""
    _stop_run(run, "cancel", json)


def _stop_run(run: str, action: Literal["pause", "cancel"], json: bool) -> None:
    with connect() as client:
        print_state(client.wait_until_inactive(client.ask(protocol.Steer(run, action)).id, echo_err), json)


def resume(
    run: RunOrMirror,
    /,
    *,
    steps: Step = None,
    overrides: Overrides = None,
    reload_code: bool = False,
    wait_for_nodes: WaitForNodes = False,
    follow: Follow = False,
    json: Json = False,
) -> int:
    """Queue a run that is paused or has ended, to continue from its last checkpoint.

    `--set` takes the keys of `rlctl set`, and those of the layout, such as resources.devices_per_node.

    Parameters
    ----------
    steps
        The run's new total number of steps.
    reload_code
        Copy your rewards, tools, agent and plug-in again from their submitted paths. An event shows this.
    """
    changes = [*(overrides or ()), *([f"train.steps={steps}"] if steps else [])]
    if url_scheme(run):
        from rlctl.client.restoring import restore  # pydantic is too slow for the other commands

        restored = restore(run, echo_err)
        if restored.state == "succeeded" and not changes:
            print_state(restored, json)
            return 0
        run = restored.id
    with connect() as client:
        last_seq = client.ask(protocol.GetStatus()).seq
        detail = client.ask(protocol.GetRun(run))
        if reload_code:
            files = code.collect([detail.recipe] if detail.recipe else [])
            if not files:
                raise BadInput(
                    "--reload-code", "the run has no Python reward, tool, agent or plug-in", "Omit it."
                )
            echo_err(f"The code is now {client.ask(protocol.ReplaceCode(detail.id, files), timeout=600)}.")
        resumed, notes = resuming.resume(client, detail, changes, wait_for_nodes=wait_for_nodes)
        for note in notes:
            echo_err(f"note: {note}")
        print_state(resumed, json)
        for record in client.ask(protocol.GetEvents(last_seq, detail.id, ["steered"])).records:
            if (
                isinstance(record.event, UserAction)
                and record.event.action == "resume"
                and record.event.detail
            ):
                echo_err(f"{record.event.detail.capitalize()}.")
        return follow_run(client, detail.id, last_seq) if follow else 0


def set_(
    run: RunName,
    /,
    *values: Annotated[str, Parameter(help="KEY=VALUE, as in train.lr=1e-5, kl_coef=0.1 or priority=5.")],
    at: Step = None,
    json: Json = False,
) -> None:
    """Change a run's settings from its next step on. The edit is recorded, and replayed after a crash.

    Parameters
    ----------
    at
        Apply the edit at this step instead.
    """
    if not values:
        raise BadInput("set", "there is nothing to set", f"For example: rlctl set {run} train.lr=1e-5")
    with connect() as client:
        changed = client.ask(protocol.EditRun(run, list(values), at))
        if json:
            print_json(client.ask(protocol.GetRun(changed.id)))
            return
    if all("priority" in value for value in values):  # a new priority applies at once
        when = ""
    elif at:
        when = f", at step {at}"
    else:
        when = ", from its next step" if changed.active else ", when it is resumed"
    echo(f"{changed.id}: {' '.join(values)}{when}")


def pin(
    run: CheckpointName,
    /,
    *,
    remove: Annotated[bool, Parameter(help="Unpin it.")] = False,
    json: Json = False,
) -> None:
    """Protect a checkpoint from pruning. Pinning a future step makes the run save a checkpoint there."""
    name, _, which = run.partition("@")
    with connect() as client:
        step = client.ask(protocol.Pin(name, which, remove))
    if json:
        print_json({"step": step, "pinned": not remove})
    else:
        echo(f"step {step} is {'unpinned' if remove else 'pinned'}")


def rm(run: RunName, /, *more: Annotated[str, Parameter(help="Further runs.")], json: Json = False) -> None:
    """Delete runs that are not active, with their history and checkpoints. Forks keep what they need."""
    with connect() as client:
        ids = list(dict.fromkeys(client.ask(protocol.GetRun(name)).id for name in (run, *more)))
        for id in ids:
            client.ask(protocol.Remove(id), timeout=600)
            if not json:
                echo(f"{id} removed")
    if json:
        print_json(ids)


def prune(
    *runs: Annotated[str, Parameter(help="By default, all of your runs that are not running.")],
    keep: Annotated[int, Parameter(validator=validators.Number(gte=0, lte=2**31))] = 1,
    all: bool = False,
    dry_run: bool = False,
    json: Json = False,
) -> None:
    """Delete checkpoints. Pinned checkpoints stay, as do those that a queued or unfinished run needs.

    Parameters
    ----------
    keep
        How many of each run's newest checkpoints to keep.
    all
        Also delete the best, the milestones and those that a guard holds.
    dry_run
        Only list what would be deleted.
    """
    with connect() as client:
        pruned = client.ask(protocol.Prune(list(runs), keep, all, dry_run), timeout=3600)
    if json:
        print_json(pruned)
        return
    if pruned:
        print_table(
            ("RUN", "CHECKPOINT", "SIZE"), ((item.run, item.name, size(item.bytes)) for item in pruned)
        )
    total = size(sum(item.bytes for item in pruned))
    echo_err(
        f"{'Would delete' if dry_run else 'Deleted'} {total}." if pruned else "There is nothing to prune."
    )
