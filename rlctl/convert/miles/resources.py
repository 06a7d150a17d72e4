"""Converts Miles's devices, parallel sizes, memory and SGLang flags to `[resources]` and the layout."""

import math

from rlctl.convert import common, layout
from rlctl.convert.builder import RecipeBuilder
from rlctl.convert.flags import Flags

_TRUE_ON_POLICY = "--true-on-policy-mode"
_TENSOR_PARALLEL = "--rollout-num-gpus-per-engine"
_BUCKET = "--update-weight-buffer-size"
_NOT_FORWARDED = {
    common.RUN_KEEPS_LOGS: "--sglang-enable-metrics --sglang-*log-interval",
    "rlctl routes the requests itself": "--sglang-router-* --sglang-server-concurrency",
    "each replica is a server of its own": "--sglang-enable-dp-*",
    f"there is no {_TRUE_ON_POLICY}": "--sglang-rl-on-policy-target",
    "it changes only the speed. See the recipe's rollout.speculation": "--sglang-speculative-*",
}


def convert(flags: Flags, recipe: RecipeBuilder) -> None:
    recipe.copy("resources.nodes", flags.count, "--actor-num-nodes", 1)
    recipe.copy("resources.devices_per_node", flags.count, "--actor-num-gpus-per-node", 8)
    _trainer_layout(flags, recipe)
    recipe.copy("train.deterministic", flags.boolean, "--deterministic-mode")
    recipe.copy("train.gradient_checkpointing", flags.boolean, "--gradient-checkpointing")
    if flags.text("--recompute-granularity", None) == "full":
        recipe.set("train.gradient_checkpointing", True, "--recompute-granularity")
    for flag, parts in (("--optimizer-cpu-offload", []), ("--fsdp-cpu-offload", ["parameters"])):
        if flags.boolean(flag, False):
            recipe.set("train.offload", [*parts, "optimizer"], flag)
    if flags.boolean(_TRUE_ON_POLICY, False):
        recipe.set("rollout.engine", "native", _TRUE_ON_POLICY, why="it shares the trainer's kernels")
        recipe.set("rollout.true_on_policy", True, _TRUE_ON_POLICY)
        _native_replica(flags, recipe)
        flags.skip("rlctl's native sampler replaces SGLang", "--sglang-*", _TENSOR_PARALLEL, _BUCKET)
    else:
        _sglang(flags, recipe)
    if flags.boolean("--colocate", False):
        flags.skip("by default, sampling and training share the devices", "--colocate", "--rollout-num-gpus")
    elif devices := flags.count("--rollout-num-gpus", None):
        common.set_device_pool(recipe, "rollout", devices, "--rollout-num-gpus")


def _trainer_layout(flags: Flags, recipe: RecipeBuilder) -> None:
    context = "--context-parallel-size"
    layout.multiply_context_parallel(flags, recipe, context, "--tensor-model-parallel-size")
    layout.copy_expert_parallel(flags, recipe, "--expert-model-parallel-size")
    layout.copy_replicas(flags, recipe, "--dp-replicate-size")
    layout.set_token_budget(flags, recipe, "--use-dynamic-batch-size", "--max-tokens-per-gpu", context)
    flags.skip(layout.NO_PIPELINE, "--*pipeline*")


def _expert_parallel_flag(flags: Flags) -> str:
    return flags.first_given("--sglang-ep-size", "--sglang-expert-parallel-size")


def _native_replica(flags: Flags, recipe: RecipeBuilder) -> None:
    """Give a native replica as many devices as an SGLang engine has, for its experts or else its layers."""
    devices = layout.replica_devices(flags, recipe, _TENSOR_PARALLEL) or 1
    flag = _expert_parallel_flag(flags)
    if devices > 1 and not flags.count(flag, 1) % devices:
        recipe.set("rollout.expert_parallel", devices, flag, _TENSOR_PARALLEL)
    elif devices > 1:
        recipe.set("rollout.pipeline_parallel", devices, _TENSOR_PARALLEL)
        recipe.differs(
            "a replica's layers are split over its devices, and not each tensor. If the model fits a device, "
            "leave out rollout.pipeline_parallel."
        )


def _sglang(flags: Flags, recipe: RecipeBuilder) -> None:
    recipe.set("rollout.engine", "sglang", why="Miles's engine")
    devices = layout.replica_devices(flags, recipe, _TENSOR_PARALLEL)
    recipe.set("rollout.tensor_parallel", devices, _TENSOR_PARALLEL)
    flag = _expert_parallel_flag(flags)
    experts = flags.count(flag, None)
    if experts and devices and devices < flags.count(_TENSOR_PARALLEL, 1):
        experts = math.gcd(experts, devices)
    recipe.set("rollout.expert_parallel", experts, flag)
    recipe.copy("rollout.memory_share", flags.number, "--sglang-mem-fraction-static")
    recipe.copy("rollout.max_batch_size", flags.count, "--sglang-max-running-requests")
    recipe.copy("rollout.deterministic", flags.boolean, "--sglang-enable-deterministic-inference")
    if size := flags.count(_BUCKET, None):
        recipe.set("rollout.bucket_mib", -(-size // 2**20), _BUCKET)
    common.check_unmapped(flags, (), _NOT_FORWARDED)
    arguments = {}
    for flag in flags.matching("--sglang-*"):
        name = flag.removeprefix("--sglang-").replace("-", "_")
        if not (
            common.drop_managed_argument(flags, name, flag) or flag in flags.read or flags.why_skipped(flag)
        ):
            arguments[flag] = name, flags.value(flag)
    recipe.set("rollout.engine_args", dict(arguments.values()) or None, *arguments)
