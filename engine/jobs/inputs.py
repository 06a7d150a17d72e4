"""Writes what a run reads into its folder: prompts, seed tasks and the tokenizer."""

import json
import shutil
from datetime import datetime
from pathlib import Path
from typing import Any

import msgspec

from rlctl.config.algorithms.selfplay import SelfPlaySettings
from rlctl.config.algorithms.sft import SftSettings
from rlctl.config.recipe import Recipe
from rlctl.config.schema.agent import Agent
from rlctl.config.schema.data import Data
from rlctl.engine.algorithms.selfplay import seeds
from rlctl.engine.chat.renderer import Renderer, adopt_template
from rlctl.engine.common.trajectory import Messages
from rlctl.engine.data import prompts
from rlctl.engine.data.columns import Keys, with_system
from rlctl.engine.data.prepare import Split
from rlctl.engine.data.readers import reader
from rlctl.engine.data.readers.rows import DataSource
from rlctl.engine.data.seeded import SeededSplit
from rlctl.engine.data.selfplay.prompts import proposer_prompt, solver_prompt
from rlctl.engine.data.sources import resolve
from rlctl.engine.models import files, starting_files
from rlctl.engine.models.chat_template import trained_tokenizer
from rlctl.engine.models.model_info import inspected_again, read_model_info
from rlctl.errors import BadInput, describe
from rlctl.run import tasks
from rlctl.run.checkpoints import link_checkpoint, link_or_copy
from rlctl.run.folder import RunFolder
from rlctl.run.plan import DroppedRows, Inputs, Plan, SourceRun, Span

_SPLITS = ("train", "eval", "priming")
_ROW_CHARS_SHOWN = 2000


def open_splits(recipe: Recipe) -> dict[str, Split]:
    """Open the data, and detect its columns. SFT warm-up rows are read as for `sft`, with no column keys."""
    shared = recipe.data.model_dump(include={"system", "chat_template", "template_kwargs"})
    as_sft = {"algorithm": SftSettings(type="sft"), "data": Data(**shared), "reward": [], "teacher": []}
    as_sft["agent"] = Agent()
    entries = {"train": recipe.data.train, "eval": recipe.data.eval_entries}
    splits = {name: Split(name, entries[name], recipe) for name in entries}
    if recipe.has_seeded_tasks and recipe.algorithm.trains:
        splits["train"] = SeededSplit("train", recipe)
    if recipe.has_seeded_tasks and recipe.evaluates and not recipe.data.eval:
        splits["eval"] = SeededSplit("eval", recipe)
    splits["priming"] = Split("train", recipe.priming.data, recipe.model_copy(update=as_sft), "priming.data")
    for name, split in splits.items():
        split.check_first_rows(splits["train"].keys if name == "eval" else ())
        split.held_out = splits["eval"].held_out
    splits["eval"].trained_files = {source.name for source in splits["train"].sources}
    return splits


def share_inputs(origin: RunFolder, folder: RunFolder) -> Plan:
    """Link another run's inputs into a fork's folder, and return that run's plan."""
    for path in (origin.seed_tasks, *map(origin.prompts, _SPLITS)):
        if path.exists():
            link_or_copy(path, folder.root / path.name)
    shutil.copytree(origin.tokenizer, folder.tokenizer, copy_function=link_or_copy)
    plan = Plan.read(origin.plan)
    if plan.adapter:
        link_checkpoint(origin.start, folder.start)
    return plan


