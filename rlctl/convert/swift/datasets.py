"""Converts ms-swift's dataset names, `[hf::]NAME[:SUBSET/...][#ROWS]`, to sources and the run's length."""

import math
import os
import re
from dataclasses import dataclass
from pathlib import Path

from rlctl.convert import common
from rlctl.convert.builder import RecipeBuilder
from rlctl.convert.swift import hubs
from rlctl.convert.swift.launch import Launch
from rlctl.convert.training_arguments.arguments import Arguments
from rlctl.convert.training_arguments.eval_and_logging import evaluates

_SYNTAX = re.compile(
    r"(?is)(?:(?P<hub>hf|ms)::)?(?P<name>.+?)(?::(?P<subsets>[^:#]+))?(?:#(?P<rows>\d{1,12}))?"
)
_FILE = re.compile(r".*\.(jsonl?|csv|parquet|txt)")
_SAVE_THE_ROWS = "Save the rows that you want as JSONL, and give that file"
_RATIO = "--split_dataset_ratio"
_ROWS_HELD_OUT = 100
"""For a ratio of a dataset whose size is unknown."""
_MAX_COUNTED_BYTES = 2**30


@dataclass(frozen=True)
class _Dataset:
    sources: list[str]
    rows: int | None
    """The number of rows that ms-swift draws at random."""


def convert(flags: Arguments, recipe: RecipeBuilder, launch: Launch) -> None:
    if not flags.texts("--dataset"):
        flags.refuse("--dataset", "it is required")
    datasets = _read(flags, "--dataset")
    _set_sources(flags, recipe, "data.train", "--dataset", datasets)
    _weights(flags, recipe, datasets)
    held_out = _read(flags, "--val_dataset")
    if not evaluates(flags):
        flags.skip(common.NO_EVALUATION, "--val_dataset", _RATIO)
    elif held_out:
        _set_sources(flags, recipe, "data.eval", "--val_dataset", held_out)
        if any(dataset.rows for dataset in held_out):
            recipe.set("eval.max_prompts", _total_rows(flags, "--val_dataset", held_out), "--val_dataset")
        flags.skip("--val_dataset takes precedence", _RATIO)
    elif (ratio := flags.number(_RATIO, 0.0)) and not flags.boolean("--streaming", False):
        _split(flags, recipe, datasets, ratio)


