"""Converts what starts TRL's processes to `[resources]`, and their environment variables to `[env]`."""

import re
from typing import Any

from rlctl.convert import common
from rlctl.convert.builder import RecipeBuilder
from rlctl.convert.training_arguments.arguments import Arguments, read_yaml
from rlctl.text.redaction import undeclared_secrets

# The accelerate configurations that come with TRL. Each starts 8 processes, but for `single_gpu`.
_PRESETS: dict[str, dict[str, Any]] = {
    "single_gpu": {"distributed_type": "NO"},
    "multi_gpu": {"num_processes": 8},
    **{name: {"num_processes": 8, "distributed_type": "FSDP"} for name in ("fsdp1", "fsdp2")},
    **{name: {"num_processes": 8, "distributed_type": "DEEPSPEED"} for name in ("zero1", "zero2", "zero3")},
}
_LAUNCHER_FLAGS = """
    --multi_gpu --gpu_ids --machine_rank --node_rank --main_process_* --master_* --rdzv_* --standalone
    --same_network --max_restarts --monitor_interval --dynamo_* --use_fsdp --fsdp_* --use_deepspeed
    --deepspeed_* --zero* --offload_* --num_cpu_threads_per_process --mixed_precision --quiet --tee --role"""
_OTHER_PROGRAMS_VARIABLES = re.compile(r"CUDA_VISIBLE_DEVICES|(WANDB|ACCELERATE|TRL|MASTER)_.*")
_SECRET_NAME = re.compile(r"(.*_)?(TOKEN|KEY|SECRET|PASSWORD)", re.IGNORECASE)


def convert(flags: Arguments, recipe: RecipeBuilder) -> bool:
    """Convert the launch, and return whether DeepSpeed or FSDP keeps float32 master weights."""
    file_flag = flags.first_given("--accelerate_config", "--config_file")
    name = flags.text(file_flag, None)
    config = (_PRESETS.get(name) or read_yaml(name)) if name else {}
    _processes(flags, recipe, config, file_flag)
    _variables(flags, recipe)
    flags.skip("rlctl starts its own processes", file_flag, *_LAUNCHER_FLAGS.split())
    deepspeed = config.get("deepspeed_config")
    accumulation = deepspeed.get("gradient_accumulation_steps") if isinstance(deepspeed, dict) else None
    if accumulation not in (None, "auto", flags.count("--gradient_accumulation_steps", 1)):
        flags.refuse(file_flag, "its gradient_accumulation_steps differs from the trainer's")
    is_sharded = any(flags.value(flag) for flag in ("--deepspeed", "--fsdp", "--use_deepspeed", "--use_fsdp"))
    return is_sharded or config.get("distributed_type") in ("DEEPSPEED", "FSDP")


def count_processes(recipe: RecipeBuilder) -> int:
    return int((recipe.get("resources.nodes") or 1) * recipe.get("resources.devices_per_node"))


def _processes(flags: Arguments, recipe: RecipeBuilder, config: dict[str, Any], file_flag: str) -> None:
    def from_file(key: str) -> int | None:
        return config[key] if type(config.get(key)) is int and config[key] > 0 else None

    nodes_flag = flags.first_given("--num_machines", "--nnodes")
    per_node_flag = flags.first_given("--nproc_per_node", "--num_gpus")
    nodes = flags.count(nodes_flag, from_file("num_machines") or 1)
    is_single = config.get("distributed_type") in ("NO", False)
    total = flags.count("--num_processes", 1 if is_single else from_file("num_processes"))
    per_node = flags.count(per_node_flag, total and total // nodes)
    why = ""
    if total and total % nodes:
        flags.refuse(nodes_flag, f"{total} processes cannot be spread evenly over {nodes} machines")
    elif per_node is None:
        visible = flags.text("--gpu_ids", flags.environment.get("CUDA_VISIBLE_DEVICES", "all"))
        per_node, why = visible.count(",") + 1, "one for each visible device"
        if visible == "all":
            why = "assumed"
            recipe.differs("the batch is that of one device. If TRL used several, add --num_processes.")
    if nodes > 1:
        recipe.set("resources.nodes", nodes, nodes_flag, file_flag)
    sources = per_node_flag, "--num_processes", file_flag
    recipe.set("resources.devices_per_node", per_node or 1, *sources, why=why)
    flags.skip(common.FSDP_ONLY, nodes_flag)


def _variables(flags: Arguments, recipe: RecipeBuilder) -> None:
    """Set the variables. A secret is only named, so that the recipe never holds its value."""
    variables = {
        name: value
        for name, value in flags.environment.items()
        if not _OTHER_PROGRAMS_VARIABLES.fullmatch(name)
    }
    secrets = [
        name for name in variables if _SECRET_NAME.fullmatch(name) or name in undeclared_secrets(variables)
    ]
    plain = {name: value for name, value in variables.items() if name not in secrets}
    if plain:
        recipe.set("env.set", plain, "env", why="the command's variables")
    if secrets:
        recipe.set("env.secrets", list(dict.fromkeys(["HF_TOKEN", *secrets])), "env", why="by name only")
        recipe.differs(f"the recipe holds no secret, so export {', '.join(secrets)} before you submit it.")