def prepare(
    recipe: Recipe,
    folder: RunFolder,
    splits: dict[str, Split],
    schemas: list[dict[str, Any]],
    source: SourceRun | None,
    notes: list[str],
) -> Inputs:
    """Render the prompts, and read the model info. A `source` run has its info before it has weights."""
    trusted = recipe.model.trust_remote_code
    if source:
        parent = RunFolder(Path(source.dir))
        parent_plan = Plan.read(parent.plan)
        if parent_plan.model.trusted and not trusted:
            cause = f"run {source.run} runs the code that came with its model, and so would this one"
            raise BadInput("model.trust_remote_code", cause, "Set it to true here too.")
        tokenizer = trained_tokenizer(parent.tokenizer, parent_plan, trusted)
    else:
        start = starting_files.locate(recipe.model)
        tokenizer = files.load_tokenizer(start.tokenizer, trusted)
    adopt_template(tokenizer, recipe.data)
    adapter, base_model = None, ""
    if source:
        model = inspected_again(parent_plan.model)
        base_model = parent_plan.base_model or parent_plan.recipe.model.path
    else:
        model = read_model_info(start.folder, start.revision, tokenizer, trusted)
        if start.adapter:
            from rlctl.engine.models.peft_adapter import import_adapter  # it brings in torch

            adapter, base_model = import_adapter(start.adapter, model, folder.start, "model.base"), start.name
            if files.read_json(start.adapter / starting_files.ADAPTER_CONFIG).get("lora_dropout"):
                notes.append("model.path: the adapter's lora_dropout has no effect, since dropout is off")
    now = datetime.now().isoformat(timespec="seconds")
    render = Renderer(tokenizer, recipe, model.stop_tokens, now)
    if recipe.plays_episodes:
        model = msgspec.structs.replace(model, stop_tokens=render.prepare_episodes())
    for name in ("eval", "train", "priming"):  # eval comes first, so that the others can drop its rows
        split = splits[name]
        weights = recipe.data.weights if name == "train" else []
        with prompts.open_writer(folder.prompts(name), weights, is_seeded=split.is_seeded) as append:
            append(split.prompts(render, schemas, recipe.eval.max_prompts if name == "eval" else None))
    notes += _describe_weights(recipe.data, splits["train"].kept_by_entry)
    tokenizer.save_pretrained(folder.tokenizer)
    largest_id = max(split.largest_id for split in splits.values())
    if largest_id >= model.shape.vocabulary:
        raise BadInput(
            "model.path",
            f"the tokenizer gives id {largest_id}, and the model has only {model.shape.vocabulary} tokens",
            "Save the model's own tokenizer beside it.",
        )
    dropped = [entry for split in splits.values() for entry in split.drops.summary]
    data_files = [file for split in splits.values() for file in split.sources]
    sequences: list[list[Span]] = []
    first_row = ""
    if isinstance(recipe.algorithm, SelfPlaySettings):
        seed_tasks = recipe.algorithm.seed_tasks
        seed_files = resolve.expand(seeds.KEY, [seed_tasks] if seed_tasks else [])
        keys = Keys("", None, [])
        tokens, rows, invalid = _write_seed_tasks(recipe, folder, render, seed_files)
        dropped += invalid
        data_files += seed_files
    else:
        main = splits["train" if recipe.algorithm.trains else "eval"]
        keys = main.keys[0]
        rows = splits["train"].kept
        first = prompts.Prompts(folder.prompts(main.name))[0]
        tokens = first.tokens
        if recipe.has_agent and not main.is_seeded:
            first_row = _shortened(json.dumps(first.fields, ensure_ascii=False))
        sequences = [
            [Span(render.decode(part.tokens, special=True), part.role == "model") for part in episode]
            for episode in first.episodes
        ]
    notes += [*render.notes(), *(note for split in splits.values() for note in split.notes)]
    notes += [note for file in data_files for note in file.notes]
    longest_prompt = max(split.longest for split in splits.values())
    if recipe.algorithm.makes_own_prompts or recipe.makes_own_tasks:  # prompts are made during the run
        longest_prompt = max(longest_prompt, recipe.data.max_prompt_tokens)
    return Inputs(
        rows=rows,
        eval_rows=splits["eval"].kept,
        eval_sets=splits["eval"].kept_by_set,
        dropped=dropped,
        prompt_key=keys.prompt,
        answer_key=keys.answer,
        completion_keys=keys.completions,
        prompt=tokenizer.decode(tokens),
        first_row=first_row,
        completions=[span.text for sequence in sequences for span in sequence if span.trained],
        sequences=sequences,
        longest_example_tokens=max(split.longest_example for split in splits.values()),
        longest_prompt_tokens=longest_prompt,
        model=model,
        source=source,
        adapter=adapter,
        base_model=base_model,
        data_sha256={file.name: reader.sha256(file) for file in data_files},
        rendered_at=now,
        tools=[schema["function"]["name"] for schema in schemas],
        tool_format=render.tool_template.format.name,
        column_names=list(splits["train"].column_names | splits["eval"].column_names),
    )


def _shortened(text: str) -> str:
    return text if len(text) <= _ROW_CHARS_SHOWN else f"{text[:_ROW_CHARS_SHOWN]}…"


def _describe_weights(data: Data, rows_by_entry: list[int]) -> list[str]:
    notes = []
    for entry, weight, rows in zip(data.train, data.weights, rows_by_entry, strict=False):
        if not rows:
            cause = f"every row of {entry} was dropped, so it cannot have its share"
            raise BadInput("data.weights", cause, "Check it alone to see why, or leave it out.")
        share = weight / sum(data.weights)
        times = f"each of its {rows:,} rows {share * sum(rows_by_entry) / rows:.3g} times an epoch"
        notes.append(f"data.weights: {entry} gives {share:.1%} of the rows drawn, {times}")
    return notes


def _write_seed_tasks(
    recipe: Recipe, folder: RunFolder, render: Renderer, seed_files: list[DataSource]
) -> tuple[list[int], int, list[DroppedRows]]:
    """Write self-play's seed tasks. Returns a proposer's prompt, the task count and the invalid rows."""

    def tokens(messages: Messages) -> list[int]:
        try:
            return render(with_system(messages, recipe.data.system), None)
        except Exception as error:  # a template can raise anything
            raise BadInput("data.chat_template", describe(error)[:200], "Give another template.") from None

    limit = recipe.data.max_prompt_tokens
    seed_tasks, dropped = seeds.load_seed_tasks(
        recipe, seed_files, lambda task: len(tokens(solver_prompt(task))) <= limit
    )
    first = tokens(proposer_prompt("deduction", [seeds.identity("deduction")]))
    if len(first) > limit:
        raise BadInput(
            "data.max_prompt_tokens", f"a proposer's first prompt has {len(first)} tokens", "Raise it."
        )
    folder.seed_tasks.write_bytes(tasks.pack(seed_tasks))
    return first, len(seed_tasks), dropped
