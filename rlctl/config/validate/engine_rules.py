"""The rules for inference engines, worker pools and asynchronous training."""

from rlctl.config.recipe import Recipe
from rlctl.config.schema.engine import Engine
from rlctl.errors import BadInput

_VLLM_MIN_TEMPERATURE = 0.01
# For each recipe key, vLLM's and SGLang's arguments that the key sets.
_TYPED_ARGUMENTS = {
    "model.path": "model model_path",
    "model.dtype": "dtype",
    "model.trust_remote_code": "trust_remote_code",
    "tensor_parallel": "tensor_parallel_size tp_size tp",
    "expert_parallel": "enable_expert_parallel expert_parallel_size ep_size ep",
    "memory_share": "gpu_memory_utilization mem_fraction_static",
    "rollout.max_response_tokens": "max_model_len context_length",
    "rollout.deterministic": "enable_deterministic_inference",
    "rollout.speculation": "speculative_algorithm",
    "devices_per_node": "data_parallel_size dp_size pipeline_parallel_size pp_size nnodes",
}
# Arguments for which rlctl depends on its own value.
_RESERVED_ARGUMENTS = (
    "host port uds grpc_port api_key admin_api_key config logprobs_mode generation_config sampling_defaults "
    "override_generation_config preferred_sampling_params skip_tokenizer_init worker_extension_cls "
    "custom_weight_loader"
)


def engines(recipe: Recipe) -> dict[str, Engine]:
    """The tables that choose an inference engine, by their place in the recipe."""
    tables: dict[str, Engine] = {"rollout": recipe.rollout} if recipe.generates else {}
    tables.update(recipe.teachers)
    return tables


def check_engines(recipe: Recipe) -> None:
    for place, engine in engines(recipe).items():
        if engine.is_server:
            _check_parallelism(recipe, place, engine)
            _check_arguments(place, engine)
        elif engine.ranks_per_replica > 1:
            _check_native_split(recipe, place, engine)
        if engine.is_server and place != "rollout" and not engine.devices_per_node:
            raise BadInput(
                f"{place}.devices_per_node",
                "a teacher in a server needs devices of its own",
                'Set it to 1 or more, or use engine = "native".',
            )
    _check_rollout(recipe)


def _check_rollout(recipe: Recipe) -> None:
    rollout = recipe.rollout
    if rollout.speculation == "eagle3" and not rollout.draft_model:
        fix = "Name a draft model that was trained for the policy."
        raise BadInput("rollout.draft_model", "eagle3 needs a draft model", fix)
    if (
        rollout.engine == "sglang"
        and rollout.speculation == "eagle3"
        and rollout.weight_transfer == "storage"
    ):
        cause = "SGLang would load the policy's files into its draft model too"
        raise BadInput("rollout.weight_transfer", cause, 'Set it to "memory".')
    if rollout.engine == "vllm" and rollout.temperature < _VLLM_MIN_TEMPERATURE:
        cause = f"vLLM would sample at {_VLLM_MIN_TEMPERATURE}, and the trainer would not"
        raise BadInput("rollout.temperature", cause, f"Set it to {_VLLM_MIN_TEMPERATURE} or more.")
    if rollout.engine == "vllm" and rollout.always_drafts and (rollout.min_p or recipe.eval.min_p):
        key = "rollout.min_p" if rollout.min_p else "eval.min_p"
        fix = 'Remove the key, or set rollout.speculation to "none".'
        raise BadInput(key, "vLLM has no min-p with speculative decoding", fix)
    if rollout.devices_per_node and not recipe.algorithm.trains:
        cause = "nothing is trained, so the other devices would be idle"
        raise BadInput("rollout.devices_per_node", cause, "Use resources.devices_per_node.")
    if rollout.max_staleness_steps and not rollout.devices_per_node:
        raise BadInput(
            "rollout.max_staleness_steps",
            "rollout workers that are colocated with the trainers cannot run ahead of them",
            "Give the rollout workers devices of their own, with rollout.devices_per_node.",
        )


def split_key(place: str, engine: Engine) -> str:
    """The key that splits a native model over several devices."""
    return f"{place}.pipeline_parallel" if engine.pipeline_parallel > 1 else f"{place}.expert_parallel"


def _check_native_split(recipe: Recipe, place: str, engine: Engine) -> None:
    key, ranks = split_key(place, engine), engine.ranks_per_replica
    if place != "rollout" and not engine.devices_per_node:
        fix = f"Set {place}.devices_per_node to {ranks}, or to a multiple of that."
        raise BadInput(key, "a split teacher needs devices of its own", fix)
    devices = engine.devices_per_node or recipe.resources.devices_per_node
    if devices % ranks:
        raise BadInput(
            key,
            f"the model's devices on a node ({devices}) make no whole number of replicas of {ranks}",
            f"Change it, or {place if engine.devices_per_node else 'resources'}.devices_per_node.",
        )
    if place == "rollout" and engine.pipeline_parallel > 1 and recipe.rollout.speculation == "eagle3":
        cause = "an eagle3 draft model reads layers that are on different devices"
        raise BadInput("rollout.speculation", cause, f'Set it to "ngram", or remove {key}.')


def _check_parallelism(recipe: Recipe, place: str, engine: Engine) -> None:
    if engine.pipeline_parallel > 1:
        cause = f"rlctl splits the layers only in its native engine, and not in {engine.engine}"
        raise BadInput(f"{place}.pipeline_parallel", cause, f"Use {place}.tensor_parallel.")
    tensor_parallel, expert_parallel = engine.tensor_parallel, engine.expert_parallel
    devices = engine.devices_per_node or recipe.resources.devices_per_node
    if devices % tensor_parallel:
        raise BadInput(
            f"{place}.tensor_parallel",
            f"the server's devices on a node ({devices}) make no whole number of replicas",
            f"Change it, or {place if engine.devices_per_node else 'resources'}.devices_per_node.",
        )
    if engine.engine == "vllm":
        allowed = sorted({1, tensor_parallel})
    else:
        allowed = [size for size in range(1, tensor_parallel + 1) if tensor_parallel % size == 0]
    if expert_parallel not in allowed:
        raise BadInput(
            f"{place}.expert_parallel",
            f"{engine.engine} cannot spread experts over {expert_parallel} of a replica's "
            f"{tensor_parallel} devices",
            f"Set it to one of {allowed}, or change {place}.tensor_parallel.",
        )


def _check_arguments(place: str, engine: Engine) -> None:
    for argument in engine.engine_args:
        if not is_managed_argument(argument):
            continue
        cause, fix = "rlctl depends on its own value for this argument", "Remove the argument."
        for key, names in _TYPED_ARGUMENTS.items():
            if _normalized(argument) in names.split():
                full_key = key if "." in key else f"{place}.{key}"
                cause, fix = "a key of the recipe sets this argument", f"Use {full_key}."
        raise BadInput(f"{place}.engine_args.{argument}", cause, fix)


def is_managed_argument(argument: str) -> bool:
    """Whether rlctl sets this argument of a server itself, so that `engine_args` may not."""
    managed = " ".join([*_TYPED_ARGUMENTS.values(), _RESERVED_ARGUMENTS])
    return _normalized(argument) in managed.split()


def _normalized(argument: str) -> str:
    return argument.replace("-", "_").removeprefix("no_")
