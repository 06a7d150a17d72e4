"""The commands that read a run's history: `logs`, `events`, `metrics`, `samples` and `tasks`."""

import json as json_module
import time
from collections.abc import Iterator
from typing import Annotated

import msgspec
from cyclopts import Parameter, validators

from rlctl.cli.arguments import Csv, Json, RunName, require_one_format
from rlctl.cli.output import echo, echo_err, print_csv, print_fields, print_json, print_table
from rlctl.client import paging
from rlctl.client.connection import Client, connect
from rlctl.config.schema.metrics import with_eval_sets
from rlctl.config.schema.task_types import TaskType
from rlctl.errors import BadInput
from rlctl.rpc import protocol, reports
from rlctl.run import events
from rlctl.run.tasks import Task
from rlctl.text.display import number, one_line

_MAIN_METRICS = (
    *("round", "reward/mean", "eval/reward", "divergence", "eval/divergence", "loss", "eval/loss"),
    *("dpo/accuracy", "entropy", "grad_norm", "response_tokens/mean", "time/step"),
)
_SAMPLE_COLUMNS = (
    *("step", "row", "group", "label", "prompt", "response", "response_tokens", "finish"),
    *("reward", "advantage", "selection", "feedback", "error", "eval_set"),
)


def _event_pages(client: Client, id: str, kinds: list[str]) -> Iterator[reports.EventPage]:
    page = reports.EventPage([], 0, more=True)
    while page.more:
        page = client.ask(protocol.GetEvents(page.reached, id, kinds))
        yield page


def logs(
    run: RunName,
    /,
    *,
    follow: Annotated[bool, Parameter(alias="-f", help="Keep printing until the run ends.")] = False,
    json: Annotated[bool, Parameter(help="Print JSON; with --follow, one object per line.")] = False,
) -> None:
    """Print what a run's processes logged and printed."""
    entries = []

    def show(records: list[reports.EventRecord]) -> None:
        for record in records:
            if not isinstance(record.event, events.Log):
                continue
            entry = {"time": record.time, "attempt": record.attempt, **msgspec.structs.asdict(record.event)}
            if json and not follow:
                entries.append(entry)
            else:
                echo(json_module.dumps(entry) if json else events.log_line(record.time, record.event))

    with connect() as client:
        id = client.ask(protocol.GetRun(run)).id
        for page in _event_pages(client, id, ["log"]):
            show(page.records)
        if follow:
            for _, records in client.follow(id, page.reached, echo_err):
                show(records)
        elif json:
            print_json(entries)


def events_(run: RunName, /, *, json: Json = False) -> None:
    """Print a run's events: state changes, attempts, edits, guards, checkpoints, and who requested what."""
    with connect() as client:
        pages = _event_pages(client, client.ask(protocol.GetRun(run)).id, [*events.HISTORY_KINDS, "ended"])
        records = [record for page in pages for record in page.records]
    if json:
        print_json([_as_object(record) for record in records])
        return
    rows = []
    for record in records:
        if text := events.describe_event(record.event):
            when = time.strftime("%m-%d %H:%M:%S", time.localtime(record.time))
            rows.append((when, record.attempt, one_line(text, 300)))
    print_table(("TIME", "ATTEMPT", "EVENT"), rows)


def _as_object(record: reports.EventRecord) -> dict[str, object]:
    return {
        "seq": record.seq,
        "time": record.time,
        "attempt": record.attempt,
        **msgspec.to_builtins(record.event),
    }


def metrics(
    run: RunName,
    /,
    *names: Annotated[str, Parameter(help="By default the main metrics; with --json or --csv, all.")],
    json: Json = False,
    csv: Csv = False,
) -> None:
    """Print a run's metrics, one row per step."""
    require_one_format(json=json, csv=csv)
    with connect() as client:
        steps = client.ask(protocol.GetMetrics(run))
    known = sorted({name for step in steps for name in step} - {"step"})
    unknown = [name for name in names if name not in known]
    if steps and unknown:
        raise BadInput(unknown[0], "the run has no such metric", f"Use one of: {', '.join(known)}.")
    if json and names:
        print_json([{key: step[key] for key in ("step", *names) if key in step} for step in steps])
    elif json:
        print_json(steps)
    elif csv:
        columns = ["step", *(names or known)]
        print_csv(columns, ([step.get(name) for name in columns] for step in steps))
    elif not steps:
        echo_err("The run has no metrics yet.")
    else:
        shown = names or with_eval_sets(_MAIN_METRICS, known)
        rows = ((step["step"], *(number(step.get(name)) for name in shown)) for step in steps)
        print_table(("step", *shown), rows)


