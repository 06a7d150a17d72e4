"""Exports a checkpoint as a folder that transformers or peft loads, with a model card."""

import json
import shutil
from pathlib import Path

import torch
from transformers import GenerationConfig

from rlctl.config.layout_keys import with_layout
from rlctl.config.schema.metrics import EVAL_ACCURACY, matches
from rlctl.engine.models import model_folder, quantization
from rlctl.engine.models.chat_template import trained_tokenizer
from rlctl.engine.models.files import read_json, require_unchanged
from rlctl.engine.models.lora import Adapter
from rlctl.engine.models.meta_model import decoder_prefixes, meta_model
from rlctl.engine.models.weight_source import Overlay, WeightSource, starting_overlays
from rlctl.errors import BadInput, RlctlError
from rlctl.run import edits
from rlctl.run.checkpoints import WEIGHTS, CheckpointFolder, verify
from rlctl.run.events import Edit
from rlctl.run.folder import RunFolder
from rlctl.run.plan import Plan, shareable
from rlctl.text.display import number
from rlctl.text.urls import url_scheme

_CARD_METRICS = ("reward/mean", *EVAL_ACCURACY, "eval/loss", "eval/divergence")


def run(
    folder: str,
    step: int,
    target: str,
    dtype: str | None,
    results: dict[str, dict[str, float]],
    adapter: bool = False,
) -> None:
    """Export a step into `target`, a temporary folder whose files the client then moves to the user's folder.

    `results` has the metrics for the model card, by the heading of their column.
    """
    source, destination = RunFolder(Path(folder)), Path(target)
    plan = Plan.read(source.plan)
    plan.require_not_serving(source.root.name)
    overlays = _overlays(source, plan, step, adapter)
    require_unchanged(plan.model)
    live_edits = edits.AppliedEdits.read(source.applied_edits).until(step)
    destination.mkdir(exist_ok=True)
    if adapter:
        _write_adapter(plan, overlays[-1], getattr(torch, dtype or "float32"), destination)
    else:
        _write_model(plan, overlays, getattr(torch, dtype or plan.recipe.model.dtype), destination)
        _generation_config(plan, live_edits).save_pretrained(destination)
    tokenizer = trained_tokenizer(source.tokenizer, plan, plan.model.trusted)
    tokenizer.save_pretrained(destination)
    model_folder.copy_processor(Path(plan.model.folder), destination)
    card = destination / "README.md"
    card.write_text(
        _card(plan, step, results, live_edits, adapter, bool(tokenizer.chat_template)), encoding="utf-8"
    )
    for path in destination.glob("*.safetensors"):  # the library writes them for their owner alone
        shutil.copymode(card, path)


def _overlays(source: RunFolder, plan: Plan, step: int, adapter: bool) -> list[Overlay]:
    """Verify and return the checkpoints that make up the export. The starting model, step 0, needs none."""
    lora = plan.recipe.lora
    checkpoint = Overlay.of(CheckpointFolder(source.checkpoints).path(step), plan.checkpoint_kind)
    if adapter and not lora.rank:
        raise BadInput("--adapter", "the run trains all weights, and has no adapter", "Leave it out.")
    if adapter and step == 0 and not checkpoint.folder.exists():
        cause = "step 0 is the untrained starting model, and the run saved no adapter for it"
        raise BadInput("--adapter", cause, "Leave it out, or name another step.")
    if adapter and plan.adapter and plan.checkpoints_need_start:
        cause = "the run's adapter is for a model with another adapter merged, and no folder has that model"
        raise BadInput("--adapter", cause, "Leave it out.")
    start = starting_overlays(plan, source.start)
    if adapter:
        overlays = [checkpoint]
    elif step == 0:
        overlays = start
    else:
        overlays = [*start, checkpoint] if plan.checkpoints_need_start else [checkpoint]
    for overlay in overlays:
        if not verify(overlay.folder, WEIGHTS):
            raise RlctlError(
                str(overlay.folder), "this checkpoint is damaged or gone", "Export another step."
            )
    return overlays


def _write_model(plan: Plan, overlays: list[Overlay], dtype: torch.dtype, folder: Path) -> None:
    original = Path(plan.model.folder)
    model_folder.write_weights(WeightSource(plan.model, overlays), original, dtype, folder)
    model_folder.write_config(original, dtype, folder)
    if plan.model.trusted:
        for path in original.glob("*.py"):
            shutil.copyfile(path, folder / path.name)


def _generation_config(plan: Plan, live_edits: list[Edit]) -> GenerationConfig:
    """Return the run's sampling settings. Those of the starting model were not used."""
    original = Path(plan.model.folder)
    config = read_json(original / "config.json")
    settings = config.get("text_config", {}) | config | read_json(original / "generation_config.json")
    rollout = plan.recipe.rollout
    return GenerationConfig(
        do_sample=True,
        temperature=edits.recipe_table_with(plan, live_edits)["rollout"]["temperature"],
        top_k=max(0, rollout.top_k),
        top_p=rollout.top_p if rollout.top_p < 1 else None,
        min_p=rollout.min_p or None,
        eos_token_id=plan.model.stop_tokens or None,
        bos_token_id=settings.get("bos_token_id"),
        pad_token_id=settings.get("pad_token_id"),
    )


