"""Converts TRL's dataset, or its mixture of datasets, to `data.train` and `data.eval`."""

import glob
import os
import re
from pathlib import Path
from typing import Any

from rlctl.convert import common
from rlctl.convert.builder import RecipeBuilder
from rlctl.convert.training_arguments.arguments import Arguments
from rlctl.convert.training_arguments.eval_and_logging import evaluates
from rlctl.convert.trl.first_row import data_files

_NAME, _MIXTURE, _HELD_OUT = "--dataset_name", "--datasets", "--test_split_size"
_FILE_READERS = ("json", "csv", "parquet")
_MIXTURE_KEYS = {"path", "name", "data_dir", "data_files", "split", "columns", "fraction"}
# The words by which the `datasets` library finds a split's files.
_SPLIT_WORDS = {
    "train": "train|training",
    "validation": "validation|valid|dev|val",
    "test": "test|testing|eval|evaluation",
}


class _Unsupported(Exception):
    """A dataset has no equivalent source. The message says why."""


def convert(flags: Arguments, recipe: RecipeBuilder) -> None:
    flag = _MIXTURE if flags.value(_MIXTURE) else _NAME
    try:
        (_mixture if flag == _MIXTURE else _single)(flags, recipe)
    except _Unsupported as error:
        flags.refuse(flag, str(error))
    flags.skip("rlctl reads and checks every row before it trains", "--dataset_streaming", "--streaming")
    flags.skip(common.NO_EVALUATION, "--dataset_test_split")


def _single(flags: Arguments, recipe: RecipeBuilder) -> None:
    flags.require(_NAME, "it, or `datasets` in the YAML file, is required")
    flags.skip("there is no mixture of datasets", _MIXTURE, _HELD_OUT)
    if not (path := flags.text(_NAME, None)):
        return
    splits = {"train": ("--dataset_train_split", "train"), "eval": ("--dataset_test_split", "test")}
    for key, (flag, default) in splits.items():
        if key == "train" or evaluates(flags):
            sources = _sources(path, flags.text("--dataset_config", None), flags.text(flag, default))
            recipe.set(f"data.{key}", sources, _NAME, "--dataset_config", flag)


def _mixture(flags: Arguments, recipe: RecipeBuilder) -> None:
    flags.skip("`datasets` takes precedence", _NAME, "--dataset_config")
    flags.allow_only("--dataset_train_split", "train", "a mixture is trained on its split `train`")
    entries = flags.value(_MIXTURE)
    if not isinstance(entries, list) or not all(map(_is_dataset, entries)):
        raise _Unsupported(f"each item needs a path, and may have only {', '.join(sorted(_MIXTURE_KEYS))}")
    parts = [_sources_of_entry(entry) for entry in entries]
    sources = [source for part in parts for source in part]
    recipe.set("data.train", sources, _MIXTURE)
    fractions = [entry.get("fraction") for entry in entries]
    if any(fraction is not None for fraction in fractions):
        if len(sources) != len(entries) or None in fractions:
            raise _Unsupported("with a fraction, every item needs a fraction, and one file or one glob")
        recipe.set("data.weights", fractions, _MIXTURE)
        recipe.differs("rows are drawn in the fractions from whole datasets, whereas TRL cuts the datasets.")
    rows = flags.number(_HELD_OUT, 0.0)
    if rows >= 1:
        recipe.set("data.eval", sources, _HELD_OUT)
        recipe.set("eval.max_prompts", int(rows), _HELD_OUT, why="these rows are not trained on")
    elif rows:
        flags.refuse(_HELD_OUT, "rlctl holds out a number of rows, and not a share. Give that number")
    elif evaluates(flags):
        flags.refuse("--eval_strategy", "a mixture has no rows to evaluate on without test_split_size")


def _is_dataset(entry: Any) -> bool:
    if not isinstance(entry, dict) or not entry.get("path") or entry.keys() - _MIXTURE_KEYS:
        return False
    return all(isinstance(entry.get(key), str | None) for key in ("path", "name", "data_dir", "split"))


def _sources_of_entry(entry: dict[str, Any]) -> list[str]:
    path, split = entry["path"], entry.get("split") or "train"
    folder, files = entry.get("data_dir") or "", entry.get("data_files")
    if path not in _FILE_READERS and not _is_local(path):
        if folder or files:
            raise _Unsupported("of a dataset on the Hub, rlctl reads a config's split, and not chosen files")
        return _sources(path, entry.get("name"), split)
    root = Path("" if path in _FILE_READERS else path, folder)
    if not files:
        if root == Path() and path in _FILE_READERS:
            raise _Unsupported(f"{path} needs data_files or data_dir")
        return _local_split(str(root), split)
    chosen = (files if isinstance(files, dict) else {"train": files}).get(split)
    names: list[Any] = chosen if isinstance(chosen, list) else [chosen]
    if not all(isinstance(name, str) for name in names):
        raise _Unsupported(f"data_files has no files for the split {split!r}, and rlctl reads whole splits")
    return [name if "://" in name else str(root / name) for name in names]


def _is_local(path: str) -> bool:
    is_file_name = path.endswith((".json", ".jsonl", ".csv", ".parquet"))
    return is_file_name or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", path) or os.path.exists(path)  # noqa: PTH110


def _sources(path: str, config: str | None, split: str) -> list[str]:
    if not re.fullmatch(r"[\w.-]+", split):
        raise _Unsupported("rlctl reads whole splits, and neither slices nor sums of them")
    if not _is_local(path):
        if "/" not in path:
            raise _Unsupported("there is no such folder here, and a dataset on the Hub is named ORG/NAME")
        return [f"hf:{path}{f'/{config}' if config else ''}:{split}"]
    if config:
        raise _Unsupported("rlctl reads no configs in a local folder. Give the config's own folder")
    return _local_split(path, split)


def _local_split(path: str, split: str) -> list[str]:
    """Return a split's files in a folder. If no file is named for a split, every file is in `train`."""

    def files_of(name: str) -> list[str]:
        words = _SPLIT_WORDS.get(name, re.escape(name))
        pattern = re.compile(rf"(^|[-._ 0-9/])({words})[-._ 0-9/]")
        return [glob.escape(str(file)) for file in files if pattern.search(str(file.relative_to(folder)))]

    folder = Path(os.path.expanduser(path))  # noqa: PTH111 (it never raises)
    files = data_files(folder) if os.path.isdir(folder) else []  # noqa: PTH112
    if found := files_of(split):
        return found
    if split == "train" and not any(map(files_of, _SPLIT_WORDS)):
        return [path]
    raise _Unsupported(f"no file in {path} is named for the split {split!r}")
