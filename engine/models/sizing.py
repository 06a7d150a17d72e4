"""How much memory a model needs, and the settings that follow. These depend on a device's total memory,
never on what is free, and are decided once per run."""

import msgspec

from rlctl.plan import Plan, Shape
from rlctl.recipe import Recipe

# A larger micro-batch takes more memory, and has little overhead left to save.
_ENOUGH_TOKENS = {"cpu": 2048, "gpu": 16384}
_USABLE = 0.7  # the rest is for logits, the allocator and the error of these estimates


class Tuning(msgspec.Struct, frozen=True):
    micro_batch_tokens: int
    gradient_checkpointing: bool
    batch_size: int
    format: int = 1


def value_bytes(recipe: Recipe) -> int:
    return 2 if recipe.model.dtype == "bfloat16" else 4


def weight_bytes(shape: Shape, recipe: Recipe) -> int:
    """Per device: master weights, gradients and Adam's moments, and the copies in the compute dtype."""
    ranks, copy = recipe.resources.devices_per_node, value_bytes(recipe)
    sharded = 16 + (copy if recipe.algorithm.kl_coef else 0)
    whole = 0 if ranks == 1 and copy == 4 else copy
    return int(shape.parameters * (sharded / ranks + whole))


def activation_bytes(shape: Shape, recipe: Recipe, checkpointing: bool) -> int:
    """What the backward pass needs kept, per token."""
    attention = (3 * shape.heads + 3 * shape.kv_heads) * shape.head_dim
    layer = 4 * shape.hidden + attention + 4 * shape.intermediate
    values = shape.layers * shape.hidden + 2 * layer if checkpointing else (shape.layers + 1) * layer
    return values * value_bytes(recipe)


def cache_bytes(shape: Shape, recipe: Recipe) -> int:
    """Keys and values, per token."""
    return 2 * shape.layers * shape.kv_heads * shape.head_dim * value_bytes(recipe)


def tune(plan: Plan, recipe: Recipe, device_bytes: int) -> Tuning:
    shape, train, resources = plan.model.shape, recipe.train, recipe.resources
    if resources.accelerator == "cpu":
        device_bytes //= resources.devices_per_node
    room = max(0, int(_USABLE * (device_bytes - weight_bytes(shape, recipe))))
    longest = plan.longest_prompt_tokens + recipe.rollout.max_response_tokens

    checkpointing = train.gradient_checkpointing
    if checkpointing == "auto":
        needed = longest if train.micro_batch_tokens == "auto" else max(longest, train.micro_batch_tokens)
        checkpointing = needed * activation_bytes(shape, recipe, False) > room
    tokens = train.micro_batch_tokens
    if tokens == "auto":
        fitting = room // activation_bytes(shape, recipe, checkpointing)
        tokens = max(256, min(_ENOUGH_TOKENS[resources.accelerator], fitting // 256 * 256))

    evaluated = plan.eval_rows * recipe.eval.samples_per_prompt
    batch = min(recipe.rollout.max_batch_size, max(plan.replies_per_step, evaluated))
    if not plan.model.tuned:  # transformers' cache is not paged, and is copied as it grows
        batch = max(1, min(batch, room // (2 * longest * cache_bytes(shape, recipe))))
    return Tuning(tokens, checkpointing, batch)