def _write_adapter(plan: Plan, checkpoint: Overlay, dtype: torch.dtype, folder: Path) -> None:
    original = Path(plan.model.folder)
    model = meta_model(original, plan.model.trusted)
    prefixes = decoder_prefixes(model, original)
    adapter = Adapter(model, checkpoint.lora, is_native=checkpoint.is_native)
    factors = {name: factor.to(dtype) for name, factor in adapter.read(checkpoint.folder).items()}
    adapter.save(factors, folder, *_base_model(plan), prefixes)


def _base_model(plan: Plan) -> tuple[str, str | None]:
    """Return the name and the hub revision of the model that the run's checkpoints apply to."""
    if plan.start_kind and not plan.continues_adapter:
        return plan.recipe.model.path, None
    name = plan.base_model or plan.recipe.model.path
    return name, None if url_scheme(name) else plan.model.revision


def _summary(plan: Plan, step: int) -> str:
    revision = plan.model.revision or plan.model.fingerprint
    base = f"`{plan.recipe.model.path}` (revision `{revision}`)"
    if plan.source:
        base = f"The weights of run `{plan.source.run}`, which descend from revision `{revision}`"
    elif plan.adapter:
        base = f"The adapter `{plan.recipe.model.path}` for `{plan.base_model}` (revision `{revision}`)"
    if step == 0:
        return f"{base}. This is step 0, the untrained starting model: no step of this run is in its weights."
    prompts = "tasks made from seeds" if plan.recipe.has_seeded_tasks else f"{plan.rows} prompts"
    return f"{base}, trained with rlctl for {step} steps on {prompts}."


def _prompting(plan: Plan, has_template: bool) -> str:
    if has_template:
        return (
            "The chat template is the run's, with the run's system prompt and template arguments as defaults."
        )
    text = "It has no chat template. The run's prompts were plain text: the messages, joined by line breaks."
    if plan.recipe.data.system is not None:
        text += " A prompt with no system message began with `data.system` of the recipe below."
    return text


def _dequantisation(adapter: bool) -> str:
    text = "The starting model is in MXFP4, and the run dequantised its experts."
    if adapter:
        return f"{text} Load that model with `quantization_config=Mxfp4Config(dequantize=True)`."
    return f"{text} These weights are not quantised."


def _qlora(plan: Plan, adapter: bool) -> str:
    model = plan.recipe.model
    text = f"The adapter was trained over weights that bitsandbytes had quantised to {model.quantization}."
    if not adapter:
        return f"{text} It is merged into their dequantised values, and these weights are not quantised."
    if quantization.stored_scheme(Path(plan.model.folder)):
        return text
    settings = "load_in_8bit=True"
    if model.quantization == "nf4":
        settings = f'load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype="{model.dtype}"'
    arguments = f'dtype="{model.dtype}", quantization_config=BitsAndBytesConfig({settings})'
    return f"{text} For the same weights, load the base model with `{arguments}`."


def _results_table(results: dict[str, dict[str, float]]) -> str:
    lines = [f"| Metric | {' | '.join(results)} |", "|---" * (1 + len(results)) + "|"]
    for name in sorted({name for column in results.values() for name in column}):
        if matches(name, *_CARD_METRICS):
            cells = [number(column.get(name)) for column in results.values()]
            lines.append(f"| {name} | {' | '.join(cells)} |")
    return "\n".join(lines)


def _card(
    plan: Plan,
    step: int,
    results: dict[str, dict[str, float]],
    live_edits: list[Edit],
    adapter: bool,
    has_template: bool,
) -> str:
    header = ["---", f"library_name: {'peft' if adapter else 'transformers'}"]
    base, revision = _base_model(plan)
    if revision:
        header.append(f"base_model: {json.dumps(base)}")
    header += [f"tags: [rlctl, {plan.recipe.algorithm.type}]", "---", f"# {plan.name}"]
    blocks = ["\n".join(header), _summary(plan, step), _prompting(plan, has_template)]
    if quantization.is_mxfp4(Path(plan.model.folder)):
        blocks.append(_dequantisation(adapter))
    if plan.quantization and (step or adapter):
        blocks.append(_qlora(plan, adapter))
    blocks += ["## Results", _results_table(results)]

    recipe = with_layout(plan.recipe_table, edits.past_layout(plan, []))
    sections: dict[str, object] = {"Data (SHA-256)": plan.data_sha256, "Recipe": shareable(recipe)}
    if live_edits:
        sections["Live edits"] = [{"step": edit.step} | edit.values for edit in live_edits]
    sections["Versions"] = plan.versions
    for title, value in sections.items():
        blocks += [f"## {title}", f"```json\n{json.dumps(value, indent=2, ensure_ascii=False)}\n```"]
    return "\n\n".join(blocks) + "\n"