def limit_run(flags: Arguments, recipe: RecipeBuilder, launch: Launch) -> None:
    """Turn `#ROWS` into a number of steps: one pass over random rows is the start of a shuffled epoch."""
    datasets = _read(flags, "--dataset")
    if not any(dataset.rows for dataset in datasets):
        return
    rows = _total_rows(flags, "--dataset", datasets) or 1
    if not flags.texts("--val_dataset"):
        rows -= recipe.get("eval.max_prompts") or 0
    if launch.generates:
        steps = max(1, rows // recipe.get("rollout.prompts_per_step"))  # the last partial batch is dropped
    else:
        steps = math.ceil(rows / recipe.get("train.batch_size"))
    takes_first_rows = flags.boolean("--streaming", False) or not flags.boolean("--dataset_shuffle", True)
    if takes_first_rows and recipe.get("data.shuffle") is not False:
        flags.refuse(
            "--dataset", f"#N takes the first rows here, and rlctl would shuffle all. {_SAVE_THE_ROWS}"
        )
    epochs = recipe.get("train.epochs") or (recipe.get("train.steps") or 0) / max(1, steps)
    if epochs > 1:
        cause = "rlctl cannot repeat the rows that #N draws"
        flags.refuse("--dataset", f"{cause}. {_SAVE_THE_ROWS}, or give --num_train_epochs 1")
    elif recipe.get("train.epochs"):
        sources = recipe.remove("train.epochs")
        recipe.set("train.steps", math.ceil(epochs * steps), "--dataset", *sources, why=f"{rows} rows")


def _read(flags: Arguments, flag: str) -> list[_Dataset]:
    return [_parse(flags, flag, text) for text in flags.texts(flag)]


def _parse(flags: Arguments, flag: str, text: str) -> _Dataset:
    parts = _SYNTAX.fullmatch(text)
    if not parts or os.path.exists(text):  # noqa: PTH110 (it never raises)
        return _Dataset([text], None)
    name, rows = parts["name"].strip(), int(parts["rows"]) if parts["rows"] else None
    subsets = parts["subsets"].split("/") if parts["subsets"] else []
    if rows == 0 or (rows and len(subsets) > 1):
        flags.refuse(flag, "#N must be 1 or more, and follow one subset. List each subset with its own #N")
    if _FILE.fullmatch(name) or not hubs.is_hub_name(name):
        if subsets or not (_FILE.fullmatch(name) or "/" in name or os.path.exists(name)):  # noqa: PTH110
            flags.refuse(flag, f"{text} is not a file, a folder or a hub's OWNER/NAME. {_SAVE_THE_ROWS}")
        return _Dataset([name], rows)
    on_modelscope = parts["hub"].lower() == "ms" if parts["hub"] else not hubs.uses_hugging_face(flags)
    if name.endswith("/self-cognition"):
        flags.refuse(flag, f"only ms-swift fills the names into {name}. {_SAVE_THE_ROWS}")
    elif name in hubs.DATASETS:
        name = hubs.DATASETS[name]
    elif on_modelscope and hubs.is_only_on_modelscope(name):
        flags.refuse(flag, f"{name} is ModelScope's name. Give hf::OWNER/NAME, or the rows as a file")
    subsets = subsets or (["main"] if name == "openai/gsm8k" else [])
    if "all" in subsets and name != "open-r1/DAPO-Math-17k-Processed":
        flags.refuse(flag, "only ms-swift knows which subsets `all` stands for. List them")
    names = [f"{name}/{subset.strip()}" for subset in subsets] or [name]
    return _Dataset([f"hf:{name}:train" for name in names], rows)


def _set_sources(
    flags: Arguments, recipe: RecipeBuilder, key: str, flag: str, datasets: list[_Dataset]
) -> None:
    sources = [source for dataset in datasets for source in dataset.sources]
    recipe.set(key, sources[0] if len(sources) == 1 else sources, flag)
    if key == "data.train" and any(source.startswith("hf:") for source in sources):
        recipe.differs(
            "datasets come from the Hugging Face Hub, without ms-swift's preprocessing. "
            "`rlctl check` shows the first row."
        )


def _total_rows(flags: Arguments, flag: str, datasets: list[_Dataset]) -> int | None:
    if not all(dataset.rows for dataset in datasets):
        flags.refuse(flag, "rlctl takes #N for all of the datasets, or for none")
        return None
    return sum(dataset.rows or 0 for dataset in datasets)


def _weights(flags: Arguments, recipe: RecipeBuilder, datasets: list[_Dataset]) -> None:
    if shares := flags.numbers("--interleave_prob"):
        recipe.set("data.weights", shares, "--interleave_prob")
        if flags.integer("--max_steps", -1) <= 0 or any(dataset.rows for dataset in datasets):
            flags.refuse(
                "--interleave_prob", "an epoch has another length in rlctl. Give --max_steps, and no #N"
            )
    elif len(datasets) > 1 and all(dataset.rows for dataset in datasets):
        recipe.set("data.weights", [dataset.rows for dataset in datasets], "--dataset")


def _split(flags: Arguments, recipe: RecipeBuilder, datasets: list[_Dataset], ratio: float) -> None:
    """Evaluate on a part of the training data, which rlctl then holds out."""
    if not 0 < ratio < 1:
        flags.refuse(_RATIO, "it takes a share between 0 and 1")
        return
    _set_sources(flags, recipe, "data.eval", _RATIO, datasets)
    sizes = [dataset.rows or _count_lines(dataset.sources[0]) for dataset in datasets]
    if all(sizes):
        recipe.set("eval.max_prompts", sum(max(1, int(size * ratio)) for size in sizes), _RATIO)
    else:
        recipe.set("eval.max_prompts", _ROWS_HELD_OUT, _RATIO, why="the number of rows is not known here")
        recipe.differs(f"{_ROWS_HELD_OUT} rows are held out, in place of {ratio:.2%}. See eval.max_prompts.")


def _count_lines(source: str) -> int:
    """Count the rows of a JSONL file, or return 0."""
    file = Path(source)
    try:
        if file.suffix != ".jsonl" or not file.is_file() or file.stat().st_size > _MAX_COUNTED_BYTES:
            return 0
        with file.open("rb") as lines:
            return sum(1 for line in lines if line.strip())
    except (OSError, ValueError):
        return 0
