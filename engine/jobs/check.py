"""Every check that comes before a run is queued, cheapest first. What passes is laid out in a run folder."""

import math
import platform
import shutil
from collections.abc import Iterator
from importlib.metadata import version
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec

import rlctl
from rlctl.checkpoints import link_or_copy
from rlctl.engine.data import columns, prompts, readers
from rlctl.engine.data.prepare import Renderer, Split
from rlctl.engine.jobs.trial import try_rewards
from rlctl.engine.models import files, sizing
from rlctl.engine.models.survey import check_tensors, survey
from rlctl.engine.rewards.graders import Score, Truth, needs_answer
from rlctl.errors import BadInput
from rlctl.machine import memory_bytes
from rlctl.paths import RunFolder, sync, write_whole
from rlctl.plan import Inputs, ModelPlan, Plan, Source
from rlctl.recipe import Recipe
from rlctl.resources import Demand
from rlctl.text import size


def run(
    recipe: dict[str, Any], demand: object, folder: str, source: object, origin: str | None, **options: Any
) -> Plan:
    return check(
        Recipe.model_validate(recipe),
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

    With `origin`, that run's prompts and model are shared. Otherwise they are read, and a hub model's weights
    are downloaded if `weights`.
    """
    notes = [*notes]
    if origin:
        inputs: Inputs = _share(origin, folder)
        trial = try_rewards(recipe, folder.code, prompts.Prompts(folder.prompts("train"))[0].truth)
    else:
        train, held_out = Split("train", recipe.data.train, recipe), Split("eval", recipe.data.eval, recipe)
        for split in (train, held_out):
            split.check_first_rows()
        trial = try_rewards(recipe, folder.code, _first_truth(recipe, train))
        inputs = _prepare(recipe, folder, train, held_out, source, notes)
    model = inputs.model
    _check_model(recipe, model, inputs.longest_prompt_tokens, here=here)
    _check_command(recipe)
    if not origin and not source:
        if weights and model.revision:
            model = files.fetch_weights(recipe.model.path, model)
        if model.tuned and (weights or not model.revision):
            check_tensors(Path(model.folder))

    rollout, shape = recipe.rollout, model.shape
    steps = recipe.train.steps or max(
        1, math.ceil(round((recipe.train.epochs or 1) * inputs.rows / rollout.prompts_per_step, 9))
    )
    replies = rollout.prompts_per_step * rollout.samples_per_prompt
    sequence = inputs.longest_prompt_tokens + rollout.max_response_tokens
    plan = Plan(
        **{name: getattr(inputs, name) for name in Inputs.__struct_fields__ if name != "model"},
        model=model,
        name=recipe.name,
        steps=steps,
        replies_per_step=replies,
        max_tokens_per_step=replies * sequence,
        updates_per_step=recipe.train.updates_per_step,
        trial_reward=trial.reward,
        demand=demand,
        memory_bytes=sizing.weight_bytes(shape, recipe)
        + sequence * sizing.activation_bytes(shape, recipe, True),
        disk_bytes=_disk_bytes(recipe, shape.parameters, steps),
        notes=notes,
        versions={"rlctl": rlctl.__version__, "python": platform.python_version()}
        | {name: version(name) for name in ("torch", "transformers", "ray", "math-verify")},
        recipe=recipe.model_dump(mode="json"),
    )
    notes[:] = dict.fromkeys([*notes, *_notes(recipe, plan, trial, shutil.disk_usage(folder.root).free)])
    for path in folder.root.rglob("*"):
        sync(path)
    write_whole(folder.plan, msgspec.json.format(msgspec.json.encode(plan)))
    return plan


def _share(origin: RunFolder, folder: RunFolder) -> Plan:
    for split in ("train", "eval"):
        link_or_copy(origin.prompts(split), folder.prompts(split))
    shutil.copytree(origin.tokenizer, folder.tokenizer, copy_function=link_or_copy)
    return Plan.read(origin.plan)


def _prepare(
    recipe: Recipe, folder: RunFolder, train: Split, held_out: Split, source: Source | None, notes: list[str]
) -> Inputs:
    """Render the prompts and survey the model. Another run's is known before it has any weights to give."""
    if source:
        parent = RunFolder(Path(source.dir))
        tokenizer = files.load_tokenizer(parent.tokenizer)
    else:
        model_folder, revision = files.locate(recipe.model)
        tokenizer = files.load_tokenizer(model_folder)
    render = Renderer(tokenizer, recipe.data)
    prompts.write(folder.prompts("train"), train.prompts(render))
    prompts.write(folder.prompts("eval"), islice(held_out.prompts(render), recipe.eval.max_prompts))
    tokenizer.save_pretrained(folder.tokenizer)
    model = Plan.read(parent.plan).model if source else survey(model_folder, revision, tokenizer)
    if (largest_id := max(train.largest_id, held_out.largest_id)) >= model.shape.vocabulary:
        raise BadInput(
            "model.path",
            f"the tokenizer gives id {largest_id}, and the model has only {model.shape.vocabulary} tokens",
            "Save the model's own tokenizer beside it.",
        )
    notes += [*render.notes(), *train.notes, *held_out.notes]
    return Inputs(
        rows=train.kept,
        eval_rows=held_out.kept,
        dropped=train.dropped + held_out.dropped,
        prompt_key=train.keys[0][0],
        answer_key=train.keys[0][1],
        prompt=tokenizer.decode(prompts.Prompts(folder.prompts("train"))[0].tokens),
        longest_prompt_tokens=max(train.longest, held_out.longest),
        model=model,
        source=source,
        data_sha256={name: readers.sha256(name) for name in (*train.sources, *held_out.sources)},
    )


def _disk_bytes(recipe: Recipe, parameters: int, steps: int) -> int:
    """A new checkpoint is written before an old one goes. A full one has weights and two moments."""
    rules = recipe.checkpoint
    count = (
        rules.keep
        + 1
        + rules.keep_best * bool(recipe.data.eval)
        + steps // (rules.keep_every_steps or steps + 1)
    )
    return {"full": 12, "weights": 4, "off": 0}[rules.save] * parameters * min(count, steps)


def _notes(recipe: Recipe, plan: Plan, trial: Score, free: int) -> Iterator[str]:
    for entry in plan.dropped:
        yield f"data.{entry.split}: {entry.count} dropped, {entry.reason}: {'; '.join(entry.places)}"
    for name, reward in zip(recipe.reward_names, recipe.reward, strict=True):
        if reward.type == "math" and not trial.parts[name]:
            yield f"reward {name!r} scores the first row's own answer 0: is data.answer_key right?"
    if not plan.model.stop_tokens:
        yield "the model has no end-of-sequence token, so every reply will run to the limit"
    if recipe.train.warmup_steps > plan.steps:
        yield f"train.warmup_steps is longer than the run's {plan.steps} steps, so train.lr is never reached"
    if plan.disk_bytes > free:
        yield f"checkpoints can take {size(plan.disk_bytes)}, and {size(free)} is free: see RLCTL_RUNS"


def _first_truth(recipe: Recipe, train: Split) -> Truth:
    prompt_key, answer_key = train.keys[0]
    row = next(readers.read(train.sources[0]))
    return columns.truth_of(row, answer_key, (prompt_key,), needs_text=any(map(needs_answer, recipe.reward)))


def _check_command(recipe: Recipe) -> None:
    if recipe.notify.command and not shutil.which(program := recipe.notify.command[0]):
        raise BadInput(
            "notify.command",
            f"there is no program {program!r:.200}",
            'Give a program and its arguments apart, as in ["mail", "-s", "rlctl", "me"]. No shell is used.',
        )


def _check_model(recipe: Recipe, model: ModelPlan, longest: int, *, here: bool) -> None:
    from rlctl.engine.devices import torch_supports
    from rlctl.engine.models.exactness import obstacle

    accelerator, reply = recipe.resources.accelerator, recipe.rollout.max_response_tokens
    if (positions := model.positions) and longest + reply > positions:
        raise BadInput(
            "rollout.max_response_tokens",
            f"a prompt of {longest} tokens and a reply of {reply} pass the model's {positions} positions",
            "Lower it, or data.max_prompt_tokens.",
        )
    sharing = recipe.resources.devices_per_node if accelerator == "cpu" else 1
    needed, present = sharing * sizing.weight_bytes(model.shape, recipe), memory_bytes(accelerator)
    if here and 0 < present < needed:
        raise BadInput(
            "resources",
            f"the run can never start ({accelerator.upper()} memory: {size(needed)} needed for weights and "
            f"optimizer state, {size(present)} available)",
            "Use a smaller model, or more GPUs (resources.devices_per_node).",
        )
    if not torch_supports(accelerator):
        raise BadInput(
            "resources.accelerator",
            "the installed torch has no CUDA",
            'Install a CUDA build, or set it to "cpu".',
        )
    if recipe.rollout.true_on_policy is True and (reason := obstacle(model, recipe)):
        raise BadInput(
            "rollout.true_on_policy",
            f"the sampler cannot equal the trainer bit for bit, since {reason}",
            'Set it to "auto". The metric logprob_gap/max shows how close they are.',
        )
