"""Every check that comes before a run is queued, cheapest first. What passes is laid out in a run folder."""

import functools
import platform
import shutil
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

import msgspec

import rlctl
from rlctl.config.algorithms.rft import RftSettings
from rlctl.config.recipe import Recipe
from rlctl.config.validate.rules import check_recipe
from rlctl.engine.data import prompts
from rlctl.engine.jobs import scorers
from rlctl.engine.jobs.fit import check_fit
from rlctl.engine.jobs.inputs import open_splits, prepare, share
from rlctl.engine.jobs.memory_plan import check_memory, memory_needed
from rlctl.engine.jobs.servers import check_servers, locate_draft
from rlctl.engine.jobs.trial import first_stored_case, rewarded_split, try_code
from rlctl.engine.models import files, memory_estimate
from rlctl.engine.models.model_info import adapter_size, check_tensors
from rlctl.errors import BadInput
from rlctl.rewards.types import Score
from rlctl.run.folder import RunFolder
from rlctl.run.plan import Inputs, Plan, Shape, Source
from rlctl.system.files import require_writable, sync, write_atomically
from rlctl.system.resources import Demand
from rlctl.text.display import size

_MOST_GROUPS = 200
_UNTRIED = ("classifier", "process", "code", "environment")  # a row's own answer says nothing of these


def run(
    recipe: dict[str, Any], demand: object, folder: str, source: object, origin: str | None, **options: Any
) -> Plan:
    placed = Recipe.model_validate(recipe)
    check_recipe(placed)  # again, now that the values that were `auto` are known
    return check(
        placed,
        msgspec.convert(demand, Demand),
        RunFolder(Path(folder)),
        source=msgspec.convert(source, Source | None),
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
    source: Source | None = None,
    origin: RunFolder | None = None,
) -> Plan:
    """`recipe` has been placed, `here` if on this machine, and the folder has its reward code.

    With `origin`, that run's prompts and model are shared. Otherwise they are read. `weights` is false for a
    dry run, which downloads no weights, and whose folder is not forced to the disk.
    """
    notes = [*notes]
    if origin:
        inputs: Inputs = share(origin, folder)
        trial = try_code(recipe, folder.code, first_stored_case(recipe, folder))
    else:
        splits = open_splits(recipe)
        trial = try_code(recipe, folder.code, splits[rewarded_split(recipe)].first_case())
        inputs = prepare(recipe, folder, splits, trial.schemas, source, notes)
    if recipe.plugin.step:  # it may make longer prompts than the data has, also in a fork that adds it
        inputs = msgspec.structs.replace(inputs, longest_prompt_tokens=recipe.data.max_prompt_tokens)
    adapter = adapter_size(inputs.model, recipe.lora) if recipe.lora.rank else 0
    model = msgspec.structs.replace(
        inputs.model, shape=msgspec.structs.replace(inputs.model.shape, adapter=adapter)
    )
    sampled = (inputs.longest_prompt_tokens + recipe.rollout.max_response_tokens) * recipe.generates
    sequence = max(sampled, inputs.longest_example_tokens)
    _check_command(recipe)
    if isinstance(recipe.algorithm, RftSettings) and recipe.algorithm.cache:
        require_writable("algorithm.cache", Path(recipe.algorithm.cache))
    _check_groups(recipe, folder)
    tokenizer = functools.cache(lambda: files.load_tokenizer(folder.tokenizer, inputs.model.trusted))
    others = scorers.examine(recipe, inputs, folder, tokenizer, weights=False)
    check_fit(recipe, inputs, others)
    servers = check_servers(recipe, {"policy": model, **others})
    if here:  # else memory is not known
        notes += check_memory(recipe, model.shape, others, sequence)
    if weights and any(one.revision for one in others.values()):  # only now that all else has passed
        others = scorers.examine(recipe, inputs, folder, tokenizer, weights=True)
    if not origin and not source:
        if weights and model.revision:
            model = files.fetch_weights(recipe.model.path, model)
        if weights or not model.revision:
            check_tensors(model)

    model = scorers.with_teachers_stop_tokens(model, others, notes)
    shape, (steps, replies) = model.shape, recipe.algorithm.run_length(recipe, inputs.rows, inputs.eval_rows)
    if recipe.algorithm.is_on_policy:  # some rules need the length
        train = recipe.train.model_copy(update={"steps": steps, "epochs": None})
        check_recipe(recipe.model_copy(update={"train": train}))
    compares = recipe.teacher or (
        memory_estimate.copies(recipe) and not memory_estimate.has_warmup_reference(recipe)
    )
    tokens = len(tokenizer()) if compares else 0
    memory = memory_needed(recipe, shape, others, sequence)
    teachers = [one.shape for name, one in others.items() if name.startswith("teacher.")]
    plan = Plan(
        **{name: getattr(inputs, name) for name in Inputs.__struct_fields__ if name != "model"},
        model=model,
        scorers=others,
        real_tokens=min(tokens, *(one.vocabulary for one in (shape, *teachers))),
        name=recipe.name,
        steps=steps,
        completions_per_step=replies,
        max_tokens_per_step=replies * sequence,
        updates_per_step=recipe.train.updates_per_step * recipe.algorithm.trains,
        trial_reward=None if any(one.type in _UNTRIED for one in recipe.reward) else trial.score.reward,
        sandbox=trial.sandbox,
        demand=demand,
        memory_bytes=memory.pop("trainer"),
        other_memory_bytes=memory,
        disk_bytes=_disk_bytes(recipe, shape, steps),
        notes=notes,
        versions=_versions(recipe) | servers,
        draft_model=locate_draft(recipe, weights=weights),
        recipe_table=recipe.model_dump(mode="json"),
    )
    notes[:] = dict.fromkeys(
        [*notes, *_notes(recipe, plan, trial.score, shutil.disk_usage(folder.root).free)]
    )
    if weights:
        for path in folder.root.rglob("*"):
            sync(path)
    write_atomically(folder.plan, msgspec.json.format(msgspec.json.encode(plan)))
    return plan


