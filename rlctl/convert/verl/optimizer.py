"""Converts verl's optimizer and learning-rate schedule, whose keys and defaults depend on the backend."""

from rlctl.convert import common
from rlctl.convert.builder import RecipeBuilder
from rlctl.convert.flags import Flags
from rlctl.convert.verl.backend import Backend, chosen_backend
from rlctl.convert.verl.prefixes import ACTOR, OPTIM

DEFAULT_BETAS = [0.9, 0.999]
_OVERRIDE = f"{OPTIM}.override_optimizer_config"
_WARMUP_STEPS = f"{OPTIM}.lr_warmup_steps"
_WARMUP_RATIO = f"{OPTIM}.lr_warmup_steps_ratio"
_DECAY_STEPS = f"{OPTIM}.lr_decay_steps"
_WHOLE_RUN = "rlctl's schedule spans the whole run"
# The names of each backend's schedule key, and its default.
_SCHEDULES: dict[Backend, tuple[tuple[str, ...], str]] = {
    "fsdp": (("warmup_style", "lr_scheduler_type"), "constant"),
    "megatron": (("lr_decay_style",), "constant"),
    "veomni": (("lr_scheduler_type",), "cosine"),
    "torchtitan": (("decay_type",), "linear"),
}


def convert(flags: Flags, recipe: RecipeBuilder) -> None:
    backend = chosen_backend(flags)
    adamw = {"megatron": "adam", "veomni": "adamw"}.get(backend, "AdamW")
    for flag in flags.matching("*.optim.optimizer") + flags.matching("*.optim.name"):
        flags.allow_only(flag, adamw, f"rlctl has only AdamW, which this backend calls {adamw}")
    recipe.copy("train.lr", flags.number, f"{OPTIM}.lr", 1e-6)
    _adam(flags, recipe, backend)
    clip = flags.first_given(f"{OPTIM}.grad_clip", f"{OPTIM}.clip_grad", f"{ACTOR}.grad_clip")
    recipe.copy("train.max_grad_norm", flags.number, clip, 1.0)
    if clip == f"{ACTOR}.grad_clip" and flags.number(clip, 1.0) != 1:
        recipe.differs("actor.grad_clip is honoured, although verl 0.9.1 reads only actor.optim.clip_grad.")
    _warmup(flags, recipe, backend)
    _decay(flags, recipe, backend)


def schedule_flag(flags: Flags, optim: str) -> tuple[str, str]:
    """Return the flag that sets the schedule in the actor's or the critic's group, and its default."""
    names, default = _SCHEDULES[chosen_backend(flags)]
    return flags.first_given(*(f"{optim}.{name}" for name in names)), default


def _adam(flags: Flags, recipe: RecipeBuilder, backend: Backend) -> None:
    betas = f"{OPTIM}.betas"
    decay = f"{OPTIM}.weight_decay"
    if backend == "fsdp":
        betas = flags.first_given(f"{_OVERRIDE}.betas", betas)
        decay = flags.first_given(f"{_OVERRIDE}.weight_decay", decay)
    if backend == "megatron":
        _megatron_betas(flags, recipe)
    else:
        recipe.set("train.betas", flags.value(betas) or DEFAULT_BETAS, betas)
    if backend == "veomni":
        recipe.set("train.eps", 1e-8)
        flags.skip("verl does not pass it to VeOmni", f"{_OVERRIDE}.*")
    else:
        eps = {"fsdp": f"{_OVERRIDE}.eps", "megatron": f"{_OVERRIDE}.adam_eps", "torchtitan": f"{OPTIM}.eps"}
        recipe.copy("train.eps", flags.number, eps[backend], 1e-8)
    recipe.copy("train.weight_decay", flags.number, decay, 0.01)
    if backend == "megatron" and recipe.get("train.weight_decay"):
        recipe.differs(common.MEGATRON_WEIGHT_DECAY)


def _megatron_betas(flags: Flags, recipe: RecipeBuilder) -> None:
    first, second = f"{_OVERRIDE}.adam_beta1", f"{_OVERRIDE}.adam_beta2"
    betas = [flags.number(first, DEFAULT_BETAS[0]), flags.number(second, DEFAULT_BETAS[1])]
    recipe.set("train.betas", betas, first, second)
    flags.skip("verl does not pass it to Megatron", "*.optim.betas")
    if flags.value(f"{OPTIM}.betas") not in (None, betas):
        recipe.differs(
            f"{OPTIM}.betas is ignored, as it is in verl with Megatron. To use it, set train.betas."
        )


def _warmup(flags: Flags, recipe: RecipeBuilder, backend: Backend) -> None:
    steps = flags.integer(_WARMUP_STEPS, -1)
    ratio = flags.number(_WARMUP_RATIO, 0.0)
    length = recipe.get("train.steps")
    if backend == "megatron":
        length = flags.count(_DECAY_STEPS, length)
    if backend == "veomni" and steps > 0:
        flags.skip("verl does not pass it to VeOmni", _WARMUP_STEPS)
        recipe.differs(f"{_WARMUP_STEPS} is ignored, as it is in verl with VeOmni. See train.warmup_steps.")
        steps = -1
    if steps > 0:
        common.set_warmup(recipe, steps, _WARMUP_STEPS)
        flags.skip("lr_warmup_steps takes precedence", _WARMUP_RATIO)
    elif length:
        common.set_warmup(recipe, int(ratio * length), _WARMUP_RATIO, _DECAY_STEPS)
    elif ratio:
        common.set_warmup_ratio(recipe, ratio, _WARMUP_RATIO)
    for start in (f"{OPTIM}.lr_warmup_init", f"{OPTIM}.lr_start"):
        if steps > 0 or ratio:
            flags.allow_only(start, 0, "rlctl's warm-up rises from 0")
        flags.skip("there is no warm-up, or it rises from 0", start)


def _decay(flags: Flags, recipe: RecipeBuilder, backend: Backend) -> None:
    flag, default = schedule_flag(flags, OPTIM)
    styles = ("constant", "cosine") if backend == "fsdp" else ("constant", "cosine", "linear")
    recipe.copy_choice("train.schedule", flag, default, {style: style for style in styles})
    if recipe.get("train.schedule") == "constant":
        unused = "min_lr", "min_lr_ratio", "min_lr_factor", "lr_min", "num_cycles", "lr_decay_ratio"
        flags.skip("the learning rate is constant", *(f"{OPTIM}.{name}" for name in unused))
    elif backend == "megatron":
        recipe.copy("train.min_lr", flags.number, f"{OPTIM}.min_lr", 0.0)
        flags.allow_only(_DECAY_STEPS, recipe.get("train.steps"), _WHOLE_RUN)
    elif backend == "veomni" and recipe.get("train.schedule") == "linear":
        flags.refuse(flag, "VeOmni's linear schedule stops falling at 1e-7, and rlctl's falls to the end")
    elif backend == "veomni":
        recipe.copy("train.min_lr", flags.number, f"{OPTIM}.lr_min", 0.0)
        flags.allow_only(f"{OPTIM}.lr_decay_ratio", 1, _WHOLE_RUN)
    else:
        share = f"{OPTIM}.min_lr_ratio" if backend == "fsdp" else f"{OPTIM}.min_lr_factor"
        recipe.set("train.min_lr", flags.number(share, 0.0) * recipe.get("train.lr"), share)
        flags.allow_only(f"{OPTIM}.num_cycles", 0.5, "rlctl's cosine schedule decays once")
