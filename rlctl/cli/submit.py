"""`submit`, `check` and `fork`."""

from typing import Annotated

from cyclopts import Parameter, validators

from rlctl.cli.follow import follow_runs
from rlctl.cli.output import Follow, Json, Overrides, RecipeName, say, say_fields, say_json, tell
from rlctl.client import submission
from rlctl.client.connection import Client, connect
from rlctl.config.load import sweeps
from rlctl.rpc import protocol
from rlctl.run.plan import Plan
from rlctl.text.display import number, size

Priority = Annotated[
    int,
    Parameter(
        help="Higher ones start first, and preempt lower ones.",
        validator=validators.Number(gte=-1000, lte=1000),
    ),
]
After = Annotated[
    list[str] | None,
    Parameter(help="Start only when this run has succeeded. Can be repeated.", json_list=False),
]
WaitForNodes = Annotated[bool, Parameter(help="Queue it even if the present nodes could never hold it.")]
Sweep = Annotated[
    list[str] | None,
    Parameter(help="One run for each value, as in train.lr=1e-6,1e-5. Several multiply.", json_list=False),
]
Profile = Annotated[
    bool, Parameter(help="Leave a trace for Perfetto of step 2, or of the steps in train.profile_steps.")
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
    if profile and not any(one.train.profile_steps for one in recipes):  # step 1 also compiles kernels
        recipes = sweeps.load(recipe, [*(overrides or []), "train.profile_steps=[2]"], sweep or [])
    with connect() as client:
        plans = submission.submit(client, recipes, protocol.Queueing(priority, after or [], wait_for_nodes))
        return _announce(client, plans, json=json, follow=follow, several=bool(sweep))


def fork(
    run: Annotated[str, Parameter(help="RUN for its newest checkpoint, RUN@STEP, or RUN@best.")],
    /,
    *,
    overrides: Overrides = None,
    follow: Follow = False,
    priority: Priority = 0,
    wait_for_nodes: WaitForNodes = False,
    json: Json = False,
) -> int:
    """Start a run that goes on from another's checkpoint, with its optimizer and its place in the data."""
    with connect() as client:
        plans = submission.fork(client, run, overrides or [], protocol.Queueing(priority, [], wait_for_nodes))
        return _announce(client, plans, json=json, follow=follow, several=False)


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
    say_json(plan) if json else _show_plan(plan)


def _show_plan(plan: Plan) -> None:
    model, demand, dropped = plan.model, plan.demand, sum(entry.count for entry in plan.dropped)
    rows = f"{plan.rows:,} {'to train on' if plan.prompt_key else 'seed tasks'}"
    tried = "the first row's own answer" if plan.answer_key else "a made-up reply to the first row"
    say_fields(
        [
            ("recipe", f"{plan.name} is ready to submit"),
            ("model", f"{model.architecture}, {model.shape.parameters:,} parameters"),
            ("path", f"{'tuned' if model.is_native else 'plain padded'}: {model.path_reason}"),
            ("rows", f"{rows}, {plan.eval_rows:,} held out, {dropped:,} dropped"),
            (
                "columns",
                f"prompt: {plan.prompt_key}, answer: {plan.answer_key or '(none)'}" * bool(plan.prompt_key)
                + "".join(f", reply: {key}" for key in plan.completion_keys),
            ),
            *_first_row(plan),
            (
                "reward",
                f"{number(plan.trial_reward)} for {tried}" * (plan.trial_reward is not None),
            ),
            *(
                (name, f"{one.architecture}, {one.shape.parameters:,} parameters")
                for name, one in plan.scorers.items()
            ),
            ("tools", ", ".join(plan.tools)),
            ("sandbox", plan.sandbox),
            ("steps", "at most " * (plan.recipe_table["algorithm"]["type"] == "rft") + f"{plan.steps:,}"),
            (
                "each step",
                f"replies: {plan.completions_per_step:,}, tokens: at most {plan.max_tokens_per_step:,}, "
                f"updates: {plan.updates_per_step}",
            ),
            ("takes", demand),
            (
                "memory",
                f"at least {size(plan.memory_bytes)} per device"
                + "".join(f", {name}: {size(need)}" for name, need in plan.other_memory_bytes.items()),
            ),
            ("disk", f"up to {size(plan.disk_bytes)} of checkpoints"),
            *(("note", note) for note in plan.notes),
        ]
    )


def _first_row(plan: Plan) -> list[tuple[str, str]]:
    """The prompt, or every sequence that the row trains on, in which the trained text is told apart."""
    if not plan.sequences:
        return [("prompt", plan.prompt.rstrip("\n"))]
    algorithm = plan.recipe_table["algorithm"]
    if "dpo" in (algorithm["type"], algorithm.get("method")) and len(plan.completions) == 2:
        chosen, rejected = plan.completions
        return [("prompt", plan.prompt.rstrip("\n")), ("learns", chosen), ("rejects", rejected)]
    fields = []
    for prompt, *later in plan.sequences:
        fields.append(("prompt", prompt.text.rstrip("\n")))
        fields += [
            ("learns", span.text) if span.trained else ("then", span.text.strip("\n")) for span in later
        ]
    return fields


def _announce(client: Client, plans: dict[str, Plan], *, json: bool, follow: bool, several: bool) -> int:
    ids = list(plans)
    for note in dict.fromkeys(note for plan in plans.values() for note in plan.notes):
        tell(f"note: {note}")
    if json:
        runs = [client.ask(protocol.GetRun(id)) for id in ids]
        say_json(runs if several else runs[0])
    else:
        say("\n".join(ids))
    return follow_runs(client, ids) if follow else 0
