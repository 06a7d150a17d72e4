"""Conversion rules and reasons that several converters share."""

import math
import re
from collections.abc import Iterable, Mapping

from rlctl.config.schema.metrics import RESERVED_SET_NAMES
from rlctl.config.validate.engine_rules import is_managed_argument
from rlctl.convert.builder import RecipeBuilder
from rlctl.convert.flags import Flags, is_unexpanded
from rlctl.convert.secrets import is_secret_key

UNLIMITED = 1_000_000
"""Stands in for a limit or an interval that the other trainer lacks and a recipe requires."""
USER_CODE_TIMEOUT_SECONDS = 600.0
MAX_RESAMPLE_ROUNDS = 1000
ONLY_TUNES_SPEED = "it tunes speed or memory, which rlctl does by itself"
FSDP_ONLY = "rlctl shards the model with FSDP2"
RUN_KEEPS_LOGS = "rlctl keeps every metric, sample and log in the run"
RUN_KEEPS_CHECKPOINTS = "checkpoints go to the run's folder; see `rlctl export`"
NO_EVALUATION = "nothing is evaluated"
ALWAYS_EVALUATES_FIRST = "rlctl always evaluates before the first step"
ONE_KL_TERM = "rlctl has a KL term in the loss or in the reward, but not in both"
NO_DISCOUNT = "rlctl's reinforce++ has no discount"
CONSTANT_CRITIC_LR = "the critic's learning rate is constant in rlctl"
MEGATRON_WEIGHT_DECAY = "weight decay applies to all parameters, whereas Megatron exempts norms and biases."
_SAMPLING_ARGUMENTS = (
    *("model", "model_path", "config", "dtype", "generation_config", "override_generation_config"),
    *("preferred_sampling_params", "sampling_defaults"),
)


def set_run_name(flags: Flags, recipe: RecipeBuilder, flag: str) -> None:
    if flag in flags.given and is_unexpanded(flags.given[flag].value):
        flags.skip("only the shell knows its value, so rlctl names the run", flag)
        return
    name = re.sub(r"[^\w.+-]+", "-", flags.text(flag, ""), flags=re.ASCII).strip(".+-")[:64]
    recipe.set("name", name or None, flag)


def check_unmapped(
    flags: Flags, fixed: Iterable[tuple[str, object, str]], unneeded: Mapping[str, str]
) -> None:
    """Refuse or skip the flags that map to no recipe key.

    A row of `fixed` has a pattern, the one value besides null that rlctl can honour, and why any other value
    is refused. `unneeded` maps a reason to the patterns that it covers, separated by spaces.
    """
    for pattern, allowed, why in fixed:
        for name in flags.matching(pattern):
            flags.allow_only(name, allowed, why)
    for why, patterns in unneeded.items():
        flags.skip(why, *patterns.split())


def set_truncation(flags: Flags, recipe: RecipeBuilder, top_p: str, top_k: str, their_scoring: str) -> None:
    """Convert top-p and top-k for training. `their_scoring` says how the other trainer scores a token."""
    if flags.number(top_p, 1.0) != 1:
        recipe.copy("rollout.top_p", flags.number, top_p)
    if flags.integer(top_k, -1) > 0:
        recipe.copy("rollout.top_k", flags.integer, top_k)
    note_truncation(recipe, their_scoring)


def note_truncation(recipe: RecipeBuilder, their_scoring: str) -> None:
    is_top_p = recipe.get("rollout.top_p") not in (None, 1)
    if is_top_p or recipe.get("rollout.top_k") or recipe.get("rollout.min_p"):
        recipe.differs(
            "with the native sampler or vLLM, the trainer scores each token under the truncated "
            f"distribution, and with SGLang under the full distribution. {their_scoring}"
        )


