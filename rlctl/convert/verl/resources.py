"""Converts verl's device and inference server flags to `[resources]` and the inference engine's keys."""

from typing import Any

from rlctl.convert import common, layout
from rlctl.convert.builder import RecipeBuilder
from rlctl.convert.flags import Flags
from rlctl.convert.verl.prefixes import ROLLOUT

_ENGINES = {"vllm": "vllm", "sglang": "sglang", "hf": "native", "trtllm": "vllm"}
_DEVICES = {"cuda": "gpu", "npu": "npu", "cpu": "cpu"}


def convert(flags: Flags, recipe: RecipeBuilder) -> None:
    if flags.value("trainer.device") is not None:
        recipe.copy_choice("resources.accelerator", "trainer.device", "cuda", _DEVICES)
    recipe.copy("resources.nodes", flags.count, "trainer.nnodes", 1)
    recipe.copy("resources.devices_per_node", flags.count, "trainer.n_gpus_per_node", 8)
    inference_engine(flags, recipe, ROLLOUT, "rollout", f"{ROLLOUT}.name")
    recipe.copy("rollout.max_batch_size", flags.count, f"{ROLLOUT}.max_num_seqs")


def inference_engine(flags: Flags, recipe: RecipeBuilder, group: str, table: str, engine_flag: str) -> None:
    """Convert the engine settings of the rollout or of a teacher, from a verl group to a recipe table."""
    engine = flags.choice(engine_flag, "hf", _ENGINES)
    tensor_parallel = f"{group}.tensor_model_parallel_size"
    expert_parallel = f"{group}.expert_parallel_size"
    share = f"{group}.gpu_memory_utilization"
    if engine != "native":
        recipe.set(f"{table}.engine", engine, engine_flag)
        size = flags.count(tensor_parallel, None)
        if table == "rollout":
            size = layout.replica_devices(flags, recipe, tensor_parallel)
        recipe.set(f"{table}.tensor_parallel", size, tensor_parallel)
        if (spread := flags.count(expert_parallel, 1)) > 1:
            recipe.set(f"{table}.expert_parallel", size, expert_parallel)
        if spread > (size or 1):  # verl spreads the experts over the data-parallel ranks too
            recipe.differs(
                f"the experts of {table} are spread over a replica's {size or 1} devices, and not over "
                f"{spread}. If they do not fit, raise {table}.tensor_parallel and {table}.expert_parallel."
            )
        recipe.copy(f"{table}.memory_share", flags.number, share)
        _engine_args(flags, recipe, group, table, engine)
    if flags.text(engine_flag, "") == "trtllm":
        recipe.differs(f"{table} runs on vLLM, in place of TensorRT-LLM.")
    flags.skip("that server is not used", f"{group}.engine_kwargs*", tensor_parallel, share)
    flags.skip("there is no expert parallelism", expert_parallel)


def _engine_args(flags: Flags, recipe: RecipeBuilder, group: str, table: str, engine: str) -> None:
    prefix = f"{group}.engine_kwargs.{engine}"
    arguments, sources = flags.table(prefix)
    dropped = []
    if table == "rollout":
        dropped += _speculative_decoding(recipe, arguments, f"{prefix}.speculative_config")
    for key, value in list(arguments.items()):
        names = [f"{prefix}.{key}", *flags.matching(f"{prefix}.{key}.*")]
        if value is None:
            flags.skip("it is null", *names)
        if value is None or common.drop_managed_argument(flags, key, *names):
            dropped += names
            del arguments[key]
    sources = [name for name in sources if name not in dropped]
    if engine == "vllm":
        limits = ["max_num_batched_tokens"]
        if table != "rollout":  # the rollout has the key max_batch_size for this
            limits.append("max_num_seqs")
        for key in limits:
            if value := flags.count(f"{group}.{key}", None):
                arguments = {key: value} | arguments
                sources.insert(0, f"{group}.{key}")
    recipe.set(f"{table}.engine_args", arguments or None, *sources)


def _speculative_decoding(recipe: RecipeBuilder, arguments: dict[str, Any], group: str) -> list[str]:
    """Move the settings that have recipe keys out of vLLM's `speculative_config`. Returns their flags."""
    config = arguments.get("speculative_config")
    if not isinstance(config, dict) or config.get("method") not in ("eagle3", "ngram"):
        return []
    keys = {"method": "speculation", "model": "draft_model", "num_speculative_tokens": "draft_tokens"}
    for name, key in keys.items():
        recipe.set(f"rollout.{key}", config.pop(name, None), f"{group}.{name}")
    if not config:
        del arguments["speculative_config"]
    return [f"{group}.{name}" for name in keys]
