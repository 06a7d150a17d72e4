"""Checks a model that is to be served, and writes the folder of the run that serves it."""

from datetime import datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

import msgspec

import rlctl
from rlctl.config.recipe import Recipe
from rlctl.engine.chat.renderer import Renderer, adopt_template
from rlctl.engine.jobs.fit import check_device
from rlctl.engine.jobs.memory_plan import plan_memory
from rlctl.engine.jobs.node_sizes import node_sizes
from rlctl.engine.jobs.replicas import check_replicas
from rlctl.engine.jobs.servers import check_servers
from rlctl.engine.jobs.speculation import check_speculation
from rlctl.engine.jobs.starting_model import resolve_quantization
from rlctl.engine.models import files, memory_estimate, starting_files
from rlctl.engine.models.model_info import check_tensors, inspected_again, read_model_info
from rlctl.errors import BadInput
from rlctl.rpc.reports import RunEnvironment
from rlctl.run.folder import RunFolder
from rlctl.run.plan import ModelInfo, Plan, Serving
from rlctl.system.files import write_atomically
from rlctl.system.resources import Demand

_UNKNOWN_CONTEXT_TOKENS = 32768
"""The context of a model that states none, and the most on a device whose memory is not known."""
_MIN_CONTEXT_TOKENS = 1024
_SPARE_FRACTION = {"cpu": 0.25, "gpu": 0.5, "npu": 0.5}
"""The share of the memory beside the weights that a single sequence may take."""
_LIBRARIES = ("torch", "transformers")


def run(
    recipe: dict[str, Any],
    demand: object,
    folder: str,
    serving: object,
    parent: str | None,
    adapter: str | None,
    context_tokens: int | None,
    cluster: object,
) -> Plan:
    """`parent` is the folder of the run that trained the model, and `adapter` a folder in peft's format."""
    settings, target = Recipe.model_validate(recipe), RunFolder(Path(folder))
    endpoint = msgspec.convert(serving, Serving)
    trained = Plan.read(RunFolder(Path(parent)).plan) if parent else None
    if parent and trained:
        files.require_unchanged(trained.model)
        model = inspected_again(trained.model)
        tokenizer = files.load_tokenizer(RunFolder(Path(parent)).tokenizer, model.trusted)
        adopt_template(tokenizer, settings.data)
    else:
        start = starting_files.locate(settings.model)
        if adapter:
            start = start._replace(adapter=Path(adapter))
        tokenizer = files.load_tokenizer(start.tokenizer, settings.model.trust_remote_code)
        adopt_template(tokenizer, settings.data)
        model = read_model_info(start.folder, start.revision, tokenizer, settings.model.trust_remote_code)
    resolve_quantization(settings, model, endpoint.checkpoints[-1] if endpoint.checkpoints else None)
    now = datetime.now().isoformat(timespec="seconds")
    # Only a run with tools has stored the format that it was trained in.
    tool_format = trained.tool_format if trained and trained.recipe.plays_episodes else ""
    renderer = Renderer(tokenizer, settings, model.stop_tokens, now, tool_format)
    notes = renderer.notes()
    model = msgspec.structs.replace(model, stop_tokens=renderer.prepare_episodes(calls_tools=True))
    if context_tokens and model.positions and context_tokens > model.positions:
        raise BadInput("--context-tokens", f"the model has {model.positions} positions", "Lower it.")
    environment = msgspec.convert(cluster, RunEnvironment)
    nodes = node_sizes(settings, environment, here=environment.single_machine)
    context = context_tokens or _context_tokens(settings, model, nodes.least.device, notes)
    settings.rollout.max_response_tokens = context

    check_device(settings, model)
    check_replicas(settings, model, {})
    servers = check_servers(settings, {"policy": model})
    memory = plan_memory(settings, model, {}, context, nodes)
    if not trained:
        model = files.fetch_weights(start.name, model) if model.revision else model
        check_tensors(model)
    if not trained and start.adapter:
        from rlctl.engine.models.peft_adapter import import_adapter  # it brings in torch

        base_key = "model.path" if adapter else "model.base"
        checkpoint = import_adapter(start.adapter, model, target.served_checkpoint(0), base_key)
        endpoint = msgspec.structs.replace(endpoint, checkpoints=[checkpoint])
    tokenizer.save_pretrained(target.tokenizer)
    plan = Plan(
        name=settings.name,
        serving=endpoint,
        model=model,
        source=None,
        rendered_at=now,
        tool_format=renderer.tool_template.format.name,
        real_tokens=trained.real_tokens if trained else 0,
        rows=0,
        eval_rows=0,
        dropped=[],
        prompt_key="",
        answer_key=None,
        prompt="",
        longest_prompt_tokens=0,  # `rollout.max_response_tokens` stands for the whole context
        data_sha256={},
        steps=0,
        updates_per_step=0,
        trial_reward=None,
        disk_bytes=0,
        completions_per_step=settings.rollout.max_batch_size,
        max_tokens_per_step=settings.rollout.max_batch_size * context,
        demand=msgspec.convert(demand, Demand),
        layout=memory.layout,
        memory_bytes=memory.trainer_bytes,
        other_memory_bytes=memory.other_bytes,
        draft_model=check_speculation(settings, model, notes, weights=True),
        notes=notes,
        versions={"rlctl": rlctl.__version__, **{name: version(name) for name in _LIBRARIES}, **servers},
        recipe_table=settings.model_dump(mode="json"),
    )
    write_atomically(target.plan, msgspec.json.format(msgspec.json.encode(plan)))
    return plan


def _context_tokens(recipe: Recipe, model: ModelInfo, device: int, notes: list[str]) -> int:
    """Return the model's own context length, halved until one such sequence can be prefilled and cached.

    `device` is the bytes of a device's memory, or 0 if they are not known.
    """
    shape, accelerator, rollout = model.shape, recipe.resources.accelerator, recipe.rollout
    if accelerator == "cpu":
        device //= recipe.workers_per_node
    if rollout.is_server:
        device = int(device * rollout.resolved_memory_share * rollout.tensor_parallel)
    spare = _SPARE_FRACTION[accelerator] * (device - memory_estimate.policy_bytes(shape, recipe))

    def fits(tokens: int) -> bool:
        if not device:
            return tokens <= _UNKNOWN_CONTEXT_TOKENS
        prefill = tokens * memory_estimate.working_bytes(shape, recipe)
        return prefill + memory_estimate.stage_cache_bytes(shape, recipe, rollout, tokens) <= spare

    tokens = own = model.positions or _UNKNOWN_CONTEXT_TOKENS
    while tokens > _MIN_CONTEXT_TOKENS and not fits(tokens):
        tokens //= 2
    if tokens < own:
        notes.append(f"to fit in memory, the context is {tokens:,} tokens of {own:,}: see --context-tokens")
    return tokens
