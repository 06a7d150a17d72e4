"""Reading what a run recorded: logs, events, metrics, samples and tasks."""

import json as json_module
import time
from typing import Annotated

import msgspec
from cyclopts import Parameter, validators

from rlctl.cli.output import (
    Csv,
    Json,
    RunName,
    require_one_format,
    say,
    say_csv,
    say_fields,
    say_json,
    say_table,
    tell,
)
from rlctl.client import paging
from rlctl.client.connection import connect
from rlctl.config.schema.task_types import TaskType
from rlctl.errors import BadInput
from rlctl.rpc import protocol, reports
from rlctl.run import events
from rlctl.run.events import log_line
from rlctl.run.tasks import Task
from rlctl.text.display import number, one_line

_USUAL = (
    *("round", "reward/mean", "eval/reward", "divergence", "eval/divergence", "loss", "eval/loss"),
    *("dpo/accuracy", "entropy", "grad_norm", "response_tokens/mean", "time/step"),
)
_COLUMNS = (
    *("step", "row", "group", "label", "prompt", "response", "response_tokens", "finish"),
    *("reward", "advantage", "selection", "feedback", "error"),
)


def logs(
    run: RunName,
    /,
    *,
    follow: Annotated[bool, Parameter(alias="-f", help="Go on until the run ends.")] = False,
    json: Annotated[bool, Parameter(help="Print JSON; with --follow, one object per line.")] = False,
) -> None:
    """Print what a run's processes logged and printed."""
    entries = []

    def show(records: list[reports.Record]) -> None:
        for record in records:
            if not isinstance(record.event, events.Log):
                continue
            entry = {"time": record.time, "attempt": record.attempt, **msgspec.structs.asdict(record.event)}
            if json and not follow:
                entries.append(entry)
            else:
                say(json_module.dumps(entry) if json else log_line(record.time, record.event))

    with connect() as client:
        id = client.ask(protocol.GetRun(run)).id
        page = reports.Records([], 0, more=True)
        while page.more:
            page = client.ask(protocol.GetEvents(page.reached, id, ["log"]))
            show(page.records)
        if follow:
            for _, records in client.follow(id, page.reached, tell):
                show(records)
        elif json:
            say_json(entries)


def events_(run: RunName, /, *, json: Json = False) -> None:
    """Print a run's story: states, attempts, edits, guards, checkpoints, and who asked for what."""
    found: list[reports.Record] = []
    with connect() as client:
        id, page = client.ask(protocol.GetRun(run)).id, reports.Records([], 0, more=True)
        while page.more:
            page = client.ask(protocol.GetEvents(page.reached, id, [*events.STORY, "ended"]))
            found += page.records
    if json:
        say_json(
            [
                {"seq": one.seq, "time": one.time, "attempt": one.attempt} | msgspec.to_builtins(one.event)
                for one in found
            ]
        )
        return
    rows = [
        (time.strftime("%m-%d %H:%M:%S", time.localtime(one.time)), one.attempt, events.tell(one.event))
        for one in found
    ]
    say_table(
        ("TIME", "ATTEMPT", "EVENT"),
        ((at, attempt, one_line(text, 300)) for at, attempt, text in rows if text),
    )


def metrics(
    run: RunName,
    /,
    *names: Annotated[
        str, Parameter(help="The metrics to show. By default the main ones; with --json or --csv, all.")
    ],
    json: Json = False,
    csv: Csv = False,
) -> None:
    """Print a run's metrics, one row per step."""
    require_one_format(json=json, csv=csv)
    with connect() as client:
        steps = client.ask(protocol.GetMetrics(run))
    known = sorted({name for step in steps for name in step} - {"step"})
    if steps and (unknown := [name for name in names if name not in known]):
        raise BadInput(unknown[0], "the run has no such metric", f"Use one of: {', '.join(known)}.")
    if json:
        say_json(
            [{key: step[key] for key in ("step", *names) if key in step} for step in steps]
            if names
            else steps
        )
    elif csv:
        columns = ["step", *(names or known)]
        say_csv(columns, ([step.get(name) for name in columns] for step in steps))
    elif not steps:
        tell("The run has no metrics yet.")
    else:
        shown = names or [name for name in _USUAL if name in known]
        say_table(
            ("step", *shown), ((step["step"], *(number(step.get(name)) for name in shown)) for step in steps)
        )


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
    """Print the replies of a step, with their rewards.

    Parameters
    ----------
    step
        By default the newest; with --errored, all steps.
    worst
        Lowest reward first.
    errored
        Only replies whose reward failed.
    eval
        Replies to the held-out prompts.
    limit
        Print at most this many.
    tokens
        With --json, add token ids and per-token values.
    """
    require_one_format(json=json, csv=csv)
    if csv and tokens:
        raise BadInput("--tokens", "a table has no place for them", "Use --json.")
    with connect() as client:
        detail = client.ask(protocol.GetRun(run))
        request = protocol.GetSamples(detail.id, step, eval, errored, worst, tokens)
        found = paging.samples(client, request, limit)
    if json:
        say_json([paging.as_object(sample, tokens) for sample in found])
        return
    if not found and (step or 0) > detail.step:
        tell(f"The run is at step {detail.step}.")
    elif not found:
        tell("There are no such samples. Old ones are deleted: see `rlctl daemon start --help`.")
    _say_as_csv(found) if csv else _say_by_prompt(found)


def _say_as_csv(found: list[events.Sample]) -> None:
    parts = list(dict.fromkeys(name for sample in found for name in sample.rewards))
    say_csv(
        [*_COLUMNS, *(f"rewards/{name}" for name in parts)],
        ([*(getattr(one, name) for name in _COLUMNS), *map(one.rewards.get, parts)] for one in found),
    )


def _say_by_prompt(found: list[events.Sample]) -> None:
    for previous, sample in zip([None, *found], found, strict=False):
        if previous is None or (previous.step, previous.group) != (sample.step, sample.group):
            say(f"=== step {sample.step}, {sample.label or f'row {sample.row}'}")
            say_fields([("prompt", sample.prompt.rstrip("\n"))])
        verdict = f"reward {number(sample.reward)}, " + (
            sample.selection or f"advantage {number(sample.advantage)}"
        )
        say(f"--- {verdict}, {sample.response_tokens} tokens, finish: {sample.finish}")
        said = sample.response or "(empty)"
        say_fields([("response", said), ("feedback", sample.feedback), ("error", sample.error)])


def tasks(
    run: RunName,
    /,
    *,
    type: Annotated[TaskType | None, Parameter(help="Only those of one buffer.")] = None,
    json: Annotated[bool, Parameter(help="Print JSON, one object per line: a file of seed tasks.")] = False,
) -> None:
    """Print the tasks in a self-play run's buffers, the oldest first."""
    found: list[Task] = []
    with connect() as client:
        id = client.ask(protocol.GetRun(run)).id
        while page := client.ask(
            protocol.FindTasks(id, type, before=found[-1].number if found else None)
        ).tasks:
            found += page
    if not found:
        tell("The run has no tasks. Only self-play does, once it has started.")
    for task in reversed(found):
        if json:
            say(json_module.dumps(msgspec.to_builtins(task)))
            continue
        say(f"=== task {task.number}, {task.type}, step {task.step}, solve rate {number(task.solve_rate)}")
        calls = "\n".join(f"f({a}) == {b}" for a, b in zip(task.inputs, task.outputs, strict=True))
        say_fields([("program", task.program), ("calls", calls), ("hint", task.hint)])