def set_eval_truncation(
    flags: Flags, recipe: RecipeBuilder, top_p: str, top_k: str, *, inherits: bool
) -> None:
    """Convert top-p and top-k for evaluation. With `inherits`, their defaults are the training values."""
    if recipe.get("eval.temperature") == 0:
        flags.skip("evaluation is greedy", top_p, top_k)
        return
    for key, flag, value, off in (
        ("top_p", top_p, flags.number(top_p, None), 1.0),
        ("top_k", top_k, flags.integer(top_k, None), 0),
    ):
        in_training = recipe.get(f"rollout.{key}") or off
        if value is None:
            value = in_training if inherits else off
        elif key == "top_k":
            value = max(value, 0)
        if value != in_training:
            recipe.set(f"eval.{key}", value, flag)


def eval_sets(names: Iterable[str], files: Iterable[str]) -> dict[str, str]:
    """Return a table for `data.eval`. A name that a set cannot have, or that is taken, gets a number."""
    sets: dict[str, str] = {}
    for given, file in zip(names, files, strict=False):
        stem = re.sub(r"[^\w.+-]+", "-", given, flags=re.ASCII).strip(".+-")[:56] or "set"
        name = stem
        number = 1
        while name in sets or name in RESERVED_SET_NAMES:
            number += 1
            name = f"{stem}-{number}"
        sets[name] = file
    return sets


def set_device_pool(recipe: RecipeBuilder, table: str, devices: int, *sources: str) -> None:
    """Give a role dedicated devices, rounded up so that every node has the same number of whole replicas."""
    split = math.prod(recipe.get(f"{table}.{kind}_parallel") or 1 for kind in ("pipeline", "expert"))
    replica = recipe.get(f"{table}.tensor_parallel") or split
    per_node = math.ceil(devices / recipe.get("resources.nodes") / replica) * replica
    recipe.set(f"{table}.devices_per_node", per_node, *sources)
    recipe.differs(f"{table} has no dedicated node: it gets {per_node} of the devices on each trainer node.")


def drop_managed_argument(flags: Flags, argument: str, *sources: str) -> bool:
    """Skip or refuse a server's argument that is rlctl's own or secret, and return whether it is."""
    if is_secret_key(argument):
        flags.skip("a recipe holds no secret. rlctl forwards HF_TOKEN from the shell that submits", *sources)
        return True
    if not is_managed_argument(argument):
        return False
    flags.skip("rlctl sets it itself", *sources)
    for name in sources:
        if argument in _SAMPLING_ARGUMENTS and name in flags.given:
            flags.refuse(name, "it may change what is sampled, and rlctl relies on its own value")
    return True


def set_math_reward(recipe: RecipeBuilder, source: str, *, signed: bool = False) -> None:
    """Use the `math` reward. `signed` scales it to match DAPO's reward, which is 1 or -1."""
    recipe.set("reward.0.type", "math", source)
    recipe.differs(
        "the reward is rlctl's `math`, which accepts more answer formats. Try it with `rlctl grade`."
    )
    if signed:
        recipe.set("reward.0.weight", 2.0, why="right and wrong are 2 apart, as DAPO's 1 and -1 are")


def require_baseline(flags: Flags, recipe: RecipeBuilder, source: str) -> None:
    """Refuse DAPO's reward unless a baseline cancels the offset between rlctl's 2 or 0 and DAPO's 1 or -1."""
    is_discounted = recipe.get("algorithm.gamma") not in (None, 1)
    if recipe.get("reward.0.weight") and (is_discounted or recipe.get("algorithm.estimator") == "reinforce"):
        setting = "a discount" if is_discounted else "no baseline"
        flags.refuse(source, f"with {setting}, DAPO's -1 for a wrong answer is not equivalent to rlctl's 0")


def set_warmup(recipe: RecipeBuilder, steps: int, *sources: str) -> None:
    if steps > 0:
        recipe.set("train.warmup_steps", steps, *sources)
        recipe.differs("the warm-up is one step ahead: its first step has a learning rate above 0.")


def set_warmup_ratio(recipe: RecipeBuilder, ratio: float, source: str) -> None:
    recipe.set("train.warmup_ratio", ratio, source)
    recipe.differs(
        "the warm-up is rounded up to whole steps, and its first step has a learning rate above 0."
    )