def samples(
    run: RunName,
    /,
    *,
    step: Annotated[int | None, Parameter(validator=validators.Number(gte=0, lte=2**31))] = None,
    worst: bool = False,
    errored: bool = False,
    eval: bool = False,
    limit: Annotated[int | None, Parameter(validator=validators.Number(gte=1))] = None,
    tokens: bool = False,
    json: Json = False,
    csv: Csv = False,
) -> None:
    """Print the completions of a step, with their rewards.

    Parameters
    ----------
    step
        By default the newest; with --errored, all steps.
    worst
        Lowest reward first.
    errored
        Only completions whose reward or episode failed.
    eval
        Completions of the held-out prompts.
    limit
        Print at most this many.
    tokens
        With --json, add token ids and per-token values.
    """
    require_one_format(json=json, csv=csv)
    if csv and tokens:
        raise BadInput("--tokens", "CSV has no column for per-token values", "Use --json.")
    with connect() as client:
        detail = client.ask(protocol.GetRun(run))
        request = protocol.GetSamples(detail.id, step, eval, errored, worst, tokens)
        completions = paging.samples(client, request, limit)
    if json:
        print_json([paging.sample_as_dict(sample, tokens) for sample in completions])
        return
    if not completions and (step or 0) > detail.step:
        echo_err(f"The run is at step {detail.step}.")
    elif not completions:
        echo_err("There are no such samples. Old ones are deleted: see `rlctl daemon start --help`.")
    if csv:
        _print_samples_csv(completions)
    else:
        _print_samples(completions)


def _print_samples_csv(samples: list[events.Sample]) -> None:
    parts = list(dict.fromkeys(name for sample in samples for name in sample.rewards))
    header = [*_SAMPLE_COLUMNS, *(f"rewards/{name}" for name in parts)]
    rows = [
        [getattr(sample, name) for name in _SAMPLE_COLUMNS] + [sample.rewards.get(name) for name in parts]
        for sample in samples
    ]
    for name in dict.fromkeys(name for sample in samples for name in sample.logged):
        header.append(f"logged/{name}")
        for row, sample in zip(rows, samples, strict=True):
            row.append(sample.logged.get(name))
    if any(sample.calls for sample in samples):
        header.append("calls")
        for row, sample in zip(rows, samples, strict=True):
            row.append(msgspec.json.encode(sample.calls).decode())
    print_csv(header, rows)


def _print_samples(samples: list[events.Sample]) -> None:
    group_prompt = ""
    for previous, sample in zip([None, *samples], samples, strict=False):
        if previous is None or (previous.step, previous.group) != (sample.step, sample.group):
            row = f"row {sample.row} ({sample.eval_set})" if sample.eval_set else f"row {sample.row}"
            echo(f"=== step {sample.step}, {sample.label or row}")
            group_prompt = next((call.prompt for call in sample.calls if call.prompt), sample.prompt)
            print_fields([("prompt", group_prompt.rstrip("\n"))])
        use = sample.selection or f"advantage {number(sample.advantage)}"
        ending = f"{sample.response_tokens} tokens, finish: {sample.finish}"
        echo(f"--- reward {number(sample.reward)}, {use}, {ending}")
        if sample.calls:
            _print_calls(sample.calls, group_prompt)
        else:
            print_fields([("response", sample.response or "(empty)")])
        print_fields([("feedback", sample.feedback), ("error", sample.error), *sample.logged.items()])


def _print_calls(calls: list[events.AgentCall], group_prompt: str) -> None:
    for count, call in enumerate(calls, 1):
        is_repeated = call.prompt and call.prompt == group_prompt
        prompt = "(the group's, as above)" if is_repeated else call.prompt.strip("\n")
        print_fields(
            [
                (f"call {count}", call.describe()),
                ("  prompt" if call.extends is None else "  added", prompt),
                ("  response", call.completion or ("(empty)" if call.error is None else "")),
                ("  error", call.error),
            ]
        )


def tasks(
    run: RunName,
    /,
    *,
    type: Annotated[TaskType | None, Parameter(help="Only the tasks of this type.")] = None,
    json: Annotated[bool, Parameter(help="Print JSON, one object per line: a file of seed tasks.")] = False,
) -> None:
    """Print the tasks in a self-play run's buffers, the oldest first."""
    newest_first: list[Task] = []
    with connect() as client:
        id = client.ask(protocol.GetRun(run)).id
        page = client.ask(protocol.FindTasks(id, type))
        while page.tasks:
            newest_first += page.tasks
            page = client.ask(protocol.FindTasks(id, type, before=newest_first[-1].number))
    if not newest_first:
        echo_err("The run has no tasks. Only a self-play run has tasks, once it has started.")
    for task in reversed(newest_first):
        if json:
            echo(json_module.dumps(msgspec.to_builtins(task)))
            continue
        echo(f"=== task {task.number}, {task.type}, step {task.step}, solve rate {number(task.solve_rate)}")
        calls = "\n".join(f"f({a}) == {b}" for a, b in zip(task.inputs, task.outputs, strict=True))
        print_fields([("program", task.program), ("calls", calls), ("hint", task.hint)])
