"""Laying out what a run reads: its prompts, its seed tasks and its tokenizer."""

import shutil
from datetime import datetime
from pathlib import Path
from typing import Any

import msgspec

from rlctl.config.algorithms.selfplay import SelfPlaySettings
from rlctl.config.algorithms.sft import SftSettings
from rlctl.config.recipe import Recipe
from rlctl.config.schema.data import Data
from rlctl.engine.algorithms.selfplay import seeds
from rlctl.engine.chat.renderer import Renderer, adopt_template
from rlctl.engine.common.trajectory import Messages
from rlctl.engine.data import prompts
from rlctl.engine.data.columns import Keys, with_system
from rlctl.engine.data.prepare import Split
from rlctl.engine.data.readers import reader
from rlctl.engine.data.readers.rows import DataSource
from rlctl.engine.data.selfplay.prompts import to_propose, to_solve
from rlctl.engine.data.sources import resolve
from rlctl.engine.models import files
from rlctl.engine.models.chat_template import trained_tokenizer
from rlctl.engine.models.model_info import read_model_info
from rlctl.errors import BadInput, describe
from rlctl.run import tasks
from rlctl.run.checkpoints import link_or_copy
from rlctl.run.folder import RunFolder
from rlctl.run.plan import Dropped, Inputs, Plan, Source, Span

_SPLITS = ("train", "eval", "priming")


def open_splits(recipe: Recipe) -> dict[str, Split]:
    """With their columns found. Priming's rows are read as those of `sft`, whatever the others are called."""
    shared = recipe.data.model_dump(include={"system", "chat_template", "template_kwargs"})
    as_sft = {"algorithm": SftSettings(type="sft"), "data": Data(**shared), "reward": [], "teacher": []}
    splits = {name: Split(name, getattr(recipe.data, name), recipe) for name in _SPLITS[:2]}
    splits["priming"] = Split("train", recipe.priming.data, recipe.model_copy(update=as_sft), "priming.data")
    for name, split in splits.items():
        split.check_first_rows(splits["train"].keys if name == "eval" else ())
        split.held_out = splits["eval"].held_out
    splits["eval"].trained_files = {source.name for source in splits["train"].sources}
    return splits


def share(origin: RunFolder, folder: RunFolder) -> Plan:
    for path in (origin.seed_tasks, *map(origin.prompts, _SPLITS)):
        if path.exists():
            link_or_copy(path, folder.root / path.name)
    shutil.copytree(origin.tokenizer, folder.tokenizer, copy_function=link_or_copy)
    return Plan.read(origin.plan)


