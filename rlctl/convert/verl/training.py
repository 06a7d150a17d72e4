"""Converts verl's run length, batch sizes, recomputation and offloading to `[train]`."""

import math

from rlctl.convert.builder import RecipeBuilder
from rlctl.convert.flags import Flags
from rlctl.convert.verl.prefixes import ACTOR, MODEL, OPTIM


def convert(flags: Flags, recipe: RecipeBuilder) -> None:
    for step in (_length, _mini_batches, _recomputation, _offloading):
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
    if flags.count(f"{ACTOR}.ppo_epochs", 1) > 1:
        recipe.copy("train.epochs_per_step", flags.count, f"{ACTOR}.ppo_epochs")
    if flags.boolean(f"{ACTOR}.shuffle", False) and prompts > size:
        flags.refuse(f"{ACTOR}.shuffle", "rlctl's mini-batches are consecutive completions")


def _recomputation(flags: Flags, recipe: RecipeBuilder) -> None:
    recipe.copy("train.gradient_checkpointing", flags.boolean, f"{MODEL}.enable_gradient_checkpointing")
    granularity = f"{ACTOR}.megatron.override_transformer_config.recompute_granularity"
    if flags.text(granularity, None) == "full":
        recipe.set("train.gradient_checkpointing", True, granularity)


def _offloading(flags: Flags, recipe: RecipeBuilder) -> None:
    """Convert CPU offloading. Only FSDP2's offload policy keeps parameters on the host in an update."""
    fsdp = f"{ACTOR}.fsdp_config"
    engines = [f"{ACTOR}.{engine}" for engine in ("fsdp_config", "megatron", "veomni", "torchtitan")]
    parts = {
        f"{ACTOR}.veomni.enable_fsdp_offload": ["parameters", "optimizer"],
        **{f"{engine}.optimizer_offload": ["optimizer"] for engine in engines},
        f"{OPTIM}.override_optimizer_config.optimizer_cpu_offload": ["optimizer"],
        f"{MODEL}.enable_activation_offload": ["activations"],
        f"{ACTOR}.veomni.enable_async_activation_offload": ["activations"],
    }
    if flags.text(f"{ACTOR}.strategy", "fsdp") == "fsdp2":
        parts = {f"{fsdp}.offload_policy": ["parameters", "optimizer"]} | parts
    else:
        flags.skip("verl reads it only with actor.strategy=fsdp2", f"{fsdp}.offload_policy")
    given = [flag for flag in parts if flags.boolean(flag, False)]
    offloaded = list(dict.fromkeys(part for flag in given for part in parts[flag]))
    recipe.set("train.offload", offloaded or None, *given)
    between_updates = [f"{engine}.param_offload" for engine in engines]
    flags.skip("verl moves the weights to the host only between updates", *between_updates)
    if any(flags.boolean(flag, False) for flag in between_updates) and "parameters" not in offloaded:
        recipe.differs(
            "the trainer's weights stay on the device during rollouts. If memory runs short, lower "
            'rollout.memory_share, or add "parameters" to train.offload, which makes updates slower.'
        )
