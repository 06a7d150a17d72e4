"""Checks that verl's critic has the settings that rlctl's critic shares with the actor, or cannot change."""

from typing import Any

from rlctl.convert import common
from rlctl.convert.builder import RecipeBuilder
from rlctl.convert.flags import Flags
from rlctl.convert.verl.backend import chosen_backend
from rlctl.convert.verl.optimizer import DEFAULT_BETAS, schedule_flag
from rlctl.convert.verl.prefixes import ACTOR, MODEL

_OPTIM = "critic.optim"


def require_shared_settings(flags: Flags, recipe: RecipeBuilder) -> None:
    for flag, default, actor_value in _shared_settings(flags, recipe):
        value = default if flags.value(flag) is None else flags.value(flag)
        if value != actor_value:
            flags.refuse(flag, f"it is {value}, but rlctl's critic uses the actor's value, {actor_value}")
        flags.skip("the critic uses the actor's value", flag)
    flags.skip(f"the setting under {MODEL} applies to the critic too", "critic.model.trust_remote_code")
    _require_constant_lr(flags)


def _shared_settings(flags: Flags, recipe: RecipeBuilder) -> list[tuple[str, Any, Any]]:
    """Return each of the critic's flags, with verl's default for the flag and the actor's value."""
    mini_batch = recipe.get("rollout.prompts_per_step") // recipe.get("train.updates_per_step")
    epochs = recipe.get("train.epochs_per_step") or 1
    aggregation = flags.text(f"{ACTOR}.loss_agg_mode", "token-mean")
    grad_clip = flags.first_given(f"{_OPTIM}.clip_grad", "critic.grad_clip")
    betas = recipe.get("train.betas")
    settings = [
        ("critic.model.path", recipe.get("model.path"), recipe.get("model.path")),
        (f"{_OPTIM}.weight_decay", 0.01, recipe.get("train.weight_decay")),
        (grad_clip, 1.0, recipe.get("train.max_grad_norm")),
        ("critic.ppo_mini_batch_size", mini_batch, mini_batch),
        ("critic.ppo_epochs", epochs, epochs),
        ("critic.loss_agg_mode", aggregation, aggregation),
    ]
    rank = recipe.get("lora.rank") or 0
    if chosen_backend(flags) != "megatron":
        return [*settings, ("critic.model.lora_rank", 0, rank), (f"{_OPTIM}.betas", DEFAULT_BETAS, betas)]
    beta = f"{_OPTIM}.override_optimizer_config.adam_beta"
    return [
        *settings,
        ("critic.model.lora.rank", 0, rank),
        (f"{beta}1", DEFAULT_BETAS[0], betas[0]),
        (f"{beta}2", DEFAULT_BETAS[1], betas[1]),
    ]


def _require_constant_lr(flags: Flags) -> None:
    schedule, default = schedule_flag(flags, _OPTIM)
    if flags.text(schedule, default) != "constant":
        flags.refuse(schedule, f"it is {flags.text(schedule, default)}, but {common.CONSTANT_CRITIC_LR}")
    flags.allow_only(f"{_OPTIM}.lr_warmup_steps_ratio", 0, common.CONSTANT_CRITIC_LR)
    if flags.integer(f"{_OPTIM}.lr_warmup_steps", -1) > 0:
        flags.refuse(f"{_OPTIM}.lr_warmup_steps", common.CONSTANT_CRITIC_LR)
    unused = (
        "min_lr*",
        "lr_min",
        "lr_start",
        "lr_warmup_init",
        "lr_decay_steps",
        "lr_decay_ratio",
        "num_cycles",
    )
    flags.skip(common.CONSTANT_CRITIC_LR, *(f"{_OPTIM}.{name}" for name in unused))