def prepare(
    recipe: Recipe,
    folder: RunFolder,
    splits: dict[str, Split],
    schemas: list[dict[str, Any]],
    source: Source | None,
    notes: list[str],
) -> Inputs:
    """Render the prompts and survey the model. Another run's is known before it has any weights to give."""
    trusted = recipe.model.trust_remote_code
    if source:
        parent = RunFolder(Path(source.dir))
        if Plan.read(parent.plan).model.trusted and not trusted:
            cause = f"run {source.run} runs the code that came with its model, and so would this one"
            raise BadInput("model.trust_remote_code", cause, "Set it to true here too.")
        tokenizer = trained_tokenizer(parent.tokenizer, Plan.read(parent.plan), trusted)
    else:
        model_folder, revision = files.locate(recipe.model)
        tokenizer = files.load_tokenizer(model_folder, trusted)
    adopt_template(tokenizer, recipe.data)
    model = (
        Plan.read(parent.plan).model
        if source
        else read_model_info(model_folder, revision, tokenizer, trusted)
    )
    now, parts = datetime.now().isoformat(timespec="seconds"), splits.values()
    render = Renderer(tokenizer, recipe, model.stop_tokens, now)
    if recipe.tool:
        model = msgspec.structs.replace(model, stop_tokens=render.prepare_episodes())
    for name in ("eval", "train", "priming"):  # the others leave out the evaluation rows
        split, weights = splits[name], recipe.data.weights if name == "train" else []
        with prompts.writing(folder.prompts(name), weights) as append:
            append(split.prompts(render, schemas, recipe.eval.max_prompts if name == "eval" else None))
    notes += _describe_mixture(recipe.data, splits["train"].kept_by_entry)
    tokenizer.save_pretrained(folder.tokenizer)
    if (largest_id := max(split.largest_id for split in parts)) >= model.shape.vocabulary:
        raise BadInput(
            "model.path",
            f"the tokenizer gives id {largest_id}, and the model has only {model.shape.vocabulary} tokens",
            "Save the model's own tokenizer beside it.",
        )
    dropped = [one for split in parts for one in split.drops.account]
    read = [one for split in parts for one in split.sources]
    sequences: list[list[Span]] = []
    if isinstance(recipe.algorithm, SelfPlaySettings):
        seeded = resolve.expand(seeds.KEY, [*filter(None, [recipe.algorithm.seed_tasks])])
        keys, (tokens, rows, invalid) = Keys("", None, []), _seed(recipe, folder, render, seeded)
        dropped += invalid
        read += seeded
    else:
        main = splits["train" if recipe.algorithm.trains else "eval"]
        keys, first, rows = main.keys[0], prompts.Prompts(folder.prompts(main.name))[0], splits["train"].kept
        tokens = first.tokens
        sequences = [
            [Span(render.decode(part.tokens, special=True), part.role == "model") for part in episode]
            for episode in first.episodes
        ]
    notes += [*render.notes(), *(note for split in parts for note in split.notes)]
    notes += [note for one in read for note in one.notes]
    longest = max(one.longest for one in parts)
    open_ended = (
        recipe.algorithm.makes_own_prompts or recipe.has_environment
    )  # its prompts are made as it runs
    return Inputs(
        rows=rows,
        eval_rows=splits["eval"].kept,
        dropped=dropped,
        prompt_key=keys.prompt,
        answer_key=keys.answer,
        completion_keys=keys.replies,
        prompt=tokenizer.decode(tokens),
        completions=[span.text for sequence in sequences for span in sequence if span.trained],
        sequences=sequences,
        longest_example_tokens=max(split.longest_example for split in parts),
        longest_prompt_tokens=max(longest, recipe.data.max_prompt_tokens * open_ended),
        model=model,
        source=source,
        data_sha256={one.name: reader.sha256(one) for one in read},
        rendered_at=now,
        tools=[schema["function"]["name"] for schema in schemas],
        tool_format=render.tool_template.format.name,
    )


def _describe_mixture(data: Data, kept: list[int]) -> list[str]:
    notes = []
    for entry, weight, rows in zip(data.train, data.weights, kept, strict=False):
        if not rows:
            cause = f"every row of {entry} was dropped, so it cannot have its share"
            raise BadInput("data.weights", cause, "Check it alone to see why, or leave it out.")
        share = weight / sum(data.weights)
        times = f"each of its {rows:,} rows {share * sum(kept) / rows:.3g} times an epoch"
        notes.append(f"data.weights: {entry} gives {share:.1%} of the rows drawn, {times}")
    return notes


def _seed(
    recipe: Recipe, folder: RunFolder, render: Renderer, seeded: list[DataSource]
) -> tuple[list[int], int, list[Dropped]]:
    """Returns a proposer's prompt, the number of tasks, and the rows that gave none."""

    def tokens(messages: Messages) -> list[int]:
        try:
            return render(with_system(messages, recipe.data.system), None)
        except Exception as error:  # a template can raise anything
            raise BadInput("data.chat_template", describe(error)[:200], "Give another.") from None

    most = recipe.data.max_prompt_tokens
    found, dropped = seeds.gather(recipe, seeded, lambda task: len(tokens(to_solve(task))) <= most)
    if len(first := tokens(to_propose("deduction", [seeds.identity("deduction")]))) > most:
        raise BadInput("data.max_prompt_tokens", f"a proposer's first prompt has {len(first)}", "Raise it.")
    folder.seed_tasks.write_bytes(tasks.pack(found))
    return first, len(found), dropped
