"""Converts what starts TRL's processes to `[resources]` and the trainer's layout."""

import math
from dataclasses import dataclass
from typing import Any

from rlctl.convert import common, layout
from rlctl.convert.builder import RecipeBuilder
from rlctl.convert.training_arguments.arguments import Arguments, count_devices, read_yaml
from rlctl.convert.training_arguments.unmapped import DEEPSPEED_FILE

# The accelerate configurations that come with TRL. Each starts 8 processes, but for `single_gpu`.
_PRESETS: dict[str, dict[str, Any]] = {
    "single_gpu": {"distributed_type": "NO"},
    "multi_gpu": {"num_processes": 8},
    **{name: {"num_processes": 8, "distributed_type": "FSDP"} for name in ("fsdp1", "fsdp2")},
    **{name: {"num_processes": 8, "distributed_type": "DEEPSPEED"} for name in ("zero1", "zero2", "zero3")},
}
_PARALLELISM = "--parallelism_config"
_USE_PARALLELISM = "--use_parallelism_config"
_LAUNCHER_FLAGS = """
    --multi_gpu --gpu_ids --machine_rank --node_rank --main_process_* --master_* --rdzv_* --standalone
    --same_network --max_restarts --monitor_interval --dynamo_* --use_fsdp --fsdp_* --use_deepspeed
    --deepspeed_* --zero* --offload_* --num_cpu_threads_per_process --mixed_precision --quiet --tee --role"""


@dataclass(frozen=True)
class Launch:
    data_parallel: int
    """The number of processes that each get their own rows."""
    has_master_weights: bool
    """Whether DeepSpeed or FSDP keeps float32 master weights."""


def convert(flags: Arguments, recipe: RecipeBuilder) -> Launch:
    file_flag = flags.first_given("--accelerate_config", "--config_file")
    name = flags.text(file_flag, None)
    config = (_PRESETS.get(name) or read_yaml(name)) if name else {}
    processes = _processes(flags, recipe, config, file_flag)
    flags.skip("rlctl starts its own processes", file_flag, *_LAUNCHER_FLAGS.split())
    deepspeed = config.get("deepspeed_config")
    deepspeed = deepspeed if isinstance(deepspeed, dict) else {}
    if deepspeed.get("deepspeed_config_file"):
        recipe.differs(DEEPSPEED_FILE)
    accumulation = deepspeed.get("gradient_accumulation_steps")
    if accumulation not in (None, "auto", flags.count("--gradient_accumulation_steps", 1)):
        flags.refuse(file_flag, "its gradient_accumulation_steps differs from the trainer's")
    is_sharded = any(flags.value(flag) for flag in ("--deepspeed", "--fsdp", "--use_deepspeed", "--use_fsdp"))
    sharing = _parallelism(flags, recipe, config, file_flag)
    is_sharded = is_sharded or config.get("distributed_type") in ("DEEPSPEED", "FSDP")
    return Launch(max(1, processes // sharing), is_sharded)


def _parallelism(flags: Arguments, recipe: RecipeBuilder, config: dict[str, Any], file_flag: str) -> int:
    """Convert accelerate's parallel sizes. Return how many processes share a row."""
    own, stored = flags.mapping(_PARALLELISM), config.get("parallelism_config")
    table = own or (stored if isinstance(stored, dict) else {})
    reads_options = not own and (bool(table) or flags.boolean(_USE_PARALLELISM, False))
    flags.skip(common.FSDP_ONLY, _USE_PARALLELISM)
    flags.skip(common.FSDP_ONLY if reads_options else "accelerate does not read it", f"{_PARALLELISM}_*")

    def size_and_source(name: str) -> tuple[int, str]:
        option = f"{_PARALLELISM}_{name}_size"
        if reads_options and (size := flags.count(option, None)):
            return size, option
        value = table.get(f"{name}_size", table.get(option.removeprefix("--")))
        return value if type(value) is int and value > 0 else 1, _PARALLELISM if own else file_flag

    splitters = [(size, source) for size, source in map(size_and_source, ("tp", "cp", "sp")) if size > 1]
    sharing, processes = math.prod(size for size, _ in splitters), layout.ranks(recipe)
    if processes % sharing:
        why = f"its sizes do not divide the {processes} processes. Add --num_processes"
        flags.refuse(splitters[0][1], why)
    layout.set_context_parallel(recipe, sharing, *(source for _, source in splitters))
    replicas, source = size_and_source("dp_replicate")
    if replicas > 1:
        layout.set_sharding(recipe, processes // replicas, source)
    return sharing


def _processes(flags: Arguments, recipe: RecipeBuilder, config: dict[str, Any], file_flag: str) -> int:
    def from_file(key: str) -> int | None:
        return config[key] if type(config.get(key)) is int and config[key] > 0 else None

    nodes_flag = flags.first_given("--num_machines", "--nnodes", "--num_nodes")
    per_node_flag = flags.first_given("--nproc_per_node", "--num_gpus")
    nodes = flags.count(nodes_flag, from_file("num_machines") or 1)
    is_single = config.get("distributed_type") in ("NO", False)
    total = flags.count("--num_processes", 1 if is_single else from_file("num_processes"))
    per_node = flags.count(per_node_flag, total and total // nodes)
    why = ""
    if total and total % nodes:
        flags.refuse(nodes_flag, f"{total} processes cannot be spread evenly over {nodes} machines")
    elif per_node is None:
        per_node = count_devices(flags.text("--gpu_ids", "")) or flags.visible_devices()
        why = "one for each visible device"
        if not per_node:
            why = "assumed"
            recipe.differs("the batch is that of one device. If TRL used several, add --num_processes.")
    if nodes > 1:
        recipe.set("resources.nodes", nodes, nodes_flag, file_flag)
    sources = per_node_flag, "--num_processes", file_flag
    recipe.set("resources.devices_per_node", per_node or 1, *sources, why=why)
    flags.skip(common.FSDP_ONLY, nodes_flag)
    return nodes * (per_node or 1)
