"""Runs every check that comes before a run is queued, cheapest first, and writes the run's folder."""

import functools
import platform
import shutil
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

import msgspec

import rlctl
from rlctl.config.keys import path_marker
from rlctl.config.recipe import Recipe
from rlctl.config.validate.rules import check_recipe
from rlctl.engine.data import prompts
from rlctl.engine.jobs import mirror, scorers, starting_model
from rlctl.engine.jobs.fit import check_fit
from rlctl.engine.jobs.inputs import open_splits, prepare, share_inputs
from rlctl.engine.jobs.memory_plan import plan_memory
from rlctl.engine.jobs.node_sizes import node_sizes
from rlctl.engine.jobs.reward_trial import rewarded_splits
from rlctl.engine.jobs.servers import check_servers
from rlctl.engine.jobs.speculation import check_speculation
from rlctl.engine.jobs.trial import Trial, try_code, try_on_stored_row
from rlctl.engine.models import files, memory_estimate
from rlctl.engine.models.model_info import adapter_size, check_tensors
from rlctl.errors import BadInput
from rlctl.rpc.reports import RunEnvironment
from rlctl.run.folder import RunFolder
from rlctl.run.plan import Inputs, ModelShape, Plan, SourceRun
from rlctl.system.files import require_writable, sync, write_atomically
from rlctl.system.resources import Demand
from rlctl.text.display import size

_MAX_GROUPS = 200
_MAX_GROUP_NAME = 200


def run(
    recipe: dict[str, Any],
    demand: object,
    folder: str,
    source: object,
    origin: str | None,
    cluster: object = None,
    **options: Any,
) -> Plan:
    placed = Recipe.model_validate(recipe)
    check_recipe(placed)  # again, now that the values that were `auto` are known
    return check(
        placed,
        msgspec.convert(demand, Demand),
        RunFolder(Path(folder)),
        source=msgspec.convert(source, SourceRun | None),
        cluster=msgspec.convert(cluster, RunEnvironment | None),
        origin=RunFolder(Path(origin)) if origin else None,
        **options,
    )


def check(
    recipe: Recipe,
    demand: Demand,
    folder: RunFolder,
    notes: list[str],
    *,
    weights: bool = True,
    here: bool = True,
    cluster: RunEnvironment | None = None,
    source: SourceRun | None = None,
    origin: RunFolder | None = None,
) -> Plan:
    """Check a placed recipe, whose reward code is already in the folder, and write its plan.

    `here` says that the run was placed on this machine, and `cluster` has the nodes that it is limited to.
    A fork shares the prompts and model of its `origin`.
    `weights` is false for a dry run, which downloads no weights and does not sync its folder to the disk.
    """
    notes = list(notes)
    if recipe.checkpoint.mirror:
        mirror.run(recipe.checkpoint.mirror)
    if origin:
        inputs: Inputs = share_inputs(origin, folder)
        trial = try_on_stored_row(recipe, folder, folder.code)
    else:
        splits = open_splits(recipe)
        rewarded = [splits[name] for name in rewarded_splits(recipe)]
        rows = (row for split in rewarded for row in split.trial_rows())
        trial = try_code(recipe, folder.code, rows, rewarded[0].first_row())
        inputs = prepare(recipe, folder, splits, trial.schemas, source, notes)
    if recipe.plugin.step:  # it may make longer prompts than the data has, also in a fork that adds it
        inputs = msgspec.structs.replace(inputs, longest_prompt_tokens=recipe.data.max_prompt_tokens)
    recipe, inputs = starting_model.resolve(recipe, inputs, notes)
    adapter = adapter_size(inputs.model, recipe.lora) if recipe.lora.rank else 0
    model = msgspec.structs.replace(
        inputs.model, shape=msgspec.structs.replace(inputs.model.shape, adapter=adapter)
    )
    sequence_tokens = _longest_sequence(recipe, inputs)
    _check_command(recipe)
    _check_output_folders(recipe)
    _check_groups(recipe, folder)
    tokenizer = functools.cache(lambda: files.load_tokenizer(folder.tokenizer, inputs.model.trusted))
    scorer_models = scorers.examine(recipe, inputs, folder, tokenizer, weights=False)
    check_fit(recipe, inputs, scorer_models)
    servers = check_servers(recipe, {"policy": model, **scorer_models})
    memory = plan_memory(
        recipe, model, scorer_models, sequence_tokens, node_sizes(recipe, cluster, here=here)
    )
    notes += memory.notes
    if weights and any(scorer.revision for scorer in scorer_models.values()):
        # Download only now that the other checks have passed.
        scorer_models = scorers.examine(recipe, inputs, folder, tokenizer, weights=True)
    if not origin and not source:
        if weights and model.revision:
            model = files.fetch_weights(inputs.base_model or recipe.model.path, model)
        if weights or not model.revision:
            check_tensors(model)

    model = scorers.with_teachers_stop_tokens(model, scorer_models, notes)
    shape = model.shape
    steps, completions = recipe.algorithm.run_length(recipe, inputs.rows, inputs.eval_rows)
    if recipe.algorithm.is_on_policy:  # some rules need the length
        train = recipe.train.model_copy(update={"steps": steps, "epochs": None})
        check_recipe(recipe.model_copy(update={"train": train}))
    has_copies = memory_estimate.weight_copies(recipe) and not memory_estimate.has_warmup_reference(recipe)
    tokens = len(tokenizer()) if recipe.teacher or has_copies else 0
    is_tried = all(reward.has_trial_value for reward in recipe.reward)
    parent = inputs if isinstance(inputs, Plan) else None
    teachers = [scorer.shape for name, scorer in scorer_models.items() if name.startswith("teacher.")]
    plan = Plan(
        **{name: getattr(inputs, name) for name in Inputs.__struct_fields__ if name != "model"},
        model=model,
        scorers=scorer_models,
        real_tokens=min(tokens, shape.vocabulary, *(teacher.vocabulary for teacher in teachers)),
        name=recipe.name,
        steps=steps,
        completions_per_step=completions,
        max_tokens_per_step=completions * sequence_tokens,
        updates_per_step=recipe.train.total_updates_per_step if recipe.algorithm.trains else 0,
        trial_reward=trial.score.reward if is_tried else None,
        sandbox=trial.sandbox,
        demand=demand,
        layout=memory.layout,
        memory_bytes=memory.trainer_bytes,
        other_memory_bytes=memory.other_bytes,
        disk_bytes=_disk_bytes(recipe, shape, steps),
        notes=notes,
        versions=_versions(recipe) | servers,
        draft_model=check_speculation(recipe, model, notes, weights=weights, parent=parent),
        recipe_table=recipe.model_dump(mode="json"),
    )
    notes += _notes(recipe, plan, trial, shutil.disk_usage(folder.root).free)
    notes[:] = dict.fromkeys(notes)  # in place, since the plan holds this list
    if weights:
        for path in folder.root.rglob("*"):
            sync(path)
    write_atomically(folder.plan, msgspec.json.format(msgspec.json.encode(plan)))
    return plan


