"""Converts verl's run length, batch sizes, optimizer, learning-rate schedule and offloading to `[train]`."""

import math

from rlctl.convert import common
from rlctl.convert.builder import RecipeBuilder
from rlctl.convert.flags import Flags
from rlctl.convert.verl.prefixes import ACTOR, MODEL, OPTIM


def convert(flags: Flags, recipe: RecipeBuilder) -> None:
    for step in (_length, _mini_batches, _optimizer, _schedule, _memory, _offloading):
        step(flags, recipe)


def _length(flags: Flags, recipe: RecipeBuilder) -> None:
    epochs = flags.count("trainer.total_epochs", 30)
    steps = flags.count("trainer.total_training_steps", None)
    if not steps:
        recipe.set("train.epochs", epochs, "trainer.total_epochs")
        return
    recipe.set("train.steps", steps, "trainer.total_training_steps")
    flags.skip("a recipe has one length, which total_training_steps gives", "trainer.total_epochs")
    if steps > epochs:
        rows = math.ceil(steps / epochs) * recipe.get("rollout.prompts_per_step")
        sooner = f"With under {rows:,} rows, total_epochs ({epochs}) ends verl sooner."
        recipe.differs(f"all {steps} steps are run. {sooner}")


def _mini_batches(flags: Flags, recipe: RecipeBuilder) -> None:
    flag = f"{ACTOR}.ppo_mini_batch_size"
    prompts = recipe.get("rollout.prompts_per_step")
    size = flags.count(flag, min(256, prompts))
    if prompts % size:
        flags.refuse(flag, f"mini-batches of {size} do not divide a step's {prompts} prompts")
    recipe.set("train.updates_per_step", max(1, prompts // size), flag)
    if flags.boolean(f"{ACTOR}.shuffle", False) and prompts > size:
        flags.refuse(f"{ACTOR}.shuffle", "rlctl's mini-batches are consecutive completions")


def _optimizer(flags: Flags, recipe: RecipeBuilder) -> None:
    recipe.copy("train.lr", flags.number, f"{OPTIM}.lr", 1e-6)
    override = f"{OPTIM}.override_optimizer_config"
    betas = flags.first_given(f"{override}.betas", f"{OPTIM}.betas")
    recipe.set("train.betas", flags.value(betas) or [0.9, 0.999], betas)
    recipe.copy("train.eps", flags.number, f"{override}.eps", 1e-8)
    decay = flags.first_given(f"{override}.weight_decay", f"{OPTIM}.weight_decay")
    recipe.copy("train.weight_decay", flags.number, decay, 0.01)
    clip = flags.first_given(f"{OPTIM}.grad_clip", f"{OPTIM}.clip_grad", f"{ACTOR}.grad_clip")
    recipe.copy("train.max_grad_norm", flags.number, clip, 1.0)
    if clip == f"{ACTOR}.grad_clip" and flags.number(clip, 1.0) != 1:
        recipe.differs("actor.grad_clip is honoured, although verl 0.9.1 reads only actor.optim.clip_grad.")


def _schedule(flags: Flags, recipe: RecipeBuilder) -> None:
    steps_flag = f"{OPTIM}.lr_warmup_steps"
    ratio_flag = f"{OPTIM}.lr_warmup_steps_ratio"
    if flags.integer(steps_flag, -1) > 0:
        common.set_warmup(recipe, flags.integer(steps_flag, 0), steps_flag)
        flags.skip("lr_warmup_steps takes precedence", ratio_flag)
    elif ratio := flags.number(ratio_flag, 0.0):
        if not recipe.get("train.steps"):
            flags.refuse(ratio_flag, "it needs trainer.total_training_steps. Give that, or lr_warmup_steps")
        common.set_warmup(recipe, int(ratio * (recipe.get("train.steps") or 0)), ratio_flag)
    style = flags.first_given(f"{OPTIM}.warmup_style", f"{OPTIM}.lr_scheduler_type")
    recipe.copy_choice("train.schedule", style, "constant", {"constant": "constant", "cosine": "cosine"})
    min_ratio = f"{OPTIM}.min_lr_ratio"
    if recipe.get("train.schedule") == "cosine":
        recipe.set("train.min_lr", flags.number(min_ratio, 0.0) * recipe.get("train.lr"), min_ratio)
        flags.allow_only(f"{OPTIM}.num_cycles", 0.5, "rlctl's cosine schedule decays once")
    else:
        flags.skip("the learning rate is constant", min_ratio, f"{OPTIM}.num_cycles")


def _memory(flags: Flags, recipe: RecipeBuilder) -> None:
    if flags.boolean(f"{ACTOR}.use_dynamic_bsz", False):
        tokens = f"{ACTOR}.ppo_max_token_len_per_gpu"
        recipe.set("train.micro_batch_tokens", flags.count(tokens, None), tokens, f"{ACTOR}.use_dynamic_bsz")
    recipe.copy("train.gradient_checkpointing", flags.boolean, f"{MODEL}.enable_gradient_checkpointing")


def _offloading(flags: Flags, recipe: RecipeBuilder) -> None:
    """Convert CPU offloading. Only `offload_policy` keeps parameters on the host in an update, like rlctl."""
    fsdp = f"{ACTOR}.fsdp_config"
    parts = {
        f"{fsdp}.optimizer_offload": ["optimizer"],
        f"{ACTOR}.megatron.optimizer_offload": ["optimizer"],
        f"{OPTIM}.override_optimizer_config.optimizer_cpu_offload": ["optimizer"],
        f"{MODEL}.enable_activation_offload": ["activations"],
    }
    if flags.text(f"{ACTOR}.strategy", "fsdp") == "fsdp2":
        parts = {f"{fsdp}.offload_policy": ["parameters", "optimizer"]} | parts
    else:
        flags.skip("verl reads it only with actor.strategy=fsdp2", f"{fsdp}.offload_policy")
    given = [flag for flag in parts if flags.boolean(flag, False)]
    offloaded = list(dict.fromkeys(part for flag in given for part in parts[flag]))
    recipe.set("train.offload", offloaded or None, *given)
    between_updates = f"{fsdp}.param_offload", f"{ACTOR}.megatron.param_offload"
    flags.skip("verl moves the weights to the host only between updates", *between_updates)
    if any(flags.boolean(flag, False) for flag in between_updates) and "parameters" not in offloaded:
        recipe.differs(
            "the trainer's weights stay on the device during rollouts. If memory runs short, lower "
            'rollout.memory_share, or add "parameters" to train.offload, which makes updates slower.'
        )
