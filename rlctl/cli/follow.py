"""Following a run in the terminal: a progress bar where there is one, and a line per step."""

import fnmatch

from rlctl.cli.output import tell
from rlctl.client.connection import Client
from rlctl.rpc import protocol
from rlctl.rpc.reports import Run, RunDetail
from rlctl.run import events
from rlctl.text.display import duration, number, one_line, plain

_DETACHED = 130
_HELD_OUT = {"eval/reward": "reward", "eval/divergence": "divergence", "eval/loss": "loss"}


def until_still(client: Client, run: str) -> RunDetail:
    return client.until_still(run, tell)


def exit_status(run: Run) -> int:
    return 0 if run.state == "succeeded" else 1


def follow_runs(client: Client, ids: list[str]) -> int:
    """One after the other. Ctrl-C leaves them all."""
    statuses = [0]
    for id in ids:
        statuses.append(follow_run(client, id, detached_status=_DETACHED))
        if statuses[-1] == _DETACHED:
            return 0
    return max(statuses)


def follow_run(client: Client, id: str, after: int = 0, detached_status: int = 0) -> int:
    try:
        run = _show_progress(client, id, after)
    except KeyboardInterrupt:
        tell(f"Detached; the run goes on. Follow it: rlctl wait {id} --follow. End it: rlctl cancel {id}")
        return detached_status
    tell(
        f"{run.name} ({id}) {run.state} at step {run.step} of {run.steps}"
        + (f"\n{run.reason}" if run.reason else "")
    )
    if run.state == "succeeded":
        _tell_results(client, run)
        steps = {f"tui {id}": "charts, logs and samples"}
        steps[f"samples {id}" + " --eval" * (not run.steps)] = "what the model wrote"
        if run.steps:
            steps[f"export {id} {run.name}-model"] = "a folder that transformers loads"
    else:
        steps = {
            f"show {id}": "the attempts and their causes",
            f"resume {id}": "go on from the last checkpoint",
        }
    width = max(map(len, steps))
    tell("\n".join(["Next:", *(f"  rlctl {command:<{width}}  # {why}" for command, why in steps.items())]))
    return exit_status(run)


def _tell_results(client: Client, run: Run) -> None:
    if not run.steps:  # it only evaluated
        (figures,) = client.ask(protocol.GetMetrics(run.id))
        wanted = ("eval/reward", "eval/pass@*", "eval/majority@*", "eval/by/*")
        for name in (name for pattern in wanted for name in fnmatch.filter(figures, pattern)):
            tell(f"{one_line(name, 300)}  {number(figures[name])}")
        return
    for name, title in _HELD_OUT.items():
        if found := client.ask(protocol.GetMetrics(run.id, [name])):
            first, last = found[0][name], found[-1][name]
            tell(f"{title.capitalize()} on held-out prompts went from {first:.2f} to {last:.2f}.")


def _show_progress(client: Client, id: str, after: int) -> Run:
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

    console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn()
    figures = TextColumn("{task.fields[figures]}", markup=False)
    with Progress(*columns, figures, console=console, transient=True, refresh_per_second=4) as progress:
        task = progress.add_task("", figures="")
        for run, records in client.follow(id, after, tell):
            for record in records:
                if line := _line(run, record.event):
                    console.print(plain(line))
            shown = (
                f"reward {number(run.reward)}  " * (run.reward is not None)
                + f"{duration(run.seconds_left)} left"
            )
            progress.update(
                task,
                description=_doing(run),
                completed=run.step,
                total=run.steps,
                figures=shown if run.seconds_left is not None else one_line(run.reason, 50),
            )
    return run


def _doing(run: RunDetail) -> str:
    """So that a long step does not look like a hang."""
    now = run.progress
    return now.describe() if now and run.state == "running" and now.describe() else run.state


def _figures(values: dict[str, float], titles: dict[str, str]) -> str:
    return "  ".join(f"{title} {values[name]:.3f}" for name, title in titles.items() if name in values)


def _line(run: Run, event: events.Event) -> str:
    match event:
        case events.Metrics(step, values) if "time/eval" in values:
            return f"step {step}/{run.steps}  held-out {_figures(values, _HELD_OUT)}"
        case events.Metrics(step, values) if "time/step" in values:
            left = duration((run.step_seconds or values["time/step"]) * max(0, run.steps - step))
            figures = _figures(values, {"reward/mean": "reward", "divergence": "divergence"})
            return f"step {step}/{run.steps}  {figures or _figures(values, {'loss': 'loss'})}  {left} left"
        case events.Changed("queued" | "starting" as state, reason) if reason or state == "starting":
            return f"{state}: {reason or 'loading the model'}"
        case events.Edit(step) | events.Round(step):
            return f"step {step}: {event.describe()}"
        case events.Log(_, "warning", text):
            return f"warning: {one_line(text, 200)}"
    return ""
