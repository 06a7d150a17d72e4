"""Steering runs, and freeing the disk that they take."""

from typing import Annotated, Literal

from cyclopts import Parameter, validators

from rlctl.cli.follow import follow_run, until_still
from rlctl.cli.output import Follow, Json, Overrides, RunName, say, say_json, say_state, say_table, tell
from rlctl.client.connection import connect
from rlctl.errors import BadInput
from rlctl.rpc import protocol
from rlctl.run import code
from rlctl.run.events import Steered
from rlctl.text.display import size

Step = Annotated[int | None, Parameter(validator=validators.Number(gte=1, lte=2**31))]


def pause(run: RunName, /, *, json: Json = False) -> None:
    """Finish the step, write a checkpoint, and free the run's devices."""
    _halt(run, "pause", json)


def cancel(run: RunName, /, *, json: Json = False) -> None:
    """End a run now. Its history and its checkpoints stay."""
    _halt(run, "cancel", json)


def _halt(run: str, action: Literal["pause", "cancel"], json: bool) -> None:
    with connect() as client:
        say_state(until_still(client, client.ask(protocol.Steer(run, action)).id), json)


def resume(
    run: RunName,
    /,
    *,
    steps: Step = None,
    overrides: Overrides = None,
    reload_code: bool = False,
    follow: Follow = False,
    json: Json = False,
) -> int:
    """Queue a run that is paused or has ended, to go on from its last checkpoint.

    Parameters
    ----------
    steps
        Its new length in all.
    reload_code
        Take your rewards, tools and plug-in anew from where they were submitted. This goes on the record.
    """
    changes = [*(overrides or ()), *([f"train.steps={steps}"] if steps else [])]
    with connect() as client:
        seen, found = client.ask(protocol.GetStatus()).seq, client.ask(protocol.GetRun(run))
        if reload_code and not found.active:
            if not (mended := code.collect(filter(None, [found.recipe]))):
                raise BadInput(
                    "--reload-code", "the run has no Python reward, tool or plug-in", "Leave it out."
                )
            tell(f"The code is now {client.ask(protocol.ReplaceCode(found.id, mended), timeout=600)}.")
        if changes and not found.active:
            client.ask(protocol.Change(found.id, changes))
        say_state(client.ask(protocol.Steer(found.id, "resume")), json)
        for record in client.ask(protocol.GetEvents(seen, found.id, ["steered"])).records:
            if isinstance(record.event, Steered) and record.event.action == "resume" and record.event.detail:
                tell(f"{record.event.detail.capitalize()}.")
        return follow_run(client, found.id, seen) if follow else 0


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
        Make the edit at this step instead.
    """
    if not values:
        raise BadInput("set", "there is nothing to set", f"For example: rlctl set {run} train.lr=1e-5")
    with connect() as client:
        changed = client.ask(protocol.Change(run, list(values), at))
        if json:
            say_json(client.ask(protocol.GetRun(changed.id)))
            return
    when = f"at step {at}" if at else "from its next step" if changed.active else "when it is resumed"
    say(f"{changed.id}: {' '.join(values)}" + f", {when}" * any("priority" not in one for one in values))


def pin(
    run: Annotated[str, Parameter(help="RUN for its newest checkpoint, RUN@STEP, or RUN@best.")],
    /,
    *,
    remove: Annotated[bool, Parameter(help="Unpin it.")] = False,
    json: Json = False,
) -> None:
    """Keep a checkpoint from being pruned. A step that is still to come will get one."""
    name, _, which = run.partition("@")
    with connect() as client:
        step = client.ask(protocol.Pin(name, which, remove))
    say_json({"step": step, "pinned": not remove}) if json else say(f"step {step} is {'un' * remove}pinned")


def rm(run: RunName, /, *more: Annotated[str, Parameter(help="Further runs.")], json: Json = False) -> None:
    """Delete runs that are not active, with their history and checkpoints. Forks keep what they need."""
    with connect() as client:
        ids = list(dict.fromkeys(client.ask(protocol.GetRun(name)).id for name in (run, *more)))
        for id in ids:
            client.ask(protocol.Remove(id), timeout=600)
            if not json:
                say(f"{id} removed")
    if json:
        say_json(ids)


def prune(
    *runs: Annotated[str, Parameter(help="By default, all of yours that are not running.")],
    keep: Annotated[int, Parameter(validator=validators.Number(gte=0, lte=2**31))] = 1,
    all: bool = False,
    dry_run: bool = False,
    json: Json = False,
) -> None:
    """Delete checkpoints. Pinned ones stay, as do those that a queued or unfinished run needs.

    Parameters
    ----------
    keep
        How many of each run's newest to keep.
    all
        Also delete the best, the milestones and those that a guard holds.
    dry_run
        Only list what would go.
    """
    with connect() as client:
        pruned = client.ask(protocol.Prune(list(runs), keep, all, dry_run), timeout=3600)
    if json:
        say_json(pruned)
        return
    if pruned:
        say_table(("RUN", "CHECKPOINT", "SIZE"), ((one.run, one.name, size(one.bytes)) for one in pruned))
    total = size(sum(one.bytes for one in pruned))
    tell(f"{'Would delete' if dry_run else 'Deleted'} {total}." if pruned else "There is nothing to prune.")
