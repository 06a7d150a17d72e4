"""Which of a data set's files belong to which split, by the conventions of the Hugging Face hub."""

import glob
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import PurePosixPath
from typing import Any

from rlctl.engine.data.readers.reader import kind_of

Splits = dict[str, list[str]]

_WORDS = {
    "train": {"train", "training"},
    "validation": {"validation", "valid", "val", "dev"},
    "test": {"test", "testing", "eval", "evaluation"},
}
_SHARD = re.compile(r"data/([^/]+?)-\d{5}-of-\d{5}[^/]*")
PARQUET_BRANCH = "refs/convert/parquet"
# CONFIG/SPLIT/0000.parquet. A split of over 10,000 files has the folders SPLIT-part0, SPLIT-part1 and so on.
_CONVERTED = re.compile(r"(?P<config>[^/]+)/(?P<split>[^/]+?)(?:-part\d+)?/\d{4}\.parquet")
_ABOUT_DATA = {"config.json", "dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"}


def is_hidden(name: str) -> bool:
    return any(part.startswith((".", "__", "~$")) for part in name.split("/"))


def is_data(name: str) -> bool:
    return bool(kind_of(name)) and not is_hidden(name) and PurePosixPath(name).name not in _ABOUT_DATA


def stem(name: str) -> str:
    """A data file's name without its format, which is the same for two copies of one table."""
    return name.removesuffix(".gz").rpartition(".")[0]


def by_words(files: Sequence[str]) -> Splits:
    """By a word such as `train` in the folders' names, or else in the files' own."""
    for part in (slice(-1), slice(-1, None)):
        words = {name: set(re.split(r"[-._ 0-9/]", "/".join(name.split("/")[part]))) for name in files}
        splits = {split: [name for name in files if words[name] & own] for split, own in _WORDS.items()}
        if any(splits.values()):
            return {split: names for split, names in splits.items() if names}
    return {}


def configs_of(card: dict[str, Any], files: Sequence[str], revision: str | None) -> list[dict[str, Any]]:
    """A data set's configs, in the form of a card's `configs`. The hub's Parquet branch has no card."""
    if card.get("configs") and revision != PARQUET_BRANCH:
        return list(card["configs"])
    data = sorted(filter(is_data, files))
    folders = [*dict.fromkeys(name.partition("/")[0] for name in data if "/" in name)]
    converted = [found for name in data if (found := _CONVERTED.fullmatch(name))]
    # A commit of that branch is known only by its layout, from which train/en/0000.parquet differs.
    if converted and len(converted) == len(data) and (revision == PARQUET_BRANCH or not _are_splits(folders)):
        configs: dict[str, Splits] = {}
        for found in converted:
            configs.setdefault(found["config"], {}).setdefault(found["split"], []).append(
                glob.escape(found[0])
            )
        return [{"config_name": name, "data_files": splits} for name, splits in configs.items()]
    if revision == PARQUET_BRANCH and folders:  # its older layout: CONFIG/NAME-SPLIT.parquet
        return [{"config_name": folder, "data_dir": folder} for folder in folders]
    return [{}]


def _are_splits(folders: Sequence[str]) -> bool:
    return any(folder in words for folder in folders for words in _WORDS.values())


def splits_of(config: dict[str, Any], files: Sequence[str]) -> Splits:
    """`config` is one of `configs_of`."""
    folder = PurePosixPath(config.get("data_dir") or "")
    inside = [PurePosixPath(name) for name in sorted(files) if is_data(name)]
    names = [str(path.relative_to(folder)) for path in inside if path.is_relative_to(folder)]
    splits = _declared(config["data_files"], names) if config.get("data_files") else _by_names(names)
    return {split: [str(folder / name) for name in own] for split, own in splits.items() if own}


def _by_names(names: list[str]) -> Splits:
    shards: Splits = {}
    for name in names:
        if shard := _SHARD.fullmatch(name):
            shards.setdefault(shard[1], []).append(name)
    return shards or by_words(names) or {"train": names}


def _declared(given: Any, names: list[str]) -> Splits:
    """A pattern, a list of them, or a list of splits with theirs."""
    if isinstance(given, list) and isinstance(given[0], dict):
        given = {one["split"]: one["path"] for one in given}
    splits: Splits = {}
    for split, patterns in (given if isinstance(given, dict) else {"train": given}).items():
        splits[str(split)] = [
            name
            for pattern in ([patterns] if isinstance(patterns, str) else patterns)
            for name in names
            if _matches(name.split("/"), PurePosixPath(pattern).parts)
        ]
    return splits


def _matches(parts: Sequence[str], pattern: Sequence[str]) -> bool:
    """Only `**` reaches across folders."""
    if not parts or not pattern:
        return not parts and not pattern
    if pattern[0] == "**":
        return len(pattern) == 1 or _matches(parts, pattern[1:]) or _matches(parts[1:], pattern)
    return fnmatchcase(parts[0], pattern[0]) and _matches(parts[1:], pattern[1:])
