"""What the conversions of verl and Miles have in common."""

import math
import re
from collections.abc import Iterable, Mapping

from rlctl.config.validate.engine_rules import is_managed_argument
from rlctl.convert.draft import Draft
from rlctl.convert.flags import Flags

NEVER = 1_000_000
"""For a limit or an interval that the other trainer does not have, and a recipe must."""
MOST_ROUNDS = 1000
WHOLE_DISTRIBUTION = "rlctl samples from the whole distribution, which is the one that it trains"
SPEED = "it tunes speed or memory, which rlctl does by itself"
LAYOUT = "rlctl shards the model over all trainers, with FSDP2"
RECORDS = "rlctl keeps every metric, sample and log in the run"
FOLDER = "checkpoints go to the run's folder; see `rlctl export`"
NO_EVALUATION = "nothing is evaluated"
_CHANGE_REPLIES = (
    *("model", "model_path", "config", "dtype", "generation_config", "override_generation_config"),
    *("preferred_sampling_params", "sampling_defaults"),
)
MEGATRONS_DECAY = "weight decay is on all parameters, where Megatron spares norms and biases."


def name_the_run(flags: Flags, draft: Draft, flag: str) -> None:
    name = re.sub(r"[^\w.+-]+", "-", flags.text(flag, ""), flags=re.ASCII).strip(".+-")[:64]
    draft.set("name", name or None, flag)


def account_for(flags: Flags, fixed: Iterable[tuple[str, object, str]], harmless: Mapping[str, str]) -> None:
    """The flags that no key of a recipe comes from."""
    for pattern, allowed, why in fixed:
        for name in flags.matching(pattern):
            flags.insist(name, allowed, why)
    for why, patterns in harmless.items():
        flags.skip(why, *patterns.split())


def whole_distribution(flags: Flags, top_p: str, top_k: str) -> None:
    if flags.number(top_p, 1.0) != 1:
        flags.refuse(top_p, WHOLE_DISTRIBUTION)
    if flags.whole(top_k, -1) > 0:
        flags.refuse(top_k, WHOLE_DISTRIBUTION)


def pool(draft: Draft, table: str, devices: int, *sources: str) -> None:
    """Give a role devices of its own. Every node of a run has the same pools, of whole replicas."""
    nodes, width = draft.get("resources.nodes"), draft.get(f"{table}.tensor_parallel") or 1
    each = math.ceil(devices / nodes / width) * width
    draft.set(f"{table}.devices_per_node", each, *sources)
    draft.differs(f"{table} has no node of its own: its devices, {each} a node, are beside the trainers'.")


def leaves_out(flags: Flags, argument: str, *sources: str) -> bool:
    """Whether the recipe's rules keep this argument of a server out of `engine_args`. If so, say why."""
    if not is_managed_argument(argument):
        return False
    flags.skip("rlctl sets it itself", *sources)
    if argument in _CHANGE_REPLIES:
        for name in (name for name in sources if name in flags.given):
            flags.refuse(name, "it may change what is sampled, and rlctl relies on its own value")
    return True


def math_reward(draft: Draft, source: str, *, signed: bool = False) -> None:
    """`signed` is for DAPO's reward, which is 1 or -1."""
    draft.set("reward.0.type", "math", source)
    draft.differs(
        "the reward is rlctl's `math`, which reads more forms of an answer. Try it with `rlctl grade`."
    )
    if signed:
        draft.set("reward.0.weight", 2.0, why="right and wrong are 2 apart, as DAPO's 1 and -1 are")


def require_a_baseline(flags: Flags, draft: Draft, source: str) -> None:
    """Rewards of 2 and 0 stand in for 1 and -1 only where a constant cancels."""
    is_discounted = draft.get("algorithm.gamma") not in (None, 1)
    if draft.get("reward.0.weight") and (is_discounted or draft.get("algorithm.estimator") == "reinforce"):
        setting = "a discount" if is_discounted else "no baseline"
        flags.refuse(source, f"with {setting}, DAPO's -1 for a wrong answer is not rlctl's 0")


def warm_up(draft: Draft, steps: int, *sources: str) -> None:
    if steps > 0:
        draft.set("train.warmup_steps", steps, *sources)
        draft.differs("the warm-up is one step ahead: its first step has a rate above 0.")
