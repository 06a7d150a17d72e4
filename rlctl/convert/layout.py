"""Maps another trainer's parallel sizes onto the layout of a recipe whose devices are already set."""

import math

from rlctl.convert.builder import RecipeBuilder
from rlctl.convert.flags import Flags

NO_PIPELINE = "FSDP2 shards the weights, in place of pipeline stages"


def ranks(recipe: RecipeBuilder) -> int:
    return math.prod(recipe.get(f"resources.{key}") or 1 for key in ("nodes", "devices_per_node"))


def set_context_parallel(recipe: RecipeBuilder, size: int, *sources: str) -> None:
    """Set the number of ranks that share a micro-batch.

    A tensor-parallel group counts too: it also shares a micro-batch, and splits its activations.
    """
    if size > 1:
        recipe.set("train.context_parallel", size, *sources)
        recipe.differs(
            f"{size} ranks share a micro-batch by Ulysses sequence parallelism. If `check` finds that the "
            "model is not native, or that its heads cannot be split so, lower train.context_parallel."
        )


def multiply_context_parallel(flags: Flags, recipe: RecipeBuilder, *names: str) -> None:
    """Set the ranks that share a micro-batch to the product of the sizes that these flags give."""
    sizes = {name: size for name in names if (size := flags.count(name, 1)) > 1}
    set_context_parallel(recipe, math.prod(sizes.values()), *sizes)


def set_token_budget(flags: Flags, recipe: RecipeBuilder, switch: str, budget: str, factor: str) -> None:
    """Convert a budget of tokens for each GPU, which the other trainer multiplies by the flag `factor`."""
    if flags.boolean(switch, False) and (tokens := flags.count(budget, None)):
        size = flags.count(factor, 1)
        recipe.set("train.micro_batch_tokens", tokens * size, budget, switch, *([factor] if size > 1 else []))


def copy_expert_parallel(flags: Flags, recipe: RecipeBuilder, flag: str) -> None:
    if flags.count(flag, 1) > 1:
        recipe.copy("train.expert_parallel", flags.count, flag)


def set_sharding(recipe: RecipeBuilder, group: int, *sources: str) -> None:
    """Choose the sharding, where the other trainer shards each copy of the weights over `group` ranks.

    rlctl's group is a node or all ranks. The smaller is taken that is no smaller than the other trainer's,
    and that has room for the expert-parallel ranks.
    """
    node = recipe.get("resources.devices_per_node")
    if ranks(recipe) == node:
        return
    fits_node = group <= node and not node % (recipe.get("train.expert_parallel") or 1)
    recipe.set("train.sharding", "hybrid" if fits_node else "full", *sources)


def copy_replicas(flags: Flags, recipe: RecipeBuilder, flag: str) -> None:
    """Choose the sharding from a flag that counts the copies of the weights."""
    if (replicas := flags.count(flag, 1)) > 1:
        set_sharding(recipe, ranks(recipe) // replicas, flag)


def replica_devices(flags: Flags, recipe: RecipeBuilder, flag: str) -> int | None:
    """Return the devices of one rollout replica. A replica that spans whole nodes gets one node."""
    size = flags.count(flag, None)
    node: int = recipe.get("resources.devices_per_node")
    if size and size > node and size % node == 0:
        recipe.differs(
            f"a replica has one node's {node} devices, and not {size}, so the model must fit on those."
        )
        return node
    return size
