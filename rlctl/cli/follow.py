"""Follows a run in the terminal, with a progress bar and a line for each step."""

from rlctl.cli.output import echo_err
from rlctl.client.connection import Client
from rlctl.config.schema.metrics import EVAL_ACCURACY, matches, split_eval_set, with_eval_sets
from rlctl.rpc import protocol
from rlctl.rpc.reports import Run, RunDetail
from rlctl.run import events
from rlctl.text.display import duration, number, one_line, plain

DETACHED = 130
_HELD_OUT = {"eval/reward": "reward", "eval/divergence": "divergence", "eval/loss": "loss"}


def exit_status(run: Run) -> int:
    return 0 if run.state == "succeeded" else 1


def follow_runs(client: Client, ids: list[str]) -> int:
    """Follow runs one after the other. Ctrl-C detaches from all of them."""
    worst = 0
    for id in ids:
        status = follow_run(client, id, detached_status=DETACHED)
        if status == DETACHED:
            return 0
        worst = max(worst, status)
    return worst


def follow_run(client: Client, id: str, after: int = 0, detached_status: int = 0) -> int:
    """Show a run's progress from event number `after`, then its results. Returns an exit status."""
    try:
        run = _show_progress(client, id, after)
    except KeyboardInterrupt:
        echo_err(
            f"Detached; the run continues. Follow it: rlctl wait {id} --follow. End it: rlctl cancel {id}"
        )
        return detached_status
    echo_err(f"{run.name} ({id}) {run.state} at step {run.step} of {run.steps}")
    if run.reason:
        echo_err(run.reason)
    if run.state == "succeeded":
        _print_results(client, run)
        samples = f"samples {id}" if run.steps else f"samples {id} --eval"
        hints = {f"tui {id}": "charts, logs and samples", samples: "the model's completions"}
        if run.steps:
            hints[f"export {id} {run.name}-model"] = "a folder that transformers loads"
    else:
        hints = {f"show {id}": "the attempts and their causes", f"resume {id}": "from the last checkpoint"}
    width = max(map(len, hints))
    echo_err(
        "\n".join(["Next:", *(f"  rlctl {command:<{width}}  # {why}" for command, why in hints.items())])
    )
    return exit_status(run)


def _print_results(client: Client, run: Run) -> None:
    if not run.steps:  # the run only evaluated
        (metrics,) = client.ask(protocol.GetMetrics(run.id))
        names = [
            name for pattern in (*EVAL_ACCURACY, "eval/by/*") for name in metrics if matches(name, pattern)
        ]
        for name in sorted(names, key=lambda name: split_eval_set(name)[0]):
            echo_err(f"{one_line(name, 300)}  {number(metrics[name])}")
        return
    known = client.ask(protocol.GetRun(run.id)).metric_names
    for name in with_eval_sets(_HELD_OUT, known):
        if steps := client.ask(protocol.GetMetrics(run.id, [name])):
            first, last = steps[0][name], steps[-1][name]
            eval_set, pooled = split_eval_set(name)
            title = f"{_HELD_OUT[pooled].capitalize()} on {eval_set or 'held-out prompts'}"
            echo_err(f"{title} went from {first:.2f} to {last:.2f}.")


def _show_progress(client: Client, id: str, after: int) -> Run:
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

    console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn()
    note = TextColumn("{task.fields[note]}", markup=False)
    with Progress(*columns, note, console=console, transient=True, refresh_per_second=4) as progress:
        task = progress.add_task("", note="")
        for run, records in client.follow(id, after, echo_err):
            for record in records:
                if line := _event_line(run, record.event):
                    console.print(plain(line))
            progress.update(
                task, description=_phase(run), completed=run.step, total=run.steps, note=_note(run)
            )
    return run


def _phase(run: RunDetail) -> str:
    """Describe the current phase of the step, so that a long step does not look like a hang."""
    phase = run.progress.describe() if run.progress and run.state == "running" else ""
    return phase or run.state


def _note(run: Run) -> str:
    if run.seconds_left is None:
        return one_line(run.reason, 50)
    reward = "" if run.reward is None else f"reward {number(run.reward)}  "
    return f"{reward}{duration(run.seconds_left)} left"


def _format_metrics(values: dict[str, float], titles: dict[str, str]) -> str:
    return "  ".join(f"{title} {values[name]:.3f}" for name, title in titles.items() if name in values)


def _event_line(run: Run, event: events.Event) -> str:
    match event:
        case events.Metrics(step, values) if "time/eval" in values:
            return f"step {step}/{run.steps}  held-out {_format_metrics(values, _HELD_OUT)}"
        case events.Metrics(step, values) if "time/step" in values:
            left = duration((run.step_seconds or values["time/step"]) * max(0, run.steps - step))
            summary = _format_metrics(values, {"reward/mean": "reward", "divergence": "divergence"})
            summary = summary or _format_metrics(values, {"loss": "loss"})
            return f"step {step}/{run.steps}  {summary}  {left} left"
        case events.StateChanged("queued" | "starting" as state, reason) if reason or state == "starting":
            return f"{state}: {reason or 'loading the model'}"
        case events.Edit(step) | events.Round(step):
            return f"step {step}: {event.describe()}"
        case events.Log(_, "warning", text):
            return f"warning: {one_line(text, 200)}"
    return ""
