"""The commands that start runs: `submit`, `fork`, and `check`, which only shows the plan."""

from typing import Annotated

from cyclopts import Parameter, validators

from rlctl.cli.arguments import CheckpointName, Follow, Json, Overrides, RecipeName, WaitForNodes
from rlctl.cli.follow import follow_runs
from rlctl.cli.output import echo, echo_err, print_fields, print_json
from rlctl.client import submission
from rlctl.client.connection import Client, connect
from rlctl.config.load import sweeps
from rlctl.rpc import protocol
from rlctl.run.plan import Plan
from rlctl.text.display import number, size

Priority = Annotated[
    int,
    Parameter(
        help="A higher priority starts first, and preempts a lower one.",
        validator=validators.Number(gte=-1000, lte=1000),
    ),
]
After = Annotated[
    list[str] | None,
    Parameter(help="Start only when this run has succeeded. Can be repeated.", json_list=False),
]
Sweep = Annotated[
    list[str] | None,
    Parameter(help="One run for each value, as in train.lr=1e-6,1e-5. Repeat for a grid.", json_list=False),
]
Profile = Annotated[
    bool, Parameter(help="Write a Perfetto trace of step 2, or of the steps in train.profile_steps.")
]


def submit(
    recipe: RecipeName,
    /,
    *,
    overrides: Overrides = None,
    follow: Follow = False,
    priority: Priority = 0,
    after: After = None,
    sweep: Sweep = None,
    profile: Profile = False,
    wait_for_nodes: WaitForNodes = False,
    json: Json = False,
) -> int:
    """Check a recipe, queue it, and print the run's id."""
    recipes = sweeps.load(recipe, overrides or [], sweep or [])
    if profile and not any(each.train.profile_steps for each in recipes):  # step 1 also compiles kernels
        recipes = sweeps.load(recipe, [*(overrides or []), "train.profile_steps=[2]"], sweep or [])
    with connect() as client:
        plans = submission.submit(client, recipes, protocol.Queueing(priority, after or [], wait_for_nodes))
        return _report_queued(client, plans, json=json, follow=follow, is_sweep=bool(sweep))


def fork(
    run: CheckpointName,
    /,
    *,
    overrides: Overrides = None,
    follow: Follow = False,
    priority: Priority = 0,
    wait_for_nodes: WaitForNodes = False,
    json: Json = False,
) -> int:
    """Start a new run from another run's checkpoint, with its optimizer state and data position."""
    with connect() as client:
        plans = submission.fork(client, run, overrides or [], protocol.Queueing(priority, [], wait_for_nodes))
        return _report_queued(client, plans, json=json, follow=follow, is_sweep=False)


def check(
    recipe: RecipeName,
    /,
    *,
    overrides: Overrides = None,
    after: After = None,
    wait_for_nodes: WaitForNodes = False,
    json: Json = False,
) -> None:
    """Run every check of `submit` and show the plan, without queueing anything."""
    (loaded,) = sweeps.load(recipe, overrides or [], [])
    plan = submission.check(loaded, protocol.Queueing(0, after or [], wait_for_nodes))
    if json:
        print_json(plan)
    else:
        _print_plan(plan)


def _print_plan(plan: Plan) -> None:
    model = plan.model
    path = "native kernels" if model.is_native else "transformers fallback"
    is_selfplay = plan.recipe_table["algorithm"]["type"] == "selfplay"
    rows = f"{plan.rows:,} {'seed tasks' if is_selfplay else 'to train on'}"
    if plan.recipe.has_seeded_tasks:
        rows = "tasks from seeds"
    dropped = sum(entry.count for entry in plan.dropped)
    columns = ""
    if plan.prompt_key or plan.answer_key:
        columns = f"prompt: {plan.prompt_key or '(none)'}, answer: {plan.answer_key or '(none)'}"
    trial = "the first row's own answer" if plan.answer_key else "a dummy completion of the first row"
    scorers = [
        (name, f"{info.architecture}, {info.shape.parameters:,} parameters")
        for name, info in plan.scorers.items()
    ]
    at_most = "at most " if plan.recipe_table["algorithm"]["type"] == "rft" else ""
    work = f"completions: {plan.completions_per_step:,}, tokens: at most {plan.max_tokens_per_step:,}"
    other_memory = "".join(f", {name}: {size(need)}" for name, need in plan.other_memory_bytes.items())
    print_fields(
        [
            ("recipe", f"{plan.name} is ready to submit"),
            ("model", f"{model.architecture}, {model.shape.parameters:,} parameters"),
            ("path", f"{path}: {model.path_reason}"),
            ("rows", f"{rows}, {plan.eval_rows:,} held out, {dropped:,} dropped"),
            ("eval sets", ", ".join(f"{name}: {count:,}" for name, count in plan.eval_sets.items())),
            ("columns", columns + "".join(f", completion: {key}" for key in plan.completion_keys)),
            *_first_row(plan),
            ("reward", "" if plan.trial_reward is None else f"{number(plan.trial_reward)} for {trial}"),
            *scorers,
            ("tools", ", ".join(plan.tools)),
            ("sandbox", plan.sandbox),
            ("steps", f"{at_most}{plan.steps:,}"),
            ("each step", f"{work}, updates: {plan.updates_per_step}"),
            ("resources", plan.demand),
            ("layout", str(plan.layout or "")),
            ("memory", f"at least {size(plan.memory_bytes)} per device{other_memory}"),
            ("disk", f"up to {size(plan.disk_bytes)} of checkpoints"),
            *(("note", note) for note in plan.notes),
        ]
    )


def _first_row(plan: Plan) -> list[tuple[str, str]]:
    """Return the first row's prompt, or its training sequences with the trained text set apart."""
    if plan.first_row:
        return [("first row", plan.first_row)]
    if not plan.sequences:
        return [("prompt", plan.prompt.rstrip("\n"))]
    algorithm = plan.recipe_table["algorithm"]
    if "dpo" in (algorithm["type"], algorithm.get("method")) and len(plan.completions) == 2:
        chosen, rejected = plan.completions
        return [("prompt", plan.prompt.rstrip("\n")), ("learns", chosen), ("rejects", rejected)]
    fields = []
    for prompt, *later in plan.sequences:
        fields.append(("prompt", prompt.text.rstrip("\n")))
        for span in later:
            fields.append(("learns", span.text) if span.trained else ("then", span.text.strip("\n")))
    return fields


def _report_queued(
    client: Client, plans: dict[str, Plan], *, json: bool, follow: bool, is_sweep: bool
) -> int:
    ids = list(plans)
    for note in dict.fromkeys(note for plan in plans.values() for note in plan.notes):
        echo_err(f"note: {note}")
    if json:
        runs = [client.ask(protocol.GetRun(id)) for id in ids]
        print_json(runs if is_sweep else runs[0])
    else:
        echo("\n".join(ids))
    return follow_runs(client, ids) if follow else 0
