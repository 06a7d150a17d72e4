"""Every check that comes before a run is queued, cheapest first. What passes is laid out in a run folder."""

import asyncio
import math
import platform
import shutil
from importlib.metadata import version
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec

import rlctl
from rlctl.engine.data import columns, prompts, readers
from rlctl.engine.data.prepare import Renderer, Split
from rlctl.engine.models import files, sizing
from rlctl.engine.models.survey import check_tensors, survey
from rlctl.engine.rewards import user_code
from rlctl.engine.rewards.graders import Case, Score, Truth, answer_text, needs_answer
from rlctl.engine.rewards.pool import RewardPool
from rlctl.errors import BadInput
from rlctl.machine import Slots, memory_bytes
from rlctl.paths import RunFolder, sync, write_whole
from rlctl.plan import ModelPlan, Plan
from rlctl.recipe import PythonReward, Recipe
from rlctl.text import size


def run(recipe: dict[str, Any], demand: dict[str, int], notes: list[str], folder: str, weights: bool) -> Plan:
    return check(
        Recipe.model_validate(recipe), Slots(**demand), notes, RunFolder(Path(folder)), weights=weights
    )


def check(recipe: Recipe, demand: Slots, notes: list[str], folder: RunFolder, *, weights: bool) -> Plan:
    """`recipe` has been placed on a machine. A hub model's weights are downloaded only if `weights`."""
    splits = train, held_out = (
        Split("train", recipe.data.train, recipe),
        Split("eval", recipe.data.eval, recipe),
    )
    for split in splits:
        split.check_first_rows()
    trial = _try_rewards(recipe, folder, train)

    model_folder, revision = files.locate(recipe.model)
    tokenizer = files.load_tokenizer(model_folder)
    render = Renderer(tokenizer, recipe.data)
    prompts.write(folder.prompts("train"), train.prompts(render))
    prompts.write(folder.prompts("eval"), islice(held_out.prompts(render), recipe.eval.max_prompts))
    tokenizer.save_pretrained(folder.tokenizer)
    model, positions = survey(model_folder, revision, tokenizer)
    longest = max(split.longest for split in splits)
    _check_model(recipe, model, positions, longest, max(split.largest_id for split in splits))
    if weights and revision:
        model = files.fetch_weights(recipe.model.path, model)
    if model.tuned and (weights or not revision):
        check_tensors(model_folder)

    rollout, shape = recipe.rollout, model.shape
    steps = recipe.train.steps or math.ceil(
        round((recipe.train.epochs or 1) * train.kept / rollout.prompts_per_step, 9)
    )
    replies, sequence = (
        rollout.prompts_per_step * rollout.samples_per_prompt,
        longest + rollout.max_response_tokens,
    )
    # A new checkpoint is written before an old one goes. Each has weights and two moments, in float32.
    disk = 12 * shape.parameters * min(recipe.checkpoint.keep + 1, max(1, steps))
    notes = [*notes, *render.notes(), *train.notes, *held_out.notes]
    for entry in train.dropped + held_out.dropped:
        notes.append(f"data.{entry.split}: {entry.count} dropped, {entry.reason}: {'; '.join(entry.places)}")
    for name, reward in zip(recipe.reward_names, recipe.reward, strict=True):
        if reward.type == "math" and not trial.parts[name]:
            notes.append(f"reward {name!r} scores the first row's own answer 0: is data.answer_key right?")
    if not model.stop_tokens:
        notes.append("the model has no end-of-sequence token, so every reply will run to the limit")
    if recipe.train.warmup_steps > steps:
        notes.append(
            f"train.warmup_steps is longer than the run's {steps} steps, so train.lr is never reached"
        )
    if disk > (free := shutil.disk_usage(folder.root).free):
        notes.append(f"checkpoints can take {size(disk)}, and {size(free)} is free: see RLCTL_RUNS")

    plan = Plan(
        name=recipe.name,
        steps=max(1, steps),
        rows=train.kept,
        eval_rows=held_out.kept,
        dropped=train.dropped + held_out.dropped,
        prompt_key=train.keys[0][0],
        answer_key=train.keys[0][1],
        prompt=tokenizer.decode(prompts.Prompts(folder.prompts("train"))[0].tokens),
        longest_prompt_tokens=longest,
        replies_per_step=replies,
        max_tokens_per_step=replies * sequence,
        updates_per_step=recipe.train.updates_per_step,
        trial_reward=trial.reward,
        demand=demand,
        memory_bytes=sizing.weight_bytes(shape, recipe)
        + sequence * sizing.activation_bytes(shape, recipe, True),
        disk_bytes=disk,
        notes=list(dict.fromkeys(notes)),
        model=model,
        data_sha256={source: readers.sha256(source) for split in splits for source in split.sources},
        versions={"rlctl": rlctl.__version__, "python": platform.python_version()}
        | {name: version(name) for name in ("torch", "transformers", "ray", "math-verify")},
        recipe=recipe.model_dump(mode="json"),
    )
    for path in folder.root.rglob("*"):
        sync(path)
    write_whole(folder.plan, msgspec.json.format(msgspec.json.encode(plan)))
    return plan


def _try_rewards(recipe: Recipe, folder: RunFolder, train: Split) -> Score:
    """Copy the reward code, and call that copy on the first row, with the row's own answer as the reply."""
    for index, reward in enumerate(recipe.reward):
        if isinstance(reward, PythonReward):
            user_code.copy(f"reward.{index}.path", Path(reward.path), folder.code / str(index))
    prompt_key, answer_key = train.keys[0]
    row = next(readers.read(train.sources[0]))
    truth: Truth = columns.truth_of(
        row, answer_key, (prompt_key,), needs_text=any(map(needs_answer, recipe.reward))
    )
    response = "A reply." if truth.ground_truth is None else answer_text(truth.ground_truth)

    async def trial() -> Score:
        async with RewardPool(recipe, folder.code) as pool:
            return await pool.try_on(Case(response, truth, tokens=1))

    return asyncio.run(trial())


def _check_model(
    recipe: Recipe, model: ModelPlan, positions: int | None, longest: int, largest_id: int
) -> None:
    from rlctl.engine.devices import runs_triton, torch_supports

    accelerator, reply = recipe.resources.accelerator, recipe.rollout.max_response_tokens
    if largest_id >= model.shape.vocabulary:
        raise BadInput(
            "model.path",
            f"the tokenizer gives id {largest_id}, and the model has only {model.shape.vocabulary} tokens",
            "Save the model's own tokenizer beside it.",
        )
    if positions and longest + reply > positions:
        raise BadInput(
            "rollout.max_response_tokens",
            f"a prompt of {longest} tokens and a reply of {reply} pass the model's {positions} positions",
            "Lower it, or data.max_prompt_tokens.",
        )
    sharing = recipe.resources.devices_per_node if accelerator == "cpu" else 1
    needed, present = sharing * sizing.weight_bytes(model.shape, recipe), memory_bytes(accelerator)
    if 0 < present < needed:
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
    exact = model.tuned and runs_triton(accelerator, recipe.model.dtype, model.shape.head_dim)
    if recipe.rollout.true_on_policy is True and not exact:
        raise BadInput(
            "rollout.true_on_policy",
            "the sampler equals the trainer bit for bit only on the tuned path, on a GPU, in bfloat16",
            'Set it to "auto". The metric logprob_gap/max shows how close they are.',
        )