def _longest_sequence(recipe: Recipe, inputs: Inputs) -> int:
    if not recipe.generates:
        return inputs.longest_example_tokens
    generated = inputs.longest_prompt_tokens + recipe.rollout.max_response_tokens
    return max(generated, inputs.longest_example_tokens)


def _versions(recipe: Recipe) -> dict[str, str]:
    names = ["torch", "transformers", "ray", "math-verify"]
    if recipe.lora.rank:
        names.append("peft")
    if recipe.model.is_quantized:
        names.append("bitsandbytes")
    libraries = {name: version(name) for name in names}
    return {"rlctl": rlctl.__version__, "python": platform.python_version(), **libraries}


def _disk_bytes(recipe: Recipe, shape: ModelShape, steps: int) -> int:
    """Return the most disk space that the run's checkpoints take."""
    settings = recipe.checkpoint
    if settings.save == "off":
        return 0
    count = settings.keep + 1  # a new checkpoint is written before an old one is deleted
    if settings.mirror:  # an upload holds on to its checkpoint
        count += 1
    if recipe.evaluates:
        count += settings.keep_best
    if settings.keep_every_steps:
        count += steps // settings.keep_every_steps
    return min(count, steps) * memory_estimate.checkpoint_bytes(shape, recipe, full=settings.save == "full")


def _notes(recipe: Recipe, plan: Plan, trial: Trial, free: int) -> Iterator[str]:
    for entry in plan.dropped:
        key = entry.split if "." in entry.split else f"data.{entry.split}"
        yield f"{key}: {entry.count} dropped, {entry.reason}: {'; '.join(entry.places)}"
    for name, reward in zip(recipe.reward_names, recipe.reward, strict=True):
        if reward.accepts_equivalent_answers and not trial.score.parts.get(name, 1):
            yield f"reward {name!r} scores the first row's own answer 0: is data.answer_key right?"
    yield from trial.notes
    if trial.score.unscored:
        yield "every reward returns None for the first row, so nothing is learned from that row"
    has_columns = plan.prompt_key or (recipe.has_agent and not recipe.has_seeded_tasks)
    lacks_answer = has_columns and not plan.answer_key
    if trial.reads_ground_truth and lacks_answer and not recipe.algorithm.is_supervised:
        yield "no answer column was found, so a reward's ground_truth is None: data.answer_key names one"
    if recipe.has_agent and not plan.prompt_key and any(reward.needs_prompt for reward in recipe.reward):
        yield "no prompt column was found, so a judge or a reward model gets none: data.prompt_key names one"
    if not plan.model.stop_tokens:
        yield "the model has no end-of-sequence token, so every completion will run to the limit"
    if recipe.train.warmup_steps > plan.steps * recipe.train.schedule_units_per_step:
        yield f"train.warmup_steps is longer than the run's {plan.steps} steps, so train.lr is never reached"
    if plan.disk_bytes > free:
        yield f"checkpoints can take {size(plan.disk_bytes)}, and {size(free)} is free: see RLCTL_RUNS"


def _check_groups(recipe: Recipe, folder: RunFolder) -> None:
    for column in recipe.eval.group_by:
        values = prompts.Prompts(folder.prompts("eval")).values(column)
        longest = max(map(len, values), default=0)
        if len(values) > _MAX_GROUPS or longest > _MAX_GROUP_NAME:
            raise BadInput(
                "eval.group_by",
                f"column {column!r} has {len(values):,} values of up to {longest:,} characters",
                f"Use a column with at most {_MAX_GROUPS} values, of at most {_MAX_GROUP_NAME} characters.",
            )


def _check_output_folders(recipe: Recipe) -> None:
    for key, value in recipe.algorithm:
        marker = path_marker("algorithm", key, recipe.algorithm.type)
        if value and marker and marker.kind == "output":
            require_writable(f"algorithm.{key}", Path(value))


def _check_command(recipe: Recipe) -> None:
    command = recipe.notify.command
    if command and not shutil.which(command[0]):
        raise BadInput(
            "notify.command",
            f"there is no program {command[0]!r:.200}",
            'List a program and its arguments, as in ["mail", "-s", "rlctl", "me"]. No shell is used.',
        )
