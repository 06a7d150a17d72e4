"""Miles's devices and SGLang's flags as a recipe's resources and engine."""

from rlctl.convert import common
from rlctl.convert.draft import Draft
from rlctl.convert.flags import Flags

_EXACT = "--true-on-policy-mode"
_WIDTH = "--rollout-num-gpus-per-engine"
_BUCKET = "--update-weight-buffer-size"
_NOT_PASSED_ON = {
    common.RECORDS: "--sglang-enable-metrics --sglang-*log-interval",
    "rlctl routes the requests itself": "--sglang-router-* --sglang-server-concurrency",
    "each replica is a server of its own": "--sglang-enable-dp-*",
    f"there is no {_EXACT}": "--sglang-rl-on-policy-target",
    "it changes only the speed. See the recipe's rollout.speculation": "--sglang-speculative-*",
}


def convert(flags: Flags, draft: Draft) -> None:
    draft.set("resources.nodes", flags.count(flag := "--actor-num-nodes", 1), flag)
    draft.set("resources.devices_per_node", flags.count(flag := "--actor-num-gpus-per-node", 8), flag)
    draft.set("train.deterministic", flags.switch(flag := "--deterministic-mode", None), flag)
    draft.set("train.gradient_checkpointing", flags.switch(flag := "--gradient-checkpointing", None), flag)
    if flags.text(flag := "--recompute-granularity", None) == "full":
        draft.set("train.gradient_checkpointing", True, flag)
    for flag, parts in (("--optimizer-cpu-offload", []), ("--fsdp-cpu-offload", ["parameters"])):
        if flags.switch(flag, False):
            draft.set("train.offload", [*parts, "optimizer"], flag)
    if flags.switch(_EXACT, False):
        draft.set("rollout.engine", "native", _EXACT, why="the sampler that has the trainer's kernels")
        draft.set("rollout.true_on_policy", True, _EXACT)
        flags.skip("rlctl's own sampler takes SGLang's place", "--sglang-*", _WIDTH, _BUCKET)
    else:
        _sglang(flags, draft)
    own = "--rollout-num-gpus"
    if flags.switch("--colocate", False):
        flags.skip("by default, sampling and training share the devices", "--colocate", own)
    elif devices := flags.count(own, None):
        common.pool(draft, "rollout", devices, own)


def _sglang(flags: Flags, draft: Draft) -> None:
    draft.set("rollout.engine", "sglang", why="Miles's engine")
    draft.set("rollout.tensor_parallel", flags.count(_WIDTH, None), _WIDTH)
    experts = flags.first("--sglang-ep-size", "--sglang-expert-parallel-size")
    draft.set("rollout.expert_parallel", flags.count(experts, None), experts)
    draft.set("rollout.memory_share", flags.number(flag := "--sglang-mem-fraction-static", None), flag)
    draft.set("rollout.max_batch_size", flags.count(flag := "--sglang-max-running-requests", None), flag)
    deterministic = "--sglang-enable-deterministic-inference"
    draft.set("rollout.deterministic", flags.switch(deterministic, None), deterministic)
    if size := flags.count(_BUCKET, None):
        draft.set("rollout.bucket_mib", -(-size // 2**20), _BUCKET)
    for why, patterns in _NOT_PASSED_ON.items():
        flags.skip(why, *patterns.split())
    arguments = {}
    for flag in flags.matching("--sglang-*"):
        name = flag.removeprefix("--sglang-").replace("-", "_")
        if not (common.leaves_out(flags, name, flag) or flag in flags.read or flags.why_skipped(flag)):
            arguments[flag] = name, flags.value(flag)
    draft.set("rollout.engine_args", dict(arguments.values()) or None, *arguments)
