"""verl's devices and servers as a recipe's resources and engines."""

from typing import Any

from rlctl.convert import common
from rlctl.convert.draft import Draft
from rlctl.convert.flags import Flags
from rlctl.convert.verl.rest import ROLLOUT

_ENGINES = {"vllm": "vllm", "sglang": "sglang", "hf": "native"}
_DEVICES = {"cuda": "gpu", "npu": "npu", "cpu": "cpu"}


def convert(flags: Flags, draft: Draft) -> None:
    if flags.value(flag := "trainer.device") is not None:
        draft.set("resources.accelerator", flags.choice(flag, "cuda", _DEVICES), flag)
    draft.set("resources.nodes", flags.count(flag := "trainer.nnodes", 1), flag)
    draft.set("resources.devices_per_node", flags.count(flag := "trainer.n_gpus_per_node", 8), flag)
    server(flags, draft, ROLLOUT, "rollout", f"{ROLLOUT}.name")
    draft.set("rollout.max_batch_size", flags.count(flag := f"{ROLLOUT}.max_num_seqs", None), flag)


def server(flags: Flags, draft: Draft, group: str, table: str, name: str) -> None:
    """The keys that the samplers and a teacher share. `name` is the flag that names the engine."""
    engine = flags.choice(name, "hf", _ENGINES)
    width, experts = f"{group}.tensor_model_parallel_size", f"{group}.expert_parallel_size"
    share = f"{group}.gpu_memory_utilization"
    if engine != "native":
        draft.set(f"{table}.engine", engine, name)
        draft.set(f"{table}.tensor_parallel", flags.count(width, None), width)
        if flags.count(experts, 1) > 1:  # verl spreads them over the data-parallel ranks too
            draft.set(f"{table}.expert_parallel", flags.count(width, None), experts)
        draft.set(f"{table}.memory_share", flags.number(share, None), share)
        _arguments(flags, draft, group, table, engine)
    flags.skip("that server is not used", f"{group}.engine_kwargs*", width, share)
    flags.skip("no experts are spread", experts)


def _arguments(flags: Flags, draft: Draft, group: str, table: str, engine: str) -> None:
    own = f"{group}.engine_kwargs.{engine}"
    arguments, sources = flags.table(own)
    if table == "rollout" and (guessing := _speculation(draft, arguments, f"{own}.speculative_config")):
        sources = [name for name in sources if name not in guessing]
    for key, value in list(arguments.items()):
        named = [f"{own}.{key}", *flags.matching(f"{own}.{key}.*")]
        if value is None:
            flags.skip("it is null", *named)
        elif not common.leaves_out(flags, key, *named):
            continue
        sources = [name for name in sources if name not in named]
        del arguments[key]
    if engine == "vllm":
        for key in ("max_num_batched_tokens", *["max_num_seqs"] * (table != "rollout")):
            if value := flags.count(flag := f"{group}.{key}", None):
                arguments, sources = {key: value} | arguments, [flag, *sources]
    draft.set(f"{table}.engine_args", arguments or None, *sources)


def _speculation(draft: Draft, arguments: dict[str, Any], group: str) -> list[str]:
    """Move what a recipe has keys for out of vLLM's `speculative_config`, and return those flags."""
    given = arguments.get("speculative_config")
    if not isinstance(given, dict) or given.get("method") not in ("eagle3", "ngram"):
        return []
    keys = {"method": "speculation", "model": "draft_model", "num_speculative_tokens": "draft_tokens"}
    for name, key in keys.items():
        draft.set(f"rollout.{key}", given.pop(name, None), f"{group}.{name}")
    if not given:
        del arguments["speculative_config"]
    return [f"{group}.{name}" for name in keys]
