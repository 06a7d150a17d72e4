"""Downloads one split of a dataset from the Hugging Face hub. A dataset's loading script is never run."""

import glob
import re
from collections import Counter
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any

from rlctl.engine.data.readers.reader import format_of
from rlctl.engine.data.readers.rows import DataSource
from rlctl.engine.data.sources import layouts
from rlctl.errors import BadInput, describe
from rlctl.system.terminal import terminal

_ENTRY = re.compile(r"hf:([\w.-]+/[\w.-]+)(?:/([^/:@]+))?(?::([\w.-]+))?(?:@(\S+))?")
_CARD = "README.md"
_METADATA = [_CARD, ".gitattributes"]  # every repository has the second, so the request is never empty


def fetch(key: str, entry: str, default_split: str) -> list[DataSource]:
    """Download the files of an `hf:` entry. Each source's name includes the commit that it comes from."""
    from huggingface_hub import get_cached_repo_tree, metadata_load

    if not (match := _ENTRY.fullmatch(entry)):
        fix = "Write hf:ORG/NAME[/CONFIG][:SPLIT][@REVISION], as in hf:openai/gsm8k/main:train."
        raise BadInput(key, f"{entry} does not name a dataset", fix)
    repo, config, split, revision = match.groups()
    split = split or default_split
    folder = _download(key, repo, revision, _METADATA)
    commit = folder.name
    try:
        files = [file.path for file in get_cached_repo_tree(repo, repo_type="dataset", revision=commit)]
        card = metadata_load(folder / _CARD) if (folder / _CARD).exists() else None
        configs = layouts.configs_of(card or {}, files, revision)
        splits = layouts.splits_of(_choose_config(key, repo, config, configs), files)
    except BadInput:
        raise
    except Exception as error:  # a card can hold anything
        cause = f"the files of hf:{repo} cannot be told from its card ({describe(error)[:200]})"
        raise BadInput(key, cause, "Download the files, and give their path.") from None
    if not splits:
        cause = f"{entry} has no JSON, Parquet, CSV, TSV or xlsx files, and a loading script is never run"
        raise BadInput(key, cause, "Save its rows as Parquet, and give that file.")
    if split not in splits:
        cause = f"{entry} has no split {split!r}"
        if f"partial-{split}" in splits:
            cause += f": the hub converted only its first rows, which are the split 'partial-{split}'"
        dataset = f"{repo}/{config}" if config else repo
        raise BadInput(key, cause, f"Write hf:{dataset}:SPLIT, with one of: {', '.join(splits)}.")
    names = _files_of_one_format(key, entry, splits[split])
    _download(key, repo, commit, names)
    sources = [DataSource(f"hf:{repo}@{commit}/{name}", folder / name) for name in names]
    if len(names) < len(splits[split]):
        note = f"{entry}: it has files of several kinds, and only the {format_of(names[0])} ones were read"
        sources[0].notes.append(note)
    return sources


def _choose_config(key: str, repo: str, name: str | None, configs: list[dict[str, Any]]) -> dict[str, Any]:
    by_name = {str(config.get("config_name", "default")): config for config in configs}
    defaults = [title for title, config in by_name.items() if title == "default" or config.get("default")]
    candidates = defaults or list(by_name)
    if name is None and len(candidates) == 1:
        name = candidates[0]
    if name not in by_name:
        cause = f"hf:{repo} has no config {name!r}" if name else f"hf:{repo} has several configs"
        raise BadInput(key, cause, f"Write hf:{repo}/CONFIG, with one of: {', '.join(by_name)}.")
    return by_name[name]


def _files_of_one_format(key: str, entry: str, files: list[str]) -> list[str]:
    """Keep the most common format, since some datasets have the same rows in two. The rest must be copies."""
    counts = Counter(map(format_of, files))
    best = max(counts, key=lambda kind: (counts[kind], kind == "parquet", kind == "json"))
    names = [name for name in files if format_of(name) == best]
    stems = {layouts.stem(name) for name in names}
    for name in files:
        if layouts.stem(name) not in stems and not name.endswith(".json"):  # such a file is mostly metadata
            cause = f"{entry} has files of several kinds, {names[0]} and {name}, that are not copies"
            fix = f"Download those that you mean and give their path, or try @{layouts.PARQUET_BRANCH}."
            raise BadInput(key, cause, fix)
    return names


def _download(key: str, repo: str, revision: str | None, names: list[str]) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    patterns = [glob.escape(name) for name in names]
    try:
        shows_progress = names != _METADATA and terminal().isatty()
        with redirect_stderr(terminal()) if shows_progress else disable_progress_bars():
            folder = snapshot_download(repo, repo_type="dataset", revision=revision, allow_patterns=patterns)
    except Exception as error:
        cause = f"hf:{repo} cannot be downloaded ({describe(error).splitlines()[0]})"
        fix = "Check the name. For a gated dataset, export HF_TOKEN; with no network, give local files."
        raise BadInput(key, cause, fix) from None
    return Path(folder)
