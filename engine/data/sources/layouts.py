"""Assigns a dataset's files to configs and splits, by the conventions of the Hugging Face hub.

`datasets` knows these conventions too, but it merges the configs of the hub's Parquet branch, takes a partial
conversion for the whole split, and reports each load to a download counter.
"""

import glob
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import PurePosixPath
from typing import Any

from rlctl.engine.data.readers.reader import format_of

Splits = dict[str, list[str]]

PARQUET_BRANCH = "refs/convert/parquet"
_SPLIT_KEYWORDS = {
    "train": {"train", "training"},
    "validation": {"validation", "valid", "val", "dev"},
    "test": {"test", "testing", "eval", "evaluation"},
}
_SHARD = re.compile(r"data/([^/]+?)-\d{5}-of-\d{5}[^/]*")
# CONFIG/SPLIT/0000.parquet. A split of over 10,000 files has the folders SPLIT-part0, SPLIT-part1 and so on.
_CONVERTED = re.compile(r"(?P<config>[^/]+)/(?P<split>[^/]+?)(?:-part\d+)?/\d{4}\.parquet")
_METADATA = {"config.json", "dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"}


def is_hidden(name: str) -> bool:
    return any(part.startswith((".", "__", "~$")) for part in name.split("/"))


def is_data(name: str) -> bool:
    return bool(format_of(name)) and not is_hidden(name) and PurePosixPath(name).name not in _METADATA


def stem(name: str) -> str:
    """Return a data file's name without its format. Two copies of one table have the same stem."""
    return name.removesuffix(".gz").rpartition(".")[0]


def splits_by_keyword(files: Sequence[str]) -> Splits:
    """Group files by a keyword such as `train` in their folders' names, or else in their own names."""
    for part in (slice(-1), slice(-1, None)):
        words = {name: set(re.split(r"[-._ 0-9/]", "/".join(name.split("/")[part]))) for name in files}
        splits = {}
        for split, keywords in _SPLIT_KEYWORDS.items():
            if names := [name for name in files if words[name] & keywords]:
                splits[split] = names
        if splits:
            return splits
    return {}


def configs_of(card: dict[str, Any], files: Sequence[str], revision: str | None) -> list[dict[str, Any]]:
    """Return a dataset's configs, in the form of a card's `configs`. The hub's Parquet branch has no card."""
    is_parquet_branch = revision == PARQUET_BRANCH
    if card.get("configs") and not is_parquet_branch:
        return list(card["configs"])
    data = sorted(filter(is_data, files))
    folders = dict.fromkeys(name.partition("/")[0] for name in data if "/" in name)
    converted = list(filter(None, map(_CONVERTED.fullmatch, data)))
    # A commit of that branch is known only by its layout, from which train/en/0000.parquet differs.
    has_split_folders = any(keywords & folders.keys() for keywords in _SPLIT_KEYWORDS.values())
    if converted and len(converted) == len(data) and (is_parquet_branch or not has_split_folders):
        configs: dict[str, Splits] = {}
        for match in converted:
            splits = configs.setdefault(match["config"], {})
            splits.setdefault(match["split"], []).append(glob.escape(match[0]))
        return [{"config_name": name, "data_files": splits} for name, splits in configs.items()]
    if is_parquet_branch and folders:  # its older layout: CONFIG/NAME-SPLIT.parquet
        return [{"config_name": folder, "data_dir": folder} for folder in folders]
    return [{}]


def splits_of(config: dict[str, Any], files: Sequence[str]) -> Splits:
    """Return the files of each split of a config from `configs_of`."""
    folder = PurePosixPath(config.get("data_dir") or "")
    paths = [PurePosixPath(name) for name in sorted(files) if is_data(name)]
    names = [str(path.relative_to(folder)) for path in paths if path.is_relative_to(folder)]
    splits = _declared(config["data_files"], names) if config.get("data_files") else _inferred(names)
    return {split: [str(folder / name) for name in members] for split, members in splits.items() if members}


def _inferred(names: list[str]) -> Splits:
    shards: Splits = {}
    for name in names:
        if shard := _SHARD.fullmatch(name):
            shards.setdefault(shard[1], []).append(name)
    return shards or splits_by_keyword(names) or {"train": names}


def _declared(data_files: Any, names: list[str]) -> Splits:
    """Resolve a card's `data_files`: a pattern, a list of patterns, or splits with their patterns."""
    if isinstance(data_files, list) and isinstance(data_files[0], dict):
        data_files = {item["split"]: item["path"] for item in data_files}
    elif not isinstance(data_files, dict):
        data_files = {"train": data_files}
    splits: Splits = {}
    for split, patterns in data_files.items():
        splits[str(split)] = [
            name
            for pattern in ([patterns] if isinstance(patterns, str) else patterns)
            for name in names
            if glob_match(name.split("/"), PurePosixPath(pattern).parts)
        ]
    return splits


def glob_match(parts: Sequence[str], pattern: Sequence[str]) -> bool:
    """Match a path against a glob in which only `**` reaches across folders."""
    if not parts or not pattern:
        return not parts and not pattern
    if pattern[0] == "**":
        return len(pattern) == 1 or glob_match(parts, pattern[1:]) or glob_match(parts[1:], pattern)
    return fnmatchcase(parts[0], pattern[0]) and glob_match(parts[1:], pattern[1:])
