"""Converts Miles's device, memory and SGLang flags to `[resources]` and the inference engine's keys."""

from rlctl.convert import common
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
        flags.skip("rlctl's native sampler replaces SGLang", "--sglang-*", _TENSOR_PARALLEL, _BUCKET)
    else:
        _sglang(flags, recipe)
    if flags.boolean("--colocate", False):
        flags.skip("by default, sampling and training share the devices", "--colocate", "--rollout-num-gpus")
    elif devices := flags.count("--rollout-num-gpus", None):
        common.set_device_pool(recipe, "rollout", devices, "--rollout-num-gpus")


def _sglang(flags: Flags, recipe: RecipeBuilder) -> None:
    recipe.set("rollout.engine", "sglang", why="Miles's engine")
    recipe.copy("rollout.tensor_parallel", flags.count, _TENSOR_PARALLEL)
    experts = flags.first_given("--sglang-ep-size", "--sglang-expert-parallel-size")
    recipe.copy("rollout.expert_parallel", flags.count, experts)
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
