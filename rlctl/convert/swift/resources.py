"""Converts ms-swift's processes, DeepSpeed presets and vLLM flags to `[resources]` and `[rollout]`."""

from rlctl.convert import common, layout
from rlctl.convert.builder import RecipeBuilder
from rlctl.convert.flags import Flag
from rlctl.convert.swift.launch import ROW_SPLITTERS, Launch
from rlctl.convert.swift.unmapped import CUSTOM_CODE
from rlctl.convert.training_arguments import generation
from rlctl.convert.training_arguments.arguments import Arguments

_OFFLOADED = {"zero2_offload": ["optimizer"], "zero3_offload": ["parameters", "optimizer"]}
_DEEPSPEED_PRESETS = ("zero0", "zero1", "zero2", "zero3", *_OFFLOADED)
_MULTI_TURN = f"{CUSTOM_CODE}. See the recipe's [[tool]] and [agent]"
# These may be among the trainer's flags or the server's.
_FIXED = (
    ("--multi_turn_scheduler", None, _MULTI_TURN),
    ("--multi_turn_func", None, _MULTI_TURN),
    ("--gym_env", None, _MULTI_TURN),
    ("--use_gym_env", False, _MULTI_TURN),
    ("--vllm_quantization", None, "rlctl's sampler has the trainer's weights"),
)


def convert(flags: Arguments, recipe: RecipeBuilder, launch: Launch) -> None:
    uses_vllm = launch.generates and flags.boolean("--use_vllm", False)
    _devices(flags, recipe, launch, uses_vllm=uses_vllm)
    layout.multiply_context_parallel(flags, recipe, *ROW_SPLITTERS)
    preset = flags.value("--deepspeed")
    if preset in _DEEPSPEED_PRESETS:
        flags.given["--deepspeed"] = Flag(None)  # a preset is no file with settings of its own
        recipe.set("train.offload", _OFFLOADED.get(preset), "--deepspeed")
    if launch.generates:
        common.check_unmapped(flags, _FIXED, {})
    if not uses_vllm:
        flags.skip("vLLM is not used", "--use_vllm", "--vllm_*", "--async_generate")
    elif flags.choice("--vllm_mode", _default_mode(flags), {"colocate": False, "server": True}):
        _server(flags, recipe, launch.server)
    else:
        flags.allow_only("--async_generate", False, "it needs --vllm_mode server")
        _vllm(flags, recipe, flags)


def _default_mode(flags: Arguments) -> str:
    """Return the mode of ms-swift 3, in which a server's address is enough. Version 4 has no default."""
    return "server" if {"--vllm_server_host", "--vllm_server_base_url"} & flags.given.keys() else "colocate"


def _devices(flags: Arguments, recipe: RecipeBuilder, launch: Launch, *, uses_vllm: bool) -> None:
    if launch.nodes > 1:
        recipe.set("resources.nodes", launch.nodes, why="NNODES")
    visible = flags.visible_devices()
    if visible > launch.processes_per_node and not visible % launch.processes_per_node and not uses_vllm:
        why = "ms-swift spreads the model over all visible devices"
        recipe.set("resources.devices_per_node", visible, why=why)
    else:
        recipe.set("resources.devices_per_node", launch.processes_per_node, why="NPROC_PER_NODE")


def _server(flags: Arguments, recipe: RecipeBuilder, server: Arguments | None) -> None:
    """Give the rollout workers the devices of `swift rollout`, whose own flags decide how vLLM runs."""
    devices = 1
    if server:
        _vllm(flags, recipe, server)
        common.check_unmapped(server, _FIXED, {})
        replicas = server.count(server.first_given("--vllm_data_parallel_size", "--data_parallel_size"), 1)
        devices = replicas * server.count(_tensor_parallel_flag(server), 1)
        for name, why in server.refused.items():
            flags.refuse(f"swift rollout {name}", why)
        recipe.differs("of `swift rollout`, only vLLM's sizes and its memory share are converted.")
    else:
        _vllm(flags, recipe, Arguments(flags.tool, {}))
        recipe.differs(
            "there is no `swift rollout` to read, so the rollout workers get 1 device on each node."
        )
    tensor_parallel = recipe.get("rollout.tensor_parallel") or 1
    replicas_per_node = -(-devices // (tensor_parallel * (recipe.get("resources.nodes") or 1)))
    recipe.set("rollout.devices_per_node", replicas_per_node * tensor_parallel, "--vllm_mode")
    flags.skip("rlctl starts the server itself", "--vllm_server_*")
    if flags.boolean("--async_generate", False):
        recipe.set("rollout.max_staleness_steps", 1, "--async_generate")
        if recipe.get("algorithm.correction") == "none":
            recipe.set("algorithm.correction", "truncate", "--async_generate")
            recipe.differs("completions from the previous step's weights get an importance weight.")


def _tensor_parallel_flag(flags: Arguments) -> str:
    return flags.first_given("--vllm_tensor_parallel_size", "--tensor_parallel_size")


def _vllm(flags: Arguments, recipe: RecipeBuilder, engine: Arguments) -> None:
    """Convert vLLM's settings. `engine` is the trainer's flags, or the server's."""
    generation.note_context_limit(engine, recipe, "--vllm_max_model_len")
    if recipe.get("model.quantization"):
        flags.skip("only the native sampler has the trainer's quantized weights", "--use_vllm", "--vllm_*")
        return
    recipe.set("rollout.engine", "vllm", "--use_vllm")
    why = "" if engine is flags else "from `swift rollout`"
    for key, read, flag in (
        ("tensor_parallel", engine.count, _tensor_parallel_flag(engine)),
        ("memory_share", engine.number, "--vllm_gpu_memory_utilization"),
        ("max_batch_size", engine.count, "--vllm_max_num_seqs"),
    ):
        recipe.set(f"rollout.{key}", read(flag, None), flag, why=why)
    if engine.boolean("--vllm_enable_expert_parallel", False):
        size = recipe.get("rollout.tensor_parallel")
        recipe.set("rollout.expert_parallel", size, "--vllm_enable_expert_parallel", why=why)
    flag = "--vllm_engine_kwargs"
    arguments = {
        name: value
        for name, value in engine.mapping(flag).items()
        if not common.drop_managed_argument(engine, name, flag)
    }
    recipe.set("rollout.engine_args", arguments or None, flag, why=why)