def _versions(recipe: Recipe) -> dict[str, str]:
    names = ["torch", "transformers", "ray", "math-verify", *["peft"] * bool(recipe.lora.rank)]
    return {"rlctl": rlctl.__version__, "python": platform.python_version()} | {
        name: version(name) for name in names
    }


def _disk_bytes(recipe: Recipe, shape: Shape, steps: int) -> int:
    """A new checkpoint is written before an old one goes."""
    rules = recipe.checkpoint
    count = (
        rules.keep
        + 1
        + rules.keep_best * bool(recipe.data.eval)
        + steps // (rules.keep_every_steps or steps + 1)
    )
    each = memory_estimate.checkpoint_bytes(shape, recipe, full=rules.save == "full")
    return 0 if rules.save == "off" else each * min(count, steps)


def _notes(recipe: Recipe, plan: Plan, trial: Score, free: int) -> Iterator[str]:
    for entry in plan.dropped:
        key = entry.split if "." in entry.split else f"data.{entry.split}"
        yield f"{key}: {entry.count} dropped, {entry.reason}: {'; '.join(entry.places)}"
    for name, reward in zip(recipe.reward_names, recipe.reward, strict=True):
        if reward.type == "math" and not trial.parts.get(name, 1):
            yield f"reward {name!r} scores the first row's own answer 0: is data.answer_key right?"
    has_python = any(reward.type == "python" for reward in recipe.reward)
    if has_python and plan.prompt_key and not plan.answer_key and not recipe.algorithm.is_supervised:
        yield "no answer column was found, so a reward's ground_truth is None: data.answer_key names one"
    if not plan.model.stop_tokens:
        yield "the model has no end-of-sequence token, so every reply will run to the limit"
    if recipe.train.warmup_steps > plan.steps:
        yield f"train.warmup_steps is longer than the run's {plan.steps} steps, so train.lr is never reached"
    if plan.disk_bytes > free:
        yield f"checkpoints can take {size(plan.disk_bytes)}, and {size(free)} is free: see RLCTL_RUNS"


def _check_groups(recipe: Recipe, folder: RunFolder) -> None:
    for column in recipe.eval.group_by:
        values = prompts.Prompts(folder.prompts("eval")).values(column)
        if len(values) > _MOST_GROUPS or max(map(len, values), default=0) > 200:
            raise BadInput(
                "eval.group_by",
                f"column {column!r} has {len(values):,} values of up to {max(map(len, values)):,} characters",
                f"Choose one with at most {_MOST_GROUPS} values, of at most 200 characters.",
            )


def _check_command(recipe: Recipe) -> None:
    if recipe.notify.command and not shutil.which(program := recipe.notify.command[0]):
        raise BadInput(
            "notify.command",
            f"there is no program {program!r:.200}",
            'Give a program and its arguments apart, as in ["mail", "-s", "rlctl", "me"]. No shell is used.',
        )
